//! Which sequences are in a step, and with how many tokens: continuous batching with chunked prompts.
//!
//! Sequences are served in the order in which they came. Each takes the rows that it can use, so those that decode
//! advance in every step, and a prompt gets what they leave. A waiting sequence starts once the batch has a place for
//! it, a row, and the pages for its prompt. By then every earlier prompt is queued whole, so a prefix that they share is
//! computed once.
//!
//! When a sequence needs a page and there is none, the youngest gives up all of its own, and waits to be computed
//! again. The pool holds any one sequence, so the oldest always advances.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use super::sequence::Sequence;
use crate::Session;

pub struct Scheduler {
    /// Oldest first. Only the last can be in the middle of its prompt.
    pub running: Vec<Sequence>,
    /// Oldest first, and all younger than those that run.
    waiting: VecDeque<Sequence>,
    /// Those that the last step ended.
    pub ended: Vec<Sequence>,
    free_indices: Vec<usize>,
    /// With a draft head: its guesses for a sequence, and the most sequences of a step that get them.
    guesses: Option<[usize; 2]>,
    /// How often a sequence has given up its pages.
    pub preempted: usize,
}

impl Scheduler {
    pub fn new(sequences: usize, guesses: Option<[usize; 2]>) -> Self {
        Self {
            running: Vec::with_capacity(sequences),
            waiting: VecDeque::new(),
            ended: Vec::with_capacity(sequences),
            free_indices: (0..sequences).rev().collect(),
            guesses,
            preempted: 0,
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn unfinished(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    /// Queues the next step in the session.
    pub fn schedule(&mut self, session: &mut Session<'_>) -> Result<()> {
        self.ended.clear();
        self.running.iter_mut().for_each(Sequence::begin_step);
        // One that starts now gets no guesses: the pages that it shares may be computed only in this step.
        let (mut index, preempted, started) = (0, self.preempted, self.running.len());
        while session.free_rows() > 0
            && (index < self.running.len() || self.preempted == preempted && self.admit(session))
        {
            let sequence = &mut self.running[index];
            let guesses =
                self.guesses.filter(|&[_, most]| index < most.min(started) && sequence.wants_guess());
            if queue(sequence, guesses.map(|[count, _]| count), session)? {
                index += 1;
            } else if sequence.draft_length() > 0 {
                sequence.drop_draft();
            } else {
                ensure!(self.running.len() > 1, "the KV cache is too small for one sequence");
                let mut youngest = self.vacate(self.running.len() - 1, session);
                youngest.drop_draft();
                self.waiting.push_front(youngest);
                self.preempted += 1;
            }
        }
        Ok(())
    }

    /// Starts the oldest waiting sequence, if there is room.
    fn admit(&mut self, session: &mut Session<'_>) -> bool {
        // A request for no tokens has ended before it starts.
        while let Some(empty) = self.waiting.pop_front_if(|sequence| sequence.end.is_some()) {
            self.ended.push(empty);
        }
        let Some(&batch_index) = self.free_indices.last() else { return false };
        let Some(mut sequence) =
            self.waiting.pop_front_if(|sequence| session.start(batch_index, &sequence.tokens))
        else {
            return false;
        };
        self.free_indices.pop();
        sequence.batch_index = batch_index;
        sequence.reused.get_or_insert(session.cached(batch_index));
        sequence.tokens.reserve_exact(sequence.max_length - sequence.tokens.len());
        self.running.push(sequence);
        true
    }

    fn vacate(&mut self, index: usize, session: &mut Session<'_>) -> Sequence {
        let sequence = self.running.remove(index);
        session.release(sequence.batch_index);
        self.free_indices.push(sequence.batch_index);
        sequence
    }

    /// Frees the places and pages of the sequences that have ended.
    pub fn retire(&mut self, session: &mut Session<'_>) {
        while let Some(index) = self.running.iter().position(|sequence| sequence.end.is_some()) {
            let sequence = self.vacate(index, session);
            self.ended.push(sequence);
        }
    }

    pub fn cancel(&mut self, id: u64, session: &mut Session<'_>) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => drop(self.vacate(index, session)),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }
}

/// Queues as many of the tokens that the cache lacks as the step has rows for. After a single one come this many `guesses` of the
/// draft head, if there is room. `false` if there are too few pages.
fn queue(sequence: &mut Sequence, guesses: Option<usize>, session: &mut Session<'_>) -> Result<bool> {
    let (batch_index, unread) =
        (sequence.batch_index, &sequence.tokens[session.cached(sequence.batch_index)..]);
    let guessed =
        guesses.filter(|_| unread.len() == 1).map(|count| session.queue_guesses(batch_index, unread, count));
    sequence.row = guessed.transpose()?.flatten();
    if sequence.row.is_none() {
        let rows = unread.len().min(session.free_rows());
        let logit_rows = if rows == unread.len() { 1 + sequence.draft_length() } else { 0 };
        let Some(row) = session.queue(batch_index, &unread[..rows], logit_rows)? else { return Ok(false) };
        sequence.row = (logit_rows > 0).then_some(row);
    }
    session.share(batch_index, sequence.certain());
    Ok(true)
}
