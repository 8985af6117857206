//! Guessing with a faster model. It has pages of its own, and gives each sequence the batch index that the target does.

use anyhow::Result;

use super::guess::Guess;
use super::sequence::{Sequence, choose};
use crate::{Bounds, Model, Session};

/// After a draft that was right throughout, the cache lacks its last token and the model's own.
const USUAL_LAG: usize = 2;

pub struct DraftModel<'a> {
    session: Session<'a>,
    /// A sequence that outgrows this goes on without a draft.
    context: usize,
    /// The tokens that both models have. Models of one family pad their vocabularies to different sizes.
    vocabulary: usize,
    /// For each batch index: the request whose tokens it holds.
    owners: Vec<Option<u64>>,
    /// For each batch index: its row of logits in the round under way.
    rows: Vec<Option<usize>>,
    unread: Vec<u32>,
}

impl<'a> DraftModel<'a> {
    /// For a session of `target` that has these bounds, and drafts of up to `longest` tokens.
    pub fn new(model: &'a Model, target: &Model, bounds: Bounds, longest: usize) -> Result<Self> {
        let (context, sequences) = (bounds.tokens.min(model.config().context), bounds.sequences);
        let vocabulary = model.config().vocabulary.min(target.config().vocabulary);
        let rows = bounds.rows.max(USUAL_LAG * sequences);
        let bounds = Bounds { tokens: context, rows, logit_rows: sequences, undo: longest, ..bounds };
        Ok(Self {
            session: Session::with(model, None, bounds, vocabulary)?,
            context,
            vocabulary,
            owners: vec![None; sequences],
            rows: vec![None; sequences],
            unread: Vec::with_capacity(context),
        })
    }

    /// After a step of the target: forgets the sequences that have left and the guesses that were wrong, and reads
    /// the prompts that are new.
    pub fn follow(&mut self, running: &[Sequence]) -> Result<()> {
        for (batch_index, owner) in self.owners.iter_mut().enumerate() {
            if owner.take_if(|id| running.binary_search_by_key(id, |sequence| sequence.id).is_err()).is_some()
            {
                self.session.release(batch_index);
            }
        }
        for sequence in running {
            let (batch_index, tokens) = (sequence.batch_index, sequence.certain());
            if self.owners[batch_index] == Some(sequence.id) {
                self.session.truncate(batch_index, tokens.len() - 1)?;
                self.session.share(batch_index, &tokens[..tokens.len() - 1]);
            } else if tokens.len() <= self.context && self.session.start(batch_index, tokens) {
                self.owners[batch_index] = Some(sequence.id);
                self.catch_up(sequence)?;
                self.session.share(batch_index, &tokens[..tokens.len() - 1]);
            }
        }
        Ok(())
    }

    /// Reads all but the last token of a sequence that is new, or was long without a draft, if there is room. Says
    /// whether a guess can follow.
    pub fn catch_up(&mut self, sequence: &Sequence) -> Result<bool> {
        let (batch_index, length) = (sequence.batch_index, sequence.tokens.len());
        let fits = self.owners[batch_index] == Some(sequence.id)
            && length <= self.context
            && self.session.has_room(batch_index, length);
        if fits && length - self.session.cached(batch_index) > USUAL_LAG {
            self.find_unread(sequence);
            self.session.feed(batch_index, &self.unread[..self.unread.len() - 1], 0)?;
        }
        Ok(fits)
    }

    /// Any token may stand in for one that the draft lacks, since only speed is at stake.
    fn find_unread(&mut self, sequence: &Sequence) {
        let (last, cached) = (self.vocabulary as u32 - 1, self.session.cached(sequence.batch_index));
        self.unread.clear();
        self.unread.extend(sequence.tokens[cached..].iter().map(|&token| token.min(last)));
    }

    /// One step for these sequences, which have caught up.
    pub fn run<'s>(&mut self, sequences: impl Iterator<Item = &'s Sequence>) -> Result<()> {
        for sequence in sequences {
            self.find_unread(sequence);
            self.rows[sequence.batch_index] = self.session.queue(sequence.batch_index, &self.unread, 1)?;
        }
        self.session.run()
    }

    /// The draft samples with the very noise that the model will use, so like logits give the same token. A
    /// draft whose activations overflow has no guess, and the model goes on without one.
    pub fn guess(&mut self, sequence: &Sequence) -> Result<Option<Guess>> {
        let Some(row) = self.rows[sequence.batch_index].take() else { return Ok(None) };
        let choice = choose(&mut self.session, row, sequence.sampling, &sequence.tokens)?;
        Ok(choice.map(|choice| Guess { token: choice.token, confidence: libm::exp(choice.logprob.into()) }))
    }
}
