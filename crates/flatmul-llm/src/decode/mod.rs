//! Decoding, plain or speculative.
//!
//! The model's token at a position is a function of its logits there, the position and the [`Sampling`]. A draft
//! token is accepted when it equals that token. The logits have the same bits in a step of any size, so a draft
//! decides how many tokens a step yields, and never which.

mod draft;
mod guess;
mod length;
mod ngram;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use flatmul::DType;

pub use draft::Draft;

use crate::sampling::{Choice, Sampling};
use crate::{Bounds, Model, Session};
use draft::Drafter;
use length::LengthPolicy;

/// The most draft tokens in a step that [`Settings`] may ask for.
pub const MAX_DRAFT_TOKENS: usize = 127;

/// The most draft tokens in a step when their number adapts.
const MAX_ADAPTIVE_TOKENS: usize = 15;

/// How a [`Generation`] chooses tokens, and when it ends.
#[derive(Clone, Copy, Debug)]
pub struct Settings<'a> {
    pub sampling: Sampling,
    /// The answer also ends where the model's context does.
    pub max_tokens: usize,
    pub stop_tokens: &'a [u32],
    /// Draft tokens in each step. `None` adapts their number to how they fare and to what they cost.
    pub draft_tokens: Option<usize>,
}

/// One answer in the making. Once it is made, only a GPU's recordings allocate.
pub struct Generation<'a> {
    session: Session<'a>,
    /// The type of the model's activations.
    dtype: DType,
    drafter: Option<Drafter<'a>>,
    length_policy: LengthPolicy,
    settings: Settings<'a>,
    /// The prompt, the answer so far and, during a step, the draft.
    sequence: Vec<u32>,
    prompt_length: usize,
    max_length: usize,
    max_draft: usize,
    logprobs: Vec<f32>,
    drafted: usize,
    accepted: usize,
}

impl<'a> Generation<'a> {
    pub fn new(
        model: &'a Model,
        draft: Option<Draft<'a>>,
        prompt: &[u32],
        settings: Settings<'a>,
    ) -> Result<Self> {
        model.config().check_prompt(prompt)?;
        let max_draft = draft.map_or(0, |_| settings.draft_tokens.unwrap_or(MAX_ADAPTIVE_TOKENS));
        ensure!(
            max_draft <= MAX_DRAFT_TOKENS,
            "a draft has at most {MAX_DRAFT_TOKENS} tokens, not {max_draft}"
        );
        let max_length = prompt.len().saturating_add(settings.max_tokens).min(model.config().context);
        let bounds = Bounds { tokens: max_length, rows: prompt.len(), logit_rows: 1 + max_draft };
        let draft = draft.filter(|_| max_draft > 0);
        let mut sequence = Vec::with_capacity(max_length);
        sequence.extend(prompt);
        Ok(Self {
            session: Session::new(model, bounds)?,
            dtype: model.dtype(),
            drafter: draft.map(|draft| Drafter::new(draft, model, bounds)).transpose()?,
            length_policy: LengthPolicy::new(),
            settings,
            sequence,
            prompt_length: prompt.len(),
            max_length,
            max_draft,
            logprobs: Vec::with_capacity(max_length - prompt.len()),
            drafted: 0,
            accepted: 0,
        })
    }

    /// Runs the model once, and gives the new tokens: at least one, or `None` once the answer has ended. The
    /// first step reads the prompt and gives one token.
    pub fn step(&mut self) -> Result<Option<&[u32]>> {
        let start = self.sequence.len();
        if start == self.max_length || self.is_stopped() {
            return Ok(None);
        }
        if start == self.prompt_length {
            self.drafter.as_mut().map(|drafter| drafter.read_prompt(&self.sequence)).transpose()?;
            self.verify(start)?;
        } else {
            self.draft()?;
            let (drafted, clock) = (self.sequence.len() - start, Instant::now());
            let accepted = self.verify(start)?;
            self.length_policy.end_step(accepted, clock.elapsed().as_secs_f64());
            self.drafted += drafted;
            self.accepted += accepted;
        }
        Ok(Some(&self.sequence[start..]))
    }

    /// Appends guesses to the sequence.
    fn draft(&mut self) -> Result<()> {
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let fixed = self.settings.draft_tokens.is_some();
        // A step yields one token beyond those that it accepts, so the answer's last token needs no guess.
        let end = (self.sequence.len() + self.max_draft).min(self.max_length - 1);
        while self.sequence.len() < end && (fixed || self.length_policy.wants_guess()) {
            let clock = Instant::now();
            let Some(guess) = drafter.guess(&self.sequence, self.settings.sampling)? else { break };
            self.length_policy.guessed(clock.elapsed().as_secs_f64());
            let is_last = self.settings.stop_tokens.contains(&guess.token);
            if is_last || !(fixed || self.length_policy.wants_row(guess.confidence)) {
                break;
            }
            self.length_policy.add_row(guess.confidence);
            self.sequence.push(guess.token);
        }
        Ok(())
    }

    /// Replaces the draft, which begins at `start`, by the model's own tokens up to the first that differs. Gives
    /// the number that agreed.
    fn verify(&mut self, start: usize) -> Result<usize> {
        let rows = 1 + self.sequence.len() - start;
        self.session.feed(&self.sequence[self.session.cached()..], rows)?;
        let mut position = start;
        loop {
            let choice = choose(
                &mut self.session,
                position - start,
                self.settings.sampling,
                &self.sequence[..position],
            )?;
            let choice = choice.with_context(|| not_finite(self.dtype, position))?;
            self.logprobs.push(choice.logprob);
            if self.sequence.get(position) != Some(&choice.token) {
                self.sequence.truncate(position);
                self.sequence.push(choice.token);
                break;
            }
            position += 1;
        }
        self.session.truncate(position);
        if let Some(drafter) = &mut self.drafter {
            drafter.truncate(position);
        }
        Ok(position - start)
    }

    /// The answer so far, its stop token included.
    pub fn tokens(&self) -> &[u32] {
        &self.sequence[self.prompt_length..]
    }

    /// The natural log of each token's probability, before temperature and top-p.
    pub fn logprobs(&self) -> &[f32] {
        &self.logprobs
    }

    /// Whether the answer has ended with a stop token.
    pub fn is_stopped(&self) -> bool {
        self.tokens().last().is_some_and(|token| self.settings.stop_tokens.contains(token))
    }

    /// How many draft tokens the model has checked.
    pub fn drafted(&self) -> usize {
        self.drafted
    }

    /// How many of them it agreed with.
    pub fn accepted(&self) -> usize {
        self.accepted
    }
}

fn choose(
    session: &mut Session<'_>,
    row: usize,
    sampling: Sampling,
    sequence: &[u32],
) -> Result<Option<Choice>> {
    if !sampling.takes_likeliest() {
        return Ok(sampling.choose_after(sequence, session.logits(row)?));
    }
    let (token, logprob) = session.likeliest(row)?;
    Ok((!logprob.is_nan()).then_some(Choice { token, logprob }))
}

fn not_finite(dtype: DType, position: usize) -> String {
    let cause = match dtype {
        DType::F16 => {
            "an activation overflowed f16, which ends at 65504; `--precision exact` makes activations f32"
        }
        // These reach 3e38, which no sound model comes near.
        _ => "the checkpoint's weights are damaged, so download or save it again",
    };
    format!("the logits at position {position} are not finite: {cause}")
}
