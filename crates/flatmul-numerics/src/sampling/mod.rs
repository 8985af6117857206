//! From logits to a token.

mod scores;
pub mod softmax;

use std::f64::consts::LN_2;

use anyhow::{Result, ensure};

use crate::noise::Noise;
use scores::Scores;
use softmax::{largest, mass};

/// The rule that picks a token from a position's logits. It has no state, and allocates nothing.
///
/// The steps are those of transformers, in its order: the repetition penalty, the temperature, top-k, top-p and min-p.
/// Each works on what the one before has left.
///
/// To sample, it adds Gumbel noise to each scaled score and takes the largest sum, which draws from the softmax.
/// A token's noise depends on the seed, the position and the token alone.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    repetition_penalty: f32,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    seed: u64,
}

pub struct Choice {
    pub token: u32,
    /// From the model's own logits, before any of the steps.
    pub logprob: f32,
}

impl Sampling {
    pub const GREEDY: Self =
        Self { repetition_penalty: 1.0, temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    /// Greedy at temperature 0. Otherwise a token may be drawn if, at that temperature, the likelier tokens
    /// together have a probability below `top_p`; the likeliest always may.
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Result<Self> {
        let is_valid = temperature.is_finite() && temperature >= 0.0;
        ensure!(is_valid, "the temperature must be a finite number from 0 up, not {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        Ok(Self { temperature, top_p, seed, ..Self::GREEDY })
    }

    /// Draws among the `top_k` likeliest tokens, and those that tie with the last of them. 0 is no limit.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws among the tokens that are at least `min_p` times as likely as the likeliest. 0 is no limit.
    pub fn with_min_p(self, min_p: f32) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        Ok(Self { min_p, ..self })
    }

    /// For each token that is in the prompt or the answer so far, divides its logit by `penalty`, or multiplies it if
    /// it is negative. 1 is no penalty. It applies to greedy decoding too.
    pub fn with_repetition_penalty(self, penalty: f32) -> Result<Self> {
        let is_valid = penalty.is_finite() && penalty > 0.0;
        ensure!(is_valid, "the repetition penalty must be a finite number above 0, not {penalty}");
        Ok(Self { repetition_penalty: penalty, ..self })
    }

    /// Whether the token is always the likeliest, which the device finds itself.
    pub fn takes_likeliest(self) -> bool {
        self.temperature == 0.0 && self.repetition_penalty == 1.0
    }

    /// The token that follows `sequence`, given the logits after it. `None` if they are not finite.
    pub fn choose_after(self, sequence: &[u32], logits: &[f32]) -> Option<Choice> {
        let top = largest(logits);
        let total = mass(logits, top, 1.0, f32::NEG_INFINITY);
        if !(top.is_finite() && total.is_finite()) {
            return None;
        }
        let scores = Scores { logits, sequence, penalty: self.repetition_penalty };
        let token = if self.temperature == 0.0 {
            scores.best().0
        } else {
            self.draw(scores, if scores.penalty == 1.0 { top } else { scores.best().1 })
        };
        Some(Choice {
            token: token as u32,
            logprob: (f64::from(logits[token] - top) - libm::log(total)) as f32,
        })
    }

    /// `top` is the largest score. Top-k and min-p each come down to a floor, which a score must be above.
    ///
    /// A winner outside the nucleus rules out itself and every token that is no likelier, and the race is run
    /// again. That ends with the nucleus's own winner after a few passes, where finding its edge takes a sort.
    fn draw(self, scores: Scores, top: f32) -> usize {
        let noise = Noise::new(self.seed).branch(scores.sequence.len() as u64);
        let scale = self.temperature.recip().min(f32::MAX);
        let is_limited = (1..scores.logits.len()).contains(&self.top_k);
        let top_k_floor = if is_limited { scores.ranked(self.top_k).next_down() } else { f32::NEG_INFINITY };
        let min_p_floor = (top + self.temperature * libm::logf(self.min_p)).next_down();

        let (mut token, mut score) = race(scores, top, scale, top_k_floor.max(min_p_floor), noise);
        if self.top_p < 1.0 {
            // Top-p comes before min-p, so its share is of all that top-k has left.
            let nucleus = f64::from(self.top_p) * scores.mass(top, scale, top_k_floor);
            while score < top && scores.mass(top, scale, score) >= nucleus {
                (token, score) = race(scores, top, scale, score, noise);
            }
        }
        token
    }
}

/// Standard Gumbel noise. It is below `-ln(u)`, where `u` is the uniform number that it is made from.
fn gumbel(noise: Noise, token: usize) -> f64 {
    -libm::log(-libm::log1p(-noise.uniform(token as u64)))
}

/// The token with the largest scaled score plus noise, among those whose score is above `floor`, and its score.
fn race(scores: Scores, top: f32, scale: f32, floor: f32, noise: Noise) -> (usize, f32) {
    let (mut winner, mut best) = ((0, top), f64::NEG_INFINITY);
    scores.each(|first, scores| {
        for (token, &score) in (first..).zip(scores) {
            if score <= floor {
                continue;
            }
            let scaled = f64::from(score - top) * f64::from(scale);
            // The leading zeros of the uniform number bound the noise, which spares nearly all tokens two logs.
            let bound = f64::from(noise.bits(token as u64).leading_zeros() + 1) * LN_2;
            if scaled + bound > best {
                let sum = scaled + gumbel(noise, token);
                if sum > best {
                    (winner, best) = ((token, score), sum);
                }
            }
        }
    });
    winner
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(sampling: Sampling, sequence: &[u32], logits: &[f32]) -> Option<Choice> {
        sampling.choose_after(sequence, logits)
    }

    fn softmax(logits: &[f32], temperature: f64) -> Vec<f64> {
        let weights = logits.iter().map(|&logit| libm::exp(f64::from(logit) / temperature));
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
            let (mut counts, sequence) = ([0.0; 6], vec![0; DRAWS]);
            for position in 0..DRAWS {
                counts[choose(sampling, &sequence[..position], &logits).unwrap().token as usize] += 1.0;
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

    /// The steps of transformers, one after the other, each of which sets what it rules out to minus infinity.
    fn plain_search(sampling: Sampling, sequence: &[u32], logits: &[f32]) -> usize {
        let Sampling { repetition_penalty: penalty, temperature, top_k, top_p, min_p, seed } = sampling;
        let mut scores = Vec::from_iter((0..).zip(logits).map(|(token, &logit)| match logit {
            _ if !sequence.contains(&token) => logit,
            ..0.0 => logit * penalty,
            _ => logit / penalty,
        }));
        let mut keep = |is_kept: &dyn Fn(f64, Vec<f64>) -> bool| {
            let chances = softmax(&scores, temperature.into());
            for (score, &chance) in scores.iter_mut().zip(&chances) {
                if !is_kept(chance, chances.iter().copied().filter(|&other| other > chance).collect()) {
                    *score = f32::NEG_INFINITY;
                }
            }
        };
        keep(&|_, likelier| top_k == 0 || likelier.len() < top_k);
        keep(&|_, likelier| likelier.iter().sum::<f64>() < top_p.into());
        keep(&|chance, likelier| likelier.iter().all(|other| chance >= f64::from(min_p) * other));
        let noise = Noise::new(seed).branch(sequence.len() as u64);
        let sum = |token: usize| f64::from(scores[token] / temperature) + gumbel(noise, token);
        (0..logits.len()).max_by(|&a, &b| sum(a).total_cmp(&sum(b))).unwrap()
    }

    #[test]
    fn the_shortcuts_give_the_token_of_a_plain_search() {
        for (penalty, top_k, top_p, min_p) in [
            (1.0, 0, 0.25, 0.0),
            (1.0, 7, 1.0, 0.0),
            (1.0, 0, 1.0, 0.6),
            (1.0, 60, 1.0, 1.0),
            (1.5, 999, 1.0, 0.0),
            (0.8, 1, 1.0, 0.0),
            (1.3, 12, 0.6, 0.0),
            (1.3, 30, 0.6, 0.5),
        ] {
            let sampling = Sampling::new(2.0, top_p, 9).unwrap().with_top_k(top_k).with_min_p(min_p).unwrap();
            let sampling = sampling.with_repetition_penalty(penalty).unwrap();
            for position in 0..100 {
                // Logits in steps of an eighth often tie, and the sequence has tokens that have no logit.
                let random = Noise::new(position);
                let logits =
                    Vec::from_iter((0..60).map(|token| (random.bits(token) % 64) as f32 / 8.0 - 3.0));
                let sequence = Vec::from_iter((0..position).map(|i| random.bits(99 + i) as u32 % 70));
                let expected = plain_search(sampling, &sequence, &logits);

                let choice = choose(sampling, &sequence, &logits).unwrap();
                assert_eq!(choice.token as usize, expected, "{sampling:?} at {position}");
                assert!(
                    (f64::from(choice.logprob) - libm::log(softmax(&logits, 1.0)[expected])).abs() < 1e-6
                );
            }
        }
    }

    #[test]
    fn the_penalty_applies_to_greedy_decoding_once_for_each_token() {
        let penalized = |penalty| Sampling::GREEDY.with_repetition_penalty(penalty).unwrap();
        assert!(penalized(1.0).takes_likeliest() && !penalized(2.0).takes_likeliest());
        for (penalty, sequence, logits, expected) in [
            (2.0, &[0][..], [3.0, 2.0, 2.0], 1),
            (2.0, &[0, 0, 0], [5.0, 2.0, 2.0], 0),
            (2.0, &[0], [-2.0, -5.0, -3.0], 2),
            (1e-44, &[1], [3.0, 2.0, 2.0], 1),
            (f32::MAX, &[0, 1, 2], [f32::NEG_INFINITY, -2.0, -2.0], 1),
        ] {
            assert_eq!(choose(penalized(penalty), sequence, &logits).unwrap().token, expected, "{logits:?}");
        }
    }

    #[test]
    fn logits_that_are_not_finite_give_no_token() {
        for logits in [[0.0, f32::NAN], [f32::NAN; 2], [f32::INFINITY, 0.0], [f32::NEG_INFINITY; 2]] {
            assert!(choose(Sampling::new(1.0, 1.0, 0).unwrap(), &[], &logits).is_none(), "{logits:?}");
        }
    }
}
