//! The host's side of hadamard.cu.

use std::ffi::CStr;

use flatmul_core::backend::Source;
use flatmul_core::declare;
use flatmul_core::declare::Declared;
use flatmul_core::problem::{Hadamard, HadamardOperands};

use super::Solved;
use crate::machine::Grid;
use crate::settings::{NUMBERS, PTX, Settings};

pub const TRANSFORM: &str = include_str!("transform.cuh");
static FILES: [&str; 4] = [PTX, NUMBERS, TRANSFORM, include_str!("hadamard.cu")];

/// The threads that take a block: one for four elements, and at least a warp.
pub fn threads(block: usize) -> usize {
    (block / 4).max(32)
}

declare! {
    struct Rotate {
        x: usize,
        x_row_bytes: usize,
        factors: usize,
        y: usize,
        y_row_bytes: usize,
        columns: i32,
        /// Negative without a norm.
        epsilon: f32,
        scale: f32,
    }
}

// SAFETY: the kernel stays within the shapes of its operands.
unsafe impl Solved for Hadamard {
    const NAME: &CStr = c"hadamard";

    fn source(&self) -> Source {
        let settings =
            Settings::default().declare::<Rotate>().set_type("TYPE", self.dtype).set("BLOCK", self.block);
        settings.set("THREADS", threads(self.block)).set("INVERSE", self.inverse).over(&FILES)
    }

    fn launch(&self, operands: &HadamardOperands, _status: usize) -> (Grid, impl Declared) {
        let HadamardOperands { x, factors, epsilon, y } = operands;
        let ([rows, columns], threads) = (x.shape(), threads(self.block));
        let parameter = Rotate {
            x: x.address,
            x_row_bytes: x.strides::<2>()[0] * self.dtype.size(),
            factors: factors.address,
            y: y.address,
            y_row_bytes: y.strides::<2>()[0] * self.dtype.size(),
            columns: columns as i32,
            epsilon: epsilon.unwrap_or(-1.0),
            scale: (self.block as f32).sqrt().recip(),
        };
        // The block, and each warp's sum of squares.
        let shared_bytes = (self.block + threads / 32) * size_of::<f32>();
        (Grid { blocks: rows * (columns / self.block), threads, cluster: 1, shared_bytes }, parameter)
    }
}
