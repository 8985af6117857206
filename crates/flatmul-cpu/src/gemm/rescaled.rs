//! Integer products where groups run along N.
//!
//! The outputs of a group share a scale for each column, so the scales move to the activations. With `m` the middle
//! of the codes `q`, an output is `Σ (q - m) (x * scale) + Σ x (bias + m * scale)`. For each group, `x * scale` becomes
//! two planes of int8 with a scale for each chunk, and integer.rs multiplies those. The second sum is f32.

use flatmul_core::format::{CHUNK, Quantizer};
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Packing};

use super::float::Floats;
use super::integer::{Integers, has_integer_products};
use super::quantize::{self, CARRY, Factors, in_words, scale_for, two_planes};
use super::walk::{Walk, requests_in};
use super::{Aligned, Band, Finish, Method, Panel, Piece};
use crate::layout::{BLOCK, Columns, PANEL, Panels, TILES};
use crate::simd::{Ahead, LANES, LINE, Line, MAX_ROWS, Simd, unroll};

const PLANES: usize = 2;
/// Chunks times rows that become integers at a time. They stay in the first-level cache beside the floats that pass.
const SLAB_CHUNKS: usize = 36;
/// The most chunks of one row among them, which bounds how far ahead weights are requested.
const ROW_CHUNKS: usize = 8;
const CHUNK_BLOCKS: usize = CHUNK / BLOCK;

/// Whether this method takes a problem, and why not.
pub fn suits(problem: &Matmul) -> Result<(), Declined> {
    let Packing { encoding, magnitudes, .. } = problem.weights.packing;
    require(encoding.across() && encoding.group >= PANEL, "it is for groups of whole panels along N")?;
    // This quantizer gives a group of zeros the scale 1, which would leave the other columns of its chunk few bits.
    let may_have_zeros = encoding.quantizer() == Quantizer::HalfInverse && magnitudes.largest_scale > 0;
    require(!may_have_zeros, "a group of zeros may have a scale far above the others")?;
    has_integer_products(problem)
}

#[derive(Clone, Copy)]
pub struct Rescaled<S>(pub S);

impl<S: Simd> Method for Rescaled<S> {
    type S = S;

    /// As many rows as have integers.
    const BAND_BYTES: usize = 2 * Integers::<S>::BAND_BYTES;
    const SHARES_SCALES: bool = true;

    fn simd(self) -> S {
        self.0
    }

    fn name(self) -> &'static str {
        "rescaled"
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        suits(problem)
    }

    fn rate(self) -> f64 {
        4.0 / PLANES as f64
    }

    fn pass_rows(self) -> usize {
        Integers { s: self.0, planes: PLANES }.pass_rows()
    }

    fn depth(self, _panels: &Panels) -> usize {
        CHUNK
    }

    fn row_lines(self, panels: &Panels) -> usize {
        Floats(self.0).row_lines(panels)
    }

    fn stage(self, panels: &Panels, x: (DType, &[u8]), row: usize, piece: &mut Piece) {
        Floats(self.0).stage(panels, x, row, piece)
    }

    fn task_panels(self, panels: &Panels) -> usize {
        panels.encoding.group / PANEL
    }

    fn multiply(self, group: &Panel<'_>, band: &Band<'_>, finish: impl Finish) {
        let (s, &Panel { panels, lines, .. }, count) = (self.0, group, self.task_panels(group.panels));
        let bytes = size_of_val(lines);
        let requests = band.passes.len() * count * requests_in::<S>(panels, panels.padded);
        let mut ahead = Ahead::over(lines.as_ptr().addr() + bytes, bytes, requests);
        let mut slab = Slab::default();
        let mut totals = [const { Aligned([[[0; LANES]; TILES]; MAX_ROWS]) }; CHUNK / PANEL];
        for pass in band.passes.clone() {
            let ((rows, staged), totals) = (band.pass(pass), &mut totals[..count]);
            totals.iter_mut().for_each(|totals| totals.0[..rows.len()].fill([[0; LANES]; TILES]));
            slab.offsets = [[0; LANES]; MAX_ROWS];
            let chunks = ROW_CHUNKS.min(SLAB_CHUNKS / rows.len());
            let slab_lines = chunks * panels.span_lines;
            for (index, x) in staged.as_chunks().0.chunks(chunks * rows.len()).enumerate() {
                slab.stage(s, group, index * chunks, x, rows.len());
                let (integers, factors) = (slab.integers.as_flattened().as_chunks().0, &slab.factors[..]);
                for (own, totals) in totals.iter_mut().enumerate() {
                    let start = own * panels.lines + index * slab_lines;
                    let panel = &lines[start..(start + slab_lines).min((own + 1) * panels.lines)];
                    if band.passes.len() == 1 {
                        // A lone pass runs one walk ahead of itself.
                        let next = match index * slab_lines + panel.len() {
                            _ if own + 1 < count => start + panels.lines,
                            end if end < panels.lines => end,
                            _ => lines.len(),
                        };
                        let requests = requests_in::<S>(panels, x.len() / rows.len() * CHUNK);
                        ahead =
                            Ahead::over(lines.as_ptr().addr() + next * LINE, size_of_val(panel), requests);
                    }
                    let walk = Walk { panels, panel, planes: PLANES, integers, factors };
                    walk.multiply(s, rows.len(), &mut ahead, totals);
                }
            }
            for (own, totals) in totals.iter_mut().enumerate() {
                let totals = &mut totals.0[..rows.len()];
                s.enter(
                    #[inline(always)]
                    || {
                        for (totals, offsets) in totals.iter_mut().zip(&slab.offsets) {
                            let offset = s.splat(s.sum(s.load(offsets)));
                            unroll!(v < TILES, of 2, { totals[v] = s.store(s.add(s.load(&totals[v]), offset)) });
                        }
                    },
                );
                finish(own, rows.start, totals);
            }
        }
    }
}

