//! One request's progress.

use anyhow::Result;
use flatmul::DType;
use flatmul_numerics::{Choice, Sampling};

use super::request::{Finish, NotFinite, Request, Update};
use crate::Session;

pub struct Sequence {
    pub id: u64,
    /// Its place in the session, while it runs.
    pub batch_index: usize,
    pub sampling: Sampling,
    /// The prompt, the answer so far and, during a step, the draft.
    pub tokens: Vec<u32>,
    /// How many of them are certain.
    length: usize,
    pub max_length: usize,
    /// What ends an answer that reaches that length.
    limit: Finish,
    /// Its first row of logits in the step under way, if it has any.
    pub row: Option<usize>,
    /// Of the tokens that the last step gave.
    logprobs: Vec<f32>,
    drafted: usize,
    accepted: usize,
    /// Known once it has started.
    pub reused: Option<usize>,
    pub end: Option<Result<Finish, NotFinite>>,
}

/// The token after `sequence`, from a row of the session's logits. `None` if those are not finite.
pub fn choose(
    session: &mut Session<'_>,
    row: usize,
    sampling: Sampling,
    sequence: &[u32],
) -> Result<Option<Choice>> {
    if !sampling.takes_likeliest() {
        return Ok(sampling.choose_after(sequence, session.logits(row)?));
    }
    // The device has found it, so the logits stay there.
    let (token, logprob) = session.likeliest(row)?;
    Ok((!logprob.is_nan()).then_some(Choice { token, logprob }))
}

impl Sequence {
    /// It grows to at most `context` tokens, by at most `step_tokens` at a time.
    pub fn new(
        id: u64,
        Request { prompt, max_tokens, sampling }: Request,
        context: usize,
        step_tokens: usize,
    ) -> Self {
        let asked = prompt.len().saturating_add(max_tokens);
        Self {
            id,
            batch_index: 0,
            sampling,
            length: prompt.len(),
            tokens: prompt,
            max_length: asked.min(context),
            limit: if asked <= context { Finish::Length } else { Finish::Context },
            row: None,
            logprobs: Vec::with_capacity(step_tokens),
            drafted: 0,
            accepted: 0,
            reused: None,
            end: (max_tokens == 0).then_some(Ok(Finish::Length)),
        }
    }

    /// The prompt and the answer so far.
    pub fn certain(&self) -> &[u32] {
        &self.tokens[..self.length]
    }

    pub fn draft_length(&self) -> usize {
        self.tokens.len() - self.length
    }

    pub fn drop_draft(&mut self) {
        self.tokens.truncate(self.length);
    }

    /// Whether its draft may grow. A step yields one token beyond those that it accepts, so the answer's last token needs no guess.
    pub fn wants_guess(&self) -> bool {
        self.tokens.len() + 1 < self.max_length
    }

    /// Whether the cache lacks only the last certain token, as it does once the prompt is read.
    pub fn is_decoding(&self, session: &Session<'_>) -> bool {
        session.cached(self.batch_index) + 1 == self.length
    }

    /// Forgets what the last step gave.
    pub fn begin_step(&mut self) {
        self.logprobs.clear();
    }

    /// Replaces the draft by the model's own tokens, up to the first that differs. Gives how many agreed, or `None` if
    /// the step had no logits for this sequence.
    pub fn verify(
        &mut self,
        session: &mut Session<'_>,
        stop_tokens: &[u32],
        dtype: DType,
    ) -> Result<Option<usize>> {
        let Some(first_row) = self.row.take() else { return Ok(None) };
        // For greedy decoding, the device has counted a head's guesses that agree.
        let mut agreed = None;
        if let Some(verdict) = session.verdict(first_row)? {
            let room = self.max_length - self.length - 1;
            self.tokens.extend(verdict.guesses().take(room).take_while(|token| !stop_tokens.contains(token)));
            agreed = self.sampling.takes_likeliest().then(|| verdict.accepted().min(self.draft_length()));
        }
        self.drafted += self.draft_length();
        let mut accepted = 0;
        loop {
            let Some(choice) = choose(session, first_row + accepted, self.sampling, self.certain())? else {
                self.end = Some(Err(NotFinite { position: self.length, dtype }));
                self.drop_draft();
                break;
            };
            self.logprobs.push(choice.logprob);
            self.length += 1;
            // A draft holds no stop token and leaves room for one more token, so only this last one can end the answer.
            if agreed
                .map_or(self.tokens.get(self.length - 1) != Some(&choice.token), |count| count == accepted)
            {
                self.tokens.truncate(self.length - 1);
                session.truncate(self.batch_index, self.tokens.len())?;
                session.share(self.batch_index, &self.tokens);
                self.tokens.push(choice.token);
                let limit = (self.length == self.max_length).then_some(self.limit);
                self.end = stop_tokens.contains(&choice.token).then_some(Finish::Stop).or(limit).map(Ok);
                break;
            }
            accepted += 1;
        }
        self.accepted += accepted;
        Ok(Some(accepted))
    }

    /// What the last step gave, if anything.
    pub fn update(&self) -> Option<Update<'_>> {
        (!self.logprobs.is_empty() || self.end.is_some()).then(|| Update {
            id: self.id,
            tokens: &self.certain()[self.length - self.logprobs.len()..],
            logprobs: &self.logprobs,
            drafted: self.drafted,
            accepted: self.accepted,
            reused: self.reused.unwrap_or(0),
            end: self.end,
        })
    }
}
