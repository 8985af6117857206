//! DFlash 2's choice among each row's likeliest tokens. It goes from left to right, and adds to a candidate's logit how well it
//! follows the token before.

use anyhow::Result;
use flatmul::{Buffer, DType, Kernel, Layers, Lookup, Plan, View, ViewMut};

use super::round::as_float;
use crate::checkpoint::Product;
use crate::model::Stack;
use crate::model::calls::{Sink, matrix};
use crate::model::inputs::{Inputs, Shape};
use crate::model::linear::PlainProduct;

/// A `cap` of 0 is none.
#[flatmul::kernel]
fn logit_of(logits: &Row<f32>, token: Index, scale: f32, cap: f32, y: &mut Row<f32>) {
    let logit = logits[token] * scale;
    *y = if cap > 0.0 { cap * (logit / cap).tanh() } else { logit };
}

const LOWEST: f32 = f32::NEG_INFINITY;

#[flatmul::kernel]
fn strike(token: Index, logits: &mut Row<f32>) {
    *logits = if column() == token { LOWEST } else { *logits };
}

/// `earlier` has a code for each candidate of the row before, of which `chosen` was taken.
#[flatmul::kernel]
fn score(earlier: &Table, chosen: Index, state: &Row, code: &Row, logit: &Row<f32>, y: &mut Row<f32>) {
    let mut sum = logit[0];
    for i in 0..code.len() {
        sum = (earlier[chosen][i] * state[i]).mul_add(code[i], sum);
    }
    *y = sum;
}

#[flatmul::kernel]
fn pick(candidates: &Row<f32>, chosen: Index, y: &mut Row<f32>) {
    *y = candidates[chosen];
}

pub struct Selector<'m> {
    /// The candidates for a row, and the elements in a code.
    sizes: [usize; 2],
    /// The factor and the cap of the logits.
    shaping: [f32; 2],
    projection: PlainProduct<'m>,
    /// Of tokens as predecessors, and as successors.
    codebooks: [Plan<Lookup>; 2],
    logit_of: Plan<Kernel<logit_of>>,
    strike: Plan<Kernel<strike>>,
    score: Plan<Kernel<score>>,
    as_float: Plan<Kernel<as_float>>,
    pick: Plan<Kernel<pick>>,
    /// Each is `[candidates, rows, ..]`: the tokens, their logits, and their codes in each book.
    tokens: Buffer,
    logits: Buffer,
    codes: [Buffer; 2],
    /// For each row: the code of the token that it was given, and its projected state.
    given: Buffer,
    states: Buffer,
    scores: Buffer,
    /// `[rows of a block, blocks]`: which candidate was chosen.
    chosen: Buffer,
    zeros: Buffer,
    unused: Buffer,
}

impl<'m> Selector<'m> {
    pub fn new(stack: &'m Stack, rows: usize, sizes @ [count, rank]: [usize; 2], scale: f32) -> Result<Self> {
        let (setup, device, dtype) = (&stack.setup, &stack.setup.device, stack.setup.dtype);
        let codebook = |product| {
            anyhow::Ok(device.plan(Lookup::new(&stack.outer.linear(product)?.parts[0].weights, dtype))?)
        };
        let floats = |count| device.zeros(DType::F32, &[count]);
        Ok(Self {
            sizes,
            shaping: [scale, setup.config.logit_cap.unwrap_or(0.0)],
            projection: stack
                .outer
                .linear(Product::Selector)?
                .plan(setup, |weights| setup.matmul(weights, rows))?,
            codebooks: [codebook(Product::Predecessors)?, codebook(Product::Successors)?],
            logit_of: device.plan(logit_of(dtype))?,
            strike: device.plan(strike(dtype))?,
            score: device.plan(score(dtype))?,
            as_float: device.plan(as_float(DType::F32))?,
            pick: device.plan(pick(DType::F32))?,
            tokens: device.zeros(DType::U32, &[count * rows])?,
            logits: floats(count * rows)?,
            codes: [setup.activations(count * rows * rank)?, setup.activations(count * rows * rank)?],
            given: setup.activations(rows * rank)?,
            states: setup.activations(rows * rank)?,
            scores: floats(count * rows)?,
            chosen: device.zeros(DType::U32, &[rows])?,
            zeros: device.zeros(DType::U32, &[rows])?,
            unused: floats(rows)?,
        })
    }

