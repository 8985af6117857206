//! f32 products: `Exact`, and at every precision the weights that have no integer products.
//!
//! K is walked in chunks. A chunk of weights is decoded once into the first-level cache, each weight as
//! `code * scale + bias`, and serves every pass of the band. Its products are summed in order from zero and then
//! join the total, which keeps the error of a long sum small. A staged pass holds, for each chunk, each row.

use flatmul_core::DType;
use flatmul_core::format::CHUNK;
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;

use super::decode::Decoder;
use super::{Aligned, BAND_ROWS, Band, Finish, Method, Panel, Piece, Totals, integer, rescaled};
use crate::layout::{Panels, TILES};
use crate::simd::math::load_floats;
use crate::simd::product::tile;
use crate::simd::{Ahead, LANES, LINE, Line, Simd, unroll, with_rows};

const CHUNK_LINES: usize = CHUNK / LANES;

#[derive(Clone, Copy)]
pub struct Floats<S>(pub S);

impl<S: Simd> Method for Floats<S> {
    type S = S;

    /// Activations stream from the shared cache at two bytes a cycle, which costs less than decoding more often.
    const BAND_BYTES: usize = 4 << 20;
    const SHARES_SCALES: bool = false;

    fn simd(self) -> S {
        self.0
    }

    fn name(self) -> &'static str {
        "f32"
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        let has_integers = integer::suits(problem).is_ok() || rescaled::suits(problem).is_ok();
        require(!has_integers, "quantized weights below `exact` take integer activations")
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

    fn stage(self, panels: &Panels, (dtype, x): (DType, &[u8]), row: usize, piece: &mut Piece) {
        let (s, rows, first) = (self.0, piece.rows, piece.columns.start);
        let [words] = piece.parts([(CHUNK, self.row_lines(panels) * LANES)]);
        let lines: &mut [Line] = words.as_chunks_mut().0;
        s.enter(
            #[inline(always)]
            || {
                for line in 0..lines.len() / rows {
                    let place = (line / CHUNK_LINES * rows + row) * CHUNK_LINES + line % CHUNK_LINES;
                    lines[place] = s.store(load_floats(s, dtype, x, first + line * LANES));
                }
            },
        );
    }

    fn multiply(self, panel: &Panel<'_>, band: &Band<'_>, finish: impl Finish) {
        let rows = band.rows.piece(band.passes.start).start..band.rows.piece(band.passes.end - 1).end;
        let mut totals = Aligned([[[0; LANES]; TILES]; BAND_ROWS]);
        if const { S::WIDTH == TILES } {
            walk::<S, TILES>(self.0, panel, band, &mut totals.0);
        } else {
            walk::<S, 1>(self.0, panel, band, &mut totals.0);
        }
        finish(0, rows.start, &mut totals.0[..rows.len()]);
    }
}

fn walk<S: Simd, const WIDTH: usize>(s: S, panel: &Panel<'_>, band: &Band<'_>, totals: &mut [Totals]) {
    let panels = panel.panels;
    let mut decoded = Aligned([[[0; LANES]; WIDTH]; CHUNK]);
    let chunk_lines = CHUNK / panels.span * panels.span_lines;
    let chunk_bytes = chunk_lines * LINE;
    let next = panel.ahead(2 * chunk_bytes);
    // With one row, the way through the cache would cost more than the products.
    let (rows, staged) = band.pass(band.passes.start);
    let lone_row = (band.passes.len() * rows.len() == 1 && !panels.encoding.across()).then_some(staged);
    for (index, chunk) in panel.lines.chunks(chunk_lines).enumerate() {
        let (decoded, columns) = (&mut decoded.0, CHUNK.min(panels.columns - index * CHUNK));
        let requests = TILES / WIDTH * band.passes.len() * CHUNK;
        let mut ahead = Ahead::over(next + index * chunk_bytes, chunk_bytes, requests);
        for first in (0..TILES).step_by(WIDTH) {
            let decoder = Decoder { s, panel, chunk, column: index * CHUNK, first };
            if let Some(x) = lone_row {
                let x = x[index * CHUNK_LINES..].as_flattened();
                decoder.multiply::<WIDTH>(x, &mut ahead, &mut totals[0][first..]);
                continue;
            }
            decoder.store(decoded);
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
                s,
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
