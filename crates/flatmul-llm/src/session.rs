//! A model joined to a pool of pages: sequences that are fed tokens, and give logits.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::model::{Feed, Forward, Model, Room};
use crate::pages::{Demand, Pool, Table};

/// The most tokens of prompts in one step. A longer prompt is fed in pieces, which changes no bit.
pub const PROMPT_ROWS: usize = 256;

/// A slot's number must fit the kernels' 31 bits.
const MAX_CACHE_TOKENS: usize = 1 << 30;

/// What a [`Session`] has room for.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Sequences at once. Each has a batch index, counted from 0.
    pub sequences: usize,
    /// Tokens in one sequence.
    pub tokens: usize,
    /// Tokens in the pool. A sequence takes whole pages.
    pub cache_tokens: usize,
    /// Tokens in one step.
    pub rows: usize,
    /// Rows of logits from one step.
    pub logit_rows: usize,
    /// A sequence may be truncated to this many tokens before its last step's first. Windows keep their pages for that.
    pub undo: usize,
}

impl Bounds {
    /// For one sequence of `tokens`, with logits for up to `logit_rows` at a time.
    pub fn single(tokens: usize, logit_rows: usize) -> Self {
        let rows = tokens.min(PROMPT_ROWS).max(logit_rows);
        Self { sequences: 1, tokens, cache_tokens: tokens, rows, logit_rows, undo: 0 }
    }
}

/// One sequence's part of the next step.
struct Queued {
    batch_index: usize,
    /// Its tokens, among those of the step.
    rows: Range<usize>,
    logit_rows: usize,
}

/// The plans, KV cache and activations of some sequences. Once it is made, only a GPU's recordings allocate.
pub struct Session<'m> {
    bounds: Bounds,
    vocabulary: usize,
    forward: Forward<'m>,
    pool: Pool,
    /// For each batch index.
    tables: Vec<Table>,
    /// The next step.
    queued: Vec<Queued>,
    tokens: Vec<u32>,
    logit_rows: usize,
}

impl<'m> Session<'m> {
    pub fn new(model: &'m Model, bounds: Bounds) -> Result<Self> {
        Self::choosing_among(model, bounds, model.config().vocabulary)
    }

    /// A session whose logits and likeliest tokens are those of the first `candidates` tokens.
    pub(crate) fn choosing_among(model: &'m Model, bounds: Bounds, candidates: usize) -> Result<Self> {
        let Bounds { sequences, tokens, cache_tokens, rows, logit_rows, undo } = bounds;
        let (context, windows) = (model.config().context, model.windows());
        ensure!(tokens <= context, "{tokens} tokens are more than the model's context of {context}");
        ensure!(
            tokens <= cache_tokens,
            "a sequence of {tokens} tokens does not fit a cache for {cache_tokens}"
        );
        ensure!(
            cache_tokens <= MAX_CACHE_TOKENS,
            "a cache holds at most {MAX_CACHE_TOKENS} tokens, not {cache_tokens}"
        );
        let demand = Demand { sequences, tokens: cache_tokens, rows, undo };
        let pages = windows.iter().map(|&window| demand.pages(window)).collect();
        let forward = Forward::new(model, &Room { sequences, tokens, rows, logit_rows, pages }, candidates)?;
        let pool = Pool::new(windows, demand);
        Ok(Self {
            bounds,
            vocabulary: model.config().vocabulary,
            forward,
            tables: (0..sequences).map(|_| pool.table(tokens)).collect(),
            pool,
            queued: Vec::with_capacity(sequences),
            tokens: Vec::with_capacity(rows),
            logit_rows: 0,
        })
    }

    /// How many tokens a sequence has in the cache, with those that are queued.
    pub fn cached(&self, batch_index: usize) -> usize {
        self.tables[batch_index].len()
    }

    /// How many more tokens the next step can take.
    pub(crate) fn free_rows(&self) -> usize {
        self.bounds.rows - self.tokens.len()
    }

