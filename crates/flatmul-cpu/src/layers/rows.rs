//! The arithmetic of each layer operation, on one row.

use flatmul_core::{Activation, DType, Pairing};

use crate::simd::math::{abs, exp, load_floats, store_floats, unzip, with_dtype};
use crate::simd::{LANES, Simd};

/// The first element of each vector of a row.
#[inline(always)]
fn vectors(dtype: DType, row: &[u8]) -> impl Iterator<Item = usize> + use<> {
    (0..(row.len() / dtype.size()).div_ceil(LANES)).map(|vector| vector * LANES)
}

/// Without `input`, it works in place.
pub fn rms_norm<S: Simd>(
    s: S,
    dtype: DType,
    input: Option<&[u8]>,
    weight: (DType, &[u8]),
    epsilon: f32,
    y: &mut [u8],
) {
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                let (x, mut largest) = (input.unwrap_or(y), s.splat(epsilon.sqrt()));
                for first in vectors(DTYPE, x) {
                    largest = s.max_integers(largest, abs(s, load_floats(s, DTYPE, x, first)));
                }
                // A power of two brings the row near 1, so that its squares neither overflow nor vanish.
                let exponent = (s.largest_integer(largest) as u32 >> 23).clamp(1, 253);
                let (shrink, mut squares) = (f32::from_bits((254 - exponent) << 23), s.zero());
                for first in vectors(DTYPE, x) {
                    let v = s.mul(load_floats(s, DTYPE, x, first), s.splat(shrink));
                    squares = s.mul_add(v, v, squares);
                }
                let mean = s.sum(squares) / (x.len() / DTYPE.size()) as f32;
                let factor = s.splat((mean + epsilon * shrink * shrink).sqrt().recip());
                for first in vectors(DTYPE, x) {
                    let v = load_floats(s, DTYPE, input.unwrap_or(y), first);
                    let v = s.mul(s.mul(v, s.splat(shrink)), factor);
                    store_floats(s, DTYPE, s.mul(v, load_floats(s, weight.0, weight.1, first)), y, first);
                }
            })
        },
    );
}

/// `heads` gives the rotated elements of each head, and `angles` is one row of the table.
pub fn rope<'a, S: Simd>(
    s: S,
    dtype: DType,
    angles: &[u8],
    pairing: Pairing,
    heads: impl Iterator<Item = &'a mut [u8]>,
) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    s.enter(
        #[inline(always)]
        || {
            for head in heads {
                for first in vectors(DType::F32, cosines) {
                    let angle = [
                        load_floats(s, DType::F32, cosines, first),
                        load_floats(s, DType::F32, sines, first),
                    ];
                    if pairing == Pairing::Halves {
                        let (low, high) = head.split_at_mut(head.len() / 2);
                        let [a, b] = turn(
                            s,
                            [load_floats(s, dtype, low, first), load_floats(s, dtype, high, first)],
                            angle,
                        );
                        store_floats(s, dtype, a, low, first);
                        store_floats(s, dtype, b, high, first);
                    } else {
                        let (low, high) = (2 * first, (2 * first + LANES).min(head.len() / dtype.size()));
                        let mixed = [load_floats(s, dtype, head, low), load_floats(s, dtype, head, high)];
                        let [a, b] = turn(s, unzip(s, mixed), angle);
                        let [a, b] = s.zip(a, b);
                        store_floats(s, dtype, a, head, low);
                        store_floats(s, dtype, b, head, high);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn turn<S: Simd>(s: S, [a, b]: [S::V; 2], [cos, sin]: [S::V; 2]) -> [S::V; 2] {
    [s.sub(s.mul(a, cos), s.mul(b, sin)), s.add(s.mul(b, cos), s.mul(a, sin))]
}

pub fn gate<S: Simd>(s: S, dtype: DType, gate: &[u8], up: &[u8], activation: Activation, y: &mut [u8]) {
    // (1 + tanh(u)) / 2 is the logistic function of 2u, and this is 2 sqrt(2/pi).
    const GELU: f32 = 1.595_769_2;
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                for first in vectors(DTYPE, gate) {
                    let x = load_floats(s, DTYPE, gate, first);
                    let logit = match activation {
                        Activation::Silu => x,
                        _ => s.mul(x, s.mul_add(s.mul(x, x), s.splat(0.044715 * GELU), s.splat(GELU))),
                    };
                    // The exponential of a negative number cannot overflow. A negative float is a negative integer.
                    let (small, one) = (exp::<S, 6>(s, s.or(logit, s.splat(-0.0))), s.splat(1.0));
                    let logistic = s.div(s.select_less(logit, s.zero(), small, one), s.add(one, small));
                    store_floats(
                        s,
                        DTYPE,
                        s.mul(s.mul(x, logistic), load_floats(s, DTYPE, up, first)),
                        y,
                        first,
                    );
                }
            })
        },
    );
}

pub fn add<S: Simd>(s: S, dtype: DType, x: &[u8], y: &mut [u8]) {
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                for first in vectors(DTYPE, x) {
                    let sum = s.add(load_floats(s, DTYPE, y, first), load_floats(s, DTYPE, x, first));
                    store_floats(s, DTYPE, sum, y, first);
                }
            })
        },
    );
}

