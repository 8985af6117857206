//! Writes a checkpoint with seeded random weights and a tokenizer of bytes, for machines with no network:
//!
//! ```sh
//! cargo run --release --example random_checkpoint -- random-model --size small
//! cargo run --release -- generate "Hello" --model random-model --max-tokens 32 --json
//! ```

use std::path::PathBuf;

use clap::Parser;
use flatmul::Format;
use flatmul_llm::checkpoint::random;
use serde_json::{Map, Value};

/// Write a checkpoint with random weights
#[derive(Parser)]
struct Arguments {
    /// A new or empty folder
    folder: PathBuf,
    /// tiny, small, 1b, 8b, 27b or 30b-a3b
    #[arg(long, default_value = "tiny")]
    size: String,
    /// A JSON object whose settings replace those of the size's config
    #[arg(long, default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    config: Map<String, Value>,
    /// Quantize every matrix, as mlx-lm would store it [default: bf16 weights]
    #[arg(long)]
    format: Option<Format>,
    /// Pack a dense Qwen3.5 as Bonsai 2 is, with rotations in blocks of this size. It needs --as-drawn
    #[arg(long, value_name = "BLOCK", requires = "as_drawn")]
    rotated: Option<usize>,
    /// Write every tensor as it is drawn, and no tokenizer, for the scripts in tools
    #[arg(long, conflicts_with = "format")]
    as_drawn: bool,
    /// The same seed and size give the same weights
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> anyhow::Result<()> {
    let Arguments { folder, size, config: changes, format, rotated, as_drawn, seed } = Arguments::parse();
    let mut config = random::preset(&size)?;
    changes.into_iter().for_each(|(key, value)| config[key] = value);
    if let Some(block) = rotated {
        config = random::rotated(config, block)?;
    }
    if as_drawn {
        return random::write_as_drawn(&folder, &config, seed);
    }
    random::write(&folder, &config, seed, |_| format)
}
