//! Timing of products.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, DType, Device, Format, Precision, View, Weights};
use flatmul_core::dtype::to_bytes;
use flatmul_core::format::Container;
use flatmul_core::options::{default_precision, error_ceiling};
use flatmul_core::packing::{Magnitudes, Part};
use flatmul_core::planner::Choice;
use flatmul_core::problem::{Matmul, Problem};
use flatmul_core::random::Random;
use flatmul_core::reference::Sum;
use flatmul_core::{Encoding, Matrix, Packing};
use flatmul_runtime::inspect;

use super::{Rotation, Timing, check_size, copies_needed, default_budget};
use crate::data::{DISTINCT_ROWS, Recipe, normals};
use crate::judge::Tolerance;

/// The activations repeat this many rows.
const POOL: usize = 37;

/// A product without its row count. Scales, activations and output have one type.
#[derive(Clone, Copy, Debug)]
pub struct MatmulShape {
    pub format: Format,
    /// Whether the weights are `[K, N]`, with groups along N.
    pub transposed: bool,
    pub dtype: DType,
    pub precision: Precision,
    pub k: usize,
    pub n: usize,
}

impl MatmulShape {
    /// At the default precision.
    pub fn new(format: Format, dtype: DType, k: usize, n: usize) -> Self {
        Self { format, transposed: false, dtype, precision: default_precision(dtype), k, n }
    }

    fn encoding(&self) -> Result<Encoding> {
        let usual = Encoding::new(self.format, self.dtype);
        let encoding = if self.transposed { usual.within(Container::Transposed) } else { Some(usual) };
        encoding.with_context(|| format!("{usual} cannot be transposed"))
    }

    /// The problem of a trained layer of this shape. It needs no data.
    pub fn problem(&self, device: &Device, rows: usize) -> Result<Matmul> {
        let (Self { dtype, precision, k, n, .. }, encoding) = (*self, self.encoding()?);
        encoding.check_shape(n, k)?;
        let segments = inspect::backend(device).segments(encoding, n, k);
        let packing = Packing { encoding, rows: n, columns: k, magnitudes: Magnitudes::TYPICAL, segments };
        let problem = Matmul { precision, ..Matmul::plain(Part::whole(packing), rows, dtype) };
        problem.validate()?;
        Ok(problem)
    }

    /// Refuses what [`MatmulBench::new`] would refuse, at once.
    pub fn check(&self, device: &Device, max_rows: usize) -> Result<()> {
        self.problem(device, max_rows)?;
        ensure!(self.n > 0 && max_rows > 0, "there is nothing to time in an empty product");
        check_size("the weights", &[self.encoding()?.stored_bytes(self.n, self.k)])?;
        check_size("the weights' distinct rows", &[DISTINCT_ROWS, self.k, 4])?;
        check_size("x", &[max_rows, self.k, self.dtype.size()])?;
        check_size("y", &[max_rows, self.n, self.dtype.size()])
    }
}

/// The operands of one shape, with enough copies of the weights to outrun the caches.
pub struct MatmulBench {
    /// About how long a cell is timed for. Lower it to trade steadiness for time.
    pub budget_micros: f64,
    problem: Matmul,
    copies: Vec<Weights>,
    rotation: Rotation,
    x: Buffer,
    y: Buffer,
    recipe: Recipe,
    distinct: Matrix<'static>,
    pool: Vec<f32>,
    /// The exact products of the rows of the pool that have been checked.
    references: HashMap<usize, Vec<Sum>>,
}

impl MatmulBench {
    /// Makes operands for up to `max_rows` rows.
    pub fn new(device: &Device, shape: MatmulShape, max_rows: usize) -> Result<Self> {
        shape.check(device, max_rows)?;
        let (MatmulShape { dtype, precision, k, n, .. }, backend) = (shape, inspect::backend(device));
        let recipe = Recipe::normal(shape.encoding()?, n, k);
        let distinct = recipe.distinct()?;
        let weights = device.prepare(&inspect::stored(recipe.repeat(&distinct)?))?;
        let operation = flatmul::Matmul::new(&weights, dtype).precision(precision).max_rows(max_rows);
        let count = copies_needed(backend, recipe.encoding.stored_bytes(n, k));
        let mut copies = inspect::copies(&weights, count - 1)?;
        copies.push(weights);

        let pool = normals(&mut Random::new(9), dtype, POOL.min(max_rows) * k, 1.0);
        let x = to_bytes(dtype, &pool).repeat(max_rows.div_ceil(POOL));
        Ok(Self {
            budget_micros: default_budget(backend),
            problem: inspect::problem(device, &operation)?,
            copies,
            rotation: Rotation { copies: count, next: 0 },
            x: device.upload(View::from_bytes(&x[..max_rows * k * dtype.size()], dtype, &[max_rows, k])?)?,
            y: device.zeros(dtype, &[max_rows, n])?,
            recipe,
            distinct,
            pool,
            references: HashMap::new(),
        })
    }

    /// The problem of `rows` rows, with K cut into `segments` or into the back end's own count.
    pub fn problem(&self, rows: usize, segments: Option<usize>) -> Matmul {
        let mut problem = Matmul { rows, ..self.problem };
        problem.weights.packing.segments = segments.unwrap_or(problem.weights.packing.segments);
        problem
    }

    /// Times a kernel on one of [`Self::problem`]'s problems, and checks the first and the last row.
    pub fn time(&mut self, choice: &Choice<'_, Matmul>) -> Result<Timing> {
        let (problem, kernel, device) = (*choice.problem(), choice.kernel(), self.copies[0].device().clone());
        let (Matmul { rows, dtype, precision, .. }, segments) = (problem, problem.weights.packing.segments);
        ensure!(problem == self.problem(rows, Some(segments)), "{problem} is not of this bench's shape");
        let operation = flatmul::Matmul::new(&inspect::with_segments(&self.copies[0], segments), dtype);
        let plan = inspect::plan_with(&device, operation.precision(precision).max_rows(rows), kernel)?;
        let (x, mut y) = (self.x.view().narrow(0, 0..rows)?, self.y.view_mut().narrow(0, 0..rows)?);
        let (checked, nans) = ([0, rows - 1], vec![0xFF; problem.n() * dtype.size()]);
        for row in checked {
            y.view_mut().narrow(0, row..row + 1)?.write_bytes(&nans)?;
        }

        let backend = inspect::backend(&device);
        let (floor_micros, predicted_micros) = (backend.floor_micros(problem.work()), choice.cost().micros);
        let call = |copy: usize| inspect::with_weights(plan.call(x, y.view_mut()), &self.copies[copy]).run();
        let estimate = floor_micros.max(predicted_micros);
        let micros = self.rotation.median(backend, estimate, self.budget_micros, call)?;

        let samples = DISTINCT_ROWS.min(problem.k() / 8);
        let tolerance = Tolerance { ceiling: error_ceiling(precision, dtype), samples };
        for row in checked {
            let input = &self.pool[row % POOL * problem.k()..][..problem.k()];
            let wanted = self.references.entry(row % POOL);
            let wanted = wanted.or_insert_with(|| self.recipe.product(&self.distinct, input));
            let got = y.view().narrow(0, row..row + 1)?.bytes()?;
            (tolerance.judge(dtype, &got, wanted, |column| format!("y[{row}, {column}]")))
                .with_context(|| format!("{} gave a wrong result for {problem}", kernel.name()))?;
        }
        Ok(Timing { kernel: kernel.name(), micros, floor_micros, predicted_micros })
    }
}
