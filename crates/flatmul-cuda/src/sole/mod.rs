//! The operations that have a single kernel, for any sizes.

pub mod hadamard;
mod recurrent;

use std::ffi::CStr;
use std::ptr;

use flatmul_core::Result;
use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::declare::Declared;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::Problem;

use crate::layers::ONE_LAUNCH;
use crate::machine::{Function, Grid, Reporting};

/// A problem with its kernel.
///
/// # Safety
/// With the grid and the parameter that it gives, the kernel keeps the contract of [`Kernel`], and needs no scratch.
pub unsafe trait Solved: Problem<Edges = ()> {
    const NAME: &CStr;

    fn source(&self) -> Source;

    /// `status` is the address of the status word.
    fn launch(&self, operands: &Self::Operands, status: usize) -> (Grid, impl Declared);
}

pub struct Sole(pub Reporting);

// SAFETY: `Solved` has the same contract.
unsafe impl<P: Solved> Kernel<P> for Sole {
    fn name(&self) -> String {
        P::NAME.to_string_lossy().into()
    }

    fn edges(&self, _problem: &P) {}

    fn cost(&self, _problem: &P) -> Result<Cost, Declined> {
        Ok(ONE_LAUNCH)
    }

    fn sources(&self, problem: &P) -> Vec<Source> {
        vec![problem.source()]
    }

    fn load(&self, problem: Accepted<'_, P>) -> Result<Box<dyn Launch<P>>> {
        let function = self.0.machine.function(&problem.source(), P::NAME)?;
        Ok(Box::new(Loaded { device: self.0.clone(), problem: *problem, function }))
    }
}

struct Loaded<P> {
    device: Reporting,
    problem: P,
    function: Box<dyn Function>,
}

impl<P: Solved> Launch<P> for Loaded<P> {
    unsafe fn run(&self, operands: &P::Operands, context: Context) -> Result<()> {
        let (grid, parameter) = self.problem.launch(operands, self.device.status.address());
        // SAFETY: the parameter is the kernel's, and describes the operands that the caller vouches for.
        unsafe { self.function.launch(grid, ptr::from_ref(&parameter).cast(), context.stream) }
    }
}
