//! `flatmul generate`.

mod batch;
mod prompt;
mod request;
mod single;
mod spool;
mod tally;

use anyhow::Result;
use flatmul_llm::MAX_SEQUENCES;

use crate::common::Common;
use crate::runner::{DecodingFlags, ModelFlags};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: prompt::Source,
    /// A system prompt, which comes before what the user says
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Skip the chat template
    #[arg(long)]
    raw: bool,
    /// The most requests of --prompts in one step. The answers stay the same
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=MAX_SEQUENCES as i64))]
    max_batch: u16,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    decoding: DecodingFlags,
}

pub fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    arguments.decoding.check()?;
    match &arguments.source.prompts {
        Some(path) => batch::run(path, arguments, common),
        None => single::run(arguments, common),
    }
}
