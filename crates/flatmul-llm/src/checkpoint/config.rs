//! `config.json`. A setting that would change the result and is not implemented is refused by name.

use anyhow::{Result, bail, ensure};
use flatmul::{Activation, Pairing};
use serde_json::Value;

use super::architecture::{Architecture, Experts};
use super::quantization::Quantization;
use super::rope::Rope;
use super::settings::{MAX_SIZE, optional, size};

const MAX_BLOCKS: usize = 1024;
/// The limit of flatmul's attention.
const MAX_HEAD: usize = 576;

/// The shape and settings of a transformer.
#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    /// The width of an MLP without experts, or 0 if there is none.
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
    /// For each block, how many keys a query sees, if not all.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) experts: Option<Experts>,
    /// Whether each head of the queries and keys has a norm.
    pub(super) head_norms: bool,
    /// Whether these must have a bias: Q, K and V; the attention's output; the MLP.
    pub(super) biases: [bool; 3],
    /// Whether tensors have GGUF's names.
    pub(super) gguf: bool,
}

impl Config {
    /// Absent settings take transformers' defaults.
    pub fn parse(json: &Value) -> Result<Self> {
        let architecture = Architecture::of(json)?;
        let json = &architecture.with_defaults(json);
        refuse_unsupported(json)?;
        let size = |key: &str, default| size(json, key, default);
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
        ensure!(head_size <= MAX_HEAD, "the head size is {head_size}, and the limit is {MAX_HEAD}");
        ensure!(blocks <= MAX_BLOCKS, "`num_hidden_layers` is {blocks}, and the limit is {MAX_BLOCKS}");
        let (rope, context) = Rope::parse(json, size("max_position_embeddings", Some(2048))?)?;
        let activation = match optional::<String>(json, "hidden_act")?.as_deref() {
            None | Some("silu" | "swish") => Activation::Silu,
            Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
            Some(other) => bail!("`hidden_act` is `{other}`, which is not supported"),
        };
        let biases = match architecture {
            Architecture::Qwen2 => [true, false, false],
            _ => [flag("attention_bias")?, flag("attention_bias")?, flag("mlp_bias")?],
        };
        let epsilon: f32 = optional(json, "rms_norm_eps")?.unwrap_or(1e-6);
        ensure!(epsilon >= 0.0 && epsilon.is_finite(), "`rms_norm_eps` cannot be {epsilon}");
        let experts = architecture.experts(json, blocks)?;
        let all_sparse = experts.as_ref().is_some_and(|experts| !experts.blocks.contains(&false));
        Ok(Self {
            vocabulary: size("vocab_size", None)?,
            hidden,
            intermediate: if all_sparse { 0 } else { size("intermediate_size", None)? },
            blocks,
            heads,
            kv_heads,
            head_size,
            context: context.min(MAX_SIZE),
            epsilon,
            activation,
            pairing: if flag("rope_traditional")? { Pairing::Adjacent } else { Pairing::Halves },
            rope,
            tied: optional(json, "tie_word_embeddings")?,
            quantization: Quantization::parse(json)?,
            windows: architecture.windows(json, blocks)?,
            experts,
            head_norms: matches!(architecture, Architecture::Qwen3 | Architecture::Qwen3Moe),
            biases,
            gguf: false,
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

    /// The experts of `block`, if it has them in place of one MLP.
    pub(crate) fn experts_of(&self, block: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| experts.blocks[block])
    }
}

fn refuse_unsupported(json: &Value) -> Result<()> {
    let switches = ["rope_interleaved", "quantize_activations", "use_bidirectional_attention", "use_mrope"];
    for key in switches {
        ensure!(optional(json, key)? != Some(true), "`{key}` is true, which is not supported");
    }
    ensure!(optional(json, "is_causal")? != Some(false), "`is_causal` is false, which is not supported");
    ensure!(json["llama_4_scaling"].is_null(), "`llama_4_scaling` is not supported");
    Ok(())
}
