//! What every part of a model is planned from.

use flatmul::{Buffer, DType, Device, Matmul, Precision, View, Weights, bf16, f16};

use super::cache::KvBits;
use crate::checkpoint::{AttentionConfig, Config};

/// Tokens in a page of the KV cache. CUDA's attention kernels copy runs of this many keys.
pub const PAGE_TOKENS: usize = 16;

/// A model's shape, its device and its arithmetic.
pub struct Setup {
    pub device: Device,
    pub config: Config,
    pub dtype: DType,
    pub precision: Precision,
    pub kv_bits: Option<KvBits>,
}

/// What a step has room for.
#[derive(Clone, Debug)]
pub struct Room {
    pub sequences: usize,
    /// Tokens in one sequence.
    pub tokens: usize,
    /// New tokens, of all sequences together.
    pub rows: usize,
    /// Those of them that get logits.
    pub logit_rows: usize,
    /// The most tokens that a recurrent state stays behind its sequence.
    pub undo: usize,
    /// The distinct windows of the blocks, in order. Blocks with the same window are a group, numbered by its place here.
    pub windows: Vec<Option<usize>>,
    /// The pages of each group.
    pub pages: Vec<usize>,
}

impl Room {
    pub fn group(&self, window: Option<usize>) -> usize {
        self.windows.partition_point(|&own| own < window)
    }

    /// The tokens in the log of a recurrent state: those that a step replays, a certain one, and a draft.
    pub fn log_rows(&self) -> usize {
        2 * self.undo + 1
    }

    /// Entries in the longest page table.
    pub fn table_width(&self) -> usize {
        self.tokens.div_ceil(PAGE_TOKENS)
    }
}

impl Setup {
    /// The window of each block with attention.
    pub fn windows(&self) -> impl Iterator<Item = Option<usize>> {
        self.config.blocks.iter().filter_map(|block| Some(self.window(block.attention()?)))
    }

    /// How many keys a query sees, if not all.
    pub fn window(&self, attention: &AttentionConfig) -> Option<usize> {
        attention.window.map(|keys| keys.min(self.config.context))
    }

    /// The nearest number of the activations' type.
    pub fn rounded(&self, value: f32) -> f32 {
        match self.dtype {
            DType::BF16 => bf16::from_f32(value).into(),
            DType::F16 => f16::from_f32(value).into(),
            _ => value,
        }
    }

    pub fn floats(&self, values: &[f32], shape: &[usize]) -> flatmul::Result<Buffer> {
        self.device.upload(View::from_slice(values, shape)?)
    }

    pub fn matmul(&self, weights: &Weights, rows: usize) -> Matmul {
        Matmul::new(weights, self.dtype).precision(self.precision).max_rows(rows)
    }

    pub fn activations(&self, elements: usize) -> flatmul::Result<Buffer> {
        self.device.zeros(self.dtype, &[elements])
    }
}
