//! The description of prepared weights. With the device's, it decides their layout and their arithmetic.

use crate::dtype::widen;
use crate::format::{CHUNK, Code, Scale};
use crate::{Encoding, Matrix, Result, ensure, error};

/// Siblings, stacked row on row.
#[derive(Clone, Debug)]
pub struct Joined<'a> {
    siblings: &'a [Matrix<'a>],
    /// The row after each.
    ends: Vec<usize>,
}

impl<'a> Joined<'a> {
    /// The encoding, N and K of siblings that have these. It refuses those that differ in encoding or in K.
    pub fn shape(siblings: impl Iterator<Item = (Encoding, [usize; 2])>) -> Result<(Encoding, [usize; 2])> {
        let mut siblings = siblings.peekable();
        let &(a, [_, k]) =
            siblings.peek().ok_or_else(|| error!(Argument, "prepare: there are no weights"))?;
        let mut n = 0usize;
        for (b, [rows, columns]) in siblings {
            ensure!(a == b, DType, "prepare: siblings must share one format, and these have {a} and {b}");
            ensure!(
                k == columns,
                Shape,
                "prepare: siblings must share one K, and these have {k} and {columns}"
            );
            n = n.saturating_add(rows);
        }
        a.check_shape(n, k).map(|()| (a, [n, k]))
    }

    pub fn new(siblings: &'a [Matrix<'a>]) -> Result<Self> {
        Self::shape(siblings.iter().map(|matrix| (matrix.encoding(), [matrix.rows(), matrix.columns()])))?;
        let ends = siblings.iter().scan(0, |end, matrix| {
            *end += matrix.rows();
            Some(*end)
        });
        Ok(Self { siblings, ends: ends.collect() })
    }

    pub fn encoding(&self) -> Encoding {
        self.siblings[0].encoding()
    }

    pub fn rows(&self) -> usize {
        self.ends[self.ends.len() - 1]
    }

    pub fn columns(&self) -> usize {
        self.siblings[0].columns()
    }

    /// The sibling that has a row, and the row's place in it; `None` past the last row, where a back end pads.
    fn find(&self, row: usize) -> Option<(&'a Matrix<'a>, usize)> {
        let index = self.ends.partition_point(|&end| end <= row);
        self.siblings.get(index).map(|matrix| (matrix, row + matrix.rows() - self.ends[index]))
    }

    /// One row's codes, scales and biases.
    pub fn row(&self, row: usize) -> Option<[&'a [u8]; 3]> {
        self.find(row).map(|(matrix, row)| matrix.row(row))
    }

    /// Fills a table with the f32 factor of each row's global scale.
    pub fn write_factors(&self, table: &mut [u8]) {
        for (row, entry) in table.as_chunks_mut().0.iter_mut().enumerate() {
            *entry = self.find(row).map_or(0.0, |(matrix, _)| matrix.global.factor()).to_le_bytes();
        }
    }
}

/// The range of a matrix's values as powers of two, before any global scale, from which a back end picks arithmetic that cannot
/// overflow or underflow. Infinities and NaNs count as 2^129.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Magnitudes {
    /// Every weight is below `2^weights` in magnitude.
    pub weights: i32,
    /// Every scale is below `2^largest_scale` in magnitude. A dense row's scale is its largest element, and a
    /// constant group's is its value.
    pub largest_scale: i32,
    /// Every scale is zero or at least `2^smallest_scale` in magnitude.
    pub smallest_scale: i32,
}

impl Magnitudes {
    /// Those of a trained layer, for planning without data.
    pub const TYPICAL: Self = Self { weights: -2, largest_scale: -6, smallest_scale: -9 };

    pub fn of(joined: &Joined<'_>) -> Self {
        let (encoding, columns) = (joined.encoding(), joined.columns());
        // Magnitudes compare as their bits do, with NaN above infinity.
        let magnitude = |value: &f32| value.to_bits() & 0x7FFF_FFFF;
        let (mut weights, mut largest, mut smallest) = (0, 0, u32::MAX);
        let mut meet = |weight: u32, scale: u32| {
            (weights, largest) = (weights.max(weight), largest.max(scale));
            smallest = smallest.min(scale.wrapping_sub(1));
        };
        let (mut sides, steps) = ([[0.0; CHUNK]; 2], encoding.row_bytes(CHUNK));
        for (row, planes) in (0..).map_while(|row| joined.row(row)).enumerate() {
            let chunks = (0..columns).step_by(CHUNK).map(|first| (first / CHUNK, CHUNK.min(columns - first)));
            let Some(kind) = encoding.scale else {
                let top = chunks.flat_map(|(chunk, count)| {
                    widen(encoding.dtype(), &planes[0][chunk * steps[0]..], &mut sides[0][..count]);
                    sides[0][..count].iter().map(magnitude).max()
                });
                let top = top.max().unwrap_or(0);
                meet(top, top);
                continue;
            };
            if matches!(encoding.code, Code::Small(small) if small.any_is_not_finite(planes[0])) {
                meet(f32::NAN.to_bits(), 0);
            }
            for (chunk, count) in chunks
                .filter(|_| row.is_multiple_of(encoding.sharers()[1]))
                .map(|(chunk, count)| (chunk, encoding.scales_in(count)))
            {
                for side in 0..encoding.side_planes() {
                    kind.widen(&planes[1 + side][chunk * steps[1]..], &mut sides[side][..count]);
                }
                for (&scale, bias) in sides[0][..count].iter().zip(&sides[1]) {
                    // E8M0 has no zero, and a group of zeros gets its least value.
                    let scale = if kind == Scale::E8M0 && scale < f32::MIN_POSITIVE { 0.0 } else { scale };
                    let last = encoding.top().max(encoding.zero().into()) * scale + bias;
                    meet(
                        magnitude(bias).max(magnitude(&last)),
                        magnitude(if scale == 0.0 { bias } else { &scale }),
                    );
                }
            }
        }
        Self::of_bits(weights, largest, smallest.wrapping_add(1))
    }

    /// From the bits of three magnitudes: the largest weight, the largest scale, and the least that is not zero, or 0.
    pub fn of_bits(weights: u32, largest: u32, smallest: u32) -> Self {
        let above = |bits: u32| (bits >> 23) as i32 - 126;
        let smallest_scale = match smallest {
            0 => above(largest) - 1,
            bits if bits >> 23 == 0 => -149,
            bits => above(bits) - 1,
        };
        Self { weights: above(weights), largest_scale: above(largest), smallest_scale }
    }
}

/// Prepared weights without their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub encoding: Encoding,
    /// N, over all siblings.
    pub rows: usize,
    /// K.
    pub columns: usize,
    pub magnitudes: Magnitudes,
    /// The pieces of K that are summed apart and then added in order. The back end chooses this once.
    pub segments: usize,
}

/// Some rows of prepared weights: all of them, or one sibling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub packing: Packing,
    /// The first row. It need not lie on a tile's border.
    pub first: usize,
    pub rows: usize,
}

impl Part {
    pub fn whole(packing: Packing) -> Self {
        Self { packing, first: 0, rows: packing.rows }
    }
}
