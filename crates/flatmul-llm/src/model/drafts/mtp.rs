//! Multi-token prediction: one block that turns a token and the state before it into the next state.
//!
//! We store that pair at the token's own position, one later than the head was trained with. Rope is relative, so that changes no
//! score, and a position then depends on no later token. Position 0 has no pair, and is hidden.

use anyhow::Result;
use flatmul::{Buffer, DType, Kernel, Plan, ShortConvolution, View};

use super::round::as_float;
use crate::checkpoint::{Product, Purpose};
use crate::model::block::{Half, PlannedBlock, Workspace};
use crate::model::calls::{Sink, matrix};
use crate::model::ends::{Embedding, Head};
use crate::model::inputs::{Feed, Inputs, Shape};
use crate::model::linear::FusedProduct;
use crate::model::setup::Room;
use crate::model::{Model, Stack};

pub struct PlannedMtp<'m> {
    /// Of the model.
    pub last_block: usize,
    pair: Pair<'m>,
    head: Head<'m>,
    /// The weights of the model's last norm, and of the head's.
    last_norms: [Buffer; 2],
    /// A convolution that gives each row the one before it, its weights, and its history.
    delay: (Plan<ShortConvolution>, Buffer, Buffer),
    /// The model's normed states, and the state before each row.
    states: [Buffer; 2],
    /// Each guess is a step of its own, with one row for each sequence.
    rounds: Vec<Inputs>,
    round_count: usize,
    /// Round by round.
    guesses: Buffer,
    as_float: Plan<Kernel<as_float>>,
    logprobs: Buffer,
}

/// What takes a token and a state into the head's block.
struct Pair<'m> {
    embedding: Embedding,
    /// Of the embedding, and of the state.
    norms: [Buffer; 2],
    epsilon: f32,
    join: FusedProduct<'m>,
    block: PlannedBlock<'m>,
    work: Workspace,
    joined: Buffer,
    residual: Buffer,
}

impl Pair<'_> {
    /// Stores the keys and values of these pairs, and leaves the block's input in the residual.
    fn open(
        &mut self,
        tokens: View<'_>,
        states: View<'_>,
        inputs: &Inputs,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let ([rows, hidden], scratch) = ([0, 1].map(|axis| states.shape()[axis]), &mut self.work.scratch);
        let (mut joined, mut residual) =
            (matrix(&mut self.joined, rows, 2 * hidden)?, matrix(&mut self.residual, rows, hidden)?);
        self.embedding.run(tokens, residual.view_mut(), scratch, sink)?;
        for (half, x) in [residual.view(), states].into_iter().enumerate() {
            let y = joined.view_mut().narrow(1, half * hidden..(half + 1) * hidden)?;
            sink.take(scratch.layers.rms_norm(x, self.norms[half].view(), self.epsilon, y))?;
        }
        self.join.run((joined.view(), &mut scratch.rotated), residual.view_mut(), sink)?;
        self.block.mixer.open(residual.view(), inputs, &mut self.work, sink)
    }
}

impl<'m> PlannedMtp<'m> {
    pub fn new(model: &'m Model, stack: &'m Stack, room: &Room) -> Result<Self> {
        let (setup, device, hidden) = (&stack.setup, &stack.setup.device, stack.setup.config.hidden);
        let vector = |purpose| stack.outer.vector(purpose)?.upload(setup);
        let rows = |width: usize| setup.activations(room.rows * width * hidden);
        let (join, first) =
            (stack.outer.linear(Product::Join)?, stack.blocks[0].linear(Product::MixerInput)?);
        let weights = setup.floats(&[vec![1.0; hidden], vec![0.0; hidden]].concat(), &[2, hidden])?;
        // The first guess puts a row of its own in the history.
        let history = device.zeros(setup.dtype, &[room.sequences, room.undo + 2, hidden])?;
        let single_rows = Room { rows: room.sequences, logit_rows: room.sequences, ..room.clone() };
        Ok(Self {
            last_block: model.config().blocks.len() - 1,
            pair: Pair {
                embedding: Embedding::new(setup, &model.embedding, None)?,
                norms: [vector(Purpose::EmbeddingNorm)?, vector(Purpose::StateNorm)?],
                epsilon: setup.config.epsilon,
                join: join.plan_input(setup, room.rows, (None, first))?,
                block: PlannedBlock::new((setup, room), (0, &stack.blocks[0]), &model.head)?,
                work: Workspace::new(setup, room)?,
                joined: rows(2)?,
                residual: rows(1)?,
            },
            head: Head::new(setup, room.sequences, &model.head, (None, join), None)?,
            last_norms: [
                model.stack.outer.vector(Purpose::LastNorm)?.upload(setup)?,
                vector(Purpose::LastNorm)?,
            ],
            delay: (device.plan(ShortConvolution::new(setup.dtype, 2))?, weights, history),
            states: [rows(1)?, rows(1)?],
            rounds: (0..room.undo).map(|_| Inputs::new(device, &single_rows)).collect::<Result<_, _>>()?,
            round_count: 0,
            guesses: device.zeros(DType::U32, &[room.undo * room.sequences])?,
            as_float: device.plan(as_float(DType::F32))?,
            logprobs: device.zeros(DType::F32, &[room.sequences])?,
        })
    }

