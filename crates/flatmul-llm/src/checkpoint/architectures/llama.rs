//! Llama, and those that differ from it in little: Mistral, Qwen2, Qwen3 and Qwen3-MoE.

use anyhow::Result;
use serde_json::{Value, json};

use super::common::{self, GGUF_EXPERTS};
use super::{Architecture, GgufFamily};
use crate::checkpoint::config::{AttentionConfig, BlockConfig, Config, Experts, MixerConfig};
use crate::checkpoint::rope::Rope;
use crate::checkpoint::settings::{flag, optional, size};

pub const LLAMA: Architecture = Architecture {
    // Ministral is Mistral with `layer_types`.
    model_types: &["llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe"],
    describe,
    gguf: &[
        GgufFamily {
            name: "llama",
            model_type: "llama",
            keys: &[],
            lists: &[],
            finish: |json, _| {
                // llama.cpp reorders the rows of queries and keys, so that neighbours turn together.
                json["rope_traditional"] = true.into();
                Ok(())
            },
        },
        GgufFamily { name: "qwen2", model_type: "qwen2", keys: &[], lists: &[], finish: |_, _| Ok(()) },
        GgufFamily { name: "qwen3", model_type: "qwen3", keys: &[], lists: &[], finish: |_, _| Ok(()) },
        GgufFamily {
            name: "qwen3moe",
            model_type: "qwen3_moe",
            keys: &GGUF_EXPERTS,
            lists: &[],
            finish: |json, _| {
                json["norm_topk_prob"] = true.into();
                Ok(())
            },
        },
    ],
};

pub fn describe(json: &Value) -> Result<Config> {
    let kind = json["model_type"].as_str().unwrap_or_default();
    let (kv_heads, positions) = match kind {
        "llama" => (None, 2048),
        "qwen2" | "qwen3" => (Some(32), 32_768),
        "qwen3_moe" => (Some(4), 32_768),
        _ => (Some(8), 131_072),
    };
    let defaults = json!({
        "num_key_value_heads": kv_heads, "max_position_embeddings": positions, "sliding_window": 4096,
        "head_dim": (kind == "qwen3").then_some(128),
    });
    let mut json = common::text_settings(json, defaults);
    if kind == "llama" || kind.starts_with("qwen") && !flag(&json, "use_sliding_window")? {
        json["sliding_window"] = Value::Null;
    }

    let mut attention =
        AttentionConfig { head_norms: kind.starts_with("qwen3"), ..common::attention(&json)? };
    let mlp_bias = kind != "qwen2" && flag(&json, "mlp_bias")?;
    if kind == "qwen2" {
        attention.biases = [true, false];
    }
    let first_window = match kind {
        "qwen2" | "qwen3" => optional(&json, "max_window_layers")?.unwrap_or(28),
        _ => 0,
    };
    let experts = if kind == "qwen3_moe" { experts(&mut json)? } else { Vec::new() };
    let block = |(index, window)| {
        let mixer = MixerConfig::Attention(AttentionConfig { window, ..attention });
        Ok(BlockConfig { mlp_bias, ..common::block(&json, mixer, experts.get(index).copied().flatten())? })
    };
    let windows = common::windows(&json, |block| block >= first_window)?;
    let blocks = windows.into_iter().enumerate().map(block).collect::<Result<_>>()?;
    common::model(&json, blocks, vec![Rope::whole(&json, attention.head_size)?])
}

/// For each block of Qwen3-MoE.
fn experts(json: &mut Value) -> Result<Vec<Option<Experts>>> {
    let count: usize = optional(json, "num_experts")?.or(optional(json, "num_local_experts")?).unwrap_or(128);
    if count == 0 {
        return Ok(Vec::new());
    }
    let keys = GGUF_EXPERTS.map(|pair| pair.1);
    for (key, default) in keys.into_iter().zip([count, 8, 768]) {
        if json[key].is_null() {
            json[key] = default.into();
        }
    }
    let experts = Experts { renormalize: flag(json, "norm_topk_prob")?, ..common::experts(json, keys)? };
    let step = size(json, "decoder_sparse_step", Some(1))?;
    let dense: Vec<usize> = optional(json, "mlp_only_layers")?.unwrap_or_default();
    let is_sparse = |block: usize| (block + 1).is_multiple_of(step) && !dense.contains(&block);
    Ok((0..common::block_count(json)?).map(|block| is_sparse(block).then_some(experts)).collect())
}
