//! The settings that transformers' configs share. An architecture starts from these, and changes what sets it apart.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use flatmul::{Activation, Pairing};
use serde_json::Value;

use crate::checkpoint::config::{
    AttentionConfig, BlockConfig, Config, Experts, Gains, Keys, MixerConfig, Names,
};
use crate::checkpoint::quantization::Quantization;
use crate::checkpoint::rope::Rope;
use crate::checkpoint::settings::{MAX_SIZE, flag, optional, required, size};

const MAX_BLOCKS: usize = 1024;
/// The limit of flatmul's attention.
const MAX_HEAD: usize = 576;
const MAX_EXPERTS: usize = 4096;
/// The limit of flatmul's `top_k`.
const MAX_CHOSEN: usize = 256;

/// What mlx-lm puts before the names of a model that also has other towers.
pub const LANGUAGE_MODEL: &str = "language_model.";

/// The settings of the model's text, over `defaults`. One that is null stays so.
pub fn text_settings(json: &Value, mut defaults: Value) -> Value {
    let own = json.get("text_config").filter(|own| own.is_object()).unwrap_or(json);
    own.as_object().into_iter().flatten().for_each(|(key, value)| defaults[key] = value.clone());
    if json["tie_word_embeddings"] == true {
        defaults["tie_word_embeddings"] = true.into();
    }
    for key in ["quantization", "quantization_config"].into_iter().filter(|key| !json[key].is_null()) {
        defaults[key] = json[key].clone();
    }
    defaults
}

/// A model of these blocks, in all else like Llama. Each rope comes with the context that it reaches.
pub fn model(json: &Value, blocks: Vec<BlockConfig>, ropes: Vec<(Rope, usize)>) -> Result<Config> {
    let switches = ["rope_interleaved", "quantize_activations", "use_bidirectional_attention", "use_mrope"];
    for key in switches {
        ensure!(!flag(json, key)?, "`{key}` is true, which is not supported");
    }
    ensure!(optional(json, "is_causal")? != Some(false), "`is_causal` is false, which is not supported");
    for key in ["llama_4_scaling", "attn_logit_softcapping"] {
        ensure!(json[key].is_null(), "`{key}` is not supported");
    }
    let activation = match optional::<String>(json, "hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Activation::Silu,
        Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
        Some(other) => bail!("`hidden_act` is `{other}`, which is not supported"),
    };
    let epsilon: f32 = optional(json, "rms_norm_eps")?.unwrap_or(1e-6);
    ensure!(epsilon >= 0.0 && epsilon.is_finite(), "`rms_norm_eps` cannot be {epsilon}");
    Ok(Config {
        vocabulary: size(json, "vocab_size", None)?,
        hidden: size(json, "hidden_size", None)?,
        blocks,
        context: ropes.iter().map(|rope| rope.1).fold(MAX_SIZE, usize::min),
        epsilon,
        activation,
        pairing: if flag(json, "rope_traditional")? { Pairing::Adjacent } else { Pairing::Halves },
        ropes: ropes.into_iter().map(|rope| rope.0).collect(),
        embedding_scale: None,
        logit_cap: None,
        block_inputs: None,
        overflows_f16: false,
        drafting: None,
        mtp_block: None,
        rotations: HashMap::new(),
        signs: HashMap::new(),
        has_grouped_outputs: false,
        gains: Gains::Stored,
        tied: optional(json, "tie_word_embeddings")?,
        quantization: Quantization::parse(json)?,
        names: Names {
            prefix: "",
            body: "model.",
            mlp_norm: ["post_attention_layernorm", "ffn_norm"],
            mlp: ["mlp", ""],
            router: "mlp.gate",
            experts: "mlp.switch_mlp",
            has_interleaved_experts: false,
            gguf: None,
        },
    })
}

pub fn block_count(json: &Value) -> Result<usize> {
    let blocks = size(json, "num_hidden_layers", None)?;
    ensure!(blocks <= MAX_BLOCKS, "`num_hidden_layers` is {blocks}, and the limit is {MAX_BLOCKS}");
    Ok(blocks)
}

