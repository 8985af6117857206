//! The operations that have a single kernel, for any sizes.

mod convolution;
mod delta;
mod hadamard;
mod slots;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::Result;
use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::Problem;

use crate::ceilings::estimate;
use crate::simd::Simd;
use crate::threads::Threads;

/// A problem with its kernel.
pub trait Solved: Problem<Edges = ()> {
    const NAME: &str;

    /// # Safety
    /// As for [`Launch::run`].
    unsafe fn run<S: Simd>(&self, device: &Sole<S>, operands: &Self::Operands);
}

#[derive(Clone)]
pub struct Sole<S> {
    pub simd: S,
    pub threads: Threads,
    pub status: Arc<AtomicU32>,
}

// SAFETY: each kernel stays within the shapes of its operands, checks every index, and needs no scratch.
unsafe impl<S: Simd, P: Solved> Kernel<P> for Sole<S> {
    fn name(&self) -> String {
        format!("{}-{}", S::NAME, P::NAME)
    }

    fn edges(&self, _problem: &P) {}

    fn cost(&self, _problem: &P) -> Result<Cost, Declined> {
        Ok(estimate(0.0, 0.0, 1.0, 1, &self.threads))
    }

    fn load(&self, problem: Accepted<'_, P>) -> Result<Box<dyn Launch<P>>> {
        Ok(Box::new(Loaded(self.clone(), *problem)))
    }
}

struct Loaded<S, P>(Sole<S>, P);

impl<S: Simd, P: Solved> Launch<P> for Loaded<S, P> {
    unsafe fn run(&self, operands: &P::Operands, _context: Context) -> Result<()> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.1.run(&self.0, operands) };
        Ok(())
    }
}
