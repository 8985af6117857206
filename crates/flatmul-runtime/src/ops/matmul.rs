//! `y = x · Wᵀ + bias`.

use flatmul_core::options::default_precision;
use flatmul_core::packing::Part;
use flatmul_core::problem::{self, MAX_OUTPUTS, MatmulOperands};
use flatmul_core::{DType, Element, Packing, Precision, Result, ensure, error};

use crate::binder::Binder;
use crate::order::Gather;
use crate::plan::sealed::Describe;
use crate::schedule::Schedule;
use crate::{Call, Device, Operation, Plan, View, ViewMut, Weights};

/// The product `y = x · Wᵀ` of activations `[M, K]` and prepared weights `[N, K]`.
///
/// A row of `y` depends on its row of `x` and on the weights alone: not on M, its place in the batch, the
/// plan's bound or the thread count.
#[derive(Clone, Debug)]
#[must_use]
pub struct Matmul {
    pub(super) weights: Weights,
    dtype: DType,
    output: DType,
    precision: Precision,
    rows: usize,
    experts: Option<usize>,
    separate: bool,
}

impl Matmul {
    /// A product with `x` and `y` of the float type `dtype`.
    pub fn new(weights: &Weights, dtype: DType) -> Self {
        let precision = default_precision(dtype);
        Self {
            weights: weights.clone(),
            dtype,
            output: dtype,
            precision,
            rows: super::DEFAULT_ROWS,
            experts: None,
            separate: false,
        }
    }

    /// The most rows of `y` in a call. The default is 64.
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

    /// Takes the weights as a stack of `count` matrices of equal height N, and lets the device choose the rows.
    ///
    /// `y` is then `[.., N]` with any leading axes, to which those of `x` `[.., K]` broadcast as in NumPy. A row meets
    /// the matrix that [`Call::expert_ids`] names, or else the one at its place along the last axis but one: so
    /// `x` `[M, count, K]` gives a block-diagonal product. Rows are grouped, and a matrix is read once for many. A
    /// row has the bits that a product with its [`Weights::sibling`] alone gives.
    pub fn experts(self, count: usize) -> Self {
        Self { experts: Some(count), ..self }
    }

    /// Allows [`Plan::call_separate`]. It does not go with [`Self::experts`].
    pub fn separate_outputs(self) -> Self {
        Self { separate: true, ..self }
    }

    /// Whether launches of this product, in a graph that was captured earlier, give the bits of `new` once the bytes of `new`
    /// have been copied over those of its weights. That takes the same format, shape and order. A GPU also picks its
    /// arithmetic by the weights' magnitudes: with f16 activations, by the power of two that bounds them.
    pub fn can_refill(&self, new: &Weights) -> bool {
        let (old, device) = (&self.weights, self.weights.device());
        let (Ok(before), Ok(weights)) = (self.problem(device), new.part_on(device)) else { return false };
        let packing = Packing { magnitudes: old.part.packing.magnitudes, ..weights.packing };
        let [old_order, new_order] = [old, new].map(|own| own.order.as_ref().map(|order| order.orders()));
        Part { packing, ..weights } == old.part
            && old_order == new_order
            && device.backend().same_arithmetic(&before, &problem::Matmul { weights, ..before })
    }

    pub(super) fn operands<'a>(
        &self,
        x: View<'a>,
        y: ViewMut<'a>,
        binder: &mut Binder<'a>,
    ) -> Result<MatmulOperands> {
        let (x, y) = (binder.bind(x.0, "matmul: x")?, binder.bind(y.0, "matmul: y")?);
        Ok(MatmulOperands::new(self.weights.buffer.operand.address, x, y))
    }
}

impl Operation for Matmul {}

impl Describe for Matmul {
    type Problem = problem::Matmul;

    fn problem(&self, device: &Device) -> Result<Self::Problem> {
        let Self { dtype, output, precision, rows, experts, separate, .. } = *self;
        Ok(problem::Matmul {
            weights: self.weights.part_on(device)?,
            rows,
            dtype,
            output,
            precision,
            experts,
            separate,
            gathered: self.weights.order.is_some(),
        })
    }

