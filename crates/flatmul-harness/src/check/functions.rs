//! The suite `functions`: kernels as a user writes them, which between them use all that `#[flatmul::kernel]` has.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flatmul::{DType, Device, Kernel, KernelFunction, Precision};
use flatmul_core::dtype::{FLOATS, bytes_of, to_floats};
use flatmul_core::options::error_ceiling;
use flatmul_core::random::Random;
use flatmul_core::reference::Sum;
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::Cases;
use super::guarded::{Guarded, Operands, Spacing};
use super::layers::sets_status;
use crate::data::normals;
use crate::judge::{Tolerance, in_matrix, same_bits};

/// What [`arithmetic`] computes, by number.
const OPERATIONS: [&str; 22] = [
    "exp",
    "ln",
    "ln_1p",
    "tanh",
    "sigmoid",
    "sqrt",
    "/",
    "min",
    "max",
    "clamp",
    "round_ties_even",
    "floor",
    "ceil",
    "abs",
    "<",
    "<=",
    "!=",
    "is_finite",
    "as i32",
    "/ of i32",
    "% of i32",
    "bits of i32",
];

#[flatmul::kernel]
fn arithmetic(a: &Row, b: &Row, operation: i32, y: &mut Row) {
    let (i, j) = (a.clamp(-9e3, 9e3) as i32, b.clamp(-9.0, 9.0) as i32);
    let of_floats = |number, value| {
        if operation == number {
            *y = value
        }
    };
    let of_integers = |number, value| of_floats(number, value as i32 as f32);
    of_floats(0, a.exp());
    of_floats(1, a.ln());
    of_floats(2, a.ln_1p());
    of_floats(3, a.tanh());
    of_floats(4, a.sigmoid());
    of_floats(5, a.sqrt());
    of_floats(6, a / b);
    of_floats(7, a.min(b));
    of_floats(8, a.max(b));
    of_floats(9, a.clamp(-1.0, 2.0));
    of_floats(10, a.round_ties_even());
    of_floats(11, a.floor());
    of_floats(12, a.ceil());
    of_floats(13, -a.abs());
    of_integers(14, a < b);
    of_integers(15, a <= b);
    of_integers(16, a != b);
    of_integers(17, a.is_finite() || b.is_nan());
    of_integers(18, a);
    of_integers(19, i / j);
    of_integers(20, i % j);
    of_integers(21, ((i ^ j) & 1023) * i.max(j) + (-j).min(3));
}

/// Three rounds of reductions, of which one is for some rows only, and two outputs, of which one is also read.
#[flatmul::kernel]
fn reductions(x: &Row, bias: &Row<AnyFloat>, flatten: bool, total: &mut Row<f32>, y: &mut Row) {
    let score = x + bias;
    let power = (score - score.maximum()).exp();
    *y = power / power.sum() * width() as f32;
    *total += (x - x.mean()).powi(2).mean();
    if flatten && x[0] > 0.0 {
        *total -= (total * y).minimum();
    }
}

/// Reads in every way but the plain one. The loop's variables take each other's values.
#[flatmul::kernel]
fn places(x: &Row, taps: &Row<f32>, table: &Table<AnyFloat>, at: Index, guarded: bool, y: &mut Row) {
    let (mut even, mut odd) = x.pairs();
    for tap in 1..taps.len() {
        let earlier = even;
        even = odd;
        odd = earlier + taps[tap] * x[2 * column() - tap] + table[tap][column() ^ 1];
    }
    if !guarded || (at >= 0 && at < table.len()) {
        even += table[at];
    }
    y.set_halves(even, odd + x[x.len() - 1]);
}

