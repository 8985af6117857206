//! One request's answer, put together from the engine's updates.

use std::time::Instant;

use anyhow::{Error, Result};
use flatmul_llm::{Engine, Finish, TextStream, Tokenizer, Update};
use serde::Serialize;

use super::{Job, Room};
use crate::common::{Common, note};
use crate::terminal;

pub enum Ending {
    /// A stop string counts as [`Finish::Stop`].
    Finished(Finish),
    Failed(Error),
    Interrupted,
}

/// The object that `--json` prints.
#[derive(Default, Serialize)]
pub struct Report {
    pub text: String,
    pub tokens: Vec<u32>,
    logprobs: Vec<f32>,
    pub prompt_tokens: Vec<u32>,
    pub prefill_tokens_per_s: f64,
    pub decode_tokens_per_s: f64,
    pub drafted: usize,
    pub accepted: usize,
    pub reused: usize,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub struct Answer<'a> {
    /// The engine's id for the request.
    pub id: u64,
    pub report: Report,
    /// `None` while it goes on.
    pub ending: Option<Ending>,
    stream: Option<TextStream<'a>>,
    /// Of the steps up to the first token, and of the others.
    seconds: [f64; 2],
}

impl<'a> Answer<'a> {
    pub fn submit(job: Job, tokenizer: &'a Tokenizer, engine: &mut Engine) -> Result<Self> {
        Ok(Self {
            id: engine.submit(job.request()?)?,
            report: Report { prompt_tokens: job.prompt, ..Report::default() },
            ending: None,
            stream: Some(TextStream::until(tokenizer, job.options.stop.unwrap_or_default())),
            seconds: [0.0; 2],
        })
    }

    /// Counts the time of a step, before its update is taken.
    pub fn count_step(&mut self, seconds: f64) {
        self.seconds[usize::from(!self.report.tokens.is_empty())] += seconds;
    }

    /// Takes a step's tokens, up to the one that completes a stop string. Gives whether the answer has thereby ended
    /// while the engine would go on, so that the request must be cancelled.
    pub fn take(&mut self, update: Update) -> Result<bool> {
        let (Some(stream), report) = (&mut self.stream, &mut self.report) else { return Ok(false) };
        (report.drafted, report.accepted, report.reused) = (update.drafted, update.accepted, update.reused);
        for (&token, &logprob) in update.tokens.iter().zip(update.logprobs) {
            report.tokens.push(token);
            report.logprobs.push(logprob);
            report.text += &stream.push(token)?;
            if stream.is_stopped() {
                self.end(Ending::Finished(Finish::Stop))?;
                return Ok(update.end.is_none());
            }
        }
        if let Some(end) = update.end {
            self.end(end.map_or_else(|error| Ending::Failed(error.into()), Ending::Finished))?;
        }
        Ok(false)
    }

    fn end(&mut self, ending: Ending) -> Result<()> {
        let (report, [prefill, decode]) = (&mut self.report, self.seconds);
        report.text.extend(self.stream.take().map(TextStream::finish).transpose()?);
        report.prefill_tokens_per_s = rate(report.prompt_tokens.len().saturating_sub(report.reused), prefill);
        report.decode_tokens_per_s = rate(report.tokens.len().saturating_sub(1), decode);
        match &ending {
            Ending::Finished(Finish::Stop) => report.finish_reason = Some("stop"),
            Ending::Finished(Finish::Length) => report.finish_reason = Some("length"),
            Ending::Finished(Finish::Context) => report.finish_reason = Some("context"),
            Ending::Failed(error) => report.error = Some(error.to_string()),
            Ending::Interrupted => {}
        }
        self.ending = Some(ending);
        Ok(())
    }

    /// Runs the engine's only request to its end, and prints the answer: as its text comes, or at last as JSON.
    /// `is_interrupted` is asked before each step.
    pub fn run_alone(
        &mut self,
        engine: &mut Engine,
        common: &Common,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<()> {
        let mut out = (!common.json).then(|| terminal::Pieces::new(std::io::stdout()));
        while self.ending.is_none() {
            let shown = self.report.text.len();
            let must_cancel = if is_interrupted() {
                self.end(Ending::Interrupted)?;
                true
            } else {
                let clock = Instant::now();
                engine.step()?;
                self.count_step(clock.elapsed().as_secs_f64());
                engine.updates().next().map_or(Ok(false), |update| self.take(update))?
            };
            if must_cancel {
                engine.cancel(self.id);
            }
            out.as_mut().map(|out| out.push(&self.report.text[shown..])).transpose()?;
        }
        let has_shown_text = out.is_some() && !self.report.text.is_empty();
        out.map(terminal::Pieces::finish).transpose()?;
        let failure = self.ending.take_if(|ending| matches!(ending, Ending::Failed(_)));
        // Without --json the text is already out, and only its line is left to end.
        if failure.is_none() || has_shown_text {
            common.print(&self.report, "")?;
        }
        if let Some(Ending::Failed(error)) = failure { Err(error) } else { Ok(()) }
    }

    /// Says so if a limit ended the answer, which its text does not show.
    pub fn note_cut(&self, room: Room) {
        match self.ending {
            Some(Ending::Finished(Finish::Length)) => note("the answer was cut off by --max-tokens"),
            Some(Ending::Finished(Finish::Context)) => {
                note(format_args!("the answer was cut off by {}", room.name))
            }
            _ => {}
        }
    }
}

/// How many a second.
pub fn rate(count: usize, seconds: f64) -> f64 {
    if seconds > 0.0 { count as f64 / seconds } else { 0.0 }
}
