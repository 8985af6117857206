//! Gemma 3 and Gemma 4. Most blocks have a window and a rope of their own, and each half of a block norms its output.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::common::{self, GGUF_EXPERTS, LANGUAGE_MODEL};
use super::{Architecture, GgufFamily, HasTensor};
use crate::checkpoint::config::{AttentionConfig, BlockConfig, Config, Experts, Gains, Keys, MixerConfig};
use crate::checkpoint::rope::Rope;
use crate::checkpoint::settings::{flag, optional, required, size};

pub const GEMMA3: Architecture = Architecture {
    model_types: &["gemma3", "gemma3_text"],
    describe: gemma3,
    gguf: &[GgufFamily {
        name: "gemma3",
        model_type: "gemma3_text",
        keys: GGUF_KEYS,
        lists: &[PATTERN],
        finish: finish3,
    }],
};

pub const GEMMA4: Architecture = Architecture {
    model_types: &["gemma4", "gemma4_text", "gemma4_unified"],
    describe: gemma4,
    gguf: &[GgufFamily {
        name: "gemma4",
        model_type: "gemma4_text",
        keys: &[
            GGUF_KEYS[0],
            GGUF_KEYS[1],
            GGUF_KEYS[2],
            GGUF_KEYS[3],
            ("attention.key_length_swa", "sliding_head_dim"),
            ("attention.value_length_swa", "sliding_value_dim"),
            ("rope.dimension_count_swa", "sliding_rotary_dim"),
            ("attention.shared_kv_layers", "num_kv_shared_layers"),
            ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
            GGUF_EXPERTS[0],
            ("expert_used_count", "top_k_experts"),
            GGUF_EXPERTS[2],
        ],
        lists: &[PATTERN, "feed_forward_length", "attention.head_count_kv"],
        finish: finish4,
    }],
};

const PATTERN: &str = "attention.sliding_window_pattern";
const GGUF_KEYS: &[(&str, &str)] = &[
    ("attention.sliding_window", "sliding_window"),
    (PATTERN, "sliding_window_pattern"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

/// The settings of the text, with the defaults that both share.
fn settings(whole: &Value, own_defaults: Value) -> Value {
    let defaults = json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072, "tie_word_embeddings": true,
    });
    let mut json = common::text_settings(whole, common::text_settings(&own_defaults, defaults));
    json["hidden_act"] = json["hidden_activation"].clone();
    // That concerns only the tokens of pictures.
    if json["use_bidirectional_attention"] == "vision" {
        json["use_bidirectional_attention"] = false.into();
    }
    json
}

fn windows(json: &Value) -> Result<Vec<Option<usize>>> {
    let period = size(json, "sliding_window_pattern", Some(6))?;
    common::windows(json, |block| !(block + 1).is_multiple_of(period))
}

/// A model with these blocks. Those with a window have the second of two ropes, and of two head sizes.
fn model(whole: &Value, json: &Value, blocks: Vec<BlockConfig>, head_sizes: [usize; 2]) -> Result<Config> {
    let rope = |kind: &str, [base, default]: [Value; 2], scaling: &Value, head_size| {
        let mut settings = json!({ "rope_theta": if base.is_null() { default } else { base } });
        let stated = [&json["rope_parameters"][kind], scaling].into_iter().filter_map(Value::as_object);
        stated.flatten().for_each(|(key, value)| settings[key] = value.clone());
        Rope::partial(
            &json!({ "max_position_embeddings": json["max_position_embeddings"] }),
            &settings,
            head_size,
        )
    };
    let ropes = vec![
        rope(
            "full_attention",
            [json["rope_theta"].clone(), 1e6.into()],
            &json["rope_scaling"],
            head_sizes[0],
        )?,
        rope(
            "sliding_attention",
            [json["rope_local_base_freq"].clone(), 1e4.into()],
            &Value::Null,
            head_sizes[1],
        )?,
    ];
    let mut config = common::model(json, blocks, ropes)?;
    config.embedding_scale = Some((config.hidden as f32).sqrt());
    config.logit_cap = common::positive(json, "final_logit_softcapping")?;
    config.names.mlp_norm[0] = "pre_feedforward_layernorm";
    if whole["model_type"].as_str().is_some_and(|kind| !kind.ends_with("_text")) {
        config.names.prefix = LANGUAGE_MODEL;
    }
    Ok(config)
}