    /// Chooses `guesses` from the `logits` that the normed `states` gave, and spoils them.
    pub fn run(
        &mut self,
        (states, mut logits): (View<'_>, ViewMut<'_>),
        inputs: &Inputs,
        layers: &Plan<Layers>,
        guesses: &mut Buffer,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (Shape { rows, sequences: blocks, .. }, [count, rank], [scale, cap]) =
            (inputs.shape(), self.sizes, self.shaping);
        let (length, logit_of, strike, score) = (rows / blocks, &self.logit_of, &self.strike, &self.score);
        // `top_k` is made for a router's short rows. Over a vocabulary, one argmax after another is far quicker on a GPU.
        for candidate in 0..count {
            let own = candidate * rows..(candidate + 1) * rows;
            let mut tokens = self.tokens.view_mut().narrow(0, own.clone())?;
            sink.take(layers.argmax(
                logits.view(),
                tokens.view_mut(),
                self.unused.view_mut().narrow(0, 0..rows)?,
            ))?;
            let found = self.logits.view_mut().narrow(0, own)?.reshape(&[rows, 1])?;
            sink.take(logit_of.call((logits.view(), tokens.view(), scale, cap, found)))?;
            sink.take(strike.call((tokens.view(), logits.view_mut())))?;
        }
        let tokens = self.tokens.view().narrow(0, 0..count * rows)?;
        for (codebook, codes) in self.codebooks.iter().zip(&mut self.codes) {
            sink.take(codebook.call(tokens, matrix(codes, count * rows, rank)?))?;
        }
        sink.take(self.codebooks[0].call(inputs.tokens()?, matrix(&mut self.given, rows, rank)?))?;
        self.projection.run(states, None, matrix(&mut self.states, rows, rank)?, sink)?;

        // One row of each block, from an array `[candidates, blocks, length, width]`, as `[blocks, candidates, width]`.
        fn at(
            array: &Buffer,
            shape @ [count, blocks, _, width]: [usize; 4],
            row: usize,
        ) -> flatmul::Result<View<'_>> {
            let all = array.view().narrow(0, 0..shape.iter().product())?.reshape(&shape)?;
            all.narrow(2, row..row + 1)?.reshape(&[count, blocks, width])?.transpose(0, 1)
        }
        let (each, single) = ([count, blocks, length, rank], [1, blocks, length, rank]);
        for row in 1..length {
            let of_row = |row: usize| row * blocks..(row + 1) * blocks;
            let (earlier, chosen) = match row {
                1 => (at(&self.given, single, 0)?, self.zeros.view().narrow(0, 0..blocks)?),
                _ => (at(&self.codes[0], each, row - 1)?, self.chosen.view().narrow(0, of_row(row - 1))?),
            };
            let earlier = earlier.reshape(&[blocks, 1, earlier.shape()[1], rank])?;
            let (state, codes) = (at(&self.states, single, row)?, at(&self.codes[1], each, row)?);
            let (logits, mut scores) = (
                at(&self.logits, [count, blocks, length, 1], row)?,
                matrix(&mut self.scores, blocks, count)?,
            );
            sink.take(score.call((
                earlier,
                chosen,
                state,
                codes,
                logits,
                scores.view_mut().reshape(&[blocks, count, 1])?,
            )))?;
            let chosen = self.chosen.view_mut().narrow(0, of_row(row))?;
            sink.take(layers.argmax(scores.view(), chosen, self.unused.view_mut().narrow(0, 0..blocks)?))?;
        }

        // The candidates' logits are no longer needed, and make room for their tokens as floats.
        let mut floats = matrix(&mut self.logits, count * rows, 1)?;
        sink.take(self.as_float.call((tokens, floats.view_mut())))?;
        let candidates = floats.view().reshape(&[count, blocks, length])?.transpose(0, 2)?;
        let chosen = self.chosen.view().narrow(0, 0..rows)?.reshape(&[length, blocks])?;
        let guesses = matrix(guesses, rows, 1)?.reshape(&[blocks, length, 1])?.transpose(0, 1)?;
        sink.take(self.pick.call((
            candidates.narrow(0, 1..length)?,
            chosen.narrow(0, 1..length)?,
            guesses.narrow(0, 1..length)?,
        )))
    }
}
