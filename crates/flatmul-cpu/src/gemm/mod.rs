//! `y = x · Wᵀ + bias`.
//!
//! Activations are first *staged*: converted once, into the order in which a [`Method`] reads them. Their rows are
//! shared evenly among *passes*, each one register tile high. A task multiplies one panel of weights by one *band*
//! of passes, which is as many as stay in a core's own cache.
//!
//! Every output is made by one task, by one sequence of operations whatever the height of its pass.

#[cfg(target_arch = "x86_64")]
mod amx;
mod batches;
mod decode;
mod float;
mod integer;
mod outliers;
mod quantize;
mod rescaled;
mod source;
mod staging;
mod walk;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::packing::{Joined, Part};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Matmul, MatmulEdges, MatmulOperands, Routes};
use flatmul_core::{DType, Precision, Result};

use self::batches::{Batch, Places};
use self::outliers::Outliers;
use self::source::{Panel, Source};
use self::staging::Piece;
use crate::ceilings::estimate;
use crate::layout::{PANEL, Panels, TILES};
use crate::memory::{Rows, bytes, exclusive, shared};
use crate::simd::math::{load_floats, store_floats, with_dtype};
use crate::simd::{Aligned, LANES, LINE, Line, Simd};
use crate::threads::{Cut, Threads};

/// The most bytes of activations that are staged at once, unless one pass needs more.
const STAGED_BYTES: usize = 8 << 20;
/// The most rows in a band.
const BAND_ROWS: usize = 96;
/// The most rows whose outputs are not fetched ahead.
const UNCLAIMED_ROWS: usize = 3;
/// Weights, times passes, below which a product is not worth a dispatch.
const PARALLEL_PRODUCT: usize = 1 << 15;

/// The sums of one row of activations with one panel.
type Totals = [Line; TILES];

/// The arithmetic of a product.
trait Method: Copy + Send + Sync + 'static {
    type S: Simd;

    /// The most bytes of staged activations in a band.
    const BAND_BYTES: usize;
    /// Whether neighbouring activations are rounded to one scale, so that an outlier would cost the others their bits.
    const SHARES_SCALES: bool;

    fn simd(self) -> Self::S;
    fn name(self) -> &'static str;
    fn accepts(self, problem: &Matmul) -> Result<(), Declined>;
    /// Its rate of arithmetic over that of f32.
    fn rate(self) -> f64;
    /// The most rows in a pass.
    fn pass_rows(self) -> usize;
    /// The most bytes in a band whose passes have so many each.
    fn band_bytes(self, _pass_bytes: usize) -> usize {
        Self::BAND_BYTES
    }
    /// The columns that are summed from zero before they join the total.
    fn depth(self, panels: &Panels) -> usize;
    /// Lines that one staged row takes.
    fn row_lines(self, panels: &Panels) -> usize;
    /// Stages a piece's columns of `x`, which has the number `row` in its pass.
    fn stage(self, panels: &Panels, x: (DType, &[u8]), row: usize, piece: &mut Piece);
    /// The panels of one task.
    fn task_panels(self, _panels: &Panels) -> usize {
        1
    }
    fn multiply(self, panel: &Panel<'_>, band: &Band<'_>, finish: impl Finish);
}

/// Takes the number of a panel in its task, that of a row, and the totals from that row on.
trait Finish: Fn(usize, usize, &mut [Totals]) {}

impl<F: Fn(usize, usize, &mut [Totals])> Finish for F {}

/// Some passes of staged activations.
struct Band<'a> {
    /// All staged rows of a batch, not only the band's.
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

pub fn kernels<S: Simd>(s: S, threads: &Threads, status: &Arc<AtomicU32>) -> Vec<Box<dyn Kernel<Matmul>>> {
    let integers = |planes| Gemm {
        method: integer::Integers { s, planes },
        threads: threads.clone(),
        status: status.clone(),
    };
    vec![
        Box::new(Gemm { method: float::Floats(s), threads: threads.clone(), status: status.clone() }),
        Box::new(integers(2)),
        Box::new(integers(1)),
        Box::new(Gemm { method: rescaled::Rescaled(s), threads: threads.clone(), status: status.clone() }),
    ]
}

