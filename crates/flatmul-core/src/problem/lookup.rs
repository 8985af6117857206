//! Rows of prepared weights by index: an embedding.

use std::fmt;

use super::{Problem, Sizes, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel};
use crate::packing::Part;
use crate::{DType, Operand, Result};

/// `y[i] = W[ids[i]]`. A weight is `code * (scale * global factor) + bias`, in steps of f32, rounded to `dtype`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub weights: Part,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug)]
pub struct LookupOperands {
    /// The address of all the prepared rows, not of the part.
    pub weights: usize,
    /// u32 `[M]`. An id past the part's last row gives zeros and sets [`crate::backend::BAD_INDEX`].
    pub ids: Operand,
    /// `[M, K]`.
    pub y: Operand,
}

// SAFETY: `check` holds the ids and the output against the weights.
unsafe impl Problem for Lookup {
    type Operands = LookupOperands;
    type Edges = ();

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.lookup_kernels()
    }

    fn validate(&self) -> Result<()> {
        check_float("lookup", "y", self.dtype)
    }

    fn check(&self, operands: &LookupOperands) -> Result<Option<Sizes>> {
        let [m] = shape_of("lookup", "ids", &operands.ids, DType::U32)?;
        expect("lookup", "y", &operands.y, self.dtype, [m, self.weights.packing.columns])?;
        Ok((m > 0).then_some([1; 3]))
    }
}

impl fmt::Display for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Part { packing, rows, .. } = self.weights;
        write!(f, "lookup in {rows} rows of {}, {}, to {}", packing.columns, packing.encoding, self.dtype)
    }
}
