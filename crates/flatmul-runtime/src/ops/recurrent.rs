//! The operations that carry state from token to token.

use flatmul_core::problem::{self, ConvolutionOperands, DeltaOperands, Rollback};
use flatmul_core::{DType, Result};

use crate::binder::Binder;
use crate::plan::sealed::Describe;
use crate::{Call, Device, Operation, Plan, View, ViewMut};

/// Sequences whose rows lie end to end, and the slot of a pool in which each keeps its state.
///
/// The arrays are u32 or i32 in the device's memory, so one recording serves every step of a shape.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct StateSlots<'a> {
    starts: View<'a>,
    slots: View<'a>,
    positions: View<'a>,
    is_settled: bool,
}

impl<'a> StateSlots<'a> {
    /// Sequence `b` has the rows from `starts[b]` to `starts[b + 1]`, and the slot `slots[b]`, which no other has. Its first row
    /// is the token at `positions[b]`. A sequence that starts at position 0 reads nothing from its slot, so slots need no clearing.
    ///
    /// Slot -1 is padding: its rows give zeros. So do those of a sequence with another number out of range, which shows in
    /// [`Device::take_status`]. A sequence whose rows run backward or past the last shows there too, and is left out. Rows that no
    /// sequence has are not written.
    pub fn new(starts: View<'a>, slots: View<'a>, positions: View<'a>) -> Self {
        Self { starts, slots, positions, is_settled: false }
    }

    /// Declares that the work that wrote the call's arrays of integers, its pools and its weights has ended, as it has for earlier
    /// steps once their results were read. A GPU may then load them early. A false declaration can read stale values.
    pub fn settled(self) -> Self {
        Self { is_settled: true, ..self }
    }

    fn bind(self, binder: &mut Binder<'a>) -> Result<problem::StateSlots> {
        Ok(problem::StateSlots {
            starts: binder.bind(self.starts.0, "the starts")?,
            slots: binder.bind(self.slots.0, "the slots")?,
            positions: binder.bind(self.positions.0, "the positions")?,
            is_settled: self.is_settled,
        })
    }
}

/// A causal convolution of each channel by itself, as it comes before a [`DeltaRule`]. One plan serves any shape.
///
/// A token's bits are the same however its sequence is cut into calls, and whatever else is in them.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ShortConvolution(problem::Convolution);

impl ShortConvolution {
    /// For rows of the float type `dtype`. An output is a sum over its own input and the `taps - 1` before it, up to 8 in all.
    pub fn new(dtype: DType, taps: usize) -> Self {
        Self(problem::Convolution { dtype, taps, silu: false })
    }

    /// Applies SiLU to each sum.
    pub fn silu(self) -> Self {
        Self(problem::Convolution { silu: true, ..self.0 })
    }
}

impl Operation for ShortConvolution {}

impl Describe for ShortConvolution {
    type Problem = problem::Convolution;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.0)
    }
}

impl Plan<ShortConvolution> {
    /// `y[t] = Σ weights[j] * x[t - (taps - 1) + j]`, for packed `x` and `y` `[T, C]` and f32 `weights` `[taps, C]`. Inputs before
    /// position 0 are zero.
    ///
    /// `history` `[slots, R, C]` keeps each sequence's last R inputs, the one at position `p` in row `p % R`. R is at least
    /// `taps - 1`. With `n` rows more, a later call may start up to `n` tokens before the furthest position that was reached, and
    /// the tokens that it takes back leave no trace.
    pub fn call<'a>(
        &'a self,
        x: View<'a>,
        weights: View<'a>,
        history: ViewMut<'a>,
        sequences: StateSlots<'a>,
        y: ViewMut<'a>,
    ) -> Call<'a, ShortConvolution> {
        self.call_with(|binder| {
            Ok(ConvolutionOperands {
                x: binder.bind(x.0, "convolution: x")?,
                weights: binder.bind(weights.0, "convolution: the weights")?,
                history: binder.bind(history.0, "convolution: the history")?,
                sequences: sequences.bind(binder)?,
                y: binder.bind(y.0, "convolution: y")?,
            })
        })
    }
}

