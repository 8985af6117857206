//! The sums over a batch's answers, and the words for them.

use flatmul_llm::Finish;

use crate::common::note;
use crate::runner::{Answer, Ending, Room, rate};

#[derive(Default)]
pub struct Tally {
    answers: usize,
    prompt_tokens: usize,
    reused: usize,
    answer_tokens: usize,
    drafted: usize,
    accepted: usize,
    cut_by_length: usize,
    cut_by_context: usize,
    pub failed: usize,
}

impl Tally {
    pub fn add(&mut self, answer: &Answer) {
        let report = &answer.report;
        self.answers += 1;
        self.prompt_tokens += report.prompt_tokens.len();
        self.reused += report.reused;
        self.answer_tokens += report.tokens.len();
        self.drafted += report.drafted;
        self.accepted += report.accepted;
        match answer.ending {
            Some(Ending::Finished(Finish::Length)) => self.cut_by_length += 1,
            Some(Ending::Finished(Finish::Context)) => self.cut_by_context += 1,
            Some(Ending::Failed(_)) => self.failed += 1,
            _ => {}
        }
    }

    pub fn summary(&self, seconds: f64) -> String {
        let Self { prompt_tokens, reused, answer_tokens, .. } = self;
        format!(
            "{} in {seconds:.2} s; prompts {prompt_tokens} tokens, {reused} of them from the cache; \
             answers {answer_tokens} tokens, {:.1} a second{}",
            counted(self.answers, "request"),
            rate(*answer_tokens, seconds),
            drafts(self.accepted, self.drafted),
        )
    }

    pub fn note_cuts(&self, room: Room) {
        for (count, limit) in
            [(self.cut_by_length, "`max_tokens` or --max-tokens"), (self.cut_by_context, room.name)]
        {
            if count > 0 {
                note(format_args!("{limit} cut off {}", counted(count, "answer")));
            }
        }
    }
}

/// Like `1 request` or `2 requests`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The end of a summary, which is empty if nothing was drafted.
pub fn drafts(accepted: usize, drafted: usize) -> String {
    if drafted == 0 { String::new() } else { format!("; {accepted} of {drafted} draft tokens accepted") }
}
