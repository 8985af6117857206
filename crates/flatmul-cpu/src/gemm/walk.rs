//! The register tile of integer products.

use flatmul_core::Encoding;
use flatmul_core::format::{Code, Offset};

use super::quantize::{Factors, Steps, in_words, takes_words};
use super::{Aligned, Totals};
use crate::layout::{BLOCK, Panels, STEPS, TILES, Table, decode_step, with_bits};
use crate::simd::{Ahead, Line, MAX_ROWS, Simd, unroll, with_rows};

/// Enough for one tile's codes of a block, and for the largest header that one block can have.
pub const fn requests_per_tile(bits: usize) -> usize {
    bits + 2
}

const fn requests_per_block<S: Simd>(bits: usize) -> usize {
    S::WIDTH * requests_per_tile(bits)
}

/// The requests that a [`Walk`] over so many columns makes.
pub fn requests_in<S: Simd>(panels: &Panels, columns: usize) -> usize {
    TILES / S::WIDTH * columns / BLOCK * requests_per_block::<S>(panels.encoding.bits())
}

/// Whether a [`Walk`] has a loop for these codes in groups of half a block.
pub fn has_halves(encoding: Encoding) -> bool {
    Table::of(encoding.code).is_some_and(Table::is_narrow)
        || matches!(
            (encoding.code, encoding.offset),
            (Code::Unsigned(3 | 6), Offset::Middle) | (Code::Unsigned(2), Offset::Bias)
        )
}

/// Whether a set ever takes the [`Tile`] with these constants. The others are not compiled.
const fn has_loop<S: Simd>(level: usize, rows: usize, lines: usize) -> bool {
    if lines == 2 { takes_words::<S>(rows, level > S::NARROW_BITS) } else { level < 8 || S::DOTS_WHOLE_BYTES }
}

/// One step of a block, as the unsigned bytes that are multiplied.
#[inline(always)]
pub fn decode_levels<S: Simd, const BITS: usize>(
    s: S,
    block: &[Line; BITS],
    table: Option<Table>,
    step: usize,
) -> S::V {
    let codes = decode_step(s, block, step);
    match table {
        Some(table) => table.look_up(s, codes),
        None => codes,
    }
}

/// One tile's scale and bias for a group of a span, as [`add_group`] takes them.
#[inline(always)]
pub fn weight_factors<S: Simd>(
    s: S,
    panels: &Panels,
    (bits, fixed_zero): (usize, bool),
    span: &[Line],
    group: usize,
    tile: usize,
) -> [S::V; 2] {
    if fixed_zero {
        [panels.scale(s, span, group, tile); 2]
    } else {
        panels.factors(s, bits, span, group, tile)
    }
}

/// Scales one row's integer sums of a group, and adds them to its `total`. With a fixed zero, they include their start.
#[inline(always)]
pub fn add_group<S: Simd>(
    s: S,
    fixed_zero: bool,
    sums: S::V,
    [scale, bias]: [S::V; 2],
    [x_scale, x_sum]: [S::V; 2],
    total: S::V,
) -> S::V {
    let sums = s.to_floats(sums);
    let term = if fixed_zero { s.mul(sums, scale) } else { s.mul_add(sums, scale, s.mul(bias, x_sum)) };
    s.mul_add(term, x_scale, total)
}

/// One pass over whole spans of a panel.
pub struct Walk<'a> {
    pub panels: &'a Panels,
    pub panel: &'a [Line],
    pub planes: usize,
    pub integers: &'a [Steps],
    pub factors: &'a [Factors],
}

pub type TileTotals = Aligned<[Totals; MAX_ROWS]>;

/// A block of each tile, and the table that their codes may index.
type Codes<'a, const BITS: usize> = (&'a [[Line; BITS]], Table);

type Sums<S> = [[<S as Simd>::V; TILES]; MAX_ROWS];

