//! The layout of prepared weights: the order in which the matrix instructions want them. decode.cuh reads it.
//!
//! Weights are cut into tiles of 64 rows, and tiles into units of 128 columns, padded with zeros. A tile's units
//! follow each other, and one bulk copy moves a unit:
//!
//! ```text
//! unit    slab 0, slab 1, then for each group and each pair of rows: two scales, two biases
//! slab    64 columns, as 128 threads' words: planes of four words a thread, then of two, then of one
//! thread  4p + q has rows 2p and 2p + 1, and of each eight columns the pair 2q and 2q + 1
//! words   sixteen pairs, the two rows in turn. The words' low halves make one string of bits, which has the
//!         pairs' first codes, and their high halves another, which has the second
//! ```
//!
//! So one shift and one mask give both halves of an operand register, at any width.

use std::ops::Range;

use flatmul_core::format::bits;
use flatmul_core::packing::{Joined, Part};
use flatmul_core::{Encoding, Matrix, Packing};

use crate::settings::Settings;

pub const TILE_ROWS: usize = 64;
pub const UNIT_K: usize = 128;
pub const SLAB_K: usize = 64;

/// One slab of a pair of rows, a code to a word.
type Codes = [[u32; SLAB_K]; 2];

/// The tiles that some rows touch.
pub fn tiles_of(part: &Part) -> Range<usize> {
    part.first / TILE_ROWS..(part.first + part.rows).div_ceil(TILE_ROWS)
}

/// The first code of one of a thread's pairs, as a row and a column.
fn place(quarter: usize, pair: usize) -> (usize, usize) {
    (pair % 2, pair / 2 * 8 + quarter * 2)
}

/// The byte of a slab at which one of a thread's words starts.
fn word_offset(bits: usize, thread: usize, word: usize) -> usize {
    let plane = word / 4 * 4;
    let (first, width) = match bits - plane {
        4.. => (plane, 4),
        2.. if word < plane + 2 => (plane, 2),
        _ => (word, 1),
    };
    first * 512 + (thread * width + word - first) * 4
}

