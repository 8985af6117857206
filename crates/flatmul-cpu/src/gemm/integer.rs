//! Integer codes times integer activations: `Fast` with one plane of int8, and `High` with two.
//!
//! For each group in order, with `q` the codes and `i` the integers, an output takes
//! `total += (scale * Σ q i + bias * Σ i) * activation scale`. The two sums are exact.

use flatmul_core::format::{Code, Small};
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Precision};

use super::quantize::{self, Factors, Steps};
use super::{Band, Method, Panel, Totals};
use crate::layout::{BLOCK, Panels, STEPS, TILES, decode_step, levels_of_e2m1, with_bits};
use crate::simd::{Ahead, LANES, LINE, Line, MAX_ROWS, Simd, unroll, with_rows};

/// How far ahead of a lone pass the weights are requested, in bytes.
const STREAM_DISTANCE: usize = 8192;

/// Whether a problem runs on integers, and why not.
pub fn suits(problem: &Matmul) -> Result<(), Declined> {
    let packing = &problem.weights.packing;
    let (code, halves) = (packing.encoding.code, packing.encoding.group < BLOCK);
    require(matches!(code, Code::Unsigned(_) | Code::Small(Small::E2M1)), "the weights are floats")?;
    require(!packing.encoding.across(), "groups run along N")?;
    require(
        !halves || matches!(code, Code::Unsigned(6) | Code::Small(_)),
        "it has no groups of 16 at this width",
    )?;
    require(problem.precision != Precision::Exact, "`exact` needs f32 products")?;
    // A group's sum is up to 2^23 times a weight before the activations' scale applies.
    require(packing.magnitudes.weights <= 100, "the weights are large enough to overflow a group's sum")
}

#[derive(Clone, Copy)]
pub struct Integers<S> {
    pub s: S,
    pub planes: usize,
}

impl<S: Simd> Method for Integers<S> {
    type S = S;

    const BAND_BYTES: usize = 448 << 10;

    fn simd(self) -> S {
        self.s
    }

    fn name(self) -> &'static str {
        if self.planes == 1 { "int8" } else { "int16" }
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        suits(problem)?;
        match self.planes {
            1 => require(problem.precision == Precision::Fast, "int8 activations are for `fast` alone"),
            _ => require(problem.precision != Precision::Fast, "`fast` takes int8 activations"),
        }
    }

    fn rate(self) -> f64 {
        4.0 / self.planes as f64
    }

    fn pass_rows(self) -> usize {
        S::INTEGER_ROWS / self.planes
    }

    fn depth(self, panels: &Panels) -> usize {
        panels.encoding.group
    }

    fn row_lines(self, panels: &Panels) -> usize {
        quantize::row_lines(panels, self.planes)
    }

    fn stage<'a>(
        self,
        panels: &Panels,
        dtype: DType,
        rows: usize,
        x: impl Fn(usize) -> &'a [u8],
        to: &mut [Line],
    ) {
        let stage = if self.planes == 1 { quantize::stage_row::<S, 1> } else { quantize::stage_row::<S, 2> };
        (0..rows).for_each(|row| stage(self.s, panels, (dtype, x(row)), (row, rows), to));
    }

    fn multiply(
        self,
        &Panel { panels, lines: panel, .. }: &Panel<'_>,
        band: &Band<'_>,
        finish: impl Fn(usize, &[Totals]),
    ) {
        let (bits, planes) = (panels.encoding.bits(), self.planes);
        // The walks over this panel share out the requests for the next one. A lone walk just runs ahead of itself.
        let (walks, bytes) = (band.passes.len() * TILES / S::WIDTH, panels.lines * LINE);
        let requests = walks * panels.padded / BLOCK * requests_per_block::<S>(bits);
        let distance = if walks == 1 { STREAM_DISTANCE } else { bytes };
        let mut ahead = Ahead::over(panel.as_ptr().addr() + distance, bytes, requests);
        let mut totals = [[[0; LANES]; TILES]; MAX_ROWS];
        for pass in band.passes.clone() {
            let (rows, staged) = band.pass(pass);
            let (integers, factors) = quantize::split(panels, planes, rows.len(), staged);
            for tile in (0..TILES).step_by(S::WIDTH) {
                let walk = Walk { panels, panel, tile, planes, integers, factors };
                let (s, ahead, totals) = (self.s, &mut ahead, &mut totals);
                with_rows!(ROWS = rows.len() * planes, up to S::INTEGER_ROWS, {
                    match (panels.encoding.code, panels.encoding.group < BLOCK) {
                        (Code::Small(_), false) => walk.run::<S, 4, ROWS, true, 1>(s, ahead, totals),
                        (Code::Small(_), true) => walk.run::<S, 4, ROWS, true, 2>(s, ahead, totals),
                        (_, true) => walk.run::<S, 6, ROWS, false, 2>(s, ahead, totals),
                        _ => with_bits!(BITS = bits, walk.run::<S, BITS, ROWS, false, 1>(s, ahead, totals)),
                    }
                });
            }
            finish(rows.start, &totals[..rows.len()]);
        }
    }
}

/// Enough for a block's codes, and for the largest header that one block can have.
const fn requests_per_block<S: Simd>(bits: usize) -> usize {
    S::WIDTH * (bits + 2)
}

/// One pass over all of K, for the tiles from `tile` on that fit in the registers.
struct Walk<'a> {
    panels: &'a Panels,
    panel: &'a [Line],
    tile: usize,
    planes: usize,
    integers: &'a [Steps],
    factors: &'a [Factors],
}

type Sums<S> = [[<S as Simd>::V; TILES]; MAX_ROWS];

