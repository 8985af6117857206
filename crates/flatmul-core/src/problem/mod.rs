//! Operations with their upper bounds, and the checks that every call passes before a back end sees it.

mod append;
mod attention;
mod cache;
mod fused;
mod hadamard;
mod layers;
mod lookup;
mod matmul;
mod packed;
mod recurrent;
mod rotated;
mod routes;

use std::fmt;

pub use append::AppendOperands;
pub use attention::{Attention, AttentionEdges, AttentionOperands, MAX_HEAD_SIZE, MAX_TREE_QUERIES};
pub use cache::{Cache, CacheFormat, Planes, Sequences};
pub use fused::{Epilogue, Fused, FusedOperands, Fusion, HeadOperands, Heads, Rope};
pub use hadamard::{Hadamard, HadamardOperands, MAX_HADAMARD};
pub use layers::{ArgmaxOperands, LayerOperands, Layers, RequantizeOperands, TopKOperands};
pub use lookup::{Lookup, LookupOperands};
pub use matmul::{MAX_OUTPUTS, Matmul, MatmulEdges, MatmulOperands, Upcoming};
pub use recurrent::{
    Convolution, ConvolutionOperands, DELTA_EPSILON, DELTA_STEP, DeltaOperands, DeltaRule, MAX_DELTA_SIZE,
    MAX_TAPS, Rollback, StateSlots,
};
pub use rotated::{Rotated, RotatedOperands};
pub use routes::{Along, Route, Routes, Routing};

use crate::backend::{Backend, Kernel};
use crate::{DType, MAX_EXTENT, Operand, Result, ensure, error};

/// The sizes that vary from call to call: rows or queries, then keys, then the batch. Unused ones are 1.
pub type Sizes = [usize; 3];

/// An operation with everything fixed but its [`Sizes`], for which it has upper bounds.
///
/// # Safety
/// [`Self::check`] passes only operands whose types and shapes fit the problem, since kernels address by those alone.
pub unsafe trait Problem: Copy + fmt::Debug + fmt::Display + Send + Sync + 'static {
    /// The arrays and scalars of one call.
    type Operands: Copy;

    /// A kernel's tile sizes.
    type Edges;

    /// The device's kernels for problems of this type.
    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>];

    /// Refuses a problem that is not legal.
    fn validate(&self) -> Result<()>;

    fn bounds(&self) -> Sizes {
        [1; 3]
    }

    /// The rows of a kernel's tile that one of the first size takes.
    fn rows_in_one(&self) -> usize {
        1
    }

    fn with_bounds(self, _bounds: Sizes) -> Self {
        self
    }

    /// Refuses operands that do not fit. Returns their sizes, or `None` if the output is empty.
    fn check(&self, operands: &Self::Operands) -> Result<Option<Sizes>>;
}

pub fn check_float(operation: &str, what: &str, dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), DType, "{operation}: {what} must be f32, f16 or bf16, not {dtype}");
    Ok(())
}

fn check_bound(operation: &str, what: &str, bound: usize) -> Result<()> {
    ensure!(
        bound <= MAX_EXTENT,
        Shape,
        "{operation}: {bound} {what} are more than the limit of {MAX_EXTENT}"
    );
    Ok(())
}

/// Checks one operand's type and rank, and that its last axis has no gaps. Returns its shape.
pub fn shape_of<const RANK: usize>(
    operation: &str,
    name: &str,
    operand: &Operand,
    dtype: DType,
) -> Result<[usize; RANK]> {
    ensure!(operand.dtype == dtype, DType, "{operation}: {name} must be {dtype}, not {}", operand.dtype);
    let shape = operand.layout.shape();
    let shape: [usize; RANK] = shape
        .try_into()
        .map_err(|_| error!(Shape, "{operation}: {name} must have {RANK} axes, not shape {shape:?}"))?;
    let stride = operand.layout.strides()[RANK - 1];
    ensure!(
        stride == 1 || shape[RANK - 1] == 1 || shape.contains(&0),
        Shape,
        "{operation}: the last axis of {name} must have stride 1, not {stride}"
    );
    shape.iter().try_for_each(|&size| check_bound(operation, "elements along an axis", size))?;
    Ok(shape)
}

/// [`shape_of`], for an operand whose shape is known.
pub fn expect<const RANK: usize>(
    operation: &str,
    name: &str,
    operand: &Operand,
    dtype: DType,
    wanted: [usize; RANK],
) -> Result<()> {
    let shape = shape_of::<RANK>(operation, name, operand, dtype)?;
    ensure!(shape == wanted, Shape, "{operation}: {name} must have shape {wanted:?}, not {shape:?}");
    Ok(())
}
