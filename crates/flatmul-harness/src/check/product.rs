//! One set of weights and activations, which any number of runs must multiply rightly and to the same bits.

use std::fmt;

use anyhow::{Context, Result, bail};
use flatmul::{DType, Device, Format, Precision, Stored, Weights};
use flatmul_core::backend::{Backend, Kernel};
use flatmul_core::dtype::{round, to_bytes};
use flatmul_core::format::Scale;
use flatmul_core::options::{default_precision, error_ceiling};
use flatmul_core::packing::{Joined, Magnitudes, Part};
use flatmul_core::problem::Matmul;
use flatmul_core::random::Random;
use flatmul_core::reference::Sum;
use flatmul_core::{Encoding, Matrix, Packing};
use flatmul_runtime::inspect;

use super::cases::Named;
use super::guarded::{Guarded, Operands, Spacing};
use crate::data::{OUTLIER_FACTOR, Recipe, Scales, normals, outlier_channels};
use crate::judge::{Tolerance, same_bits};

/// A batch draws its rows from this many. Each is judged once, and must have those bits wherever it recurs.
pub const POOL: usize = 13;

/// Every format in every container, with one type for scales that may have any.
pub fn typical_encodings() -> impl Iterator<Item = Encoding> {
    Encoding::all()
        .into_iter()
        .filter(|encoding| !encoding.has_any_scale() || encoding.scale == Some(Scale::Float(DType::BF16)))
}

/// The factors that may specialise a matmul kernel's program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub encoding: Encoding,
    pub dtype: DType,
    pub output: DType,
    pub precision: Precision,
    pub scales: Scales,
    /// In place of the back end's own count.
    pub segments: Option<usize>,
}

impl Variant {
    /// Affine weights, with scales, activations and output of one type.
    pub fn affine(bits: u32, group: usize, dtype: DType) -> Self {
        let encoding = Encoding::new(Format::affine(bits, group).expect("a listed format"), dtype);
        let precision = default_precision(dtype);
        Self { encoding, dtype, output: dtype, precision, scales: Scales::Typical, segments: None }
    }

    /// The same with other weights.
    pub fn of(self, encoding: Encoding) -> Self {
        Self { encoding, ..self }
    }

