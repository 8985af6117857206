//! AVX2 with FMA and F16C. A vector is two registers.

#![allow(
    clippy::missing_transmute_annotations,
    reason = "the signatures beside each transmute give its types"
)]

use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};

use super::{LANES, LINE, Line, Simd, intrinsics, unroll};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

type V = [__m256i; 2];

/// Applies an intrinsic to each half of its arguments.
macro_rules! halves {
    ($function:expr, $($v:expr),*) => {
        [transmute($function($(transmute($v[0])),*)), transmute($function($(transmute($v[1])),*))]
    };
}

/// Folds sixteen lanes into one with a 256-bit intrinsic, in the order of [`Simd::sum`].
macro_rules! fold {
    ($function:expr, $v:expr) => {{
        let v: __m256i = transmute($function(transmute($v[0]), transmute($v[1])));
        let v: __m256i = transmute($function(transmute(v), transmute(_mm256_permute4x64_epi64::<0x4E>(v))));
        let v: __m256i = transmute($function(transmute(v), transmute(_mm256_shuffle_epi32::<0x4E>(v))));
        let v: __m256i = transmute($function(transmute(v), transmute(_mm256_shuffle_epi32::<0xB1>(v))));
        _mm256_cvtsi256_si32(v)
    }};
}

/// The same value, which the compiler must have in a register here. Integer sums may be reordered, and it would make all
/// of a block's products first, and spill them.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut v: __m256i) -> __m256i {
    // SAFETY: it is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) v, options(nomem, nostack, preserves_flags)) };
    v
}

#[allow(clippy::useless_transmute, reason = "the macros serve integer and float intrinsics alike")]
impl Simd for Avx2 {
    type V = V;

