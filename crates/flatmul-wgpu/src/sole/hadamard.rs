//! The host's side of hadamard.wgsl.

use std::sync::Arc;

use flatmul_core::backend::Source;
use flatmul_core::problem::{Hadamard, HadamardOperands};
use flatmul_core::{Result, declare};

use super::Solved;
use crate::Hardware;
use crate::gpu::{Dispatch, Gpu, Grid, Program};
use crate::shader::{NUMBERS, REDUCE, Settings};

static FILES: [&str; 3] = [NUMBERS, REDUCE, include_str!("hadamard.wgsl")];

declare! {
    struct Rotate {
        rows: u32,
        columns: u32,
        inverse: u32,
        /// Negative without a norm.
        epsilon: f32,
        scale: f32,
    }
}

// SAFETY: the shader stays within the shapes of its operands.
unsafe impl Solved for Hadamard {
    const NAME: &str = "hadamard";

    fn source(&self, hardware: &Hardware) -> Source {
        Settings::on(hardware).parameters::<Rotate>().set("BLOCK", self.block).over(&FILES)
    }

    fn dispatch(&self, gpu: &Gpu, program: &Arc<Program>, operands: &HadamardOperands) -> Result<Dispatch> {
        let (HadamardOperands { x, factors, epsilon, y }, [rows, columns]) = (operands, operands.x.shape());
        let bindings = [gpu.array("x", x)?, gpu.array("the factors", factors)?, gpu.array("y", y)?];
        let parameters = Rotate {
            rows: rows as u32,
            columns: columns as u32,
            inverse: self.inverse.into(),
            epsilon: epsilon.unwrap_or(-1.0),
            scale: (self.block as f32).sqrt().recip(),
        };
        Dispatch::new(program, bindings, &parameters, Grid::folded(rows * (columns / self.block)))
    }
}
