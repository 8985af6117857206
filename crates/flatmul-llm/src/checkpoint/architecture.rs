//! What sets the architectures apart, as transformers' classes for them have it.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::settings::{optional, required, size};

const MAX_EXPERTS: usize = 4096;
/// The limit of flatmul's `top_k`.
const MAX_CHOSEN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

/// The blocks' MLPs, where each token chooses a few among many.
#[derive(Clone, Debug)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
    /// Whether the shares of the chosen are scaled to a sum of 1.
    pub renormalize: bool,
    /// For each block, whether it has experts.
    pub blocks: Vec<bool>,
}

impl Architecture {
    pub fn of(config: &Value) -> Result<Self> {
        Ok(match required::<String>(config, "model_type")?.as_str() {
            "llama" => Self::Llama,
            // The latter is the former with `layer_types`.
            "mistral" | "ministral" => Self::Mistral,
            "qwen2" => Self::Qwen2,
            "qwen3" => Self::Qwen3,
            "qwen3_moe" => Self::Qwen3Moe,
            other => {
                bail!("`model_type` is `{other}`; llama, mistral, qwen2, qwen3 and qwen3_moe are supported")
            }
        })
    }

    /// `config` with this architecture's values for the settings that it lacks. A setting that is null stays so.
    pub fn with_defaults(self, config: &Value) -> Value {
        let (kv_heads, positions) = match self {
            Self::Llama => (None, 2048),
            Self::Mistral => (Some(8), 131_072),
            Self::Qwen2 | Self::Qwen3 => (Some(32), 32_768),
            Self::Qwen3Moe => (Some(4), 32_768),
        };
        let mut all = json!({
            "num_key_value_heads": kv_heads,
            "max_position_embeddings": positions,
            "head_dim": (self == Self::Qwen3).then_some(128),
            "sliding_window": 4096,
        });
        config.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
        all
    }

    /// For each block, how many keys a query sees, its own included, if not all.
    pub fn windows(self, config: &Value, blocks: usize) -> Result<Vec<Option<usize>>> {
        let used = match self {
            Self::Llama => false,
            Self::Mistral => true,
            _ => optional(config, "use_sliding_window")? == Some(true),
        };
        let window = (used && !config["sliding_window"].is_null())
            .then(|| required::<usize>(config, "sliding_window"));
        let window = window.transpose()?;
        ensure!(window != Some(0), "`sliding_window` cannot be 0");
        let Some(kinds) = optional::<Vec<String>>(config, "layer_types")? else {
            let first = match self {
                Self::Qwen2 | Self::Qwen3 => optional(config, "max_window_layers")?.unwrap_or(28),
                _ => 0,
            };
            return Ok((0..blocks).map(|block| window.filter(|_| block >= first)).collect());
        };
        ensure!(kinds.len() == blocks, "`layer_types` has {} entries for {blocks} layers", kinds.len());
        let of_kind = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" if window.is_some() => Ok(window),
            "sliding_attention" => {
                bail!("`layer_types` has `sliding_attention`, and the model has no window")
            }
            _ => bail!("`layer_types` has `{kind}`, which is not supported"),
        };
        kinds.iter().map(of_kind).collect()
    }

    pub fn experts(self, config: &Value, blocks: usize) -> Result<Option<Experts>> {
        if self != Self::Qwen3Moe {
            return Ok(None);
        }
        let count =
            optional(config, "num_experts")?.or(optional(config, "num_local_experts")?).unwrap_or(128);
        if count == 0 {
            return Ok(None);
        }
        ensure!(count <= MAX_EXPERTS, "`num_experts` is {count}, and the limit is {MAX_EXPERTS}");
        let (chosen, most) = (size(config, "num_experts_per_tok", Some(8))?, count.min(MAX_CHOSEN));
        ensure!(chosen <= most, "`num_experts_per_tok` is {chosen}, and the most is {most}");
        let step = size(config, "decoder_sparse_step", Some(1))?;
        let dense: Vec<usize> = optional(config, "mlp_only_layers")?.unwrap_or_default();
        Ok(Some(Experts {
            count,
            chosen,
            width: size(config, "moe_intermediate_size", Some(768))?,
            renormalize: optional(config, "norm_topk_prob")? == Some(true),
            blocks: (0..blocks)
                .map(|block| (block + 1).is_multiple_of(step) && !dense.contains(&block))
                .collect(),
        }))
    }
}
