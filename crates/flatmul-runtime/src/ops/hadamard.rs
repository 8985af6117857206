//! The rotation that some checkpoints put before a product.

use flatmul_core::problem::{self, HadamardOperands};
use flatmul_core::{DType, Result};

use super::layers::check_epsilon;
use crate::plan::sealed::Describe;
use crate::{Call, Device, Operation, Plan, View, ViewMut};

/// The Walsh-Hadamard transform of each block of a row, for weights that are stored in a rotated basis.
///
/// Its matrix is `H[i, j] = (-1)^popcount(i & j) / sqrt(block)`. It works in f32 and rounds once, so a row's bits do not depend on
/// the other rows. One plan serves any shape.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Hadamard(problem::Hadamard);

impl Hadamard {
    /// For rows of the float type `dtype`. A block is a power of two from 32 to 4,096.
    pub fn new(dtype: DType, block: usize) -> Self {
        Self(problem::Hadamard { dtype, block, inverse: false })
    }

    /// Multiplies by the factors after the transform. That undoes a transform whose factors were the same signs.
    pub fn inverse(self) -> Self {
        Self(problem::Hadamard { inverse: true, ..self.0 })
    }
}

impl Operation for Hadamard {}

impl Describe for Hadamard {
    type Problem = problem::Hadamard;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.0)
    }
}

impl Plan<Hadamard> {
    /// `y = H(factors * x)`, for `x` and `y` `[M, K]` and f32 `factors` `[K]`. K is whole blocks.
    pub fn call<'a>(&'a self, x: View<'a>, factors: View<'a>, y: ViewMut<'a>) -> Call<'a, Hadamard> {
        self.call_with(|binder| {
            Ok(HadamardOperands {
                x: binder.bind(x.0, "hadamard: x")?,
                factors: binder.bind(factors.0, "hadamard: the factors")?,
                epsilon: None,
                y: binder.bind(y.0, "hadamard: y")?,
            })
        })
    }
}

impl Call<'_, Hadamard> {
    /// Also divides each row by `sqrt(mean(x²) + epsilon)`. With a norm's weights in the factors, that is an RMS norm and its
    /// rotation in one launch. The squares are summed in f32.
    pub fn rms_norm(self, epsilon: f32) -> Self {
        self.amend(|operands, _| {
            check_epsilon("hadamard", epsilon).map(|()| operands.epsilon = Some(epsilon))
        })
    }
}
