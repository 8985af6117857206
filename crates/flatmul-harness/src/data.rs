//! Seeded weights and activations. Weights follow from a format's description, so that every format has them.

use std::borrow::Cow;

use flatmul_core::dtype::{round, to_bytes};
use flatmul_core::format::{Arrays, CHUNK, Code, Container, Global, Offset, Scale, bits};
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Sum};
use flatmul_core::{DType, Encoding, Format, Matrix, Result};

/// A large matrix repeats this many rows, so that it is quick to make and to multiply in f64. No tile is a
/// multiple of this prime.
pub const DISTINCT_ROWS: usize = 251;
/// Or this many groups of rows, where rows come in groups.
const DISTINCT_GROUPS: usize = 7;

/// How much larger than their neighbours outliers can be.
pub const OUTLIER_FACTOR: f32 = 1e5;

/// Four of `k` columns, of which two are neighbours and one is the last.
pub fn outlier_channels(k: usize) -> [usize; 4] {
    [k / 7, k / 7 + 1, k / 2 + 6, k - 1]
}

/// The size of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// As in a trained layer.
    Typical,
    Huge,
    Tiny,
    /// Huge, tiny and typical rows in turn.
    Mixed,
}

impl Scales {
    pub const ALL: [Self; 4] = [Self::Typical, Self::Huge, Self::Tiny, Self::Mixed];
}

/// The recipe of a weight matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub encoding: Encoding,
    pub rows: usize,
    pub columns: usize,
    pub scales: Scales,
    /// Weights are integers of up to 8 bits times a power of two, which every float type holds.
    pub exact: bool,
    /// The weights of the [`outlier_channels`] are divided by [`OUTLIER_FACTOR`] before they are quantized.
    pub outliers: bool,
    pub seed: u64,
}

impl Recipe {
    /// Normal weights of a typical size.
    pub fn normal(encoding: Encoding, rows: usize, columns: usize) -> Self {
        Self { encoding, rows, columns, scales: Scales::Typical, exact: false, outliers: false, seed: 1 }
    }

    fn period(&self) -> usize {
        match self.encoding.steps()[0] {
            1 => DISTINCT_ROWS,
            step => step * DISTINCT_GROUPS,
        }
    }

    /// The power of two by which a row differs from a typical one.
    pub fn factor(&self, row: usize) -> f32 {
        let encoding = self.encoding;
        let narrow =
            encoding.scale.is_some_and(|scale| scale == Scale::Float(DType::F16) || scale.is_nested());
        let (huge, tiny) = if narrow || encoding.dtype() == DType::F16 { (18, -12) } else { (90, -90) };
        // Nested scales have an f16 factor far below them. If that is rounded, they are no longer powers of two.
        let tiny = if self.exact && encoding.scale.is_some_and(Scale::is_nested) { -7 } else { tiny };
        2f32.powi(match self.scales {
            Scales::Huge => huge,
            Scales::Tiny => tiny,
            Scales::Mixed if !encoding.has_global() => {
                [huge, tiny, 0][row % self.period() / encoding.sharers()[1] % 3]
            }
            _ => 0,
        })
    }

    /// What a weight is divided by, at a place in the arrays that [`Self::typical`] makes. Where groups run along N,
    /// their rows are the columns of the matrix.
    fn divisor(&self, row: usize, column: usize) -> f32 {
        let channel = if self.encoding.across() { row } else { column };
        if self.outliers && outlier_channels(self.columns).contains(&channel) { OUTLIER_FACTOR } else { 1.0 }
    }

