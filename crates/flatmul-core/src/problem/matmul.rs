//! `y = x · Wᵀ + bias`.

use std::fmt;

use super::{Problem, Sizes, check_bound, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel, Work};
use crate::packing::Part;
use crate::{DType, Operand, Precision, Result, ensure};

/// A product of up to `rows` rows with prepared weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub weights: Part,
    pub rows: usize,
    /// The type of `x`.
    pub dtype: DType,
    /// The type of `y`.
    pub output: DType,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug)]
pub struct MatmulOperands {
    /// The address of all the prepared rows, not of the part.
    pub weights: usize,
    /// `[M, K]`.
    pub x: Operand,
    /// `[N]`, of any float type. It is added in f32, after the last segment.
    pub bias: Option<Operand>,
    /// `[M, N]`.
    pub y: Operand,
}

/// A matmul kernel's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatmulEdges {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Matmul {
    pub fn n(&self) -> usize {
        self.weights.rows
    }

    pub fn k(&self) -> usize {
        self.weights.packing.columns
    }

    /// The least that any kernel must do.
    pub fn work(&self) -> Work {
        Work {
            bytes: self.weights.packing.encoding.stored_bytes(self.n(), self.k()) as f64,
            operations: 2.0 * self.rows as f64 * self.n() as f64 * self.k() as f64,
            dtype: self.dtype,
            precision: self.precision,
        }
    }
}

impl Problem for Matmul {
    type Operands = MatmulOperands;
    type Edges = MatmulEdges;

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.matmul_kernels()
    }

    fn validate(&self) -> Result<()> {
        check_float("matmul", "x", self.dtype)?;
        check_float("matmul", "y", self.output)?;
        check_bound("matmul", "rows", self.rows)
    }

    fn bounds(&self) -> Sizes {
        [self.rows, 1, 1]
    }

    fn with_bounds(self, [rows, ..]: Sizes) -> Self {
        Self { rows, ..self }
    }

    fn check(&self, operands: &MatmulOperands) -> Result<Option<Sizes>> {
        let [m, k] = shape_of("matmul", "x", &operands.x, self.dtype)?;
        ensure!(k == self.k(), Shape, "matmul: x is [{m}, {k}], and the weights have K = {}", self.k());
        ensure!(m <= self.rows, Shape, "matmul: x has {m} rows, and the plan covers at most {}", self.rows);
        expect("matmul", "y", &operands.y, self.output, [m, self.n()])?;
        if let Some(bias) = &operands.bias {
            check_float("matmul", "bias", bias.dtype)?;
            expect("matmul", "bias", bias, bias.dtype, [self.n()])?;
        }
        Ok((m > 0 && self.n() > 0).then_some([m, 1, 1]))
    }
}

impl fmt::Display for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weights, rows, dtype, output, precision } = self;
        let (k, n, encoding) = (self.k(), self.n(), weights.packing.encoding);
        write!(f, "matmul M={rows} K={k} N={n}, {encoding}, {dtype} to {output}, {precision}")
    }
}
