//! What is built from an instruction set's operations: conversions, the exponential and a transposition.

use flatmul_core::DType;

use super::{LANES, LINE, Simd, unroll};
use crate::memory::bytes_mut;

#[inline(always)]
pub fn load_bf16<S: Simd>(s: S, bytes: &[u8; 32]) -> S::V {
    s.shift_left(s.load_halves(bytes), 16)
}

/// Sixteen floats of type `dtype` from the start of `bytes`.
#[inline(always)]
fn load_whole<S: Simd>(s: S, dtype: DType, bytes: &[u8]) -> Option<S::V> {
    Some(match dtype {
        DType::BF16 => load_bf16(s, bytes.first_chunk()?),
        DType::F16 => s.load_f16(bytes.first_chunk()?),
        _ => {
            let mut line = [[0; LANES]];
            bytes_mut(&mut line).copy_from_slice(bytes.first_chunk::<LINE>()?);
            s.load(&line[0])
        }
    })
}

/// The elements of `row` from number `first` on, as f32. Lanes past its end are zero.
#[inline(always)]
pub fn load_floats<S: Simd>(s: S, dtype: DType, row: &[u8], first: usize) -> S::V {
    let bytes = row.get(first * dtype.size()..).unwrap_or_default();
    if let Some(v) = load_whole(s, dtype, bytes) {
        return v;
    }
    load_whole(s, dtype, &padded(bytes)).unwrap_or(s.zero())
}

/// Evaluates `$body` with the constant `$name` equal to the float type `$dtype`.
macro_rules! with_dtype {
    ($name:ident = $dtype:expr, $body:expr) => {
        with_dtype!(@ $name, $dtype, $body, BF16 F16 F32)
    };
    (@ $name:ident, $dtype:expr, $body:expr, $($variant:ident)*) => {
        match $dtype {
            $(flatmul_core::DType::$variant => {
                const $name: flatmul_core::DType = flatmul_core::DType::$variant;
                $body
            })*
            dtype => unreachable!("{dtype} is not a float"),
        }
    };
}
pub(crate) use with_dtype;

#[cold]
fn padded(bytes: &[u8]) -> [u8; LINE] {
    let mut padded = [0; LINE];
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

/// Rounds to `dtype`, into the elements of `row` from number `first` on. Lanes past its end are dropped.
#[inline(always)]
pub fn store_floats<S: Simd>(s: S, dtype: DType, v: S::V, row: &mut [u8], first: usize) {
    let bytes = &mut row[first * dtype.size()..];
    match dtype {
        DType::BF16 => put(&s.store_halves(round_to_bf16(s, v)), bytes),
        DType::F16 => put(&s.store_f16(v), bytes),
        _ => put(bytes_mut(&mut [s.store(v)]), bytes),
    }
}

#[inline(always)]
fn put(from: &[u8], to: &mut [u8]) {
    #[cold]
    #[inline(never)]
    fn put_part(from: &[u8], to: &mut [u8]) {
        to.copy_from_slice(&from[..to.len()]);
    }
    match to.get_mut(..from.len()) {
        Some(to) => to.copy_from_slice(from),
        None => put_part(from, to),
    }
}

/// The bits of the nearest bf16, ties to even. A NaN stays one.
#[inline(always)]
fn round_to_bf16<S: Simd>(s: S, v: S::V) -> S::V {
    let odd = s.and(s.shift_right(v, 16), s.splat_bits(1));
    let rounded = s.add_integers(v, s.add_integers(odd, s.splat_bits(0x7FFF)));
    let quiet = s.or(v, s.splat_bits(0x0040_0000));
    s.shift_right(s.select_less(s.splat(f32::INFINITY), abs(s, v), quiet, rounded), 16)
}

/// The nearest numbers of type `dtype`, ties to even, as f32.
#[inline(always)]
pub fn round_to<S: Simd>(s: S, dtype: DType, v: S::V) -> S::V {
    match dtype {
        DType::BF16 => s.shift_left(round_to_bf16(s, v), 16),
        DType::F16 => s.load_f16(&s.store_f16(v)),
        _ => v,
    }
}

/// Magnitudes. As integers they keep their order, with NaN above infinity.
#[inline(always)]
pub fn abs<S: Simd>(s: S, v: S::V) -> S::V {
    s.and(v, s.splat_bits(0x7FFF_FFFF))
}

/// `e^x` for `x` up to 89, by a Taylor polynomial, within 3e-7.
///
/// It is exactly 1 at 0, zero from -87.7 down, infinite from 88.4 up, and NaN at NaN.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::V) -> S::V {
    const FACTORIALS: [f32; 6] = [1.0, 1.0, 2.0, 6.0, 24.0, 120.0];
    // 1.5 * 2^23 rounds to an integer in the low bits, and 127 makes that a biased exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // The first part of ln 2 is short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let x = s.max(s.splat(-88.0), x);
    let biased = s.mul_add(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER));
    let twos = s.sub(biased, s.splat(ROUNDER));
    let rest = s.mul_add(twos, s.splat(-LN_2[1]), s.mul_add(twos, s.splat(-LN_2[0]), x));
    let mut sum = s.splat(1.0 / 720.0);
    for factorial in FACTORIALS.iter().rev() {
        sum = s.mul_add(sum, rest, s.splat(1.0 / factorial));
    }
    s.mul(sum, s.shift_left(biased, 23))
}

/// The hyperbolic tangent, within a relative 1e-6.
#[inline(always)]
pub fn tanh<S: Simd>(s: S, x: S::V) -> S::V {
    let (size, square, one) = (abs(s, x), s.mul(x, x), s.splat(1.0));
    // Near zero the quotient would cancel, so the Taylor series takes over.
    let mut series = s.splat(62.0 / 2835.0);
    for coefficient in [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = s.mul_add(series, square, s.splat(coefficient));
    }
    let power = exp(s, s.mul(size, s.splat(-2.0)));
    let far = s.or(s.div(s.sub(one, power), s.add(one, power)), s.and(x, s.splat(-0.0)));
    s.select_less(size, s.splat(0.25), s.mul(x, series), far)
}

/// Exchanges the rows and columns of 16 by 16 lanes.
#[inline(always)]
pub fn transpose<S: Simd>(s: S, mut rows: [S::V; LANES]) -> [S::V; LANES] {
    unroll!(_round < 4, of 4, {
        let before = rows;
        unroll!(i < 8, of 8, {
            [rows[2 * i], rows[2 * i + 1]] = s.zip(before[i], before[i + 8]);
        });
    });
    rows
}