    /// Whether every queued token gets logits, as when no prompt is being read.
    pub(crate) fn is_all_wanted(&self) -> bool {
        self.logit_rows == self.tokens.len()
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => bail!("token {token} is outside the model's vocabulary of {}", self.vocabulary),
            None => Ok(()),
        }
    }

    /// Appends `tokens` to a sequence in the next step, with logits after each of the last `logit_rows`. Gives
    /// the number of the first such row, or `None` if the pool has too few pages.
    pub fn queue(&mut self, batch_index: usize, tokens: &[u32], logit_rows: usize) -> Result<Option<usize>> {
        let (bounds, total) = (self.bounds, self.cached(batch_index) + tokens.len());
        ensure!(total <= bounds.tokens, "{total} tokens do not fit a cache for {}", bounds.tokens);
        ensure!((1..=self.free_rows()).contains(&tokens.len()), "a step takes 1 to {} tokens", bounds.rows);
        let most = (bounds.logit_rows - self.logit_rows).min(tokens.len());
        ensure!(logit_rows <= most, "this feed gives at most {most} rows of logits, not {logit_rows}");
        ensure!(
            self.queued.iter().all(|queued| queued.batch_index != batch_index),
            "sequence {batch_index} is already in this step"
        );
        self.check_tokens(tokens)?;
        if !self.pool.grow(&mut self.tables[batch_index], tokens.len()) {
            return Ok(None);
        }
        self.queued.push(Queued {
            batch_index,
            rows: self.tokens.len()..self.tokens.len() + tokens.len(),
            logit_rows,
        });
        self.tokens.extend(tokens);
        self.logit_rows += logit_rows;
        Ok(Some(self.logit_rows - logit_rows))
    }

    /// Runs what is queued. On a GPU it returns before the work has ended.
    pub fn run(&mut self) -> Result<()> {
        let result =
            self.forward.run(self.queued.iter().map(|Queued { batch_index, rows, logit_rows }| Feed {
                start: self.tables[*batch_index].len() - rows.len(),
                tokens: &self.tokens[rows.clone()],
                logit_rows: *logit_rows,
                pages: self.tables[*batch_index].pages(),
            }));
        self.queued.clear();
        self.tokens.clear();
        self.logit_rows = 0;
        result
    }

    /// Queues and runs one sequence's tokens, in as many steps as they take.
    pub fn feed(&mut self, batch_index: usize, tokens: &[u32], logit_rows: usize) -> Result<()> {
        let total = self.cached(batch_index) + tokens.len();
        // Cut from the end, so that the last piece holds every row that needs logits.
        for piece in tokens.rchunks(self.bounds.rows).rev() {
            let logit_rows = if self.cached(batch_index) + piece.len() == total { logit_rows } else { 0 };
            ensure!(self.queue(batch_index, piece, logit_rows)?.is_some(), "the KV cache is full");
            self.run()?;
        }
        Ok(())
    }

    /// One of the last step's rows of logits, once the device has it.
    pub fn logits(&mut self, row: usize) -> Result<&[f32]> {
        self.forward.logits(row)
    }

    /// That row's likeliest token and its log-probability, which is NaN if the logits have no softmax.
    pub fn likeliest(&mut self, row: usize) -> Result<(u32, f32)> {
        self.forward.likeliest(row)
    }

    /// Forgets all but a sequence's first `length` tokens. The others leave no trace.
    pub fn truncate(&mut self, batch_index: usize, length: usize) -> Result<()> {
        ensure!(
            self.pool.truncate(&mut self.tables[batch_index], length),
            "the cache cannot go back to {length} tokens"
        );
        Ok(())
    }

    /// Forgets a sequence.
    pub(crate) fn release(&mut self, batch_index: usize) {
        self.pool.release(&mut self.tables[batch_index]);
    }

    /// Starts `sequence`, with as much of it cached as others have shared, short of its last token. It
    /// refuses if the pool has no room for the rest.
    pub(crate) fn start(&mut self, batch_index: usize, sequence: &[u32]) -> bool {
        self.pool.adopt(&mut self.tables[batch_index], &sequence[..sequence.len() - 1]);
        let has_room = self.has_room(batch_index, sequence.len());
        if !has_room {
            self.release(batch_index);
        }
        has_room
    }

    /// Whether the pool has the pages for a sequence to grow to `length` tokens.
    pub(crate) fn has_room(&self, batch_index: usize, length: usize) -> bool {
        self.pool.has_room(&self.tables[batch_index], length)
    }

    /// Lets others use what this one has of `sequence`, which it will never take back. That holds from the next
    /// step on, since each block stores all of a step's keys before it reads any.
    pub(crate) fn share(&mut self, batch_index: usize, sequence: &[u32]) {
        self.pool.share(&mut self.tables[batch_index], sequence);
    }
}
