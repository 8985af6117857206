//! What a model computes. Each of the [`architectures`](super::architectures) describes itself in these terms, and nothing that
//! loads or runs a model knows any of them by name.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use flatmul::{Activation, Pairing};
use serde_json::Value;

use super::architectures;
use super::quantization::Quantization;
use super::rope::Rope;

/// The shape and settings of a transformer.
#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub blocks: Vec<BlockConfig>,
    /// The most tokens in a sequence.
    pub context: usize,
    pub(crate) epsilon: f32,
    pub(crate) activation: Activation,
    pub(crate) pairing: Pairing,
    /// That of the blocks without a window is the first.
    pub(crate) ropes: Vec<Rope>,
    pub(crate) embedding_scale: Option<f32>,
    /// A logit `x` becomes `cap * tanh(x / cap)`.
    pub(crate) logit_cap: Option<f32>,
    /// The width of a second embedding, which each block has a part of.
    pub(crate) block_inputs: Option<usize>,
    /// Whether its activations are known to exceed f16.
    pub(crate) overflows_f16: bool,
    /// What it is, if it only guesses tokens for another model. It then has no embedding and no head.
    pub(crate) drafting: Option<Drafting>,
    /// The block of the head that predicts one more token, which a checkpoint may have beside the model.
    pub(super) mtp_block: Option<BlockConfig>,
    /// For the path of each layer whose weights are in a rotated basis, the size of a block of its Hadamard transform.
    pub(super) rotations: HashMap<String, usize>,
    /// The signs before that transform, by the width of its input, if they are not tensors beside each layer.
    pub(super) signs: HashMap<usize, Vec<f32>>,
    /// Whether the layer after the delta rule takes the value heads of each key head side by side, though the rule's are tiled. A
    /// rotation mixes that layer's inputs, so a converter cannot reorder them.
    pub(crate) has_grouped_outputs: bool,
    pub(super) gains: Gains,
    pub(super) tied: Option<bool>,
    pub(super) quantization: Quantization,
    pub(super) names: Names,
}

/// A mixer, which looks back along the sequence, and then an MLP.
#[derive(Clone, Debug)]
pub struct BlockConfig {
    pub mixer: MixerConfig,
    /// The width of the gated MLP. With experts, it is the one that every token takes beside them.
    pub mlp: Option<usize>,
    pub(crate) experts: Option<Experts>,
    pub(super) mlp_bias: bool,
    /// Whether the output of each half is normed before it is added.
    pub(crate) norms_outputs: bool,
    /// Whether the block's result is multiplied by a number of its own.
    pub(super) is_scaled: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum MixerConfig {
    Attention(AttentionConfig),
    Delta(DeltaConfig),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// How many keys a query sees, its own included, if not all.
    pub(crate) window: Option<usize>,
    pub(crate) is_causal: bool,
    /// Whether position 0 has no key.
    pub(crate) skips_first: bool,
    /// An index into [`Config::ropes`].
    pub(crate) rope: usize,
    /// The factor of the scores, if it is not `1 / sqrt(head size)`.
    pub(crate) scale: Option<f32>,
    /// Whether each head of the queries and keys has a norm.
    pub(crate) head_norms: bool,
    /// Whether each head of the values has one, without weights.
    pub(crate) value_norm: bool,
    /// Whether each head of queries is followed by as many gates, whose sigmoid multiplies its output.
    pub(crate) is_gated: bool,
    pub(super) has_sinks: bool,
    pub(crate) keys: Keys,
    /// Whether these must have a bias: Q, K and V; the output.
    pub(super) biases: [bool; 2],
}

/// Where a block's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    Own,
    /// One product gives both.
    AlsoValues,
    /// It reads the cache of this earlier block.
    Borrowed(usize),
}

/// A short convolution, and then the gated delta rule.
#[derive(Clone, Copy, Debug)]
pub struct DeltaConfig {
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) key_size: usize,
    pub(crate) value_size: usize,
    pub(crate) taps: usize,
}

/// MLPs of which each token chooses a few.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
    /// Whether the shares of the chosen are scaled to a sum of 1.
    pub renormalize: bool,
    /// Whether they and their router have biases.
    pub has_biases: bool,
    /// A slope and a limit: the activation is then `(up + 1) * gate * sigmoid(slope * gate)`, of clamped inputs.
    pub clamp: Option<[f32; 2]>,
    /// Whether the router, the experts and the MLP beside them each have norms of their own, and each expert a factor. Otherwise
    /// all share an input, and that MLP's share is the sigmoid of one more product.
    pub is_apart: bool,
}

