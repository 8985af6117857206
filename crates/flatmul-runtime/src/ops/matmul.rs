//! `y = x · Wᵀ + bias`.

use flatmul_core::options::default_precision;
use flatmul_core::problem::{self, MatmulOperands};
use flatmul_core::{DType, Element, Precision, Result, ensure};

use crate::plan::sealed::Describe;
use crate::{Call, Device, Operation, Plan, View, ViewMut, Weights};

/// The product `y = x · Wᵀ` of activations `[M, K]` and prepared weights `[N, K]`.
///
/// A row of `y` depends on its row of `x` and on the weights alone: not on M, its place in the batch, the
/// plan's bound or the thread count.
#[derive(Clone, Debug)]
#[must_use]
pub struct Matmul {
    weights: Weights,
    dtype: DType,
    output: DType,
    precision: Precision,
    rows: usize,
}

impl Matmul {
    /// A product with `x` and `y` of the float type `dtype`.
    pub fn new(weights: &Weights, dtype: DType) -> Self {
        let precision = default_precision(dtype);
        Self { weights: weights.clone(), dtype, output: dtype, precision, rows: super::DEFAULT_ROWS }
    }

    /// The most rows in a call. The default is 64.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// The ceiling on error. The default is `Exact` for f32 activations and `High` for 16-bit ones.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Another float type for `y`, such as f32 for logits.
    pub fn output(self, dtype: DType) -> Self {
        Self { output: dtype, ..self }
    }
}

impl Operation for Matmul {}

impl Describe for Matmul {
    type Problem = problem::Matmul;

    fn problem(&self, device: &Device) -> Result<Self::Problem> {
        let Self { dtype, output, precision, rows, .. } = *self;
        Ok(problem::Matmul { weights: self.weights.part_on(device)?, rows, dtype, output, precision })
    }
}

impl Plan<Matmul> {
    /// Writes the product of `x` `[M, K]` to `y` `[M, N]`. Rows may have any stride; the last axis has stride 1.
    pub fn run(&self, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        self.call(x, y).run()
    }

    /// [`Self::run`], with room for options.
    pub fn call<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a, Matmul> {
        self.call_with(|binder| {
            let (x, y) = (binder.bind(x.0, "matmul: x")?, binder.bind(y.0, "matmul: y")?);
            Ok(MatmulOperands { weights: self.operation.weights.buffer.operand.address, x, bias: None, y })
        })
    }
}

impl<'a> Call<'a, Matmul> {
    /// Adds `bias` `[N]`, of any float type, to each row before it is rounded.
    pub fn bias(self, bias: View<'a>) -> Self {
        self.amend(|operands, binder| {
            binder.bind(bias.0, "matmul: bias").map(|bias| operands.bias = Some(bias))
        })
    }
}

impl Weights {
    /// The product `x · Wᵀ` in one call, for rows of K floats on the host, at the default precision.
    ///
    /// It plans, copies and waits each time. In a loop, use [`Device::plan`].
    pub fn matmul<T: Element>(&self, x: &[T]) -> Result<Vec<T>> {
        let (device, k) = (self.device(), self.columns());
        ensure!(
            x.len().is_multiple_of(k),
            Shape,
            "matmul: {} elements are not whole rows of K = {k}",
            x.len()
        );
        let rows = x.len() / k;
        let plan = device.plan(Matmul::new(self, T::DTYPE).max_rows(rows))?;
        let x = device.upload(View::from_slice(x, &[rows, k])?)?;
        let mut y = device.zeros(T::DTYPE, &[rows, self.rows()])?;
        plan.run(x.view(), y.view_mut())?;
        y.view().to_vec()
    }
}
