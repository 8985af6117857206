//! From stored rows to panels. Sixteen words of each of a tile's rows are transposed at a time, which gives each row its lane.

use std::sync::Mutex;

use flatmul_core::dtype::bytes_of;
use flatmul_core::format::Code;
use flatmul_core::packing::Joined;

use super::codes::to_fields;
use super::{BLOCK, PANEL, Panels, TILES, with_bits};
use crate::memory::bytes;
use crate::simd::{Ahead, Aligned, LANES, LINE, Line, Simd, unroll};
use crate::threads::Threads;

/// One plane of a tile's rows. Those past the last are empty.
type Rows<'a> = [&'a [u8]; LANES];

/// Bytes below which packing is not worth a dispatch.
const PARALLEL_BYTES: usize = 1 << 16;

/// The line of each row from byte `start` on, with zeros past its end.
#[cold]
fn padded(rows: &Rows<'_>, start: usize) -> [[u8; LINE]; LANES] {
    rows.map(|row| {
        let (mut line, rest) = ([0; LINE], row.get(start..).unwrap_or_default());
        line[..rest.len().min(LINE)].copy_from_slice(&rest[..rest.len().min(LINE)]);
        line
    })
}

/// Fills each square from a line of each row, from line number `first` on.
#[inline(never)]
fn transpose_lines<S: Simd>(s: S, rows: &Rows<'_>, first: usize, squares: &mut [[Line; LANES]]) {
    s.enter(
        #[inline(always)]
        || {
            for (to, start) in squares.iter_mut().zip((first * LINE..).step_by(LINE)) {
                let (last, short);
                let (rows, start) = if rows[LANES - 1].len() >= start + LINE {
                    (rows, start)
                } else {
                    last = padded(rows, start);
                    short = last.each_ref().map(|line| &line[..]);
                    (&short, 0)
                };
                let mut square = [&[0; LINE]; LANES];
                unroll!(pair < 8, of 8, {
                    unroll!(i < 2, of 2, {
                        let line = &rows[2 * pair + i][start..start + LINE];
                        // Loads that straddle cache lines would wait for their misses in turn.
                        s.prefetch(line.as_ptr().addr() + 2 * LINE);
                        square[2 * pair + i] = &line.as_chunks().0[0];
                    });
                });
                s.transpose_rows(&square, to);
            }
        },
    );
}

/// Copies numbers of one, two or four bytes, in the order in which they are stored.
struct Numbers<'a, S> {
    s: S,
    rows: &'a Rows<'a>,
    square: Aligned<[[Line; LANES]; 1]>,
    /// The byte of a row after those in `square`.
    end: usize,
}

impl<'a, S: Simd> Numbers<'a, S> {
    #[inline(always)]
    fn new(s: S, rows: &'a Rows<'a>) -> Self {
        Self { s, rows, square: Aligned([[[0; LANES]; LANES]]), end: 0 }
    }

    /// From byte `from` of each row to the start of `to`, side by side.
    #[inline(always)]
    fn copy(&mut self, from: usize, to: &mut [u8], size: usize) {
        let s = self.s;
        if from >= self.end {
            transpose_lines(s, self.rows, from / LINE, &mut self.square.0);
            self.end = (from + 1).next_multiple_of(LINE);
        }
        let word = s.shift_right(s.load(&self.square.0[0][from / 4 % LANES]), from as u32 % 4 * 8);
        match size {
            1 => to[..LANES].copy_from_slice(bytes_of(&s.store_bytes(s.and(word, s.splat_bits(0xFF))))),
            2 => to[..2 * LANES].copy_from_slice(&s.store_halves(s.and(word, s.splat_bits(0xFFFF)))),
            _ => to[..LINE].copy_from_slice(bytes(&[s.store(word)])),
        }
    }
}

