//! One step: from the new tokens of some sequences to their logits.

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, DType, Kernel, Plan};

use super::Model;
use super::block::{Half, PlannedBlock, Workspace};
use super::calls::{Sink, matrix};
use super::drafts::{DraftHead, PlannedDrafts, Round, Verdict};
use super::ends::{BlockInputs, Embedding, Head};
use super::inputs::{Feed, Inputs, Shape};
use super::replay::Replay;
use super::setup::Room;
use crate::checkpoint::{Product, Purpose};

#[flatmul::kernel]
fn gather(x: &Table, row: Index, y: &mut Row) {
    *y = x[row];
}

/// A model with its plans, its activations and the memory of its pages.
///
/// A token's logits have the same bits whatever else is in the step, and however the tokens before it were fed.
pub struct Forward<'m> {
    calls: Calls<'m>,
    replay: Replay,
    draft_replay: Replay,
    /// The host's copies: of one row of logits, and of each row's likeliest token with its log-probability.
    logits: Vec<f32>,
    likeliest: (Vec<u32>, Vec<f32>),
    logit_rows: usize,
}

impl<'m> Forward<'m> {
    /// Logits and likeliest tokens are those of the first `candidates` tokens.
    pub fn new(
        model: &'m Model,
        head: Option<&'m DraftHead>,
        room: &Room,
        candidates: usize,
    ) -> Result<Self> {
        Ok(Self {
            calls: Calls::new(model, head, room, candidates)?,
            replay: Replay::new(&model.stack.setup.device, room),
            draft_replay: Replay::new(&model.stack.setup.device, room),
            logits: vec![0.0; candidates],
            likeliest: (Vec::with_capacity(room.logit_rows), Vec::with_capacity(room.logit_rows)),
            logit_rows: 0,
        })
    }

    /// Rows of logits come in the order of the feeds. On a GPU this returns before the work has ended.
    pub fn run<'a>(&mut self, feeds: impl Iterator<Item = Feed<'a>> + Clone) -> Result<()> {
        let shape = self.replay.shape(feeds.clone());
        self.logit_rows = shape.logit_rows;
        self.likeliest.0.clear();
        if let Some((drafts, round)) = self.calls.drafts.as_mut().filter(|_| shape.guessed_rows() > 0) {
            let (sequences, rows) = (shape.guessed[0], shape.guessed_rows());
            let own = feeds.clone().take(sequences).map(|feed| Feed { open: None, ..feed });
            drafts.write(Shape { sequences, rows, logit_rows: rows, ..shape }, own)?;
            round.forget();
        }
        if shape.rows > 0 {
            self.calls.inputs.write(shape, feeds)?;
            self.replay.run(shape, |sink| self.calls.step(sink))?;
        }
        Ok(())
    }

    /// Has the draft head guess what follows the first token of each feed, in one recording. The feeds are equally long, and
    /// their other tokens only hold places. `guesses` gets as many as those, feed by feed. The last step's logits are lost.
    pub fn guess<'a>(
        &mut self,
        feeds: impl Iterator<Item = Feed<'a>> + Clone,
        guesses: &mut Vec<u32>,
    ) -> Result<()> {
        let (Calls { drafts, logits, .. }, shape) = (&mut self.calls, self.draft_replay.shape(feeds.clone()));
        let (drafts, round) = drafts.as_mut().context("the session has no draft head")?;
        self.logit_rows = 0;
        drafts.write(shape, feeds)?;
        self.draft_replay.run(shape, |sink| drafts.guess(logits, round, sink))?;
        Ok(round.read_guesses(shape, guesses)?)
    }

    fn check_row(&self, row: usize) -> Result<()> {
        ensure!(row < self.logit_rows, "there is no row {row} among {} rows of logits", self.logit_rows);
        Ok(())
    }

    /// What the last step found for the guesses of the feed that has this row, if the draft head guessed for it.
    pub fn verdict(&mut self, row: usize) -> Result<Option<Verdict<'_>>> {
        self.check_row(row)?;
        let shape = self.calls.inputs.shape();
        let round = self.calls.drafts.as_mut().filter(|_| row < shape.guessed_rows());
        Ok(round.map(|(_, round)| round.verdict(shape, row / shape.guessed[1])).transpose()?)
    }

    /// One of the last step's rows of logits, once the device has it.
    pub fn logits(&mut self, row: usize) -> Result<&[f32]> {
        self.check_row(row)?;
        let row = self.calls.logits.view().narrow(0, row..row + 1)?;
        row.narrow(1, 0..self.logits.len())?.read(&mut self.logits)?;
        Ok(&self.logits)
    }

    /// That row's likeliest token and its log-probability, which is NaN if the logits have no softmax.
    pub fn likeliest(&mut self, row: usize) -> Result<(u32, f32)> {
        let length = self.calls.inputs.shape().guessed[1];
        if let Some(verdict) = self.verdict(row)? {
            return Ok(verdict.likeliest(row % length));
        }
        let ((tokens, logprobs), rows) = (&mut self.likeliest, self.logit_rows);
        if tokens.is_empty() {
            logprobs.resize(rows, 0.0);
            self.calls.likeliest[1].view().narrow(0, 0..rows)?.read(logprobs)?;
            tokens.resize(rows, 0);
            self.calls.likeliest[0].view().narrow(0, 0..rows)?.read(tokens)?;
        }
        Ok((tokens[row], logprobs[row]))
    }
}