fn check_arithmetic(device: &Device) -> Result<()> {
    let mut random = Random::new(1);
    let special = [
        0.0,
        -0.0,
        0.5,
        -1.0,
        1.0,
        2.5,
        -3.5,
        3e9,
        -3e9,
        1e38,
        1e-30,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
    ];
    let mut a = Vec::from_iter(special.iter().flat_map(|&value| special.map(|_| value)));
    let mut b = special.repeat(special.len());
    for deviation in [1e-4, 0.3, 1.0, 20.0, 1e5] {
        a.extend(normals(&mut random, DType::F32, 100, deviation));
        b.extend(normals(&mut random, DType::F32, 100, 3.0));
    }
    let (operands, shape, kernel) =
        (Operands { device, spacing: Spacing::Contiguous }, [a.len()], arithmetic(DType::F32));
    let (first, second) = (operands.input(DType::F32, &shape, &a)?, operands.input(DType::F32, &shape, &b)?);
    let plan = device.plan(kernel)?;
    for (number, name) in (0..).zip(OPERATIONS) {
        let mut y = operands.output(DType::F32, &shape)?;
        let wanted = kernel.reference((first.view()?, second.view()?, number, y.view_mut()?))?.remove(0);
        plan.run((first.view()?, second.view()?, number, y.view_mut()?))?;
        for (i, (got, wanted)) in to_floats(DType::F32, &y.read()?).into_iter().zip(wanted).enumerate() {
            // A device may flush a subnormal result to zero.
            let bound = 2e-6 * wanted.abs().min(f32::MAX.into()) + f64::from(f32::MIN_POSITIVE);
            let same = got == wanted as f32 || (got.is_nan() && wanted.is_nan());
            let (a, b) = (a[i], b[i]);
            ensure!(
                same || (f64::from(got) - wanted).abs() <= bound,
                "{name} of {a:e} and {b:e} is {got:e}, not {wanted:e}"
            );
        }
    }
    Ok(())
}

/// The heads in a token, and the rows of the table.
const HEADS: usize = 3;
const TABLE_ROWS: usize = 4;

/// Calls on arrays `[tokens, HEADS, ..]`.
#[derive(Clone, Copy)]
struct Sample<'d> {
    operands: Operands<'d>,
    dtype: DType,
    tokens: usize,
    width: usize,
}

/// An output's type, its bytes, and its reference.
type Outcome = (DType, Vec<u8>, Vec<f64>);

