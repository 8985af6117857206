//! A block of keys or of values as f32, in the order that the register tile reads them.
//!
//! A *strip* is `WIDTH` vectors wide. Rows that no query sees are zeros, and are never read.

use super::BLOCK;
use super::elements::{PIECE, with_elements};
use super::source::{Addresses, Cached};
use crate::simd::{Aligned, LANES, LINE, Line, Simd, unroll};

/// Keys in lanes: for each strip of keys, for each element of a head, `WIDTH` lines.
///
/// Words are transposed as they are stored and then widened, so that narrow elements need fewer shuffles.
pub fn keys<S: Simd, const WIDTH: usize>(
    s: S,
    block: &Cached<'_>,
    ahead: Option<&Addresses>,
    to: &mut [[Line; WIDTH]],
) {
    let (length, mut words) = (to.len() * WIDTH * LANES / BLOCK, Aligned([[0; LANES]; LANES]));
    let in_line = LANES * block.elements.in_word();
    for (vector, rows) in block.rows.as_chunks::<LANES>().0.iter().enumerate() {
        let (strip, ahead) =
            (&mut to[vector / WIDTH * length..][..length], ahead.map(|all| &all.as_chunks().0[vector]));
        for (line, to) in strip.chunks_mut(in_line).enumerate() {
            transpose(s, rows, line * LINE, ahead, &mut words.0);
            s.enter(#[inline(always)] || with_elements!(elements = block.elements, {
                let pieces = to.chunks_mut(PIECE).zip(words.0.chunks(PIECE / elements.in_word()));
                for (piece, (to, words)) in (line * in_line / PIECE..).zip(pieces) {
                    let factors = block.factors_of_keys(s, elements, piece, vector);
                    for (to, words) in to.chunks_exact_mut(elements.in_word()).zip(words) {
                        let words = s.load(words);
                        unroll!(i < 8, of 8, {
                            if i < elements.in_word() {
                                to[i][vector % WIDTH] = s.store(elements.of_words(s, words, i, factors));
                            }
                        });
                    }
                }
            }));
        }
    }
}

/// Gives line `i` of `to` word `i` of every row, from byte `first` on, and requests that line of the rows `ahead`.
fn transpose<S: Simd>(
    s: S,
    rows: &[&[u8]; LANES],
    first: usize,
    ahead: Option<&[usize; LANES]>,
    to: &mut [Line; LANES],
) {
    s.enter(
        #[inline(always)]
        || {
            for address in ahead.into_iter().flatten() {
                s.prefetch(address + first);
            }
            let (mut lines, mut short) = ([&[0; LINE]; LANES], false);
            for (line, row) in lines.iter_mut().zip(rows) {
                match row.get(first..first + LINE) {
                    Some(whole) => *line = &whole.as_chunks().0[0],
                    None => short |= row.len() > first,
                }
            }
            let mut padded;
            if short {
                padded = [[0; LINE]; LANES];
                for (to, row) in padded.iter_mut().zip(rows) {
                    copy_start(row.get(first..).unwrap_or_default(), to);
                }
                lines = padded.each_ref();
            }
            s.transpose_rows(&lines, to);
        },
    );
}

/// Half a line is a usual end of a row, and needs no call.
#[inline(always)]
fn copy_start(from: &[u8], to: &mut [u8]) {
    match from.len() {
        32 => to[..32].copy_from_slice(from),
        length => to[..length].copy_from_slice(from),
    }
}

/// Columns in lanes: for each strip of columns, for each key up to `depth`, `WIDTH` lines.
pub fn values<S: Simd, const WIDTH: usize>(
    s: S,
    block: &Cached<'_>,
    (depth, ahead): (usize, Option<&Addresses>),
    to: &mut [[Line; WIDTH]],
) {
    let strips = to.as_chunks_mut::<BLOCK>().0;
    let vectors = strips.len() * WIDTH;
    s.enter(
        #[inline(always)]
        || {
            with_elements!(elements = block.elements, {
                let size = elements.piece_bytes();
                for (key, row) in block.rows.iter().enumerate().take(depth) {
                    if let Some(ahead) = ahead {
                        (0..row.len()).step_by(LINE).for_each(|offset| s.prefetch(ahead[key] + offset));
                    }
                    let mut padded;
                    for piece in 0..vectors.div_ceil(2) {
                        let pair = match row.get(piece * size..(piece + 1) * size) {
                            Some(whole) => {
                                elements.of_piece(s, whole, block.factors_of_key(s, elements, piece, key))
                            }
                            None if row.len() <= piece * size => [s.zero(); 2],
                            None => {
                                padded = [0; 4 * PIECE];
                                copy_start(&row[piece * size..], &mut padded);
                                elements.of_piece(s, &padded[..size], [s.zero(); 2])
                            }
                        };
                        unroll!(half < 2, of 2, {
                            if let Some(strip) = strips.get_mut((2 * piece + half) / WIDTH) {
                                strip[key][(2 * piece + half) % WIDTH] = s.store(pair[half]);
                            }
                        });
                    }
                }
            })
        },
    );
}
