//! The largest elements of a row, with their softmax.

use flatmul_core::DType;
use flatmul_core::dtype::widen;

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
    let sum: f64 = counted.map(|(_, value)| f64::from((value - top).exp())).sum();
    probabilities.iter_mut().for_each(|value| *value = (*value - top).exp() / sum as f32);
}
