//! SentencePiece's way to join characters into tokens, as llama.cpp does it.
//!
//! The tokenizers crate joins by a list of merges. No such list can say that the leftmost of equal scores goes first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokenizers::{Model, Token};

pub struct Scores {
    /// For each token, how many have a better score.
    ranks: Vec<usize>,
}

impl Scores {
    pub fn new(scores: &[f32]) -> Self {
        let mut sorted = scores.to_vec();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let rank = |score: &f32| sorted.partition_point(|other| other > score);
        Self { ranks: scores.iter().map(rank).collect() }
    }

    /// Joins the two neighbours that give the token with the best score, until no two give a token. A character that
    /// is then no token becomes its bytes.
    pub fn tokenize(&self, text: &str, vocabulary: &impl Model) -> Vec<Token> {
        let mut cuts: Vec<usize> = text.char_indices().map(|(place, _)| place).collect();
        let count = cuts.len();
        cuts.push(text.len());
        // A piece is known by its first character. One that has been joined to its left has no next.
        let mut next = Vec::from_iter((1..=count).map(Some).chain([None]));
        let mut previous = Vec::from_iter((0..=count).map(|piece| piece.checked_sub(1)));
        let pair = |left: usize, next: &[Option<usize>]| {
            let end = next[next[left]?]?;
            let id = vocabulary.token_to_id(&text[cuts[left]..cuts[end]])?;
            Some(Reverse((self.ranks[id as usize], left, end)))
        };
        let mut pairs = BinaryHeap::from_iter((0..count).filter_map(|left| pair(left, &next)));
        while let Some(Reverse((_, left, end))) = pairs.pop() {
            // Either piece may have changed since the pair was found.
            let Some(right) = next[left].filter(|&right| next[right] == Some(end)) else { continue };
            (next[left], next[right], previous[end]) = (Some(end), None, Some(left));
            pairs.extend(previous[left].into_iter().chain([left]).filter_map(|left| pair(left, &next)));
        }

        let mut ids = Vec::new();
        for (start, end) in next.iter().enumerate().filter_map(|(start, end)| Some((start, (*end)?))) {
            let piece = &text[cuts[start]..cuts[end]];
            match vocabulary.token_to_id(piece) {
                Some(id) => ids.push(id),
                None => ids.extend(
                    piece.bytes().filter_map(|byte| vocabulary.token_to_id(&format!("<0x{byte:02X}>"))),
                ),
            }
        }
        ids.into_iter().map(|id| Token::new(id, String::new(), (0, 0))).collect()
    }
}