fn gemma3(whole: &Value) -> Result<Config> {
    let defaults = json!({ "vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096 });
    let json = &settings(whole, defaults);
    let scale = Some(common::positive(json, "query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip());
    let attention = AttentionConfig { head_norms: true, scale, ..common::attention(json)? };
    let block = |window: Option<usize>| {
        let mixer =
            MixerConfig::Attention(AttentionConfig { window, rope: window.is_some().into(), ..attention });
        Ok(BlockConfig { norms_outputs: true, ..common::block(json, mixer, None)? })
    };
    let blocks = windows(json)?.into_iter().map(block).collect::<Result<_>>()?;
    Ok(Config {
        gains: Gains::PlusOne,
        overflows_f16: true,
        ..model(whole, json, blocks, [attention.head_size; 2])?
    })
}

fn gemma4(whole: &Value) -> Result<Config> {
    let defaults = json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
        "rope_parameters": { "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 } },
    });
    let json = &settings(whole, defaults);
    let mut windows = windows(json)?;
    // transformers gives the last block full attention, whatever the config says.
    let last = windows.len() - 1;
    windows[last] = None;
    let shared: usize = optional(json, "num_kv_shared_layers")?.unwrap_or(0);
    let first_shared = windows.len().saturating_sub(shared);
    let experts = flag(json, "enable_moe_block")?
        .then(|| common::experts(json, ["num_experts", "top_k_experts", "moe_intermediate_size"]));
    let experts = experts.transpose()?.map(|experts| Experts { is_apart: true, ..experts });

    let (mut blocks, mut head_sizes) = (Vec::<BlockConfig>::new(), [None; 2]);
    for (index, &window) in windows.iter().enumerate() {
        let (json, rope) = (&block_settings(json, index, window.is_some())?, usize::from(window.is_some()));
        let keys = if index >= first_shared {
            let lender = windows[..first_shared].iter().rposition(|own| *own == window);
            Keys::Borrowed(
                lender.context("`num_kv_shared_layers` leaves no block with a cache for some to share")?,
            )
        } else if window.is_none() && flag(json, "attention_k_eq_v")? {
            Keys::AlsoValues
        } else {
            Keys::Own
        };
        let plain = common::attention(json)?;
        let attention = AttentionConfig {
            window,
            rope,
            scale: Some(1.0),
            head_norms: true,
            value_norm: true,
            keys,
            ..plain
        };
        let first = *head_sizes[rope].get_or_insert([attention.head_size, attention.kv_heads]);
        ensure!(
            first == [attention.head_size, attention.kv_heads],
            "blocks of one type differ in their heads, which is not supported"
        );
        let is_doubled = index >= first_shared && flag(json, "use_double_wide_mlp")?;
        blocks.push(BlockConfig {
            mlp: Some(size(json, "intermediate_size", None)? << usize::from(is_doubled)),
            norms_outputs: true,
            is_scaled: true,
            ..common::block(json, MixerConfig::Attention(attention), experts)?
        });
    }
    let mut config = model(whole, json, blocks, head_sizes.map(|own| own.map_or(2, |sizes| sizes[0])))?;
    if optional::<usize>(json, "hidden_size_per_layer_input")?.is_some_and(|width| width > 0) {
        let tokens = size(json, "vocab_size_per_layer_input", None)?;
        ensure!(
            tokens == config.vocabulary,
            "`vocab_size_per_layer_input` is {tokens}, and must be the vocabulary's size"
        );
        config.block_inputs = Some(size(json, "hidden_size_per_layer_input", None)?);
    }
    (config.names.router, config.names.experts) = ("router.proj", "experts.switch_glu");
    Ok(config)
}

/// The settings as one block of Gemma 4 has them. transformers saves a list of what differs, and older configs name what the
/// blocks without a window have.
fn block_settings(json: &Value, index: usize, has_window: bool) -> Result<Value> {
    let mut own = json.clone();
    if let Some(listed) = json["per_layer_config"].as_object() {
        let changes =
            listed.iter().filter(|(key, _)| key.parse() == Ok(index)).filter_map(|(_, own)| own.as_object());
        for (key, value) in changes.flatten() {
            let is_known = ["head_dim", "num_key_value_heads", "intermediate_size"].contains(&key.as_str());
            ensure!(is_known, "`per_layer_config` has `{key}`, which is not supported");
            own[key] = value.clone();
        }
    } else if !has_window {
        own["head_dim"] = json["global_head_dim"].clone();
        if flag(json, "attention_k_eq_v")? && !json["num_global_key_value_heads"].is_null() {
            own["num_key_value_heads"] = json["num_global_key_value_heads"].clone();
        }
    }
    Ok(own)
}

/// GGUF's pattern is a period, or else says for each block whether it has the window.
fn finish_windows(json: &mut Value) -> Result<Vec<Option<usize>>> {
    if json["sliding_window_pattern"].is_array() {
        let slides: Vec<bool> = required(json, "sliding_window_pattern")?;
        json["layer_types"] =
            slides.into_iter().map(|own| ["full_attention", "sliding_attention"][usize::from(own)]).collect();
        json["sliding_window_pattern"] = Value::Null;
    }
    for key in ["sliding_window", "final_logit_softcapping"] {
        json[key] =
            json[key].as_f64().filter(|&value| value != 0.0).map_or(Value::Null, |_| json[key].clone());
    }
    windows(json)
}

fn finish3(json: &mut Value, _: HasTensor<'_>) -> Result<()> {
    // The file does not hold this. As llama.cpp does, we tell the one size that differs by its number of blocks.
    json["query_pre_attn_scalar"] = match finish_windows(json)?.len() {
        62 => size(json, "hidden_size", None)? / size(json, "num_attention_heads", None)?,
        _ => size(json, "head_dim", None)?,
    }
    .into();
    Ok(())
}

fn finish4(json: &mut Value, has: HasTensor<'_>) -> Result<()> {
    let (windows, mut listed) = (finish_windows(json)?, json!({}));
    for key in ["sliding_value_dim", "sliding_rotary_dim"].into_iter().filter(|key| !json[key].is_null()) {
        ensure!(
            json[key] == json["sliding_head_dim"],
            "the blocks with a window have sizes of head that differ, which is not supported"
        );
    }
    for (index, window) in windows.iter().enumerate() {
        let own = |key: &str| json[key].get(index).unwrap_or(&json[key]);
        listed[index.to_string()] = json!({
            "head_dim": json[if window.is_some() { "sliding_head_dim" } else { "head_dim" }],
            "num_key_value_heads": own("num_key_value_heads"),
            "intermediate_size": own("intermediate_size"),
        });
    }
    let first_full = windows.iter().position(Option::is_none).unwrap_or(0);
    json["attention_k_eq_v"] = (!has(&format!("blk.{first_full}.attn_v.weight"))).into();
    json["enable_moe_block"] = has("blk.0.ffn_gate_inp.weight").into();
    json["hidden_size_per_layer_input"] = json["hidden_size_per_layer_input"].clone();
    json["vocab_size_per_layer_input"] = json["vocab_size"].clone();
    // The tensor `rope_freqs` stops the pairs that do not turn.
    (json["per_layer_config"], json["rope_parameters"]) = (listed, Value::Null);
    Ok(())
}
