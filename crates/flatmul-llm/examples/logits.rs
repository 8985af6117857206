//! Writes a checkpoint's logits at `exact` to standard output: for each token id given, a row of little-endian f32.
//! The scripts in `tools` read them.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use clap::Parser;
use flatmul::{Device, DeviceId, Format, Precision};
use flatmul_llm::{Bounds, Checkpoint, LoadOptions, Model, Session};

/// Write the logits after each token, as little-endian f32
#[derive(Parser)]
struct Arguments {
    /// A checkpoint's folder, or a GGUF file
    model: PathBuf,
    /// Token ids
    #[arg(required = true)]
    tokens: Vec<u32>,
    #[arg(long, default_value = "auto")]
    device: DeviceId,
    /// What a float checkpoint is quantized to
    #[arg(long, default_value = "f32")]
    format: Format,
}

fn main() -> anyhow::Result<()> {
    let Arguments { model, tokens, device, format } = Arguments::parse();
    let options =
        LoadOptions { format: Some(format), precision: Some(Precision::Exact), ..LoadOptions::default() };
    let model = Model::load(&Checkpoint::open(&model)?, &Device::open(device)?, options)?;
    let rows = tokens.len();
    let mut session = Session::new(&model, Bounds::single(rows, rows))?;
    session.feed(0, &tokens, rows)?;
    let mut out = BufWriter::new(std::io::stdout().lock());
    for row in 0..rows {
        session.logits(row)?.iter().try_for_each(|logit| out.write_all(&logit.to_le_bytes()))?;
    }
    Ok(out.flush()?)
}
