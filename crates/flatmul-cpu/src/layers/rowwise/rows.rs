//! Moves elements between the rows of an array and a register.

use std::cell::Cell;
use std::ops::Range;

use flatmul_core::DType;
use flatmul_core::dtype::{narrow, widen};

use super::arithmetic::Lines;
use crate::memory::{exclusive, shared};
use crate::simd::math::{load_floats, store_floats, with_dtype};
use crate::simd::{LANES, Line, Simd};

/// A row of an array in memory.
#[derive(Clone, Copy)]
pub struct Row {
    pub address: usize,
    pub length: usize,
    /// In elements.
    pub step: usize,
    pub dtype: DType,
}

impl Row {
    /// The runs of neighbours among `count` elements from `first` on, as far as the row goes. Each comes with the
    /// places of its elements among those, and of its bytes in the row.
    fn runs(self, first: usize, count: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (count, size) = (count.min(self.length.saturating_sub(first)), self.dtype.size());
        let run = if self.step == 1 { count.max(1) } else { 1 };
        (0..count).step_by(run).map(move |own| {
            let start = (first + own) * self.step * size;
            (own..own + run, start..start + run * size)
        })
    }

    /// The bits, as f32, of `COUNT` elements from `first` on. They are zero past the row's end.
    ///
    /// # Safety
    /// Nothing is writing the row.
    #[inline(never)]
    pub unsafe fn get<const COUNT: usize>(self, first: usize) -> [u32; COUNT] {
        let mut values = [0.0; COUNT];
        for (own, bytes) in self.runs(first, COUNT) {
            // SAFETY: the bytes are the row's.
            widen(self.dtype, unsafe { shared(self.address, bytes) }, &mut values[own]);
        }
        values.map(f32::to_bits)
    }

    /// Writes the elements from `first` on, as far as the row goes.
    ///
    /// # Safety
    /// The caller has the row alone.
    #[inline(never)]
    unsafe fn set(self, first: usize, line: Line) {
        for (own, bytes) in self.runs(first, LANES) {
            // SAFETY: the bytes are the row's.
            narrow(self.dtype, &line.map(f32::from_bits)[own], unsafe { exclusive(self.address, bytes) });
        }
    }
}

/// The elements of each row that a register holds: `vectors` vectors, `distance` apart, from `start` on and below `end`.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub distance: usize,
    /// At most the array's length.
    pub end: usize,
    pub vectors: usize,
}

/// An array's row for each row of a block. Strides count bytes.
pub struct BlockRows<'a> {
    pub first: Row,
    pub stride: usize,
    /// For a table, the index for each row, the count of the table's rows, and their stride.
    pub picks: Option<(&'a [Cell<u32>], usize, usize)>,
}

impl BlockRows<'_> {
    /// A table's missing row has no elements.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Row {
        let address = self.first.address + row * self.stride;
        match self.picks.map(|(picks, count, stride)| (picks[row].get() as usize, count, stride)) {
            None => Row { address, ..self.first },
            Some((pick, count, stride)) if pick < count => {
                Row { address: address + pick * stride, ..self.first }
            }
            Some(_) => Row { length: 0, ..self.first },
        }
    }

    /// How many of a row's vectors lie in memory whole and without gaps. They are the first ones.
    #[inline(always)]
    fn whole_vectors(&self, Span { start, distance, end, vectors }: Span) -> usize {
        let is_cut = start + (vectors - 1) * distance + LANES > end;
        if self.first.step == 1 { vectors - usize::from(is_cut) } else { 0 }
    }

    /// # Safety
    /// Nothing is writing the rows, of which `to` has room for no more than there are.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&self, s: S, span: Span, to: Lines<'_>) {
        let whole = self.whole_vectors(span);
        with_dtype!(DTYPE = self.first.dtype, {
            let (mut index, mut left) = (0, to);
            while let Some((own, rest)) = left.split_at_checked(span.vectors) {
                let (row, mut first) = (self.row(index), span.start);
                let (whole, cut) = own.split_at(if row.length == 0 { 0 } else { whole });
                for to in whole {
                    // SAFETY: the vector is in the row.
                    let bytes =
                        unsafe { shared(row.address + first * DTYPE.size(), 0..LANES * DTYPE.size()) };
                    to.set(s.store(load_floats(s, DTYPE, bytes, 0)));
                    first += span.distance;
                }
                for to in cut {
                    // SAFETY: the caller's condition.
                    to.set(unsafe { row.get(first) });
                    first += span.distance;
                }
                (index, left) = (index + 1, rest);
            }
        });
    }

    /// # Safety
    /// The caller has the rows alone, of which `from` holds no more than there are.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, s: S, span: Span, from: Lines<'_>) {
        let whole = self.whole_vectors(span);
        with_dtype!(DTYPE = self.first.dtype, {
            let (mut row, mut left) = (Row { length: span.end, ..self.first }, from);
            while let Some((own, rest)) = left.split_at_checked(span.vectors) {
                let ((whole, cut), mut first) = (own.split_at(whole), span.start);
                for from in whole {
                    // SAFETY: the vector is in the row.
                    let bytes =
                        unsafe { exclusive(row.address + first * DTYPE.size(), 0..LANES * DTYPE.size()) };
                    store_floats(s, DTYPE, s.load(&from.get()), bytes, 0);
                    first += span.distance;
                }
                for from in cut {
                    // SAFETY: the caller's condition.
                    unsafe { row.set(first, from.get()) };
                    first += span.distance;
                }
                (row.address, left) = (row.address + self.stride, rest);
            }
        });
    }
}
