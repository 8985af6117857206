//! f32 products: `Exact`, and at every precision the weights that integer.rs does not take.
//!
//! K is walked in chunks. A chunk of weights is decoded once into the first-level cache, each weight as
//! `code * scale + bias`, and serves every pass of the band. Its products are summed in order from zero and then
//! join the total, which keeps the error of a long sum small. A staged pass holds, for each chunk, each row.

use std::ops::Range;

use flatmul_core::DType;
use flatmul_core::format::{CHUNK, Code, Small};
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;

use super::{BAND_ROWS, Band, Method, Panel, Totals, integer};
use crate::layout::{BLOCK, Panels, STEPS, TILES, decode_step, float_step, levels_of_e2m1, with_bits};
use crate::memory::bytes;
use crate::simd::math::{load_floats, with_dtype};
use crate::simd::product::{Singles, tile};
use crate::simd::{Ahead, LANES, LINE, Line, Simd, unroll, with_rows};

const CHUNK_LINES: usize = CHUNK / LANES;

#[repr(align(64))]
struct Aligned<T>(T);

#[derive(Clone, Copy)]
pub struct Floats<S>(pub S);

impl<S: Simd> Method for Floats<S> {
    type S = S;

    /// Activations stream from the shared cache at two bytes a cycle, which costs less than decoding more often.
    const BAND_BYTES: usize = 4 << 20;

    fn simd(self) -> S {
        self.0
    }

    fn name(self) -> &'static str {
        "f32"
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        require(integer::suits(problem).is_err(), "quantized weights below `exact` take integer activations")
    }

    fn rate(self) -> f64 {
        1.0
    }

    fn pass_rows(self) -> usize {
        S::FLOAT_ROWS
    }

    fn depth(self, _panels: &Panels) -> usize {
        CHUNK
    }

    fn row_lines(self, panels: &Panels) -> usize {
        panels.columns.div_ceil(CHUNK) * CHUNK_LINES
    }

    fn stage<'a>(
        self,
        panels: &Panels,
        dtype: DType,
        rows: usize,
        x: impl Fn(usize) -> &'a [u8],
        to: &mut [Line],
    ) {
        let s = self.0;
        s.enter(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let x = x(row);
                    for line in 0..panels.columns.div_ceil(LANES) {
                        let place = (line / CHUNK_LINES * rows + row) * CHUNK_LINES + line % CHUNK_LINES;
                        to[place] = s.store(load_floats(s, dtype, x, line * LANES));
                    }
                }
            },
        );
    }

    fn multiply(self, panel: &Panel<'_>, band: &Band<'_>, finish: impl Fn(usize, &[Totals])) {
        let rows = band.rows.piece(band.passes.start).start..band.rows.piece(band.passes.end - 1).end;
        let mut totals = Aligned([[[0; LANES]; TILES]; BAND_ROWS]);
        if const { S::WIDTH == TILES } {
            walk::<S, TILES>(self.0, panel, band, &mut totals.0);
        } else {
            walk::<S, 1>(self.0, panel, band, &mut totals.0);
        }
        finish(rows.start, &totals.0[..rows.len()]);
    }
}

fn walk<S: Simd, const WIDTH: usize>(s: S, panel: &Panel<'_>, band: &Band<'_>, totals: &mut [Totals]) {
    let panels = panel.panels;
    let mut decoded = Aligned([[[0; LANES]; WIDTH]; CHUNK]);
    let chunk_lines = CHUNK / panels.span * panels.span_lines;
    for (index, chunk) in panel.lines.chunks(chunk_lines).enumerate() {
        let (decoded, columns) = (&mut decoded.0, CHUNK.min(panels.columns - index * CHUNK));
        let requests = TILES / WIDTH * band.passes.len() * CHUNK;
        let mut ahead =
            Ahead::over(chunk.as_ptr().addr() + 2 * chunk_lines * LINE, chunk_lines * LINE, requests);
        for first in (0..TILES).step_by(WIDTH) {
            match panels.encoding.code {
                Code::Float(dtype) => widen(s, dtype, chunk, first, decoded),
                _ if panels.encoding.across() => {
                    let tables = std::array::from_fn(|v| {
                        Table::new(panel, first + v, index * CHUNK..index * CHUNK + columns)
                    });
                    decode::<S, WIDTH, true>(s, panels, chunk, first, Some(&tables), decoded)
                }
                _ => decode::<S, WIDTH, false>(s, panels, chunk, first, None, decoded),
            }
            let mut totals = &mut *totals;
            for pass in band.passes.clone() {
                let (rows, staged) = band.pass(pass);
                let x = staged[index * rows.len() * CHUNK_LINES..].as_flattened();
                with_rows!(ROWS = rows.len(), up to S::FLOAT_ROWS, {
                    add_chunk::<S, ROWS, WIDTH>(s, x, &decoded[..columns], first, &mut ahead, totals)
                });
                totals = &mut totals[rows.len()..];
            }
        }
    }
}

/// A chunk of dense weights as f32, for the tiles from `first` on.
fn widen<S: Simd, const WIDTH: usize>(
    s: S,
    dtype: DType,
    chunk: &[Line],
    first: usize,
    to: &mut [[Line; WIDTH]],
) {
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                for (to, column) in to.iter_mut().zip(bytes(chunk).chunks_exact(TILES * LANES * DTYPE.size()))
                {
                    unroll!(v < WIDTH, of 2, {
                        to[v] = s.store(load_floats(s, DTYPE, column, (first + v) % TILES * LANES));
                    });
                }
            })
        },
    );
}

