//! Queries, keys and values in the order that the register tile reads them.
//!
//! A *word* is one f32, or two neighbouring bf16. A *strip* is `WIDTH` vectors wide. Rows that no query sees are
//! zeros, and are never read.

use flatmul_core::DType;

use super::BLOCK;
use super::source::Addresses;
use crate::simd::math::{load_floats, transpose, with_dtype};
use crate::simd::product::{Product, Vector};
use crate::simd::{LANES, LINE, Line, Simd};

/// The rows of one block of keys or values. Those that are not to be read are empty.
pub type BlockRows<'a> = [&'a [u8]; BLOCK];

/// Sixteen words of a row.
#[inline(always)]
pub fn load_words<P: Product>(p: P, dtype: DType, row: &[u8], line: usize) -> Vector<P> {
    load_floats(p.simd(), if P::PAIRS { DType::F32 } else { dtype }, row, line * LANES)
}

/// Requests a line of one row of the next block.
#[inline(always)]
fn request<S: Simd>(s: S, ahead: Option<&Addresses>, row: usize, offset: usize) {
    if let Some(ahead) = ahead
        && offset.is_multiple_of(LINE)
    {
        s.prefetch(ahead[row % BLOCK] + offset);
    }
}

/// Keys in lanes: for each strip of keys, for each word of a head, `WIDTH` lines.
pub fn keys<P: Product, const WIDTH: usize>(
    p: P,
    dtype: DType,
    rows: &BlockRows<'_>,
    ahead: Option<&Addresses>,
    to: &mut [[Line; WIDTH]],
) {
    let (s, words) = (p.simd(), to.len() * WIDTH * LANES / BLOCK);
    p.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = if P::PAIRS { DType::F32 } else { dtype }, {
                for (vector, rows) in rows.as_chunks::<LANES>().0.iter().enumerate() {
                    let strip = to[vector / WIDTH * words..][..words].as_chunks_mut::<LANES>().0;
                    let used = rows.iter().any(|row| !row.is_empty());
                    for (line, to) in strip.iter_mut().enumerate() {
                        let mut square = [s.zero(); LANES];
                        if used {
                            for (i, (v, row)) in square.iter_mut().zip(rows).enumerate() {
                                request(s, ahead, vector * LANES + i, line * LANES * DTYPE.size());
                                *v = load_floats(s, DTYPE, row, line * LANES);
                            }
                            square = transpose(s, square);
                        }
                        // An iterator that owned the array would move each vector through unaligned temporaries.
                        for (to, &v) in to.iter_mut().zip(&square) {
                            to[vector % WIDTH] = s.store(v);
                        }
                    }
                }
            })
        },
    );
}

/// Columns in lanes: for each strip of columns, for each word of keys up to `depth`, `WIDTH` lines.
pub fn values<P: Product, const WIDTH: usize>(
    p: P,
    dtype: DType,
    rows: &BlockRows<'_>,
    (depth, ahead): (usize, Option<&Addresses>),
    to: &mut [[Line; WIDTH]],
) {
    let (s, words) = (p.simd(), if P::PAIRS { BLOCK / 2 } else { BLOCK });
    p.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = if P::PAIRS { DType::BF16 } else { dtype }, {
                for word in 0..depth {
                    for (strip, to) in to.chunks_exact_mut(words).enumerate() {
                        for (v, to) in to[word].iter_mut().enumerate() {
                            let first = (strip * WIDTH + v) * LANES;
                            let key = if P::PAIRS { 2 * word } else { word };
                            request(s, ahead, key, first * DTYPE.size());
                            let mut packed = load_floats(s, DTYPE, rows[key], first);
                            if P::PAIRS {
                                let row = rows[key + 1];
                                request(s, ahead, key + 1, first * DTYPE.size());
                                packed = s.or(s.shift_right(packed, 16), load_floats(s, DTYPE, row, first));
                            }
                            *to = s.store(packed);
                        }
                    }
                }
            })
        },
    );
}
