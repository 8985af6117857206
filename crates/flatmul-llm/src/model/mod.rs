//! A transformer's weights on a device, and running it.

mod cache;
mod calls;
mod experts;
mod forward;
mod linear;
mod load;
mod session;

use flatmul::{Buffer, DType, Device, Format, Precision, Weights};

pub use cache::cache_format;
pub use forward::Bounds;
pub use load::LoadOptions;
pub use session::Session;

use crate::checkpoint::{Config, Recipe};
use linear::Linear;

struct Block {
    /// Before attention, and before the MLP.
    norms: [Buffer; 2],
    /// For each head of the queries, and then of the keys.
    head_norms: Option<Buffer>,
    /// Q, K and V; the attention's output; gate and up; down.
    products: [Linear; 4],
    router: Option<Linear>,
}

/// A model's weights, prepared for one device. It never changes; a [`Session`] holds what does.
pub struct Model {
    device: Device,
    config: Config,
    recipe: Recipe,
    dtype: DType,
    precision: Precision,
    /// Of the KV cache, if it is quantized.
    cache_format: Option<Format>,
    embedding: Weights,
    blocks: Vec<Block>,
    norm: Buffer,
    /// Shares the embedding's memory where the two are tied.
    head: Linear,
}

impl Model {
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// What became of the checkpoint's floats.
    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }

    /// The type of the activations, and of the KV cache's floats.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}
