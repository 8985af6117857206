//! The operations that have a single kernel, for any sizes. Their programs take any types.

mod hadamard;
mod recurrent;

use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::Problem;

use crate::Hardware;
use crate::backend::Target;
use crate::gpu::{Dispatch, Gpu, Program};
use crate::layers::one_dispatch;

/// A problem with its kernel.
///
/// # Safety
/// The dispatch that it gives keeps the contract of [`Kernel`], and needs no scratch.
pub unsafe trait Solved: Problem<Edges = ()> {
    const NAME: &str;

    fn source(&self, hardware: &Hardware) -> Source;

    fn dispatch(&self, gpu: &Gpu, program: &Arc<Program>, operands: &Self::Operands) -> Result<Dispatch>;
}

pub struct Sole(pub Target);

// SAFETY: `Solved` has the same contract.
unsafe impl<P: Solved> Kernel<P> for Sole {
    fn name(&self) -> String {
        P::NAME.into()
    }

    fn edges(&self, _problem: &P) {}

    fn cost(&self, _problem: &P) -> Result<Cost, Declined> {
        Ok(one_dispatch(&self.0))
    }

    fn sources(&self, problem: &P) -> Vec<Source> {
        vec![problem.source(&self.0.hardware)]
    }

    fn load(&self, problem: Accepted<'_, P>) -> Result<Box<dyn Launch<P>>> {
        let gpu = self.0.gpu()?.clone();
        Ok(Box::new(Loaded {
            program: gpu.program(&problem.source(&self.0.hardware))?,
            gpu,
            problem: *problem,
        }))
    }
}

struct Loaded<P> {
    gpu: Arc<Gpu>,
    program: Arc<Program>,
    problem: P,
}

impl<P: Solved> Launch<P> for Loaded<P> {
    unsafe fn run(&self, operands: &P::Operands, context: Context) -> Result<()> {
        self.gpu.enqueue([self.problem.dispatch(&self.gpu, &self.program, operands)?], context)
    }
}