/// A block with a gated MLP, or else with these experts.
pub fn block(json: &Value, mixer: MixerConfig, experts: Option<Experts>) -> Result<BlockConfig> {
    Ok(BlockConfig {
        mixer,
        mlp: experts.is_none().then(|| size(json, "intermediate_size", None)).transpose()?,
        experts,
        mlp_bias: false,
        norms_outputs: false,
        is_scaled: false,
    })
}

/// Causal attention to every key.
pub fn attention(json: &Value) -> Result<AttentionConfig> {
    let (hidden, heads) = (size(json, "hidden_size", None)?, size(json, "num_attention_heads", None)?);
    let kv_heads = size(json, "num_key_value_heads", Some(heads))?;
    let head_size = size(json, "head_dim", Some(hidden / heads))?;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} attention heads cannot share {kv_heads} KV heads evenly"
    );
    ensure!(head_size.is_multiple_of(2), "rope needs an even head size, not {head_size}");
    ensure!(head_size <= MAX_HEAD, "the head size is {head_size}, and the limit is {MAX_HEAD}");
    Ok(AttentionConfig {
        heads,
        kv_heads,
        head_size,
        window: None,
        is_causal: true,
        skips_first: false,
        rope: 0,
        scale: None,
        head_norms: false,
        value_norm: false,
        is_gated: false,
        has_sinks: false,
        keys: Keys::Own,
        biases: [flag(json, "attention_bias")?; 2],
    })
}

/// For each block, whether `layer_types` gives it the type `other`, and not `full_attention`. Without that list, `usual` says.
pub fn layer_types(json: &Value, other: &str, usual: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    let blocks = block_count(json)?;
    let Some(kinds) = optional::<Vec<String>>(json, "layer_types")? else {
        return Ok((0..blocks).map(usual).collect());
    };
    ensure!(kinds.len() == blocks, "`layer_types` has {} entries for {blocks} layers", kinds.len());
    let is_other = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(false),
        _ if kind == other => Ok(true),
        _ => bail!("`layer_types` has `{kind}`, which is not supported"),
    };
    kinds.iter().map(is_other).collect()
}

/// For each block, how many keys a query sees, if not all. Without `layer_types`, the blocks that `usual` names have the window.
pub fn windows(json: &Value, usual: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    let window =
        (!json["sliding_window"].is_null()).then(|| required::<usize>(json, "sliding_window")).transpose()?;
    ensure!(window != Some(0), "`sliding_window` cannot be 0");
    let slides = layer_types(json, "sliding_attention", |block| window.is_some() && usual(block))?;
    ensure!(
        window.is_some() || !slides.contains(&true),
        "`layer_types` has `sliding_attention`, and the model has no window"
    );
    Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// Experts whose shares are a softmax over the chosen. `keys` name their number, the number chosen and their width.
pub fn experts(json: &Value, keys: [&str; 3]) -> Result<Experts> {
    let [count, chosen, width] = keys.map(|key| size(json, key, None));
    let (count, chosen) = (count?, chosen?);
    ensure!(count <= MAX_EXPERTS, "`{}` is {count}, and the limit is {MAX_EXPERTS}", keys[0]);
    let most = count.min(MAX_CHOSEN);
    ensure!(chosen <= most, "`{}` is {chosen}, and the most is {most}", keys[1]);
    Ok(Experts {
        count,
        chosen,
        width: width?,
        renormalize: true,
        has_biases: false,
        clamp: None,
        is_apart: false,
    })
}

/// A setting that must be positive, if it is there.
pub fn positive(json: &Value, key: &str) -> Result<Option<f32>> {
    let value = optional::<f32>(json, key)?;
    ensure!(value.is_none_or(|value| value > 0.0 && value.is_finite()), "`{key}` must be positive");
    Ok(value)
}

/// The keys of GGUF that describe experts, under the names that most configs have.
pub const GGUF_EXPERTS: [(&str, &str); 3] = [
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];
