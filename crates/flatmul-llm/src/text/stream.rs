//! Text from tokens as they come.

use anyhow::Result;

use super::Tokenizer;

/// Turns a growing list of tokens into pieces of text. A character that spans tokens comes once it is whole.
///
/// The tokenizers crate has such a stream too, but it fails on bytes that are not UTF-8 and cannot be finished.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, since a token's text can depend on those before it, and then the new ones.
    window: Vec<u32>,
    /// How many of them are given out.
    given: usize,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, window: Vec::new(), given: 0 }
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.pending()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.given);
        self.given = self.window.len();
        Ok(text)
    }

    /// The text that was held back.
    pub fn finish(self) -> Result<String> {
        self.pending()
    }

    fn pending(&self) -> Result<String> {
        let (old, new) = self.window.split_at(self.given);
        match self.tokenizer.decode(&self.window)?.strip_prefix(&self.tokenizer.decode(old)?) {
            Some(text) => Ok(text.to_owned()),
            // A broken byte can turn the whole run of byte tokens before it into replacement characters.
            None => self.tokenizer.decode(new),
        }
    }
}
