//! Scaled dot-product attention with grouped heads.

use std::fmt;

use super::{Problem, Sizes, check_bound, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel, Work};
use crate::{DType, Mask, Operand, Precision, Result, ensure};

/// The most elements in a head of queries, keys or values.
pub const MAX_HEAD_SIZE: usize = 256;

/// Attention of up to `queries` queries over up to `keys` keys, for up to `batch` sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// Elements in a head of queries and keys.
    pub head_size: usize,
    /// Elements in a head of values and of the output.
    pub value_size: usize,
    pub mask: Mask,
    /// The type of all four arrays.
    pub dtype: DType,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands {
    /// `[B, H, Lq, D]`.
    pub q: Operand,
    /// `[B, Hkv, Lk, D]`. `Lk` may be 0.
    pub k: Operand,
    /// `[B, Hkv, Lk, Dv]`.
    pub v: Operand,
    /// `[B, H, Lq, Dv]`.
    pub out: Operand,
    /// Finite; it may be zero or negative.
    pub scale: f32,
    /// Keys and values before this position are not being written by any earlier launch.
    pub settled_keys: usize,
}

/// An attention kernel's tile, and its deal of keys to lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionEdges {
    /// Rows in a tile, a row being one query of one head.
    pub rows: usize,
    /// Keys in one step of the online softmax.
    pub block: usize,
    /// Neighbouring keys that go to one lane.
    pub run: usize,
    pub lanes: usize,
}

impl Attention {
    /// Query heads for each KV head.
    pub fn ratio(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The least that any kernel must do.
    pub fn work(&self) -> Work {
        let (queries, keys) = (self.queries as f64, self.keys as f64);
        let last = queries.min(keys);
        let scores =
            if self.mask == Mask::Causal { last * (keys - (last - 1.0) / 2.0) } else { queries * keys };
        let width = (self.batch * (self.head_size + self.value_size)) as f64;
        Work {
            bytes: keys * width * (self.kv_heads * self.dtype.size()) as f64,
            operations: 2.0 * scores * width * self.heads as f64,
            dtype: self.dtype,
            precision: self.precision,
        }
    }
}

/// How many of `keys` keys the query numbered `query` of `queries` sees. They are the first ones.
#[inline]
pub fn visible_keys(mask: Mask, query: usize, queries: usize, keys: usize) -> usize {
    match mask {
        Mask::None => keys,
        Mask::Causal => (keys + query + 1).saturating_sub(queries),
    }
}

impl Problem for Attention {
    type Operands = AttentionOperands;
    type Edges = AttentionEdges;

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.attention_kernels()
    }

    fn validate(&self) -> Result<()> {
        let Self { heads, kv_heads, .. } = *self;
        check_float("attention", "q, k and v", self.dtype)?;
        ensure!(
            heads > 0 && kv_heads > 0 && heads.is_multiple_of(kv_heads),
            Shape,
            "attention: {heads} query heads are not a positive multiple of {kv_heads} KV heads"
        );
        for size in [self.head_size, self.value_size] {
            ensure!(size > 0, Shape, "attention: a head cannot have 0 elements");
            ensure!(
                size <= MAX_HEAD_SIZE,
                Unsupported,
                "attention: heads have at most {MAX_HEAD_SIZE} elements, not {size}"
            );
        }
        check_bound("attention", "keys", self.keys)?;
        let rows = self.batch.max(1).saturating_mul(heads).saturating_mul(self.queries.max(1));
        check_bound("attention", "rows (batch x heads x queries)", rows)
    }

    fn bounds(&self) -> Sizes {
        [self.queries, self.keys, self.batch]
    }

    fn with_bounds(self, [queries, keys, batch]: Sizes) -> Self {
        Self { queries, keys, batch, ..self }
    }

    fn check(&self, operands: &AttentionOperands) -> Result<Option<Sizes>> {
        let AttentionOperands { q, k, v, out, scale, settled_keys } = operands;
        let [batch, _, queries, _] = shape_of("attention", "q", q, self.dtype)?;
        let [_, _, keys, _] = shape_of("attention", "k", k, self.dtype)?;
        expect("attention", "q", q, self.dtype, [batch, self.heads, queries, self.head_size])?;
        expect("attention", "k", k, self.dtype, [batch, self.kv_heads, keys, self.head_size])?;
        expect("attention", "v", v, self.dtype, [batch, self.kv_heads, keys, self.value_size])?;
        expect("attention", "out", out, self.dtype, [batch, self.heads, queries, self.value_size])?;
        let sizes = [queries, keys, batch];
        for ((size, bound), what) in
            sizes.into_iter().zip(self.bounds()).zip(["queries", "keys", "sequences"])
        {
            ensure!(
                size <= bound,
                Shape,
                "attention: there are {size} {what}, and the plan covers at most {bound}"
            );
        }
        ensure!(scale.is_finite(), Argument, "attention: the scale is {scale}");
        ensure!(
            *settled_keys <= keys,
            Argument,
            "attention: {settled_keys} keys are settled, of only {keys}"
        );
        Ok((batch > 0 && queries > 0).then_some(sizes))
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, queries, keys, heads, kv_heads, head_size, value_size, mask, dtype, precision } =
            self;
        write!(f, "attention B={batch} Lq={queries} Lk={keys}, {heads}/{kv_heads} heads, ")?;
        write!(f, "D={head_size} Dv={value_size}, mask {mask}, {dtype}, {precision}")
    }
}
