//! The largest elements of a row, with their softmax.

use flatmul_core::DType;
use flatmul_core::dtype::widen;

use crate::simd::math::{exp, load_floats, with_dtype};
use crate::simd::{LANES, Simd};

/// The elements of a row, each with a rank that no other has: the larger ranks higher, and then the earlier.
fn ranked(dtype: DType, x: &[u8]) -> impl Iterator<Item = (u64, f32)> {
    x.chunks(dtype.size()).zip(0u32..).map(move |(bytes, index)| {
        let mut value = [0.0];
        widen(dtype, bytes, &mut value);
        // Adding zero makes the two zeros one.
        let bits = if value[0].is_nan() { 0x7FC0_0000 } else { (value[0] + 0.0).to_bits() };
        let order = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
        (u64::from(order) << 32 | u64::from(!index), value[0])
    })
}

pub fn top_k(dtype: DType, x: &[u8], renormalize: bool, indices: &mut [u32], probabilities: &mut [f32]) {
    let mut last = u64::MAX;
    for (index, value) in indices.iter_mut().zip(&mut *probabilities) {
        let next = ranked(dtype, x).filter(|&(rank, _)| rank < last).max_by_key(|&(rank, _)| rank);
        (last, *value) = next.expect("the row has as many elements as are wanted");
        *index = !last as u32;
    }
    let (top, least) = (probabilities[0], if renormalize { last } else { 0 });
    let counted = ranked(dtype, x).filter(|&(rank, _)| rank >= least);
    let sum: f64 = counted.map(|(_, value)| f64::from(libm::expf(value - top))).sum();
    probabilities.iter_mut().for_each(|value| *value = libm::expf(*value - top) / sum as f32);
}

/// The first of the largest elements, and its natural-log softmax.
pub fn argmax<S: Simd>(s: S, dtype: DType, x: &[u8]) -> (usize, f32) {
    /// Vectors that are summed in f32 before they join the f64 total.
    const BLOCK: usize = 32;
    s.enter(
        #[inline(always)]
        || {
            let (count, lanes) = (x.len() / dtype.size(), s.load(&std::array::from_fn(|lane| lane as u32)));
            let mut best = (0, f32::NEG_INFINITY);
            let mut total = 0.0;
            for block in (0..count).step_by(BLOCK * LANES) {
                let mut values = [s.splat(f32::NEG_INFINITY); BLOCK];
                let mut top = values[0];
                with_dtype!(DTYPE = dtype, {
                    for (value, first) in values.iter_mut().zip((block..count).step_by(LANES)) {
                        let left = s.splat_bits((count - first) as u32);
                        *value = s.select_less(lanes, left, load_floats(s, DTYPE, x, first), *value);
                        top = s.max(top, *value);
                    }
                });
                let top = s.largest(top);
                if top > best.1 {
                    let index =
                        values.iter().flat_map(|&v| s.store(v)).position(|v| f32::from_bits(v) == top);
                    total *= libm::exp(f64::from(best.1) - f64::from(top));
                    best = (block + index.unwrap_or(0), top);
                }
                let (base, mut sum) = (s.splat(best.1.max(f32::MIN)), s.zero());
                for value in values {
                    sum = s.add(sum, exp(s, s.sub(value, base)));
                }
                total += f64::from(s.sum(sum));
            }
            (best.0, if best.1.is_finite() { 0.0 - libm::log(total) as f32 } else { f32::NAN })
        },
    )
}
