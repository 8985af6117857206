//! Where a prompt comes from.

use std::fs::File;
use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use flatmul_llm::read_text;

use crate::common::note;
use crate::lines::TEXT_MIB;

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Source {
    /// What the user says, or with --raw the text to continue. Without it, or as -, it is read from standard input
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Answer many requests, from a file or from - for standard input. Each line is a JSON object with "prompt" or
    /// "messages", and perhaps its own "max_tokens", "temperature" or "seed"
    #[arg(long, value_name = "FILE.jsonl")]
    pub prompts: Option<PathBuf>,
}

impl Source {
    /// The one prompt. An argument is taken as it is. Other text loses what editors differ in: CRLF, and one last line end.
    pub fn read(&self) -> Result<String> {
        let text = match (self.prompt.as_deref(), self.prompt_file.as_deref()) {
            (Some(text), _) if text != "-" => return Ok(text.to_owned()),
            (_, Some(path)) if path.as_os_str() != "-" => {
                let read = || read_text(File::open(path)?, TEXT_MIB);
                read().with_context(|| format!("cannot read {}", path.display()))?
            }
            _ => {
                if stdin().is_terminal() {
                    note("type the prompt, and end it with Ctrl-D");
                }
                read_text(stdin(), TEXT_MIB).context("cannot read standard input")?
            }
        };
        let text = text.replace("\r\n", "\n");
        ensure!(!text.trim().is_empty(), "the prompt is empty");
        Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
    }
}
