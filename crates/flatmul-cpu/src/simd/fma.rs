//! The fused multiply-add of the portable set. Without the instruction, `f32::mul_add` is a call for each lane.

use std::array::from_fn;

use super::{LANES, Line};

/// `a * b + c` in each lane, rounded once.
#[inline(never)]
pub fn mul_add(a: &Line, b: &Line, c: &Line) -> Line {
    if cfg!(any(target_feature = "fma", target_arch = "aarch64")) {
        let float = f32::from_bits;
        return from_fn(|i| float(a[i]).mul_add(float(b[i]), float(c[i])).to_bits());
    }
    through_f64(a, b, c)
}

/// The product is exact in f64. The sum is rounded twice, to f64 and then to f32, which goes wrong only if the first
/// rounding lands halfway between two f32.
#[inline(always)]
fn through_f64(a: &Line, b: &Line, c: &Line) -> Line {
    let wide = |bits: u32| f64::from(f32::from_bits(bits));
    let (mut results, mut in_doubt) = ([0; LANES], false);
    for i in 0..LANES {
        let sum = wide(a[i]) * wide(b[i]) + wide(c[i]);
        results[i] = (sum as f32).to_bits();
        // An f32 drops the lowest 29 bits, and a subnormal one drops more.
        let is_halfway = (sum.to_bits() as u32) << 3 == 1 << 31;
        let is_tiny = (sum.abs() < f64::from(f32::MIN_POSITIVE)) & (sum != 0.0);
        in_doubt |= is_halfway | is_tiny;
    }
    if in_doubt {
        for i in 0..LANES {
            results[i] = (sum_to_odd(wide(a[i]) * wide(b[i]), wide(c[i])) as f32).to_bits();
        }
    }
    results
}

/// `a + b`. If that is inexact, the neighbour whose last bit is 1, which is never halfway between two f32.
#[inline(always)]
fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    // Knuth's two-sum gives what the rounding lost.
    let share = sum - a;
    let lost = (a - (sum - share)) + (b - share);
    let is_inexact = u64::from(lost.abs() > 0.0);
    let went_outward = (lost.to_bits() ^ sum.to_bits()) >> 63 & is_inexact;
    f64::from_bits((sum.to_bits() - went_outward) | is_inexact)
}

#[cfg(test)]
mod tests {
    use flatmul_core::random::Random;

    use super::*;

    fn check([a, b, c]: [f32; 3]) {
        let [x, y, z] = [a, b, c].map(|value| [value.to_bits(); LANES]);
        let (ours, truth) = (f32::from_bits(through_f64(&x, &y, &z)[0]), a.mul_add(b, c));
        assert!(
            ours.to_bits() == truth.to_bits() || ours.is_nan() && truth.is_nan(),
            "{a:e} * {b:e} + {c:e}"
        );
    }

    #[test]
    fn sums_that_f64_leaves_halfway_are_rounded_once() {
        let power = |exponent| libm::scalbnf(1.0, exponent);
        let (above, below) = (1.0 + power(-23), 1.0 - power(-23));
        // The product is a hair under half a step of the addend, which is odd, and normal or subnormal.
        for [a, b, c] in [
            [above, below * power(-24), above],
            [above * power(-75), below * power(-75), 1025.0 * power(-149)],
        ] {
            assert_ne!((f64::from(a) * f64::from(b) + f64::from(c)) as f32, a.mul_add(b, c));
            for operands in [[a, b, c], [-a, b, c], [a, b, -c], [-a, b, -c]] {
                check(operands);
            }
        }
    }

    #[test]
    fn any_floats_give_the_instructions_result() {
        let mut random = Random::new(1);
        let edges = [0.0, -0.0, 1.0, f32::MIN_POSITIVE, f32::MAX, f32::MIN, f32::INFINITY, f32::NAN];
        for _ in 0..200_000 {
            check([(); 3].map(|()| match random.below(8) {
                0 => edges[random.below(edges.len())],
                1..4 => f32::from_bits(random.bits() as u32),
                // Short floats make many ties.
                _ => f32::from_bits(random.normal().to_bits() & !0xFFF),
            }));
        }
    }
}
