//! The flags by which `bench` and `explain` describe a problem.

use flatmul::{DType, Format, Mask};
use flatmul_core::options::default_precision;
use flatmul_core::problem::Attention;
use flatmul_harness::time::MatmulShape;

use crate::common::Common;

#[derive(clap::Args)]
pub struct Products {
    /// The weights' format, like affine4-g64 or bf16
    #[arg(long, value_name = "F", default_value = "affine4-g64")]
    format: Format,
    /// Weights as K x N, like 4096x4096,4096x14336
    #[arg(long, value_name = "KxN", default_value = "4096x4096", value_delimiter = ',', value_parser = shape)]
    shapes: Vec<[usize; 2]>,
}

impl Products {
    /// At least one.
    pub fn shapes(&self, dtype: DType, common: &Common) -> Vec<MatmulShape> {
        let (format, precision) = (self.format, common.precision.unwrap_or(default_precision(dtype)));
        self.shapes.iter().map(|&[k, n]| MatmulShape { format, dtype, precision, k, n }).collect()
    }
}

#[derive(clap::Args)]
pub struct Heads {
    /// Query heads and KV heads
    #[arg(long, value_name = "H/KV", default_value = "24/4", value_parser = heads)]
    heads: [usize; 2],
    /// Elements in a head
    #[arg(long, value_name = "D", default_value = "128")]
    head_dim: usize,
    /// none or causal
    #[arg(long, default_value = "none")]
    mask: Mask,
}

impl Heads {
    pub fn problem(&self, queries: usize, keys: usize, dtype: DType, common: &Common) -> Attention {
        let Self { heads: [heads, kv_heads], head_dim, mask } = *self;
        let precision = common.precision.unwrap_or(default_precision(dtype));
        let (head_size, value_size) = (head_dim, head_dim);
        Attention { batch: 1, queries, keys, heads, kv_heads, head_size, value_size, mask, dtype, precision }
    }
}

fn pair(text: &str, separator: char) -> Option<[usize; 2]> {
    let number = |text: &str| text.trim().parse().ok().filter(|&number| number > 0);
    let (first, second) = text.split_once(separator)?;
    Some([number(first)?, number(second)?])
}

fn shape(text: &str) -> Result<[usize; 2], &'static str> {
    pair(text, 'x').ok_or("write a shape as two positive numbers, K then N, like 4096x14336")
}

fn heads(text: &str) -> Result<[usize; 2], &'static str> {
    pair(text, '/').ok_or("write heads as two positive numbers, query heads then KV heads, like 24/4")
}
