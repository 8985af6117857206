//! Drafts for the sequences of a batch. They grow in rounds, by one guess each, so a draft model takes one step a round.

use std::time::Instant;

use anyhow::{Context, Result};

use super::draft_model::DraftModel;
use super::guess::Guess;
use super::length::{LengthPolicy, Odds};
use super::ngram;
use super::sequence::Sequence;
use crate::{Bounds, DraftHead, Model, Session};

/// Where draft tokens come from.
#[derive(Clone, Copy)]
pub enum Draft<'a> {
    /// What followed the latest tokens when they came before, in the prompt or the answer.
    Ngram,
    /// A faster model with the same tokenizer.
    Model(&'a Model),
    /// A head that reads the model's own states: its MTP head, or a DFlash drafter. Its drafts have a fixed length.
    Head(&'a DraftHead),
}

/// How long drafts are.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub longest: usize,
    /// Whether each is as long as it can be. Otherwise it grows while that pays.
    pub is_fixed: bool,
}

pub struct Drafter<'a> {
    /// Without one, guesses come from n-grams.
    model: Option<DraftModel<'a>>,
    lengths: Lengths,
    /// Draft tokens in a step, of all sequences together.
    rows: usize,
    policy: LengthPolicy,
    /// For each batch index.
    odds: Vec<Odds>,
    /// The running sequences whose drafts still grow, and their guesses in this round.
    growing: Vec<(usize, Option<Guess>)>,
}

impl<'a> Drafter<'a> {
    /// A drafter for a session of `target` that has these bounds. A head needs none: it guesses within the session's steps.
    pub fn new(draft: Draft<'a>, lengths: Lengths, target: &Model, bounds: Bounds) -> Result<Option<Self>> {
        let model = match draft {
            Draft::Head(_) => return Ok(None),
            Draft::Ngram => None,
            Draft::Model(model) => {
                Some(DraftModel::new(model, target, bounds, lengths.longest).context("the draft model")?)
            }
        };
        Ok(Some(Self {
            model,
            lengths,
            rows: bounds.logit_rows - bounds.sequences,
            policy: LengthPolicy::new(),
            odds: (0..bounds.sequences).map(|_| Odds::new(lengths.longest)).collect(),
            growing: Vec::with_capacity(bounds.sequences),
        }))
    }

    /// Appends guesses to those sequences that have read their prompts in `target`.
    pub fn draft(
        &mut self,
        running: &mut [Sequence],
        target: &Session<'_>,
        stop_tokens: &[u32],
    ) -> Result<()> {
        let is_fixed = self.lengths.is_fixed;
        self.odds.iter_mut().for_each(Odds::clear);
        self.growing.extend(
            (0..running.len()).filter(|&index| running[index].is_decoding(target)).map(|index| (index, None)),
        );
        self.policy.begin_step(self.growing.len());
        let mut rows = self.rows;
        for _ in 0..self.lengths.longest {
            self.growing.retain(|&(index, _)| {
                let sequence = &running[index];
                sequence.wants_guess()
                    && (is_fixed || self.policy.wants_guess(&self.odds[sequence.batch_index]))
            });
            self.growing.truncate(rows);
            if self.growing.is_empty() {
                break;
            }
            self.guess(running).context("the draft model")?;
            self.growing.retain_mut(|(index, guess)| {
                let sequence = &mut running[*index];
                let odds = &mut self.odds[sequence.batch_index];
                let Some(Guess { token, confidence }) = guess.take() else { return false };
                let is_kept =
                    !stop_tokens.contains(&token) && (is_fixed || self.policy.wants_row(odds, confidence));
                if is_kept {
                    self.policy.add_row(odds, confidence);
                    sequence.tokens.push(token);
                }
                is_kept
            });
            rows -= self.growing.len();
        }
        self.growing.clear();
        Ok(())
    }

    /// One round.
    fn guess(&mut self, running: &[Sequence]) -> Result<()> {
        if let Some(model) = &mut self.model {
            for place in (0..self.growing.len()).rev() {
                if !model.catch_up(&running[self.growing[place].0])? {
                    self.growing.remove(place);
                }
            }
        }
        let clock = Instant::now();
        if let Some(model) = &mut self.model {
            model.run(self.growing.iter().map(|&(index, _)| &running[index]))?;
        }
        for (index, guess) in &mut self.growing {
            *guess = match &mut self.model {
                Some(model) => model.guess(&running[*index])?,
                None => ngram::guess(&running[*index].tokens),
            };
        }
        let guesses = self.growing.iter().filter(|(_, guess)| guess.is_some()).count();
        self.policy.guessed(guesses, clock.elapsed().as_secs_f64());
        Ok(())
    }

    /// Learns that the model agreed with `accepted` of the `drafted` tokens that it checked for a sequence.
    pub fn verified(&mut self, batch_index: usize, drafted: usize, accepted: usize) {
        self.policy.verified(&self.odds[batch_index], drafted, accepted);
    }

    /// Ends a step. It has `seconds` if it read no prompt, and so tells what rows cost.
    pub fn end_step(&mut self, running: &[Sequence], seconds: Option<f64>) -> Result<()> {
        self.policy.end_step(seconds);
        self.model.as_mut().map_or(Ok(()), |model| model.follow(running).context("the draft model"))
    }
}