#[derive(Clone, Debug)]
pub enum Drafting {
    /// One block that turns a token and the state before it into the next state.
    Mtp,
    Block(BlockDrafting),
}

/// DFlash: blocks that attend to the target's features, and guess a whole block of tokens at once.
#[derive(Clone, Debug)]
pub struct BlockDrafting {
    /// The target's blocks whose outputs make a token's feature.
    pub taps: Vec<usize>,
    pub mask_token: u32,
    /// Tokens in a block, the known one included.
    pub tokens: usize,
    pub logit_scale: f32,
    /// The taps and the group size of the filters around each half of a block.
    pub filters: Option<[usize; 2]>,
    /// The candidates for a position, and the rank of the codebooks that choose among them.
    pub selector: Option<[usize; 2]>,
}

/// How a norm's stored weights `w` give its gains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gains {
    Stored,
    /// `1 + w`, in mlx-lm's files too.
    PlusOne,
    /// `1 + w`, where mlx-lm's converter adds the 1.
    PlusOneUntilConverted,
}

/// The parts of tensors' names that differ between architectures, as mlx-lm spells them.
#[derive(Clone, Debug)]
pub struct Names {
    /// What all names start with.
    pub prefix: &'static str,
    /// What follows that in all but the head's.
    pub body: &'static str,
    /// The norm before the MLP, and GGUF's name for it.
    pub mlp_norm: [&'static str; 2],
    /// The MLP that is no expert, and what ends GGUF's names for it.
    pub mlp: [&'static str; 2],
    pub router: &'static str,
    pub experts: &'static str,
    /// Whether transformers stores the experts as `[inputs, outputs]`, with the columns of gate and up in turn.
    pub has_interleaved_experts: bool,
    /// If tensors have GGUF's names: the number of the first block.
    pub gguf: Option<usize>,
}

impl AttentionConfig {
    /// Whether its heads need more than the norm, the rope and the storing that a fused product does.
    pub(crate) fn has_separate_heads(&self) -> bool {
        self.is_gated || self.value_norm || self.keys != Keys::Own
    }

    /// The heads that its first product gives: the queries with their gates, the keys and the values.
    pub(crate) fn projected(&self) -> [usize; 3] {
        let queries = self.heads * (1 + usize::from(self.is_gated));
        match self.keys {
            Keys::Own => [queries, self.kv_heads, self.kv_heads],
            Keys::AlsoValues => [queries, self.kv_heads, 0],
            Keys::Borrowed(_) => [queries, 0, 0],
        }
    }
}

impl DeltaConfig {
    pub(crate) fn values(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// Of the convolution: the queries, the keys and the values.
    pub(crate) fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.values()
    }
}

impl BlockConfig {
    pub fn delta(&self) -> Option<&DeltaConfig> {
        if let MixerConfig::Delta(delta) = &self.mixer { Some(delta) } else { None }
    }

    pub fn attention(&self) -> Option<&AttentionConfig> {
        match &self.mixer {
            MixerConfig::Attention(attention) => Some(attention),
            MixerConfig::Delta(_) => None,
        }
    }
}

impl Config {
    /// Reads `config.json`. Absent settings take transformers' defaults, and one that would change the result and is not
    /// implemented is refused by name.
    pub fn parse(json: &Value) -> Result<Self> {
        architectures::describe(json)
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

    /// Whether it only guesses tokens for another model, as a DFlash checkpoint does.
    pub fn is_draft_head(&self) -> bool {
        self.drafting.is_some()
    }

    /// Whether a sequence has state that cannot be cut back to any length.
    pub fn is_recurrent(&self) -> bool {
        self.blocks.iter().any(|block| block.attention().is_none())
    }

    pub(crate) fn has_rotations(&self) -> bool {
        !self.rotations.is_empty()
    }

    /// Whether value head `h` of the delta rule has key head `h % key heads`.
    pub(crate) fn has_tiled_heads(&self) -> bool {
        self.names.gguf.is_some()
    }

    /// That of its head that predicts one more token, if the architecture has one.
    pub(super) fn mtp(&self) -> Option<Self> {
        let gguf = self.names.gguf.map(|_| self.blocks.len());
        Some(Self {
            blocks: vec![self.mtp_block.clone()?],
            drafting: Some(Drafting::Mtp),
            mtp_block: None,
            names: Names { prefix: "", body: "mtp.", gguf, ..self.names },
            ..self.clone()
        })
    }
}
