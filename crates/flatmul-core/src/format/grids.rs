//! GGUF's types that spend less than a code on each element. They are *expanded* to one code each, with the same values.
//!
//! The IQ types hold indices into a *grid*, whose points have four or eight elements. An element becomes a code of four bits:
//! its place among the type's magnitudes, and above that its sign. The files in `grids/` have the points of ggml's grids, as
//! tools/gguf_grids.py writes them: a u16 for each, with the first element's place in the lowest bits.

use std::ops::Range;

use super::gguf::{Block, nest};
use super::{Encoding, Matrix, bits};

/// The most in a block.
const ELEMENTS: usize = 256;

/// The codes of a block, its f16, and the integer of each group. Those after the last group are not used.
type Expanded = ([u8; ELEMENTS], [u8; 2], [u8; 16]);

#[derive(Clone, Copy)]
pub struct Expansion {
    elements: usize,
    bytes: usize,
    expand: fn(&[u8]) -> Expanded,
}

impl Expansion {
    pub fn named(name: &str) -> Option<Self> {
        let (bytes, expand): (_, fn(&[u8]) -> Expanded) = match name {
            "tq1_0" => (54, tq1_0),
            "ptq1_0" => return Some(Self { elements: 128, bytes: 28, expand: ptq1_0 }),
            "iq1_s" => (50, iq1_s),
            "iq1_m" => (56, iq1_m),
            "iq2_xxs" => (66, iq2_xxs),
            "iq2_xs" => (74, iq2_xs),
            "iq2_s" => (82, iq2_s),
            "iq3_xxs" => (98, iq3_xxs),
            "iq3_s" => (110, iq3_s),
            _ => return None,
        };
        Some(Self { elements: ELEMENTS, bytes, expand })
    }

    pub fn block(self) -> Block {
        Block::sized(self.elements, self.bytes)
    }

    /// `encoding` is that of the planes.
    pub(super) fn read(
        self,
        encoding: Encoding,
        rows: usize,
        columns: usize,
        blocks: &[u8],
    ) -> Matrix<'static> {
        let (kind, groups) = (encoding.scale.expect("blocks have scales"), self.elements / encoding.group);
        let mut planes = encoding.plane_bytes(rows, columns).map(Vec::with_capacity);
        for (codes, factor, numbers) in blocks.chunks(self.bytes).map(self.expand) {
            let packed = &mut [0; ELEMENTS][..self.elements / 8 * encoding.bits()];
            bits::pack(encoding.bits(), &codes[..self.elements], packed);
            planes[0].extend(&*packed);
            match kind.is_nested() {
                true => nest(kind, factor, &numbers[..groups], &mut planes[1]),
                false => (0..groups).for_each(|_| planes[1].extend(factor)),
            }
        }
        Matrix::new(encoding, rows, columns, planes.map(Into::into)).expect("the blocks fit the shape")
    }
}

/// Integer number `index` of a string of integers of `width` bits, up to 16.
fn field(string: &[u8], width: usize, index: usize) -> usize {
    let (first, last) = (index * width / 8, (index * width + width - 1) / 8);
    let word = string[first..=last].iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte));
    word >> (index * width % 8) & ((1 << width) - 1)
}

/// Eight signs, of which seven are stored. The last makes the number of minuses even.
fn with_parity(seven: usize) -> usize {
    seven | (seven.count_ones() as usize % 2) << 7
}

/// The codes of a block whose grid has points of `SIZE` elements. `point` gives the index of each point in turn, and
/// `signs` the signs of each eight elements.
fn codes<const SIZE: usize>(
    grid: &[u8],
    point: impl Fn(usize) -> usize,
    signs: impl Fn(usize) -> usize,
) -> [u8; ELEMENTS] {
    let (mut codes, width) = ([0; ELEMENTS], 16 / SIZE);
    for (index, codes) in codes.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
        let (places, signs) = (field(grid, 16, point(index)), signs(index * SIZE / 8) >> (index * SIZE % 8));
        *codes = std::array::from_fn(|i| {
            (places >> (i * width) & ((1 << width) - 1) | (signs >> i & 1) << 3) as u8
        });
    }
    codes
}

/// The integers of `count` groups, each `2 * stored + 1`.
fn odd(count: usize, stored: impl Fn(usize) -> usize) -> [u8; 16] {
    std::array::from_fn(|group| if group < count { 2 * stored(group) as u8 + 1 } else { 0 })
}

/// The codes of runs of bytes. A byte is a fraction, whose digits in base 3 are those of elements a run's length apart.
fn ternary(runs: [(&[u8], Range<usize>); 3]) -> [u8; ELEMENTS] {
    let mut codes = [0; ELEMENTS];
    for (run, elements) in runs {
        for (codes, power) in codes[elements].chunks_mut(run.len()).zip([1, 3, 9, 27, 81]) {
            for (code, byte) in codes.iter_mut().zip(run) {
                *code = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
            }
        }
    }
    codes
}