/// The gated delta rule: the linear attention of Qwen3.5 and its kin. One plan serves any number of sequences and tokens.
///
/// Each value head has an f32 state `S` `[key size, value size]`, which starts as zeros. For each token in turn:
///
/// ```text
/// k = k / sqrt(Σk² + 1e-6),  q = q / sqrt(Σq² + 1e-6) / sqrt(key size)
/// S = S * exp(-exp(A_log) * softplus(a + dt_bias))
/// S = S + k (sigmoid(b) * (v - Sᵀk))ᵀ
/// y = Sᵀq
/// ```
///
/// A token's bits are the same in a prompt, a step and a block of drafts, and whatever else is in the call.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DeltaRule(problem::DeltaRule);

impl DeltaRule {
    /// For rows of the float type `dtype`. Each head of queries and keys serves as many neighbouring value heads. Sizes are
    /// multiples of 32, up to 256.
    pub fn new(
        dtype: DType,
        key_heads: usize,
        value_heads: usize,
        key_size: usize,
        value_size: usize,
    ) -> Self {
        Self(problem::DeltaRule { dtype, key_heads, value_heads, key_size, value_size, tiled: false })
    }

    /// Gives value head `h` the key head `h % key_heads`, as GGUF files order them.
    pub fn tiled_heads(self) -> Self {
        Self(problem::DeltaRule { tiled: true, ..self.0 })
    }
}

impl Operation for DeltaRule {}

impl Describe for DeltaRule {
    type Problem = problem::DeltaRule;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.0)
    }
}

impl Plan<DeltaRule> {
    /// Takes packed rows into their sequences' states. `q` and `k` are `[T, key heads, key size]`, `v` and `y` are
    /// `[T, value heads, value size]`, and `a` and `b` are `[T, value heads]`. `decay` is f32 `[2, value heads]`: `A_log`, and then
    /// `dt_bias`.
    ///
    /// `state` is f32 `[slots, value heads, key size, value size]`. A slot has no gaps, and starts at a multiple of 8 bytes.
    pub fn call<'a>(
        &'a self,
        [q, k, v]: [View<'a>; 3],
        [a, b]: [View<'a>; 2],
        decay: View<'a>,
        state: ViewMut<'a>,
        sequences: StateSlots<'a>,
        y: ViewMut<'a>,
    ) -> Call<'a, DeltaRule> {
        self.call_with(|binder| {
            Ok(DeltaOperands {
                q: binder.bind(q.0, "delta rule: q")?,
                k: binder.bind(k.0, "delta rule: k")?,
                v: binder.bind(v.0, "delta rule: v")?,
                a: binder.bind(a.0, "delta rule: a")?,
                b: binder.bind(b.0, "delta rule: b")?,
                decay: binder.bind(decay.0, "delta rule: the decay")?,
                state: binder.bind(state.0, "delta rule: the state")?,
                sequences: sequences.bind(binder)?,
                rollback: None,
                y: binder.bind(y.0, "delta rule: y")?,
            })
        })
    }
}

impl<'a> Call<'a, DeltaRule> {
    /// Lets each state stay behind its sequence, so that the tokens after it can be taken back. Those wait in `log`, which is f32
    /// `[slots, R, value heads, key size + value size + 1]`.
    ///
    /// Sequence `b`'s state holds `before[b]` tokens, and is left with `after[b]`, which is from that up to the sequence's end. The
    /// tokens from `before[b]` up to its position are first replayed from the log, with the bits that they had. So to reject
    /// tokens, give the next call an earlier position. A call that leaves tokens in the log must end within R of `before[b]`.
    pub fn rollback(self, log: ViewMut<'a>, before: View<'a>, after: View<'a>) -> Self {
        self.amend(|operands, binder| {
            operands.rollback = Some(Rollback {
                log: binder.bind(log.0, "delta rule: the log")?,
                before: binder.bind(before.0, "delta rule: the counts before")?,
                after: binder.bind(after.0, "delta rule: the counts after")?,
            });
            Ok(())
        })
    }
}
