//! The operations that carry state from token to token: the gated delta rule, and the short convolution before it.

use std::fmt;

use super::cache::index_shape;
use super::{Problem, Sizes, check_bound, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel};
use crate::{DType, Operand, Result, ensure};

/// The most taps of a [`Convolution`].
pub const MAX_TAPS: usize = 8;
/// The sizes of a [`DeltaRule`]'s heads are multiples of the first, up to the second.
pub const DELTA_STEP: usize = 32;
pub const MAX_DELTA_SIZE: usize = 256;
/// What the delta rule adds to the sum of a query's or a key's squares, before it takes the root.
pub const DELTA_EPSILON: f32 = 1e-6;

/// Packed sequences, and where their state lies. Each array is read as i32.
#[derive(Clone, Copy, Debug)]
pub struct StateSlots {
    /// `[B + 1]`: each sequence's first row, and then the end of the last.
    pub starts: Operand,
    /// `[B]`. -1 is padding.
    pub slots: Operand,
    /// `[B]`: the position of each sequence's first row.
    pub positions: Operand,
    /// Whether nothing that is still under way writes these arrays, the pools or the weights.
    pub is_settled: bool,
}

impl StateSlots {
    pub fn batch(&self) -> usize {
        self.slots.layout.count()
    }

    fn check(&self, operation: &str) -> Result<usize> {
        let [batch] = index_shape(operation, "the slots", &self.slots)?;
        check_numbers(operation, "the starts", &self.starts, batch + 1)?;
        check_numbers(operation, "the positions", &self.positions, batch)?;
        Ok(batch)
    }
}

fn check_numbers(operation: &str, name: &str, array: &Operand, count: usize) -> Result<()> {
    index_shape::<1>(operation, name, array)?;
    expect(operation, name, array, array.dtype, [count])
}

/// A causal convolution of each channel by itself, whose last inputs wait in a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub dtype: DType,
    pub taps: usize,
    pub silu: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct ConvolutionOperands {
    /// `[T, C]`, as `y` is.
    pub x: Operand,
    /// f32 `[taps, C]`. The last row meets the newest input.
    pub weights: Operand,
    /// `[slots, R, C]`. The input at position `p` lies in row `p % R`.
    pub history: Operand,
    pub sequences: StateSlots,
    pub y: Operand,
}

// SAFETY: `check` holds each operand's type and shape against the others and the problem.
unsafe impl Problem for Convolution {
    type Operands = ConvolutionOperands;
    type Edges = ();

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.convolution_kernels()
    }

    fn validate(&self) -> Result<()> {
        let taps = self.taps;
        ensure!(
            (1..=MAX_TAPS).contains(&taps),
            Shape,
            "convolution: it has 1 to {MAX_TAPS} taps, not {taps}"
        );
        check_float("convolution", "x", self.dtype)
    }

    fn check(&self, operands: &ConvolutionOperands) -> Result<Option<Sizes>> {
        let (ConvolutionOperands { x, weights, history, sequences, y }, name) = (operands, "convolution");
        let shape @ [_, channels] = shape_of(name, "x", x, self.dtype)?;
        expect(name, "y", y, self.dtype, shape)?;
        expect(name, "the weights", weights, DType::F32, [self.taps, channels])?;
        let [slots, ring, _] = shape_of(name, "the history", history, self.dtype)?;
        expect(name, "the history", history, self.dtype, [slots, ring, channels])?;
        let least = (self.taps - 1).max(1);
        ensure!(ring >= least, Shape, "{name}: a slot of the history needs {least} rows or more, not {ring}");
        let batch = sequences.check(name)?;
        check_bound(name, "channels of all sequences", batch.saturating_mul(channels))?;
        Ok((batch > 0 && y.layout.count() > 0).then_some([1; 3]))
    }
}

impl fmt::Display for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a convolution of {} taps in {}", self.taps, self.dtype)
    }
}

/// The gated delta rule, token by token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaRule {
    pub dtype: DType,
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether value head `h` has key head `h % key_heads`. Otherwise neighbours share one.
    pub tiled: bool,
}

impl DeltaRule {
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.tiled {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }

    /// The floats that the log holds for one token and head: its key, its update and its decay, in that order.
    pub fn entry_size(&self) -> usize {
        self.key_size + self.value_size + 1
    }

    /// The pieces of [`DELTA_STEP`] columns in one sequence's state. They are independent, so each is a task.
    pub fn strips(&self) -> usize {
        self.value_heads * (self.value_size / DELTA_STEP)
    }
}

