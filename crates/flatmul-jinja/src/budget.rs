//! The limits on a template's time and memory. A template comes with a model, so it is not trusted.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};

/// Work is counted in bytes that are read or written. Evaluating an expression or a statement counts as this many.
pub const STEP: usize = 64;
/// Real templates need a few thousand.
const STEPS: usize = 1_000_000;
const STEPS_PER_BYTE_OF_PROMPT: usize = 16;
/// The most text that a template may add to the messages.
const ADDED_BYTES: usize = 1 << 20;

pub struct Budget {
    left: Cell<usize>,
    longest_text: usize,
}

impl Budget {
    pub fn for_prompt(bytes: usize) -> Self {
        let steps = STEPS + STEPS_PER_BYTE_OF_PROMPT * bytes;
        // A template may escape a message, or say it twice.
        Self { left: Cell::new(steps.saturating_mul(STEP)), longest_text: 8 * bytes + ADDED_BYTES }
    }

    pub fn spend(&self, work: usize) -> Result<()> {
        let left = self.left.get().checked_sub(work);
        self.left.set(left.unwrap_or(0));
        left.map(drop).context("it does more work than the limit of a million steps")
    }

    /// Whatever can make far more text than it is given asks this first.
    pub fn allow_text(&self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.longest_text, "it adds more text than the limit of {} MiB", ADDED_BYTES >> 20);
        Ok(())
    }

    pub fn append(&self, text: &mut String, more: &str) -> Result<()> {
        self.allow_text(text.len() + more.len())?;
        text.push_str(more);
        self.spend(more.len())
    }

    pub fn repeat(&self, text: &str, count: usize) -> Result<String> {
        self.allow_text(text.len().saturating_mul(count))?;
        Ok(text.repeat(count))
    }

    pub fn join(&self, pieces: impl IntoIterator<Item = impl AsRef<str>>, separator: &str) -> Result<String> {
        let mut text = String::new();
        for (index, piece) in pieces.into_iter().enumerate() {
            self.append(&mut text, if index > 0 { separator } else { "" })?;
            self.append(&mut text, piece.as_ref())?;
        }
        Ok(text)
    }

    /// Stands in for a random number below `count`. It follows from the work done so far, so a prompt is repeatable.
    pub fn pick(&self, count: usize) -> usize {
        ((self.left.get() as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize % count.max(1)
    }
}
