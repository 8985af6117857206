//! Heads that guess a model's next tokens from its own states: MTP, DFlash and DFlash 2.
//!
//! A head's blocks are like further blocks of the model. In each of the model's steps they store keys and values for the same rows,
//! in the same pages. So a shared prefix, a rejected token and a request that is computed again need no care of their own.
//!
//! To guess, the head runs on places after the sequence's end. The model's next step overwrites what it stored there. A
//! [`Round`] is both in one recording.

mod block;
mod filter;
mod mtp;
mod round;
mod selector;

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, View};

use super::calls::Sink;
use super::inputs::{Feed, Inputs, Shape};
use super::setup::Room;
use super::{Model, Stack};
use crate::checkpoint::{Config, Drafting};
use block::PlannedBlockDrafts;
use mtp::PlannedMtp;
pub use round::{Round, Verdict};

/// The guesses of an MTP head in a step, unless a number is given. Each takes a pass of the output layer.
const MTP_GUESSES: usize = 3;

/// A draft head's weights, prepared for the device of the model that it drafts for.
pub struct DraftHead(pub(super) Stack);

impl DraftHead {
    /// Refuses a head that cannot draft for `target`. It needs no weights.
    pub fn check(head: &Config, target: &Config) -> Result<()> {
        let drafting = head.drafting.as_ref().context("the checkpoint is no draft head")?;
        for (key, own, theirs) in
            [("hidden_size", head.hidden, target.hidden), ("vocab_size", head.vocabulary, target.vocabulary)]
        {
            ensure!(
                own == theirs,
                "the drafter was made for another model: its `{key}` is {own}, and the model's is {theirs}"
            );
        }
        let blocks = target.blocks.len();
        match drafting {
            Drafting::Mtp => {
                ensure!(target.is_recurrent(), "an MTP head needs a model with recurrent blocks")
            }
            Drafting::Block(own) => {
                for tap in &own.taps {
                    ensure!(
                        *tap < blocks - 1,
                        "the drafter reads block {tap}, which is not one of the model's {blocks} before its last"
                    );
                }
            }
        }
        Ok(())
    }

    /// The tokens that it guesses in a step unless a number is given, and the most that it can.
    pub fn guesses(&self) -> [usize; 2] {
        match &self.0.setup.config.drafting {
            Some(Drafting::Block(own)) => [own.tokens - 1; 2],
            _ => [MTP_GUESSES, usize::MAX],
        }
    }

    /// The token that holds the place of a guess.
    pub(crate) fn placeholder(&self) -> u32 {
        match &self.0.setup.config.drafting {
            Some(Drafting::Block(own)) => own.mask_token,
            _ => 0,
        }
    }
}

pub enum PlannedDrafts<'m> {
    Mtp(Box<PlannedMtp<'m>>),
    Block(Box<PlannedBlockDrafts<'m>>),
}

impl<'m> PlannedDrafts<'m> {
    pub fn new(model: &'m Model, DraftHead(stack): &'m DraftHead, room: &Room) -> Result<Self> {
        DraftHead::check(&stack.setup.config, model.config())?;
        Ok(match &stack.setup.config.drafting {
            Some(Drafting::Block(own)) => {
                Self::Block(PlannedBlockDrafts::new(model, (stack, own), room)?.into())
            }
            _ => Self::Mtp(PlannedMtp::new(model, stack, room)?.into()),
        })
    }

    /// Whether it needs the output of this block of the model, for every row.
    pub fn reads(&self, block: usize) -> bool {
        match self {
            Self::Mtp(own) => own.last_block == block,
            Self::Block(own) => own.config.taps.contains(&block),
        }
    }

    /// Takes that output. With the last that it needs, it stores its keys and values for the step's rows.
    pub fn observe(
        &mut self,
        block: usize,
        x: View<'_>,
        inputs: &Inputs,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Mtp(own) => own.observe(x, inputs, sink),
            Self::Block(own) => own.observe(block, x, inputs, sink),
        }
    }

    /// Sends the device the sequences to guess for. Each feed is a known token and a place for each guess.
    pub fn write<'a>(
        &mut self,
        shape: Shape,
        feeds: impl Iterator<Item = Feed<'a>> + Clone,
    ) -> flatmul::Result<()> {
        match self {
            Self::Mtp(own) => own.write(shape, feeds),
            Self::Block(own) => own.inputs.write(shape, feeds),
        }
    }

    /// Makes all guesses on the device, and leaves them in the round. `logits` has room for a row for each token of the feeds.
    pub fn guess(
        &mut self,
        logits: &mut Buffer,
        round: &mut Round,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Mtp(own) => own.guess(logits, &mut round.guesses, sink),
            Self::Block(own) => own.guess(logits, &mut round.guesses, sink),
        }
    }
}
