//! Drafting by lookup in the sequence itself.

use super::guess::Guess;

/// Matches this long count as equally good.
const LONGEST: usize = 12;

/// The token that followed the longest earlier match of the sequence's end; of equal matches, the latest.
pub fn guess(sequence: &[u32]) -> Option<Guess> {
    let (mut longest, mut next) = (0, None);
    for end in (1..sequence.len()).rev() {
        let pairs = sequence[..end].iter().rev().zip(sequence.iter().rev()).take(LONGEST);
        let length = pairs.take_while(|(earlier, latest)| earlier == latest).count();
        if length > longest {
            (longest, next) = (length, Some(sequence[end]));
        }
        if longest == LONGEST {
            break;
        }
    }
    // A match of one token is seldom right, and a long one mostly.
    let confidence = (longest as f64 - 0.5) / (longest as f64 + 1.5);
    next.map(|token| Guess { token, confidence })
}

#[cfg(test)]
mod tests {
    use super::guess;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let token = |sequence: &[u32]| guess(sequence).map(|guess| guess.token);
        assert_eq!(token(&[1, 2, 3, 9, 2, 4, 1, 2]), Some(3));
        assert_eq!(token(&[2, 3, 9, 2, 4, 1, 2]), Some(4));
        assert_eq!(token(&[7, 7]), Some(7));
        assert_eq!(token(&[1, 2, 3]), None);
        assert_eq!(token(&[1]), None);
    }
}
