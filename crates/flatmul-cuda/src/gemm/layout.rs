//! The layout of prepared weights: the order in which the matrix instructions want them. decode.cuh reads it,
//! and weights/prepare.cu writes it on the GPU.
//!
//! Weights are cut into tiles of 64 rows, and tiles into units of 128 columns, padded with zeros. A tile's units
//! follow each other, and one bulk copy moves a unit:
//!
//! ```text
//! unit    slab 0, slab 1, then for each span and each pair of rows a record
//! slab    64 columns, as 128 threads' words: planes of four words a thread, then of two, then of one
//! thread  4p + q has rows 2p and 2p + 1, and of each eight columns the pair 2q and 2q + 1
//! words   sixteen pairs, the two rows in turn. The words' low halves make one string of bits, which has the
//!         pairs' first codes, and their high halves another, which has the second
//! record  each number of the span's scales, for both rows; then the same of its biases. A span is the fewest whole
//!         groups whose scales fill whole words
//! ```
//!
//! So one shift and one mask give both halves of an operand register, at any width. Only codes of four bits that index a
//! table lie otherwise, since they are looked up four neighbours at a time: each pair is a byte, with its first code below.
//!
//! Where groups run along N, a record has the scales and then the biases of a thread's four columns in a step of 16:
//! one for each group of rows, step and quarter. A group of 128 rows keeps its two tiles' units together, with the
//! records between their codes. Any global scale follows the last tile, as an f32 factor for each row.

use std::ops::Range;

use flatmul_core::format::{Code, Levels, Offset, Scale, bits};
use flatmul_core::packing::{Joined, Part};
use flatmul_core::{Encoding, Matrix, Packing, declare};

use super::arithmetic::{Form, Unit};
use crate::settings::{Kinds, Settings};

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

/// [`weave`] for the codes of a table.
fn weave_bytes(codes: &Codes, row_pair: usize, slab: &mut [u8]) {
    for (index, byte) in slab[64 * row_pair..][..64].iter_mut().enumerate() {
        let (row, column) = place(index / 16, index % 16);
        *byte = (codes[row][column] | codes[row][column + 1] << 4) as u8;
    }
}

/// One row of a slab that [`weave_bytes`] wrote.
fn unweave_bytes(slab: &[u8], row: usize) -> [u32; SLAB_K] {
    std::array::from_fn(|column| {
        let (thread, pair) = (row / 2 * 4 + column % 8 / 2, column / 8 * 2 + row % 2);
        u32::from(slab[16 * thread + pair] >> (column % 2 * 4) & 15)
    })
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

/// A table as decode.cuh looks it up: each value is its distance from a pivot, which has seven bits.
#[derive(Default)]
struct Distances {
    words: [u32; 4],
    pivot: i8,
    /// Whether the first eight values lie below the pivot. All others lie above it.
    falls: bool,
}

impl Distances {
    fn of(levels: Levels) -> Self {
        let values = levels.values();
        let least = values.iter().fold(0, |least, &value| value.min(least));
        let falls = values.iter().any(|value| value.abs_diff(least) > 127);
        let pivot = if falls { 0 } else { least };
        let is_on_its_side = |code: usize| (values[code] < pivot) == (falls && code < 8);
        assert!((0..16).all(is_on_its_side), "a wide table has its negative values first");
        let bytes = values.map(|value| value.abs_diff(pivot));
        Self {
            words: std::array::from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word])),
            pivot,
            falls,
        }
    }
}