/// The kernels of a matrix unit.
#[cfg(target_arch = "x86_64")]
pub fn matrix_kernels(
    unit: impl crate::simd::amx::MatrixUnit,
    threads: &Threads,
    status: &Arc<AtomicU32>,
) -> [Box<dyn Kernel<Matmul>>; 2] {
    [2, 1].map(|planes| {
        Box::new(Gemm {
            method: amx::Matrices { unit, planes },
            threads: threads.clone(),
            status: status.clone(),
        }) as _
    })
}

#[derive(Clone)]
struct Gemm<M> {
    method: M,
    threads: Threads,
    status: Arc<AtomicU32>,
}

/// A kernel with the sizes that follow from its problem.
struct Loaded<M> {
    kernel: Gemm<M>,
    problem: Matmul,
    panels: Panels,
    row_lines: usize,
    /// The most rows that are staged at once.
    staged_rows: usize,
    /// The most passes in a band.
    band_passes: usize,
    /// Where the precision needs them set aside.
    outliers: Option<Outliers>,
}

/// The panels that hold rows of a part.
fn touched(part: Part) -> Range<usize> {
    part.first / PANEL..(part.first + part.rows).div_ceil(PANEL)
}

impl<M: Method> Gemm<M> {
    fn sized(&self, problem: &Matmul) -> Loaded<M> {
        let (method, panels) = (self.method, Panels::new(&problem.weights.packing));
        let row_lines = method.row_lines(&panels);
        let pass_bytes = method.pass_rows() * row_lines * LINE;
        let passes_in = |bytes: usize| (bytes / pass_bytes).max(1);
        let staged_rows = (passes_in(STAGED_BYTES) * method.pass_rows()).min(problem.rows);
        let sets_aside = M::SHARES_SCALES && problem.precision == Precision::High;
        Loaded {
            kernel: self.clone(),
            problem: *problem,
            panels,
            row_lines,
            staged_rows,
            band_passes: passes_in(method.band_bytes(pass_bytes)).min(BAND_ROWS / method.pass_rows()),
            outliers: sets_aside.then(|| Outliers::new(problem, staged_rows, self.threads.count())),
        }
    }
}

// SAFETY: tasks stay within the shapes of the operands, and within the scratch that is counted here.
unsafe impl<M: Method> Kernel<Matmul> for Gemm<M> {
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
        let (Loaded { panels, band_passes, .. }, touched) = (self.sized(problem), touched(problem.expert(0)));
        let bands = problem.rows.div_ceil(band_passes * self.method.pass_rows());
        let tasks = touched.len() * bands.max(problem.busy_experts() as usize);
        let bytes = tasks as f64 * (panels.lines * LINE) as f64;
        let operations = 2.0 * problem.rows as f64 * (touched.len() * PANEL) as f64 * problem.k() as f64;
        Ok(estimate(bytes, operations, self.method.rate(), tasks, &self.threads))
    }

    fn scratch_bytes(&self, problem: &Matmul) -> usize {
        let sized = self.sized(problem);
        sized.outliers_at() + sized.outliers.map_or(0, |outliers| outliers.scratch_bytes())
    }

    fn load(&self, problem: Accepted<'_, Matmul>) -> Result<Box<dyn Launch<Matmul>>> {
        Ok(Box::new(self.sized(&problem)))
    }
}

impl<M: Method> Launch<Matmul> for Loaded<M> {
    unsafe fn run(&self, operands: &MatmulOperands, context: Context) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe { self.run_from(&Source::prepared(&self.panels, operands.weights), operands, context.scratch) }
    }

    unsafe fn run_unprepared(
        &self,
        weights: &Joined<'_>,
        operands: &MatmulOperands,
        context: Context,
    ) -> Result<()> {
        let source = Source::stored(&self.panels, weights, self.kernel.threads.count())?;
        // SAFETY: the caller's conditions.
        unsafe { self.run_from(&source, operands, context.scratch) }
    }
}