    /// The rows that the whole matrix repeats.
    pub fn distinct(&self) -> Result<Matrix<'static>> {
        let (Self { encoding, columns, .. }, rows) = (*self, self.rows.min(self.period()));
        encoding.check_shape(self.rows, columns)?;
        let planes = if encoding.across() && rows > 0 {
            let lying = self.typical(Encoding { container: Container::Planes, ..encoding }, columns, rows)?;
            Arrays::of(lying).transposed()?.matrix().planes().map(|plane| plane.to_vec().into())
        } else {
            self.typical(encoding, rows, columns)?.into_planes()
        };
        let mut matrix = Matrix::new(encoding, rows, columns, planes)?;
        if encoding.has_global() {
            // Siblings have different ones.
            let factor = self.factor(0) / (1 << (self.seed % 2)) as f32 / E4M3_RAISE;
            matrix.global =
                if self.exact { Global::Factor(factor) } else { Global::Largest(2500.0 * factor) };
            return Ok(matrix);
        }
        // A quantizer has a smallest scale, so the factor is applied after it.
        let (kind, dense) =
            (encoding.scale.unwrap_or(Scale::Float(encoding.dtype())), encoding.scale.is_none());
        let chunk = encoding.row_bytes(CHUNK)[usize::from(!dense)];
        for row in (0..rows).step_by(encoding.sharers()[1]).filter(|&row| self.factor(row) != 1.0) {
            let scaled = if encoding.offset == Offset::Point { 1 } else { 2 };
            let planes = matrix.row_mut(row).into_iter().skip(usize::from(!dense)).take(scaled);
            for bytes in planes.flat_map(|plane| plane.chunks_mut(chunk)) {
                let values = &mut [0.0; CHUNK][..(bytes.len() - kind.lead()) / kind.size() * kind.in_item()];
                kind.widen(bytes, values);
                values.iter_mut().for_each(|value| *value *= self.factor(row));
                kind.narrow(values, bytes);
            }
        }
        if encoding.container == Container::Blocks {
            // A block has one factor where a matrix has one for each chunk.
            let planes = Arrays::of(matrix).matrix().planes().map(|plane| plane.to_vec().into());
            return Matrix::new(encoding, rows, columns, planes);
        }
        Ok(matrix)
    }

    /// Weights of a typical size, with groups along a row.
    fn typical(&self, encoding: Encoding, rows: usize, columns: usize) -> Result<Matrix<'static>> {
        let (mut random, has_bias) = (Random::new(self.seed), encoding.offset == Offset::Bias);
        let (dtype, format) = match (encoding.code, encoding.scale) {
            _ if rows == 0 => return Ok(Matrix::zeroed(encoding, rows, columns)),
            (Code::Float(dtype), _) => (dtype, encoding.format),
            (Code::Unsigned(bits), Some(Scale::Float(dtype))) if has_bias => {
                (dtype, Format::affine(bits, encoding.group)?)
            }
            _ => return Ok(drawn(self, encoding, rows, columns, &mut random)),
        };
        let mut values = match self.exact {
            true => grid_values(encoding, rows * columns, &mut random),
            false => random.normals(rows * columns, 0.02),
        };
        if self.outliers {
            (0..).zip(&mut values).for_each(|(i, value)| *value /= self.divisor(i / columns, i % columns));
        }
        let planes = [to_bytes(dtype, &values).into(), Cow::default(), Cow::default()];
        let dense = Matrix::new(Encoding::new(Format::dense(dtype)?, dtype), rows, columns, planes)?;
        Matrix::new(encoding, rows, columns, dense.quantize(format, Global::None)?.into_planes())
    }

    /// The whole matrix, from its [`Self::distinct`] rows.
    pub fn repeat(&self, distinct: &Matrix<'_>) -> Result<Matrix<'static>> {
        let mut planes = distinct.planes().into_iter();
        let planes = self.encoding.plane_bytes(self.rows, self.columns).map(|bytes| {
            let mut plane = planes.next().unwrap_or_default().repeat(self.rows.div_ceil(self.period()));
            plane.truncate(bytes);
            Cow::Owned(plane)
        });
        let mut matrix = Matrix::new(self.encoding, self.rows, self.columns, planes)?;
        matrix.global = distinct.global;
        Ok(matrix)
    }

    pub fn matrix(&self) -> Result<Matrix<'static>> {
        self.repeat(&self.distinct()?)
    }

    /// The exact product of rows `x` with the whole matrix, from its [`Self::distinct`] rows.
    pub fn product(&self, distinct: &Matrix<'_>, x: &[f32]) -> Vec<Sum> {
        let sums = reference::matmul(x, distinct, None);
        sums.chunks(distinct.rows()).flat_map(|row| row.iter().cycle().take(self.rows)).copied().collect()
    }
}

/// Scales of E4M3 are this much larger than the others, and the global scale undoes that.
const E4M3_RAISE: f32 = 4096.0;

