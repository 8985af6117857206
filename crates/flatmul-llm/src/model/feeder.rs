//! A row-wise kernel whose output a product takes. It rotates that too, if the product's weights are in a rotated basis.

use anyhow::Result;
use flatmul::{Buffer, Kernel, KernelFunction, Plan, Rotated};

use super::calls::{Sink, matrix};
use super::linear::Linear;
use super::setup::Setup;

pub enum Feeder<F: KernelFunction> {
    Plain(Plan<Kernel<F>>),
    /// With the rotation's signs.
    Rotating(Plan<Rotated<F>>, Buffer),
}

impl<F: KernelFunction> Feeder<F> {
    /// For `product`, which is planned with [`Linear::plan_fed`].
    pub fn new(setup: &Setup, product: &Linear) -> Result<Self> {
        let kernel = Kernel::new(setup.dtype);
        Ok(match &product.parts[0].rotation {
            None => Self::Plain(setup.device.plan(kernel)?),
            Some((block, signs)) => Self::Rotating(
                setup.device.plan(kernel.rotated(*block))?,
                setup.floats(signs, &[signs.len()])?,
            ),
        })
    }

    /// Leaves the product's `rows` rows in the kernel's output, or else their rotation in `rotated`.
    pub fn run<'a>(
        &'a self,
        arguments: F::Arguments<'a>,
        (rows, rotated): (usize, &'a mut Buffer),
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Plain(plan) => sink.take(plan.call(arguments)),
            Self::Rotating(plan, signs) => {
                sink.take(plan.call(arguments, signs.view(), matrix(rotated, rows, signs.shape()[0])?))
            }
        }
    }
}
