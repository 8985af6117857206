//! DFlash: a few blocks that attend to the model's features of a sequence, and guess a whole block of tokens in one pass.

use anyhow::Result;
use flatmul::{Buffer, DType, Kernel, Plan, View};

use super::filter::Filters;
use super::round::as_float;
use super::selector::Selector;
use crate::checkpoint::{BlockDrafting, Product, Purpose};
use crate::model::block::{Half, PlannedMixer, PlannedMlp, Workspace, plan_halves};
use crate::model::calls::{Sink, matrix};
use crate::model::ends::{Embedding, Head};
use crate::model::inputs::{Inputs, Shape};
use crate::model::linear::FusedProduct;
use crate::model::setup::Room;
use crate::model::{Model, Stack};

/// Its halves are planned without their norms, since a feature's keys and values take none.
struct DraftBlock<'m> {
    mixer: PlannedMixer<'m>,
    mlp: PlannedMlp<'m>,
    /// For each half.
    norms: [Buffer; 2],
    filters: Option<[Filters<'m>; 2]>,
}

pub struct PlannedBlockDrafts<'m> {
    pub config: &'m BlockDrafting,
    pub inputs: Inputs,
    hidden: usize,
    epsilon: f32,
    embedding: Embedding,
    join: FusedProduct<'m>,
    /// Of the features, and before the output layer.
    norms: [Buffer; 2],
    blocks: Vec<DraftBlock<'m>>,
    head: Head<'m>,
    selector: Option<Selector<'m>>,
    work: Workspace,
    /// The outputs of the model's blocks that make a feature, side by side.
    tapped: Buffer,
    residual: Buffer,
    normed: Buffer,
    /// Without a selector: each row's likeliest token, and its log-probability.
    likeliest: [Buffer; 2],
    as_float: Plan<Kernel<as_float>>,
}

impl<'m> PlannedBlockDrafts<'m> {
    pub fn new(
        model: &'m Model,
        (stack, config): (&'m Stack, &'m BlockDrafting),
        room: &Room,
    ) -> Result<Self> {
        let (setup, hidden) = (&stack.setup, stack.setup.config.hidden);
        let first_of = |index: usize| {
            stack.blocks.get(index).map_or(Ok(&model.head), |block| block.linear(Product::MixerInput))
        };
        let blocks = stack.blocks.iter().enumerate().map(|block @ (index, tensors)| {
            let (mixer, mlp) =
                plan_halves((setup, room), block, [false, config.filters.is_none()], first_of(index + 1)?)?;
            let [first, second] = [0, 1].map(|half| tensors.vector(Purpose::Before(half))?.upload(setup));
            let filters = config.filters.map(|sizes| {
                let [first, second] = [0, 1].map(|half| {
                    Filters::new((setup, room.logit_rows), (tensors, half), sizes, config.tokens)
                });
                anyhow::Ok([first?, second?])
            });
            Ok(DraftBlock { mixer, mlp, norms: [first?, second?], filters: filters.transpose()? })
        });
        let [features, last] =
            [Purpose::StateNorm, Purpose::LastNorm].map(|purpose| stack.outer.vector(purpose)?.upload(setup));
        let rows = |width: usize| setup.activations(room.rows * width * hidden);
        let after = model.stack.blocks[0].linear(Product::MixerInput)?;
        Ok(Self {
            config,
            inputs: Inputs::new(&setup.device, room)?,
            hidden,
            epsilon: setup.config.epsilon,
            embedding: Embedding::new(setup, &model.embedding, setup.config.embedding_scale)?,
            join: stack.outer.linear(Product::Join)?.plan_input(setup, room.rows, (None, first_of(0)?))?,
            norms: [features?, last?],
            blocks: blocks.collect::<Result<_>>()?,
            head: Head::new(setup, room.logit_rows, &model.head, (None, after), None)?,
            selector: config
                .selector
                .map(|sizes| Selector::new(stack, room.logit_rows, sizes, config.logit_scale))
                .transpose()?,
            work: Workspace::new(setup, room)?,
            tapped: rows(config.taps.len())?,
            residual: rows(1)?,
            normed: rows(1)?,
            likeliest: [
                setup.device.zeros(DType::U32, &[room.logit_rows])?,
                setup.device.zeros(DType::F32, &[room.logit_rows])?,
            ],
            as_float: setup.device.plan(as_float(DType::F32))?,
        })
    }

