//! The kinds of element in a cache, and how each becomes f32.

use flatmul_core::DType;
use flatmul_core::format::Small;

use crate::layout::codes::{E4M3_DIVISOR, as_f16};
use crate::memory::{bytes, bytes_mut};
use crate::simd::math::{load_floats, round_to};
use crate::simd::{LANES, Simd};

/// Elements in a *piece* of a row. A group is whole pieces.
pub const PIECE: usize = 2 * LANES;

#[derive(Clone, Copy)]
pub enum Elements {
    Floats(DType),
    /// Every float type holds an E4M3 number, so these need no rounding.
    Fp8,
    /// Codes of so many bits. Each is `scale * code + bias`, rounded to the operation's type.
    Affine(usize, Rounding),
}

#[derive(Clone, Copy)]
pub enum Rounding {
    /// To bf16 in two instructions, where no scale or bias is over [`Rounding::SPLIT_LIMIT`].
    Split,
    To(DType),
}

impl Rounding {
    pub const SPLIT_LIMIT: f32 = 1e30;

    #[inline(always)]
    fn apply<S: Simd>(self, s: S, v: S::V) -> S::V {
        match self {
            // Veltkamp's split: in `2^16 v + v` the second term keeps 8 bits, with ties to even. A subnormal that is made
            // of bf16 factors has no more than those.
            Self::Split => s.mul_add(v, s.splat(-65536.0), s.mul(v, s.splat(65537.0))),
            Self::To(dtype) => round_to(s, dtype, v),
        }
    }
}

/// Evaluates `$body` with `$name` equal to `$elements`, as a constant for all usual kinds. It belongs inside
/// [`Simd::enter`], whose closure would capture the constant as a variable.
macro_rules! with_elements {
    ($name:ident = $elements:expr, $body:expr) => {{
        use flatmul_core::DType::{BF16, F16};
        use $crate::attention::elements::Elements::{Affine, Floats, Fp8};
        use $crate::attention::elements::Rounding::{Split, To};
        with_elements!(@ $name, $elements, $body,
            Floats(BF16) => Floats(BF16),
            Floats(F16) => Floats(F16),
            Floats(_) => Floats(flatmul_core::DType::F32),
            Fp8 => Fp8,
            Affine(4, Split) => Affine(4, Split),
            Affine(_, Split) => Affine(8, Split),
            Affine(4, To(dtype)) => Affine(4, To(dtype)),
            Affine(_, To(dtype)) => Affine(8, To(dtype))
        )
    }};
    (@ $name:ident, $elements:expr, $body:expr, $($pattern:pat => $value:expr),*) => {
        match $elements {
            $($pattern => {
                let $name = $value;
                $body
            })*
        }
    };
}
pub(super) use with_elements;

impl Elements {
    /// How many lie in 32 bits.
    #[inline(always)]
    pub fn in_word(self) -> usize {
        match self {
            Self::Floats(dtype) => 4 / dtype.size(),
            Self::Fp8 => 4,
            Self::Affine(bits, _) => 32 / bits,
        }
    }

    /// Element number `index` of each lane's word. `factors` has each lane's scale and bias.
    #[inline(always)]
    pub fn of_words<S: Simd>(self, s: S, words: S::V, index: usize, [scale, bias]: [S::V; 2]) -> S::V {
        let index = index as u32;
        match self {
            Self::Floats(DType::BF16) if index == 0 => s.shift_left(words, 16),
            Self::Floats(DType::BF16) => s.and(words, s.splat_bits(0xFFFF_0000)),
            Self::Floats(DType::F16) => f16_half(s, words, index),
            Self::Floats(_) => words,
            Self::Fp8 => {
                let halves = as_f16::<S, false>(s, Small::E4M3, s.shift_left(words, 8 - index % 2 * 8));
                s.mul(f16_half(s, halves, index / 2), s.splat(E4M3_DIVISOR))
            }
            Self::Affine(bits, rounding) => {
                // A code may stay where it is in its half of the word, if the scale is divided instead. That is exact
                // for bf16, whose last bit is 16 above that of f32.
                let place = index * bits as u32;
                let kept = if matches!(rounding, Rounding::Split) { place % 16 } else { 0 };
                let codes =
                    s.and(s.shift_right(words, place - kept), s.splat_bits(((1 << bits) - 1) << kept));
                let scale = s.mul(scale, s.splat(1.0 / (1 << kept) as f32));
                rounding.apply(s, s.mul_add(s.to_floats(codes), scale, bias))
            }
        }
    }

    /// Bytes in a piece.
    #[inline(always)]
    pub fn piece_bytes(self) -> usize {
        4 * PIECE / self.in_word()
    }

    /// The elements of a whole piece. `factors` has their scale and bias in every lane.
    #[inline(always)]
    pub fn of_piece<S: Simd>(self, s: S, piece: &[u8], [scale, bias]: [S::V; 2]) -> [S::V; 2] {
        match self {
            Self::Floats(dtype) => [load_floats(s, dtype, piece, 0), load_floats(s, dtype, piece, LANES)],
            Self::Fp8 => {
                let mut line = [[0; LANES]];
                for (half, &code) in bytes_mut(&mut line).as_chunks_mut().0.iter_mut().zip(piece) {
                    *half = (u16::from(code) << 8).to_le_bytes();
                }
                let line = [s.store(as_f16::<S, false>(s, Small::E4M3, s.load(&line[0])))];
                let (halves, divisor) = (bytes(&line).as_chunks().0, s.splat(E4M3_DIVISOR));
                [s.mul(s.load_f16(&halves[0]), divisor), s.mul(s.load_f16(&halves[1]), divisor)]
            }
            Self::Affine(bits, rounding) => {
                let [low, high] = match bits {
                    4 => [s.load_nibbles(&piece.as_chunks().0[0]), s.load_nibbles(&piece.as_chunks().0[1])],
                    _ => [s.load_bytes(&piece.as_chunks().0[0]), s.load_bytes(&piece.as_chunks().0[1])],
                };
                [
                    rounding.apply(s, s.mul_add(s.to_floats(low), scale, bias)),
                    rounding.apply(s, s.mul_add(s.to_floats(high), scale, bias)),
                ]
            }
        }
    }
}

/// The f16 in the lower (0) or the upper (1) half of each lane.
#[inline(always)]
fn f16_half<S: Simd>(s: S, words: S::V, half: u32) -> S::V {
    s.load_f16(&s.store_halves(s.and(s.shift_right(words, 16 * half), s.splat_bits(0xFFFF))))
}

#[cfg(test)]
mod tests {
    use flatmul_core::random::Random;

    use super::*;
    use crate::simd::portable::Portable;

    #[test]
    fn the_split_rounds_as_bf16_does() {
        let (s, mut random) = (Portable, Random::new(1));
        for _ in 0..5_000 {
            // Exponents that are close make ties, and the lowest make subnormals.
            let exponent = [0, 120, 218][random.below(3)];
            let mut factor = || {
                (random.below(2) << 31 | (exponent + random.below(8)) << 23 | random.below(128) << 16) as u32
            };
            let factors = [(); 2].map(|()| std::array::from_fn(|_| factor()));
            let words = std::array::from_fn(|_| random.bits() as u32);
            for bits in [4, 8] {
                let index = random.below(32 / bits);
                let [split, plain] = [Rounding::Split, Rounding::To(DType::BF16)].map(|rounding| {
                    Elements::Affine(bits, rounding).of_words(s, words, index, factors).map(f32::from_bits)
                });
                assert_eq!(split, plain);
            }
        }
    }
}
