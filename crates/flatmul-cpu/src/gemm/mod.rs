//! `y = x · Wᵀ + bias`.
//!
//! Activations are first *staged*: converted once, into the order in which a [`Method`] reads them. Their rows are
//! shared evenly among *passes*, each one register tile high. A task multiplies one panel of weights by one *band*
//! of passes, which is as many as stay in a core's own cache.
//!
//! Every output is made by one task, by one sequence of operations whatever the height of its pass.

mod float;
mod integer;
mod quantize;

use std::ops::Range;

use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::packing::Part;
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Matmul, MatmulEdges, MatmulOperands};
use flatmul_core::{DType, Result};

use crate::ceilings::estimate;
use crate::layout::{PANEL, Panels, TILES};
use crate::memory::{Rows, bytes, exclusive, shared};
use crate::simd::math::{load_floats, store_floats, with_dtype};
use crate::simd::{LANES, LINE, Line, Simd};
use crate::threads::{Cut, Threads};

/// The most bytes of activations that are staged at once, unless one pass needs more.
const STAGED_BYTES: usize = 8 << 20;
/// The most rows in a band.
const BAND_ROWS: usize = 96;
/// Activations below which staging is not worth a dispatch.
const PARALLEL_STAGING: usize = 1 << 14;
/// Weights, times passes, below which a product is not worth a dispatch.
const PARALLEL_PRODUCT: usize = 1 << 15;

/// The sums of one row of activations with one panel.
type Totals = [Line; TILES];

/// The arithmetic of a product.
trait Method: Copy + Send + Sync + 'static {
    type S: Simd;

    /// The most bytes of staged activations in a band.
    const BAND_BYTES: usize;

    fn simd(self) -> Self::S;
    fn name(self) -> &'static str;
    fn accepts(self, problem: &Matmul) -> Result<(), Declined>;
    /// Its rate of arithmetic over that of f32.
    fn rate(self) -> f64;
    /// The most rows in a pass.
    fn pass_rows(self) -> usize;
    /// The columns that are summed from zero before they join the total.
    fn depth(self, panels: &Panels) -> usize;
    /// Lines that one staged row takes.
    fn row_lines(self, panels: &Panels) -> usize;
    /// Stages one pass of `rows` rows, which `x` gives.
    fn stage<'a>(
        self,
        panels: &Panels,
        dtype: DType,
        rows: usize,
        x: impl Fn(usize) -> &'a [u8],
        to: &mut [Line],
    );
    /// Multiplies, and gives `finish` the totals of each run of rows with the number of its first.
    fn multiply(self, panel: &Panel<'_>, band: &Band<'_>, finish: impl Fn(usize, &[Totals]));
}

/// One panel of prepared weights.
struct Panel<'a> {
    panels: &'a Panels,
    index: usize,
    lines: &'a [Line],
    /// The whole layout.
    packed: &'a [u8],
}

/// Some passes of staged activations.
struct Band<'a> {
    /// All staged rows, not only the band's.
    staged: &'a [Line],
    row_lines: usize,
    rows: Cut,
    passes: Range<usize>,
}

impl Band<'_> {
    /// The rows of a pass, and their staged lines.
    #[inline(always)]
    fn pass(&self, pass: usize) -> (Range<usize>, &[Line]) {
        let rows = self.rows.piece(pass);
        (rows.clone(), &self.staged[rows.start * self.row_lines..rows.end * self.row_lines])
    }
}

pub fn kernels<S: Simd>(s: S, threads: &Threads) -> Vec<Box<dyn Kernel<Matmul>>> {
    vec![
        Box::new(Gemm { method: float::Floats(s), threads: threads.clone() }),
        Box::new(Gemm { method: integer::Integers { s, planes: 2 }, threads: threads.clone() }),
        Box::new(Gemm { method: integer::Integers { s, planes: 1 }, threads: threads.clone() }),
    ]
}

struct Gemm<M> {
    method: M,
    threads: Threads,
}

/// A kernel with the sizes that follow from its weights.
struct Loaded<M> {
    method: M,
    threads: Threads,
    part: Part,
    panels: Panels,
    /// The panels that hold rows of the part.
    touched: Range<usize>,
    row_lines: usize,
    /// The most rows that are staged at once.
    staged_rows: usize,
    /// The most passes in a band.
    band_passes: usize,
}

impl<M: Method> Gemm<M> {
    fn sized(&self, problem: &Matmul) -> Loaded<M> {
        let (method, part) = (self.method, problem.weights);
        let panels = Panels::new(&part.packing);
        let row_lines = method.row_lines(&panels);
        let passes_in = |bytes: usize| (bytes / (method.pass_rows() * row_lines * LINE)).max(1);
        Loaded {
            method,
            threads: self.threads.clone(),
            part,
            panels,
            touched: part.first / PANEL..(part.first + part.rows).div_ceil(PANEL),
            row_lines,
            staged_rows: passes_in(STAGED_BYTES) * method.pass_rows(),
            band_passes: passes_in(M::BAND_BYTES).min(BAND_ROWS / method.pass_rows()),
        }
    }
}

impl<M: Method> Kernel<Matmul> for Gemm<M> {
    fn name(&self) -> String {
        format!("{}-matmul-{}", M::S::NAME, self.method.name())
    }

