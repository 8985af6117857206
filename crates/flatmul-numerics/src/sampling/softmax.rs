//! Sums over a row of logits, in loops that vectorize. With the library's `exp`, a pass over a large vocabulary
//! would cost a good part of a GPU's whole step.

const LANES: usize = 16;
/// Terms that are summed in f32 before they join the f64 total.
const BLOCK: usize = 32 * LANES;

/// `e^x` for `x <= 0`, to a few units in the last place. Below -87 it stays at `e^-87`, and NaN gives NaN.
#[inline]
fn exp(x: f32) -> f32 {
    /// Adding this rounds a small number to an integer, and leaves that in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// The log of 2, as a part with few bits, whose multiples are exact, and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

    let x = if x < -87.0 { -87.0 } else { x };
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let twos = shifted - ROUNDER;
    let rest = x - twos * LN_2[0] - twos * LN_2[1];
    let factorials = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let series = factorials.iter().fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// The largest logit, passing over NaNs.
pub fn largest(logits: &[f32]) -> f32 {
    let (chunks, tail) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for chunk in chunks {
        for (lane, &logit) in lanes.iter_mut().zip(chunk) {
            *lane = if logit > *lane { logit } else { *lane };
        }
    }
    lanes.iter().chain(tail).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The sum of `e^((logit - top) * scale)` over the logits above `floor`. `top` is the largest, and a NaN shows.
pub fn mass(logits: &[f32], top: f32, scale: f32, floor: f32) -> f64 {
    let term = |logit: f32| {
        let term = exp((logit - top) * scale);
        if logit <= floor { 0.0 } else { term }
    };
    let block = |block: &[f32]| {
        let (chunks, tail) = block.as_chunks::<LANES>();
        let mut lanes = [0.0; LANES];
        for chunk in chunks {
            for (lane, &logit) in lanes.iter_mut().zip(chunk) {
                *lane += term(logit);
            }
        }
        lanes.into_iter().chain(tail.iter().map(|&logit| term(logit))).map(f64::from).sum::<f64>()
    };
    logits.chunks(BLOCK).map(block).sum()
}

/// Turns logits into log-probabilities, and gives the first of the likeliest tokens. `None` means that they have no softmax.
pub fn log_softmax(logits: &mut [f32]) -> Option<usize> {
    let top = largest(logits);
    let (likeliest, shift) =
        (logits.iter().position(|&logit| logit == top), libm::log(mass(logits, top, 1.0, f32::NEG_INFINITY)));
    logits.iter_mut().for_each(|logit| *logit = *logit - top - shift as f32);
    likeliest.filter(|_| shift.is_finite())
}

/// The KL divergence of `other` from `truth`, in nats. Both are log-probabilities.
pub fn divergence(truth: &[f32], other: &[f32]) -> f64 {
    let term = |p: f32, q: f32| if p < -87.0 { 0.0 } else { exp(p) * (p - q) };
    let block = |(truth, other): (&[f32], &[f32])| {
        let mut lanes = [0.0; LANES];
        for (truth, other) in truth.chunks(LANES).zip(other.chunks(LANES)) {
            for (lane, (&p, &q)) in lanes.iter_mut().zip(truth.iter().zip(other)) {
                *lane += term(p, q);
            }
        }
        lanes.into_iter().map(f64::from).sum::<f64>()
    };
    truth.chunks(BLOCK).zip(other.chunks(BLOCK)).map(block).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate() {
        assert_eq!(exp(0.0), 1.0);
        for x in (0..87_000).map(|step| step as f32 * -1e-3) {
            let error = f64::from(exp(x)) / libm::exp(x.into()) - 1.0;
            assert!(error.abs() < 4e-7, "e^{x} is off by {error}");
        }
    }

    #[test]
    fn every_length_and_place_counts() {
        for length in [1, LANES - 1, LANES, LANES + 1, BLOCK + LANES + 3] {
            for place in 0..length {
                let mut logits = vec![-1.0; length];
                logits[place..].fill(2.0);
                assert_eq!(largest(&logits), 2.0);
                let (low, high) = (place as f64 * libm::exp(-1.5), (length - place) as f64);
                assert!((mass(&logits, 2.0, 0.5, f32::NEG_INFINITY) / (low + high) - 1.0).abs() < 1e-6);
                assert_eq!(mass(&logits, 2.0, 0.5, -1.0), high);
            }
        }
    }
}
