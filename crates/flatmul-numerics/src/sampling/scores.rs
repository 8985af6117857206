//! A row of logits as the repetition penalty leaves it.

/// Scores that are worked out at a time, on the stack. Each such window costs one scan of the sequence.
const WINDOW: usize = 1 << 14;

/// One score for each token: its logit, made less likely if the token is in the sequence.
///
/// The logits themselves are not changed, since the chosen token's log-probability needs its own to the last bit.
#[derive(Clone, Copy)]
pub struct Scores<'a> {
    pub logits: &'a [f32],
    /// May hold tokens that have no logit.
    pub sequence: &'a [u32],
    pub penalty: f32,
}

impl Scores<'_> {
    /// Calls `visit` with all scores in their order, a stretch at a time, and with each stretch's first token.
    pub fn each(self, mut visit: impl FnMut(usize, &[f32])) {
        if self.penalty == 1.0 {
            return visit(0, self.logits);
        }
        let mut window = [0.0; WINDOW];
        for (index, logits) in self.logits.chunks(WINDOW).enumerate() {
            let (first, scores) = (index * WINDOW, &mut window[..logits.len()]);
            scores.copy_from_slice(logits);
            // A score is made from the logit, so a token that came several times is penalized once.
            for &token in self.sequence {
                let place = (token as usize).wrapping_sub(first);
                if let Some(&logit) = logits.get(place) {
                    scores[place] = penalized(logit, self.penalty);
                }
            }
            visit(first, scores);
        }
    }

    /// The first token with the largest score, and that score.
    pub fn best(self) -> (usize, f32) {
        let mut best = (0, f32::NEG_INFINITY);
        self.each(|first, scores| {
            let top = super::softmax::largest(scores);
            if top > best.1 {
                best = (first + scores.iter().take_while(|&&score| score != top).count(), top);
            }
        });
        best
    }

    /// The sum of `e^((score - top) * scale)` over the scores above `floor`.
    pub fn mass(self, top: f32, scale: f32, floor: f32) -> f64 {
        let mut total = 0.0;
        self.each(|_, scores| total += super::softmax::mass(scores, top, scale, floor));
        total
    }

    /// The score in place `rank` from the top, where the largest is in place 1. There must be that many.
    ///
    /// This is a radix select, which needs no copy to sort: each pass counts the scores that begin with the bits found
    /// so far by their next digit, and picks the digit under which the rank falls.
    pub fn ranked(self, mut rank: usize) -> f32 {
        const DIGIT_BITS: u32 = 11;
        const DIGITS: usize = 1 << DIGIT_BITS;

        let mut found = 0;
        for shift in [2 * DIGIT_BITS, DIGIT_BITS, 0] {
            let mut counts = [0u32; DIGITS];
            self.each(|_, scores| {
                for &score in scores {
                    let start = to_ordered(score) >> shift;
                    if start >> DIGIT_BITS == found {
                        counts[start as usize % DIGITS] += 1;
                    }
                }
            });
            let mut digit = DIGITS - 1;
            while rank > counts[digit] as usize {
                rank -= counts[digit] as usize;
                digit -= 1;
            }
            found = found << DIGIT_BITS | digit as u32;
        }
        from_ordered(found)
    }
}

/// The rule of transformers. A finite logit stays finite under any penalty.
fn penalized(logit: f32, penalty: f32) -> f32 {
    let score = if logit < 0.0 { logit * penalty } else { logit / penalty };
    if logit.is_finite() { score.clamp(f32::MIN, f32::MAX) } else { logit }
}

const SIGN: u32 = 1 << 31;

/// An integer that sorts as the number does.
#[inline]
fn to_ordered(number: f32) -> u32 {
    if number.is_sign_negative() { !number.to_bits() } else { number.to_bits() | SIGN }
}

fn from_ordered(ordered: u32) -> f32 {
    f32::from_bits(if ordered & SIGN == 0 { !ordered } else { ordered & !SIGN })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::noise::Noise;

    #[test]
    fn scores_and_ranks_are_right_across_windows() {
        let noise = Noise::new(1);
        let mut logits =
            Vec::from_iter((0..WINDOW as u64 + 9).map(|i| 20.0 * noise.uniform(i) as f32 - 10.0));
        logits[..5].copy_from_slice(&[f32::NEG_INFINITY, 0.0, -4.0, 11.0, 11.0]);
        logits[WINDOW - 1..][..3].copy_from_slice(&[30.0, 8.0, 16.0]);
        let edge = WINDOW as u32;
        let sequence = [0, 2, 2, edge - 1, edge, edge, edge + 9, u32::MAX];
        let scores = Scores { logits: &logits, sequence: &sequence, penalty: 2.0 };

        let (mut expected, mut all) = (logits.clone(), Vec::new());
        (expected[2], expected[WINDOW - 1], expected[WINDOW]) = (-8.0, 15.0, 4.0);
        scores.each(|first, stretch| {
            assert_eq!(first, all.len());
            all.extend_from_slice(stretch);
        });
        assert!(all == expected);
        assert_eq!(scores.best(), (WINDOW + 1, 16.0));

        expected.sort_by(|a, b| b.total_cmp(a));
        for rank in [1, 2, 3, 4, 5, 50, WINDOW / 2, WINDOW, WINDOW + 9] {
            assert_eq!(scores.ranked(rank), expected[rank - 1], "rank {rank}");
        }
    }
}
