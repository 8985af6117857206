//! The rotation that some checkpoints put before a product, to spread outliers over a block of columns.

use std::fmt;

use super::{Problem, Sizes, check_bound, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel};
use crate::{DType, Operand, Result, ensure};

/// A block is a power of two from the first to the second.
pub const MIN_HADAMARD: usize = 32;
pub const MAX_HADAMARD: usize = 4096;

/// The orthonormal Walsh-Hadamard transform of each block of a row, with a factor for each column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hadamard {
    pub dtype: DType,
    pub block: usize,
    /// Whether the factors come after the transform.
    pub inverse: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct HadamardOperands {
    /// `[M, K]`, as `y` is.
    pub x: Operand,
    /// f32 `[K]`.
    pub factors: Operand,
    /// If it is there, a row is also divided by the root of this plus the mean of its squares.
    pub epsilon: Option<f32>,
    pub y: Operand,
}

// SAFETY: `check` holds each operand's type and shape against the others and the block.
unsafe impl Problem for Hadamard {
    type Operands = HadamardOperands;
    type Edges = ();

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.hadamard_kernels()
    }

    fn validate(&self) -> Result<()> {
        let block = self.block;
        ensure!(
            block.is_power_of_two() && (MIN_HADAMARD..=MAX_HADAMARD).contains(&block),
            Shape,
            "hadamard: a block is a power of two from {MIN_HADAMARD} to {MAX_HADAMARD}, not {block}"
        );
        check_float("hadamard", "x", self.dtype)
    }

    fn check(&self, HadamardOperands { x, factors, y, .. }: &HadamardOperands) -> Result<Option<Sizes>> {
        let (shape @ [rows, columns], block) = (shape_of("hadamard", "x", x, self.dtype)?, self.block);
        ensure!(
            columns.is_multiple_of(block),
            Shape,
            "hadamard: a row of {columns} is not whole blocks of {block}"
        );
        check_bound("hadamard", "blocks", rows.saturating_mul(columns / block))?;
        expect("hadamard", "the factors", factors, DType::F32, [columns])?;
        expect("hadamard", "y", y, self.dtype, shape)?;
        Ok((y.layout.count() > 0).then_some([1; 3]))
    }
}

impl fmt::Display for Hadamard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a Hadamard transform of blocks of {} in {}", self.block, self.dtype)
    }
}