    pub fn observe(
        &mut self,
        block: usize,
        x: View<'_>,
        inputs: &Inputs,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (rows, hidden, taps, scratch) =
            (x.shape()[0], self.hidden, &self.config.taps, &mut self.work.scratch);
        let mut tapped = matrix(&mut self.tapped, rows, taps.len() * hidden)?;
        for (place, _) in taps.iter().enumerate().filter(|(_, tap)| **tap == block) {
            sink.take(
                scratch.layers.copy(x, tapped.view_mut().narrow(1, place * hidden..(place + 1) * hidden)?),
            )?;
        }
        if taps.iter().any(|&tap| tap > block) {
            return Ok(());
        }
        let (mut joined, mut features) =
            (matrix(&mut self.residual, rows, hidden)?, matrix(&mut self.normed, rows, hidden)?);
        self.join.run((tapped.view(), &mut scratch.rotated), joined.view_mut(), sink)?;
        sink.take(scratch.layers.rms_norm(
            joined.view(),
            self.norms[0].view(),
            self.epsilon,
            features.view_mut(),
        ))?;
        self.blocks
            .iter_mut()
            .try_for_each(|block| block.mixer.open(features.view(), inputs, &mut self.work, sink))
    }

    pub fn guess(
        &mut self,
        logits: &mut Buffer,
        guesses: &mut Buffer,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (inputs, work, hidden) = (&self.inputs, &mut self.work, self.hidden);
        let Shape { rows, sequences, .. } = inputs.shape();
        let (mut residual, mut normed) =
            (matrix(&mut self.residual, rows, hidden)?, matrix(&mut self.normed, rows, hidden)?);
        self.embedding.run(inputs.tokens()?, residual.view_mut(), &mut work.scratch, sink)?;
        for DraftBlock { mixer, mlp, norms, filters } in &mut self.blocks {
            for (index, half) in [mixer as &mut dyn Half, mlp].into_iter().enumerate() {
                sink.take(work.scratch.layers.rms_norm(
                    residual.view(),
                    norms[index].view(),
                    self.epsilon,
                    normed.view_mut(),
                ))?;
                let Some(filters) = filters.as_mut().map(|both| &mut both[index]) else {
                    half.open(normed.view(), inputs, work, sink)?;
                    half.close(residual.view_mut(), inputs, work, sink)?;
                    continue;
                };
                // No feature is under way, so their memory is free.
                let mut filtered = matrix(&mut self.tapped, rows, hidden)?;
                filters.before(normed.view(), sequences, filtered.view_mut(), sink)?;
                half.open(filtered.view(), inputs, work, sink)?;
                half.close(normed.view_mut(), inputs, work, sink)?;
                filters.after(normed.view(), sequences, residual.view_mut(), sink)?;
            }
        }
        let (scratch, mut logits) = (&mut work.scratch, logits.view_mut().narrow(0, 0..rows)?);
        sink.take(scratch.layers.rms_norm(
            residual.view(),
            self.norms[1].view(),
            self.epsilon,
            normed.view_mut(),
        ))?;
        self.head.run(normed.view(), logits.view_mut(), scratch, sink)?;
        if let Some(selector) = &mut self.selector {
            return selector.run((normed.view(), logits), inputs, &scratch.layers, guesses, sink);
        }
        // A row guesses its own token.
        let [tokens, logprobs] = self.likeliest.each_mut().map(|all| all.view_mut().narrow(0, 0..rows));
        let mut tokens = tokens?;
        sink.take(scratch.layers.argmax(logits.view(), tokens.view_mut(), logprobs?))?;
        sink.take(self.as_float.call((tokens.view(), matrix(guesses, rows, 1)?)))
    }
}