/// What lives on the device.
struct Calls<'m> {
    hidden: usize,
    embedding: Embedding,
    block_inputs: Option<BlockInputs<'m>>,
    gather: Plan<Kernel<gather>>,
    blocks: Vec<PlannedBlock<'m>>,
    head: Head<'m>,
    drafts: Option<(PlannedDrafts<'m>, Round)>,
    inputs: Inputs,
    work: Workspace,
    residual: Buffer,
    /// An output on its way to the residual, where it is not simply added.
    branch: Buffer,
    /// The rows of the residual that get logits, where not all do.
    wanted: Buffer,
    logits: Buffer,
    /// For each row of logits, the likeliest of the first `candidates` tokens, and its log-probability among them.
    likeliest: [Buffer; 2],
    candidates: usize,
}

impl<'m> Calls<'m> {
    fn new(
        model: &'m Model,
        draft_head: Option<&'m DraftHead>,
        room: &Room,
        candidates: usize,
    ) -> Result<Self> {
        let (stack, &Room { rows, logit_rows, .. }) = (&model.stack, room);
        let (setup, device, config) = (&stack.setup, &stack.setup.device, &stack.setup.config);
        let first_of = |index: usize| {
            stack.blocks.get(index).map_or(Ok(&model.head), |block| block.linear(Product::MixerInput))
        };
        let blocks = stack
            .blocks
            .iter()
            .enumerate()
            .map(|block| PlannedBlock::new((setup, room), block, first_of(block.0 + 1)?));
        let ends = (Some(stack.outer.vector(Purpose::LastNorm)?), first_of(0)?);
        let norms_outputs = config.blocks.iter().any(|block| block.norms_outputs);
        Ok(Self {
            hidden: config.hidden,
            embedding: Embedding::new(setup, &model.embedding, config.embedding_scale)?,
            block_inputs: BlockInputs::new(setup, rows, &stack.outer, first_of(0)?)?,
            gather: device.plan(gather(setup.dtype))?,
            blocks: blocks.collect::<Result<_>>()?,
            head: Head::new(setup, logit_rows, &model.head, ends, config.logit_cap)?,
            drafts: draft_head
                .map(|head| anyhow::Ok((PlannedDrafts::new(model, head, room)?, Round::new(setup, room)?)))
                .transpose()
                .context("the draft head")?,
            inputs: Inputs::new(device, room)?,
            work: Workspace::new(setup, room)?,
            residual: setup.activations(rows * config.hidden)?,
            branch: setup.activations(rows * config.hidden * usize::from(norms_outputs))?,
            wanted: setup.activations(logit_rows * config.hidden)?,
            logits: device.zeros(DType::F32, &[logit_rows, config.vocabulary])?,
            likeliest: [device.zeros(DType::U32, &[logit_rows])?, device.zeros(DType::F32, &[logit_rows])?],
            candidates,
        })
    }

