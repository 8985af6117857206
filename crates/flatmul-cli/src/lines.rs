//! Reading a text line by line, however its editor saved it.

use std::io::{BufRead, Read};

use anyhow::{Context, Result};
use flatmul_llm::read_text;

/// The most mebibytes in a prompt, or in a line: about a million tokens.
pub const TEXT_MIB: u64 = 4;

/// The lines that are not blank, each with its number from 1, and without its byte-order mark and its line end.
pub struct Lines<R> {
    source: R,
    number: usize,
}

impl<R: BufRead> Lines<R> {
    pub fn new(source: R) -> Self {
        Self { source, number: 0 }
    }

    /// `None` at the end. An error names its line.
    pub fn read(&mut self) -> Result<Option<(usize, String)>> {
        loop {
            self.number += 1;
            let mut bytes = Vec::new();
            // One byte beyond the limit is enough to refuse a line that has no end.
            if (&mut self.source).take((TEXT_MIB << 20) + 1).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(None);
            }
            let line = read_text(&bytes[..], TEXT_MIB).with_context(|| format!("line {}", self.number))?;
            if !line.trim().is_empty() {
                return Ok(Some((self.number, line.trim_end_matches(['\r', '\n']).to_owned())));
            }
        }
    }
}