impl Sample<'_> {
    /// Some tokens of an array that is the same in each call.
    fn values(self, dtype: DType, tokens: &Range<usize>, length: usize) -> Vec<f32> {
        let all = normals(&mut Random::new(length as u64), dtype, self.tokens * HEADS * length, 1.0);
        all[tokens.start * HEADS * length..tokens.end * HEADS * length].into()
    }

    /// An array that all tokens share.
    fn shared(self, dtype: DType, shape: &[usize]) -> Result<Guarded> {
        self.operands.input(dtype, shape, &normals(&mut Random::new(0), dtype, shape.iter().product(), 1.0))
    }

    fn reductions(self, tokens: Range<usize>) -> Result<Vec<Outcome>> {
        let (Self { operands, dtype, width, .. }, kernel) = (self, reductions(self.dtype));
        let shape = [tokens.len(), HEADS, width];
        let x = operands.input(dtype, &shape, &self.values(dtype, &tokens, width))?;
        let mut total = operands.in_place(DType::F32, &shape, &self.values(DType::F32, &tokens, width))?;
        // The bias has gaps between its elements.
        let (bias, mut y) = (self.shared(DType::F16, &[width, HEADS])?, operands.output(dtype, &shape)?);
        let bias = bias.view()?.transpose(0, 1)?;
        let mut wanted = kernel.reference((x.view()?, bias, true, total.view_mut()?, y.view_mut()?))?;
        operands.device.plan(kernel)?.run((x.view()?, bias, true, total.view_mut()?, y.view_mut()?))?;
        Ok(vec![(DType::F32, total.read()?, wanted.remove(0)), (dtype, y.read()?, wanted.remove(0))])
    }

    /// The first token's index is -1, and later ones go past the table's end.
    fn places(self, tokens: Range<usize>, guarded: bool) -> Result<Vec<Outcome>> {
        let (Self { operands, dtype, width, .. }, kernel) = (self, places(self.dtype));
        let shape = [tokens.len(), HEADS, 2 * width];
        let x = operands.input(dtype, &shape, &self.values(dtype, &tokens, 2 * width))?;
        let (taps, table) =
            (self.shared(DType::F32, &[TABLE_ROWS])?, self.shared(DType::BF16, &[HEADS, TABLE_ROWS, width])?);
        let at = Vec::from_iter(tokens.map(|token| 2 * token as i32 - 1));
        let (at, mut y) =
            (operands.bytes(DType::I32, &[at.len()], bytes_of(&at))?, operands.output(dtype, &shape)?);
        let (x, taps, table, at) = (x.view()?, taps.view()?, table.view()?, at.view()?);
        let mut wanted = kernel.reference((x, taps, table, at, guarded, y.view_mut()?))?;
        operands.device.plan(kernel)?.run((x, taps, table, at, guarded, y.view_mut()?))?;
        Ok(vec![(dtype, y.read()?, wanted.remove(0))])
    }

    /// Compares all the tokens with the reference, and the last one with itself alone, in other strides.
    fn check(self, run: impl Fn(Self, Range<usize>) -> Result<Vec<Outcome>>) -> Result<()> {
        let other =
            Self { operands: Operands { spacing: self.operands.spacing.next(), ..self.operands }, ..self };
        let (all, alone) = (run(self, 0..self.tokens)?, run(other, self.tokens - 1..self.tokens)?);
        let tolerance = Tolerance::new(error_ceiling(Precision::Exact, self.dtype));
        for ((dtype, got, wanted), (_, last, _)) in all.into_iter().zip(alone) {
            // The terms of each sum are of about size 1.
            let sums = Vec::from_iter(wanted.iter().map(|&value| Sum { value, norm: value.abs().max(1.0) }));
            let place = in_matrix(wanted.len() / self.tokens / HEADS);
            tolerance.judge(dtype, &got, &sums, &place)?;
            same_bits(dtype, &last, &got[got.len() - last.len()..], "in the batch", &place)
                .context("the last token alone")?;
        }
        Ok(())
    }
}

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    fn sources<F: KernelFunction>(
        cases: &Cases<'_>,
        kernel: Kernel<F>,
    ) -> Result<Vec<flatmul_core::backend::Source>> {
        Ok(cases.planned_sources(inspect::problem(cases.device, &kernel)?))
    }
    let device = cases.device;
    cases.add("functions", None, "arithmetic", sources(cases, arithmetic(DType::F32))?, move || {
        check_arithmetic(device)
    });
    // The widths lie on both sides of each point at which a back end deals a row to its threads in another way.
    let (dtypes, shapes): (&[DType], &[[usize; 2]]) = match cases.depth {
        Depth::Light => (&[DType::BF16], &[[4, 1], [4, 37], [2, 264], [1, 4100]]),
        _ => (&FLOATS, &[[4, 1], [40, 7], [9, 64], [4, 256], [4, 257], [30, 513], [4, 4096], [4, 8203]]),
    };
    for (turn, (&dtype, &[tokens, width])) in
        dtypes.iter().flat_map(|dtype| shapes.iter().map(move |shape| (dtype, shape))).enumerate()
    {
        let spacing = Spacing::ALL[(turn + turn / shapes.len()) % 4];
        let sample = Sample { operands: Operands { device, spacing }, dtype, tokens, width };
        let about = |name| format!("{name}, [{tokens}, {HEADS}, {width}] of {dtype}, {spacing:?}");
        let (first, second) = (sources(cases, reductions(dtype))?, sources(cases, places(dtype))?);
        cases.add("functions", None, about("reductions"), first, move || sample.check(Sample::reductions));
        let check = move |guarded| sample.check(|sample, tokens| sample.places(tokens, guarded));
        cases.add("functions", None, about("places"), second.clone(), move || check(true));
        if width < 100 {
            cases.add_alone("functions", None, about("a bad index"), second, move || {
                sets_status(device, || check(false))
            });
        }
    }
    Ok(())
}
