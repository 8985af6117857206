//! Activations that are too large to share a scale with their neighbours.
//!
//! At `High`, a group's integers have 15 bits below its largest element. One huge element would leave the others few
//! bits, and the result may rest on those others, since models give such channels tiny weights. So a row's *outliers*
//! are listed and staged as zeros. Their products are made in f32, one column of weights at a time, and join the totals
//! last. Which elements are outliers follows from the row alone, so its bits do not depend on the batch.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use flatmul_core::dtype::{narrow, widen};
use flatmul_core::format::CHUNK;
use flatmul_core::options::error_ceiling;
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Precision};

use super::{Panel, Totals};
use crate::layout::{BLOCK, PANEL, TILES, decode_column};
use crate::memory::{exclusive, shared};
use crate::simd::{LANES, Simd, unroll};

/// One in this many of a row's elements, zeros aside, reach its *level*. So fewer than that can be outliers.
const ONE_IN: usize = 4;

/// An outlier is larger than its row's level times this, times the ceiling: 16 levels for f16, and 128 for other types.
///
/// Rounding to a group's integers errs by at most `2^-14 / sqrt(12)` of its largest element, as a root mean square, and
/// the level of normal data is 1.15 deviations. So with an element just short of an outlier in every group, and no
/// weight to meet it, the error is 0.65 of the ceiling.
const LEVELS_PER_CEILING: f64 = 32_000.0;

/// Elements whose count fits in a u16.
const COUNTED_TOGETHER: usize = 1 << 15;

/// An outlier's column, and the bits of its value as an f32. A list starts with an entry that has its length.
type Entry = [u32; 2];

/// The sizes of a part of the scratch. It has a list for each staged row, and then room for one row for each worker.
#[derive(Clone, Copy)]
pub struct Outliers {
    dtype: DType,
    rows: usize,
    workers: usize,
    list_entries: usize,
    row_bytes: usize,
}

impl Outliers {
    pub fn new(problem: &Matmul, rows: usize, workers: usize) -> Self {
        let (dtype, k) = (problem.dtype, problem.k());
        Self { dtype, rows, workers, list_entries: 1 + k / ONE_IN, row_bytes: k * dtype.size() }
    }

    fn list_bytes(&self) -> usize {
        self.list_entries * size_of::<Entry>()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.rows * self.list_bytes() + self.workers * self.row_bytes
    }

    /// Lists the outliers of `x`, which is staged as number `row`, and says whether it has any.
    ///
    /// # Safety
    /// There are [`Self::scratch_bytes`] at `scratch`, aligned for an [`Entry`]. Nothing else reaches the list of this row.
    pub unsafe fn list<S: Simd>(&self, s: S, (scratch, row): (usize, usize), x: &[u8]) -> bool {
        assert!(row < self.rows);
        // SAFETY: the caller's conditions.
        let list = unsafe { exclusive(scratch + row * self.list_bytes(), 0..self.list_entries) };
        let length = match self.dtype {
            DType::F32 => Row::<S, 4>::new(s, self.dtype, x).list(&mut list[1..]),
            _ => Row::<S, 2>::new(s, self.dtype, x).list(&mut list[1..]),
        };
        list[0] = [length as u32, 0];
        length > 0
    }

    /// A row's outliers, in the order of their columns.
    ///
    /// # Safety
    /// [`Self::list`] has listed the row in `scratch`, and nothing writes that list.
    unsafe fn listed<'a>(&self, (scratch, row): (usize, usize)) -> &'a [Entry] {
        // SAFETY: the caller's condition.
        let list = unsafe { shared::<Entry>(scratch + row * self.list_bytes(), 0..self.list_entries) };
        &list[1..][..list[0][0] as usize]
    }

    /// A row whose `columns` are those of `x`, with zeros in place of the outliers.
    ///
    /// # Safety
    /// As for [`Self::listed`]. Nothing else reaches the room of this worker while the result lives.
    pub unsafe fn without<'a>(
        &self,
        (scratch, row): (usize, usize),
        worker: usize,
        x: &'a [u8],
        columns: &Range<usize>,
    ) -> &'a [u8] {
        // SAFETY: the caller's condition.
        let (listed, size) = (unsafe { self.listed((scratch, row)) }, self.dtype.size());
        let [first, end] =
            [columns.start, columns.end].map(|at| listed.partition_point(|entry| (entry[0] as usize) < at));
        if first == end {
            return x;
        }
        assert!(worker < self.workers);
        // SAFETY: the caller's condition.
        let rest = unsafe {
            exclusive(scratch + self.rows * self.list_bytes() + worker * self.row_bytes, 0..self.row_bytes)
        };
        let own = columns.start * size..x.len().min(columns.end * size);
        rest[own.clone()].copy_from_slice(&x[own]);
        listed[first..end].iter().for_each(|entry| rest[entry[0] as usize * size..][..size].fill(0));
        rest
    }

    /// Adds the products of the outliers to the totals of the rows from number `first` on, with panel `own` of a task.
    ///
    /// # Safety
    /// [`Self::list`] has listed those rows in `scratch`, and nothing writes there.
    #[inline(never)]
    pub unsafe fn add_products<S: Simd>(
        &self,
        s: S,
        (scratch, first): (usize, usize),
        weights: &Panel<'_>,
        own: usize,
        totals: &mut [Totals],
    ) {
        for (row, totals) in (first..).zip(totals) {
            // SAFETY: the caller's condition.
            if let listed @ [_, ..] = unsafe { self.listed((scratch, row)) } {
                add_columns(s, weights, own, listed, totals);
            }
        }
    }
}