fn tq1_0(block: &[u8]) -> Expanded {
    let runs = [(&block[..32], 0..160), (&block[32..48], 160..240), (&block[48..52], 240..256)];
    (ternary(runs), [block[52], block[53]], [0; 16])
}

fn ptq1_0(block: &[u8]) -> Expanded {
    let runs = [(&block[..16], 0..80), (&block[16..24], 80..120), (&block[24..26], 120..128)];
    (ternary(runs), [block[26], block[27]], [0; 16])
}

static IQ1: &[u8] = include_bytes!("grids/iq1_s.bin");

/// A group has a u16: the upper three bits of each of its four points, three of its scale, and the sign of its offset.
fn iq1_s(block: &[u8]) -> Expanded {
    let (low, rest) = (&block[2..], |group| field(&block[34..], 16, group));
    let point = |i: usize| usize::from(low[i]) | (rest(i / 4) >> (i % 4 * 3) & 7) << 8;
    let codes = codes::<8>(IQ1, point, |i| (rest(i / 4) >> 15) * 0xFF);
    (codes, [block[0], block[1]], odd(8, |group| rest(group) >> 12 & 7))
}

/// A point has a nibble, with its upper three bits and the sign of its offset. Each of four u16 has four scales of three
/// bits, and a nibble of the block's f16.
fn iq1_m(block: &[u8]) -> Expanded {
    let (upper, word) = (|i| field(&block[32..], 4, i), |i| field(&block[48..], 16, i));
    let codes = codes::<8>(IQ1, |i| usize::from(block[i]) | (upper(i) & 7) << 8, |i| (upper(i) >> 3) * 0xFF);
    let factor = (0..4).fold(0, |factor, i| factor | word(i) >> 12 << (4 * i)) as u16;
    (codes, factor.to_le_bytes(), odd(16, |group| word(group / 4) >> (group % 4 * 3) & 7))
}

/// A group has the bytes of four points, and a u32 with seven signs for each and four bits of its scale.
fn iq2_xxs(block: &[u8]) -> Expanded {
    let group = |group: usize| &block[2 + 8 * group..];
    let signs = |i: usize| with_parity(field(&group(i / 4)[4..], 7, i % 4));
    let codes = codes::<8>(include_bytes!("grids/iq2_xxs.bin"), |i| group(i / 4)[i % 4].into(), signs);
    (codes, [block[0], block[1]], odd(8, |index| usize::from(group(index)[7] >> 4)))
}

/// A point has a u16: nine bits of its index, and seven signs. The scales are nibbles.
fn iq2_xs(block: &[u8]) -> Expanded {
    let word = |i| field(&block[2..], 16, i);
    let codes =
        codes::<8>(include_bytes!("grids/iq2_xs.bin"), |i| word(i) & 511, |i| with_parity(word(i) >> 9));
    (codes, [block[0], block[1]], odd(16, |group| field(&block[66..], 4, group)))
}

/// The points' low bytes, the signs, the points' upper two bits, and the scales' nibbles.
fn iq2_s(block: &[u8]) -> Expanded {
    let point = |i: usize| usize::from(block[2 + i]) | field(&block[66..], 2, i) << 8;
    let codes = codes::<8>(include_bytes!("grids/iq2_s.bin"), point, |i| block[34 + i].into());
    (codes, [block[0], block[1]], odd(16, |group| field(&block[74..], 4, group)))
}

/// The points' bytes, and then for each group a u32 as in [`iq2_xxs`]. Its scales count in quarters, which are two eighths.
fn iq3_xxs(block: &[u8]) -> Expanded {
    let group = |group: usize| &block[66 + 4 * group..];
    let signs = |i: usize| with_parity(field(group(i / 4), 7, i % 4));
    let codes = codes::<4>(include_bytes!("grids/iq3_xxs.bin"), |i| block[2 + i].into(), signs);
    (
        codes,
        [block[0], block[1]],
        odd(8, |index| usize::from(group(index)[3] >> 4)).map(|quarters| 2 * quarters),
    )
}

/// The points' low bytes, their top bits, the signs, and the scales' nibbles.
fn iq3_s(block: &[u8]) -> Expanded {
    let point = |i: usize| usize::from(block[2 + i]) | field(&block[66..], 1, i) << 8;
    let codes = codes::<4>(include_bytes!("grids/iq3_s.bin"), point, |i| block[74 + i].into());
    (codes, [block[0], block[1]], odd(8, |group| field(&block[106..], 4, group)))
}