/// Codes and scales that are drawn, not found by a quantizer.
fn drawn(
    recipe: &Recipe,
    encoding: Encoding,
    rows: usize,
    columns: usize,
    random: &mut Random,
) -> Matrix<'static> {
    let (exact, across) = (recipe.exact, recipe.encoding.across());
    let (kind, mut matrix) =
        (encoding.scale.expect("a quantized format"), Matrix::zeroed(encoding, rows, columns));
    let (levels, has_bias) = (1usize << encoding.bits(), encoding.side_planes() == 2);
    // A zero point may be anywhere, unless the outliers' weights have to be zeros.
    let (has_points, roams) = (encoding.offset == Offset::Point, !recipe.outliers);
    let centred = Encoding { offset: if has_bias { Offset::Middle } else { encoding.offset }, ..encoding };
    let code = |random: &mut Random, divisor: f32| match (exact, encoding.code) {
        (true, Code::Unsigned(_) | Code::Table(_)) => random.below(levels) as u8,
        (true, _) => centred.encode(random.below(25) as f32 / 2.0 - 6.0),
        (false, _) if has_bias && divisor > 1.0 => (levels * 3 / 8) as u8,
        (false, _) => centred.encode(random.normal() * centred.top() / 2.5 / divisor),
    };
    let scale = |random: &mut Random| {
        let size = match (exact, encoding.code) {
            (true, Code::Unsigned(_)) => (1 + random.below(2)) as f32 / (16 * levels) as f32,
            (true, Code::Table(table)) => {
                (1 + random.below(2)) as f32 / 32.0 / f32::from(table.top().next_power_of_two())
            }
            (true, _) => (1 + random.below(2)) as f32 / 128.0,
            (false, _) => (50 + random.below(100)) as f32 * 5e-4 / centred.top(),
        };
        let sign = if has_bias || random.below(2) == 0 { 1.0 } else { -1.0 };
        sign * size * if encoding.has_global() { E4M3_RAISE } else { 1.0 }
    };
    let step = encoding.row_bytes(CHUNK)[1];
    for row in 0..rows {
        let [codes, scales, biases] = matrix.row_mut(row);
        // A channel has scales of its own only where groups run along N.
        let of_code = |column| if across { 1.0 } else { recipe.divisor(row, column) };
        let of_scale = if across { recipe.divisor(row, 0) } else { 1.0 };
        bits::pack(encoding.bits(), &Vec::from_iter((0..columns).map(|i| code(random, of_code(i)))), codes);
        let values = Vec::from_iter((0..columns / encoding.group).map(|_| scale(random) / of_scale));
        for (chunk, values) in values.chunks(CHUNK / encoding.group).enumerate() {
            kind.narrow(values, &mut scales[chunk * step..]);
            if has_bias {
                // The code that stands for zero varies, unless the outliers' weights have to be that code.
                let choices = if recipe.outliers { 1 } else { 2 };
                let bias = |scale: &f32| match (has_points, roams) {
                    (true, true) => random.below(levels + 1) as f32,
                    (true, false) => (levels * 3 / 8) as f32,
                    _ => -scale * (levels * (3 + random.below(choices)) / 8) as f32,
                };
                kind.narrow(&Vec::from_iter(values.iter().map(bias)), &mut biases[chunk * step..]);
            }
        }
    }
    matrix
}

/// Values below 1/8 that a quantizer keeps: each group lies on one grid, and reaches both its ends.
fn grid_values(encoding: Encoding, count: usize, random: &mut Random) -> Vec<f32> {
    let (levels, group) = (1 << encoding.bits().min(8), encoding.group);
    let mut values = Vec::with_capacity(count);
    while values.len() < count {
        let step = [1.0, -1.0, 2.0, -2.0][random.below(4)] / (16 * levels) as f32;
        let zero = (levels / 4 + random.below(levels / 2 + 1)) as f32;
        let mut codes: Vec<_> = (0..group).map(|_| random.below(levels)).collect();
        if group > 1 {
            let place = random.below(group);
            (codes[place], codes[(place + 1) % group]) = (0, levels - 1);
        }
        values.extend(codes.iter().map(|&code| (code as f32 - zero) * step));
    }
    values
}

/// Rows for a quantizer, with NaN and infinities of both signs: a few among zeros and normal values, or nothing else.
pub fn non_finite_rows(random: &mut Random, dtype: DType, columns: usize) -> Vec<f32> {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    let mut rows = Vec::new();
    for special in [&[nan][..], &[-nan], &[inf], &[-inf], &[inf, -inf], &[-nan, inf]] {
        rows.extend((0..columns).map(|column| match column % 29 {
            place if place < special.len() => special[place],
            5 | 6 => 0.0 * random.normal(),
            _ => round(dtype, random.normal()),
        }));
        rows.extend(special.iter().cycle().take(columns));
    }
    rows
}

/// Normal values that `dtype` holds.
pub fn normals(random: &mut Random, dtype: DType, count: usize, deviation: f32) -> Vec<f32> {
    (0..count).map(|_| round(dtype, random.normal() * deviation)).collect()
}

pub fn shuffle<T>(items: &mut [T], random: &mut Random) {
    for end in (1..items.len()).rev() {
        items.swap(end, random.below(end + 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A case with such weights allows no error at all, and a GPU multiplies them as bf16.
    #[test]
    fn exact_weights_with_nested_scales_fit_in_bf16() {
        for encoding in Encoding::all().into_iter().filter(|own| own.scale.is_some_and(Scale::is_nested)) {
            for scales in Scales::ALL {
                let recipe = Recipe { scales, exact: true, ..Recipe::normal(encoding, 48, 4096) };
                let matrix = recipe.distinct().unwrap();
                for weight in (0..matrix.rows()).flat_map(|row| reference::weight_row(&matrix, row)) {
                    assert_eq!(
                        f64::from(round(DType::BF16, weight as f32)),
                        weight,
                        "{encoding}, {scales:?}"
                    );
                }
            }
        }
    }
}
