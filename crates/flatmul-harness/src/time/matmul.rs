//! Timing of products.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, DType, Device, Format, Precision, View, ViewMut, Weights};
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
use crate::data::{DISTINCT_ROWS, Recipe, normals, shuffle};
use crate::judge::Tolerance;

/// The activations repeat this many rows.
const POOL: usize = 37;

/// A product without its row count. Scales, activations and output have one type.
#[derive(Clone, Copy, Debug)]
pub struct MatmulShape {
    pub format: Format,
    /// Whether the weights are `[K, N]`, with groups along N.
    pub transposed: bool,
    /// Whether the columns meet the inputs in a random order, as after GPTQ's act-order.
    pub act_order: bool,
    pub dtype: DType,
    pub precision: Precision,
    pub k: usize,
    pub n: usize,
    /// How many matrices of that shape there are, and how many of them each row of x goes to.
    pub experts: Option<[usize; 2]>,
    /// The arrays that share the columns of y.
    pub outputs: usize,
}

impl MatmulShape {
    /// At the default precision.
    pub fn new(format: Format, dtype: DType, k: usize, n: usize) -> Self {
        Self {
            format,
            transposed: false,
            act_order: false,
            dtype,
            precision: default_precision(dtype),
            k,
            n,
            experts: None,
            outputs: 1,
        }
    }

    fn encoding(&self) -> Result<Encoding> {
        let usual = Encoding::new(self.format, self.dtype);
        let encoding = if self.transposed { usual.within(Container::Transposed) } else { Some(usual) };
        encoding.with_context(|| format!("{usual} cannot be transposed"))
    }

    /// The rows of all the weights.
    fn height(&self) -> usize {
        self.n.saturating_mul(self.experts.map_or(1, |[count, _]| count))
    }

    /// The rows of y for each row of x.
    pub fn top(&self) -> usize {
        self.experts.map_or(1, |[_, top]| top)
    }

    /// The problem of a trained layer of this shape. It needs no data.
    pub fn problem(&self, device: &Device, rows: usize) -> Result<Matmul> {
        let (Self { dtype, precision, k, .. }, n, encoding) = (*self, self.height(), self.encoding()?);
        let (rows, experts) = (rows.saturating_mul(self.top()), self.experts.map(|[count, _]| count));
        ensure!(self.top() <= experts.unwrap_or(1), "a row cannot go to more experts than there are");
        encoding.check_shape(n, k)?;
        let segments = inspect::backend(device).segments(encoding, n, k);
        let packing = Packing { encoding, rows: n, columns: k, magnitudes: Magnitudes::TYPICAL, segments };
        let problem = Matmul {
            precision,
            experts,
            separate: self.outputs > 1,
            gathered: self.act_order,
            ..Matmul::plain(Part::whole(packing), rows, dtype)
        };
        problem.validate()?;
        Ok(problem)
    }

    /// Refuses what [`MatmulBench::new`] would refuse, at once.
    pub fn check(&self, device: &Device, max_rows: usize) -> Result<()> {
        self.problem(device, max_rows)?;
        ensure!(self.n > 0 && max_rows > 0, "there is nothing to time in an empty product");
        check_size("the weights", &[self.encoding()?.stored_bytes(self.height(), self.k)])?;
        check_size("the weights' distinct rows", &[DISTINCT_ROWS, self.k, 4])?;
        check_size("x", &[max_rows, self.k, self.dtype.size()])?;
        check_size("y", &[max_rows, self.top(), self.n, self.dtype.size()])
    }
}

/// For each of `rows` rows, `top` different experts at random.
fn distinct_ids(experts: usize, top: usize, rows: usize) -> Vec<u32> {
    let (mut random, mut all) = (Random::new(10), Vec::from_iter(0..experts as u32));
    let draw = |index: usize| {
        all.swap(index % top, index % top + random.below(experts - index % top));
        all[index % top]
    };
    (0..rows * top).map(draw).collect()
}

/// The operands of one shape, with enough copies of the weights to outrun the caches.
pub struct MatmulBench {
    /// About how long a cell is timed for. Lower it to trade steadiness for time.
    pub budget_micros: f64,
    problem: Matmul,
    top: usize,
    /// With experts: `[calls in a rotation, rows, top]`, on the host and on the device.
    ids: Option<(Vec<u32>, Buffer)>,
    copies: Vec<Weights>,
    rotation: Rotation,
    x: Buffer,
    y: Vec<Buffer>,
    recipe: Recipe,
    distinct: Matrix<'static>,
    /// The distinct rows of x, in the order of the weights' columns.
    pool: Vec<f32>,
    /// The exact products of the rows of the pool that have been checked.
    references: HashMap<usize, Vec<Sum>>,
}

