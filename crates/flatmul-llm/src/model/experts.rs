//! An MLP that sends each token to a few of its experts. The choice never leaves the device.

use flatmul::{Activation, Buffer, DType, Layers, Plan, ViewMut};

use super::Model;
use super::calls::{Sink, matrix};
use super::linear::Product;
use crate::checkpoint::Experts;

/// The buffers, which all blocks share.
pub struct Mixture<'m> {
    experts: &'m Experts,
    activation: Activation,
    scores: Buffer,
    ids: Buffer,
    shares: Buffer,
    /// For each token and each of its experts: gate and up, and later the expert's output.
    wide: Buffer,
    gated: Buffer,
}

impl<'m> Mixture<'m> {
    pub fn new(model: &Model, experts: &'m Experts, rows: usize) -> flatmul::Result<Self> {
        let per_choice = |dtype, width: usize| model.device.zeros(dtype, &[rows * experts.chosen * width]);
        Ok(Self {
            experts,
            activation: model.config.activation,
            scores: model.device.zeros(DType::F32, &[rows * experts.count])?,
            ids: per_choice(DType::U32, 1)?,
            shares: per_choice(DType::F32, 1)?,
            wide: per_choice(model.dtype, model.config.hidden.max(2 * experts.width))?,
            gated: per_choice(model.dtype, experts.width)?,
        })
    }

    /// Replaces the rows of `x` with what their experts make of them.
    pub fn run(
        &mut self,
        layers: &Plan<Layers>,
        [router, gate_and_up, down]: [&Product<'_>; 3],
        x: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let Experts { count, chosen, width, renormalize, .. } = *self.experts;
        let (rows, hidden) = (x.shape()[0], x.shape()[1]);
        let mut scores = matrix(&mut self.scores, 0..rows, count)?;
        let mut ids = matrix(&mut self.ids, 0..rows, chosen)?;
        let mut shares = matrix(&mut self.shares, 0..rows, chosen)?;
        router.run(x.view(), scores.view_mut(), sink)?;
        sink.take(layers.top_k(scores.view(), renormalize, ids.view_mut(), shares.view_mut()))?;

        let mut wide = matrix(&mut self.wide, 0..rows * chosen, 2 * width)?;
        let mut gated = matrix(&mut self.gated, 0..rows * chosen, width)?;
        let by_token = wide.view_mut().reshape(&[rows, chosen, 2 * width])?;
        gate_and_up.run_chosen(x.view().reshape(&[rows, 1, hidden])?, ids.view(), by_token, sink)?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        sink.take(layers.gate(gate, up, self.activation, gated.view_mut()))?;

        let mut each = matrix(&mut self.wide, 0..rows * chosen, hidden)?.reshape(&[rows, chosen, hidden])?;
        down.run_chosen(gated.view().reshape(&[rows, chosen, width])?, ids.view(), each.view_mut(), sink)?;
        sink.take(layers.weighted_sum(each.view(), shares.view(), x))
    }
}