/// The constants of one loop.
///
/// A code has `BITS` bits, and the integer that is multiplied has `LEVEL`, which is more if it comes from a table. `PARTS`
/// counts the groups in a block, if there are several. `ROWS` counts each plane of each row, or in words the rows. `LINES`
/// is 2 in words and otherwise 1. `PAIRED` says that rows are multiplied two at a time.
struct Tile<
    S,
    const BITS: usize,
    const LEVEL: usize,
    const PARTS: usize,
    const ROWS: usize,
    const LINES: usize,
    const PAIRED: bool,
>(S);

impl Walk<'_> {
    /// Adds the products to `totals`.
    pub fn multiply<S: Simd>(&self, s: S, rows: usize, ahead: &mut Ahead, totals: &mut TileTotals) {
        if in_words::<S>(self.panels, self.planes, rows) {
            with_rows!(ROWS = rows, up to S::WORD_ROWS, {
                if const { takes_words::<S>(ROWS, true) } {
                    self.with_codes::<S, ROWS, 2, false>(s, ahead, totals)
                }
            })
        } else {
            with_rows!(ROWS = rows * self.planes, up to S::INTEGER_ROWS, {
                if const { S::MAY_PAIR && ROWS > 1 } && s.pairs_rows() {
                    self.with_codes::<S, ROWS, 1, true>(s, ahead, totals)
                } else {
                    self.with_codes::<S, ROWS, 1, false>(s, ahead, totals)
                }
            })
        }
    }

    fn with_codes<S: Simd, const ROWS: usize, const LINES: usize, const PAIRED: bool>(
        &self,
        s: S,
        ahead: &mut Ahead,
        totals: &mut TileTotals,
    ) {
        let Panels { encoding, table, run, .. } = *self.panels;
        for tile in (0..TILES).step_by(S::WIDTH) {
            macro_rules! run {
                ($bits:expr, $level:expr, $parts:expr) => {
                    if const { has_loop::<S>($level, ROWS, LINES) } {
                        Tile::<S, $bits, $level, $parts, ROWS, LINES, PAIRED>(s)
                            .run(self, tile, ahead, totals)
                    } else {
                        unreachable!("the pass was staged for another loop")
                    }
                };
            }
            match (table, run < BLOCK, encoding.bits()) {
                (Some(_), true, _) => run!(4, 5, 2),
                // Where all bytes are multiplied alike, one loop serves every table.
                (Some(table), ..) if const { S::NARROW_BITS > 0 && LINES == 1 } && table.is_narrow() => {
                    run!(4, 5, 1)
                }
                (Some(_), ..) => run!(4, 8, 1),
                (None, true, 2) => run!(2, 2, 2),
                (None, true, 3) => run!(3, 3, 2),
                (None, true, _) => run!(6, 6, 2),
                (None, false, bits) => with_bits!(BITS = bits, run!(BITS, BITS, 1)),
            }
        }
    }
}

impl<
    S: Simd,
    const BITS: usize,
    const LEVEL: usize,
    const PARTS: usize,
    const ROWS: usize,
    const LINES: usize,
    const PAIRED: bool,