/// A row of x, whose elements have `SIZE` bytes.
///
/// Elements are compared by their *keys*: their upper 16 bits without the sign, which as integers have the order of
/// their magnitudes. The compiler vectorizes the loops over those.
#[derive(Clone, Copy)]
struct Row<'a, S, const SIZE: usize> {
    s: S,
    dtype: DType,
    elements: &'a [[u8; SIZE]],
}

impl<'a, S: Simd, const SIZE: usize> Row<'a, S, SIZE> {
    fn new(s: S, dtype: DType, x: &'a [u8]) -> Self {
        Self { s, dtype, elements: x.as_chunks().0 }
    }

    #[inline(always)]
    fn key(element: &[u8; SIZE]) -> u16 {
        u16::from_le_bytes([element[SIZE - 2], element[SIZE - 1]]) & 0x7FFF
    }

    /// The type of which a key is a value.
    fn key_type(self) -> DType {
        if self.dtype == DType::F16 { DType::F16 } else { DType::BF16 }
    }

    fn key_near(self, magnitude: f32) -> u16 {
        let mut bytes = [0; 2];
        narrow(self.key_type(), &[magnitude], &mut bytes);
        u16::from_le_bytes(bytes)
    }

    #[inline(always)]
    fn largest_key(elements: &[[u8; SIZE]]) -> u16 {
        elements.iter().fold(0, |largest, element| largest.max(Self::key(element)))
    }

    fn count_above(self, magnitude: f32) -> usize {
        let key = self.key_near(magnitude);
        self.s.enter(
            #[inline(always)]
            || {
                let mut total = 0;
                for some in self.elements.chunks(COUNTED_TOGETHER) {
                    let mut count = 0u16;
                    for element in some {
                        count = count.wrapping_add(u16::from(Self::key(element) > key));
                    }
                    total += usize::from(count);
                }
                total
            },
        )
    }

    /// The key above which an element is an outlier, if any is. A row that is not finite has no finite product to save.
    fn limit(self) -> Option<u16> {
        let largest = self.s.enter(
            #[inline(always)]
            || Self::largest_key(self.elements),
        );
        let reach = (LEVELS_PER_CEILING * error_ceiling(Precision::High, self.dtype)) as f32;
        let mut level = value_of(self.key_type(), &largest.to_le_bytes()) / reach;
        let mut above = self.count_above(level);
        if ONE_IN * above >= self.elements.len() || !level.is_finite() {
            return None;
        }
        // The search ends at the latest when the level's key is zero.
        let (nonzero, mut limit) = (self.count_above(0.0), None);
        while ONE_IN * above < nonzero {
            level *= FRAC_1_SQRT_2;
            (above, limit) = (self.count_above(level), Some(level * reach));
        }
        limit.map(|limit| self.key_near(limit))
    }

    /// Lists the outliers and returns their count.
    fn list(self, list: &mut [Entry]) -> usize {
        let Some(limit) = self.limit() else { return 0 };
        self.s.enter(
            #[inline(always)]
            || {
                let mut length = 0;
                for (index, block) in self.elements.chunks(BLOCK).enumerate() {
                    if block.first_chunk::<BLOCK>().is_some_and(|whole| Self::largest_key(whole) <= limit) {
                        continue;
                    }
                    for (column, element) in (index * BLOCK..).zip(block) {
                        if Self::key(element) > limit {
                            list[length] = [column as u32, value_of(self.dtype, element).to_bits()];
                            length += 1;
                        }
                    }
                }
                length
            },
        )
    }
}

fn value_of(dtype: DType, bytes: &[u8]) -> f32 {
    let mut value = [0.0];
    widen(dtype, bytes, &mut value);
    value[0]
}

/// Adds each outlier times its column of panel `own` of a task.
fn add_columns<S: Simd>(s: S, weights: &Panel<'_>, own: usize, outliers: &[Entry], totals: &mut Totals) {
    let &Panel { panels, index, lines, tail, .. } = weights;
    let (encoding, bits) = (panels.encoding, panels.encoding.bits());
    // Spans and groups are powers of two.
    let (span_shift, group_shift) = (panels.span.ilog2(), encoding.group.ilog2());
    let mut sides = encoding.across().then_some([[[0; LANES]; CHUNK / LANES]; 2]);
    s.enter(
        #[inline(always)]
        || {
            for &[column, x] in outliers {
                let (column, within) = (column as usize, column as usize & (panels.span - 1));
                let span = &lines[own * panels.lines + (column >> span_shift) * panels.span_lines..];
                if let Some(sides) = &mut sides {
                    panels.column_factors(s, tail, index * PANEL, column - within, sides);
                }
                unroll!(tile < TILES, of 2, {
                    let [scale, bias] = match &sides {
                        Some([scales, biases]) => {
                            [s.splat_bits(scales.as_flattened()[within]), s.splat_bits(biases.as_flattened()[within])]
                        }
                        None => panels.factors(s, bits, span, within >> group_shift, tile),
                    };
                    let block = &span[panels.header + (within / BLOCK * TILES + tile) * bits..][..bits];
                    let codes = decode_column(s, block, within % BLOCK);
                    let codes = if let Some(table) = panels.table { table.look_up(s, codes) } else { codes };
                    let codes = s.float_of_byte::<8>(codes);
                    // The bias may cancel almost all of `code * scale`. With the scale in two halves, each product is
                    // exact even where a multiply-add is not fused.
                    let upper = s.and(scale, s.splat_bits(0xFFFF_F000));
                    let weight = s.mul_add(codes, s.sub(scale, upper), s.mul_add(codes, upper, bias));
                    totals[tile] = s.store(s.mul_add(weight, s.splat_bits(x), s.load(&totals[tile])));
                });
            }
        },
    );
}