fn pack_numbers<S: Simd>(s: S, panels: &Panels, tile: usize, planes: &[Rows<'_>; 3], panel: &mut [u8]) {
    let (encoding, row) = (panels.encoding, tile * LANES);
    s.enter(
        #[inline(always)]
        || {
            if let Code::Float(dtype) = encoding.code {
                let (size, mut numbers) = (dtype.size(), Numbers::new(s, &planes[0]));
                for (column, to) in panel.chunks_exact_mut(PANEL * size).enumerate() {
                    numbers.copy(column * size, &mut to[row * size..], size);
                }
            }
            for side in 0..if encoding.across() { 0 } else { encoding.side_planes() } {
                let mut numbers = Numbers::new(s, &planes[1 + side]);
                panels.each_number(
                    row,
                    0,
                    side,
                    encoding.row_bytes(panels.columns)[1],
                    #[inline(always)]
                    |from, to, size| numbers.copy(from, &mut panel[to..], size),
                );
            }
        },
    );
}

fn pack_codes<S: Simd, const BITS: usize>(
    s: S,
    panels: &Panels,
    tile: usize,
    [codes, sides @ ..]: &[Rows<'_>; 3],
    panel: &mut [u8],
) {
    let (in_halves, blocks) = (panels.in_halves(), panels.columns.div_ceil(BLOCK));
    s.enter(
        #[inline(always)]
        || {
            // Memory is idle meanwhile, so the next panel's scales and biases are requested.
            let mut ahead = sides.map(|[row, ..]| {
                Ahead::over(row.as_ptr().addr() + PANEL * row.len(), LANES * row.len(), blocks)
            });
            // Sixteen blocks.
            let Aligned(squares) = &mut Aligned([[[0; LANES]; LANES]; BITS]);
            for (block, start) in (0..blocks).zip(panels.block_starts(tile * LANES, 0)) {
                if block % LANES == 0 {
                    let count = ((blocks - block) * BITS).div_ceil(LANES).min(BITS);
                    transpose_lines(s, codes, block / LANES * BITS, &mut squares[..count]);
                }
                ahead.iter_mut().for_each(|ahead| ahead.request(s));
                let words = &squares.as_flattened().as_chunks().0[block % LANES];
                panel[start..][..BITS * LINE]
                    .copy_from_slice(bytes(&to_fields::<S, BITS>(s, words, in_halves)));
            }
        },
    );
}

/// Writes one panel, apart from the padding of K. That has the same places in every panel.
pub fn pack_panel<S: Simd>(s: S, panels: &Panels, weights: &Joined<'_>, index: usize, panel: &mut [u8]) {
    for tile in 0..TILES {
        let rows: [_; LANES] =
            std::array::from_fn(|lane| weights.row(index * PANEL + tile * LANES + lane).unwrap_or_default());
        let planes = [0, 1, 2].map(|plane| rows.map(|row| row[plane]));
        pack_numbers(s, panels, tile, &planes, panel);
        if panels.encoding.scale.is_some() {
            with_bits!(BITS = panels.encoding.bits(), pack_codes::<S, BITS>(s, panels, tile, &planes, panel));
        }
    }
}

impl Panels {
    /// Writes what follows the panels, into zeros.
    pub fn pack_tail(&self, weights: &Joined<'_>, tail: &mut [u8]) {
        weights.write_factors(&mut tail[..self.factor_at(weights.rows())]);
        let firsts = (0..).step_by(self.encoding.group).take_while(|_| self.encoding.across());
        for (row, planes) in firsts.map_while(|row| Some((row, weights.row(row)?))) {
            for side in 0..self.encoding.side_planes() {
                tail[self.across(row, side)].copy_from_slice(planes[1 + side]);
            }
        }
    }
}

pub fn pack<S: Simd>(s: S, threads: &Threads, panels: &Panels, weights: &Joined<'_>, packed: &mut [u8]) {
    let (parallel, (body, tail)) = (packed.len() >= PARALLEL_BYTES, packed.split_at_mut(panels.body()));
    let places = Vec::from_iter(body.chunks_mut(panels.lines * LINE).map(Mutex::new));
    threads.run(places.len(), parallel, &|index, _| {
        pack_panel(s, panels, weights, index, &mut places[index].lock().expect("one task has each panel"));
    });
    panels.pack_tail(weights, tail);
}
