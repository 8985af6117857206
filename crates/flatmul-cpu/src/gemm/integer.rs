//! Integer codes times integer activations: `Fast` with one plane of int8, and `High` with two.
//!
//! For each group in order, with `q` the codes and `i` the integers, an output takes
//! `total += (scale * Σ q i + bias * Σ i) * activation scale`. The two sums are exact. With a fixed zero `z`, the
//! term in brackets is `scale * Σ (q - z) i`.

use flatmul_core::format::{Code, Small};
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Precision};

use super::quantize::{self, Order, in_words};
use super::walk::{self, Walk, requests_in};
use super::{Aligned, Band, Finish, Method, Panel, Piece};
use crate::layout::{BLOCK, Panels, TILES};
use crate::simd::{Ahead, LANES, LINE, MAX_ROWS, Simd};

/// How far ahead of a lone pass the weights are requested, in bytes.
pub const STREAM_DISTANCE: usize = 8192;

/// Whether this method takes a problem, and why not.
pub fn suits(problem: &Matmul) -> Result<(), Declined> {
    let encoding = problem.weights.packing.encoding;
    require(!encoding.across(), "groups run along N")?;
    require(encoding.group >= BLOCK || walk::has_halves(encoding), "it has no groups of 16 for these codes")?;
    has_integer_products(problem)
}

pub fn has_integer_products(problem: &Matmul) -> Result<(), Declined> {
    let packing = &problem.weights.packing;
    require(
        matches!(packing.encoding.code, Code::Unsigned(_) | Code::Table(_) | Code::Small(Small::E2M1)),
        "the weights are floats",
    )?;
    require(problem.precision != Precision::Exact, "`exact` needs f32 products")?;
    // A group's sum is up to 2^23 times a weight before the activations' scale applies.
    require(packing.magnitudes.weights <= 100, "the weights are large enough to overflow a group's sum")
}

#[derive(Clone, Copy)]
pub struct Integers<S> {
    pub s: S,
    pub planes: usize,
}

impl<S: Simd> Integers<S> {
    /// The planes that a row takes in the scratch. Where the set has no product for such codes and bytes, the integers of
    /// `Fast` are staged as words.
    fn staged_planes(self, panels: &Panels) -> usize {
        let fills_bytes = panels.table.map_or(panels.encoding.bits() == 8, |table| !table.is_narrow());
        if fills_bytes && !S::DOTS_WHOLE_BYTES { 2 } else { self.planes }
    }

    /// [`Method::stage`] in any order.
    pub fn stage_in(self, order: Order, panels: &Panels, x: (DType, &[u8]), row: usize, piece: &mut Piece) {
        let stage = if self.staged_planes(panels) == 1 {
            quantize::stage_row::<S, 1>
        } else {
            quantize::stage_row::<S, 2>
        };
        stage(self.s, (order, self.planes == 1), panels, x, row, piece);
    }
}

impl<S: Simd> Method for Integers<S> {
    type S = S;

    const BAND_BYTES: usize = 448 << 10;
    const SHARES_SCALES: bool = true;

    fn simd(self) -> S {
        self.s
    }

    fn name(self) -> &'static str {
        if self.planes == 1 { "int8" } else { "int16" }
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        suits(problem)?;
        match self.planes {
            1 => require(problem.precision == Precision::Fast, "int8 activations are for `fast` alone"),
            _ => require(problem.precision != Precision::Fast, "`fast` takes int8 activations"),
        }
    }

    fn rate(self) -> f64 {
        4.0 / self.planes as f64
    }

    fn pass_rows(self) -> usize {
        if self.planes == 1 { S::INTEGER_ROWS } else { S::WORD_ROWS.max(S::INTEGER_ROWS / 2) }
    }

    fn depth(self, panels: &Panels) -> usize {
        panels.encoding.group
    }

    fn row_lines(self, panels: &Panels) -> usize {
        quantize::row_lines(panels, self.staged_planes(panels))
    }

    fn stage(self, panels: &Panels, x: (DType, &[u8]), row: usize, piece: &mut Piece) {
        let order = if in_words::<S>(panels, self.staged_planes(panels), piece.rows) {
            Order::Words
        } else {
            Order::Bytes(BLOCK)
        };
        self.stage_in(order, panels, x, row, piece);
    }

    fn multiply(self, weights: &Panel<'_>, band: &Band<'_>, finish: impl Finish) {
        let (planes, &Panel { panels, lines: panel, .. }) = (self.staged_planes(weights.panels), weights);
        // The walks over this panel share out the requests for the next one. A lone walk just runs ahead of itself.
        let (walks, bytes) = (band.passes.len() * TILES / S::WIDTH, panels.lines * LINE);
        let requests = band.passes.len() * requests_in::<S>(panels, panels.padded);
        let distance = match (walks, band.passes.len()) {
            (1, _) => STREAM_DISTANCE,
            // The first of two walks reads at twice the rate of the requests. Any more lead than it needs costs up to a tenth.
            (_, 1) => bytes / 2 + STREAM_DISTANCE / 4,
            _ => bytes,
        };
        let mut ahead = Ahead::over(weights.ahead(distance), bytes, requests);
        let mut totals = Aligned([[[0; LANES]; TILES]; MAX_ROWS]);
        for pass in band.passes.clone() {
            let (rows, staged) = band.pass(pass);
            totals.0[..rows.len()].fill([[0; LANES]; TILES]);
            let (integers, factors) = quantize::split(panels, planes, rows.len(), staged);
            Walk { panels, panel, planes, integers, factors }.multiply(
                self.s,
                rows.len(),
                &mut ahead,
                &mut totals,
            );
            finish(0, rows.start, &mut totals.0[..rows.len()]);
        }
    }
}