    /// What most models run.
    pub fn usual() -> Self {
        Self::affine(4, 64, DType::BF16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inputs {
    Normal,
    /// Small multiples of powers of two, whose product has no error at any precision.
    Exact,
    /// Rows from tiny to huge, one of zeros and one of NaNs.
    Extreme,
    /// Each row holds one 1e5. The result must be finite; its error is not bounded.
    Outlier,
    /// Rows whose [`outlier_channels`] are up to 1e5 times as large as the rest, where the weights are that much
    /// smaller. So the result rests on the small elements. The last rows have outliers that meet ordinary weights.
    Channels,
    /// As small as activations can be before their products may be flushed to zero.
    Tiny,
}

/// Everything about a product but its rows, their layout and the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub variant: Variant,
    pub n: usize,
    pub k: usize,
    /// The rows of the siblings that are prepared before and after the weights.
    pub around: [usize; 2],
    pub bias: Option<DType>,
    pub inputs: Inputs,
}

impl Setup {
    /// Sizes are rounded up to those that the encoding can have.
    pub fn new(variant: Variant, n: usize, k: usize) -> Self {
        let [rows, columns] = variant.encoding.steps();
        let (n, k) = (n.next_multiple_of(rows), k.next_multiple_of(columns));
        Self { variant, n, k, around: [0, 0], bias: None, inputs: Inputs::Normal }
    }

    /// With siblings of about these many rows.
    pub fn between(self, around: [usize; 2]) -> Self {
        Self { around: around.map(|rows| rows.next_multiple_of(self.variant.encoding.steps()[0])), ..self }
    }

    fn recipes(&self) -> [Recipe; 3] {
        let (Variant { encoding, scales, .. }, exact) = (self.variant, self.inputs == Inputs::Exact);
        [(self.around[0], 1), (self.n, 2), (self.around[1], 3)].map(|(rows, place)| {
            let seed = (self.k as u64) << 32 ^ (self.n as u64) << 2 ^ place;
            let outliers = self.inputs == Inputs::Channels;
            Recipe { encoding, rows, columns: self.k, scales, exact, outliers, seed }
        })
    }

    /// The range of the weights, which takes making them.
    pub fn magnitudes(&self) -> Result<Magnitudes> {
        let [a, b, c] = self.recipes().map(|recipe| recipe.distinct());
        Ok(Magnitudes::of(&Joined::new(&[a?, b?, c?])?))
    }

    pub fn problem(&self, backend: &dyn Backend, rows: usize, magnitudes: Magnitudes) -> Matmul {
        let Variant { encoding, dtype, output, precision, segments, .. } = self.variant;
        let (all, columns) = (self.around[0] + self.n + self.around[1], self.k);
        let segments = segments.unwrap_or_else(|| backend.segments(encoding, all, columns));
        let packing = Packing { encoding, rows: all, columns, magnitudes, segments };
        let weights = Part { packing, first: self.around[0], rows: self.n };
        Matmul { output, precision, ..Matmul::plain(weights, rows, dtype) }
    }

    /// One row of the pool.
    fn row(&self, index: usize, random: &mut Random) -> Vec<f32> {
        let (dtype, k) = (self.variant.dtype, self.k);
        match self.inputs {
            Inputs::Normal => normals(random, dtype, k, 1.0),
            // 127/128 is exact as int8 under a scale of max/127 or of a power of two, and in every float type.
            Inputs::Exact => {
                (0..k).map(|_| [-1.0, -1.0, 0.0, 1.0, 1.0][random.below(5)] * 127.0 / 128.0).collect()
            }
            Inputs::Extreme => {
                let sizes =
                    if dtype == DType::F16 { [1e4, 1e-6, 1e-3, 1.0] } else { [1e5, 1e-30, 1e30, 1.0] };
                let size = match index {
                    3 => 0.0,
                    5 => f32::NAN,
                    _ => sizes[index % 4],
                };
                normals(random, dtype, k, size)
            }
            Inputs::Outlier => {
                let mut row = normals(random, dtype, k, 1.0);
                row[random.below(k)] = round(dtype, 1e5);
                row
            }
            Inputs::Channels => {
                // At this size, f16 holds the largest outlier.
                let mut row = random.normals(k, 0.1);
                let factors = [1e3, 1.0, OUTLIER_FACTOR, 15.0, 40.0, 120.0, 300.0, 3e3, 1e4, 3e4];
                match factors.get(index) {
                    Some(factor) => {
                        for channel in outlier_channels(k) {
                            row[channel] = (0.1f32.copysign(row[channel]) + row[channel] / 2.0) * factor;
                        }
                    }
                    None => row.iter_mut().skip(index).step_by(11).for_each(|value| *value *= 1e3),
                }
                row.into_iter().map(|value| round(dtype, value)).collect()
            }
            Inputs::Tiny => normals(random, dtype, k, 1e-33),
        }
    }

    fn tolerance(&self, rows: usize) -> Tolerance {
        match self.inputs {
            Inputs::Exact => Tolerance::NONE,
            Inputs::Outlier => Tolerance::new(f64::from(f32::MAX)),
            // The rounding of an input shows in many outputs, and neighbours may share an integer scale.
            _ => Tolerance {
                ceiling: error_ceiling(self.variant.precision, self.variant.dtype),
                samples: if self.inputs == Inputs::Extreme { 1 } else { rows.min(self.n) } * self.k / 8,
            },
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { variant, n, k, around, bias, inputs } = self;
        let Variant { encoding, dtype, output, precision, scales, segments } = variant;
        write!(f, "K={k} N={n}, {encoding} ({scales:?}), {inputs:?} {dtype} to {output}, {precision}")?;
        segments.map_or(Ok(()), |segments| write!(f, ", {segments} segments"))?;
        bias.map_or(Ok(()), |dtype| write!(f, ", {dtype} bias"))?;
        if *around == [0, 0] { Ok(()) } else { write!(f, ", between siblings of {around:?} rows") }
    }
}

/// A plan for the weights alone, or for them and their siblings in one launch.
pub struct ProductPlan {
    named: Named<flatmul::Matmul>,
    around: [usize; 2],
    /// The columns of each output.
    widths: Vec<usize>,
}

pub struct Product {
    setup: Setup,
    distinct: Matrix<'static>,
    stored: [Stored<'static>; 3],
    joined: Weights,
    pool: Vec<Vec<f32>>,
    bias: Vec<f32>,
    /// The first result for each row of the pool, and which run gave it.
    seen: Vec<Option<(Vec<u8>, String)>>,
    random: Random,
}

impl Product {
    pub fn new(device: &Device, setup: Setup) -> Result<Self> {
        let [before, recipe, after] = setup.recipes();
        let distinct = recipe.distinct()?;
        let stored = [before.matrix()?, recipe.repeat(&distinct)?, after.matrix()?].map(inspect::stored);
        let mut random = Random::new(!recipe.seed);
        let pool = (0..POOL).map(|index| setup.row(index, &mut random)).collect();
        let bias = |column| {
            let value = (random.below(17) as f32 - 8.0) / 16.0 * recipe.factor(column);
            setup.bias.map(|dtype| round(dtype, value)).filter(|value| value.is_finite()).unwrap_or(0.0)
        };
        let bias = (0..setup.n).map(bias).collect();
        let joined = device.prepare_siblings(&stored.each_ref())?;
        Ok(Self { setup, distinct, stored, joined, pool, bias, seen: vec![None; POOL], random })
    }

    /// Goes on with another device, which must give the same bits.
    pub fn move_to(&mut self, device: &Device) -> Result<()> {
        self.joined = device.prepare_siblings(&self.stored.each_ref())?;
        Ok(())
    }

    /// A plan for up to `rows` rows, with `kernel` or the planner's choices.
    pub fn plan(&self, rows: usize, kernel: Option<&dyn Kernel<Matmul>>) -> Result<ProductPlan> {
        self.plan_for(self.joined.sibling(1)?, [0, 0], false, rows, kernel)
    }

    /// [`Self::plan`], for all the siblings in one launch. It writes one output, or if `separate` four: one for each
    /// of the other siblings, and two for these weights.
    pub fn plan_fused(
        &self,
        rows: usize,
        separate: bool,
        kernel: Option<&dyn Kernel<Matmul>>,
    ) -> Result<ProductPlan> {
        self.plan_for(self.joined.clone(), self.setup.around, separate, rows, kernel)
    }

    fn plan_for(
        &self,
        weights: Weights,
        around @ [before, after]: [usize; 2],
        separate: bool,
        rows: usize,
        kernel: Option<&dyn Kernel<Matmul>>,
    ) -> Result<ProductPlan> {
        let Variant { dtype, output, precision, segments, .. } = self.setup.variant;
        let weights =
            segments.map_or_else(|| weights.clone(), |count| inspect::with_segments(&weights, count));
        let operation = flatmul::Matmul::new(&weights, dtype).output(output).precision(precision);
        let (n, third) = (self.setup.n, self.setup.n / 3);
        let (operation, widths) = match separate {
            true => (operation.separate_outputs(), vec![before, third, n - third, after]),
            false => (operation, vec![before + n + after]),
        };
        Ok(ProductPlan {
            named: Named::new(weights.device(), operation.max_rows(rows), kernel)?,
            around,
            widths,
        })
    }

    /// Multiplies `m` rows of the pool, and checks the result.
    pub fn run(&mut self, plan: &ProductPlan, m: usize, spacing: Spacing) -> Result<()> {
        self.run_repeatedly(plan, m, spacing, 1)
    }

    /// [`Self::run`], `repeats` times with no wait between.
    pub fn run_repeatedly(
        &mut self,
        plan: &ProductPlan,
        m: usize,
        spacing: Spacing,
        repeats: usize,
    ) -> Result<()> {
        let fused = match plan.widths.len() {
            1 if plan.around == [0, 0] => "",
            1 => ", fused",
            _ => ", fused into separate outputs",
        };
        let origin = format!("under {} at M={m}, {spacing:?}{fused}", plan.named.name);
        let mut rows: Vec<_> = (0..m).map(|_| self.random.below(POOL)).collect();
        // The first rows differ, and the very first has been seen in every earlier run.
        rows.iter_mut().take(POOL).enumerate().for_each(|(place, row)| *row = place);
        crate::data::shuffle(&mut rows, &mut self.random);
        let outputs = self.launch(plan, &rows, spacing, repeats);
        let check = |outputs: &Vec<Guarded>| {
            let outputs = outputs.iter().map(Guarded::read).collect::<Result<Vec<_>>>()?;
            let pieces =
                (0..m).flat_map(|row| outputs.iter().map(move |y| &y[row * y.len() / m..][..y.len() / m]));
            self.check(&Vec::from_iter(pieces).concat(), plan.around, &rows, &origin)
        };
        outputs.and_then(|outputs| outputs.iter().try_for_each(check)).context(origin.clone())
    }

    fn launch(
        &self,
        plan: &ProductPlan,
        rows: &[usize],
        spacing: Spacing,
        repeats: usize,
    ) -> Result<Vec<Vec<Guarded>>> {
        let (Setup { variant, k, bias, .. }, [before, after], widths) =
            (self.setup, plan.around, &plan.widths);
        let (operands, plan) = (Operands { device: self.joined.device(), spacing }, &plan.named.plan);
        let pool: Vec<_> =
            self.pool.iter().take(rows.len()).map(|row| to_bytes(variant.dtype, row)).collect();
        let x = rows.iter().map(|&row| &*pool[row]).collect::<Vec<_>>().concat();
        let x = operands.bytes(variant.dtype, &[rows.len(), k], &x)?;
        let biases = [&vec![1.0; before][..], &self.bias, &vec![1.0; after]].concat();
        let bias = bias.map(|dtype| operands.input(dtype, &[biases.len()], &biases)).transpose()?;
        let output = |&width: &usize| operands.output(variant.output, &[rows.len(), width]);
        let outputs = (0..repeats).map(|_| widths.iter().map(output).collect::<Result<Vec<_>>>());
        let (mut outputs, mut scratch) = (outputs.collect::<Result<Vec<_>>>()?, operands.scratch(plan)?);
        for outputs in &mut outputs {
            let outputs = outputs.iter_mut().map(Guarded::view_mut).collect::<Result<Vec<_>>>()?;
            let call = plan.call_separate(x.view()?, outputs).scratch(scratch.view_mut()?);
            match &bias {
                Some(bias) => call.bias(bias.view()?).run()?,
                None => call.run()?,
            }
        }
        scratch.read().context("in the scratch")?;
        Ok(outputs)
    }

    fn check(&mut self, y: &[u8], [before, after]: [usize; 2], rows: &[usize], origin: &str) -> Result<()> {
        let (n, dtype) = (self.setup.n, self.setup.variant.output);
        let results = y.chunks((before + n + after) * dtype.size());
        let results: Vec<_> = results.map(|row| &row[before * dtype.size()..][..n * dtype.size()]).collect();
        let judged: Vec<_> = (0..rows.len()).filter(|&place| !self.pool[rows[place]][0].is_nan()).collect();
        let mut fresh = Vec::new();
        for &place in &judged {
            if self.seen[rows[place]].is_none() {
                self.seen[rows[place]] = Some((results[place].to_vec(), origin.into()));
                fresh.push(place);
            }
        }
        let got = fresh.iter().map(|&place| results[place]).collect::<Vec<_>>().concat();
        let wanted = self.reference(fresh.iter().map(|&place| rows[place]));
        let name = |place: usize, column: usize| format!("y[{place}, {}]", before + column);
        let verdict =
            self.setup.tolerance(fresh.len()).judge(dtype, &got, &wanted, |i| name(fresh[i / n], i % n));
        if verdict.is_err() {
            // A wrong result is no standard for later runs.
            fresh.iter().for_each(|&place| self.seen[rows[place]] = None);
            return verdict;
        }
        let mut differing = judged.iter().filter_map(|&place| {
            let (bits, other) = self.seen[rows[place]].as_ref()?;
            same_bits(dtype, results[place], bits, other, |column| name(place, column)).err()
        });
        differing.next().map_or(Ok(()), |first| bail!("{first}, as do {} more rows", differing.count()))
    }

    /// The exact results for some rows of the pool.
    pub fn reference(&self, rows: impl Iterator<Item = usize>) -> Vec<Sum> {
        let x = rows.map(|row| &*self.pool[row]).collect::<Vec<_>>().concat();
        if x.is_empty() {
            return Vec::new();
        }
        let mut sums = self.setup.recipes()[1].product(&self.distinct, &x);
        for (sum, &bias) in sums.iter_mut().zip(self.bias.iter().cycle()).filter(|(_, bias)| **bias != 0.0) {
            *sum = Sum { value: sum.value + f64::from(bias), norm: sum.norm.hypot(bias.into()) };
        }
        sums
    }
}
