//! A transformer's weights on a device, and one step of it over many sequences.
//!
//! A block is a mixer, which looks back along the sequence, and an MLP, which sees one token. Each is one of a few
//! kinds, which [`block`] lists. The model knows nothing of requests, nor of who owns a page: a [`Feed`] tells it.

mod attention;
mod basis;
mod block;
mod cache;
mod calls;
mod delta;
mod drafts;
mod ends;
mod experts;
mod feeder;
mod forward;
mod heads;
mod inputs;
mod linear;
mod load;
mod mlp;
mod replay;
mod setup;
mod tensors;
mod work;

use std::collections::BTreeSet;

use flatmul::DType;

pub use cache::{KvBits, cache_format};
pub use drafts::{DraftHead, Verdict};
pub use forward::Forward;
pub use inputs::Feed;
pub use load::LoadOptions;
pub use setup::{PAGE_TOKENS, Room};
pub use work::Work;

use crate::checkpoint::{Config, Recipe};
use linear::Linear;
use setup::Setup;
use tensors::Tensors;

/// What one block's cache takes at most, unless the user asks for more. Every wgpu device can bind that much.
const BLOCK_CACHE_BYTES: usize = 120 << 20;

/// The blocks of a model or of a draft head, and its tensors outside them but for the embedding and the output layer.
struct Stack {
    setup: Setup,
    recipe: Recipe,
    blocks: Vec<Tensors>,
    outer: Tensors,
}

/// A model's weights, prepared for one device. It never changes; a [`Session`](crate::Session) holds what does.
pub struct Model {
    stack: Stack,
    embedding: Linear,
    /// Shares the embedding's memory where the two are tied.
    head: Linear,
    /// The most tokens in a cache of the default size.
    cache_cap: usize,
}

impl Model {
    pub fn config(&self) -> &Config {
        &self.stack.setup.config
    }

    /// What became of the checkpoint's floats.
    pub fn recipe(&self) -> &Recipe {
        &self.stack.recipe
    }

    /// The type of the activations, and of the KV cache's floats.
    pub fn dtype(&self) -> DType {
        self.stack.setup.dtype
    }

    /// The longest sequence that fits both the context and a cache of the default size.
    pub fn tokens_within_cache_cap(&self) -> usize {
        self.cache_cap.min(self.config().context)
    }

    pub(crate) fn cache_cap(&self) -> usize {
        self.cache_cap
    }

    /// The distinct windows of its blocks and of a draft head's, in order. Blocks with the same window are a group, and keep a
    /// sequence's keys in the same pages.
    pub(crate) fn windows(&self, head: Option<&DraftHead>) -> Vec<Option<usize>> {
        let stacks = [Some(&self.stack), head.map(|head| &head.0)].into_iter().flatten();
        Vec::from_iter(BTreeSet::from_iter(stacks.flat_map(|stack| stack.setup.windows())))
    }
}
