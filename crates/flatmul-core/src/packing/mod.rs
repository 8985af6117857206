//! The description of prepared weights. With the device's, it decides their layout and their arithmetic.

mod magnitudes;

use std::ops::Range;

pub use self::magnitudes::{Extremes, Magnitudes};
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

    /// The codes, scales and biases of some rows, a sibling at a time. Scales that rows share go with the first of them.
    fn planes(&self, rows: Range<usize>) -> impl Iterator<Item = [&'a [u8]; 3]> {
        let (bytes, sharers) = (self.encoding().row_bytes(self.columns()), self.encoding().sharers());
        let first = self.ends.partition_point(|&end| end <= rows.start);
        self.siblings[first..].iter().zip(&self.ends[first..]).map_while(move |(matrix, &end)| {
            let start = end - matrix.rows();
            let own = [rows.start.saturating_sub(start), rows.end.min(end).checked_sub(start)?];
            Some(std::array::from_fn(|i| {
                let [from, to] = own.map(|row| row.div_ceil(sharers[i]) * bytes[i]);
                &matrix.planes()[i][from..to]
            }))
        })
    }

    /// Fills a table with the f32 factor of each row's global scale.
    pub fn write_factors(&self, table: &mut [u8]) {
        for (row, entry) in table.as_chunks_mut().0.iter_mut().enumerate() {
            *entry = self.find(row).map_or(0.0, |(matrix, _)| matrix.global.factor()).to_le_bytes();
        }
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