    fn complete(&self, schedule: Schedule<Self::Problem>) -> Result<Schedule<Self::Problem>> {
        let Some(order) = &self.weights.order else { return Ok(schedule) };
        let (gather, own) = (order.gather(&schedule.problem)?, schedule.scratch_bytes);
        let scratch_bytes = Gather::scratch_bytes(&schedule.problem, own);
        Ok(schedule.wrapped(scratch_bytes, |product| gather.before(product, own)))
    }
}

impl Plan<Matmul> {
    /// Writes the product of `x` `[M, K]` to `y` `[M, N]`. Rows may have any stride; the last axis has stride 1.
    pub fn run(&self, x: View<'_>, y: ViewMut<'_>) -> Result<()> {
        self.call(x, y).run()
    }

    /// [`Self::run`], with room for options.
    pub fn call<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a, Matmul> {
        self.call_with(|binder| self.operation.operands(x, y, binder))
    }

    /// [`Self::call`], with the columns of the product dealt in order to one to four arrays of M rows, such as Q, K and
    /// V. It is one launch, with the same bits. The plan must have [`Matmul::separate_outputs`].
    pub fn call_separate<'a>(
        &'a self,
        x: View<'a>,
        outputs: impl IntoIterator<Item = ViewMut<'a>>,
    ) -> Call<'a, Matmul> {
        let mut outputs = outputs.into_iter();
        let Some(first) = outputs.next() else {
            return self.call_with(|_| Err(error!(Argument, "matmul: there is no output")));
        };
        self.call(x, first).amend(|operands, binder| {
            for (place, y) in operands.later.iter_mut().zip(&mut outputs) {
                *place = Some(binder.bind(y.0, "matmul: an output")?);
            }
            ensure!(outputs.next().is_none(), Argument, "matmul: there are more than {MAX_OUTPUTS} outputs");
            Ok(())
        })
    }
}

impl<'a> Call<'a, Matmul> {
    /// Adds `bias` `[N]`, of any float type, to each row before it is rounded. With experts it is
    /// `[experts * N]`.
    pub fn bias(self, bias: View<'a>) -> Self {
        self.amend(|operands, binder| {
            binder.bind(bias.0, "matmul: bias").map(|bias| operands.bias = Some(bias))
        })
    }

    /// Names the weights of the next product, so that memory can work on them between the two launches. It is a hint, which
    /// changes no result, and which only some kernels take.
    pub fn prefetch(self, next: &'a Weights) -> Self {
        self.amend(|operands, binder| next.upcoming(binder).map(|next| operands.next = Some(next)))
    }

    /// The expert of each row: u32 that broadcast to the leading axes of `y`, in any order. For `top` experts to a
    /// token, `x` is `[tokens, 1, K]`, `ids` is `[tokens, top]` and `y` is `[tokens, top, N]`.
    ///
    /// An id out of range gives a row of zeros, and shows in [`Device::take_status`].
    pub fn expert_ids(self, ids: View<'a>) -> Self {
        self.amend(|operands, binder| {
            binder.bind(ids.0, "matmul: the expert ids").map(|ids| operands.routing.expert_ids = Some(ids))
        })
    }

    /// Like [`Self::expert_ids`], the place of each row's input along the first axis of `x`. The axes after that
    /// broadcast. The plan must have [`Matmul::experts`], which may be 1.
    pub fn input_ids(self, ids: View<'a>) -> Self {
        self.amend(|operands, binder| {
            binder.bind(ids.0, "matmul: the input ids").map(|ids| operands.routing.input_ids = Some(ids))
        })
    }

    /// One u32 that is read when the call runs: how much of the first axis of `y` to compute. The rest is left as it
    /// is. A count past the end gives zeros, and shows in [`Device::take_status`]. The plan must have
    /// [`Matmul::experts`], which may be 1.
    pub fn row_count(self, count: View<'a>) -> Self {
        self.amend(|operands, binder| {
            binder
                .bind(count.0, "matmul: the row count")
                .map(|count| operands.routing.row_count = Some(count))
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