declare! {
    /// What weights/prepare.cu needs of a [`Layout`].
    pub struct Sizes {
        units: i32,
        unit_bytes: i32,
        code_bytes: i32,
        twins: i32,
        span: i32,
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
    /// Of a unit with its records, and of its codes alone.
    pub unit_bytes: usize,
    code_bytes: usize,
}

impl Layout {
    pub fn of(packing: &Packing) -> Self {
        let Packing { encoding, rows, columns, .. } = *packing;
        let (tiles, units) = (rows.div_ceil(TILE_ROWS), columns.div_ceil(UNIT_K));
        let [code_bytes, scales, biases] = encoding.plane_bytes(TILE_ROWS, UNIT_K);
        Self { encoding, columns, tiles, units, unit_bytes: code_bytes + scales + biases, code_bytes }
    }

    fn has_pairs_in_bytes(&self) -> bool {
        matches!(self.encoding.code, Code::Table(levels) if levels.bits() == 4)
    }

    /// The tiles that share their records.
    fn twins(&self) -> usize {
        self.encoding.sharers()[1].div_ceil(TILE_ROWS)
    }

    pub fn tile_bytes(&self) -> usize {
        self.units * (self.code_bytes + (self.unit_bytes - self.code_bytes) / self.twins())
    }

    /// Where the factor of a row's global scale lies.
    pub fn factor_at(&self, row: usize) -> usize {
        self.tiles * self.tile_bytes() + if self.encoding.has_global() { 4 * row } else { 0 }
    }

    pub fn bytes(&self) -> usize {
        self.factor_at(self.tiles * TILE_ROWS)
    }

    fn span(&self) -> usize {
        match self.encoding.scale {
            Some(scale) if !scale.is_nested() => self.encoding.group * 2usize.div_ceil(scale.size()),
            _ => UNIT_K,
        }
    }

    pub(crate) fn sizes(&self) -> Sizes {
        Sizes {
            units: self.units as i32,
            unit_bytes: self.unit_bytes as i32,
            code_bytes: self.code_bytes as i32,
            twins: self.twins() as i32,
            span: self.span() as i32,
        }
    }

    /// The registers in which a thread holds one slab's scales and biases, as they are stored or as floats.
    pub fn side_words(&self) -> usize {
        let (encoding, groups) = (self.encoding, SLAB_K.div_ceil(self.encoding.group));
        let size = encoding.scale.map_or(0, |scale| scale.size().max(2));
        if encoding.across() {
            size * encoding.side_planes() + 4
        } else {
            groups * size * encoding.side_planes() / 2
        }
    }

    /// Those of decode.cuh.
    pub(crate) fn settings(&self, by_quads: bool) -> Settings {
        let (encoding, Kinds { code, scale, floats }) = (self.encoding, Kinds::of(self.encoding));
        let (table, zero) = match encoding.code {
            Code::Table(levels) => (Distances::of(levels), 128),
            _ => (Distances::default(), encoding.zero()),
        };
        Settings::default()
            .declare::<Form>()
            .declare::<Unit>()
            .set("BITS", encoding.bits())
            .set_variant("CODE", code)
            .set("TABLE_WORDS", table.words.map(|word| format!("{word}u")).join(", "))
            .set("PIVOT", table.pivot)
            .set("FALLS", table.falls)
            .set("ZERO", zero)
            .set("GROUP", encoding.scale.map_or(0, |_| encoding.group))
            .set_variant("SCALE", scale)
            .set_type("STORED", floats)
            .set("IN_ITEM", encoding.scale.map_or(1, Scale::in_item))
            .set("NESTED_STEP", format!("{:?}f", encoding.scale.map_or(1.0, Scale::step)))
            .set("SIDES", encoding.side_planes())
            .set("POINTS", encoding.offset == Offset::Point)
            .set("ACROSS", encoding.across())
            .set("SPAN", self.span())
            .set("BY_QUADS", by_quads)
    }

    /// Where a unit of the tile that has `row` starts, or that of the first of two twins.
    fn unit(&self, row: usize, unit: usize) -> usize {
        let twins = self.twins();
        (row / TILE_ROWS / twins * self.units + unit) * (self.unit_bytes + (twins - 1) * self.code_bytes)
    }

    /// The bytes that hold one slab of the tile that has `row`.
    fn slab(&self, row: usize, slab: usize) -> Range<usize> {
        let bytes = self.code_bytes / 2;
        let start =
            self.unit(row, slab / 2) + row / TILE_ROWS % self.twins() * self.unit_bytes + slab % 2 * bytes;
        start..start + bytes
    }

    /// Calls `copy` with the bytes of each number in a row's plane of scales (0) or biases (1), and those that it has
    /// in the layout. Of rows that share them, only the first has any.
    fn each_number(&self, row: usize, side: usize, mut copy: impl FnMut(Range<usize>, Range<usize>)) {
        let (encoding, sides) = (self.encoding, self.encoding.side_planes());
        let Some(scale) =
            encoding.scale.filter(|_| side < sides && row.is_multiple_of(encoding.sharers()[1]))
        else {
            return;
        };
        let mut copy = |stored: usize, column: usize, in_records: usize, size: usize| {
            let at = self.unit(row, column / UNIT_K) + self.code_bytes + in_records;
            copy(stored..stored + size, at..at + size)
        };
        if encoding.across() {
            for column in 0..self.columns {
                let record =
                    row % TILE_ROWS / encoding.group * 32 + column % UNIT_K / 16 * 4 + column % 8 / 2;
                let index = (record * sides + side) * 4 + column % 16 / 8 * 2 + column % 2;
                copy(column * scale.size(), column, index * scale.size(), scale.size());
            }
            return;
        }
        let (span, length) = (self.span(), encoding.row_bytes(self.columns)[1]);
        let (bytes, items) = (encoding.row_bytes(span)[1], encoding.scale_items(span));
        for (column, stored) in (0..self.columns).step_by(span).zip((0..).step_by(bytes)) {
            let record = column % UNIT_K / span * 32 + row % TILE_ROWS / 2;
            for (offset, size) in items.clone().filter(|item| stored + item.0 < length) {
                copy(
                    stored + offset,
                    column,
                    2 * ((record * sides + side) * bytes + offset) + row % 2 * size,
                    size,
                );
            }
        }
    }

    pub fn pack(&self, weights: &Joined<'_>, packed: &mut [u8]) {
        let width = self.encoding.bits();
        let weave = match width {
            1 => weave::<1>,
            2 => weave::<2>,
            3 => weave::<3>,
            4 if self.has_pairs_in_bytes() => weave_bytes,
            4 => weave::<4>,
            5 => weave::<5>,
            6 => weave::<6>,
            8 => weave::<8>,
            16 => weave::<16>,
            32 => weave::<32>,
            _ => unreachable!("codes of {width} bits"),
        };
        for first in (0..self.tiles).map(|tile| tile * TILE_ROWS) {
            let rows: [_; TILE_ROWS] =
                std::array::from_fn(|row| weights.row(first + row).unwrap_or_default());
            for slab in 0..self.columns.div_ceil(SLAB_K) {
                let codes = |planes: [&[u8]; 3]| {
                    read_codes(width, planes[0].chunks(8 * width).nth(slab).unwrap_or_default())
                };
                let target = &mut packed[self.slab(first, slab)];
                for (row_pair, pair) in rows.as_chunks::<2>().0.iter().enumerate() {
                    weave(&pair.map(codes), row_pair, target);
                }
            }
            for (row, planes) in (first..weights.rows()).zip(rows) {
                for (side, plane) in planes[1..].iter().enumerate() {
                    self.each_number(row, side, |from, to| packed[to].copy_from_slice(&plane[from]));
                }
            }
        }
        weights.write_factors(&mut packed[self.factor_at(0)..self.bytes()]);
    }

    pub fn unpack(&self, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
        let (width, mut matrix) =
            (self.encoding.bits(), Matrix::zeroed(self.encoding, rows.len(), self.columns));
        for (index, row) in rows.enumerate() {
            let [codes, scales, biases] = matrix.row_mut(index);
            for (slab, stored) in codes.chunks_mut(8 * width).enumerate() {
                let (slab, row) = (&packed[self.slab(row, slab)], row % TILE_ROWS);
                let codes = if self.has_pairs_in_bytes() {
                    unweave_bytes(slab, row)
                } else {
                    unweave(width, slab, row)
                };
                write_codes(width, codes, stored);
            }
            for (side, plane) in [scales, biases].into_iter().enumerate() {
                self.each_number(row, side, |to, from| plane[to].copy_from_slice(&packed[from]));
            }
        }
        matrix
    }
}
