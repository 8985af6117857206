//! From what a user wrote to the tokens of a prompt.

use std::sync::Once;

use anyhow::{Result, bail, ensure};
use flatmul_llm::Tokenizer;
use flatmul_llm::text::{Message, Role};
use serde::{Deserialize, Serialize};

use super::model::{Files, Room};
use crate::common::note;

#[derive(Serialize, Deserialize)]
pub enum Prompt {
    /// What the user says, or with `--raw` the text to continue.
    Text(String),
    Messages(Vec<Message>),
}

pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    pub room: Room,
    /// The tokens that the model has weights for. A tokenizer may know more.
    vocabulary: usize,
    system: Option<&'a str>,
    is_raw: bool,
}

impl<'a> Encoder<'a> {
    pub fn new(files: &Files, tokenizer: &'a Tokenizer, system: Option<&'a str>, is_raw: bool) -> Self {
        Self { tokenizer, room: files.room(), vocabulary: files.vocabulary(), system, is_raw }
    }

    /// Refuses a prompt that leaves no room for an answer.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let tokens = match prompt {
            Prompt::Messages(messages) => self.chat(messages)?,
            Prompt::Text(text) if self.is_raw => self.raw(text)?,
            Prompt::Text(text) if self.tokenizer.has_chat_template() => {
                self.chat(&[Message::new(Role::User, text)])?
            }
            Prompt::Text(text) => {
                static SAID: Once = Once::new();
                ensure!(
                    self.system.is_none(),
                    "the model has no chat template, so it takes no --system prompt"
                );
                SAID.call_once(|| {
                    note("the model has no chat template, so it continues the prompt, as with --raw")
                });
                self.raw(text)?
            }
        };
        let (length, Room { tokens: room, name }) = (tokens.len(), self.room);
        ensure!(length > 0, "the prompt is empty");
        ensure!(
            length < room,
            "the prompt is too long: it has {length} tokens, and {name} holds {room}, answer included"
        );
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            bail!("the tokenizer gives token {token}, and the model has only {} tokens", self.vocabulary);
        }
        Ok(tokens)
    }

    fn raw(&self, text: &str) -> Result<Vec<u32>> {
        self.refuse_long_start(text)?;
        self.tokenizer.encode_raw(text)
    }

    /// `--system` goes before messages that have no system prompt of their own.
    fn chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        // A template may leave out the reasoning in earlier answers, so those are not judged by their text.
        let said = messages.iter().filter(|message| message.role != Role::Assistant);
        self.refuse_long_start(&String::from_iter(said.map(|message| message.content.as_str())))?;
        let has_own =
            messages.first().is_some_and(|first| matches!(first.role, Role::System | Role::Developer));
        let system = self.system.filter(|_| !has_own).map(|text| Message::new(Role::System, text));
        self.tokenizer.encode_messages(&[system.as_slice(), messages].concat())
    }

    /// Tokenizing takes seconds for megabytes, so the start of a long text is tried first.
    fn refuse_long_start(&self, text: &str) -> Result<()> {
        /// The word at the cut may take more tokens than it does whole.
        const SLACK: usize = 256;
        let Room { tokens: room, name } = self.room;
        let start = &text[..text.floor_char_boundary(8 * (room + SLACK))];
        let fits = start.len() == text.len() || self.tokenizer.encode_raw(start)?.len() < room + SLACK;
        ensure!(
            fits,
            "the prompt is too long: its first {} bytes overfill {name} of {room} tokens",
            start.len()
        );
        Ok(())
    }
}
