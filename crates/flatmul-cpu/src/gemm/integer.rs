//! Integer codes times integer activations: `Fast` with one plane of int8, and `High` with two.
//!
//! For each group in order, with `q` the codes and `i` the integers, an output takes
//! `total += (scale * Σ q i + bias * Σ i) * activation scale`. The two sums are exact.

use flatmul_core::format::Code;
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Precision};

use super::quantize::{self, Factors, Steps};
use super::{Band, Method, Totals};
use crate::layout::{BLOCK, Panels, STEPS, TILES, decode_step, with_bits};
use crate::simd::{Ahead, LANES, LINE, Line, MAX_ROWS, Simd, unroll, with_rows};

/// How far ahead of a lone pass the weights are requested, in bytes.
const STREAM_DISTANCE: usize = 8192;

/// Whether a problem runs on integers, and why not.
pub fn suits(problem: &Matmul) -> Result<(), Declined> {
    let packing = &problem.weights.packing;
    require(matches!(packing.encoding.code, Code::Unsigned(_)), "the weights are floats")?;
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

    fn multiply(self, panels: &Panels, panel: &[Line], band: &Band<'_>, finish: impl Fn(usize, &[Totals])) {
        let (bits, planes) = (panels.encoding.bits(), self.planes);
        // The walks over this panel share out the requests for the next one. A lone walk just runs ahead of itself.
        let (walks, bytes) = (band.passes.len() * TILES / S::WIDTH, panels.lines * LINE);
        let requests = walks * panels.columns / BLOCK * requests_per_block::<S>(bits);
        let distance = if walks == 1 { STREAM_DISTANCE } else { bytes };
        let mut ahead = Ahead::over(panel.as_ptr().addr() + distance, bytes, requests);
        let mut totals = [[[0; LANES]; TILES]; MAX_ROWS];
        for pass in band.passes.clone() {
            let (rows, staged) = band.pass(pass);
            let (integers, factors) = quantize::split(panels, planes, rows.len(), staged);
            for tile in (0..TILES).step_by(S::WIDTH) {
                let walk = Walk { panels, panel, tile, planes, integers, factors };
                with_bits!(BITS = bits, {
                    with_rows!(ROWS = rows.len() * planes, up to S::INTEGER_ROWS, {
                        walk.run::<S, BITS, ROWS>(self.s, &mut ahead, &mut totals)
                    })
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
    /// `ROWS` counts each plane of each row.
    #[inline(never)]
    fn run<S: Simd, const BITS: usize, const ROWS: usize>(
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
                for group in self.panel.chunks_exact(panels.group_lines) {
                    let (blocks, x) = (panels.blocks::<BITS>(group), integers);
                    integers = &integers[blocks.len()..];
                    let mut sums = [[s.zero(); TILES]; MAX_ROWS];
                    for (blocks, x) in blocks.iter().zip(x) {
                        for _ in 0..requests_per_block::<S>(BITS) {
                            ahead.request(s);
                        }
                        add_block::<S, BITS, ROWS>(s, &blocks[tile..], x, &mut sums);
                    }
                    let mut weights = [[s.zero(); 2]; TILES];
                    unroll!(v < S::WIDTH, of 2, {
                        weights[v] = panels.factors(s, group, tile + v);
                    });
                    if two_planes {
                        factors = add_group::<S, ROWS, 2>(s, &sums, &weights, factors, &mut running);
                    } else {
                        factors = add_group::<S, ROWS, 1>(s, &sums, &weights, factors, &mut running);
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

/// Adds one block's products to a group's integer sums.
#[inline(always)]
fn add_block<S: Simd, const BITS: usize, const ROWS: usize>(
    s: S,
    blocks: &[[Line; BITS]],
    x: &[Steps; ROWS],
    sums: &mut Sums<S>,
) {
    let narrow = BITS <= S::NARROW_BITS;
    let mut partial = if narrow { [[s.zero(); TILES]; MAX_ROWS] } else { *sums };
    unroll!(step < STEPS, of 8, {
        add_step::<S, BITS, ROWS>(s, blocks, x, step, &mut partial);
    });
    unroll!(r < ROWS, of 12, {
        unroll!(v < S::WIDTH, of 2, {
            sums[r][v] = if narrow { s.add_integers(sums[r][v], s.widen_sums(partial[r][v])) } else { partial[r][v] };
        });
    });
}

#[inline(always)]
fn add_step<S: Simd, const BITS: usize, const ROWS: usize>(
    s: S,
    blocks: &[[Line; BITS]],
    x: &[Steps; ROWS],
    step: usize,
    sums: &mut Sums<S>,
) {
    let mut codes = [s.zero(); TILES];
    unroll!(v < S::WIDTH, of 2, {
        codes[v] = decode_step(s, &blocks[v], step);
    });
    unroll!(r < ROWS, of 12, {
        unroll!(v < S::WIDTH, of 2, {
            sums[r][v] = s.dot::<BITS>(sums[r][v], codes[v], x[r][step]);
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