    fn edges(&self, problem: &Matmul) -> MatmulEdges {
        let k = self.method.depth(&Panels::new(&problem.weights.packing));
        MatmulEdges { m: self.method.pass_rows(), n: PANEL, k }
    }

    fn cost(&self, problem: &Matmul) -> Result<Cost, Declined> {
        require(problem.weights.packing.segments == 1, "the CPU does not cut K into segments")?;
        self.method.accepts(problem)?;
        let Loaded { panels, touched, band_passes, .. } = self.sized(problem);
        let tasks = touched.len() * problem.rows.div_ceil(band_passes * self.method.pass_rows());
        let bytes = tasks as f64 * (panels.lines * LINE) as f64;
        let operations = 2.0 * problem.rows as f64 * (touched.len() * PANEL) as f64 * problem.k() as f64;
        Ok(estimate(bytes, operations, self.method.rate(), tasks, &self.threads))
    }

    fn scratch_bytes(&self, problem: &Matmul) -> usize {
        let sized = self.sized(problem);
        problem.rows.min(sized.staged_rows) * sized.row_lines * LINE
    }

    fn load(&self, problem: Accepted<'_, Matmul>) -> Result<Box<dyn Launch<Matmul>>> {
        Ok(Box::new(self.sized(&problem)))
    }
}

impl<M: Method> Launch<Matmul> for Loaded<M> {
    unsafe fn run(&self, operands: &MatmulOperands, context: Context) -> Result<()> {
        let Self { method, ref threads, ref panels, ref touched, row_lines, .. } = *self;
        let (x, y) = (Rows::of(&operands.x, &[]), Rows::of(&operands.y, &[]));
        // SAFETY: the bias is an input.
        let bias = operands.bias.as_ref().map(|bias| (bias.dtype, unsafe { Rows::of(bias, &[]).row(0) }));
        // SAFETY: prepared weights never change.
        let packed = unsafe { shared(operands.weights, 0..panels.bytes()) };
        for slab in Cut::at_most(x.count, self.staged_rows).pieces() {
            let rows = Cut::at_most(slab.len(), method.pass_rows());
            threads.run(rows.count(), slab.len() * x.columns >= PARALLEL_STAGING, &|pass, _| {
                let rows = rows.piece(pass);
                // SAFETY: the scratch holds `staged_rows` rows or all of them, and each pass has its own.
                let to = unsafe { exclusive(context.scratch, rows.start * row_lines..rows.end * row_lines) };
                // SAFETY: `x` is an input.
                let row = |row| unsafe { x.row(slab.start + rows.start + row) };
                method.stage(panels, x.dtype, rows.len(), row, to);
            });
            // SAFETY: staging has ended.
            let staged = unsafe { shared(context.scratch, 0..slab.len() * row_lines) };
            let bands = Cut::at_most(rows.count(), self.band_passes);
            let parallel = touched.len() * PANEL * x.columns >= PARALLEL_PRODUCT / rows.count();
            threads.run(bands.count() * touched.len(), parallel, &|task, _| {
                let band = Band { staged, row_lines, rows, passes: bands.piece(task / touched.len()) };
                let index = touched.start + task % touched.len();
                // SAFETY: prepared weights never change, and the panel is one of theirs.
                let lines =
                    unsafe { shared(operands.weights, index * panels.lines..(index + 1) * panels.lines) };
                let panel = Panel { panels, index, lines, packed };
                method.multiply(&panel, &band, |first, totals| {
                    // SAFETY: `y` is the output, and this task alone has these rows of this panel.
                    unsafe { self.finish(&panel, totals, bias, &y, slab.start + first) }
                });
            });
        }
        Ok(())
    }
}

impl<M: Method> Loaded<M> {
    /// Applies the global scale and the bias to a panel's totals, and rounds them into the rows of `y` from `first` on.
    ///
    /// # Safety
    /// Nothing else reaches those elements of `y`.
    unsafe fn finish(
        &self,
        &Panel { index: panel, packed, .. }: &Panel<'_>,
        totals: &[Totals],
        bias: Option<(DType, &[u8])>,
        y: &Rows,
        first: usize,
    ) {
        let (s, part) = (self.method.simd(), &self.part);
        let (start, end) = (part.first.max(panel * PANEL), (part.first + part.rows).min((panel + 1) * PANEL));
        s.enter(
            #[inline(always)]
            || {
                for start in (start..end).step_by(LANES) {
                    let columns = start - part.first..end.min(start + LANES) - part.first;
                    let bias = match bias {
                        Some((dtype, bias)) => load_floats(s, dtype, bias, columns.start),
                        None => s.zero(),
                    };
                    let factors = match self.panels.global_factors(packed, start) {
                        [] => s.splat(1.0),
                        factors => load_floats(s, DType::F32, factors, 0),
                    };
                    with_dtype!(DTYPE = y.dtype, {
                        for (row, totals) in (first..).zip(totals) {
                            let sum = s.mul_add(
                                load_floats(s, DType::F32, bytes(totals), start % PANEL),
                                factors,
                                bias,
                            );
                            // SAFETY: the caller's condition.
                            store_floats(s, DTYPE, sum, unsafe { y.part_mut(row, columns.clone()) }, 0);
                        }
                    });
                }
            },
        );
    }
}
