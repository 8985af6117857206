//! Writing text that may come from a model's files, a server or a driver. All the command's output passes through here.
//!
//! A terminal obeys control characters: they can move the cursor, rewrite what is on the screen or set the clipboard.
//! So a terminal is shown them as escapes, while a pipe or a file gets the text as it is.

use std::io::{IsTerminal, Result, Write};

/// `text` with each control character but tabs and line ends spelled like `\u001b`. That is JSON's spelling too, so a
/// line of JSON keeps its value.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

pub fn write(mut out: impl Write + IsTerminal, text: &str) -> Result<()> {
    write_to(&mut out, text)
}

fn write_to(out: &mut (impl Write + IsTerminal), text: &str) -> Result<()> {
    if out.is_terminal() { out.write_all(visible(text).as_bytes()) } else { out.write_all(text.as_bytes()) }?;
    out.flush()
}

/// Writes a text as its pieces come.
pub struct Pieces<W> {
    out: W,
    /// A carriage return waits here until the next piece tells whether it begins a line end.
    waiting: String,
}

impl<W: Write + IsTerminal> Pieces<W> {
    pub fn new(out: W) -> Self {
        Self { out, waiting: String::new() }
    }

    pub fn push(&mut self, piece: &str) -> Result<()> {
        self.waiting += piece;
        let ready = self.waiting.strip_suffix('\r').unwrap_or(&self.waiting).len();
        write_to(&mut self.out, self.waiting.drain(..ready).as_str())
    }

    pub fn finish(self) -> Result<()> {
        write(self.out, &self.waiting)
    }
}
