//! DFlash 2's filters around a half of a block: causal convolutions within a block of guesses, whose weights each row changes.

use anyhow::Result;
use flatmul::{Buffer, Kernel, Plan, View, ViewMut};

use crate::checkpoint::{Product, Purpose};
use crate::model::calls::{Sink, matrix};
use crate::model::linear::PlainProduct;
use crate::model::setup::Setup;
use crate::model::tensors::Tensors;

/// `block` has the rows of this one's block, among which it is number `row`. `changes` has a number for each tap and each `group`
/// of columns.
#[flatmul::kernel]
fn filter(
    block: &Table,
    row: Index,
    weights: &Table<f32>,
    changes: &Row,
    group: i32,
    adds: bool,
    y: &mut Row,
) {
    let mut sum = 0.0;
    for tap in 0..weights.len() {
        let weight = weights[tap] + changes[tap * (width() / group) + column() / group];
        sum = if tap <= row { weight.mul_add(block[(row - tap).max(0)], sum) } else { sum };
    }
    *y = if adds { *y + sum } else { sum };
}

/// The filter of the half's input, and that of its output.
pub struct Filters<'m> {
    projection: PlainProduct<'m>,
    plan: Plan<Kernel<filter>>,
    /// `[2, taps, hidden]`
    weights: Buffer,
    group: usize,
    /// The numbers from 0 up.
    counting: Buffer,
    /// For each row, those of both filters.
    changes: Buffer,
}

impl<'m> Filters<'m> {
    /// For up to `rows` rows, in blocks of up to `tokens`.
    pub fn new(
        (setup, rows): (&Setup, usize),
        (tensors, half): (&'m Tensors, usize),
        [taps, group]: [usize; 2],
        tokens: usize,
    ) -> Result<Self> {
        let hidden = setup.config.hidden;
        Ok(Self {
            projection: tensors
                .linear(Product::Filter(half))?
                .plan(setup, |weights| setup.matmul(weights, rows))?,
            plan: setup.device.plan(filter(setup.dtype))?,
            weights: setup.floats(&tensors.vector(Purpose::Filter(half))?.values, &[2, taps, hidden])?,
            group,
            counting: setup.device.upload(View::from_slice(&Vec::from_iter(0..tokens as u32), &[tokens])?)?,
            changes: setup.activations(rows * 2 * taps * (hidden / group))?,
        })
    }

    /// The changes that a row makes to one filter.
    fn change_count(&self) -> usize {
        self.weights.shape()[1] * (self.weights.shape()[2] / self.group)
    }

    /// Writes to `y` the filtered rows of `x`, which are this many blocks. They also decide the filter of the output.
    pub fn before(
        &mut self,
        x: View<'_>,
        blocks: usize,
        y: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let width = 2 * self.change_count();
        self.projection.run(x, None, matrix(&mut self.changes, x.shape()[0], width)?, sink)?;
        self.apply(0, x, blocks, y, sink)
    }

    /// Adds to `y` the filtered rows of the output `x`.
    pub fn after(
        &self,
        x: View<'_>,
        blocks: usize,
        y: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        self.apply(1, x, blocks, y, sink)
    }

    fn apply(
        &self,
        side: usize,
        x: View<'_>,
        blocks: usize,
        y: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (tokens, hidden, count) = (x.shape()[0] / blocks, x.shape()[1], self.change_count());
        let changes = self.changes.view().narrow(0, 0..blocks * tokens * 2 * count)?.reshape(&[
            blocks,
            tokens,
            2 * count,
        ])?;
        sink.take(self.plan.call((
            x.reshape(&[blocks, 1, tokens, hidden])?,
            self.counting.view().narrow(0, 0..tokens)?.reshape(&[1, tokens])?,
            self.weights.view().narrow(0, side..side + 1)?,
            changes.narrow(2, side * count..(side + 1) * count)?,
            self.group as i32,
            side == 1,
            y.reshape(&[blocks, tokens, hidden])?,
        )))
    }
}