    /// The model's pass, between any guesses and their acceptance.
    fn step(&mut self, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let has_guesses = self.inputs.shape().guessed_rows() > 0;
        if let Some((drafts, round)) = self.drafts.as_mut().filter(|_| has_guesses) {
            drafts.guess(&mut self.logits, round, sink)?;
            round.feed(&mut self.inputs, &mut self.logits, &self.work.scratch.layers, sink)?;
        }
        self.pass(sink)?;
        let drafts = self.drafts.as_mut().filter(|_| has_guesses);
        drafts.map_or(Ok(()), |(_, round)| round.accept(&self.inputs, &self.likeliest, sink))
    }

    fn pass(&mut self, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let Self { inputs, work, branch, .. } = self;
        let mut drafts = self.drafts.as_mut().map(|(drafts, _)| drafts);
        let (Shape { rows, logit_rows, .. }, hidden, count) =
            (inputs.shape(), self.hidden, self.blocks.len());
        let mut residual = matrix(&mut self.residual, rows, hidden)?;
        self.embedding.run(inputs.tokens()?, residual.view_mut(), &mut work.scratch, sink)?;
        if let Some(block_inputs) = &mut self.block_inputs {
            block_inputs.run(inputs.tokens()?, residual.view(), &mut work.scratch, sink)?;
        }
        // Past the last mixer, only the rows that get logits matter, unless something there needs every row.
        let narrows_early =
            self.block_inputs.is_none() && !drafts.as_ref().is_some_and(|own| own.reads(count - 1));
        let mut wanted = Some(&mut self.wanted).filter(|_| logit_rows < rows);
        let mut narrow = |all, sink: &mut Sink<'_>| {
            let Some(wanted) = wanted.take() else { return Ok(all) };
            let mut wanted = matrix(wanted, logit_rows, hidden)?;
            sink.take(self.gather.call((flatmul::ViewMut::view(&all), inputs.wanted()?, wanted.view_mut())))?;
            flatmul::Result::Ok(wanted)
        };

        for (index, block) in self.blocks.iter_mut().enumerate() {
            let is_narrowed = narrows_early && index + 1 == count;
            block.mixer.open(residual.view(), inputs, work, sink)?;
            if is_narrowed && logit_rows == 0 {
                return Ok(());
            }
            block.close_mixer((residual.view_mut(), branch), inputs, work, sink)?;
            if is_narrowed {
                residual = narrow(residual, sink)?;
            }
            let own_input = self.block_inputs.as_ref().map(|all| all.of_block(index, rows)).transpose()?;
            block.finish((residual.view_mut(), branch), own_input, (inputs, work), sink)?;
            if let Some(drafts) = drafts.as_mut().filter(|own| own.reads(index)) {
                drafts.observe(index, residual.view(), inputs, sink)?;
            }
        }
        if logit_rows == 0 {
            return Ok(());
        }

        let (residual, mut logits) =
            (narrow(residual, sink)?, self.logits.view_mut().narrow(0, 0..logit_rows)?);
        let [tokens, logprobs] =
            self.likeliest.each_mut().map(|buffer| buffer.view_mut().narrow(0, 0..logit_rows));
        self.head.run(residual.view(), logits.view_mut(), &mut work.scratch, sink)?;
        sink.take(work.scratch.layers.argmax(
            logits.view().narrow(1, 0..self.candidates)?,
            tokens?,
            logprobs?,
        ))
    }
}
