//! Seeded weights and activations. Weights come from the quantizer, so that every format has them.

use std::borrow::Cow;

use flatmul_core::dtype::{narrow, round, to_bytes, to_floats};
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Sum};
use flatmul_core::{DType, Encoding, Format, Matrix, Result};

/// A large matrix repeats this many rows, so that it is quick to make and to multiply in f64. No tile is a
/// multiple of this prime.
pub const DISTINCT_ROWS: usize = 251;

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
    pub seed: u64,
}

impl Recipe {
    /// Normal weights of a typical size.
    pub fn normal(encoding: Encoding, rows: usize, columns: usize) -> Self {
        Self { encoding, rows, columns, scales: Scales::Typical, exact: false, seed: 1 }
    }

    /// The power of two by which a row differs from a typical one.
    pub fn factor(&self, row: usize) -> f32 {
        let (huge, tiny) = if self.encoding.dtype() == DType::F16 { (18, -12) } else { (90, -90) };
        2f32.powi(match self.scales {
            Scales::Typical => 0,
            Scales::Huge => huge,
            Scales::Tiny => tiny,
            Scales::Mixed => [huge, tiny, 0][row % DISTINCT_ROWS % 3],
        })
    }

    /// The rows that the whole matrix repeats.
    pub fn distinct(&self) -> Result<Matrix<'static>> {
        let Self { encoding, columns, .. } = *self;
        let (rows, dtype) = (self.rows.min(DISTINCT_ROWS), encoding.dtype());
        encoding.check_shape(self.rows, columns)?;
        let mut random = Random::new(self.seed);
        let values = match self.exact {
            true => grid_values(encoding, rows * columns, &mut random),
            false => random.normals(rows * columns, 0.02),
        };
        let planes = [to_bytes(dtype, &values).into(), Cow::default(), Cow::default()];
        let dense = Matrix::new(Encoding::new(Format::dense(dtype)?, dtype), rows, columns, planes)?;
        let mut matrix = dense.quantize(encoding.format())?;
        // The quantizer has a smallest scale, so the factor is applied after it.
        for row in (0..rows).filter(|&row| self.factor(row) != 1.0) {
            for plane in matrix.row_mut(row).into_iter().skip(usize::from(encoding.scale.is_some())) {
                let scaled: Vec<_> = to_floats(dtype, plane).iter().map(|v| v * self.factor(row)).collect();
                narrow(dtype, &scaled, plane);
            }
        }
        Ok(matrix)
    }

    /// The whole matrix, from its [`Self::distinct`] rows.
    pub fn repeat(&self, distinct: &Matrix<'_>) -> Result<Matrix<'static>> {
        let (mut planes, row_bytes) = (distinct.planes().into_iter(), self.encoding.row_bytes(self.columns));
        let planes = row_bytes.map(|bytes| {
            let mut plane = planes.next().unwrap_or_default().repeat(self.rows.div_ceil(DISTINCT_ROWS));
            plane.truncate(self.rows * bytes);
            Cow::Owned(plane)
        });
        Matrix::new(self.encoding, self.rows, self.columns, planes)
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

/// Normal values that `dtype` holds.
pub fn normals(random: &mut Random, dtype: DType, count: usize, deviation: f32) -> Vec<f32> {
    (0..count).map(|_| round(dtype, random.normal() * deviation)).collect()
}