impl MatmulBench {
    /// Makes operands for up to `max_rows` rows.
    pub fn new(device: &Device, shape: MatmulShape, max_rows: usize) -> Result<Self> {
        shape.check(device, max_rows)?;
        let (MatmulShape { dtype, precision, k, n, .. }, backend) = (shape, inspect::backend(device));
        let recipe = Recipe::normal(shape.encoding()?, shape.height(), k);
        let distinct = recipe.distinct()?;
        let (mut stored, mut order) =
            (inspect::stored(recipe.repeat(&distinct)?), Vec::from_iter(0..k as u32));
        if shape.act_order {
            shuffle(&mut order, &mut Random::new(11));
            stored = stored.with_order(&order)?;
        }
        let weights = device.prepare(&stored)?;
        let (top, operation) = (shape.top(), flatmul::Matmul::new(&weights, dtype).precision(precision));
        let problem =
            Matmul { weights: inspect::problem(device, &operation)?.weights, ..shape.problem(device, 1)? };
        let border = |output: usize| n * output / shape.outputs;
        let y = (0..shape.outputs).map(|i| device.zeros(dtype, &[max_rows * top, border(i + 1) - border(i)]));
        let count = copies_needed(backend, recipe.encoding.stored_bytes(shape.height(), k));
        // A call with few rows reads few experts, so the ids change until all have had their turn.
        let turns = count * shape.experts.map_or(1, |[experts, _]| experts.div_ceil(top).min(32));
        let ids = shape.experts.map(|[experts, _]| {
            let ids = distinct_ids(experts, top, turns * max_rows);
            device.upload(View::from_slice(&ids, &[turns, max_rows, top])?).map(|buffer| (ids, buffer))
        });
        let mut copies = inspect::copies(&weights, count - 1)?;
        copies.push(weights);

        let pool = normals(&mut Random::new(9), dtype, POOL.min(max_rows) * k, 1.0);
        let x = to_bytes(dtype, &pool).repeat(max_rows.div_ceil(POOL));
        let pool = pool.chunks(k).flat_map(|row| order.iter().map(|&input| row[input as usize])).collect();
        Ok(Self {
            budget_micros: default_budget(backend),
            problem,
            top,
            ids: ids.transpose()?,
            copies,
            rotation: Rotation { copies: turns, next: 0 },
            x: device.upload(View::from_bytes(&x[..max_rows * k * dtype.size()], dtype, &[max_rows, k])?)?,
            y: y.collect::<Result<_, _>>()?,
            recipe,
            distinct,
            pool,
            references: HashMap::new(),
        })
    }

    /// The problem of `rows` rows of x, with K cut into `segments` or into the back end's own count.
    pub fn problem(&self, rows: usize, segments: Option<usize>) -> Matmul {
        let mut problem = Matmul { rows: rows * self.top, ..self.problem };
        problem.weights.packing.segments = segments.unwrap_or(problem.weights.packing.segments);
        problem
    }

    /// Times a kernel on one of [`Self::problem`]'s problems, and checks the first and the last row.
    pub fn time(&mut self, choice: &Choice<'_, Matmul>) -> Result<Timing> {
        let (problem, kernel, device) = (*choice.problem(), choice.kernel(), self.copies[0].device().clone());
        let (Matmul { rows, dtype, precision, .. }, segments) = (problem, problem.weights.packing.segments);
        ensure!(
            problem == self.problem(rows / self.top, Some(segments)),
            "{problem} is not of this bench's shape"
        );
        let operation = flatmul::Matmul::new(&inspect::with_segments(&self.copies[0], segments), dtype);
        let operation = problem.experts.into_iter().fold(operation, flatmul::Matmul::experts);
        let operation = if problem.separate { operation.separate_outputs() } else { operation };
        let plan = inspect::plan_with(&device, operation.precision(precision).max_rows(rows), kernel)?;
        let (top, tokens, n) = (self.top, rows / self.top, problem.n());
        let (x, checked) = (self.x.view().narrow(0, 0..tokens)?, [0, rows - 1]);
        let mut y =
            self.y.iter_mut().map(|y| y.view_mut().narrow(0, 0..rows)).collect::<Result<Vec<_>, _>>()?;
        for y in &mut y {
            let nans = vec![0xFF; y.shape()[1] * dtype.size()];
            checked.iter().try_for_each(|&row| y.view_mut().narrow(0, row..row + 1)?.write_bytes(&nans))?;
        }

        let backend = inspect::backend(&device);
        let (floor_micros, predicted_micros) = (backend.floor_micros(problem.work()), choice.cost().micros);
        let call = |turn: usize| {
            let call = match &self.ids {
                Some((_, ids)) => {
                    let ids = ids
                        .view()
                        .narrow(0, turn..turn + 1)?
                        .narrow(1, 0..tokens)?
                        .reshape(&[tokens, top])?;
                    plan.call(
                        x.reshape(&[tokens, 1, problem.k()])?,
                        y[0].view_mut().reshape(&[tokens, top, n])?,
                    )
                    .expert_ids(ids)
                }
                None => plan.call_separate(x, y.iter_mut().map(ViewMut::view_mut)),
            };
            inspect::with_weights(call, &self.copies[turn % self.copies.len()]).run()
        };
        let estimate = floor_micros.max(predicted_micros);
        let micros = self.rotation.median(backend, estimate, self.budget_micros, call)?;

        let samples = DISTINCT_ROWS.min(problem.k() / 8);
        let tolerance = Tolerance { ceiling: error_ceiling(precision, dtype), samples };
        for row in checked {
            let input = &self.pool[row / top % POOL * problem.k()..][..problem.k()];
            let wanted = self.references.entry(row / top % POOL);
            let wanted = wanted.or_insert_with(|| self.recipe.product(&self.distinct, input));
            let last_turn =
                |(ids, _): &(Vec<u32>, _)| ids[self.rotation.next * ids.len() / self.rotation.copies + row];
            let wanted = &wanted[self.ids.as_ref().map_or(0, last_turn) as usize * n..][..n];
            let got = y.iter().map(|y| y.view().narrow(0, row..row + 1)?.bytes());
            let got = got.collect::<Result<Vec<_>, _>>()?.concat();
            (tolerance.judge(dtype, &got, wanted, |column| format!("y[{row}, {column}]")))
                .with_context(|| format!("{} gave a wrong result for {problem}", kernel.name()))?;
        }
        Ok(Timing { kernel: kernel.name(), micros, floor_micros, predicted_micros })
    }
}
