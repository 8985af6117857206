//! AVX-512 with VNNI. A vector is one register.
//!
//! The BF16 dot product is not used: it takes subnormals as zero, which other processors would be slow to imitate.

#![allow(
    clippy::missing_transmute_annotations,
    reason = "the signatures beside each transmute give its types"
)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Line, Simd, intrinsics, unroll};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

#[inline(always)]
fn float(v: __m512i) -> __m512 {
    // SAFETY: both are 64 bytes of plain data.
    unsafe { transmute(v) }
}

#[inline(always)]
fn bits(v: __m512) -> __m512i {
    // SAFETY: both are 64 bytes of plain data.
    unsafe { transmute(v) }
}

/// Folds sixteen floats into one, in the order of [`Simd::sum`].
macro_rules! fold {
    ($eights:expr, $fours:expr, $v:expr) => {{
        let v = $eights(_mm512_castps512_ps256($v), _mm512_extractf32x8_ps::<1>($v));
        let v = $fours(_mm256_castps256_ps128(v), _mm256_extractf128_ps::<1>(v));
        let v = $fours(v, _mm_movehl_ps(v, v));
        _mm_cvtss_f32($fours(v, _mm_movehdup_ps(v)))
    }};
}

/// The integer kernels have some ten thousand calls of this and of [`dot_words`]. A function that has the instructions'
/// features is simplified once, before it is inlined, and references need no copies. An `#[inline(always)]` method that
/// takes vectors is simplified again at each call, which is much slower to compile.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dot_row(sums: &mut [__m512i; 2], codes: &[__m512i; 2], x: u32) {
    let x = _mm512_set1_epi32(x as i32);
    unroll!(v < 2, of 2, { sums[v] = _mm512_dpbusd_epi32(sums[v], codes[v], x) });
}