    const NAME: &str = "avx2";
    const WIDTH: usize = 1;
    const FLOAT_ROWS: usize = 6;
    const INTEGER_ROWS: usize = 4;
    const WORD_ROWS: usize = 4;
    /// Sixteen products of 15 and 128 fit in an i16.
    const NARROW_BITS: usize = 4;
    /// A pair of such products could saturate.
    const DOTS_WHOLE_BYTES: bool = false;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            // An aligned local aligns the frame. Otherwise spilled registers can lie across cache lines and pages.
            std::hint::black_box(&MaybeUninit::<__m256i>::uninit());
            work()
        }
        // SAFETY: `self` proves that the machine has these features.
        unsafe { compiled(work) }
    }

    intrinsics! {
        fn splat_bits(bits: u32) -> V { [_mm256_set1_epi32(bits as i32); 2] }
        fn load(line: &Line) -> V { transmute(*line) }
        fn store(v: V) -> Line { transmute(v) }
        fn load_halves(bytes: &[u8; 32]) -> V {
            let packed: [__m128i; 2] = transmute(*bytes);
            halves!(_mm256_cvtepu16_epi32, packed)
        }
        fn load_bytes(bytes: &[u8; 16]) -> V {
            let packed: [i64; 2] = transmute(*bytes);
            halves!(_mm256_cvtepu8_epi32, [_mm_cvtsi64_si128(packed[0]), _mm_cvtsi64_si128(packed[1])])
        }
        fn load_nibbles(bytes: &[u8; 8]) -> V {
            let (words, places): ([i32; 2], _) = (transmute(*bytes), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            let moved: V = halves!(_mm256_srlv_epi32, [_mm256_set1_epi32(words[0]), _mm256_set1_epi32(words[1])], [places; 2]);
            halves!(_mm256_and_si256, moved, [_mm256_set1_epi32(15); 2])
        }
        fn store_halves(v: V) -> [u8; 32] {
            transmute(_mm256_permute4x64_epi64::<0xD8>(_mm256_packus_epi32(v[0], v[1])))
        }
        fn load_f16(bytes: &[u8; 32]) -> V {
            let packed: [__m128i; 2] = transmute(*bytes);
            halves!(_mm256_cvtph_ps, packed)
        }
        fn store_f16(v: V) -> [u8; 32] {
            let packed: [__m128i; 2] = halves!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, v);
            transmute(packed)
        }
        fn store_bytes(v: V) -> [u32; 4] {
            let v: V = halves!(_mm256_and_si256, v, [_mm256_set1_epi32(0xFF); 2]);
            let words = _mm256_packus_epi32(v[0], v[1]);
            let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
            transmute(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(words, words), order)))
        }

        fn add(a: V, b: V) -> V { halves!(_mm256_add_ps, a, b) }
        fn sub(a: V, b: V) -> V { halves!(_mm256_sub_ps, a, b) }
        fn mul(a: V, b: V) -> V { halves!(_mm256_mul_ps, a, b) }
        fn div(a: V, b: V) -> V { halves!(_mm256_div_ps, a, b) }
        fn mul_add(a: V, b: V, c: V) -> V { halves!(_mm256_fmadd_ps, a, b, c) }
        fn max(a: V, b: V) -> V { halves!(_mm256_max_ps, a, b) }
        fn sum(v: V) -> f32 { f32::from_bits(fold!(_mm256_add_ps, v) as u32) }
        fn largest(v: V) -> f32 { f32::from_bits(fold!(_mm256_max_ps, v) as u32) }
        fn to_integers(v: V) -> V { halves!(_mm256_cvtps_epi32, v) }
        fn to_floats(v: V) -> V { halves!(_mm256_cvtepi32_ps, v) }

        fn add_integers(a: V, b: V) -> V { halves!(_mm256_add_epi32, a, b) }
        fn max_integers(a: V, b: V) -> V { halves!(_mm256_max_epi32, a, b) }
        fn sum_integers(v: V) -> i32 { fold!(_mm256_add_epi32, v) }
        fn largest_integer(v: V) -> i32 { fold!(_mm256_max_epi32, v) }
        fn select_less(a: V, b: V, yes: V, no: V) -> V {
            let less: V = halves!(_mm256_cmpgt_epi32, b, a);
            halves!(_mm256_blendv_epi8, no, yes, less)
        }
        fn and(a: V, b: V) -> V { halves!(_mm256_and_si256, a, b) }
        fn or(a: V, b: V) -> V { halves!(_mm256_or_si256, a, b) }
        fn xor(a: V, b: V) -> V { halves!(_mm256_xor_si256, a, b) }
        fn shift_left(v: V, bits: u32) -> V { halves!(_mm256_sllv_epi32, v, [_mm256_set1_epi32(bits as i32); 2]) }
        fn shift_right(v: V, bits: u32) -> V { halves!(_mm256_srlv_epi32, v, [_mm256_set1_epi32(bits as i32); 2]) }
        fn zip(a: V, b: V) -> [V; 2] {
            let (low, high): (V, V) = (halves!(_mm256_unpacklo_epi32, a, b), halves!(_mm256_unpackhi_epi32, a, b));
            let first: V = halves!(_mm256_permute2x128_si256::<0x20>, low, high);
            let second: V = halves!(_mm256_permute2x128_si256::<0x31>, low, high);
            [[first[0], second[0]], [first[1], second[1]]]
        }
        fn look_up(table: [u8; 16], v: V) -> V { halves!(_mm256_shuffle_epi8, [[table; 2]; 2], v) }
        fn widen_sums(sums: V) -> V { halves!(_mm256_madd_epi16, sums, [_mm256_set1_epi16(1); 2]) }
        fn dot_words(sums: &mut [V; 2], codes: &[V; 2], x: u32) {
            let products: V = halves!(_mm256_madd_epi16, codes[0], [_mm256_set1_epi32(x as i32); 2]);
            let added: V = halves!(_mm256_add_epi32, sums[0], products);
            sums[0] = halves!(pinned, added)
        }
        fn word_planes(a: V, b: V) -> V {
            // Each four lanes first give one word of their even halves, and one of their odd halves.
            let picks = [_mm256_set1_epi64x(0x0D0C_0504_0908_0100); 2];
            let (a, b): (V, V) = (halves!(_mm256_shuffle_epi8, a, picks), halves!(_mm256_shuffle_epi8, b, picks));
            let (a, b) = (_mm256_unpacklo_epi32(a[0], a[1]), _mm256_unpacklo_epi32(b[0], b[1]));
            let planes = [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)];
            halves!(_mm256_permutevar8x32_epi32, planes, [_mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); 2])
        }
        fn prefetch(address: usize) { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
    }

    /// A whole square would need twice the registers there are. So four words of eight rows are taken at a time, and
    /// the loads do all the moving between a register's halves.
    #[inline(always)]
    fn transpose_rows(self, rows: &[&[u8; LINE]; LANES], to: &mut [Line; LANES]) {
        unroll!(half < 2, of 2, {
            unroll!(quarter < 4, of 4, {
                let words = |row: usize| rows[8 * half + row].as_chunks::<16>().0[quarter];
                // SAFETY: `self` proves that the machine has AVX2, and the transmutes are between plain data of one size.
                let columns: [[u32; 8]; 4] = unsafe {
                    let mut v = [_mm256_setzero_si256(); 4];
                    unroll!(i < 4, of 4, { v[i] = _mm256_setr_m128i(transmute(words(i)), transmute(words(i + 4))) });
                    unroll!(_round < 2, of 2, {
                        v = [
                            _mm256_unpacklo_epi32(v[0], v[2]),
                            _mm256_unpackhi_epi32(v[0], v[2]),
                            _mm256_unpacklo_epi32(v[1], v[3]),
                            _mm256_unpackhi_epi32(v[1], v[3]),
                        ];
                    });
                    transmute(v)
                };
                unroll!(i < 4, of 4, { to[4 * quarter + i].as_chunks_mut().0[half] = columns[i] });
            });
        });
    }

    #[inline(always)]
    fn dot<const BITS: usize>(self, sums: V, codes: V, x: u32) -> V {
        let x = self.splat_bits(x);
        // SAFETY: `self` proves that the machine has AVX2, and the transmutes change nothing.
        unsafe {
            if BITS <= Self::NARROW_BITS {
                let pairs: V = halves!(_mm256_maddubs_epi16, codes, x);
                let sums: V = halves!(_mm256_add_epi16, sums, pairs);
                halves!(pinned, sums)
            } else {
                assert!(BITS < 8);
                self.add_integers(sums, self.widen_sums(halves!(_mm256_maddubs_epi16, codes, x)))
            }
        }
    }
}