/// Some chunks of a pass, times one group's scales, in the order that quantize.rs describes.
#[repr(C, align(64))]
struct Slab {
    /// Both planes of a block make a line.
    integers: [Line; SLAB_CHUNKS * CHUNK_BLOCKS],
    /// For each row, `Σ x (bias + m * scale)` so far, lane by lane.
    offsets: [Line; MAX_ROWS],
    sides: [Columns; 2],
    factors: [Factors; SLAB_CHUNKS],
}

impl Default for Slab {
    fn default() -> Self {
        Self { integers: [[0; _]; _], offsets: [[0; _]; _], sides: [[[0; _]; _]; _], factors: [[0; _]; _] }
    }
}

impl Slab {
    /// `x` has each of `rows` rows for each chunk from number `first` on.
    fn stage<S: Simd>(&mut self, s: S, group: &Panel<'_>, first: usize, x: &[Columns], rows: usize) {
        // Adding this leaves an integer in the lowest bits.
        const ROUNDER: f32 = 12_582_912.0;
        const LINES: usize = CHUNK / LANES;
        let words = in_words::<S>(group.panels, PLANES, rows);
        let rounder = ROUNDER.to_bits() + if words { 0 } else { CARRY };
        let Panel { panels, index, tail, .. } = *group;
        for (chunk, x) in x.chunks(rows).enumerate() {
            panels.column_factors(s, tail, index * PANEL, (first + chunk) * CHUNK, &mut self.sides);
            let integers = &mut self.integers[chunk * CHUNK_BLOCKS * rows..][..CHUNK_BLOCKS * rows];
            let (factors, sides) = (&mut self.factors[chunk * rows..], &self.sides);
            s.enter(
                #[inline(always)]
                || {
                    let (mut scales, mut biases) = ([s.zero(); LINES], [s.zero(); LINES]);
                    unroll!(i < LINES, of 8, {
                        scales[i] = s.load(&sides[0][i]);
                        biases[i] = s.mul_add(scales[i], s.splat(panels.middle()), s.load(&sides[1][i]));
                    });
                    for (row, ((x, offsets), factors)) in x.iter().zip(&mut self.offsets).zip(factors).enumerate() {
                        let (mut scaled, mut largest, mut offset) = (scales, s.zero(), s.load(offsets));
                        unroll!(i < LINES, of 8, {
                            s.prefetch(x[i].as_ptr().addr() + rows * size_of::<Columns>());
                            scaled[i] = s.mul(s.load(&x[i]), scales[i]);
                            largest = s.max_magnitude(largest, scaled[i]);
                            offset = s.mul_add(s.load(&x[i]), biases[i], offset);
                        });
                        *offsets = s.store(offset);
                        let (scale, [raise, inverse]) = scale_for::<PLANES>(f32::from_bits(s.largest_integer(largest) as u32));
                        if raise != 1.0 {
                            unroll!(i < LINES, of 8, { scaled[i] = s.mul(scaled[i], s.splat(raise)) });
                        }
                        let mut sum = s.splat_bits(rounder.wrapping_mul(LINES as u32).wrapping_neg());
                        unroll!(i < LINES, of 8, {
                            scaled[i] = s.mul_add(scaled[i], s.splat(inverse), s.splat_bits(rounder));
                            sum = s.add_integers(sum, scaled[i]);
                        });
                        unroll!(block < CHUNK_BLOCKS, of 4, {
                            integers[block * rows + row] = two_planes(s, words, scaled[2 * block], scaled[2 * block + 1]);
                        });
                        *factors = quantize::factors(panels, scale, s.sum_integers(sum));
                    }
                },
            );
        }
    }
}