/// Each term is a row with its weight.
pub fn weighted_sum<'a, S: Simd>(
    s: S,
    dtype: DType,
    terms: impl Iterator<Item = (&'a [u8], f32)> + Clone,
    y: &mut [u8],
) {
    s.enter(
        #[inline(always)]
        || {
            for first in vectors(dtype, y) {
                let mut sum = s.zero();
                for (x, weight) in terms.clone() {
                    sum = s.mul_add(load_floats(s, dtype, x, first), s.splat(weight), sum);
                }
                store_floats(s, dtype, sum, y, first);
            }
        },
    );
}

pub fn convert<S: Simd>(s: S, (from, x): (DType, &[u8]), (to, y): (DType, &mut [u8])) {
    if from == to {
        return y.copy_from_slice(x);
    }
    s.enter(
        #[inline(always)]
        || {
            for first in vectors(from, x) {
                store_floats(s, to, load_floats(s, from, x, first), y, first);
            }
        },
    );
}

/// The first of the largest elements, and its natural-log softmax.
pub fn argmax<S: Simd>(s: S, dtype: DType, x: &[u8]) -> (usize, f32) {
    /// Vectors that are summed in f32 before they join the f64 total.
    const BLOCK: usize = 32;
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                let (count, lanes) =
                    (x.len() / DTYPE.size(), s.load(&std::array::from_fn(|lane| lane as u32)));
                let mut best = (0, f32::NEG_INFINITY);
                let mut total = 0.0;
                for block in (0..count).step_by(BLOCK * LANES) {
                    let mut values = [s.splat(f32::NEG_INFINITY); BLOCK];
                    let mut top = values[0];
                    for (value, first) in values.iter_mut().zip((block..count).step_by(LANES)) {
                        let left = s.splat_bits((count - first) as u32);
                        *value = s.select_less(lanes, left, load_floats(s, DTYPE, x, first), *value);
                        top = s.max(top, *value);
                    }
                    let top = s.largest(top);
                    if top > best.1 {
                        let index =
                            values.iter().flat_map(|&v| s.store(v)).position(|v| f32::from_bits(v) == top);
                        total *= (f64::from(best.1) - f64::from(top)).exp();
                        best = (block + index.unwrap_or(0), top);
                    }
                    let (base, mut sum) = (s.splat(best.1.max(f32::MIN)), s.zero());
                    for value in values {
                        sum = s.add(sum, exp::<S, 6>(s, s.sub(value, base)));
                    }
                    total += f64::from(s.sum(sum));
                }
                (best.0, if best.1.is_finite() { 0.0 - total.ln() as f32 } else { f32::NAN })
            })
        },
    )
}
