//! One sequence's state.

use anyhow::{Result, ensure};
use flatmul::{DeviceId, Recording};

use super::Model;
use super::calls::Sink;
use super::forward::{Bounds, Forward, Step};

/// The most rows in one step. A longer prompt is fed in pieces, which changes no bit.
const MAX_STEP_ROWS: usize = 256;
/// A step that follows others and has logits is taken for a step of decoding, and recorded, up to this many rows.
const MAX_RECORDED_ROWS: usize = 128;
/// A recording serves a stretch of lengths: this many, or an eighth to a quarter of the length if that is more.
const STRETCH: usize = 256;

/// The plans, KV cache and activations of one sequence. Once it is made, only a GPU's recordings allocate.
///
/// A token's logits have the same bits however the tokens up to it were cut into feeds.
pub struct Session<'m> {
    model: &'m Model,
    bounds: Bounds,
    forward: Forward<'m>,
    /// Those of the present stretch.
    recordings: Vec<(Step, Recording)>,
    inputs: Vec<u32>,
    logits: Vec<f32>,
    likeliest: (Vec<u32>, Vec<f32>),
    length: usize,
    /// Rows of logits that the last feed wrote.
    logit_rows: usize,
}

impl<'m> Session<'m> {
    pub fn new(model: &'m Model, bounds: Bounds) -> Result<Self> {
        Self::choosing_among(model, bounds, model.config.vocabulary)
    }

    /// A session whose logits and likeliest tokens are those of the first `candidates` tokens.
    pub(crate) fn choosing_among(model: &'m Model, bounds: Bounds, candidates: usize) -> Result<Self> {
        let (Bounds { tokens, logit_rows, .. }, context) = (bounds, model.config.context);
        ensure!(tokens <= context, "{tokens} tokens are more than the model's context of {context}");
        let bounds = Bounds { rows: bounds.rows.min(MAX_STEP_ROWS).max(logit_rows).max(1), ..bounds };
        Ok(Self {
            model,
            bounds,
            forward: Forward::new(model, bounds, candidates)?,
            recordings: Vec::new(),
            inputs: Vec::with_capacity(1 + 2 * bounds.rows),
            logits: vec![0.0; candidates],
            likeliest: (Vec::with_capacity(logit_rows), Vec::with_capacity(logit_rows)),
            length: 0,
            logit_rows: 0,
        })
    }

    /// How many tokens the cache holds.
    pub fn cached(&self) -> usize {
        self.length
    }

    /// Forgets all but the first `length` tokens. The others leave no trace.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Appends `tokens` to the sequence, and computes the logits after each of the last `logit_rows`. On a GPU
    /// it returns before the work has ended.
    pub fn feed(&mut self, tokens: &[u32], logit_rows: usize) -> Result<()> {
        let (bounds, total, vocabulary) =
            (self.bounds, self.length + tokens.len(), self.model.config.vocabulary);
        ensure!(total <= bounds.tokens, "{total} tokens do not fit a cache for {}", bounds.tokens);
        let most = bounds.logit_rows.min(tokens.len());
        ensure!(logit_rows <= most, "this feed gives at most {most} rows of logits, not {logit_rows}");
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            anyhow::bail!("token {token} is outside the model's vocabulary of {vocabulary}");
        }
        // Cut from the end, so that the last piece holds every row that needs logits.
        for piece in tokens.rchunks(bounds.rows).rev() {
            self.step(piece, if self.length + piece.len() == total { logit_rows } else { 0 })?;
            self.length += piece.len();
        }
        self.logit_rows = logit_rows;
        self.likeliest.0.clear();
        Ok(())
    }

    fn check_row(&self, row: usize) -> Result<()> {
        ensure!(row < self.logit_rows, "there is no row {row} among {} rows of logits", self.logit_rows);
        Ok(())
    }

    /// One of the last feed's rows of logits, once the device has it.
    pub fn logits(&mut self, row: usize) -> Result<&mut [f32]> {
        self.check_row(row)?;
        self.forward
            .logits
            .view()
            .narrow(0, row..row + 1)?
            .narrow(1, 0..self.logits.len())?
            .read(&mut self.logits)?;
        Ok(&mut self.logits)
    }

    /// That row's likeliest token and its log-probability, which is NaN if the logits have no softmax.
    pub fn likeliest(&mut self, row: usize) -> Result<(u32, f32)> {
        self.check_row(row)?;
        let ((tokens, logprobs), rows) = (&mut self.likeliest, self.logit_rows);
        if tokens.is_empty() {
            logprobs.resize(rows, 0.0);
            self.forward.likeliest[1].view().narrow(0, 0..rows)?.read(logprobs)?;
            tokens.resize(rows, 0);
            self.forward.likeliest[0].view().narrow(0, 0..rows)?.read(tokens)?;
        }
        Ok((tokens[row], logprobs[row]))
    }

    fn step(&mut self, tokens: &[u32], logit_rows: usize) -> flatmul::Result<()> {
        let (device, rows, end) = (&self.model.device, tokens.len(), self.length + tokens.len());
        self.inputs.clear();
        self.inputs.extend(
            [end as u32].into_iter().chain(tokens.iter().copied()).chain(self.length as u32..end as u32),
        );
        // The write waits for the steps before, which settles the cache.
        self.forward.inputs.view_mut().narrow(0, 0..self.inputs.len())?.write(&self.inputs)?;
        if device.id() == DeviceId::Cpu || self.length == 0 || logit_rows == 0 || rows > MAX_RECORDED_ROWS {
            return self
                .forward
                .step(Step { rows, logit_rows, settled: self.length, reach: end }, &mut Sink(None));
        }
        let stretch = STRETCH.max(1 << self.length.ilog2() >> 2);
        let settled = self.length / stretch * stretch;
        let step =
            Step { rows, logit_rows, settled, reach: (settled + stretch + rows - 1).min(self.bounds.tokens) };
        self.recordings.retain(|(known, _)| known.settled == settled);
        if let Some((_, recording)) = self.recordings.iter().find(|(known, _)| *known == step) {
            return recording.run();
        }
        let mut recorder = device.recorder()?;
        self.forward.step(step, &mut Sink(Some(&mut recorder)))?;
        let recording = recorder.finish()?;
        recording.run()?;
        self.recordings.push((step, recording));
        Ok(())
    }
}
