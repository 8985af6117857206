//! Answers many requests at once, with or without drafts.
//!
//! The model's token at a position is a function of its logits there, the tokens before it and the request's
//! [`Sampling`](crate::Sampling). The logits have the same bits in any step. So the [`scheduler`] and the drafts decide
//! when a request gets its tokens, and never which: a draft token is accepted when it equals the model's own.

mod draft;
mod draft_model;
mod guess;
mod length;
mod ngram;
mod request;
mod scheduler;
mod sequence;

use std::time::Instant;

use anyhow::{Result, ensure};

pub use draft::Draft;
pub use request::{Finish, NotFinite, Request, Update};

use crate::model::PAGE_TOKENS;
use crate::session::PROMPT_ROWS;
use crate::{Bounds, Model, Session};
use draft::{Drafter, Lengths};
use scheduler::Scheduler;
use sequence::Sequence;

/// The most draft tokens for a sequence in a step that [`Settings`] may ask for.
pub const MAX_DRAFT_TOKENS: usize = 127;
/// The most sequences in a step that [`Limits`] may ask for.
pub const MAX_SEQUENCES: usize = 1024;

/// The most draft tokens for a sequence in a step when their number adapts.
const MAX_ADAPTIVE_TOKENS: usize = 15;
/// The most draft tokens in a step, of all sequences together. Each takes a row of logits.
const DRAFT_ROWS: usize = 256;

/// What an [`Engine`] has room for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Sequences in a step.
    pub sequences: usize,
    /// Tokens in one sequence: its prompt and its answer. At most the model's context.
    pub tokens: usize,
    /// Tokens in all prompts together, or `usize::MAX`. With few, smaller steps are planned.
    pub prompt_tokens: usize,
    /// Tokens in the pool of pages: at least `tokens`. `None` makes room for all sequences, up to a cap on memory.
    pub cache_tokens: Option<usize>,
}

/// What holds for all requests.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub limits: Limits,
    pub stop_tokens: &'a [u32],
    pub draft: Option<Draft<'a>>,
    /// Draft tokens for each sequence in a step. `None` adapts their number to how they fare and to what they cost.
    pub draft_tokens: Option<usize>,
}

/// Requests in the making. While it only decodes, nothing but a GPU's recordings allocates.
pub struct Engine<'a> {
    model: &'a Model,
    settings: Settings<'a>,
    session: Session<'a>,
    scheduler: Scheduler,
    drafter: Option<Drafter<'a>>,
    longest_draft: usize,
    submitted: u64,
}

impl<'a> Engine<'a> {
    pub fn new(model: &'a Model, settings: Settings<'a>) -> Result<Self> {
        let Settings {
            limits: Limits { sequences, tokens, prompt_tokens, cache_tokens },
            draft,
            draft_tokens,
            ..
        } = settings;
        let head = if let Some(Draft::Head(head)) = draft { Some(head) } else { None };
        let [usual, most] = head.map_or([MAX_ADAPTIVE_TOKENS, usize::MAX], |head| head.guesses());
        let (longest, most) =
            (draft.map_or(0, |_| draft_tokens.unwrap_or(usual)), most.min(MAX_DRAFT_TOKENS));
        ensure!(longest <= most, "a draft has at most {most} tokens, not {longest}");
        ensure!(
            (1..=MAX_SEQUENCES).contains(&sequences),
            "a step has 1 to {MAX_SEQUENCES} sequences, not {sequences}"
        );
        // A head's guesses take their places in the cache even where an answer ends before them.
        let head = head.filter(|_| longest > 0);
        let spare = model.config().context.min(cache_tokens.unwrap_or(usize::MAX)).saturating_sub(tokens);
        let tokens = tokens + head.map_or(0, |_| longest.min(spare));
        let all = (sequences * PAGE_TOKENS).saturating_mul(tokens.div_ceil(PAGE_TOKENS));
        let logit_rows = sequences + DRAFT_ROWS.min(sequences * longest);
        let bounds = Bounds {
            sequences,
            tokens,
            cache_tokens: cache_tokens.unwrap_or_else(|| all.min(model.cache_cap()).max(tokens)),
            rows: logit_rows.max(prompt_tokens.min(PROMPT_ROWS) + sequences - 1),
            logit_rows,
            undo: if head.is_some() || model.config().is_recurrent() { longest } else { 0 },
        };
        let (draft, lengths) =
            (draft.filter(|_| longest > 0), Lengths { longest, is_fixed: draft_tokens.is_some() });
        Ok(Self {
            model,
            settings,
            session: Session::with(model, head, bounds, model.config().vocabulary)?,
            scheduler: Scheduler::new(sequences, head.map(|_| [longest, (logit_rows - sequences) / longest])),
            drafter: draft.map(|draft| Drafter::new(draft, lengths, model, bounds)).transpose()?.flatten(),
            longest_draft: longest,
            submitted: 0,
        })
    }

    /// Adds a request to those that wait, and gives its id. Ids count from 0.
    pub fn submit(&mut self, request: Request) -> Result<u64> {
        let (length, room) = (request.prompt.len(), self.settings.limits.tokens);
        self.model.config().check_prompt(&request.prompt)?;
        self.session.check_tokens(&request.prompt)?;
        ensure!(
            length + request.max_tokens.min(1) <= room,
            "the prompt is too long: it has {length} tokens, and there is room for {room}, answer included"
        );
        self.scheduler.add(Sequence::new(self.submitted, request, room, 1 + self.longest_draft));
        self.submitted += 1;
        Ok(self.submitted - 1)
    }

    /// Runs the model once, over the oldest requests. After an error the engine is of no further use.
    pub fn step(&mut self) -> Result<()> {
        let Self { session, scheduler, drafter, settings: Settings { stop_tokens, .. }, .. } = self;
        if let Some(drafter) = drafter {
            drafter.draft(&mut scheduler.running, session, stop_tokens)?;
        }
        scheduler.schedule(session)?;
        let (only_decodes, clock) = (session.is_all_wanted(), Instant::now());
        session.run()?;
        for sequence in &mut scheduler.running {
            let drafted = sequence.draft_length();
            let accepted = sequence.verify(session, stop_tokens, self.model.dtype())?;
            if let Some((drafter, accepted)) = drafter.as_mut().zip(accepted) {
                drafter.verified(sequence.batch_index, drafted, accepted);
            }
        }
        let seconds = only_decodes.then(|| clock.elapsed().as_secs_f64());
        scheduler.retire(session);
        drafter.as_mut().map_or(Ok(()), |drafter| drafter.end_step(&scheduler.running, seconds))
    }

    /// What the last step gave. A request that waits, or whose prompt is still being read, has nothing.
    pub fn updates(&self) -> impl Iterator<Item = Update<'_>> {
        self.scheduler.ended.iter().chain(&self.scheduler.running).filter_map(Sequence::update)
    }

    /// Drops a request, if it has not ended. What it has cached stays, for later prompts that start with it.
    pub fn cancel(&mut self, id: u64) {
        self.scheduler.cancel(id, &mut self.session);
    }

    /// How many requests run or wait.
    pub fn unfinished(&self) -> usize {
        self.scheduler.unfinished()
    }

    /// How often a request gave up its pages to an older one, and had to be computed again.
    pub fn recomputed(&self) -> usize {
        self.scheduler.preempted
    }
}
