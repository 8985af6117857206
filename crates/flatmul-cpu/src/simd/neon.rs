//! NEON with the dot-product extension, and i8mm where the machine has it. A vector is four registers.

#![allow(
    clippy::missing_transmute_annotations,
    reason = "the signatures beside each transmute give its types"
)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{Line, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon {
    has_i8mm: bool,
}

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self { has_i8mm: false })
    }

    pub fn with_i8mm(self) -> Option<Self> {
        is_aarch64_feature_detected!("i8mm").then_some(Self { has_i8mm: true })
    }
}

type V = [uint32x4_t; 4];

/// Applies an intrinsic to each quarter of its arguments.
macro_rules! quarters {
    ($function:expr, $($v:expr),*) => {[
        transmute($function($(transmute($v[0])),*)),
        transmute($function($(transmute($v[1])),*)),
        transmute($function($(transmute($v[2])),*)),
        transmute($function($(transmute($v[3])),*)),
    ]};
}

/// Folds sixteen lanes into four with one intrinsic, and those into one with another.
macro_rules! fold {
    ($pairs:expr, $across:expr, $v:expr) => {{
        let [a, b, c, d] = $v;
        $across($pairs($pairs(transmute(a), transmute(c)), $pairs(transmute(b), transmute(d))))
    }};
}

/// Adds to each lane the products of its four signed bytes of `a` and of `b`. The intrinsic is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn signed_dot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
    }
    sums
}

/// Adds the product of two matrices of 2 x 8 bytes, unsigned and signed, to one of 2 x 2 sums. The intrinsic is not stable.
///
/// # Safety
/// The machine has i8mm. Only the assembler is told so, which lets this be inlined among the instructions of plain NEON.
#[inline(always)]
unsafe fn matrix_product(mut sums: uint32x4_t, unsigned: uint32x4_t, signed: uint32x4_t) -> uint32x4_t {
    // SAFETY: the caller's condition, and the instruction touches only these registers.
    unsafe {
        asm!(
            ".arch_extension i8mm",
            "usmmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) unsigned, in(vreg) signed,
            options(nomem, nostack, preserves_flags)
        );
    }
    sums
}

#[target_feature(enable = "neon")]
#[inline]
fn widen_bytes(bytes: uint8x16_t) -> V {
    let (low, high) = (vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes));
    [vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)]
}

#[allow(clippy::useless_transmute, reason = "the macros serve integer and float intrinsics alike")]
impl Simd for Neon {
    type V = V;