fn weave<const BITS: usize>(codes: &Codes, row_pair: usize, slab: &mut [u8]) {
    for quarter in 0..4 {
        let mut words = [0; BITS];
        for pair in 0..16 {
            let ((row, column), start) = (place(quarter, pair), pair * BITS);
            let [low, high] = [0, 1].map(|half| codes[row][column + half] << (start % 16));
            for piece in 0..(start % 16 + BITS).div_ceil(16) {
                words[start / 16 + piece] |= low >> (16 * piece) & 0xFFFF | high >> (16 * piece) << 16;
            }
        }
        for (i, word) in words.into_iter().enumerate() {
            slab[word_offset(BITS, 4 * row_pair + quarter, i)..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }
}

/// One row of a slab.
fn unweave(bits: usize, slab: &[u8], row: usize) -> [u32; SLAB_K] {
    std::array::from_fn(|column| {
        let (thread, start) = (row / 2 * 4 + column % 8 / 2, (column / 8 * 2 + row % 2) * bits);
        let piece = |i: usize| {
            let at = word_offset(bits, thread, start / 16 + i) + column % 2 * 2;
            u32::from(u16::from_le_bytes([slab[at], slab[at + 1]])) << (16 * i)
        };
        (0..(start % 16 + bits).div_ceil(16)).map(piece).sum::<u32>() >> (start % 16)
            & u32::MAX >> (32 - bits)
    })
}

/// Up to a slab of stored codes, padded with zeros.
fn read_codes(width: usize, stored: &[u8]) -> [u32; SLAB_K] {
    let mut padded = [0; 4 * SLAB_K];
    padded[..stored.len()].copy_from_slice(stored);
    match width {
        32 => std::array::from_fn(|i| u32::from_le_bytes(padded.as_chunks().0[i])),
        16 => std::array::from_fn(|i| u16::from_le_bytes(padded.as_chunks().0[i]).into()),
        _ => {
            let mut codes = [0; SLAB_K];
            bits::unpack(width, &padded, &mut codes);
            codes.map(u32::from)
        }
    }
}

fn write_codes(width: usize, codes: [u32; SLAB_K], stored: &mut [u8]) {
    if width <= 8 {
        bits::pack(width, &codes.map(|code| code as u8)[..stored.len() * 8 / width], stored);
    } else {
        for (stored, code) in stored.chunks_mut(width / 8).zip(codes) {
            stored.copy_from_slice(&code.to_le_bytes()[..width / 8]);
        }
    }
}

/// The sizes of one prepared matrix.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    encoding: Encoding,
    columns: usize,
    tiles: usize,
    /// Units in a tile.
    pub units: usize,
    pub unit_bytes: usize,
}

impl Layout {
    pub fn of(packing: &Packing) -> Self {
        let Packing { encoding, rows, columns, .. } = *packing;
        let (tiles, units) = (rows.div_ceil(TILE_ROWS), columns.div_ceil(UNIT_K));
        Self { encoding, columns, tiles, units, unit_bytes: encoding.stored_bytes(TILE_ROWS, UNIT_K) }
    }

    pub fn tile_bytes(&self) -> usize {
        self.units * self.unit_bytes
    }

    pub fn bytes(&self) -> usize {
        self.tiles * self.tile_bytes()
    }

    /// Those of decode.cuh.
    pub(crate) fn settings(&self) -> Settings {
        let encoding = self.encoding;
        let group = encoding.scale.map_or(0, |_| encoding.group);
        Settings::default()
            .set("BITS", encoding.bits())
            .set("GROUP", group)
            .set_type("STORED", encoding.dtype())
    }

    /// The bytes of a tile that hold one slab.
    fn slab(&self, slab: usize) -> Range<usize> {
        let bytes = TILE_ROWS * SLAB_K * self.encoding.bits() / 8;
        let start = slab / 2 * self.unit_bytes + slab % 2 * bytes;
        start..start + bytes
    }

    /// The bytes of a tile at which a row's scales (0) or biases (1) start, group by group.
    fn parameters(&self, row: usize, which: usize) -> impl Iterator<Item = usize> {
        let (size, groups) = (self.encoding.dtype().size(), UNIT_K / self.encoding.group);
        let first = self.slab(1).end + (row / 2 * 4 + which * 2 + row % 2) * size;
        let units = (first..).step_by(self.unit_bytes);
        units.flat_map(move |unit| (0..groups).map(move |group| unit + group * 2 * TILE_ROWS * size))
    }

    pub fn pack(&self, weights: Joined<'_>, packed: &mut [u8]) {
        let (width, size) = (self.encoding.bits(), self.encoding.dtype().size());
        let weave = match width {
            1 => weave::<1>,
            2 => weave::<2>,
            3 => weave::<3>,
            4 => weave::<4>,
            5 => weave::<5>,
            6 => weave::<6>,
            8 => weave::<8>,
            16 => weave::<16>,
            32 => weave::<32>,
            _ => unreachable!("codes of {width} bits"),
        };
        for (index, tile) in packed.chunks_mut(self.tile_bytes()).enumerate() {
            let rows: [_; TILE_ROWS] =
                std::array::from_fn(|row| weights.row(index * TILE_ROWS + row).unwrap_or_default());
            for slab in 0..self.columns.div_ceil(SLAB_K) {
                let codes = |planes: [&[u8]; 3]| {
                    read_codes(width, planes[0].chunks(8 * width).nth(slab).unwrap_or_default())
                };
                for (row_pair, pair) in rows.as_chunks::<2>().0.iter().enumerate() {
                    weave(&pair.map(codes), row_pair, &mut tile[self.slab(slab)]);
                }
            }
            for (row, planes) in rows.iter().enumerate() {
                for (which, plane) in planes[1..].iter().enumerate() {
                    for (value, at) in plane.chunks(size).zip(self.parameters(row, which)) {
                        tile[at..][..size].copy_from_slice(value);
                    }
                }
            }
        }
    }

    pub fn unpack(&self, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
        let (width, size) = (self.encoding.bits(), self.encoding.dtype().size());
        let mut matrix = Matrix::zeroed(self.encoding, rows.len(), self.columns);
        for (index, row) in rows.enumerate() {
            let (tile, row) = (&packed[row / TILE_ROWS * self.tile_bytes()..], row % TILE_ROWS);
            let [codes, scales, biases] = matrix.row_mut(index);
            for (slab, stored) in codes.chunks_mut(8 * width).enumerate() {
                write_codes(width, unweave(width, &tile[self.slab(slab)], row), stored);
            }
            for (which, plane) in [scales, biases].into_iter().enumerate() {
                for (value, at) in plane.chunks_mut(size).zip(self.parameters(row, which)) {
                    value.copy_from_slice(&tile[at..][..size]);
                }
            }
        }
        matrix
    }
}
