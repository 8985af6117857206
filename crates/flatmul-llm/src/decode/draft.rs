//! Guessing the model's next token cheaply.

use anyhow::{Context, Result};

use super::guess::Guess;
use super::{Sampling, ngram};
use crate::{Bounds, Model, Session};

/// Where draft tokens come from.
#[derive(Clone, Copy)]
pub enum Draft<'a> {
    /// What followed the latest tokens when they came before, in the prompt or the answer.
    Ngram,
    /// A faster model with the same tokenizer.
    Model(&'a Model),
}

pub enum Drafter<'a> {
    Ngram,
    Model(Box<DraftModel<'a>>),
}

impl<'a> Drafter<'a> {
    /// A drafter for a session of `target` that has these bounds.
    pub fn new(draft: Draft<'a>, target: &Model, bounds: Bounds) -> Result<Self> {
        let Draft::Model(model) = draft else { return Ok(Self::Ngram) };
        let context = bounds.tokens.min(model.config().context);
        let rows = bounds.rows.max(bounds.logit_rows);
        let vocabulary = model.config().vocabulary.min(target.config().vocabulary);
        let session =
            Session::choosing_among(model, Bounds { tokens: context, rows, logit_rows: 1 }, vocabulary);
        Ok(Self::Model(Box::new(DraftModel {
            session: session.context("the draft model")?,
            context,
            vocabulary,
            unread: Vec::with_capacity(context),
        })))
    }

    pub fn read_prompt(&mut self, prompt: &[u32]) -> Result<()> {
        match self {
            Self::Model(model) if prompt.len() < model.context => model.read(prompt, 0),
            _ => Ok(()),
        }
    }

    /// A guess at the token after `sequence`, which is longer than at the last guess or truncation.
    pub fn guess(&mut self, sequence: &[u32], sampling: Sampling) -> Result<Option<Guess>> {
        match self {
            Self::Ngram => Ok(ngram::guess(sequence)),
            Self::Model(model) if sequence.len() > model.context => Ok(None),
            Self::Model(model) => model.guess(sequence, sampling).context("the draft model"),
        }
    }

    /// Forgets all but the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        if let Self::Model(model) = self {
            model.session.truncate(length);
        }
    }
}

pub struct DraftModel<'a> {
    session: Session<'a>,
    /// A sequence that outgrows this goes on without a draft.
    context: usize,
    /// The tokens that both models have. Models of one family pad their vocabularies to different sizes.
    vocabulary: usize,
    unread: Vec<u32>,
}

impl DraftModel<'_> {
    /// Catches up with `sequence`. Any token may stand in for one that the draft lacks, since only speed is at stake.
    fn read(&mut self, sequence: &[u32], logit_rows: usize) -> Result<()> {
        let last = self.vocabulary as u32 - 1;
        self.unread.clear();
        self.unread.extend(sequence[self.session.cached()..].iter().map(|&token| token.min(last)));
        self.session.feed(&self.unread, logit_rows)
    }

    /// The draft samples with the very noise that the model will use, so like logits give the same token. A
    /// draft whose activations overflow has no guess, and the model goes on without one.
    fn guess(&mut self, sequence: &[u32], sampling: Sampling) -> Result<Option<Guess>> {
        self.read(sequence, 1)?;
        let choice = super::choose(&mut self.session, 0, sampling, sequence)?;
        Ok(choice.map(|choice| Guess { token: choice.token, confidence: choice.logprob.exp().into() }))
    }
}