/// What lets a state stay behind its sequence, so that the tokens after it can be taken back.
#[derive(Clone, Copy, Debug)]
pub struct Rollback {
    /// f32 `[slots, R, value heads, entry size]`. The entry of position `p` lies in row `p % R`.
    pub log: Operand,
    /// `[B]`: how many tokens each state has taken in, before the call and after it.
    pub before: Operand,
    pub after: Operand,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaOperands {
    /// `[T, key heads, key size]`
    pub q: Operand,
    pub k: Operand,
    /// `[T, value heads, value size]`, as `y` is.
    pub v: Operand,
    /// `[T, value heads]`: the logits of the time step, and of the update's strength.
    pub a: Operand,
    pub b: Operand,
    /// f32 `[2, value heads]`: the logarithm of each head's rate of decay, and the bias of its time step.
    pub decay: Operand,
    /// f32 `[slots, value heads, key size, value size]`. A slot has no gaps, and starts at a multiple of 8 bytes.
    pub state: Operand,
    pub sequences: StateSlots,
    pub rollback: Option<Rollback>,
    pub y: Operand,
}

// SAFETY: `check` holds each operand's type and shape against the problem.
unsafe impl Problem for DeltaRule {
    type Operands = DeltaOperands;
    type Edges = ();

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.delta_kernels()
    }

    fn validate(&self) -> Result<()> {
        let Self { key_heads, value_heads, .. } = *self;
        ensure!(
            value_heads > 0 && value_heads.is_multiple_of(key_heads),
            Shape,
            "delta rule: {value_heads} value heads cannot share {key_heads} key heads evenly"
        );
        for size in [self.key_size, self.value_size] {
            ensure!(
                (1..=MAX_DELTA_SIZE).contains(&size) && size.is_multiple_of(DELTA_STEP),
                Shape,
                "delta rule: a head's size is a multiple of {DELTA_STEP} up to {MAX_DELTA_SIZE}, not {size}"
            );
        }
        check_bound("delta rule", "values in a row", value_heads.saturating_mul(self.value_size))?;
        check_float("delta rule", "q, k and v", self.dtype)
    }

    fn check(&self, operands: &DeltaOperands) -> Result<Option<Sizes>> {
        let DeltaOperands { q, k, v, a, b, decay, state, sequences, rollback, y } = operands;
        let (Self { dtype, key_heads, value_heads, key_size, value_size, .. }, name) = (*self, "delta rule");
        let [rows, _, _] = shape_of(name, "q", q, dtype)?;
        expect(name, "q", q, dtype, [rows, key_heads, key_size])?;
        expect(name, "k", k, dtype, [rows, key_heads, key_size])?;
        expect(name, "v", v, dtype, [rows, value_heads, value_size])?;
        expect(name, "y", y, dtype, [rows, value_heads, value_size])?;
        expect(name, "a", a, dtype, [rows, value_heads])?;
        expect(name, "b", b, dtype, [rows, value_heads])?;
        expect(name, "the decay", decay, DType::F32, [2, value_heads])?;
        let [slots, _, _, _] = shape_of(name, "the state", state, DType::F32)?;
        expect(name, "the state", state, DType::F32, [slots, value_heads, key_size, value_size])?;
        let is_dense = state.layout.narrow(0, 0..slots.min(1))?.0.is_contiguous();
        let is_aligned =
            state.address.is_multiple_of(8) && state.broadcast_strides::<4>()[0].is_multiple_of(2);
        ensure!(
            is_dense && is_aligned,
            Shape,
            "{name}: each slot of the state must have no gaps and start at a multiple of 8 bytes; its strides are {:?}",
            state.layout.strides()
        );
        let batch = sequences.check(name)?;
        check_bound(name, "strips of all sequences", batch.saturating_mul(self.strips()))?;
        if let Some(Rollback { log, before, after }) = rollback {
            let [_, ring, _, _] = shape_of(name, "the log", log, DType::F32)?;
            expect(name, "the log", log, DType::F32, [slots, ring, value_heads, self.entry_size()])?;
            check_numbers(name, "the counts before", before, batch)?;
            check_numbers(name, "the counts after", after, batch)?;
        }
        Ok((batch > 0 && rows > 0).then_some([1; 3]))
    }
}

impl fmt::Display for DeltaRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, key_heads, value_heads, key_size, value_size, .. } = self;
        write!(
            f,
            "the delta rule, {key_heads} heads of {key_size} to {value_heads} of {value_size}, in {dtype}"
        )
    }
}
