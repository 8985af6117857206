//! A model joined to a pool of pages: sequences that are fed tokens, and give logits.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::MAX_DRAFT_TOKENS;
use crate::model::{DraftHead, Feed, Forward, Model, Room, Verdict};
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
    /// A sequence may be truncated to this many tokens before its last step's first. Windows keep their pages for that. With
    /// recurrent blocks, it may be truncated to this many tokens before the furthest that it has reached.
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
    /// As in a [`Feed`].
    open: Option<usize>,
    /// Its rows of logits, as the caller knows them.
    logit_rows: Range<usize>,
    /// The tokens in its recurrent state, before the step and after.
    held: [usize; 2],
}

/// How far a sequence can be taken back.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// The tokens that never will be.
    settled: usize,
    /// The tokens in its recurrent state, which cannot be. It is 0 in a model without one.
    held: usize,
}

/// The plans, KV cache and activations of some sequences. Once it is made, only a GPU's recordings allocate.
pub struct Session<'m> {
    bounds: Bounds,
    vocabulary: usize,
    forward: Forward<'m>,
    pool: Pool,
    /// For each batch index.
    tables: Vec<Table>,
    progress: Vec<Progress>,
    /// The tokens in the log of a recurrent state, if the model has one.
    log_rows: Option<usize>,
    head: Option<&'m DraftHead>,
    /// Where the device has each of the last step's rows of logits.
    ran_rows: Vec<usize>,
    /// The next step. Sequences with guesses come first.
    queued: Vec<Queued>,
    tokens: Vec<u32>,
    logit_rows: usize,
}

impl<'m> Session<'m> {
    pub fn new(model: &'m Model, bounds: Bounds) -> Result<Self> {
        Self::with(model, None, bounds, model.config().vocabulary)
    }

    /// A session that can also [guess](Self::queue_guesses) up to `bounds.undo` tokens.
    pub fn with_head(model: &'m Model, head: &'m DraftHead, bounds: Bounds) -> Result<Self> {
        Self::with(model, Some(head), bounds, model.config().vocabulary)
    }

    /// A session whose logits and likeliest tokens are those of the first `candidates` tokens.
    pub(crate) fn with(
        model: &'m Model,
        head: Option<&'m DraftHead>,
        bounds: Bounds,
        candidates: usize,
    ) -> Result<Self> {
        let Bounds { sequences, tokens, cache_tokens, rows, logit_rows, undo } = bounds;
        let (context, windows) = (model.config().context, model.windows(head));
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
        let room = Room { sequences, tokens, rows, logit_rows, undo, windows: windows.clone(), pages };
        let forward = Forward::new(model, head, &room, candidates)?;
        let pool = Pool::new(windows, demand);
        Ok(Self {
            bounds,
            vocabulary: model.config().vocabulary,
            forward,
            tables: (0..sequences).map(|_| pool.table(tokens)).collect(),
            progress: vec![Progress::default(); sequences],
            log_rows: model.config().is_recurrent().then(|| room.log_rows()),
            head,
            pool,
            ran_rows: Vec::with_capacity(logit_rows),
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
            open: None,
            logit_rows: self.logit_rows..self.logit_rows + logit_rows,
            held: [0; 2],
        });
        self.tokens.extend(tokens);
        self.logit_rows += logit_rows;
        Ok(Some(self.logit_rows - logit_rows))
    }

    /// Runs what is queued. On a GPU it returns before the work has ended.
    pub fn run(&mut self) -> Result<()> {
        for Queued { batch_index, held, .. } in self.queued.iter_mut().filter(|_| self.log_rows.is_some()) {
            let (end, Progress { settled, held: before }) =
                (self.tables[*batch_index].len(), self.progress[*batch_index]);
            // The state takes in all that is settled, and all that its log has no room for.
            let after = if Some(end - before) > self.log_rows {
                end
            } else {
                settled.max(end.saturating_sub(self.bounds.undo)).clamp(before, end)
            };
            (*held, self.progress[*batch_index].held) = ([before, after], after);
        }
        self.ran_rows.resize(self.logit_rows, 0);
        for (place, row) in self.queued.iter().flat_map(|queued| queued.logit_rows.clone()).enumerate() {
            self.ran_rows[row] = place;
        }
        let result = self.forward.run(feeds(&self.queued, &self.tables, &self.tokens));
        self.clear_queue();
        result
    }

    /// A row that the last step lacks stays out of range.
    fn place_of(&self, row: usize) -> usize {
        self.ran_rows.get(row).copied().unwrap_or(row)
    }

    fn clear_queue(&mut self) {
        self.queued.clear();
        self.tokens.clear();
        self.logit_rows = 0;
    }