    pub fn observe(&mut self, x: View<'_>, inputs: &Inputs, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let ([rows, hidden], [normed, earlier]) = ([0, 1].map(|axis| x.shape()[axis]), &mut self.states);
        let (mut normed, mut earlier) = (matrix(normed, rows, hidden)?, matrix(earlier, rows, hidden)?);
        let (plan, weights, history) = &mut self.delay;
        sink.take(self.pair.work.scratch.layers.rms_norm(
            x,
            self.last_norms[0].view(),
            self.pair.epsilon,
            normed.view_mut(),
        ))?;
        sink.take(plan.call(
            normed.view(),
            weights.view(),
            history.view_mut(),
            inputs.state_slots()?,
            earlier.view_mut(),
        ))?;
        self.pair.open(inputs.tokens()?, earlier.view(), inputs, sink)
    }

    pub fn write<'a>(
        &mut self,
        shape: Shape,
        feeds: impl Iterator<Item = Feed<'a>> + Clone,
    ) -> flatmul::Result<()> {
        self.round_count = shape.rows / shape.sequences - 1;
        let shape = Shape { rows: shape.sequences, logit_rows: shape.sequences, ..shape };
        self.rounds[..self.round_count].iter_mut().enumerate().try_for_each(|(round, inputs)| {
            let one = move |feed: Feed<'a>| Feed {
                start: feed.start + round,
                tokens: &feed.tokens[round..=round],
                logit_rows: 1,
                ..feed
            };
            inputs.write(shape, feeds.clone().map(one))
        })
    }

    pub fn guess(
        &mut self,
        logits: &mut Buffer,
        blocks: &mut Buffer,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (rows, (plan, weights, history), [unused, state]) =
            (self.rounds[0].shape().sequences, &mut self.delay, &mut self.states);
        let (hidden, mut logits) = (weights.shape()[1], logits.view_mut().narrow(0, 0..rows)?);
        let mut state = matrix(state, rows, hidden)?;
        // Any finite rows will do to fetch the states before them.
        let any = self.pair.norms[0].view();
        let mut filler = matrix(unused, rows, hidden)?;
        sink.take(
            self.pair.work.scratch.layers.copy(any.strided(0, &[rows, hidden], &[0, 1])?, filler.view_mut()),
        )?;
        sink.take(plan.call(
            filler.view(),
            weights.view(),
            history.view_mut(),
            self.rounds[0].state_slots()?,
            state.view_mut(),
        ))?;

        for (round, inputs) in self.rounds[..self.round_count].iter().enumerate() {
            let of_round = |round: usize| round * rows..(round + 1) * rows;
            let tokens = if round == 0 {
                inputs.tokens()?
            } else {
                self.guesses.view().narrow(0, of_round(round - 1))?
            };
            self.pair.open(tokens, state.view(), inputs, sink)?;
            let Pair { block, work, joined, residual, epsilon, .. } = &mut self.pair;
            let mut residual = matrix(residual, rows, hidden)?;
            block.close_mixer((residual.view_mut(), joined), inputs, work, sink)?;
            block.finish((residual.view_mut(), joined), None, (inputs, work), sink)?;
            sink.take(work.scratch.layers.rms_norm(
                residual.view(),
                self.last_norms[1].view(),
                *epsilon,
                state.view_mut(),
            ))?;
            self.head.run(state.view(), logits.view_mut(), &mut work.scratch, sink)?;
            let guesses = self.guesses.view_mut().narrow(0, of_round(round))?;
            sink.take(work.scratch.layers.argmax(
                logits.view(),
                guesses,
                self.logprobs.view_mut().narrow(0, 0..rows)?,
            ))?;
        }
        let count = self.round_count;
        let guesses =
            self.guesses.view().narrow(0, 0..count * rows)?.reshape(&[count, rows])?.transpose(0, 1)?;
        let blocks = matrix(blocks, rows, 1 + count)?.reshape(&[rows, 1 + count, 1])?;
        sink.take(self.as_float.call((guesses, blocks.narrow(1, 1..1 + count)?)))
    }
}
