//! A row-wise kernel whose output goes straight into a Hadamard transform.

use std::fmt;
use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::{Context, Launch, Rotating};
use flatmul_core::planner::Choice;
use flatmul_core::problem::{self, LayerOperands, Problem, RotatedOperands};

use super::kernel::Sorted;
use crate::plan::sealed::Describe;
use crate::schedule::{Schedule, compile};
use crate::{Call, Device, Kernel, KernelFunction, Operation, Plan, View, ViewMut};

/// A [`Kernel`], and then the [`Hadamard`](crate::Hadamard) transform of its output. [`Kernel::rotated`] makes one.
///
/// It gives the bits of the two separate calls, and on CUDA usually takes one launch. One plan serves any shape.
#[must_use]
pub struct Rotated<F> {
    kernel: Kernel<F>,
    block: usize,
}

impl<F: KernelFunction> Kernel<F> {
    /// Rotates the function's only output in blocks of `block` columns, a power of two from 32 to 4,096.
    pub fn rotated(self, block: usize) -> Rotated<F> {
        Rotated { kernel: self, block }
    }
}

impl<F> Clone for Rotated<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F> Copy for Rotated<F> {}

impl<F: KernelFunction> fmt::Debug for Rotated<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rotated({:?} in blocks of {})", self.kernel, self.block)
    }
}

impl<F: KernelFunction> Operation for Rotated<F> {}

impl<F: KernelFunction> Describe for Rotated<F> {
    type Problem = problem::Rotated;

    fn problem(&self, device: &Device) -> Result<Self::Problem> {
        Ok(problem::Rotated { layers: self.kernel.problem(device)?, block: self.block })
    }

    fn schedule(&self, device: &Device) -> Result<Arc<Schedule<Self::Problem>>> {
        schedule(device, self.problem(device)?).map(Arc::new)
    }
}

impl<F: KernelFunction> Plan<Rotated<F>> {
    /// `y = H(factors * output)`, for `y` `[M, K]` and f32 `factors` `[K]`. K is whole blocks.
    ///
    /// The function's output among `arguments` has no gaps and the elements of `y`, in any shape, such as `[M, heads, size]`. It is
    /// only a place to work in: what it holds afterwards is unspecified.
    pub fn call<'a>(
        &'a self,
        arguments: F::Arguments<'a>,
        factors: View<'a>,
        y: ViewMut<'a>,
    ) -> Call<'a, Rotated<F>> {
        self.call_with(|binder| {
            Ok(RotatedOperands {
                function: Sorted::of(arguments).operands(&self.schedule.problem.layers, 0, binder)?,
                factors: binder.bind(factors.0, "hadamard: the factors")?,
                y: binder.bind(y.0, "hadamard: y")?,
            })
        })
    }
}

fn schedule(device: &Device, problem: problem::Rotated) -> Result<Schedule<problem::Rotated>> {
    problem.validate()?;
    let backend = device.backend();
    let function = Choice::cheapest(backend.layer_kernels(), problem.layers)?;
    let hadamard = Choice::cheapest(backend.hadamard_kernels(), problem.hadamard())?;
    compile(backend, function.sources().into_iter().chain(hadamard.sources()))?;
    let launches = Launches {
        problem,
        both: backend.rotating(&problem)?,
        function: function.load()?,
        hadamard: hadamard.load()?,
    };
    let scratch_bytes = function.scratch_bytes().max(hadamard.scratch_bytes());
    Ok(Schedule::new(problem, scratch_bytes, [1; 3].map(|size| vec![size]), vec![Box::new(launches)]))
}

struct Launches {
    problem: problem::Rotated,
    both: Option<Box<dyn Rotating>>,
    /// For the calls that it declines.
    function: Box<dyn Launch<problem::Layers>>,
    hadamard: Box<dyn Launch<problem::Hadamard>>,
}

impl Launch<problem::Rotated> for Launches {
    unsafe fn run(&self, operands: &RotatedOperands, context: Context) -> Result<()> {
        // SAFETY: the problem's check passed these operands for each of its two parts.
        unsafe {
            if let Some(both) = &self.both
                && both.try_run(operands, context)?
            {
                return Ok(());
            }
            self.function.run(&LayerOperands::Function(operands.function), context)?;
            self.hadamard.run(&self.problem.rotation(operands)?, context)
        }
    }
}
