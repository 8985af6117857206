//! The integer products of integer.rs, on Intel's matrix unit. The sums are exact and are scaled alike, so the bits are the same.
//!
//! One instruction multiplies up to 16 rows of activations by 64 columns of a tile of weights. Its operands and its sums go
//! through the first-level cache, since only vectors can decode codes and apply scales. A group thus takes four *stages*:
//! decode, multiply, store, scale. Each *turn* of the loop does the four stages for different groups, so that none waits for another.
//!
//! While the unit works, a core starts only one multiply-add of vectors in a cycle, and not two. Scaling takes four for each row,
//! and is then the limit. The other stages hide behind it only if their instructions lie evenly between its own: a burst of
//! stores fills the queue and holds up everything.

use std::hint::black_box;

use flatmul_core::DType;
use flatmul_core::dtype::bytes_of;
use flatmul_core::format::CHUNK;
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;

use super::integer::Integers;
use super::quantize::{self, Order};
use super::walk::{Walk, add_group, decode_levels, requests_per_tile, weight_factors};
use super::{Aligned, Band, Finish, Method, Panel, Piece, Totals};
use crate::layout::{BLOCK, Panels, STEPS, TILES, Table, with_bits};
use crate::memory::bytes;
use crate::simd::amx::{MatrixUnit, ROWS, Shapes};
use crate::simd::{Ahead, LANES, LINE, Line, Simd, unroll};

/// In a batch of up to this many rows, vectors keep up with the memory.
const VECTOR_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub struct Matrices<U> {
    pub unit: U,
    pub planes: usize,
}

/// The columns that one instruction takes.
fn depth(panels: &Panels) -> usize {
    panels.encoding.group.min(LINE)
}

impl<U: MatrixUnit> Matrices<U> {
    fn vectors(self) -> Integers<U::S> {
        Integers { s: self.unit.simd(), planes: self.planes }
    }

    fn leaves_to_vectors(self, batch_rows: usize) -> bool {
        batch_rows <= VECTOR_ROWS.min(U::S::INTEGER_ROWS / self.planes)
    }
}

impl<U: MatrixUnit> Method for Matrices<U> {
    type S = U::S;

    /// Half of the second-level cache of the processors that have the unit.
    const BAND_BYTES: usize = 1 << 20;
    const SHARES_SCALES: bool = true;

    fn simd(self) -> U::S {
        self.unit.simd()
    }

    fn name(self) -> &'static str {
        if self.planes == 1 { "amx-int8" } else { "amx-int16" }
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        self.vectors().accepts(problem)?;
        require(problem.weights.packing.encoding.group >= BLOCK, "groups of 16 spend their time on scaling")
    }

    fn rate(self) -> f64 {
        2.5 * self.vectors().rate()
    }

    fn pass_rows(self) -> usize {
        ROWS
    }

    /// With two planes, a batch that is one band of over 500 KB takes up to 1.4 times as long as it does in two. But a band
    /// of one pass would read all weights again for the 17th row.
    fn band_bytes(self, pass_bytes: usize) -> usize {
        let least = if self.planes == 1 { Self::BAND_BYTES } else { Integers::<U::S>::BAND_BYTES };
        (2 * pass_bytes).clamp(least, Self::BAND_BYTES)
    }

    fn depth(self, panels: &Panels) -> usize {
        self.vectors().depth(panels)
    }

    /// Rows are scaled in pairs, so there must be spare factors after the last.
    fn row_lines(self, panels: &Panels) -> usize {
        self.vectors().row_lines(panels) + 1
    }

    fn stage(self, panels: &Panels, x: (DType, &[u8]), row: usize, piece: &mut Piece) {
        match self.leaves_to_vectors(piece.batch_rows) {
            true => self.vectors().stage(panels, x, row, piece),
            false => self.vectors().stage_in(Order::Bytes(depth(panels)), panels, x, row, piece),
        }
    }

    fn multiply(self, weights: &Panel<'_>, band: &Band<'_>, finish: impl Finish) {
        if self.leaves_to_vectors(band.rows.piece(band.rows.count() - 1).end) {
            return self.vectors().multiply(weights, band, finish);
        }
        let (Self { unit, planes }, &Panel { panels, lines: panel, .. }) = (self, weights);
        let (bytes, depth) = (panels.lines * LINE, depth(panels));
        let requests =
            band.passes.len() * TILES * panels.padded / BLOCK * requests_per_tile(panels.encoding.bits());
        let mut ahead = Ahead::over(weights.ahead(bytes), bytes, requests);
        let (mut totals, mut configured) = (Aligned([[[0; LANES]; TILES]; ROWS]), 0);
        let mut between = Between { codes: [[[[0; _]; _]; _]; _], sums: [[[[0; _]; _]; _]; _] };
        for pass in band.passes.clone() {
            let (rows, staged) = band.pass(pass);
            if configured != rows.len() {
                configured = rows.len();
                let (sums, x, codes) = ((rows.len(), LINE), (rows.len(), depth), (depth / 4, LINE));
                unit.configure(&Shapes::new([sums, sums, sums, sums, x, x, codes, codes]));
            }
            let (integers, factors) = quantize::split(panels, planes, rows.len(), staged);
            let (walk, totals) =
                (Walk { panels, panel, planes, integers, factors }, &mut totals.0[..rows.len()]);
            let run = match panels.table {
                Some(_) => with_planes::<U, 4, true>(planes),
                None => with_bits!(BITS = panels.encoding.bits(), with_planes::<U, BITS, false>(planes)),
            };
            (0..TILES).for_each(|tile| run(unit, &walk, tile, (&mut ahead, &mut between), totals));
            finish(0, rows.start, totals);
        }
        unit.release();
    }
}

