//! Prints the ids that a model's tokenizer gives to texts. The scripts in `tools` that compare tokenizers read them.
//!
//! Each line of standard input is JSON: a string for a raw text, or `[SYSTEM, USER]` for a chat, where `SYSTEM` may be
//! null. Each line of output is a list of ids, or a string that says why the text is refused.

use std::io::stdin;

use anyhow::Context;
use flatmul_llm::Tokenizer;
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
#[serde(untagged)]
enum Input {
    Raw(String),
    Chat(Option<String>, String),
}

fn main() -> anyhow::Result<()> {
    let model = std::env::args_os().nth(1).context("usage: tokenize FOLDER|FILE.gguf < LINES")?;
    let tokenizer = Tokenizer::open(model.as_ref())?;
    for line in stdin().lines() {
        let ids = match serde_json::from_str(&line?)? {
            Input::Raw(text) => tokenizer.encode_raw(&text),
            Input::Chat(system, text) => tokenizer.encode_chat(system.as_deref(), &text),
        };
        println!("{}", ids.map_or_else(|error| json!(format!("{error:#}")), |ids| json!(ids)));
    }
    Ok(())
}
