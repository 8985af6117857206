//! What the user says: typed with line editing, or piped with a line for each turn.

use std::io::{ErrorKind, IsTerminal, StdinLock, stdin};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::common::note;
use crate::lines::Lines;

pub enum Input {
    Typed(Box<DefaultEditor>),
    Piped(Lines<StdinLock<'static>>),
}

pub struct Said {
    pub text: String,
    /// Its number, if the input is piped.
    pub line: Option<usize>,
}

impl Input {
    pub fn new() -> Result<Self> {
        if !stdin().is_terminal() {
            return Ok(Self::Piped(Lines::new(stdin().lock())));
        }
        // The editor draws on the terminal itself, so standard output gets the answers alone.
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm);
        Ok(Self::Typed(Box::new(DefaultEditor::with_config(config.build())?)))
    }

    pub fn is_typed(&self) -> bool {
        matches!(self, Self::Typed(_))
    }

    /// The next text that is not blank, or `None` at the end of the input.
    pub fn read(&mut self) -> Result<Option<Said>> {
        let said = match self {
            Self::Typed(editor) => typed(editor).map(|text| text.map(|text| Said { text, line: None })),
            Self::Piped(lines) => {
                lines.read().map(|line| line.map(|(line, text)| Said { text, line: Some(line) }))
            }
        };
        said.context("cannot read standard input")
    }
}

fn typed(editor: &mut DefaultEditor) -> Result<Option<String>> {
    loop {
        match editor.readline("> ") {
            Ok(text) if text.trim().is_empty() => {}
            Ok(text) => return Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned())),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(ReadlineError::Interrupted) => note("Ctrl-D or /exit ends the chat"),
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                note("the terminal sent text that is not UTF-8; type it again")
            }
            Err(error) => return Err(error.into()),
        }
    }
}