/// The turns by which each stage follows decoding.
const MULTIPLY: usize = 2;
const STORE: usize = 3;
const SCALE: usize = 4;

/// What lies between the stages, in rings.
#[repr(C, align(64))]
struct Between {
    codes: [[[Line; STEPS]; CHUNK / BLOCK]; 4],
    /// For each plane.
    sums: [[[Line; ROWS]; 2]; 2],
}

type Run<U> = fn(U, &Walk<'_>, usize, (&mut Ahead, &mut Between), &mut [Totals]);

fn with_planes<U: MatrixUnit, const BITS: usize, const HAS_TABLE: bool>(planes: usize) -> Run<U> {
    if planes == 1 { run::<U, BITS, HAS_TABLE, 1> } else { run::<U, BITS, HAS_TABLE, 2> }
}

/// Sets one tile's totals. The registers are configured for so many rows.
#[inline(never)]
fn run<U: MatrixUnit, const BITS: usize, const HAS_TABLE: bool, const PLANES: usize>(
    unit: U,
    walk: &Walk<'_>,
    tile: usize,
    (next, between): (&mut Ahead, &mut Between),
    totals: &mut [Totals],
) {
    let s = unit.simd();
    s.enter(
        #[inline(always)]
        || {
            let (panels, mut ahead, tile, rows) = (*walk.panels, *next, tile % TILES, totals.len());
            let (depth, table) = (depth(&panels), HAS_TABLE.then(|| panels.table.unwrap_or_default()));
            let (size, in_span) = (panels.encoding.group, panels.span / panels.encoding.group);
            // Each stage has its own place in the pass.
            let (mut to_decode, mut undecoded, mut blocks) = (walk.panel, &[][..], &[][..]);
            let mut to_multiply = bytes_of(walk.integers.as_flattened());
            let (mut to_scale, mut group, mut x_factors) = (walk.panel, 0, walk.factors);
            let (groups, mut held) = (panels.padded / size, [s.zero(); ROWS]);
            for turn in 0..groups + SCALE {
                // The last turns decode the last group again, which is quicker than asking in each eighth.
                if turn < groups {
                    if undecoded.is_empty() {
                        undecoded = panels.blocks::<BITS>(to_decode.split_off(..panels.span_lines).expect("a span"));
                    }
                    blocks = undecoded.split_off(..size / BLOCK).expect("a group");
                }
                let x = if turn < MULTIPLY { None } else { to_multiply.split_off(..rows * PLANES * size) };
                let (mut scaled_rows, mut weights) = (0, [s.zero(); 2]);
                let factors = x_factors.first_chunk::<ROWS>().expect("spare factors");
                if turn >= SCALE {
                    weights = weight_factors(s, &panels, (BITS, HAS_TABLE), to_scale, group, tile);
                    (scaled_rows, x_factors, group) = (rows, &x_factors[rows..], group + 1);
                    if group == in_span {
                        (to_scale, group) = (&to_scale[panels.span_lines..], 0);
                    }
                }
                let ring = |lag: usize, length: usize| turn.wrapping_sub(lag) % length;
                let [decoded, multiplied] = between.codes.get_disjoint_mut([ring(0, 4), ring(MULTIPLY, 4)]).expect("two groups");
                let [stored, [low, high]] = between.sums.get_disjoint_mut([ring(STORE, 2), ring(SCALE, 2)]).expect("two groups");
                // Otherwise the compiler works these addresses out again in each eighth.
                let decoded = black_box(decoded);
                let own = [black_box(&blocks[0][tile]), black_box(&blocks[(blocks.len() - 1).min(1)][tile])];
                // A tile of x that comes from the second-level cache is late for two planes, though not for one. So each
                // eighth asks for two rows of the next turn's.
                let next_x = to_multiply.as_ptr().addr();
                let prefetch_x = |half: usize, eighth: usize| {
                    let first = next_x + (half * rows + 2 * eighth) * PLANES * LINE;
                    unroll!(line < 4, of 4, { s.prefetch(first + line * LINE) });
                };
                // An eighth of a turn scales two rows, and decodes two steps.
                unroll!(eighth < 8, of 8, {
                    let (half, plane) = (eighth / 4, eighth % 4 / 2);
                    if eighth.is_multiple_of(2) && plane < PLANES && (half == 0 || size > LINE) && let Some(x) = x {
                        let (x, codes) = (&x[half * rows * PLANES * LINE..], &multiplied.as_flattened().as_chunks().0[half]);
                        // SAFETY: the registers are configured for these rows and this depth, and `x` has each plane of each row.
                        unsafe { multiply::<U, PLANES>(unit, (ring(MULTIPLY, 2), plane), half == 0, (x, depth), codes) };
                    }
                    if eighth % 2 == 1 && half == 0 && plane < PLANES {
                        store(unit, (ring(STORE, 2), plane), &mut stored[plane]);
                    }
                    if 2 * eighth < scaled_rows {
                        if PLANES == 2 {
                            prefetch_x(0, eighth);
                        }
                        unroll!(second < 2, of 2, {
                            let row = 2 * eighth + second;
                            let (mut sum, own) = (s.load(&low[row]), [s.splat_bits(factors[row][0]), s.splat_bits(factors[row][1])]);
                            if PLANES == 2 {
                                sum = s.add_integers(sum, s.shift_left(s.load(&high[row]), 8));
                            }
                            if HAS_TABLE {
                                sum = s.add_integers(sum, own[1]);
                            }
                            held[row] = unit.pinned(add_group(s, HAS_TABLE, sum, weights, own, held[row]));
                        });
                    }
                    if half == 0 || size > BLOCK {
                        decode(s, (own[half], table), eighth % 4, &mut ahead, &mut decoded[half]);
                    } else {
                        off_the_straight_path();
                    }
                });
                if let [_, _, third, fourth] = blocks {
                    let later = [&third[tile], &fourth[tile]];
                    unroll!(eighth < 8, of 8, {
                        if PLANES == 2 && 2 * eighth < rows {
                            prefetch_x(1, eighth);
                        }
                        decode(s, (later[eighth / 4], table), eighth % 4, &mut ahead, &mut decoded[2 + eighth / 4]);
                    });
                }
            }
            unroll!(row < ROWS, of 16, {
                if let Some(totals) = totals.get_mut(row) {
                    totals[tile] = s.store(held[row]);
                }
            });
            *next = ahead;
        },
    );
}

/// Has the compiler lay out the other branch without a jump.
#[cold]
fn off_the_straight_path() {}

/// Decodes a quarter of a block, and makes its share of the requests.
#[inline(always)]
fn decode<S: Simd, const BITS: usize>(
    s: S,
    (block, table): (&[Line; BITS], Option<Table>),
    quarter: usize,
    ahead: &mut Ahead,
    to: &mut [Line; STEPS],
) {
    (quarter..requests_per_tile(BITS)).step_by(4).for_each(|_| ahead.request_far(s));
    let step = 2 * quarter;
    let (a, b) = (decode_levels(s, block, table, step), decode_levels(s, block, table, step + 1));
    (to[step], to[step + 1]) = (s.store(a), s.store(b));
}

/// Adds one plane's products to its sums. Those of an even group are in registers 0 and 1, and those of an odd one in 2 and 3.
/// The processor does not rename these registers, so groups take turns at as many as there are.
///
/// # Safety
/// The registers are configured for `depth`, and for as many rows as `x` has.
#[inline(always)]
unsafe fn multiply<U: MatrixUnit, const PLANES: usize>(
    unit: U,
    (parity, plane): (usize, usize),
    starts_group: bool,
    (x, depth): (&[u8], usize),
    codes: &[Line; 2 * STEPS],
) {
    macro_rules! with_registers {
        ($sums:literal += $x:literal * $codes:literal) => {{
            if starts_group {
                unit.zero::<$sums>();
            }
            // SAFETY: `codes` fills the largest register, and `x` has each plane of each row.
            unsafe {
                if plane == 0 {
                    unit.load::<$codes>(bytes(codes), LINE);
                }
                unit.load::<$x>(&x[plane * depth..], PLANES * depth);
            }
            unit.dot::<$sums, $x, $codes>();
        }};
    }
    match (parity, plane) {
        (0, 0) => with_registers!(0 += 4 * 6),
        (0, _) => with_registers!(1 += 5 * 6),
        (_, 0) if PLANES == 1 => with_registers!(2 += 5 * 7),
        (_, 0) => with_registers!(2 += 4 * 7),
        (_, _) => with_registers!(3 += 5 * 7),
    }
}

/// Stores the sums that [`multiply`] has left for a parity and a plane.
#[inline(always)]
fn store<U: MatrixUnit>(unit: U, sums: (usize, usize), to: &mut [Line; ROWS]) {
    match sums {
        (0, 0) => unit.store::<0>(to),
        (0, _) => unit.store::<1>(to),
        (_, 0) => unit.store::<2>(to),
        (_, _) => unit.store::<3>(to),
    }
}
