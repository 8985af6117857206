//! From logits to a token.

mod softmax;

use std::f64::consts::LN_2;

use anyhow::{Result, ensure};

use crate::noise::Noise;
use softmax::{largest, mass};

/// The rule that picks a token from a position's logits. It has no state.
///
/// To sample, it adds Gumbel noise to each scaled logit and takes the largest sum, which draws from the softmax.
/// A token's noise depends on the seed, the position and the token alone.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    temperature: f32,
    top_p: f32,
    seed: u64,
}

pub(crate) struct Choice {
    pub token: u32,
    /// Before temperature and top-p.
    pub logprob: f32,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_p: 1.0, seed: 0 };

    /// Greedy at temperature 0. Otherwise a token may be drawn if, at that temperature, the likelier tokens
    /// together have a probability below `top_p`; the likeliest always may.
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Result<Self> {
        let is_valid = temperature.is_finite() && temperature >= 0.0;
        ensure!(is_valid, "the temperature must be a finite number from 0 up, not {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        Ok(Self { temperature, top_p, seed })
    }

    /// Whether the token is always the likeliest, which the device finds itself.
    pub(crate) fn takes_likeliest(self) -> bool {
        self.temperature == 0.0
    }

    /// The token that follows `sequence`, given the logits after it, which may be changed. `None` if they are not
    /// finite.
    pub(crate) fn choose_after(self, sequence: &[u32], logits: &mut [f32]) -> Option<Choice> {
        self.choose(logits, sequence.len())
    }

    fn choose(self, logits: &[f32], position: usize) -> Option<Choice> {
        let top = largest(logits);
        let total = mass(logits, top, 1.0, f32::NEG_INFINITY);
        if !(top.is_finite() && total.is_finite()) {
            return None;
        }
        let token = self.draw(logits, top, position);
        Some(Choice { token: token as u32, logprob: (f64::from(logits[token] - top) - total.ln()) as f32 })
    }

    /// A winner outside the nucleus rules out itself and every token that is no likelier, and the race is run
    /// again. That ends with the nucleus's own winner after a few passes, where finding its edge takes a sort.
    fn draw(self, logits: &[f32], top: f32, position: usize) -> usize {
        let noise = Noise::new(self.seed).branch(position as u64);
        let scale = self.temperature.recip().min(f32::MAX);
        let mut token = race(logits, top, scale, f32::NEG_INFINITY, noise);
        if self.top_p < 1.0 {
            let nucleus = f64::from(self.top_p) * mass(logits, top, scale, f32::NEG_INFINITY);
            while logits[token] < top && mass(logits, top, scale, logits[token]) >= nucleus {
                token = race(logits, top, scale, logits[token], noise);
            }
        }
        token
    }
}

/// Standard Gumbel noise. It is below `-ln(u)`, where `u` is the uniform number that it is made from.
fn gumbel(noise: Noise, token: usize) -> f64 {
    -(-(-noise.uniform(token as u64)).ln_1p()).ln()
}

/// The token with the largest scaled logit plus noise, among those whose logit is above `floor`.
fn race(logits: &[f32], top: f32, scale: f32, floor: f32, noise: Noise) -> usize {
    let (mut winner, mut best) = (0, f64::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        let scaled = f64::from(logit - top) * f64::from(scale);
        // The leading zeros of the uniform number bound the noise, which spares nearly all tokens two logs.
        let bound = f64::from(noise.bits(token as u64).leading_zeros() + 1) * LN_2;
        if scaled + bound > best && logit > floor {
            let score = scaled + gumbel(noise, token);
            if score > best {
                (winner, best) = (token, score);
            }
        }
    }
    winner
}

#[cfg(test)]
mod tests {
    use super::*;

    fn softmax(logits: &[f32], temperature: f64) -> Vec<f64> {
        let weights = logits.iter().map(|&logit| (f64::from(logit) / temperature).exp());
        weights.clone().map(|weight| weight / weights.clone().sum::<f64>()).collect()
    }

    #[test]
    fn draws_follow_the_softmax_within_the_nucleus() {
        const DRAWS: usize = 40_000;
        let logits = [0.5, 2.0, -1.0, 1.5, 0.0, f32::NEG_INFINITY];
        // At temperature 2 the two likeliest have 0.59 together, and the three likeliest 0.80.
        for (temperature, top_p, nucleus) in
            [(0.7, 1.0, &[0, 1, 2, 3, 4][..]), (2.0, 0.7, &[0, 1, 3]), (2.0, 0.0, &[1]), (1e-44, 1.0, &[1])]
        {
            let sampling = Sampling::new(temperature, top_p, 5).unwrap();
            let mut counts = [0.0; 6];
            for position in 0..DRAWS {
                counts[sampling.choose(&logits, position).unwrap().token as usize] += 1.0;
            }
            let kept: Vec<f32> = nucleus.iter().map(|&token| logits[token] - 2.0).collect();
            let mut expected = [0.0; 6];
            for (&token, chance) in nucleus.iter().zip(softmax(&kept, temperature.into())) {
                expected[token] = chance * DRAWS as f64;
            }
            let is_near = |(count, expected): (&f64, f64)| (count - expected).abs() <= 4.0 * expected.sqrt();
            assert!(counts.iter().zip(expected).all(is_near), "{counts:?} against {expected:?}");
        }
    }

    #[test]
    fn the_shortcuts_give_the_token_of_a_plain_search() {
        for position in 0..200 {
            let random = Noise::new(position as u64);
            let logits: Vec<f32> = (0..300).map(|token| 8.0 * random.uniform(token) as f32).collect();
            let (chances, noise) = (softmax(&logits, 2.0), Noise::new(9).branch(position as u64));
            let likelier =
                |token: usize| chances.iter().filter(|&&other| other > chances[token]).sum::<f64>();
            let score = |token: usize| chances[token].ln() + gumbel(noise, token);
            let nucleus = (0..300).filter(|&token| likelier(token) < 0.25);
            let expected = nucleus.max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap();

            let choice = Sampling::new(2.0, 0.25, 9).unwrap().choose(&logits, position).unwrap();
            assert_eq!(choice.token as usize, expected);
            assert!((f64::from(choice.logprob) - softmax(&logits, 1.0)[expected].ln()).abs() < 1e-6);
        }
    }

    #[test]
    fn logits_that_are_not_finite_give_no_token() {
        for logits in [[0.0, f32::NAN], [f32::NAN; 2], [f32::INFINITY, 0.0], [f32::NEG_INFINITY; 2]] {
            assert!(Sampling::new(1.0, 1.0, 0).unwrap().choose(&logits, 0).is_none(), "{logits:?}");
        }
    }
}
