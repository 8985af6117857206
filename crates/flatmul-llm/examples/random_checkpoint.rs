//! Writes a Llama checkpoint with seeded random weights and a tokenizer of bytes, for machines with no network:
//!
//! ```sh
//! cargo run --release --example random_checkpoint -- /tmp/random --size small
//! cargo run --release -- generate "Hello" --model /tmp/random --max-tokens 32 --json
//! ```

use std::path::PathBuf;

use clap::Parser;
use flatmul::Format;
use flatmul_llm::checkpoint::random;

/// Write a checkpoint with random weights
#[derive(Parser)]
struct Arguments {
    /// A new or empty folder
    folder: PathBuf,
    /// tiny, small, 1b or 8b
    #[arg(long, default_value = "tiny")]
    size: String,
    /// Quantize every matrix, as mlx-lm would store it [default: bf16 weights]
    #[arg(long)]
    format: Option<Format>,
    /// The same seed and size give the same weights
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> anyhow::Result<()> {
    let Arguments { folder, size, format, seed } = Arguments::parse();
    random::write(&folder, &random::preset(&size)?, seed, |_| format)
}
