//! `y = x · Wᵀ + bias`.

use std::fmt;
use std::ops::Range;

use super::{Problem, Routes, Routing, Sizes, check_bound, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel, Work};
use crate::options::default_precision;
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
    /// If rows are chosen on the device: the matrices, of equal height, that the weights are a stack of.
    pub experts: Option<usize>,
    /// Whether the columns of a call may go to several arrays.
    pub separate: bool,
    /// Whether another launch puts x in the order of the weights first (act-order). A kernel may leave room for that.
    pub gathered: bool,
}

/// The most arrays that one product writes.
pub const MAX_OUTPUTS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct MatmulOperands {
    /// The address of all the prepared rows, not of the part.
    pub weights: usize,
    /// `[M, K]`, or with experts as [`Routes`] takes it.
    pub x: Operand,
    /// One for each row of the weights, of any float type. It is added in f32, after the last segment.
    pub bias: Option<Operand>,
    /// `[M, N]`.
    pub y: Operand,
    /// The arrays that take the columns after those of `y`, in order.
    pub later: [Option<Operand>; MAX_OUTPUTS - 1],
    pub routing: Routing,
    pub next: Option<Upcoming>,
}

/// The weights of the product that comes next. A kernel may fetch some of them into a cache, and does nothing else with them.
#[derive(Clone, Copy, Debug)]
pub struct Upcoming {
    /// Of all the prepared rows, not of the part.
    pub address: usize,
    pub weights: Part,
}

impl MatmulOperands {
    /// Those of a call without options.
    pub fn new(weights: usize, x: Operand, y: Operand) -> Self {
        Self { weights, x, bias: None, y, later: Default::default(), routing: Routing::default(), next: None }
    }

    /// Each output, with the columns of the product that it takes.
    pub fn outputs(&self) -> impl Iterator<Item = (&Operand, Range<usize>)> {
        [&self.y].into_iter().chain(self.later.iter().flatten()).scan(0, |end, y| {
            let start = *end;
            *end += y.layout.shape().last().unwrap_or(&0);
            Some((y, start..*end))
        })
    }
}

/// A matmul kernel's tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatmulEdges {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Matmul {
    /// A product without experts, in one float type at its default precision.
    pub fn plain(weights: Part, rows: usize, dtype: DType) -> Self {
        Self {
            weights,
            rows,
            dtype,
            output: dtype,
            precision: default_precision(dtype),
            experts: None,
            separate: false,
            gathered: false,
        }
    }

    /// Of one expert.
    pub fn n(&self) -> usize {
        self.weights.rows / self.experts.unwrap_or(1)
    }

    pub fn expert(&self, index: usize) -> Part {
        Part { first: self.weights.first + index * self.n(), rows: self.n(), ..self.weights }
    }

    /// How many experts the rows are expected to meet, if each draws one at random.
    pub fn busy_experts(&self) -> f64 {
        let experts = self.experts.unwrap_or(1) as f64;
        experts * (1.0 - (1.0 - experts.recip()).powf(self.rows.max(1) as f64))
    }

    pub fn k(&self) -> usize {
        self.weights.packing.columns
    }

    /// Checks the x of a product without experts. Returns M.
    pub(super) fn check_input(&self, operation: &str, x: &Operand) -> Result<usize> {
        let [m, k] = shape_of(operation, "x", x, self.dtype)?;
        ensure!(k == self.k(), Shape, "{operation}: x is [{m}, {k}], and the weights have K = {}", self.k());
        let bound = self.rows;
        ensure!(m <= bound, Shape, "{operation}: x has {m} rows, and the plan covers at most {bound}");
        Ok(m)
    }

    pub(super) fn check_bias(&self, operation: &str, bias: &Option<Operand>) -> Result<()> {
        let Some(bias) = bias else { return Ok(()) };
        check_float(operation, "bias", bias.dtype)?;
        expect(operation, "bias", bias, bias.dtype, [self.weights.rows])
    }

    /// Without experts. Returns M.
    fn check_matrices(&self, operands: &MatmulOperands) -> Result<usize> {
        let Routing { expert_ids, input_ids, row_count } = operands.routing;
        let routed = expert_ids.or(input_ids).or(row_count).is_some();
        ensure!(!routed, Argument, "matmul: ids and a row count need a plan with `experts`, which may be 1");
        let m = self.check_input("matmul", &operands.x)?;
        if operands.later[0].is_none() {
            return expect("matmul", "y", &operands.y, self.output, [m, self.n()]).map(|()| m);
        }
        let mut columns = 0;
        for (y, own) in operands.outputs() {
            expect("matmul", "each output", y, self.output, [m, own.len()])?;
            columns = own.end;
        }
        ensure!(
            columns == self.n(),
            Shape,
            "matmul: the outputs have {columns} columns in all, and N is {}",
            self.n()
        );
        Ok(m)
    }

    /// The least that any kernel must do.
    pub fn work(&self) -> Work {
        Work {
            bytes: self.weights.packing.encoding.stored_bytes(self.n(), self.k()) as f64
                * self.busy_experts(),
            operations: 2.0 * self.rows as f64 * self.n() as f64 * self.k() as f64,
            dtype: self.dtype,
            precision: self.precision,
        }
    }
}

// SAFETY: `check` holds each operand's type and shape against the weights and the bound on rows.
unsafe impl Problem for Matmul {
    type Operands = MatmulOperands;
    type Edges = MatmulEdges;

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.matmul_kernels()
    }

    fn validate(&self) -> Result<()> {
        check_float("matmul", "x", self.dtype)?;
        check_float("matmul", "y", self.output)?;
        if let Some(experts) = self.experts {
            let (rows, encoding) = (self.weights.rows, self.weights.packing.encoding);
            ensure!(!self.separate, Unsupported, "matmul: a product with experts has one output");
            check_bound("matmul", "experts", experts)?;
            ensure!(
                experts > 0 && rows.is_multiple_of(experts),
                Shape,
                "matmul: {rows} rows of weights are not {experts} equal experts"
            );
            let whole = self.n().is_multiple_of(encoding.sharers()[1]);
            ensure!(whole, Shape, "matmul: an expert of {} rows is not whole groups of {encoding}", self.n());
        }
        check_bound("matmul", "rows", self.rows)
    }

    fn bounds(&self) -> Sizes {
        [self.rows, 1, 1]
    }

    fn with_bounds(self, [rows, ..]: Sizes) -> Self {
        Self { rows, ..self }
    }

    fn check(&self, operands: &MatmulOperands) -> Result<Option<Sizes>> {
        let allowed = self.separate || operands.later[0].is_none();
        ensure!(allowed, Argument, "matmul: several outputs need a plan with `separate_outputs`");
        let rows = match self.experts {
            Some(_) => Routes::new(self, operands)?.rows(),
            None => self.check_matrices(operands)?,
        };
        self.check_bias("matmul", &operands.bias)?;
        Ok((rows > 0 && self.n() > 0).then_some([rows, 1, 1]))
    }
}

impl fmt::Display for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weights, rows, dtype, output, precision, experts, separate, gathered } = self;
        let (k, n, encoding) = (self.k(), self.n(), weights.packing.encoding);
        write!(f, "matmul M={rows} K={k} N={n}, {encoding}, {dtype} to {output}, {precision}")?;
        f.write_str(if *separate { ", separate outputs" } else { "" })?;
        f.write_str(if *gathered { ", act-order" } else { "" })?;
        experts.map_or(Ok(()), |experts| write!(f, ", {experts} experts"))
    }
}
