//! The configs of the random models.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::checkpoint::Config;

/// The `config.json` of a size: `tiny` and `small` are for tests, `1b` and `8b` have Llama 3's shapes, `30b-a3b` has that of
/// Qwen3-30B-A3B, and `27b` has the shape and the format of Bonsai 2 27B.
pub fn preset(size: &str) -> Result<Value> {
    let [vocabulary, hidden, intermediate, blocks, heads, kv_heads, context] = match size {
        "tiny" => [320, 256, 512, 2, 4, 2, 1024],
        "small" => [320, 1024, 2816, 4, 8, 2, 8192],
        "1b" => [128_256, 2048, 8192, 16, 32, 8, 131_072],
        "8b" => [128_256, 4096, 14_336, 32, 32, 8, 131_072],
        "30b-a3b" => return Ok(mixture()),
        "27b" => return rotated(hybrid(), 1024),
        _ => bail!(
            "there is no random model of size `{size}`; the sizes are tiny, small, 1b, 8b, 27b and 30b-a3b"
        ),
    };
    Ok(json!({
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": size == "1b",
    }))
}

fn mixture() -> Value {
    json!({
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": true,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": false,
    })
}

fn hybrid() -> Value {
    json!({
        "model_type": "qwen3_5",
        "vocab_size": 248_320,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262_144,
        "rope_theta": 10_000_000.0,
        "tie_word_embeddings": false,
    })
}

/// A dense Qwen3.5 as Bonsai 2 packs it: ternary weights, rotated in blocks of `block`. The two small gates of the delta rule stay
/// floats, and are not rotated.
pub fn rotated(mut config: Value, block: usize) -> Result<Value> {
    let parsed = Config::parse(&config)?;
    let is_tied = |path: &str| parsed.tied == Some(true) && path.ends_with("lm_head");
    let packed = parsed
        .layers()
        .filter(|layer| !(is_tied(&layer.path) || layer.path.ends_with("_a") || layer.path.ends_with("_b")));
    let modules = packed.map(|layer| {
        let path = &layer.path[parsed.names.prefix.len()..];
        json!({ "path": path, "block": block, "embedding": layer.is_table(), "dtype": "float16" })
    });
    config["modules"] = modules.collect();
    config["model_type"] = "prism_hadamard_qwen35".into();
    config["quantization"] = json!({ "bits": 2, "group_size": 128, "mode": "affine" });
    Ok(config)
}

/// The `config.json` of a DFlash drafter for `target`: five blocks of its width, which guess 15 tokens at once.
pub fn dflash(target: &Config) -> Value {
    let (blocks, hidden) = (target.blocks.len(), target.hidden);
    let width = target.blocks[0].mlp.filter(|_| target.blocks[0].experts.is_none());
    let heads = (hidden / 128).min(32).next_power_of_two();
    json!({
        "model_type": "qwen3",
        "vocab_size": target.vocabulary,
        "hidden_size": hidden,
        "intermediate_size": width.unwrap_or(3 * hidden),
        "num_hidden_layers": 5,
        "num_attention_heads": heads,
        "num_key_value_heads": heads.div_ceil(4),
        "max_position_embeddings": target.context,
        "rope_theta": 1_000_000.0,
        "dflash_config": {
            "target_layer_ids": Vec::from_iter((0..5).map(|index| index * (blocks - 1) / 5)),
            "mask_token_id": target.vocabulary - 1,
            "block_size": 16,
        },
    })
}