> Tile<S, BITS, LEVEL, PARTS, ROWS, LINES, PAIRED>
{
    const HAS_TABLE: bool = LEVEL > BITS;
    /// Whether the weights have a [`Panels::fixed_zero`]. In groups of 16, only codes of two bits have a bias.
    const FIXED_ZERO: bool = Self::HAS_TABLE || PARTS > 1 && BITS != 2;
    /// Whether the tile's rows can be pairs of planes.
    const MAY_HAVE_TWO_PLANES: bool =
        LINES == 1 && ROWS.is_multiple_of(2) && !takes_words::<S>(ROWS / 2, LEVEL > S::NARROW_BITS);
    const PAIRS: usize = if PAIRED { ROWS.div_ceil(2) } else { 0 };

    /// Walks the tiles from `tile` on that fit in the registers.
    #[inline(never)]
    fn run(self, walk: &Walk<'_>, tile: usize, next: &mut Ahead, totals: &mut TileTotals) {
        let s = self.0;
        s.enter(
            #[inline(always)]
            || {
                let (panels, mut ahead) = (*walk.panels, *next);
                let tile = if S::WIDTH == TILES { 0 } else { tile % TILES };
                let (two_planes, table) = (walk.planes == 2, panels.table.unwrap_or_default());
                let (mut integers, mut factors) = (walk.integers.as_chunks().0.as_chunks().0, walk.factors);
                // With several parts this is 1. If the compiler knew that, it would drop the loop over a group's blocks,
                // move the products down to their scaling, and spill their operands.
                let in_group = panels.run.div_ceil(BLOCK);
                for span in walk.panel.chunks_exact(panels.span_lines) {
                    let (mut rest, mut group) = (panels.blocks::<BITS>(span), 0);
                    while let Some((blocks, later)) = rest.split_at_checked(in_group) {
                        let x = integers;
                        (rest, integers) = (later, &integers[in_group..]);
                        unroll!(part < PARTS, of 2, {
                            let mut sums = [[s.zero(); TILES]; MAX_ROWS];
                            if Self::FIXED_ZERO && Self::MAY_HAVE_TWO_PLANES && two_planes {
                                self.start::<2>(factors, &mut sums);
                            } else if Self::FIXED_ZERO {
                                self.start::<1>(factors, &mut sums);
                            }
                            unroll!(pair < Self::PAIRS, of 4, {
                                [sums[2 * pair][0], sums[2 * pair + 1][0]] = s.zip(sums[2 * pair][0], sums[2 * pair + 1][0]);
                            });
                            for (blocks, x) in blocks.iter().zip(x) {
                                for _ in 0..requests_per_block::<S>(BITS) / PARTS {
                                    ahead.request(s);
                                }
                                self.add_block((&blocks[tile..], table), x, part, &mut sums);
                            }
                            unroll!(pair < Self::PAIRS, of 4, {
                                [sums[2 * pair][0], sums[2 * pair + 1][0]] = s.unzip([sums[2 * pair][0], sums[2 * pair + 1][0]]);
                            });
                            let mut weights = [[s.zero(); 2]; TILES];
                            unroll!(v < S::WIDTH, of 2, {
                                weights[v] = weight_factors(s, &panels, (BITS, Self::FIXED_ZERO), span, group, tile + v);
                            });
                            group += 1;
                            if Self::MAY_HAVE_TWO_PLANES && two_planes {
                                factors = self.add_groups::<2>(&sums, &weights, factors, tile, totals);
                            } else {
                                factors = self.add_groups::<1>(&sums, &weights, factors, tile, totals);
                            }
                            // Otherwise the compiler puts off a group's scaling, and spills its sums.
                            std::hint::black_box(&mut *totals);
                        });
                    }
                }
                *next = ahead;
            },
        );
    }

    /// With a fixed zero, sets a group's integer sums before its first product.
    #[inline(always)]
    fn start<const PLANES: usize>(&self, factors: &[Factors], sums: &mut Sums<S>) {
        let factors = &factors[..ROWS / PLANES];
        unroll!(r < ROWS / PLANES, of 12, {
            let start = self.0.splat_bits(factors[r][1]);
            sums[PLANES * r] = [start, start];
        });
    }

    /// Adds the products of one part of a block to a group's integer sums.
    #[inline(always)]
    fn add_block(
        &self,
        blocks: Codes<'_, BITS>,
        x: &[[Steps; ROWS]; LINES],
        part: usize,
        sums: &mut Sums<S>,
    ) {
        if const { LEVEL > S::NARROW_BITS || LINES == 2 } {
            return self.add_steps(blocks, x, part, sums);
        }
        let s = self.0;
        let mut narrow = [[s.zero(); TILES]; MAX_ROWS];
        self.add_steps(blocks, x, part, &mut narrow);
        unroll!(r < ROWS, of 12, {
            unroll!(v < S::WIDTH, of 2, { sums[r][v] = s.add_integers(sums[r][v], s.widen_sums(narrow[r][v])) });
        });
    }

    #[inline(always)]
    fn add_steps(
        &self,
        blocks: Codes<'_, BITS>,
        x: &[[Steps; ROWS]; LINES],
        part: usize,
        sums: &mut Sums<S>,
    ) {
        let first = part * STEPS / PARTS;
        if const { PAIRED } {
            unroll!(two < STEPS / PARTS / 2, of 4, { self.add_two_steps(blocks, &x[0], first + 2 * two, sums) });
        } else {
            unroll!(step < STEPS / PARTS, of 8, { self.add_step(blocks, x, first + step, sums) });
        }
    }

    /// The sums of each pair of rows are zipped. A last row without a partner is taken twice, which costs no more.
    #[inline(always)]
    fn add_two_steps(
        &self,
        (blocks, table): Codes<'_, BITS>,
        x: &[Steps; ROWS],
        step: usize,
        sums: &mut Sums<S>,
    ) {
        let (s, table) = (self.0, Self::HAS_TABLE.then_some(table));
        let (a, b) =
            (decode_levels(s, &blocks[0], table, step), decode_levels(s, &blocks[0], table, step + 1));
        let codes = s.zip(a, b);
        unroll!(pair < Self::PAIRS, of 4, {
            let (r, two) = (2 * pair, |r: usize| &x[r.min(ROWS - 1)].as_chunks().0[step / 2]);
            [sums[r][0], sums[r + 1][0]] = s.dot_pairs([sums[r][0], sums[r + 1][0]], codes, [two(r), two(r + 1)]);
        });
    }

    #[inline(always)]
    fn add_step(
        &self,
        (blocks, table): Codes<'_, BITS>,
        x: &[[Steps; ROWS]; LINES],
        step: usize,
        sums: &mut Sums<S>,
    ) {
        let (s, zero) = (self.0, self.0.zero());
        let mut bytes = [zero, zero];
        unroll!(v < S::WIDTH, of 2, {
            bytes[v] = decode_levels(s, &blocks[v], Self::HAS_TABLE.then_some(table), step);
        });
        unroll!(line < LINES, of 2, {
            let mut codes = bytes;
            unroll!(v < S::WIDTH * (LINES - 1), of 2, {
                codes[v] = s.and(s.shift_right(bytes[v], 8 * line as u32), s.splat_bits(0x00FF_00FF));
            });
            unroll!(r < ROWS, of 12, {
                let index = LINES * r + line;
                let x = x[index / ROWS][index % ROWS][step];
                if const { LINES == 2 } {
                    s.dot_words(&mut sums[r], &codes, x)
                } else {
                    s.dot_row::<LEVEL>(&mut sums[r], &codes, x)
                }
            });
        });
    }

    /// Scales a group's integer sums and adds them to the totals. Returns the factors of the groups that remain.
    #[inline(always)]
    fn add_groups<'a, const PLANES: usize>(
        &self,
        sums: &Sums<S>,
        weights: &[[S::V; 2]; TILES],
        factors: &'a [Factors],
        tile: usize,
        totals: &mut TileTotals,
    ) -> &'a [Factors] {
        let (s, (factors, rest)) = (self.0, factors.split_at(ROWS / PLANES));
        unroll!(r < ROWS / PLANES, of 12, {
            let own = [s.splat_bits(factors[r][0]), s.splat_bits(factors[r][1])];
            unroll!(v < S::WIDTH, of 2, {
                let (low, high) = (sums[PLANES * r][v], sums[PLANES * r + PLANES - 1][v]);
                let sum = if PLANES == 2 { s.add_integers(low, s.shift_left(high, 8)) } else { low };
                let total = &mut totals.0[r][tile + v];
                *total = s.store(add_group(s, Self::FIXED_ZERO, sum, weights[v], own, s.load(total)));
            });
        });
        rest
    }
}