/// Where groups run along N: one tile's scale and bias for each column of a chunk, as [`Panels::factors`] has them.
struct Table([[f32; CHUNK]; 2]);

impl Table {
    #[inline(always)]
    fn new(&Panel { panels, index, packed, .. }: &Panel<'_>, tile: usize, columns: Range<usize>) -> Self {
        let (encoding, mut sides) = (panels.encoding, [[0.0; CHUNK]; 2]);
        let kind = encoding.scale.expect("only groups run along N");
        for (side, values) in sides.iter_mut().enumerate().take(encoding.side_planes()) {
            let plane = &packed[panels.across((index * TILES + tile) * LANES, side)];
            kind.widen(&plane[columns.start * kind.size()..], &mut values[..columns.len()]);
        }
        if encoding.side_planes() == 1 {
            sides = panels.grid().map(|factor| sides[0].map(|scale| scale * factor));
        }
        Self(sides)
    }
}

/// A chunk of quantized weights as f32, for the tiles from `first` on. There are `tables` if groups run `ACROSS`.
fn decode<S: Simd, const WIDTH: usize, const ACROSS: bool>(
    s: S,
    panels: &Panels,
    chunk: &[Line],
    first: usize,
    tables: Option<&[Table; WIDTH]>,
    to: &mut [[Line; WIDTH]; CHUNK],
) {
    let decoder = Decoder::<S, WIDTH, ACROSS> { s, panels, chunk, first, tables };
    match panels.encoding.code {
        Code::Small(Small::E2M1) => decoder.run::<4>(
            to,
            #[inline(always)]
            |block, step| floats_of_bytes(s, levels_of_e2m1(s, decode_step(s, block, step))),
        ),
        Code::Small(Small::E4M3) => decoder.run::<8>(
            to,
            #[inline(always)]
            |block, step| float_step(s, Small::E4M3, &block[step]),
        ),
        Code::Small(Small::E5M2) => decoder.run::<8>(
            to,
            #[inline(always)]
            |block, step| float_step(s, Small::E5M2, &block[step]),
        ),
        code => with_bits!(BITS = code.bits(), {
            decoder.run::<BITS>(
                to,
                #[inline(always)]
                |block, step| floats_of_bytes(s, decode_step(s, block, step)),
            )
        }),
    }
}

#[inline(always)]
fn floats_of_bytes<S: Simd>(s: S, codes: S::V) -> [S::V; 4] {
    let mut floats = [codes; 4];
    unroll!(byte < 4, of 4, {
        floats[byte] = s.to_floats(s.and(s.shift_right(codes, 8 * byte as u32), s.splat_bits(0xFF)));
    });
    floats
}

struct Decoder<'a, S, const WIDTH: usize, const ACROSS: bool> {
    s: S,
    panels: &'a Panels,
    chunk: &'a [Line],
    first: usize,
    tables: Option<&'a [Table; WIDTH]>,
}

impl<S: Simd, const WIDTH: usize, const ACROSS: bool> Decoder<'_, S, WIDTH, ACROSS> {
    /// `step` gives the four columns of one step of a block.
    fn run<const BITS: usize>(
        &self,
        to: &mut [[Line; WIDTH]; CHUNK],
        step: impl Fn(&[Line; BITS], usize) -> [S::V; 4],
    ) {
        let Self { s, panels, chunk, first, tables } = *self;
        s.enter(
            #[inline(always)]
            || {
                let (group, mut places) = (panels.encoding.group, to.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate());
                for span in chunk.chunks_exact(panels.span_lines) {
                    for ((block, blocks), (place, to)) in panels.blocks::<BITS>(span).iter().enumerate().zip(&mut places) {
                        for v in 0..WIDTH {
                            let mut factors = [s.zero(); 2];
                            unroll!(j < STEPS, of 8, {
                                if !ACROSS && (j == 0 || 4 * j == group) {
                                    factors = panels.factors(s, span, (block * BLOCK + 4 * j) >> group.ilog2(), first + v);
                                }
                                let columns = step(&blocks[first + v], j);
                                unroll!(i < 4, of 4, {
                                    if let (true, Some(tables)) = (ACROSS, tables) {
                                        let ([scales, biases], column) = (&tables[v].0, place * BLOCK + 4 * j + i);
                                        factors = [s.splat(scales[column]), s.splat(biases[column])];
                                    }
                                    to[4 * j + i][v] = s.store(s.mul_add(columns[i], factors[0], factors[1]));
                                });
                            });
                        }
                    }
                }
            },
        );
    }
}

#[inline(never)]
fn add_chunk<S: Simd, const ROWS: usize, const WIDTH: usize>(
    s: S,
    x: &[u32],
    weights: &[[Line; WIDTH]],
    first: usize,
    next: &mut Ahead,
    totals: &mut [Totals],
) {
    s.enter(
        #[inline(always)]
        || {
            let (mut ahead, totals) = (*next, &mut totals[..ROWS]);
            let mut next_x = Ahead::over(x.as_ptr().addr() + 4 * ROWS * CHUNK, 4 * ROWS * CHUNK, CHUNK);
            let sums = tile::<_, ROWS, WIDTH>(
                Singles(s),
                x,
                CHUNK,
                weights,
                #[inline(always)]
                || {
                    ahead.request(s);
                    next_x.request(s);
                },
            );
            unroll!(r < ROWS, of 12, {
                unroll!(v < WIDTH, of 2, {
                    let total = &mut totals[r][(first + v) % TILES];
                    *total = s.store(s.add(s.load(total), sums[r][v]));
                });
            });
            *next = ahead;
        },
    );
}
