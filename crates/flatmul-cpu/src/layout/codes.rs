//! A *block*: 32 columns of one tile's codes, in `bits` lines.
//!
//! It decodes to 8 *steps*, each of which has 4 neighbouring codes in each lane's bytes. A code is cut into fields of
//! 8, 4, 2 and 1 bits, lowest bits first (5 = 4 + 1). The field of `w` bits takes `w` lines, and step `j` lies in its
//! line `j * w / 8`, at bit `j * w % 8` of each byte. So a shift and a mask decode a field of 64 codes.
//!
//! Floats of eight bits go through f16, so each half of their lines has two neighbouring codes of every lane.

use flatmul_core::format::{Small, bits};

use super::{BLOCK, STEPS};
use crate::memory::bytes;
use crate::simd::{LANES, LINE, Line, Simd, unroll};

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

/// The two places in a line that have a lane's pairs of bytes.
fn pairs(lane: usize, in_halves: bool) -> [usize; 2] {
    if in_halves { [lane, LANES + lane] } else { [2 * lane, 2 * lane + 1] }
}

/// Writes one lane of a block, from up to 32 codes in their stored bit string.
#[inline(always)]
pub fn write_lane<const BITS: usize>(block: &mut [u8], lane: usize, in_halves: bool, stored: &[u8]) {
    let mut padded = [0; BLOCK];
    let stored = if stored.len() < 4 * BITS {
        padded[..stored.len()].copy_from_slice(stored);
        &padded
    } else {
        stored
    };
    let [low, high] = pairs(lane, in_halves);
    for (line, word) in block.as_chunks_mut::<LINE>().0.iter_mut().zip(to_fields::<BITS>(stored)) {
        let line = line.as_chunks_mut().0;
        (line[low], line[high]) = ((word as u16).to_le_bytes(), ((word >> 16) as u16).to_le_bytes());
    }
}

/// Undoes [`write_lane`].
#[inline(always)]
pub fn read_lane<const BITS: usize>(block: &[u8], lane: usize, in_halves: bool, stored: &mut [u8]) {
    let ([low, high], mut whole) = (pairs(lane, in_halves), [0; BLOCK]);
    let word = |line: usize| {
        let pair = |at: usize| u32::from(u16::from_le_bytes(block[line * LINE..].as_chunks().0[at]));
        pair(low) | pair(high) << 16
    };
    from_fields::<BITS>(std::array::from_fn(word), &mut whole);
    stored.copy_from_slice(&whole[..stored.len()]);
}

/// What [`levels_of_e2m1`] gives for zero.
pub const E2M1_ZERO: f32 = 12.0;

/// E2M1 codes as the unsigned integers `2 * value + 12`, in each byte.
#[inline(always)]
pub fn levels_of_e2m1<S: Simd>(s: S, codes: S::V) -> S::V {
    s.look_up([12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0], codes)
}

/// What [`as_f16`] has divided E4M3 values by.
pub const E4M3_DIVISOR: f32 = 256.0;

/// The floats in the upper byte of each half of a lane, as f16. `FINITE` says that they all are.
#[inline(always)]
pub fn as_f16<S: Simd, const FINITE: bool>(s: S, small: Small, v: S::V) -> S::V {
    if small == Small::E5M2 {
        return s.and(v, s.splat_bits(0xFF00_FF00));
    }
    let magnitudes = s.and(s.shift_right(v, 1), s.splat_bits(0x3F80_3F80));
    let signed = s.or(magnitudes, s.and(v, s.splat_bits(0x8000_8000)));
    // Only a NaN carries into the top bit of the exponent.
    let nans = s.and(s.add_integers(magnitudes, s.splat_bits(0x0080_0080)), s.splat_bits(0x4000_4000));
    if FINITE { signed } else { s.or(signed, nans) }
}

/// One step of a block of 8-bit floats, as [`as_f16`] has them: a vector for each of its columns.
#[inline(always)]
pub fn float_step<S: Simd, const FINITE: bool>(s: S, small: Small, line: &Line) -> [S::V; 4] {
    let v = s.load(line);
    let lines = [
        s.store(as_f16::<S, FINITE>(s, small, s.shift_left(v, 8))),
        s.store(as_f16::<S, FINITE>(s, small, v)),
    ];
    let halves = bytes(&lines).as_chunks().0;
    [s.load_f16(&halves[0]), s.load_f16(&halves[2]), s.load_f16(&halves[1]), s.load_f16(&halves[3])]
}
