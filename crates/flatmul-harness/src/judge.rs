//! What it takes for a result to be right, or to have the same bits as another.

use anyhow::{Result, bail, ensure};
use flatmul_core::DType;
use flatmul_core::dtype::{to_bytes, to_floats};
use flatmul_core::reference::Sum;

/// An element may be off by this many times the ceiling, relative to the root of its summed squared terms.
/// Errors at the ceiling are close to normal, so this is six deviations.
pub const ELEMENT_MULTIPLE: f64 = 6.0;

/// The errors that a result may have before it is rounded to its type.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The relative L2 error.
    pub ceiling: f64,
    /// The independent roundings behind the result. An L2 error that is estimated from few of them may
    /// exceed its mean, by up to `4 / sqrt(samples)` of it.
    pub samples: usize,
}

impl Tolerance {
    /// Only the rounding of the exact result.
    pub const NONE: Self = Self::new(0.0);
    /// Of a recurrent layer: a few roundings of f32 for each term, and a relative 2e-6 for each exponential.
    pub const RECURRENT: Self = Self::new(3e-6);

    pub const fn new(ceiling: f64) -> Self {
        Self { ceiling, samples: usize::MAX }
    }

    /// Compares elements of type `dtype` with the reference. `place` names the element at an index.
    pub fn judge(
        self,
        dtype: DType,
        got: &[u8],
        wanted: &[Sum],
        place: impl Fn(usize) -> String,
    ) -> Result<()> {
        let got = to_floats(dtype, got);
        ensure!(got.len() == wanted.len(), "there are {} elements, not {}", got.len(), wanted.len());
        let (mut errors, mut norms, mut first, mut wrong) = (0.0, 0.0, None, 0);
        for (index, (&got, &Sum { value, norm })) in got.iter().zip(wanted).enumerate() {
            let (error, bound) = (least_error(dtype, got, value), ELEMENT_MULTIPLE * self.ceiling * norm);
            if error > bound || (error + bound).is_nan() {
                first = first.or(Some((index, got, value, error, bound)));
                wrong += 1;
            }
            (errors, norms) = (errors + error * error, norms + norm * norm);
        }
        if let Some((index, found, value, error, bound)) = first {
            bail!(
                "{} is {found:e}, not {value:e}: off by {error:.2e}, and the bound is {bound:.2e}; \
                 {wrong} of {} judged elements are wrong",
                place(index),
                got.len()
            );
        }
        let limit = self.ceiling * (1.0 + 4.0 / (self.samples.min(got.len()).max(1) as f64).sqrt());
        ensure!(
            errors <= limit * limit * norms,
            "the relative L2 error is {:.2e}, and the ceiling is {:.0e}",
            (errors / norms).sqrt(),
            self.ceiling
        );
        Ok(())
    }
}

/// The distance from `wanted` to the nearest number that rounds to `got`.
fn least_error(dtype: DType, got: f32, wanted: f64) -> f64 {
    let (digits, lowest, highest) = match dtype {
        DType::F16 => (11, -14, 15),
        DType::BF16 => (8, -126, 127),
        _ => (24, -126, 127),
    };
    if got.is_nan() {
        return f64::INFINITY;
    }
    let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    if got.is_infinite() {
        let overflow = power(highest + 1) - power(highest - digits);
        return (overflow - wanted * f64::from(got.signum())).max(0.0);
    }
    let exponent = ((got.to_bits() >> 23 & 0xFF) as i32 - 127).max(lowest);
    ((f64::from(got) - wanted).abs() - power(exponent - digits)).max(0.0)
}

/// A result that has no error but its rounding.
pub fn exactly(value: f32) -> Sum {
    Sum { value: value.into(), norm: value.abs().into() }
}

/// Requires equal bits. `other` says where `wanted` came from.
pub fn same_bits(
    dtype: DType,
    got: &[u8],
    wanted: &[u8],
    other: &str,
    place: impl Fn(usize) -> String,
) -> Result<()> {
    if got == wanted {
        return Ok(());
    }
    let (got, wanted) = (to_floats(dtype, got), to_floats(dtype, wanted));
    ensure!(got.len() == wanted.len(), "there are {} elements, and were {} {other}", got.len(), wanted.len());
    let differing: Vec<_> = (0..got.len()).filter(|&i| got[i].to_bits() != wanted[i].to_bits()).collect();
    let index = differing.first().copied().unwrap_or(0);
    bail!(
        "bits differ: {} is {:e}, and was {:e} {other}; {} of {} compared elements differ",
        place(index),
        got[index],
        wanted[index],
        differing.len(),
        got.len()
    )
}

/// [`same_bits`], but any NaN equals any other. Processors differ in which NaN their arithmetic gives.
pub fn same_numbers(
    dtype: DType,
    got: &[u8],
    wanted: &[u8],
    other: &str,
    place: impl Fn(usize) -> String,
) -> Result<()> {
    let [got, wanted] = [got, wanted].map(|bytes| {
        let values = to_floats(dtype, bytes).into_iter();
        to_bytes(dtype, &Vec::from_iter(values.map(|value| if value.is_nan() { f32::NAN } else { value })))
    });
    same_bits(dtype, &got, &wanted, other, place)
}

/// Names the elements of a row-major matrix.
pub fn in_matrix(columns: usize) -> impl Fn(usize) -> String {
    move |index| format!("[{}, {}]", index / columns, index % columns)
}

#[cfg(test)]
mod tests {
    use flatmul_core::dtype::{FLOATS, bytes_of, round};
    use flatmul_core::random::Random;

    use super::*;

    #[test]
    fn rounding_is_no_error_and_the_next_value_is() {
        let mut random = Random::new(1);
        for (dtype, step) in FLOATS.into_iter().zip([1, 1 << 13, 1 << 16]) {
            for _ in 0..10_000 {
                let value = random.normal() * 2f32.powi(random.below(50) as i32 - 30);
                let rounded = round(dtype, value);
                assert_eq!(least_error(dtype, rounded, value.into()), 0.0, "{value} in {dtype}");
                if (1e-4..6e4).contains(&value.abs()) {
                    let far = f32::from_bits(rounded.to_bits() + 2 * step);
                    assert!(least_error(dtype, far, value.into()) > 0.0, "{value} in {dtype}");
                }
            }
        }
        assert!(least_error(DType::F16, f32::INFINITY, 6e4) > 0.0);
    }

    #[test]
    fn one_bad_element_fails_and_so_do_many_poor_ones() {
        let (wanted, tolerance) = (vec![exactly(1.0); 1000], Tolerance::new(1e-3));
        let judge = |got: &[f32]| tolerance.judge(DType::F32, bytes_of(got), &wanted, in_matrix(10));
        let mut got = vec![1.0009; 1000];
        judge(&got).unwrap();
        for bad in [1.007, f32::NAN, f32::INFINITY] {
            got[123] = bad;
            assert!(judge(&got).unwrap_err().to_string().starts_with("[12, 3] is"));
        }
        assert!(judge(&[1.0012; 1000]).unwrap_err().to_string().contains("L2"));
    }
}