impl<M: Method> Loaded<M> {
    /// The scratch holds the staged rows, then any tables of experts, and from this byte on the outliers.
    fn outliers_at(&self) -> usize {
        self.staged_rows * (self.row_lines * LINE + self.problem.experts.map_or(0, |_| batches::ROW_BYTES))
    }

    fn passes_of(&self, batch: &Batch) -> Cut {
        Cut::at_most(batch.rows, self.kernel.method.pass_rows())
    }

    /// # Safety
    /// As for [`Launch::run`].
    unsafe fn run_from(&self, source: &Source<'_>, operands: &MatmulOperands, scratch: usize) -> Result<()> {
        let problem = &self.problem;
        let routes = problem.experts.map(|_| Routes::new(problem, operands)).transpose()?;
        let rows = routes.map_or(operands.x.layout.shape()[0], |routes| routes.rows());
        let (tables, y_bytes) =
            (scratch + self.staged_rows * self.row_lines * LINE, problem.n() * problem.output.size());
        for slab in Cut::at_most(rows, self.staged_rows).pieces() {
            // SAFETY: the caller's conditions. The tables follow the staged rows.
            unsafe {
                if let Some(routes) = &routes {
                    let (sorted, batches) =
                        batches::sort(routes, slab, (tables, y_bytes), &self.kernel.status);
                    self.multiply(source, operands, &Places::Sorted(sorted), batches, scratch);
                } else {
                    let places = Places::InOrder(Rows::of(&operands.x, &[]), slab.start);
                    self.multiply(
                        source,
                        operands,
                        &places,
                        &mut [Batch { rows: slab.len(), ..Batch::default() }],
                        scratch,
                    );
                }
            }
        }
        Ok(())
    }

    /// Stages the rows of some batches, and multiplies them.
    ///
    /// # Safety
    /// As for [`Launch::run`]. `places` has rows of the operands, no more than are staged at once.
    unsafe fn multiply(
        &self,
        source: &Source<'_>,
        operands: &MatmulOperands,
        places: &Places<'_>,
        batches: &mut [Batch],
        scratch: usize,
    ) {
        let Self { kernel: Gemm { method, ref threads, .. }, ref problem, ref panels, row_lines, .. } = *self;
        let bands_of = |batch: &Batch| Cut::at_most(self.passes_of(batch).count(), self.band_passes);
        let ((mut rows, mut passes, mut tasks), together) = ((0, 0, 0), method.task_panels(panels));
        for batch in batches.iter_mut() {
            (batch.first_pass, batch.first_task) = (passes, tasks);
            (rows, passes) = (rows + batch.rows, passes + self.passes_of(batch).count());
            tasks += bands_of(batch).count() * touched(problem.expert(batch.expert)).len() / together;
        }
        if passes == 0 {
            return;
        }
        let (batches, lists) = (&*batches, scratch + self.outliers_at());
        // SAFETY: the caller's conditions.
        let outliers = unsafe { self.stage(places, batches, [rows, passes], scratch) };

        // SAFETY: staging has ended, and the bias is an input.
        let (staged, bias) = unsafe {
            let bias = operands.bias.as_ref().map(|bias| (bias.dtype, Rows::of(bias, &[]).row(0)));
            (shared::<Line>(scratch, 0..rows * row_lines), bias)
        };
        let parallel = problem.n().next_multiple_of(PANEL) * problem.k() >= PARALLEL_PRODUCT / passes;
        threads.run(tasks, parallel, &|task, worker| {
            let batch = &batches[batches.partition_point(|batch| batch.first_task <= task) - 1];
            let (part, task) = (problem.expert(batch.expert), task - batch.first_task);
            let (touched, staged) = (touched(part), &staged[batch.start * row_lines..]);
            let band = Band {
                staged,
                row_lines,
                rows: self.passes_of(batch),
                passes: bands_of(batch).piece(task * together / touched.len()),
            };
            let index = touched.start + task * together % touched.len();
            let rows = band.rows.piece(band.passes.start).start..band.rows.piece(band.passes.end - 1).end;
            if rows.len() > UNCLAIMED_ROWS {
                self.claim(operands, places, (part, index), batch.start + rows.start..batch.start + rows.end);
            }
            source.lend((method.simd(), worker), panels, [index, together], &|lent| {
                method.multiply(lent, &band, |own, first, totals: &mut [Totals]| {
                    let (panel, first) = ((lent.tail, index + own), batch.start + first);
                    if let Some(outliers) = &outliers {
                        // SAFETY: staging has listed the outliers of these rows, and has ended.
                        unsafe { outliers.add_products(method.simd(), (lists, first), lent, own, totals) }
                    }
                    for (y, columns) in operands.outputs() {
                        let part = Part { first: part.first + columns.start, rows: columns.len(), ..part };
                        // SAFETY: these are rows of the output, and this task alone has them for this panel.
                        unsafe { self.finish(panel, part, totals, bias, |row| places.output(y, first + row)) }
                    }
                });
            });
        });
    }

