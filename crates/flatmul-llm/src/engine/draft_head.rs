//! Guessing with a draft head. It makes all of a step's guesses at once, and they are then handed out one by one.

use anyhow::Result;

use super::guess::Guess;
use super::sequence::Sequence;
use crate::{Bounds, Session};

pub struct HeadGuesses {
    /// For each sequence.
    count: usize,
    /// The batch indices that have guesses, and those.
    guessed: Vec<u32>,
    tokens: Vec<u32>,
}

impl HeadGuesses {
    pub fn new(bounds: Bounds, count: usize) -> Self {
        Self {
            count,
            guessed: Vec::with_capacity(bounds.sequences),
            tokens: Vec::with_capacity(bounds.logit_rows),
        }
    }

    /// For sequences whose last token alone is not in the cache.
    pub fn run<'s>(
        &mut self,
        sequences: impl Iterator<Item = &'s Sequence>,
        session: &mut Session<'_>,
    ) -> Result<()> {
        let last_tokens = sequences.map(|own| (own.batch_index, own.tokens[own.tokens.len() - 1]));
        session.guess(last_tokens, self.count, [&mut self.guessed, &mut self.tokens])
    }

    /// The token that follows the sequence's draft so far.
    pub fn guess(&self, sequence: &Sequence) -> Option<Guess> {
        let place = self.guessed.iter().position(|&index| index as usize == sequence.batch_index)?;
        Some(Guess { token: self.tokens[place * self.count + sequence.draft_length()], confidence: 1.0 })
    }
}
