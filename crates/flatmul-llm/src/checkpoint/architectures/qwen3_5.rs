//! Qwen3.5, dense or with experts: three blocks in four have the gated delta rule in place of attention. Bonsai 2 is one with
//! its weights in a rotated basis.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::common::{self, GGUF_EXPERTS, LANGUAGE_MODEL};
use super::{Architecture, GgufFamily, HasTensor};
use crate::checkpoint::config::{AttentionConfig, BlockConfig, Config, DeltaConfig, Gains, MixerConfig};
use crate::checkpoint::rope::Rope;
use crate::checkpoint::settings::{optional, required, size};

const BONSAI: &str = "prism_hadamard_qwen35";

pub const QWEN3_5: Architecture = Architecture {
    model_types: &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", BONSAI],
    describe,
    gguf: &[
        GgufFamily { name: "qwen35", model_type: "qwen3_5", keys: GGUF_KEYS, lists: GGUF_LISTS, finish },
        GgufFamily {
            name: "qwen35moe",
            model_type: "qwen3_5_moe",
            keys: GGUF_KEYS,
            lists: GGUF_LISTS,
            finish,
        },
    ],
};

const GGUF_KEYS: &[(&str, &str)] = &[
    ("full_attention_interval", "full_attention_interval"),
    ("attention.recurrent_layers", "recurrent_layers"),
    ("nextn_predict_layers", "mtp_num_hidden_layers"),
    ("rope.dimension_count", "rotary_dim"),
    ("rope.dimension_sections", "mrope_section"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
    ("ssm.inner_size", "linear_value_dim"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    GGUF_EXPERTS[0],
    GGUF_EXPERTS[1],
    GGUF_EXPERTS[2],
];
const GGUF_LISTS: &[&str] = &["rope.dimension_sections", "attention.recurrent_layers"];

fn finish(json: &mut Value, _: HasTensor<'_>) -> Result<()> {
    // GGUF counts the blocks of the head that predicts one more token.
    let blocks =
        common::block_count(json)?.saturating_sub(optional(json, "mtp_num_hidden_layers")?.unwrap_or(0));
    let value_size = size(json, "linear_value_dim", None)? / size(json, "linear_num_value_heads", None)?;
    let turned = size(json, "rotary_dim", None)? as f64 / size(json, "head_dim", None)? as f64;
    if let Some(recurrent) = optional::<Vec<bool>>(json, "recurrent_layers")? {
        let kinds = recurrent
            .into_iter()
            .take(blocks)
            .map(|own| ["full_attention", "linear_attention"][usize::from(own)]);
        json["layer_types"] = kinds.collect();
    }
    (json["num_hidden_layers"], json["linear_value_head_dim"]) = (blocks.into(), value_size.into());
    json["partial_rotary_factor"] = turned.into();
    Ok(())
}

fn describe(whole: &Value) -> Result<Config> {
    let has_experts = whole["model_type"].as_str().is_some_and(|kind| kind.contains("moe"));
    let defaults = json!({
        "num_attention_heads": 16, "num_key_value_heads": if has_experts { 2 } else { 4 }, "head_dim": 256,
        "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    let json = &common::text_settings(whole, defaults);
    let attention = AttentionConfig { head_norms: true, is_gated: true, ..common::attention(json)? };
    let delta = delta(json)?;
    let experts = has_experts.then(|| common::experts(json, GGUF_EXPERTS.map(|pair| pair.1))).transpose()?;
    let block = |mixer| {
        let width = if has_experts { "shared_expert_intermediate_size" } else { "intermediate_size" };
        anyhow::Ok(BlockConfig {
            mlp: Some(size(json, width, None)?),
            ..common::block(json, mixer, experts)?
        })
    };
    let interval = size(json, "full_attention_interval", Some(4))?;
    let recurrent =
        common::layer_types(json, "linear_attention", |block| !(block + 1).is_multiple_of(interval))?;
    let mixers = recurrent
        .into_iter()
        .map(|own| if own { MixerConfig::Delta(delta) } else { MixerConfig::Attention(attention) });
    // The sections of its rope give a picture's axes their own positions. A text has the same on all.
    let rope = Rope::partial(json, &Rope::settings(json)?, attention.head_size)?;

    let mut config = common::model(json, mixers.map(block).collect::<Result<_>>()?, vec![rope])?;
    ensure!(config.activation == flatmul::Activation::Silu, "`hidden_act` must be silu in this architecture");
    config.gains = Gains::PlusOneUntilConverted;
    // The head's entry for a token is made from the state before it, so the first token has none.
    config.mtp_block =
        Some(block(MixerConfig::Attention(AttentionConfig { skips_first: true, ..attention }))?);
    config.names.prefix = LANGUAGE_MODEL;
    config.names.mlp_norm[1] = "post_attention_norm";
    if has_experts {
        config.names.mlp = ["mlp.shared_expert", "_shexp"];
    }
    if whole["model_type"] == BONSAI {
        rotate(&mut config, whole)?;
    }
    Ok(config)
}

fn delta(json: &Value) -> Result<DeltaConfig> {
    let of = |key: &str| size(json, &format!("linear_{key}"), None);
    let delta = DeltaConfig {
        key_heads: of("num_key_heads")?,
        value_heads: of("num_value_heads")?,
        key_size: of("key_head_dim")?,
        value_size: of("value_head_dim")?,
        taps: of("conv_kernel_dim")?,
    };
    let DeltaConfig { key_heads, value_heads, taps, .. } = delta;
    ensure!(
        value_heads.is_multiple_of(key_heads),
        "{value_heads} value heads cannot share {key_heads} key heads evenly"
    );
    // These are the limits of flatmul's operations.
    ensure!(taps <= 8, "`linear_conv_kernel_dim` is {taps}, and the limit is 8");
    for (key, size) in [("linear_key_head_dim", delta.key_size), ("linear_value_head_dim", delta.value_size)]
    {
        ensure!(
            size.is_multiple_of(32) && size <= 256,
            "`{key}` must be a multiple of 32 up to 256, not {size}"
        );
    }
    Ok(delta)
}

/// Reads Bonsai 2's list of the layers that it has packed.
fn rotate(config: &mut Config, json: &Value) -> Result<()> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
        block: usize,
    }

    let version: usize = optional(json, "schema_version")?.unwrap_or(2);
    ensure!(matches!(version, 1 | 2), "`schema_version` is {version}, and 1 and 2 are supported");
    let layout = optional::<String>(json, "gdn_activation_layout")?.unwrap_or("grouped".into());
    ensure!(layout == "grouped", "`gdn_activation_layout` is `{layout}`, and only `grouped` is supported");
    let widths = std::collections::HashMap::<_, _>::from_iter(
        config.layers().map(|layer| (layer.path, layer.shape[1])),
    );
    for Module { path, block } in
        required::<Vec<Module>>(json, "modules")?.into_iter().filter(|own| own.block > 0)
    {
        let full = format!("{LANGUAGE_MODEL}{path}");
        let Some(width) = widths.get(&full) else {
            anyhow::bail!("`modules` has {path}, which is no layer of the model")
        };
        ensure!(
            block.is_power_of_two() && (32..=4096).contains(&block) && width.is_multiple_of(block),
            "`modules` gives {path} blocks of {block}; a block is a power of two from 32 to 4096 that divides its {width} inputs"
        );
        config.rotations.insert(full, block);
    }
    Ok(())
}
