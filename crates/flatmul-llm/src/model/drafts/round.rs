//! The two ends of a round on the device: guesses become the tokens of the step that verifies them, and are then accepted.
//!
//! Row-wise kernels write only floats, so tokens pass through here as f32, which holds them exactly.

use anyhow::{Result, ensure};
use flatmul::{Buffer, DType, Kernel, Layers, Plan};

use crate::model::calls::{Sink, matrix};
use crate::model::inputs::{Inputs, Shape};
use crate::model::setup::{Room, Setup};

#[flatmul::kernel]
pub(super) fn as_float(token: Index, y: &mut Row<f32>) {
    *y = token as f32;
}

/// A row whose largest element is at the token that the host gave, or else at the guess.
#[flatmul::kernel]
fn point_at(given: Index, guess: &Row<f32>, y: &mut Row<f32>) {
    let token = if given < 0 { guess[0] as i32 } else { given };
    *y = if column() == token { 1.0 } else { 0.0 };
}

/// The numbers that the host gets for each row: its token, the likeliest after it, and that one's log-probability.
const FIELDS: usize = 3;

#[flatmul::kernel]
fn note(token: Index, likeliest: Index, logprob: &Row<f32>, y: &mut Row<f32>) {
    *y = if column() == 0 {
        token as f32
    } else if column() == 1 {
        likeliest as f32
    } else {
        logprob[0]
    };
}

/// The notes of a block, and then how many guesses come before the first that is not the likeliest token of the row before it.
#[flatmul::kernel]
fn accept(notes: &Row<f32>, y: &mut Row<f32>) {
    let (at, end, row) = (column(), notes.len(), column() / FIELDS as i32);
    let is_token = (row > 0) & (at == row * FIELDS as i32);
    let stops = is_token & ((at == end) | (notes[at] != notes[at + 1 - FIELDS as i32]));
    let accepted = (if stops { (row - 1) as f32 } else { end as f32 }).minimum();
    *y = if at < end { notes[at] } else { accepted };
}

/// What a step found for one sequence's guesses. Its rows are a known token, and then the guesses.
#[derive(Clone, Copy)]
pub struct Verdict<'a>(&'a [f32]);

impl<'a> Verdict<'a> {
    /// The tokens of the rows after the first.
    pub fn guesses(self) -> impl Iterator<Item = u32> + 'a {
        self.0.chunks_exact(FIELDS).skip(1).map(|row| row[0] as u32)
    }

    /// How many of them greedy decoding accepts.
    pub fn accepted(self) -> usize {
        self.0[self.0.len() - 1] as usize
    }

    pub(crate) fn likeliest(self, row: usize) -> (u32, f32) {
        (self.0[FIELDS * row + 1] as u32, self.0[FIELDS * row + 2])
    }
}

pub struct Round {
    point_at: Plan<Kernel<point_at>>,
    note: Plan<Kernel<note>>,
    accept: Plan<Kernel<accept>>,
    /// A head leaves `[sequences, 1 + guesses]` here, whose first column is not used.
    pub guesses: Buffer,
    notes: Buffer,
    verdicts: Buffer,
    /// The host's copy of those, once it is read.
    host: Vec<f32>,
}

impl Round {
    pub fn new(Setup { device, config, .. }: &Setup, room: &Room) -> Result<Self> {
        let most = 1 << f32::MANTISSA_DIGITS;
        ensure!(config.vocabulary <= most, "it takes up to {most} tokens, not {}", config.vocabulary);
        let (floats, numbers) =
            (|count| device.zeros(DType::F32, &[count]), FIELDS * room.logit_rows + room.sequences);
        Ok(Self {
            point_at: device.plan(point_at(DType::F32))?,
            note: device.plan(note(DType::F32))?,
            accept: device.plan(accept(DType::F32))?,
            guesses: floats(room.logit_rows)?,
            notes: floats(numbers)?,
            verdicts: floats(numbers)?,
            host: Vec::with_capacity(numbers),
        })
    }

    /// Puts the guesses in the open places among the step's tokens. It spoils `logits`.
    pub fn feed(
        &mut self,
        inputs: &mut Inputs,
        logits: &mut Buffer,
        layers: &Plan<Layers>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let rows = 0..inputs.shape().guessed_rows();
        let (given, mut logits) =
            (inputs.tokens()?.narrow(0, rows.clone())?, logits.view_mut().narrow(0, rows.clone())?);
        sink.take(self.point_at.call((
            given,
            matrix(&mut self.guesses, rows.end, 1)?.view(),
            logits.view_mut(),
        )))?;
        let tokens = inputs.tokens_mut()?.narrow(0, rows.clone())?;
        sink.take(layers.argmax(logits.view(), tokens, self.notes.view_mut().narrow(0, rows)?))
    }

    /// Holds the step's tokens against its likeliest ones, which come with their log-probabilities.
    pub fn accept(
        &mut self,
        inputs: &Inputs,
        likeliest: &[Buffer; 2],
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (Shape { guessed: [sequences, length], .. }, rows) =
            (inputs.shape(), inputs.shape().guessed_rows());
        let [tokens, likeliest, logprobs] =
            [inputs.tokens()?, likeliest[0].view(), likeliest[1].view()].map(|all| all.narrow(0, 0..rows));
        let notes = matrix(&mut self.notes, rows, FIELDS)?;
        sink.take(self.note.call((tokens?, likeliest?, logprobs?.reshape(&[rows, 1])?, notes)))?;
        let (notes, verdicts) = (
            matrix(&mut self.notes, sequences, FIELDS * length)?,
            matrix(&mut self.verdicts, sequences, FIELDS * length + 1)?,
        );
        sink.take(self.accept.call((notes.view(), verdicts)))
    }

    /// Drops the host's copy of the last step's verdicts.
    pub fn forget(&mut self) {
        self.host.clear();
    }

    /// That of one sequence in a step of this shape, once the device has it. The first waits, and reads all.
    pub fn verdict(&mut self, shape: Shape, sequence: usize) -> flatmul::Result<Verdict<'_>> {
        let width = FIELDS * shape.guessed[1] + 1;
        if self.host.is_empty() {
            self.host.resize(shape.guessed[0] * width, 0.0);
            self.verdicts.view().narrow(0, 0..self.host.len())?.read(&mut self.host)?;
        }
        Ok(Verdict(&self.host[sequence * width..][..width]))
    }

    /// Reads the guesses themselves, where no step has verified them.
    pub fn read_guesses(&mut self, shape: Shape, guesses: &mut Vec<u32>) -> flatmul::Result<()> {
        self.host.resize(shape.rows, 0.0);
        self.guesses.view().narrow(0, 0..shape.rows)?.read(&mut self.host)?;
        let blocks = self.host.chunks(shape.rows / shape.sequences);
        guesses.extend(blocks.flat_map(|block| &block[1..]).map(|&token| token as u32));
        Ok(())
    }
}
