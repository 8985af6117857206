//! The host's side of slots.wgsl, convolution.wgsl and delta.wgsl.

use std::sync::Arc;

use flatmul_core::backend::Source;
use flatmul_core::problem::{
    Convolution, ConvolutionOperands, DELTA_EPSILON, DELTA_STEP, DeltaOperands, DeltaRule, StateSlots,
};
use flatmul_core::{MAX_EXTENT, Operand, Result, declare};

use super::Solved;
use crate::Hardware;
use crate::gpu::{Binding, Dispatch, Gpu, Grid, Program};
use crate::layers::ARITHMETIC;
use crate::shader::{NUMBERS, Settings, THREADS};

const SLOTS: &str = include_str!("slots.wgsl");
static CONVOLUTION: [&str; 4] = [NUMBERS, ARITHMETIC, SLOTS, include_str!("convolution.wgsl")];
static DELTA: [&str; 4] = [NUMBERS, ARITHMETIC, SLOTS, include_str!("delta.wgsl")];

declare! {
    struct Slots {
        batch: u32,
        rows: u32,
        /// In the pool.
        count: u32,
        /// The rows of a slot's history, or of its log.
        ring: u32,
    }

    #[repr(align(16))]
    struct Convolve {
        sequences: Slots,
        channels: u32,
        silu: u32,
    }

    #[repr(align(16))]
    struct Delta {
        sequences: Slots,
        value_heads: u32,
        value_size: u32,
        /// Value head `h` has key head `h / divisor % key_heads`.
        divisor: u32,
        key_heads: u32,
        epsilon: f32,
        query_scale: f32,
    }
}

impl Slots {
    fn new(sequences: &StateSlots, y: &Operand, pool: &Operand, ring: Option<&Operand>) -> Self {
        let [rows, count] = [y, pool].map(|array| array.layout.shape()[0] as u32);
        let ring = ring.map_or(0, |array| array.layout.shape()[1] as u32);
        Self { batch: sequences.batch() as u32, rows, count, ring }
    }
}

/// Those of slots.wgsl, and then these.
fn bindings(gpu: &Gpu, sequences: &StateSlots, arrays: &[(&str, &Operand)]) -> Result<Vec<Binding>> {
    let StateSlots { starts, slots, positions, .. } = sequences;
    let first = [("the starts", starts), ("the slots", slots), ("the positions", positions)];
    let arrays = first.iter().chain(arrays).map(|(name, array)| gpu.array(name, array));
    [Ok(gpu.status.clone())].into_iter().chain(arrays).collect()
}

// SAFETY: the shader checks every index, and stays within the shapes of its operands.
unsafe impl Solved for Convolution {
    const NAME: &str = "convolution";

    fn source(&self, _hardware: &Hardware) -> Source {
        let settings = Settings::default().parameters::<Convolve>().set("MAX_EXTENT", MAX_EXTENT);
        settings.set("TAPS", self.taps).over(&CONVOLUTION)
    }

    fn dispatch(
        &self,
        gpu: &Gpu,
        program: &Arc<Program>,
        operands: &ConvolutionOperands,
    ) -> Result<Dispatch> {
        let (ConvolutionOperands { x, weights, history, sequences, y }, [_, channels]) =
            (operands, operands.x.shape());
        let arrays = [("x", x), ("the weights", weights), ("the history", history), ("y", y)];
        let parameters = Convolve {
            sequences: Slots::new(sequences, y, history, Some(history)),
            channels: channels as u32,
            silu: self.silu.into(),
        };
        let grid = Grid::of_threads(sequences.batch() * channels);
        Dispatch::new(program, bindings(gpu, sequences, &arrays)?, &parameters, grid)
    }
}

// SAFETY: the shader checks every index, and stays within the shapes of its operands.
unsafe impl Solved for DeltaRule {
    const NAME: &str = "delta";

    fn source(&self, _hardware: &Hardware) -> Source {
        let teams = THREADS / DELTA_STEP;
        let settings = Settings::default().parameters::<Delta>().set("MAX_EXTENT", MAX_EXTENT);
        let settings = settings.set("KEY_SIZE", self.key_size).set("COLUMNS", DELTA_STEP).set("TEAMS", teams);
        settings.set("HELD", self.key_size / teams).over(&DELTA)
    }

    fn dispatch(&self, gpu: &Gpu, program: &Arc<Program>, operands: &DeltaOperands) -> Result<Dispatch> {
        let DeltaOperands { q, k, v, a, b, decay, state, sequences, rollback, y } = operands;
        let arrays = [
            ("q", q),
            ("k", k),
            ("v", v),
            ("a", a),
            ("b", b),
            ("the decay", decay),
            ("the state", state),
            ("y", y),
        ];
        let (mut bindings, log) = (bindings(gpu, sequences, &arrays)?, rollback.map(|own| own.log));
        bindings.extend([
            gpu.optional_output("the log", log)?,
            gpu.optional_input("the counts before", rollback.map(|own| own.before))?,
            gpu.optional_input("the counts after", rollback.map(|own| own.after))?,
        ]);
        let parameters = Delta {
            sequences: Slots::new(sequences, y, state, log.as_ref()),
            value_heads: self.value_heads as u32,
            value_size: self.value_size as u32,
            divisor: if self.tiled { 1 } else { self.value_heads / self.key_heads } as u32,
            key_heads: self.key_heads as u32,
            epsilon: DELTA_EPSILON,
            query_scale: (self.key_size as f32).sqrt().recip(),
        };
        Dispatch::new(program, bindings, &parameters, Grid::folded(sequences.batch() * self.strips()))
    }
}
