//! The description of prepared weights. With the device's, it decides their layout and their arithmetic.

use crate::dtype::widen;
use crate::format::Code;
use crate::{Encoding, Matrix, Result, ensure, error};

/// Siblings, stacked row on row.
#[derive(Clone, Copy, Debug)]
pub struct Joined<'a>(&'a [&'a Matrix<'a>]);

impl<'a> Joined<'a> {
    /// Refuses siblings that differ in encoding or in K.
    pub fn new(siblings: &'a [&'a Matrix<'a>]) -> Result<Self> {
        let first = siblings.first().ok_or_else(|| error!(Argument, "prepare: there are no weights"))?;
        for other in siblings {
            let (a, b) = (first.encoding(), other.encoding());
            ensure!(a == b, DType, "prepare: siblings must share one format, and these have {a} and {b}");
            let (a, b) = (first.columns(), other.columns());
            ensure!(a == b, Shape, "prepare: siblings must share one K, and these have {a} and {b}");
        }
        let joined = Self(siblings);
        first.encoding().check_shape(joined.rows(), first.columns())?;
        Ok(joined)
    }

    pub fn encoding(&self) -> Encoding {
        self.0[0].encoding()
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(|matrix| matrix.rows()).sum()
    }

    pub fn columns(&self) -> usize {
        self.0[0].columns()
    }

    /// One row's codes, scales and biases; `None` past the last row, where a back end pads.
    pub fn row(&self, mut row: usize) -> Option<[&'a [u8]; 3]> {
        for matrix in self.0 {
            if row < matrix.rows() {
                return Some(matrix.row(row));
            }
            row -= matrix.rows();
        }
        None
    }
}

/// The range of a matrix's values as powers of two, from which a back end picks arithmetic that cannot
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

    pub fn of(joined: Joined<'_>) -> Self {
        let (encoding, columns) = (joined.encoding(), joined.columns());
        // Magnitudes compare as their bits do, with NaN above infinity.
        let magnitude = |value: &f32| value.to_bits() & 0x7FFF_FFFF;
        let (mut weights, mut largest, mut smallest) = (0, 0, u32::MAX);
        let mut meet = |weight: u32, scale: u32| {
            (weights, largest) = (weights.max(weight), largest.max(scale));
            smallest = smallest.min(scale.wrapping_sub(1));
        };
        let (mut scales, mut biases) =
            (vec![0.0; columns / encoding.group], vec![0.0; columns / encoding.group]);
        for planes in (0..).map_while(|row| joined.row(row)) {
            match encoding.code {
                Code::Float(dtype) => {
                    widen(dtype, planes[0], &mut scales);
                    let top = scales.iter().map(magnitude).max().unwrap_or(0);
                    meet(top, top);
                }
                Code::Unsigned(bits) => {
                    widen(encoding.dtype(), planes[1], &mut scales);
                    widen(encoding.dtype(), planes[2], &mut biases);
                    for (scale, bias) in scales.iter().zip(&biases) {
                        let last = ((1 << bits) - 1) as f32 * scale + bias;
                        meet(
                            magnitude(bias).max(magnitude(&last)),
                            magnitude(if *scale == 0.0 { bias } else { scale }),
                        );
                    }
                }
            }
        }
        let above = |bits: u32| (bits >> 23) as i32 - 126;
        let smallest_scale = match smallest.wrapping_add(1) {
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
