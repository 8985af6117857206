//! Plain Rust, for any machine. The compiler vectorizes what it can.

use std::array::from_fn;

use half::f16;

use super::{LANES, Line, Simd, fma, unroll};

#[derive(Clone, Copy)]
pub struct Portable;

#[inline]
fn floats(a: Line, b: Line, operation: impl Fn(f32, f32) -> f32) -> Line {
    from_fn(|i| operation(f32::from_bits(a[i]), f32::from_bits(b[i])).to_bits())
}

#[inline]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Joins the lanes in the order of [`Simd::sum`].
#[inline(always)]
pub fn fold(line: Line, join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut values = line.map(f32::from_bits);
    unroll!(round < 4, of 4, {
        let distance = 8 >> round;
        for lane in 0..distance {
            values[lane] = join(values[lane], values[lane + distance]);
        }
    });
    values[0]
}

#[inline]
fn halves(values: [u16; LANES]) -> [u8; 32] {
    from_fn(|i| values[i / 2].to_le_bytes()[i % 2])
}

/// Inlining these into the kernels takes long, so only a release build does it.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[cfg_attr(debug_assertions, inline(never))]
        #[cfg_attr(not(debug_assertions), inline)]
        fn $name(self, $($argument: $type),*) -> $result $body
    )*};
}

impl Simd for Portable {
    type V = Line;

    const NAME: &str = "portable";
    const WIDTH: usize = 1;
    const FLOAT_ROWS: usize = 2;
    const INTEGER_ROWS: usize = 2;
    /// A step is hundreds of scalar operations, and the compiler is slow to vectorize eight steps at once.
    const UNROLLS_STEPS: bool = false;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        fn splat_bits(bits: u32) -> Line { [bits; LANES] }
        fn load(line: &Line) -> Line { *line }
        fn store(v: Line) -> Line { v }
        fn load_halves(bytes: &[u8; 32]) -> Line {
            from_fn(|i| u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).into())
        }
        fn store_halves(v: Line) -> [u8; 32] { halves(v.map(|lane| lane as u16)) }
        fn load_f16(bytes: &[u8; 32]) -> Line {
            from_fn(|i| f16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).to_f32().to_bits())
        }
        fn store_f16(v: Line) -> [u8; 32] { halves(v.map(|lane| f16::from_f32(f32::from_bits(lane)).to_bits())) }
        fn store_bytes(v: Line) -> [u32; 4] { from_fn(|i| u32::from_le_bytes(from_fn(|j| v[4 * i + j] as u8))) }

        fn add(a: Line, b: Line) -> Line { floats(a, b, |a, b| a + b) }
        fn sub(a: Line, b: Line) -> Line { floats(a, b, |a, b| a - b) }
        fn mul(a: Line, b: Line) -> Line { floats(a, b, |a, b| a * b) }
        fn div(a: Line, b: Line) -> Line { floats(a, b, |a, b| a / b) }
        fn mul_add(a: Line, b: Line, c: Line) -> Line { fma::mul_add(&a, &b, &c) }
        fn max(a: Line, b: Line) -> Line { floats(a, b, larger) }
        fn sum(v: Line) -> f32 { fold(v, |a, b| a + b) }
        fn largest(v: Line) -> f32 { fold(v, larger) }
        fn to_integers(v: Line) -> Line {
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits, for magnitudes below 2^22.
            const ROUNDER: f32 = 12_582_912.0;
            v.map(|lane| (f32::from_bits(lane) + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()))
        }
        fn to_floats(v: Line) -> Line { v.map(|lane| (lane as i32 as f32).to_bits()) }

        fn add_integers(a: Line, b: Line) -> Line { from_fn(|i| a[i].wrapping_add(b[i])) }
        fn max_integers(a: Line, b: Line) -> Line { from_fn(|i| (a[i] as i32).max(b[i] as i32) as u32) }
        fn sum_integers(v: Line) -> i32 { v.into_iter().fold(0, u32::wrapping_add) as i32 }
        fn largest_integer(v: Line) -> i32 { v.into_iter().fold(i32::MIN, |most, lane| most.max(lane as i32)) }
        fn select_less(a: Line, b: Line, yes: Line, no: Line) -> Line {
            from_fn(|i| if (a[i] as i32) < b[i] as i32 { yes[i] } else { no[i] })
        }
        fn and(a: Line, b: Line) -> Line { from_fn(|i| a[i] & b[i]) }
        fn or(a: Line, b: Line) -> Line { from_fn(|i| a[i] | b[i]) }
        fn xor(a: Line, b: Line) -> Line { from_fn(|i| a[i] ^ b[i]) }
        fn shift_left(v: Line, bits: u32) -> Line { v.map(|lane| lane << bits) }
        fn shift_right(v: Line, bits: u32) -> Line { v.map(|lane| lane >> bits) }
        fn look_up(table: [u8; 16], v: Line) -> Line {
            v.map(|lane| u32::from_le_bytes(lane.to_le_bytes().map(|byte| table[usize::from(byte % 16)])))
        }
        fn zip(a: Line, b: Line) -> [Line; 2] { from_fn(|half| from_fn(|i| [a, b][i % 2][8 * half + i / 2])) }
    }

    #[cfg_attr(debug_assertions, inline(never))]
    #[cfg_attr(not(debug_assertions), inline)]
    fn dot<const BITS: usize>(self, mut sums: Line, codes: Line, x: u32) -> Line {
        let x = x.to_le_bytes().map(|byte| i32::from(byte as i8));
        for (sum, codes) in sums.iter_mut().zip(codes) {
            for (i, x) in x.into_iter().enumerate() {
                *sum = sum.wrapping_add(((codes >> (8 * i) & 0xFF) as i32).wrapping_mul(x) as u32);
            }
        }
        sums
    }
}