/// The compiler would split the intrinsic into two instructions, for their shorter latency.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn dot_words(sums: &mut [__m512i; 2], codes: &[__m512i; 2], x: u32) {
    let x = _mm512_set1_epi32(x as i32);
    unroll!(v < 2, of 2, {
        // SAFETY: the function has the instruction's feature, and it touches only these registers.
        unsafe {
            std::arch::asm!(
                "vpdpwssd {}, {}, {}",
                inout(zmm_reg) sums[v], in(zmm_reg) codes[v], in(zmm_reg) x,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    });
}

impl Simd for Avx512 {
    type V = __m512i;

    const NAME: &str = "avx512";
    const WIDTH: usize = 2;
    const FLOAT_ROWS: usize = 12;
    const INTEGER_ROWS: usize = 12;
    const WORD_ROWS: usize = 12;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        #[inline(never)]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the machine has these features.
        unsafe { compiled(work) }
    }

    intrinsics! {
        fn splat_bits(bits: u32) -> __m512i { _mm512_set1_epi32(bits as i32) }
        fn load(line: &Line) -> __m512i { transmute(*line) }
        fn store(v: __m512i) -> Line { transmute(v) }
        fn load_halves(bytes: &[u8; 32]) -> __m512i { _mm512_cvtepu16_epi32(transmute(*bytes)) }
        fn load_bytes(bytes: &[u8; 16]) -> __m512i { _mm512_cvtepu8_epi32(transmute(*bytes)) }
        fn load_nibbles(bytes: &[u8; 8]) -> __m512i {
            let [low, high]: [i32; 2] = transmute(*bytes);
            let words = _mm512_mask_set1_epi32(_mm512_set1_epi32(low), 0xFF00, high);
            let places = _mm512_broadcast_i32x8(_mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            _mm512_and_si512(_mm512_srlv_epi32(words, places), _mm512_set1_epi32(15))
        }
        fn store_halves(v: __m512i) -> [u8; 32] { transmute(_mm512_cvtepi32_epi16(v)) }
        fn load_f16(bytes: &[u8; 32]) -> __m512i { bits(_mm512_cvtph_ps(transmute(*bytes))) }
        fn store_f16(v: __m512i) -> [u8; 32] { transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(float(v))) }
        fn store_bytes(v: __m512i) -> [u32; 4] { transmute(_mm512_cvtepi32_epi8(v)) }

        fn add(a: __m512i, b: __m512i) -> __m512i { bits(_mm512_add_ps(float(a), float(b))) }
        fn sub(a: __m512i, b: __m512i) -> __m512i { bits(_mm512_sub_ps(float(a), float(b))) }
        fn mul(a: __m512i, b: __m512i) -> __m512i { bits(_mm512_mul_ps(float(a), float(b))) }
        fn div(a: __m512i, b: __m512i) -> __m512i { bits(_mm512_div_ps(float(a), float(b))) }
        fn mul_add(a: __m512i, b: __m512i, c: __m512i) -> __m512i {
            bits(_mm512_fmadd_ps(float(a), float(b), float(c)))
        }
        fn max(a: __m512i, b: __m512i) -> __m512i { bits(_mm512_max_ps(float(a), float(b))) }
        fn max_magnitude(magnitude: __m512i, v: __m512i) -> __m512i {
            bits(_mm512_range_ps::<0b1011>(float(magnitude), float(v)))
        }
        fn sum(v: __m512i) -> f32 { fold!(_mm256_add_ps, _mm_add_ps, float(v)) }
        fn largest(v: __m512i) -> f32 { fold!(_mm256_max_ps, _mm_max_ps, float(v)) }
        fn to_integers(v: __m512i) -> __m512i { _mm512_cvtps_epi32(float(v)) }
        fn to_floats(v: __m512i) -> __m512i { bits(_mm512_cvtepi32_ps(v)) }

        fn add_integers(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_integers(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn sum_integers(v: __m512i) -> i32 { _mm512_reduce_add_epi32(v) }
        fn largest_integer(v: __m512i) -> i32 { _mm512_reduce_max_epi32(v) }
        fn select_less(a: __m512i, b: __m512i, yes: __m512i, no: __m512i) -> __m512i {
            _mm512_mask_blend_epi32(_mm512_cmplt_epi32_mask(a, b), no, yes)
        }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(v: __m512i, bits: u32) -> __m512i { _mm512_sllv_epi32(v, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(v: __m512i, bits: u32) -> __m512i { _mm512_srlv_epi32(v, _mm512_set1_epi32(bits as i32)) }
        fn zip(a: __m512i, b: __m512i) -> [__m512i; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)]
        }
        fn look_up(table: [u8; 16], v: __m512i) -> __m512i { _mm512_shuffle_epi8(transmute([table; 4]), v) }
        fn byte_planes(a: __m512i, b: __m512i) -> __m512i {
            let planes = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0));
            let order = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29);
            _mm512_permutex2var_epi32(_mm512_shuffle_epi8(a, planes), order, _mm512_shuffle_epi8(b, planes))
        }
        fn dot_words(sums: &mut [__m512i; 2], codes: &[__m512i; 2], x: u32) { dot_words(sums, codes, x) }
        fn word_planes(a: __m512i, b: __m512i) -> __m512i {
            let order: [u16; 32] = std::array::from_fn(|i| (i % 16 * 4 + i / 16 * 2) as u16);
            _mm512_permutex2var_epi16(a, transmute(order), b)
        }
        fn prefetch(address: usize) { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
        fn prefetch_far(address: usize) { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }

    #[inline(always)]
    fn prefetch_to_write(self, address: usize) {
        // SAFETY: every processor with AVX-512 has the instruction, which faults on no address.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
        }
    }

    #[inline(always)]
    fn float_of_byte<const BITS: usize>(self, v: __m512i) -> __m512i {
        if BITS > 4 {
            return self.to_floats(self.and(v, self.splat_bits(0xFF)));
        }
        let floats: [f32; 16] = std::array::from_fn(|i| i as f32);
        // SAFETY: `self` proves that the machine has the instruction, and both types are 64 bytes of plain data.
        bits(unsafe { _mm512_permutexvar_ps(v, transmute(floats)) })
    }

    #[inline(always)]
    fn dot<const BITS: usize>(self, sums: __m512i, codes: __m512i, x: u32) -> __m512i {
        // SAFETY: `self` proves that the machine has VNNI.
        unsafe { _mm512_dpbusd_epi32(sums, codes, self.splat_bits(x)) }
    }

    #[inline(always)]
    fn dot_row<const BITS: usize>(self, sums: &mut [__m512i; 2], codes: &[__m512i; 2], x: u32) {
        // SAFETY: `self` proves that the machine has VNNI.
        unsafe { dot_row(sums, codes, x) }
    }
}
