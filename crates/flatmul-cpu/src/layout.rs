//! The prepared layout of weights. It is the same for every instruction set and every precision.
//!
//! A *tile* is 16 weight rows, one to a lane. A *panel* is two tiles over all of K, and panels follow one another,
//! so that a product reads the weights as one stream.
//!
//! ```text
//! dense panel      for each k: 32 floats
//! quantized panel  for each group: 32 scales, 32 biases, then for each 32 columns a block of each tile
//! block            `bits` lines, which decode to 8 steps; a step has 4 neighbouring codes in each lane's bytes
//! ```
//!
//! A code is cut into fields of 8, 4, 2 and 1 bits, lowest bits first (5 = 4 + 1). The field of `w` bits takes `w`
//! lines, and step `j` lies in its line `j * w / 8`, at bit `j * w % 8` of each byte. So a shift and a mask
//! decode a field of 64 codes.

use std::ops::Range;

use flatmul_core::format::{Code, bits};
use flatmul_core::packing::Joined;
use flatmul_core::{DType, Encoding, Matrix, Packing};

use crate::memory::bytes;
use crate::simd::math::load_bf16;
use crate::simd::{LANES, LINE, Line, Simd, unroll};

/// Tiles in a panel.
pub const TILES: usize = 2;
/// Weight rows in a panel.
pub const PANEL: usize = TILES * LANES;
/// Columns in a block.
pub const BLOCK: usize = 32;
/// Steps in a block.
pub const STEPS: usize = 8;

const FIELDS: [usize; 4] = [8, 4, 2, 1];

/// Evaluates `$body` with the constant `$name` equal to `$bits`.
macro_rules! with_bits {
    ($name:ident = $bits:expr, $body:expr) => {
        with_bits!(@ $name, $bits, $body, 1 2 3 4 5 6 8)
    };
    (@ $name:ident, $bits:expr, $body:expr, $($n:literal)*) => {
        match $bits {
            $($n => {
                const $name: usize = $n;
                $body
            })*
            bits => unreachable!("codes of {bits} bits"),
        }
    };
}
pub(crate) use with_bits;

/// The sizes of one matrix's layout.
#[derive(Clone, Copy)]
pub struct Panels {
    pub encoding: Encoding,
    /// The type of the scales and biases, or of dense weights.
    pub dtype: DType,
    pub columns: usize,
    /// Lines of scales and biases at the start of a group.
    pub header: usize,
    /// Lines in a group, the header included.
    pub group_lines: usize,
    /// Lines in a panel.
    pub lines: usize,
    pub count: usize,
}

impl Panels {
    pub fn new(packing: &Packing) -> Self {
        let Packing { encoding, rows, columns, .. } = *packing;
        let [_, scales, biases] = encoding.row_bytes(encoding.group);
        let header = (scales + biases) * PANEL / LINE;
        Self {
            encoding,
            dtype: encoding.dtype(),
            columns,
            header,
            group_lines: header + TILES * encoding.group / BLOCK * encoding.bits(),
            lines: encoding.stored_bytes(PANEL, columns) / LINE,
            count: rows.div_ceil(PANEL),
        }
    }

    pub fn bytes(&self) -> usize {
        self.count * self.lines * LINE
    }

    /// The bytes of the panel that holds a row.
    fn panel_of(&self, row: usize) -> Range<usize> {
        let start = row / PANEL * self.lines * LINE;
        start..start + self.lines * LINE
    }

    /// Copies a row's stored planes into its lane.
    fn write_row(&self, packed: &mut [u8], row: usize, [codes, scales, biases]: [&[u8]; 3]) {
        let (panel, lane, size) = (&mut packed[self.panel_of(row)], row % PANEL, self.dtype.size());
        let Code::Unsigned(bits) = self.encoding.code else {
            return scatter(size, codes, &mut panel[lane * size..], PANEL * size);
        };
        let stride = self.group_lines * LINE;
        scatter(size, scales, &mut panel[lane * size..], stride);
        scatter(size, biases, &mut panel[(PANEL + lane) * size..], stride);
        with_bits!(BITS = bits, {
            let mut stored = codes.chunks_exact(4 * BITS);
            for group in panel.chunks_exact_mut(stride) {
                let blocks = group[self.header * LINE..].chunks_exact_mut(TILES * BITS * LINE);
                for (blocks, stored) in blocks.zip(&mut stored) {
                    let lines = blocks[lane / LANES * BITS * LINE..].chunks_exact_mut(LINE);
                    for (line, word) in lines.zip(to_fields::<BITS>(stored)) {
                        line.as_chunks_mut().0[lane % LANES] = word.to_le_bytes();
                    }
                }
            }
        })
    }

    /// Reads whole groups of a row, from column `first` on, into stored planes.
    pub fn read_row(&self, packed: &[u8], row: usize, first: usize, [codes, scales, biases]: [&mut [u8]; 3]) {
        let (panel, lane, size) = (&packed[self.panel_of(row)], row % PANEL, self.dtype.size());
        let Code::Unsigned(bits) = self.encoding.code else {
            return gather(size, &panel[(first * PANEL + lane) * size..], PANEL * size, codes);
        };
        let stride = self.group_lines * LINE;
        let panel = &panel[first / self.encoding.group * stride..];
        gather(size, &panel[lane * size..], stride, scales);
        gather(size, &panel[(PANEL + lane) * size..], stride, biases);
        with_bits!(BITS = bits, {
            let groups = panel.chunks_exact(stride).map(|group| &group[self.header * LINE..]);
            let blocks = groups.flat_map(|blocks| blocks.chunks_exact(TILES * BITS * LINE));
            for (blocks, stored) in blocks.zip(codes.chunks_exact_mut(4 * BITS)) {
                let block = &blocks[lane / LANES * BITS * LINE..];
                let word = |line: usize| u32::from_le_bytes(block[line * LINE..].as_chunks().0[lane % LANES]);
                from_fields::<BITS>(std::array::from_fn(word), stored);
            }
        })
    }

