//! The arithmetic of row-wise functions. None of it calls the platform's maths library.
//!
//! A truth value is 0 or 1. What an instruction set lacks is written for one lane, and the compiler vectorizes it.

use std::cell::Cell;

use flatmul_core::rowwise::Op;

use super::routine::Operation;
use crate::simd::math::{abs, exp, tanh};
use crate::simd::{LANES, Line, Simd, portable};

/// The vectors of a register. An instruction may read and write the same one.
pub type Lines<'a> = &'a [Cell<Line>];

/// `ln(1 + x)` for `x` from -0.3 to 0.42, as twice the area hyperbolic tangent of `x / (2 + x)`.
#[inline(always)]
fn ln_near_one(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let z = s * s;
    s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))))
}

#[inline(always)]
fn ln(x: f32) -> f32 {
    let (normal, lost) = if x < f32::MIN_POSITIVE { (x * 8_388_608.0, 23) } else { (x, 0) };
    // This power of two leaves a factor between the roots of 1/2 and of 2.
    let bits = normal.to_bits().cast_signed();
    let twos = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits().cast_signed()) >> 23;
    let factor = f32::from_bits(bits.wrapping_sub(twos << 23).cast_unsigned());
    let ordinary = (twos - lost) as f32 * std::f32::consts::LN_2 + ln_near_one(factor - 1.0);
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if x > 0.0 && x < f32::INFINITY { ordinary } else { special }
}

#[inline(always)]
fn round(x: f32) -> f32 {
    // From here on every float is an integer, so adding this rounds.
    const WHOLE: f32 = 8_388_608.0;
    if x.abs() < WHOLE { (x.abs() + WHOLE - WHOLE).copysign(x) } else { x }
}

/// Does each operation on `count` vectors. Its operands are in `memory`, and operand `n` starts at vector `n * pitch`.
#[inline]
pub fn apply_all<S: Simd>(s: S, operations: &[Operation], memory: Lines<'_>, pitch: usize, count: usize) {
    s.enter(
        #[inline(always)]
        move || {
            for &Operation { op, from: [a, b, c], to } in operations {
                let lines = |number: u16| &memory[usize::from(number) * pitch..][..count];
                apply(s, op, [lines(a), lines(b), lines(c)], lines(to));
            }
        },
    );
}

/// Sets each vector of `to` from those of the operands. Those that `op` does not take are ignored.
#[inline(always)]
fn apply<S: Simd>(s: S, op: Op, [a, b, c]: [Lines<'_>; 3], to: Lines<'_>) {
    let [a, b, c] = [&a[..to.len()], &b[..to.len()], &c[..to.len()]];
    macro_rules! vectors {
        (|$($operand:ident),*| $result:expr) => {
            for (i, to) in to.iter().enumerate() {
                $(let $operand = s.load(&$operand[i].get());)*
                to.set(s.store($result));
            }
        };
    }
    macro_rules! lanes {
        ($from_bits:path, |$($operand:ident),*| $bits:expr) => {
            for (i, to) in to.iter().enumerate() {
                $(let $operand = $operand[i].get();)*
                let mut line = [0; LANES];
                for (lane, result) in line.iter_mut().enumerate() {
                    $(let $operand = $from_bits($operand[lane]);)*
                    *result = $bits;
                }
                to.set(line);
            }
        };
    }
    let (zero, one, sign) = (s.zero(), s.splat(1.0), s.splat(-0.0));
    match op {
        Op::Neg => vectors!(|a| s.xor(a, sign)),
        Op::Abs => vectors!(|a| abs(s, a)),
        Op::Sqrt => lanes!(f32::from_bits, |a| a.sqrt().to_bits()),
        Op::Round => lanes!(f32::from_bits, |a| round(a).to_bits()),
        // The exponential takes arguments up to 89, and this way of capping them passes a NaN on.
        Op::Exp => vectors!(|a| exp(s, s.xor(s.max(s.splat(-89.0), s.xor(a, sign)), sign))),
        Op::Ln => lanes!(f32::from_bits, |a| ln(a).to_bits()),
        Op::Ln1p => {
            lanes!(f32::from_bits, |a| if a.abs() < 0.29 { ln_near_one(a) } else { ln(1.0 + a) }.to_bits())
        }
        Op::Tanh => vectors!(|a| tanh(s, a)),
        Op::Sigmoid => vectors!(|a| {
            // The exponential of a negative number cannot overflow. A negative float is a negative integer.
            let small = exp(s, s.or(a, sign));
            s.div(s.select_less(a, zero, small, one), s.add(one, small))
        }),
        Op::Add => vectors!(|a, b| s.add(a, b)),
        Op::Sub => vectors!(|a, b| s.sub(a, b)),
        Op::Mul => vectors!(|a, b| s.mul(a, b)),
        Op::Div => vectors!(|a, b| s.div(a, b)),
        Op::Min => lanes!(f32::from_bits, |a, b| if b < a || a.is_nan() { b } else { a }.to_bits()),
        Op::Max => lanes!(f32::from_bits, |a, b| if b > a || a.is_nan() { b } else { a }.to_bits()),
        Op::MulAdd => vectors!(|a, b, c| s.mul_add(a, b, c)),
        Op::Less => lanes!(f32::from_bits, |a, b| (a < b).into()),
        Op::Equal => lanes!(f32::from_bits, |a, b| (a == b).into()),
        Op::IntegerAdd => vectors!(|a, b| s.add_integers(a, b)),
        Op::IntegerSub => lanes!(u32::from, |a, b| a.wrapping_sub(b)),
        Op::IntegerMul => lanes!(u32::from, |a, b| a.wrapping_mul(b)),
        // An f64 holds the quotient closely enough, and there are vectors of those.
        Op::IntegerDiv => {
            lanes!(u32::cast_signed, |a, b| if b == 0 {
                0
            } else {
                (f64::from(a) / f64::from(b)) as i64 as u32
            })
        }
        Op::IntegerAnd | Op::And => vectors!(|a, b| s.and(a, b)),
        Op::IntegerXor => vectors!(|a, b| s.xor(a, b)),
        Op::IntegerLess => vectors!(|a, b| s.select_less(a, b, s.splat_bits(1), zero)),
        Op::IntegerEqual => lanes!(u32::from, |a, b| (a == b).into()),
        Op::ToFloat => vectors!(|a| s.to_floats(a)),
        Op::ToInteger => lanes!(f32::from_bits, |a| (a as i32).cast_unsigned()),
        Op::Or => vectors!(|a, b| s.or(a, b)),
        Op::Not => vectors!(|a| s.xor(a, s.splat_bits(1))),
        Op::Select => vectors!(|a, b, c| s.select_less(zero, c, b, a)),
    }
}

/// The sum of the lanes, or the largest, in the order of [`Simd::sum`].
#[inline(always)]
pub fn fold(line: Line, is_sum: bool) -> f32 {
    match is_sum {
        true => portable::fold(line, |a, b| a + b),
        false => portable::fold(line, |a, b| if b > a { b } else { a }),
    }
}
