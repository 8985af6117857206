//! Prints the ids that a model's tokenizer gives to standard input. `tools/compare_llama_cpp.py` reads them.

use std::io::{read_to_string, stdin};

use anyhow::Context;
use flatmul_llm::Tokenizer;

fn main() -> anyhow::Result<()> {
    let model = std::env::args_os().nth(1).context("usage: tokenize FOLDER|FILE.gguf < TEXT")?;
    println!("{:?}", Tokenizer::open(model.as_ref())?.encode_raw(&read_to_string(stdin())?)?);
    Ok(())
}