    /// Fetches the lines of the outputs that a panel has in some rows. Stores take effect in order, so the kernel's own would
    /// wait behind each of these lines in turn.
    fn claim(
        &self,
        operands: &MatmulOperands,
        places: &Places<'_>,
        (part, panel): (Part, usize),
        rows: Range<usize>,
    ) {
        let (s, size) = (self.kernel.method.simd(), self.problem.output.size());
        let [start, end] = [panel, panel + 1].map(|panel| (panel * PANEL).saturating_sub(part.first));
        for (y, columns) in operands.outputs() {
            let own = start.max(columns.start)..end.min(columns.end);
            if own.is_empty() {
                continue;
            }
            let ends = [own.start, own.end - 1].map(|column| (column - columns.start) * size);
            for row in rows.clone() {
                ends.iter().for_each(|at| s.prefetch_to_write(places.output(y, row) + at));
            }
        }
    }

    /// Applies the global scale and the bias to a panel's totals, and rounds them into the rows at `y`.
    ///
    /// # Safety
    /// Those rows have an element for each row of `part`, and nothing else reaches the panel's.
    unsafe fn finish(
        &self,
        (tail, panel): (&[u8], usize),
        part: Part,
        totals: &[Totals],
        bias: Option<(DType, &[u8])>,
        y: impl Fn(usize) -> usize,
    ) {
        let s = self.kernel.method.simd();
        let (start, end) = (part.first.max(panel * PANEL), (part.first + part.rows).min((panel + 1) * PANEL));
        s.enter(
            #[inline(always)]
            || {
                for start in (start..end).step_by(LANES) {
                    let bias = match bias {
                        Some((dtype, bias)) => {
                            load_floats(s, dtype, bias, start - self.problem.weights.first)
                        }
                        None => s.zero(),
                    };
                    let factors = match self.panels.global_factors(tail, start) {
                        [] => s.splat(1.0),
                        factors => load_floats(s, DType::F32, factors, 0),
                    };
                    with_dtype!(DTYPE = self.problem.output, {
                        let columns = (start - part.first) * DTYPE.size()
                            ..(end.min(start + LANES) - part.first) * DTYPE.size();
                        for (row, totals) in totals.iter().enumerate() {
                            let sum = s.mul_add(
                                load_floats(s, DType::F32, bytes(totals), start % PANEL),
                                factors,
                                bias,
                            );
                            // SAFETY: the caller's condition.
                            store_floats(s, DTYPE, sum, unsafe { exclusive(y(row), columns.clone()) }, 0);
                        }
                    });
                }
            },
        );
    }
}
