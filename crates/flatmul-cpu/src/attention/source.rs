//! Finds a block of one head's keys, or of its values, in the cache.

use std::ops::Range;

use flatmul_core::DType;
use flatmul_core::problem::{Attention, Planes};

use super::BLOCK;
use super::block::VECTORS;
use super::elements::{Elements, PIECE, Rounding};
use crate::memory::shared;
use crate::sequence::{Plane, Sequence};
use crate::simd::math::{abs, load_floats, with_dtype};
use crate::simd::{LANES, LINE, Line, Simd, unroll};

/// The address of each row of a block, or 0.
pub type Addresses = [usize; BLOCK];

/// The keys `live` of the block that starts at key `start`. They are not padding.
#[derive(Clone)]
pub struct Wanted<'a> {
    pub sequence: &'a Sequence<'a>,
    pub start: isize,
    pub live: Range<usize>,
}

impl Wanted<'_> {
    #[inline]
    fn addresses(&self, plane: &Plane) -> Addresses {
        let mut addresses = [0; BLOCK];
        self.sequence.locate(
            plane,
            (self.start + self.live.start as isize) as usize,
            &mut addresses[self.live.clone()],
        );
        addresses
    }
}

/// One group's scale for each key of a block, and its bias.
type Factors = [[Line; VECTORS]; 2];

/// A block as it lies in the cache.
pub struct Cached<'a> {
    pub elements: Elements,
    /// Those that are not to be read are empty.
    pub rows: [&'a [u8]; BLOCK],
    factors: &'a [Factors],
    /// A group has two to this power of pieces.
    group_shift: u32,
}

impl Cached<'_> {
    /// A piece's scale and bias for a vector of keys. `elements` is the block's, as a constant.
    #[inline(always)]
    pub fn factors_of_keys<S: Simd>(
        &self,
        s: S,
        elements: Elements,
        piece: usize,
        vector: usize,
    ) -> [S::V; 2] {
        let Elements::Affine(..) = elements else { return [s.zero(); 2] };
        let [scales, biases] = &self.factors[piece >> self.group_shift];
        [s.load(&scales[vector]), s.load(&biases[vector])]
    }

    /// The same for one key, in every lane.
    #[inline(always)]
    pub fn factors_of_key<S: Simd>(&self, s: S, elements: Elements, piece: usize, key: usize) -> [S::V; 2] {
        let Elements::Affine(..) = elements else { return [s.zero(); 2] };
        let [scales, biases] = &self.factors[piece >> self.group_shift];
        [s.splat_bits(scales.as_flattened()[key]), s.splat_bits(biases.as_flattened()[key])]
    }
}

#[derive(Clone, Copy)]
pub struct Source {
    elements: Plane,
    groups: Option<[Plane; 2]>,
}

impl Source {
    pub fn of(planes: &Planes, head: usize) -> Self {
        let groups =
            planes.groups.as_ref().map(|groups| groups.each_ref().map(|array| Plane::of(array, head)));
        Self { elements: Plane::of(&planes.elements, head), groups }
    }

    /// Lines that [`Self::block`] needs for the scales and biases.
    pub fn factor_lines(problem: &Attention) -> usize {
        let length = problem.head_size.max(problem.value_size);
        problem.cache.bits_and_group().map_or(0, |(_, group)| length / group * size_of::<Factors>() / LINE)
    }

    /// The wanted rows. Their scales and biases go to `factors`.
    ///
    /// # Safety
    /// The planes are inputs of the launch that is running, in the sequence's cache.
    #[inline]
    pub unsafe fn block<'a, S: Simd>(
        &self,
        s: S,
        problem: &Attention,
        wanted: &Wanted<'_>,
        factors: &'a mut [Line],
    ) -> Cached<'a> {
        let (mut rows, addresses) = ([&[][..]; BLOCK], wanted.addresses(&self.elements));
        for (row, &address) in rows.iter_mut().zip(&addresses).filter(|&(_, &address)| address != 0) {
            // SAFETY: the caller's conditions.
            *row = unsafe { shared(address, 0..self.elements.row_bytes) };
        }
        let Some(((bits, group), planes)) = problem.cache.bits_and_group().zip(self.groups.as_ref()) else {
            let elements =
                if problem.cache.is_fp8() { Elements::Fp8 } else { Elements::Floats(problem.dtype) };
            return Cached { elements, rows, factors: &[], group_shift: 0 };
        };
        let factors =
            &mut factors.as_chunks_mut().0.as_chunks_mut().0[..planes[0].row_bytes / problem.dtype.size()];
        // SAFETY: the caller's conditions, and a row of each plane has a number for each group.
        let largest = unsafe { read_factors(s, problem.dtype, planes, wanted, factors) };
        let splits = problem.dtype == DType::BF16 && largest <= Rounding::SPLIT_LIMIT;
        let elements =
            Elements::Affine(bits, if splits { Rounding::Split } else { Rounding::To(problem.dtype) });
        Cached { elements, rows, factors, group_shift: (group / PIECE).ilog2() }
    }

    /// Where the wanted rows' elements lie, for prefetching. Scales and biases are few, and are requested at once.
    #[inline]
    pub fn ahead(&self, s: impl Simd, wanted: &Wanted<'_>) -> Addresses {
        for plane in self.groups.iter().flatten() {
            let step = (LINE / plane.row_bytes).clamp(1, LANES);
            wanted.addresses(plane).iter().step_by(step).for_each(|&address| s.prefetch(address));
        }
        wanted.addresses(&self.elements)
    }

    /// Prefetches one row.
    #[inline(always)]
    pub fn request(&self, s: impl Simd, address: usize) {
        for offset in (0..self.elements.row_bytes).step_by(LINE) {
            s.prefetch(address + offset);
        }
    }
}

/// Reads the scales and the biases of the wanted keys, and returns their largest magnitude. Other keys get zeros.
///
/// # Safety
/// As for [`Source::block`]. A row of each plane has a number of type `dtype` for each of `factors`.
unsafe fn read_factors<S: Simd>(
    s: S,
    dtype: DType,
    planes: &[Plane; 2],
    wanted: &Wanted<'_>,
    factors: &mut [Factors],
) -> f32 {
    with_dtype!(
        DTYPE = dtype,
        s.enter(
            #[inline(always)]
            || {
                const SIZE: usize = DTYPE.size();
                let mut largest = s.zero();
                for (side, plane) in planes.iter().enumerate() {
                    let addresses = wanted.addresses(plane);
                    for (group, factors) in factors.iter_mut().enumerate() {
                        let mut numbers = [[0; SIZE]; BLOCK];
                        for (number, &address) in
                            numbers.iter_mut().zip(&addresses).filter(|&(_, &address)| address != 0)
                        {
                            // SAFETY: the caller's conditions.
                            number.copy_from_slice(unsafe {
                                shared(address, group * SIZE..(group + 1) * SIZE)
                            });
                        }
                        unroll!(v < VECTORS, of 4, {
                            let values = load_floats(s, DTYPE, numbers.as_flattened(), v * LANES);
                            largest = s.max_integers(largest, abs(s, values));
                            factors[side][v] = s.store(values);
                        });
                    }
                }
                f32::from_bits(s.largest_integer(largest) as u32)
            }
        )
    )
}
