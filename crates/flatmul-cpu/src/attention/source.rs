//! One head's keys, or its values, as rows of floats.

use flatmul_core::DType;
use flatmul_core::problem::{Attention, Planes};

use super::BLOCK;
use super::pack::BlockRows;
use crate::memory::{bytes_mut, shared};
use crate::sequence::Plane;
use crate::simd::math::{load_floats, store_floats, with_dtype};
use crate::simd::{LANES, LINE, Line, Simd};

/// The place of each key of a block that is to be read.
pub type Places = [Option<[usize; 2]>; BLOCK];

#[derive(Clone, Copy)]
pub struct Source {
    pub elements: Plane,
    groups: Option<[Plane; 2]>,
}

/// # Safety
/// The plane is an input of the launch that is running, and the place is one of its own.
#[inline(always)]
unsafe fn row<'a>(plane: &Plane, place: [usize; 2]) -> &'a [u8] {
    // SAFETY: the caller's conditions.
    unsafe { shared(plane.address(place), 0..plane.row_bytes) }
}

impl Source {
    pub fn of(planes: &Planes, head: usize) -> Self {
        let groups =
            planes.groups.as_ref().map(|groups| groups.each_ref().map(|array| Plane::of(array, head)));
        Self { elements: Plane::of(&planes.elements, head), groups }
    }

    /// Lines that [`Self::rows`] needs for a decoded block.
    pub fn decoded_lines(problem: &Attention) -> usize {
        let bytes = BLOCK * problem.head_size.max(problem.value_size) * problem.dtype.size();
        problem.cache.format.map_or(0, |_| bytes.div_ceil(LINE))
    }

    /// The rows at these places: in the cache itself, or else in `decoded`.
    ///
    /// # Safety
    /// The planes are inputs of the launch that is running, and the places are theirs.
    pub unsafe fn rows<'a, S: Simd>(
        &self,
        s: S,
        problem: &Attention,
        places: &Places,
        decoded: &'a mut [Line],
    ) -> BlockRows<'a> {
        let Some(((bits, group), [scales, biases])) = problem.cache.bits_and_group().zip(self.groups) else {
            // SAFETY: the caller's conditions.
            return std::array::from_fn(|i| {
                places[i].map_or(&[][..], |place| unsafe { row(&self.elements, place) })
            });
        };
        let (dtype, decode) = (problem.dtype, if bits == 4 { decode::<S, 4> } else { decode::<S, 8> });
        let mut targets =
            bytes_mut(decoded).chunks_exact_mut(self.elements.row_bytes * 8 / bits * dtype.size());
        std::array::from_fn(|i| match (places[i], targets.next()) {
            (Some(place), Some(to)) => {
                // SAFETY: the caller's conditions.
                decode(
                    s,
                    dtype,
                    group,
                    [&self.elements, &scales, &biases].map(|plane| unsafe { row(plane, place) }),
                    to,
                );
                &*to
            }
            _ => &[],
        })
    }

    /// Prefetches one row.
    #[inline(always)]
    pub fn request(&self, s: impl Simd, place: [usize; 2]) {
        for offset in (0..self.elements.row_bytes).step_by(LINE) {
            s.prefetch(self.elements.address(place) + offset);
        }
    }
}

fn decode<S: Simd, const BITS: usize>(
    s: S,
    dtype: DType,
    group: usize,
    [codes, scales, biases]: [&[u8]; 3],
    to: &mut [u8],
) {
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                let one = |values: &[u8], index: usize| {
                    let mut line = [[0; LANES]];
                    bytes_mut(&mut line)[..DTYPE.size()]
                        .copy_from_slice(&values[index * DTYPE.size()..][..DTYPE.size()]);
                    s.splat_bits(s.store(load_floats(s, DTYPE, bytes_mut(&mut line), 0))[0])
                };
                for (index, codes) in codes.chunks_exact(group * BITS / 8).enumerate() {
                    let (scale, bias) = (one(scales, index), one(biases, index));
                    for (vector, codes) in codes.chunks_exact(LANES * BITS / 8).enumerate() {
                        let code =
                            |i: usize| u32::from(codes[i * BITS / 8] >> (i * BITS % 8)) & ((1 << BITS) - 1);
                        let values = s.mul_add(s.to_floats(s.load(&std::array::from_fn(code))), scale, bias);
                        store_floats(s, DTYPE, values, to, index * group + vector * LANES);
                    }
                }
            })
        },
    );
}
