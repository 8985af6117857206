//! `config.json`. A setting that would change the result and is not implemented is refused by name.

use anyhow::{Context, Result, bail, ensure};
use flatmul::{Activation, Pairing};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::paths::{self, in_block};
use super::quantization::Quantization;
use super::rope::Rope;

/// The largest value of any size in a config.
const MAX_SIZE: usize = 1 << 24;
const MAX_BLOCKS: usize = 1024;

/// The value at `key` of a JSON object. Null counts as absent.
pub(super) fn optional<T: DeserializeOwned>(object: &Value, key: &str) -> Result<Option<T>> {
    let value = object.get(key).filter(|value| !value.is_null());
    value.map(T::deserialize).transpose().with_context(|| format!("`{key}` is not valid"))
}

pub(super) fn required<T: DeserializeOwned>(object: &Value, key: &str) -> Result<T> {
    optional(object, key)?.with_context(|| format!("`{key}` is missing"))
}

/// The shape and settings of a transformer.
#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub blocks: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    pub(crate) epsilon: f32,
    pub(crate) activation: Activation,
    pub(crate) pairing: Pairing,
    pub(crate) rope: Rope,
    pub(super) tied: Option<bool>,
    pub(super) quantization: Quantization,
    attention_bias: bool,
    mlp_bias: bool,
}

impl Config {
    /// Absent settings take transformers' defaults.
    pub fn parse(json: &Value) -> Result<Self> {
        refuse_unsupported(json)?;
        let size = |key: &str, default: Option<usize>| {
            let size = optional(json, key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
            ensure!((1..=MAX_SIZE).contains(&size), "`{key}` must be 1 to {MAX_SIZE}, not {size}");
            Ok(size)
        };
        let flag = |key: &str| optional(json, key).map(|flag| flag == Some(true));

        let (hidden, heads) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
        let kv_heads = size("num_key_value_heads", Some(heads))?;
        let head_size = size("head_dim", Some(hidden / heads))?;
        let blocks = size("num_hidden_layers", None)?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} attention heads cannot share {kv_heads} KV heads evenly"
        );
        ensure!(head_size.is_multiple_of(2), "rope needs an even head size, not {head_size}");
        ensure!(blocks <= MAX_BLOCKS, "`num_hidden_layers` is {blocks}, and the limit is {MAX_BLOCKS}");
        let (rope, context) = Rope::parse(json, size("max_position_embeddings", Some(2048))?)?;
        let activation = match optional::<String>(json, "hidden_act")?.as_deref() {
            None | Some("silu" | "swish") => Activation::Silu,
            Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
            Some(other) => bail!("`hidden_act` is `{other}`, which is not supported"),
        };
        Ok(Self {
            vocabulary: size("vocab_size", None)?,
            hidden,
            intermediate: size("intermediate_size", None)?,
            blocks,
            heads,
            kv_heads,
            head_size,
            context: context.min(MAX_SIZE),
            epsilon: optional(json, "rms_norm_eps")?.unwrap_or(1e-6),
            activation,
            pairing: if flag("rope_traditional")? { Pairing::Adjacent } else { Pairing::Halves },
            rope,
            tied: optional(json, "tie_word_embeddings")?,
            quantization: Quantization::parse(json)?,
            attention_bias: flag("attention_bias")?,
            mlp_bias: flag("mlp_bias")?,
        })
    }

    /// Refuses a prompt that the model cannot continue. It needs no weights, so it can come before they are loaded.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        let (length, context) = (prompt.len(), self.context);
        ensure!(length > 0, "the prompt is empty");
        ensure!(
            length < context,
            "the prompt is too long: it has {length} tokens, and the model's context holds {context}, answer included"
        );
        Ok(())
    }

    /// The products of one block, as paths and `[outputs, inputs]`. Those in one list share their input.
    pub fn products(&self, block: usize) -> [Vec<(String, [usize; 2])>; 4] {
        let Self { hidden, intermediate, .. } = *self;
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let at = |layer, outputs, inputs| (in_block(block, layer), [outputs, inputs]);
        [
            vec![
                at("self_attn.q_proj", queries, hidden),
                at("self_attn.k_proj", keys, hidden),
                at("self_attn.v_proj", keys, hidden),
            ],
            vec![at("self_attn.o_proj", hidden, queries)],
            vec![at("mlp.gate_proj", intermediate, hidden), at("mlp.up_proj", intermediate, hidden)],
            vec![at("mlp.down_proj", hidden, intermediate)],
        ]
    }

    /// The paths of the norms before one block's attention and before its MLP.
    pub fn block_norms(&self, block: usize) -> [String; 2] {
        ["input_layernorm", "post_attention_layernorm"].map(|layer| in_block(block, layer))
    }

    /// Every matrix, the output layer included even where it is tied.
    pub fn matrices(&self) -> impl Iterator<Item = (String, [usize; 2])> {
        let ends =
            [paths::EMBEDDING, paths::HEAD].map(|path| (path.to_owned(), [self.vocabulary, self.hidden]));
        ends.into_iter().chain((0..self.blocks).flat_map(|block| self.products(block)).flatten())
    }

    pub fn norms(&self) -> impl Iterator<Item = String> {
        (0..self.blocks).flat_map(|block| self.block_norms(block)).chain([paths::NORM.to_owned()])
    }

    pub(super) fn requires_bias(&self, path: &str) -> bool {
        self.attention_bias && path.contains(".self_attn.") || self.mlp_bias && path.contains(".mlp.")
    }
}

fn refuse_unsupported(json: &Value) -> Result<()> {
    let model_type: String = required(json, "model_type")?;
    ensure!(model_type == "llama", "`model_type` is `{model_type}`, and only `llama` is supported");
    for key in ["rope_interleaved", "quantize_activations"] {
        ensure!(optional(json, key)? != Some(true), "`{key}` is true, which is not supported");
    }
    for kind in optional::<Vec<String>>(json, "layer_types")?.unwrap_or_default() {
        ensure!(kind == "full_attention", "`layer_types` has `{kind}`, which is not supported");
    }
    Ok(())
}