    /// One tile's scales and biases, from the start of a group.
    #[inline(always)]
    pub fn factors<S: Simd>(&self, s: S, group: &[Line], tile: usize) -> [S::V; 2] {
        let halves = &bytes(&group[..TILES]).as_chunks().0[..2 * TILES];
        match self.dtype {
            DType::BF16 => [load_bf16(s, &halves[tile]), load_bf16(s, &halves[TILES + tile])],
            DType::F16 => [s.load_f16(&halves[tile]), s.load_f16(&halves[TILES + tile])],
            _ => [s.load(&group[tile]), s.load(&group[TILES + tile])],
        }
    }

    /// A group's blocks, each of both tiles.
    #[inline(always)]
    pub fn blocks<'a, const BITS: usize>(&self, group: &'a [Line]) -> &'a [[[Line; BITS]; TILES]] {
        group[self.header..].as_chunks().0.as_chunks().0
    }
}

/// Copies elements of `size` bytes, 2 or 4, to places `stride` bytes apart.
fn scatter(size: usize, from: &[u8], to: &mut [u8], stride: usize) {
    let places = to.chunks_mut(stride);
    match size {
        2 => places.zip(from.as_chunks::<2>().0).for_each(|(to, from)| to[..2].copy_from_slice(from)),
        _ => places.zip(from.as_chunks::<4>().0).for_each(|(to, from)| to[..4].copy_from_slice(from)),
    }
}

/// Undoes [`scatter`].
fn gather(size: usize, from: &[u8], stride: usize, to: &mut [u8]) {
    let places = from.chunks(stride);
    match size {
        2 => places.zip(to.as_chunks_mut::<2>().0).for_each(|(from, to)| to.copy_from_slice(&from[..2])),
        _ => places.zip(to.as_chunks_mut::<4>().0).for_each(|(from, to)| to.copy_from_slice(&from[..4])),
    }
}

/// Where one field of one step lies.
struct Place {
    line: usize,
    /// Its lowest bit in a stored byte.
    stored: u32,
    /// Its lowest bit in the code.
    decoded: u32,
    /// Its bits at the bottom of each byte of a word. Zero if the code has no such field.
    mask: u32,
}

#[inline(always)]
const fn place(bits: usize, field: usize, step: usize) -> Place {
    let width = bits & FIELDS[field];
    let before = bits & !(2 * FIELDS[field] - 1);
    Place {
        line: if width == 0 { 0 } else { before + step * width / 8 },
        stored: (step * width % 8) as u32,
        decoded: before as u32,
        mask: ((1 << width) - 1) * 0x0101_0101,
    }
}

/// One lane of a block, from 32 codes in their stored bit string.
#[inline(always)]
fn to_fields<const BITS: usize>(stored: &[u8]) -> [u32; BITS] {
    let (mut codes, mut words) = ([0; BLOCK], [0; BITS]);
    bits::unpack(BITS, stored, &mut codes);
    unroll!(step < STEPS, of 8, {
        let codes = u32::from_le_bytes(codes.as_chunks().0[step]);
        for field in 0..FIELDS.len() {
            let Place { line, stored, decoded, mask } = place(BITS, field, step);
            words[line] |= (codes >> decoded & mask) << stored;
        }
    });
    words
}

/// Undoes [`to_fields`].
#[inline(always)]
fn from_fields<const BITS: usize>(words: [u32; BITS], stored: &mut [u8]) {
    let codes: [[u8; 4]; STEPS] = std::array::from_fn(|step| {
        let fields = (0..FIELDS.len()).map(|field| place(BITS, field, step));
        fields
            .fold(0, |codes, at| codes | (words[at.line] >> at.stored & at.mask) << at.decoded)
            .to_le_bytes()
    });
    bits::pack(BITS, codes.as_flattened(), stored);
}

/// One step of a block: in each lane, four codes as bytes.
#[inline(always)]
pub fn decode_step<S: Simd, const BITS: usize>(s: S, block: &[Line; BITS], step: usize) -> S::V {
    let mut codes = s.zero();
    unroll!(field < 4, of 4, {
        let Place { line, stored, decoded, mask } = place(BITS, field, step);
        if mask != 0 {
            let line = s.load(&block[line]);
            let moved =
                if stored > decoded { s.shift_right(line, stored - decoded) } else { s.shift_left(line, decoded - stored) };
            codes = s.or(codes, s.and(moved, s.splat_bits(mask << decoded)));
        }
    });
    codes
}

pub fn pack(packing: &Packing, weights: Joined<'_>, packed: &mut [u8]) {
    let panels = Panels::new(packing);
    for (row, planes) in (0..).map_while(|row| weights.row(row)).enumerate() {
        panels.write_row(packed, row, planes);
    }
}

pub fn unpack(packing: &Packing, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
    let panels = Panels::new(packing);
    let mut matrix = Matrix::zeroed(packing.encoding, rows.len(), packing.columns);
    for (to, from) in rows.enumerate() {
        panels.read_row(packed, from, 0, matrix.row_mut(to));
    }
    matrix
}