impl Walk<'_> {
    /// `ROWS` counts each plane of each row. `E2M1` says what codes are, and `PARTS` counts the groups in a block, if
    /// there are several.
    #[inline(never)]
    fn run<S: Simd, const BITS: usize, const ROWS: usize, const E2M1: bool, const PARTS: usize>(
        &self,
        s: S,
        next: &mut Ahead,
        totals: &mut [Totals; MAX_ROWS],
    ) {
        s.enter(
            #[inline(always)]
            || {
                let (panels, mut ahead) = (*self.panels, *next);
                let tile = if S::WIDTH == TILES { 0 } else { self.tile % TILES };
                let two_planes = ROWS.is_multiple_of(2) && self.planes == 2;
                let (mut integers, mut factors) = (self.integers.as_chunks::<ROWS>().0, self.factors);
                let mut running = [[s.zero(); TILES]; MAX_ROWS];
                let in_group = if PARTS > 1 { 1 } else { panels.encoding.group / BLOCK };
                for span in self.panel.chunks_exact(panels.span_lines) {
                    let (mut rest, mut group) = (panels.blocks::<BITS>(span), 0);
                    while let Some((blocks, later)) = rest.split_at_checked(in_group) {
                        let x = integers;
                        (rest, integers) = (later, &integers[in_group..]);
                        unroll!(part < PARTS, of 2, {
                            let mut sums = [[s.zero(); TILES]; MAX_ROWS];
                            for (blocks, x) in blocks.iter().zip(x) {
                                for _ in 0..requests_per_block::<S>(BITS) / PARTS {
                                    ahead.request(s);
                                }
                                add_block::<S, BITS, ROWS, E2M1, PARTS>(s, &blocks[tile..], x, part, &mut sums);
                            }
                            let mut weights = [[s.zero(); 2]; TILES];
                            unroll!(v < S::WIDTH, of 2, {
                                weights[v] = panels.factors(s, span, group, tile + v);
                            });
                            group += 1;
                            if two_planes {
                                factors = add_group::<S, ROWS, 2>(s, &sums, &weights, factors, &mut running);
                            } else {
                                factors = add_group::<S, ROWS, 1>(s, &sums, &weights, factors, &mut running);
                            }
                        });
                    }
                }
                unroll!(r < ROWS, of 12, {
                    unroll!(v < S::WIDTH, of 2, {
                        totals[r][tile + v] = s.store(running[r][v]);
                    });
                });
                *next = ahead;
            },
        );
    }
}

/// Adds the products of one part of a block to a group's integer sums.
#[inline(always)]
fn add_block<S: Simd, const BITS: usize, const ROWS: usize, const E2M1: bool, const PARTS: usize>(
    s: S,
    blocks: &[[Line; BITS]],
    x: &[Steps; ROWS],
    part: usize,
    sums: &mut Sums<S>,
) {
    let narrow = BITS + usize::from(E2M1) <= S::NARROW_BITS;
    let mut partial = if narrow { [[s.zero(); TILES]; MAX_ROWS] } else { *sums };
    unroll!(step < STEPS / PARTS, of 8, {
        add_step::<S, BITS, ROWS, E2M1>(s, blocks, x, part * STEPS / PARTS + step, &mut partial);
    });
    unroll!(r < ROWS, of 12, {
        unroll!(v < S::WIDTH, of 2, {
            sums[r][v] = if narrow { s.add_integers(sums[r][v], s.widen_sums(partial[r][v])) } else { partial[r][v] };
        });
    });
}

#[inline(always)]
fn add_step<S: Simd, const BITS: usize, const ROWS: usize, const E2M1: bool>(
    s: S,
    blocks: &[[Line; BITS]],
    x: &[Steps; ROWS],
    step: usize,
    sums: &mut Sums<S>,
) {
    let mut codes = [s.zero(); TILES];
    unroll!(v < S::WIDTH, of 2, {
        codes[v] = decode_step(s, &blocks[v], step);
        codes[v] = if E2M1 { levels_of_e2m1(s, codes[v]) } else { codes[v] };
    });
    unroll!(r < ROWS, of 12, {
        unroll!(v < S::WIDTH, of 2, {
            let (sum, x) = (sums[r][v], x[r][step]);
            sums[r][v] = if E2M1 { s.dot::<5>(sum, codes[v], x) } else { s.dot::<BITS>(sum, codes[v], x) };
        });
    });
}

/// Scales a group's integer sums and adds them to the totals. Returns the factors of the groups that remain.
#[inline(always)]
fn add_group<'a, S: Simd, const ROWS: usize, const PLANES: usize>(
    s: S,
    sums: &Sums<S>,
    weights: &[[S::V; 2]; TILES],
    factors: &'a [Factors],
    totals: &mut Sums<S>,
) -> &'a [Factors] {
    let (factors, rest) = factors.split_at(ROWS / PLANES);
    unroll!(r < ROWS / PLANES, of 12, {
        let (x_scale, x_sum) = (s.splat_bits(factors[r][0]), s.splat_bits(factors[r][1]));
        unroll!(v < S::WIDTH, of 2, {
            let (low, high) = (sums[PLANES * r][v], sums[PLANES * r + PLANES - 1][v]);
            let sum = if PLANES == 2 { s.add_integers(low, s.shift_left(high, 8)) } else { low };
            let [scale, bias] = weights[v];
            totals[r][v] = s.mul_add(s.mul_add(s.to_floats(sum), scale, s.mul(bias, x_sum)), x_scale, totals[r][v]);
        });
    });
    rest
}
