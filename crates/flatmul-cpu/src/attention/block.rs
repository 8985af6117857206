//! One step of the online softmax: one block of keys, for one register tile of rows.

use super::BLOCK;
use super::state::EXTRA;
use crate::simd::math::{abs, exp, tanh};
use crate::simd::product::tile;
use crate::simd::{LANES, Line, MAX_ROWS, Simd, unroll, with_rows};

/// Vectors of scores in a block.
pub const VECTORS: usize = BLOCK / LANES;

/// Lines of a row: its scores, which become its weights; the sums of those; and the factor of its old state.
pub const SCORE_LINES: usize = VECTORS + 2;

pub const fn tile_rows<S: Simd>() -> usize {
    S::FLOAT_ROWS / S::WIDTH
}

/// Vectors side by side in a register tile.
pub const fn tile_width<S: Simd>() -> usize {
    S::WIDTH * S::WIDTH
}

/// The products of each row of `queries` with a block of packed keys.
pub fn score<S: Simd, const WIDTH: usize>(
    s: S,
    queries: &[Line],
    keys: &[[Line; WIDTH]],
    scores: &mut [[Line; SCORE_LINES]],
) {
    let words = keys.len() * WIDTH / VECTORS;
    with_rows!(ROWS = scores.len(), up to tile_rows::<S>(), s.enter(#[inline(always)] || {
        for strip in 0..VECTORS / WIDTH {
            let sums = tile::<S, ROWS, WIDTH>(s, queries.as_flattened(), words, &keys[strip * words..][..words], || ());
            unroll!(r < ROWS, of 12, {
                unroll!(v < WIDTH, of 4, {
                    scores[r][strip * WIDTH + v] = s.store(sums[r][v]);
                });
            });
        }
    }));
}

/// What makes one row's products with a block into its scores.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    pub scale: f32,
    pub cap: Option<f32>,
    pub biases: Option<&'a [Line; VECTORS]>,
    /// A bit for each key that the row sees.
    pub seen: u64,
}

/// Turns one row's products into weights. `largest` is its running score.
#[inline(always)]
pub fn weigh<S: Simd>(
    s: S,
    Scoring { scale, cap, biases, seen }: Scoring<'_>,
    largest: &mut Line,
    row: &mut [Line; SCORE_LINES],
) {
    let mut scores = [s.zero(); VECTORS];
    unroll!(v < VECTORS, of 4, {
        scores[v] = s.mul(s.load(&row[v]), s.splat(scale));
    });
    if let Some(cap) = cap {
        unroll!(v < VECTORS, of 4, {
            scores[v] = s.mul(tanh(s, s.mul(scores[v], s.splat(cap.recip()))), s.splat(cap));
        });
    }
    if let Some(biases) = biases {
        unroll!(v < VECTORS, of 4, {
            scores[v] = s.add(scores[v], s.load(&biases[v]));
        });
    }
    if seen != u64::MAX {
        let lane_bits = s.load(&std::array::from_fn(|lane| 1 << lane));
        unroll!(v < VECTORS, of 4, {
            let own = s.and(s.splat_bits((seen >> (v * LANES)) as u32), lane_bits);
            scores[v] = s.select_less(s.zero(), own, scores[v], s.splat(f32::NEG_INFINITY));
        });
    }
    let before = s.load(largest);
    let top = s.max(s.max(scores[0], scores[1]), s.max(scores[2], scores[3]));
    let after = s.max(s.splat(s.largest(top)), before);
    *largest = s.store(after);
    unroll!(v < VECTORS, of 4, {
        scores[v] = exp(s, s.sub(scores[v], after));
        row[v] = s.store(scores[v]);
    });
    let sum = s.add(s.add(scores[0], scores[1]), s.add(scores[2], scores[3]));
    (row[VECTORS], row[VECTORS + 1]) = (s.store(sum), s.store(exp(s, s.sub(before, after))));
}

/// Scales each row's state, and adds its weights' products with the first `depth` keys of the packed values.
/// `seen` has for each row a bit for each key that it sees.
pub fn gather<S: Simd, const WIDTH: usize>(
    s: S,
    (weights, seen): (&[[Line; SCORE_LINES]], &[u64]),
    (values, depth): (&[[Line; WIDTH]], usize),
    states: &mut [Line],
) {
    let lines = values.len() / BLOCK * WIDTH + EXTRA;
    let hides = seen.iter().any(|&bits| bits != u64::MAX);
    with_rows!(ROWS = weights.len(), up to tile_rows::<S>(), s.enter(#[inline(always)] || {
        let all = weights.as_flattened().as_flattened();
        for (strip, values) in values.chunks_exact(BLOCK).enumerate() {
            let sums: [_; MAX_ROWS] = tile::<S, ROWS, WIDTH>(s, all, SCORE_LINES * LANES, &values[..depth], || ());
            // A hidden key has a weight of zero, which does not cancel an infinity or a NaN. Such a value shows in the
            // sums of every row, so it is enough to look at the first.
            if hides {
                let mut largest = s.zero();
                unroll!(v < WIDTH, of 4, {
                    largest = s.max_integers(largest, abs(s, sums[0][v]));
                });
                if s.largest_integer(largest) >= f32::INFINITY.to_bits() as i32 {
                    gather_seen(s, (weights, seen), &values[..depth], &mut states[strip * WIDTH..], lines);
                    continue;
                }
            }
            unroll!(r < ROWS, of 12, {
                let factor = s.load(&weights[r][VECTORS + 1]);
                let state = &mut states[r * lines + strip * WIDTH..][..WIDTH];
                unroll!(v < WIDTH, of 4, {
                    state[v] = s.store(s.mul_add(s.load(&state[v]), factor, sums[r][v]));
                });
            });
        }
        for (r, [.., sum, factor]) in weights.iter().enumerate() {
            let total = &mut states[(r + 1) * lines - EXTRA];
            *total = s.store(s.mul_add(s.load(total), s.load(factor), s.load(sum)));
        }
    }));
}

/// One strip of [`gather`], a row at a time and with zeros for the values that the row does not see. The sums have the
/// same order, and so the same bits. The rows' states lie `lines` apart.
#[cold]
#[inline(never)]
fn gather_seen<S: Simd, const WIDTH: usize>(
    s: S,
    (weights, seen): (&[[Line; SCORE_LINES]], &[u64]),
    values: &[[Line; WIDTH]],
    states: &mut [Line],
    lines: usize,
) {
    let mut own = [[[0; LANES]; WIDTH]; BLOCK];
    s.enter(
        #[inline(always)]
        || {
            for ((weights, seen), state) in weights.iter().zip(seen).zip(states.chunks_mut(lines)) {
                for (key, (own, values)) in own.iter_mut().zip(values).enumerate() {
                    let kept = [0, u32::MAX][(seen >> key & 1) as usize];
                    for (own, line) in own.iter_mut().zip(values) {
                        *own = s.store(s.and(s.load(line), s.splat_bits(kept)));
                    }
                }
                let sums = tile::<S, 1, WIDTH>(s, weights.as_flattened(), 0, &own[..values.len()], || ());
                for (state, &sum) in state[..WIDTH].iter_mut().zip(&sums[0]) {
                    *state = s.store(s.mul_add(s.load(state), s.load(&weights[VECTORS + 1]), sum));
                }
            }
        },
    );
}
