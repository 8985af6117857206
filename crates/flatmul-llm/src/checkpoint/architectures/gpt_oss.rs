//! gpt-oss: attention with sinks, a window in every other block, and experts with biases and a clamped activation.

use anyhow::Result;
use serde_json::{Value, json};

use super::common;
use super::{Architecture, GgufFamily};
use crate::checkpoint::config::{AttentionConfig, Config, Experts, MixerConfig};
use crate::checkpoint::rope::Rope;

pub const GPT_OSS: Architecture = Architecture {
    model_types: &["gpt_oss"],
    describe,
    gguf: &[GgufFamily {
        name: "gpt-oss",
        model_type: "gpt_oss",
        keys: &[
            ("attention.sliding_window", "sliding_window"),
            ("expert_count", "num_local_experts"),
            ("expert_used_count", "num_experts_per_tok"),
            ("expert_feed_forward_length", "intermediate_size"),
        ],
        lists: &[],
        finish: |json, _| {
            // Every release has this, and few files say so.
            let truncate = &mut json["rope_scaling"]["truncate"];
            *truncate = (*truncate == true).into();
            Ok(())
        },
    }],
};

fn describe(json: &Value) -> Result<Config> {
    let defaults = json!({
        "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000.0,
        "rope_parameters": { "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096 },
    });
    let json = &common::text_settings(json, defaults);
    let attention = AttentionConfig { has_sinks: true, ..common::attention(json)? };
    let clamp = [
        common::positive(json, "swiglu_alpha")?.unwrap_or(1.702),
        common::positive(json, "swiglu_limit")?.unwrap_or(7.0),
    ];
    let experts = common::experts(json, ["num_local_experts", "num_experts_per_tok", "intermediate_size"])?;
    let experts = Experts { has_biases: true, clamp: Some(clamp), ..experts };
    let block = |window| {
        common::block(json, MixerConfig::Attention(AttentionConfig { window, ..attention }), Some(experts))
    };
    let blocks =
        common::windows(json, |block| block % 2 == 0)?.into_iter().map(block).collect::<Result<_>>()?;

    let mut config = common::model(json, blocks, vec![Rope::whole(json, attention.head_size)?])?;
    config.names.mlp_norm[1] = "post_attention_norm";
    (config.names.router, config.names.experts) = ("mlp.router", "mlp.experts");
    config.names.has_interleaved_experts = true;
    Ok(config)
}
