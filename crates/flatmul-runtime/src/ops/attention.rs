//! Scaled dot-product attention.

use flatmul_core::options::default_precision;
use flatmul_core::problem::{self, AttentionOperands};
use flatmul_core::{DType, Mask, Precision, Result};

use crate::plan::sealed::Describe;
use crate::{Call, Device, Operation, Plan, View, ViewMut};

/// `softmax(scale * q · kᵀ) · v`, where query head `h` reads KV head `h / (heads / kv_heads)`.
///
/// An output row depends on its query and on the keys and values that it sees, at their positions: not on the
/// query count, the batch, other finite keys and values, the plan's bounds or the thread count.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention(pub(crate) problem::Attention);

impl Attention {
    /// Unmasked attention with arrays of the float type `dtype`, and heads of `head_size` elements.
    pub fn new(dtype: DType, heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self(problem::Attention {
            batch: 1,
            queries: super::DEFAULT_ROWS,
            keys: 1 << 17,
            heads,
            kv_heads,
            head_size,
            value_size: head_size,
            mask: Mask::None,
            dtype,
            precision: default_precision(dtype),
        })
    }

    /// The most sequences in a call. The default is 1.
    pub fn max_batch(self, batch: usize) -> Self {
        Self(problem::Attention { batch, ..self.0 })
    }

    /// The most queries of a sequence in a call. The default is 64.
    pub fn max_queries(self, queries: usize) -> Self {
        Self(problem::Attention { queries, ..self.0 })
    }

    /// The most keys of a sequence in a call. The default is 131,072.
    pub fn max_keys(self, keys: usize) -> Self {
        Self(problem::Attention { keys, ..self.0 })
    }

    /// The elements in a head of values and of the output, where that differs from the head size.
    pub fn value_size(self, value_size: usize) -> Self {
        Self(problem::Attention { value_size, ..self.0 })
    }

    /// Which keys a query sees.
    pub fn mask(self, mask: Mask) -> Self {
        Self(problem::Attention { mask, ..self.0 })
    }

    /// The ceiling on error. The default is `Exact` for f32 and `High` for 16-bit types.
    pub fn precision(self, precision: Precision) -> Self {
        Self(problem::Attention { precision, ..self.0 })
    }
}

impl Operation for Attention {}

impl Describe for Attention {
    type Problem = problem::Attention;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.0)
    }
}

impl Plan<Attention> {
    /// Writes to `out` `[B, H, Lq, Dv]` the attention of `q` `[B, H, Lq, D]` over `k` `[B, Hkv, Lk, D]` and `v`
    /// `[B, Hkv, Lk, Dv]`. The last axis has stride 1 and the others any stride, so a cache with spare capacity
    /// is passed narrowed to the keys in use. Nothing outside the views is read.
    pub fn run(&self, q: View<'_>, k: View<'_>, v: View<'_>, out: ViewMut<'_>) -> Result<()> {
        self.call(q, k, v, out).run()
    }

    /// [`Self::run`], with room for options.
    pub fn call<'a>(
        &'a self,
        q: View<'a>,
        k: View<'a>,
        v: View<'a>,
        out: ViewMut<'a>,
    ) -> Call<'a, Attention> {
        self.call_with(|device| {
            Ok(AttentionOperands {
                q: q.0.for_device(device, "attention: q")?,
                k: k.0.for_device(device, "attention: k")?,
                v: v.0.for_device(device, "attention: v")?,
                out: out.0.for_device(device, "attention: out")?,
                scale: (self.operation.0.head_size as f64).sqrt().recip() as f32,
                settled_keys: 0,
            })
        })
    }
}

impl Call<'_, Attention> {
    /// The factor of the scores. The default is `1 / sqrt(head size)`.
    pub fn scale(self, scale: f32) -> Self {
        self.amend(|operands, _| {
            operands.scale = scale;
            Ok(())
        })
    }

    /// Declares that the work that wrote the first `keys` keys and values has ended, as it has for earlier steps
    /// once their results were read. A GPU may then load them early. A false declaration can read stale values.
    pub fn settled_keys(self, keys: usize) -> Self {
        self.amend(|operands, _| {
            operands.settled_keys = keys;
            Ok(())
        })
    }
}
