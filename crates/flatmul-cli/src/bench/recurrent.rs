//! `flatmul bench recurrent`.

use anyhow::Result;
use flatmul::{DType, Device};
use flatmul_core::problem::DeltaRule;
use flatmul_harness::time;
use serde_json::json;

use crate::common::{Common, List};

#[derive(clap::Args)]
pub struct Arguments {
    /// Heads of queries and keys
    #[arg(long, value_name = "N", default_value_t = 16)]
    key_heads: usize,
    /// Heads of values
    #[arg(long, value_name = "N", default_value_t = 48)]
    value_heads: usize,
    /// Elements in a head
    #[arg(long, value_name = "N", default_value_t = 128)]
    head_dim: usize,
    /// Each sequence's tokens, like 1,16,256 or 1..16
    #[arg(long, value_name = "LIST", default_value = "1,16,256")]
    rows: List,
    /// Sequences in a call, like 1,16,64
    #[arg(long, value_name = "LIST", default_value = "1")]
    sequences: List,
}

pub fn run(arguments: &Arguments, device: &Device, dtype: DType, common: &Common) -> Result<()> {
    let &Arguments { key_heads, value_heads, head_dim, .. } = arguments;
    let problem =
        DeltaRule { dtype, key_heads, value_heads, key_size: head_dim, value_size: head_dim, tiled: false };
    for &sequences in &arguments.sequences.0 {
        for &m in &arguments.rows.0 {
            let timing = time::recurrent_layer(device, problem, sequences, m)?;
            let object = json!({ "device": device.id().to_string(), "sequences": sequences, "m": m });
            super::print(common, object, &format!("sequences {sequences:<4} M={m:<4}"), &timing, None)?;
        }
    }
    Ok(())
}
