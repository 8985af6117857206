//! The host's side of slots.cuh, convolution.cu and delta.cu.

use std::ffi::CStr;

use flatmul_core::backend::Source;
use flatmul_core::declare::Declared;
use flatmul_core::problem::{
    Convolution, ConvolutionOperands, DELTA_EPSILON, DELTA_STEP, DeltaOperands, DeltaRule, StateSlots,
};
use flatmul_core::{MAX_EXTENT, Operand, declare};

use super::Solved;
use crate::layers::inline::ARITHMETIC;
use crate::machine::Grid;
use crate::settings::{NUMBERS, PTX, Settings};

const SLOTS: &str = include_str!("slots.cuh");
static CONVOLUTION: [&str; 5] = [PTX, NUMBERS, ARITHMETIC, SLOTS, include_str!("convolution.cu")];
static DELTA: [&str; 5] = [PTX, NUMBERS, ARITHMETIC, SLOTS, include_str!("delta.cu")];

/// Of the convolution.
const THREADS: usize = 128;
/// The most blocks that share some channels, over all sequences.
const CONVOLUTION_PARTS: usize = 64;
/// The tokens that a block of the delta rule prepares at once.
const DELTA_CHUNK: usize = 16;

declare! {
    /// An array whose rows have no gaps, with the bytes from one to the next along up to three outer axes.
    #[derive(Default)]
    struct Array {
        address: usize,
        strides: [usize; 3],
    }

    struct Slots {
        starts: usize,
        slots: usize,
        positions: usize,
        status: usize,
        rows: u32,
        /// In the pool.
        count: u32,
        is_settled: i32,
    }

    struct Convolve {
        x: Array,
        weights: Array,
        history: Array,
        y: Array,
        sequences: Slots,
        channels: i32,
        ring: i32,
        /// The blocks that take turns at one sequence's chunks.
        parts: i32,
    }

    struct Delta {
        q: Array,
        k: Array,
        v: Array,
        a: Array,
        b: Array,
        decay: Array,
        state: Array,
        log: Array,
        y: Array,
        sequences: Slots,
        /// Both are 0 without a log.
        before: usize,
        after: usize,
        ring: u32,
        value_heads: i32,
        /// Value head `h` has key head `h / divisor % key_heads`.
        divisor: i32,
        key_heads: i32,
    }
}

impl Array {
    fn of(array: &Operand) -> Self {
        let stride = |axis| array.layout.strides().get(axis).map_or(0, |stride| stride * array.dtype.size());
        Self { address: array.address, strides: std::array::from_fn(stride) }
    }
}

impl Slots {
    fn new(sequences: &StateSlots, y: &Operand, pool: &Operand, status: usize) -> Self {
        Self {
            starts: sequences.starts.address,
            slots: sequences.slots.address,
            positions: sequences.positions.address,
            status,
            rows: y.layout.shape()[0] as u32,
            count: pool.layout.shape()[0] as u32,
            is_settled: sequences.is_settled.into(),
        }
    }
}

fn settings<T: Declared>(threads: usize, chunk: usize) -> Settings {
    Settings::default()
        .declare::<T>()
        .set("THREADS", threads)
        .set("CHUNK", chunk)
        .set("MAX_EXTENT", MAX_EXTENT)
}

/// The tokens that a thread of the convolution loads at once. Only a sequence's first such chunk reads its history.
fn chunk(problem: &Convolution) -> usize {
    problem.taps.next_multiple_of(4)
}

// SAFETY: the kernel checks every index, and stays within the shapes of its operands.
unsafe impl Solved for Convolution {
    const NAME: &CStr = c"convolution";

    fn source(&self) -> Source {
        let settings = settings::<Convolve>(THREADS, chunk(self)).set_type("TYPE", self.dtype);
        settings.set("TAPS", self.taps).set("SILU", self.silu).over(&CONVOLUTION)
    }

    fn launch(&self, operands: &ConvolutionOperands, status: usize) -> (Grid, impl Declared) {
        let ConvolutionOperands { x, weights, history, sequences, y } = operands;
        let ([rows, channels], batch) = (x.shape(), sequences.batch());
        let longest = (rows + 1).saturating_sub(batch);
        let parts = longest.div_ceil(chunk(self)).min(CONVOLUTION_PARTS / batch).max(1);
        let parameter = Convolve {
            x: Array::of(x),
            weights: Array::of(weights),
            history: Array::of(history),
            y: Array::of(y),
            sequences: Slots::new(sequences, y, history, status),
            channels: channels as i32,
            ring: history.shape::<3>()[1] as i32,
            parts: parts as i32,
        };
        let blocks = batch * parts * channels.div_ceil(THREADS);
        (Grid { blocks, threads: THREADS, cluster: 1, shared_bytes: 0 }, parameter)
    }
}

/// The columns of a state that a block takes. A wider one shares the work of preparing its tokens.
fn columns(problem: &DeltaRule) -> usize {
    if problem.value_size.is_multiple_of(2 * DELTA_STEP) { 2 * DELTA_STEP } else { DELTA_STEP }
}

// SAFETY: the kernel checks every index, and stays within the shapes of its operands.
unsafe impl Solved for DeltaRule {
    const NAME: &CStr = c"delta";

    fn source(&self) -> Source {
        settings::<Delta>(4 * columns(self), DELTA_CHUNK)
            .set_type("TYPE", self.dtype)
            .set("KEY_SIZE", self.key_size)
            .set("VALUE_SIZE", self.value_size)
            .set("COLUMNS", columns(self))
            .set("EPSILON", format!("{DELTA_EPSILON:e}f"))
            .set("QUERY_SCALE", format!("{:e}f", (self.key_size as f32).sqrt().recip()))
            .over(&DELTA)
    }

    fn launch(&self, operands: &DeltaOperands, status: usize) -> (Grid, impl Declared) {
        let DeltaOperands { q, k, v, a, b, decay, state, sequences, rollback, y } = operands;
        let parameter = Delta {
            q: Array::of(q),
            k: Array::of(k),
            v: Array::of(v),
            a: Array::of(a),
            b: Array::of(b),
            decay: Array::of(decay),
            state: Array::of(state),
            log: rollback.map(|own| Array::of(&own.log)).unwrap_or_default(),
            y: Array::of(y),
            sequences: Slots::new(sequences, y, state, status),
            before: rollback.map_or(0, |own| own.before.address),
            after: rollback.map_or(0, |own| own.after.address),
            ring: rollback.map_or(0, |own| own.log.shape::<4>()[1] as u32),
            value_heads: self.value_heads as i32,
            divisor: if self.tiled { 1 } else { self.value_heads / self.key_heads } as i32,
            key_heads: self.key_heads as i32,
        };
        let (columns, threads) = (columns(self), 4 * columns(self));
        // For each token: its key, its query, its values, and a number for each lane of its team.
        let shared_bytes = (DELTA_CHUNK * (2 * self.key_size + columns) + threads) * size_of::<f32>();
        let blocks = sequences.batch() * self.value_heads * (self.value_size / columns);
        (Grid { blocks, threads, cluster: 1, shared_bytes }, parameter)
    }
}
