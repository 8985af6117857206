//! Activations as integers, with one scale for each group of the weights.
//!
//! A value has one *plane* of int8, or two: `256 * high + low`. In a pass [`in_words`], the two planes have the even and
//! the odd columns as int16. A staged pass holds, for each few columns, each plane of each row; and after all
//! columns, for each group, each row's [`Factors`].

use flatmul_core::DType;
use flatmul_core::format::CHUNK;

use super::Piece;
use crate::layout::{BLOCK, Panels, STEPS};
use crate::simd::math::{abs, load_floats, with_dtype};
use crate::simd::{LANES, Line, Simd};

/// One block of one plane of one row: four int8 for each step.
pub type Steps = [u32; STEPS];

/// A group's scale, and the sum of its integers, as [`factors`] gives them.
pub type Factors = [u32; 2];

/// How the integers of a pass lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// So many columns of a plane together: 32 or 64.
    Bytes(usize),
    /// A block at a time, [`in_words`].
    Words,
}

/// Whether a pass of two planes multiplies words: where it is too tall for bytes, or its codes are too `wide` for narrow sums.
pub const fn takes_words<S: Simd>(rows: usize, wide: bool) -> bool {
    S::WORD_ROWS > 0 && (2 * rows > S::INTEGER_ROWS || S::NARROW_BITS > 0 && wide)
}

/// Whether a pass multiplies words, and not bytes. Both ways give the same exact sums.
pub fn in_words<S: Simd>(panels: &Panels, planes: usize, rows: usize) -> bool {
    planes == 2 && takes_words::<S>(rows, panels.table.is_some() || panels.encoding.bits() > S::NARROW_BITS)
}

/// Two floats; or with a [`Panels::fixed_zero`], the scale of one step of the codes, and the integer from which
/// their sum starts.
#[inline(always)]
pub fn factors(panels: &Panels, scale: f32, sum: i32) -> Factors {
    match panels.fixed_zero {
        Some((step, zero)) => [(scale * step).to_bits(), sum.wrapping_mul(-zero) as u32],
        None => [scale, sum as f32].map(f32::to_bits),
    }
}

/// What is added to an integer so that its second byte is its high plane.
pub const CARRY: u32 = 128;

/// Both planes of 32 integers, which are in the lower halves of the lanes. Without `words`, each has had [`CARRY`] added.
#[inline(always)]
pub fn two_planes<S: Simd>(s: S, words: bool, a: S::V, b: S::V) -> Line {
    let mut low_signs = [0; LANES];
    low_signs[..STEPS].fill(0x8080_8080);
    s.store(if words { s.word_planes(a, b) } else { s.xor(s.byte_planes(a, b), s.load(&low_signs)) })
}

/// Words of integers in a row.
fn integer_words(panels: &Panels, planes: usize) -> usize {
    planes * panels.padded / 4
}

pub fn row_lines(panels: &Panels, planes: usize) -> usize {
    (integer_words(panels, planes) + 2 * panels.padded / panels.encoding.group).div_ceil(LANES)
}

/// The two parts of a staged pass.
#[inline(always)]
pub fn split<'a>(
    panels: &Panels,
    planes: usize,
    rows: usize,
    pass: &'a [Line],
) -> (&'a [Steps], &'a [Factors]) {
    let (integers, factors) = pass.as_flattened().split_at(rows * integer_words(panels, planes));
    (integers.as_chunks().0, factors.as_chunks().0)
}

/// The scale of a group whose largest magnitude is `largest`, and two factors whose product is its inverse.
#[inline(always)]
pub fn scale_for<const PLANES: usize>(largest: f32) -> (f32, [f32; 2]) {
    // The inverse of a tiny scale would overflow, so tiny groups are first raised by 2^64.
    const RAISE: f32 = (1u128 << 64) as f32;
    let (raise, lower) = if largest < 1e-25 { (RAISE, 1.0 / RAISE) } else { (1.0, 1.0) };
    let raised = (largest * raise).max(1e-30);
    let (scale, inverse) = if PLANES == 1 {
        (raised / 127.0, 127.0 / raised)
    } else {
        // A power of two, so that short floats stay exact. The integers reach at most 127 * 256.
        let exponent = ((raised.to_bits() + (1 << 17)) >> 23) - 14;
        (f32::from_bits(exponent << 23), f32::from_bits((254 - exponent) << 23))
    };
    (if largest.is_finite() { scale * lower } else { f32::NAN }, [raise, inverse])
}

/// Stages the row numbered `row` of a piece. `is_int8` says that its integers must fit one plane.
pub fn stage_row<S: Simd, const PLANES: usize>(
    s: S,
    (order, is_int8): (Order, bool),
    panels: &Panels,
    (dtype, x): (DType, &[u8]),
    row: usize,
    piece: &mut Piece,
) {
    let (size, rows, first) = (panels.encoding.group, piece.rows, piece.columns.start);
    let [integers, factors] =
        piece.parts([PLANES * CHUNK / 4, 2 * CHUNK / size].map(|words| (words, panels.padded)));
    let (integers, factors) = (integers.as_chunks_mut::<4>().0, factors.as_chunks_mut().0);
    let (words, together) = match order {
        Order::Bytes(columns) => (false, (columns / LANES).ilog2()),
        Order::Words => (true, (BLOCK / LANES).ilog2()),
    };
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                let x = &x[first * DTYPE.size()..];
                for group in 0..factors.len() / rows {
                    // Past the end of x there are zeros.
                    let lines = group * size / LANES..(group + 1) * size / LANES;
                    let mut largest = s.zero();
                    for line in lines.clone() {
                        largest = s.max_integers(largest, abs(s, load_floats(s, DTYPE, x, line * LANES)));
                    }
                    let largest = f32::from_bits(s.largest_integer(largest) as u32);
                    let (scale, [raise, inverse]) =
                        if is_int8 { scale_for::<1>(largest) } else { scale_for::<2>(largest) };
                    let mut sum = s.zero();
                    for line in lines {
                        let at = ((((line >> together) * rows + row) * PLANES) << together)
                            + line % (1 << together);
                        let raised = s.mul(load_floats(s, DTYPE, x, line * LANES), s.splat(raise));
                        let v = s.to_integers(s.mul(raised, s.splat(inverse)));
                        sum = s.add_integers(sum, v);
                        if PLANES == 1 {
                            integers[at] = s.store_bytes(v);
                            continue;
                        }
                        let v = s.add_integers(v, s.splat_bits(if words { 0 } else { CARRY }));
                        let twice = two_planes(s, words, v, v);
                        (integers[at], integers[at + (1 << together)]) =
                            (twice.as_chunks().0[0], twice.as_chunks().0[2]);
                    }
                    factors[group * rows + row] = self::factors(panels, scale, s.sum_integers(sum));
                }
            })
        },
    );
}