    const NAME: &str = "neon";
    const WIDTH: usize = 1;
    const FLOAT_ROWS: usize = 6;
    const INTEGER_ROWS: usize = 6;
    const MAY_PAIR: bool = true;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the machine has this feature.
        unsafe { compiled(work) }
    }

    intrinsics! {
        fn splat_bits(bits: u32) -> V { [vdupq_n_u32(bits); 4] }
        fn load(line: &Line) -> V { transmute(*line) }
        fn store(v: V) -> Line { transmute(v) }
        fn load_halves(bytes: &[u8; 32]) -> V {
            let packed: [uint16x4_t; 4] = transmute(*bytes);
            quarters!(vmovl_u16, packed)
        }
        fn load_bytes(bytes: &[u8; 16]) -> V { widen_bytes(transmute(*bytes)) }
        fn load_nibbles(bytes: &[u8; 8]) -> V {
            let both: uint8x8_t = transmute(*bytes);
            let (low, high) = (vand_u8(both, vdup_n_u8(15)), vshr_n_u8::<4>(both));
            widen_bytes(transmute(vzip_u8(low, high)))
        }
        fn store_halves(v: V) -> [u8; 32] {
            let packed: [uint16x4_t; 4] = quarters!(vmovn_u32, v);
            transmute(packed)
        }
        fn load_f16(bytes: &[u8; 32]) -> V {
            let packed: [uint16x4_t; 4] = transmute(*bytes);
            quarters!(vcvt_f32_f16, packed)
        }
        fn store_f16(v: V) -> [u8; 32] {
            let packed: [uint16x4_t; 4] = quarters!(vcvt_f16_f32, v);
            transmute(packed)
        }
        fn store_bytes(v: V) -> [u32; 4] {
            let [a, b, c, d]: [uint8x16_t; 4] = transmute(v);
            transmute(vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d)))
        }

        fn add(a: V, b: V) -> V { quarters!(vaddq_f32, a, b) }
        fn sub(a: V, b: V) -> V { quarters!(vsubq_f32, a, b) }
        fn mul(a: V, b: V) -> V { quarters!(vmulq_f32, a, b) }
        fn div(a: V, b: V) -> V { quarters!(vdivq_f32, a, b) }
        fn mul_add(a: V, b: V, c: V) -> V { quarters!(vfmaq_f32, c, a, b) }
        fn max(a: V, b: V) -> V {
            let greater: V = quarters!(vcgtq_f32, a, b);
            quarters!(vbslq_u32, greater, a, b)
        }
        fn sum(v: V) -> f32 { fold!(vaddq_f32, |v| vpadds_f32(vadd_f32(vget_low_f32(v), vget_high_f32(v))), v) }
        fn largest(v: V) -> f32 {
            // Arm's own maximum treats NaNs and zeros otherwise.
            let max = |a, b| vbslq_f32(vcgtq_f32(a, b), a, b);
            let v = fold!(max, |v| max(v, vextq_f32::<2>(v, v)), v);
            vgetq_lane_f32::<0>(max(v, vextq_f32::<1>(v, v)))
        }
        fn to_integers(v: V) -> V { quarters!(vcvtnq_s32_f32, v) }
        fn to_floats(v: V) -> V { quarters!(vcvtq_f32_s32, v) }

        fn add_integers(a: V, b: V) -> V { quarters!(vaddq_s32, a, b) }
        fn max_integers(a: V, b: V) -> V { quarters!(vmaxq_s32, a, b) }
        fn sum_integers(v: V) -> i32 { fold!(vaddq_s32, vaddvq_s32, v) }
        fn largest_integer(v: V) -> i32 { fold!(vmaxq_s32, vmaxvq_s32, v) }
        fn select_less(a: V, b: V, yes: V, no: V) -> V {
            let less: V = quarters!(vcltq_s32, a, b);
            quarters!(vbslq_u32, less, yes, no)
        }
        fn and(a: V, b: V) -> V { quarters!(vandq_u32, a, b) }
        fn or(a: V, b: V) -> V { quarters!(vorrq_u32, a, b) }
        fn xor(a: V, b: V) -> V { quarters!(veorq_u32, a, b) }
        fn shift_left(v: V, bits: u32) -> V { quarters!(vshlq_u32, v, [vdupq_n_s32(bits as i32); 4]) }
        fn shift_right(v: V, bits: u32) -> V { quarters!(vshlq_u32, v, [vdupq_n_s32(-(bits as i32)); 4]) }
        fn zip(a: V, b: V) -> [V; 2] {
            let (low, high): (V, V) = (quarters!(vzip1q_u32, a, b), quarters!(vzip2q_u32, a, b));
            [[low[0], high[0], low[1], high[1]], [low[2], high[2], low[3], high[3]]]
        }
        fn unzip(pair: [V; 2]) -> [V; 2] {
            let [[a, b, c, d], [e, f, g, h]] = pair;
            [quarters!(vuzp1q_u32, [a, c, e, g], [b, d, f, h]), quarters!(vuzp2q_u32, [a, c, e, g], [b, d, f, h])]
        }
        fn look_up(table: [u8; 16], v: V) -> V { quarters!(vqtbl1q_u8, [table; 4], v) }
        fn prefetch(address: usize) {
            asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }

    #[inline(always)]
    fn pairs_rows(self) -> bool {
        self.has_i8mm
    }

    #[inline(always)]
    fn dot_pairs(self, sums: [V; 2], codes: [V; 2], x: [&[u32; 2]; 2]) -> [V; 2] {
        assert!(self.has_i8mm);
        // SAFETY: the machine has the instruction, and the transmutes are between plain data of one size.
        unsafe {
            let x = [vcombine_u32(transmute(*x[0]), transmute(*x[1])); 4];
            [quarters!(matrix_product, sums[0], codes[0], x), quarters!(matrix_product, sums[1], codes[1], x)]
        }
    }

    #[inline(always)]
    fn dot<const BITS: usize>(self, sums: V, codes: V, x: u32) -> V {
        let x = self.splat_bits(x);
        // SAFETY: `self` proves that the machine has the instructions, and the transmutes change nothing.
        unsafe {
            if BITS < 8 {
                return quarters!(signed_dot, sums, codes, x);
            }
            // As a signed byte the top bit is -128. So each code is taken less 128, and that is then made good.
            let top = self.splat_bits(0x8080_8080);
            let centred: V = quarters!(veorq_u32, codes, top);
            let sums: V = quarters!(signed_dot, sums, centred, x);
            quarters!(vsubq_u32, sums, [signed_dot(vdupq_n_u32(0), top[0], x[0]); 4])
        }
    }
}
