//! What a softmax knows of the keys so far, and the one rule that joins two such states.
//!
//! A row's state is its weighted sum of values, then a line whose lanes add up to the sum of the weights, then a
//! line that holds the largest score in every lane. Weights are relative to that score.

use flatmul_core::DType;
use libm::{expf, logf};

use crate::simd::math::{exp, store_floats};
use crate::simd::{LANES, Line, Simd};

/// Lines in a state after its values.
pub const EXTRA: usize = 2;

/// The state of no keys, which is the identity of [`fold`]. Its score is finite, so that differences are never NaN.
#[inline(always)]
pub fn clear(state: &mut [Line]) {
    state.fill([0; LANES]);
    state[state.len() - 1] = [f32::MIN.to_bits(); LANES];
}

#[inline(always)]
pub fn fold<S: Simd>(s: S, total: &mut [Line], other: &[Line]) {
    let ([total @ .., score], [other @ .., other_score]) = (total, other) else { return };
    let (a, b) = (s.load(score), s.load(other_score));
    let largest = s.max(a, b);
    let (a, b) = (exp(s, s.sub(a, largest)), exp(s, s.sub(b, largest)));
    *score = s.store(largest);
    for (total, other) in total.iter_mut().zip(other) {
        *total = s.store(s.mul_add(s.load(total), a, s.mul(s.load(other), b)));
    }
}

/// The sum of the weights, and the score that they are relative to.
#[inline(always)]
fn summary<S: Simd>(s: S, state: &[Line]) -> (f32, f32) {
    (s.sum(s.load(&state[state.len() - EXTRA])), f32::from_bits(state[state.len() - 1][0]))
}

/// Without a sink, `sink` is minus infinity.
#[inline(always)]
pub fn log_sum_exp<S: Simd>(s: S, state: &[Line], sink: f32) -> f32 {
    let (weights, score) = summary(s, state);
    let top = score.max(sink);
    top + logf(weights * expf(score - top) + expf(sink - top))
}

/// Divides by the sum of the weights, the sink's included, and applies the values' scale. A row that saw no key is zeros.
#[inline(always)]
pub fn write<S: Simd>(s: S, state: &[Line], sink: f32, scale: f32, dtype: DType, out: &mut [u8]) {
    let (weights, score) = summary(s, state);
    let weights = weights + expf(sink - score);
    let weights = s.splat(if weights == 0.0 { 1.0 } else { weights });
    for (line, first) in state.iter().zip((0..out.len() / dtype.size()).step_by(LANES)) {
        // Hidden keys add zeros, which can change the sign of a zero. Adding one more makes it positive.
        let means = s.div(s.add(s.load(line), s.zero()), weights);
        store_floats(s, dtype, s.mul(means, s.splat(scale)), out, first);
    }
}