    /// Queues `given` and then places for the draft head's guesses, `1 + count` tokens in all, with logits after each. Gives the
    /// number of the first row, or `None` if there is no room.
    fn queue_block(&mut self, batch_index: usize, given: &[u32], count: usize) -> Result<Option<usize>> {
        let head = self.head.context("the session has no draft head")?;
        let most = self.bounds.undo.min(head.guesses()[1]).min(MAX_DRAFT_TOKENS);
        ensure!((1..=most).contains(&count), "the draft head guesses 1 to {most} tokens, not {count}");
        ensure!((1..=1 + count).contains(&given.len()), "a block starts with 1 to {} tokens", 1 + count);
        let (cached, rows) =
            (self.cached(batch_index), self.free_rows().min(self.bounds.logit_rows - self.logit_rows));
        if cached == 0 || cached + count >= self.bounds.tokens || count >= rows {
            return Ok(None);
        }
        let mut block = [head.placeholder(); 1 + MAX_DRAFT_TOKENS];
        block[..given.len()].copy_from_slice(given);
        self.queue(batch_index, &block[..=count], 1 + count)
    }

    /// Appends a certain token and `count` guesses to a sequence in the next step, which makes the guesses, verifies them and
    /// [accepts](Self::verdict) them without a return to the host. `given` is that token, and any that replace the first guesses.
    ///
    /// Gives the number of the first row of logits, or `None` if there is no room.
    pub fn queue_guesses(
        &mut self,
        batch_index: usize,
        given: &[u32],
        count: usize,
    ) -> Result<Option<usize>> {
        let place = self.queued.partition_point(|queued| queued.open.is_some());
        ensure!(place == 0 || self.queued[0].rows.len() == 1 + count, "a step has one count of guesses");
        let row = self.queue_block(batch_index, given, count)?;
        if row.is_some() {
            self.queued[place..].rotate_right(1);
            self.queued[place].open = Some(1 + count - given.len());
        }
        Ok(row)
    }

    /// What the last step found for the guesses that have this row of logits, once the device has it. `None` if the row came from
    /// [`Self::queue`].
    pub fn verdict(&mut self, row: usize) -> Result<Option<Verdict<'_>>> {
        self.forward.verdict(self.place_of(row))
    }

    /// Has the draft head only guess `count` tokens for some sequences, each given with the token that follows those in its cache.
    /// Nothing may be queued, and the last step's logits are lost.
    ///
    /// It passes over the sequences that there is no room for. `guessed` gets the batch indices of the others, and `guesses` their
    /// tokens in the same order.
    pub fn guess(
        &mut self,
        sequences: impl Iterator<Item = (usize, u32)>,
        count: usize,
        [guessed, guesses]: [&mut Vec<u32>; 2],
    ) -> Result<()> {
        ensure!(self.queued.is_empty(), "guesses are made between steps");
        guessed.clear();
        guesses.clear();
        for (batch_index, token) in sequences {
            guessed.extend(self.queue_block(batch_index, &[token], count)?.map(|_| batch_index as u32));
        }
        if !self.queued.is_empty() {
            self.forward.guess(feeds(&self.queued, &self.tables, &self.tokens), guesses)?;
        }
        self.clear_queue();
        guessed
            .iter()
            .try_for_each(|&index| self.truncate(index as usize, self.cached(index as usize) - 1 - count))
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
        self.forward.logits(self.place_of(row))
    }

    /// That row's likeliest token and its log-probability, which is NaN if the logits have no softmax.
    pub fn likeliest(&mut self, row: usize) -> Result<(u32, f32)> {
        self.forward.likeliest(self.place_of(row))
    }

    /// Forgets all but a sequence's first `length` tokens. The others leave no trace.
    pub fn truncate(&mut self, batch_index: usize, length: usize) -> Result<()> {
        ensure!(
            length >= self.progress[batch_index].held
                && self.pool.truncate(&mut self.tables[batch_index], length),
            "the cache cannot go back to {length} tokens"
        );
        Ok(())
    }

    /// Declares that a sequence's first `length` tokens, which need not be fed yet, will never be taken back. A recurrent state then
    /// takes them in at once, and spares the next step their replay.
    pub fn settle(&mut self, batch_index: usize, length: usize) {
        self.progress[batch_index].settled = length;
    }

    /// Forgets a sequence.
    pub fn release(&mut self, batch_index: usize) {
        self.progress[batch_index] = Progress::default();
        self.pool.release(&mut self.tables[batch_index]);
    }

    /// Starts `sequence`, with as much of it cached as others have shared, short of its last token. It
    /// refuses if the pool has no room for the rest.
    pub(crate) fn start(&mut self, batch_index: usize, sequence: &[u32]) -> bool {
        self.progress[batch_index] = Progress::default();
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
        self.settle(batch_index, sequence.len());
        // Pages are of no use without the recurrent state at their end, which is not kept.
        if self.log_rows.is_none() {
            self.pool.share(&mut self.tables[batch_index], sequence);
        }
    }
}

fn feeds<'a>(
    queued: &'a [Queued],
    tables: &'a [Table],
    tokens: &'a [u32],
) -> impl Iterator<Item = Feed<'a>> + Clone {
    queued.iter().map(|&Queued { batch_index, ref rows, open, ref logit_rows, held }| Feed {
        batch_index,
        held,
        start: tables[batch_index].len() - rows.len(),
        tokens: &tokens[rows.clone()],
        open,
        logit_rows: logit_rows.len(),
        pages: tables[batch_index].pages(),
    })
}
