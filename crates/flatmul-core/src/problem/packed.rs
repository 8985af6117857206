//! Packed queries: the rows of all sequences lie end to end, and only the device knows where each starts.

use super::{Attention, AttentionOperands};
use crate::{Layout, Operand};

/// The axes of a packed array in the order `axes`, behind a batch axis of one.
pub(super) fn as_one_sequence<const RANK: usize>(array: Operand, axes: [usize; RANK]) -> Operand {
    let (mut shape, mut strides) = ([1; 4], [0; 4]);
    for (to, from) in (1..).zip(axes) {
        (shape[to], strides[to]) = (array.layout.shape()[from], array.layout.strides()[from]);
    }
    let layout = Layout::new(&shape[..=RANK], &strides[..=RANK]).expect("it has the same elements");
    Operand { layout, ..array }
}

impl AttentionOperands {
    /// Checked operands with the axes of a padded call. Packed ones become a batch of one: `[1, H, T, ..]`.
    pub fn with_batch_axis(&self) -> Self {
        if self.sequences.query_starts.is_none() {
            return *self;
        }
        let [q, out] = [self.q, self.out].map(|array| as_one_sequence(array, [1, 0, 2]));
        Self { q, out, log_sum_exp: self.log_sum_exp.map(|array| as_one_sequence(array, [0, 1])), ..*self }
    }
}

impl Attention {
    /// The most tiles of `height` rows that one KV head can need over all sequences, which share no tile.
    pub fn most_tiles(&self, height: usize) -> usize {
        let padded = self.batch * (self.queries * self.ratio()).div_ceil(height);
        self.tokens.map_or(padded, |tokens| {
            // A sequence's first row opens a tile, and so does each `height`-th row after that.
            let sequences = self.batch.min(tokens);
            let opened = sequences + (tokens * self.ratio() - sequences) / height;
            opened.min(tokens * self.ratio().div_ceil(height)).min(padded)
        })
    }

    /// The padded problems whose cost stands for this one's. A packed call is taken for an engine's usual step:
    /// every sequence has a token, and the other tokens are as few prompts as can hold them.
    pub fn usual_mix(&self) -> impl Iterator<Item = Self> + Clone + use<> {
        let parts = self.tokens.map_or([(self.batch, self.queries), (0, 0), (0, 0)], |tokens| {
            let sequences = self.batch.min(tokens);
            let (spare, room) = (tokens - sequences, self.queries.saturating_sub(1).max(1));
            let full = (spare / room).min(sequences);
            let partial = usize::from(full < sequences && spare % room > 0);
            [(full, self.queries), (partial, 1 + spare % room), (sequences - full - partial, 1)]
        });
        let padded = Self { tokens: None, ..*self };
        parts.into_iter().filter(|part| part.0 > 0).map(move |(batch, queries)| Self {
            batch,
            queries,
            ..padded
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::random::Random;

    fn packed(ratio: usize, [tokens, batch, queries]: [usize; 3]) -> Attention {
        Attention { tokens: Some(tokens), batch, queries, ..Attention::plain(DType::F32, ratio, 1, 1) }
    }

    #[test]
    fn no_mix_has_more_tiles_than_the_bound_and_single_tokens_meet_it() {
        let mut random = Random::new(1);
        for _ in 0..5000 {
            let [ratio, height, batch, queries] = [12, 20, 6, 30].map(|most| 1 + random.below(most));
            let counts: Vec<_> = (0..batch).map(|_| random.below(queries + 1)).collect();
            let tiles: usize = counts.iter().map(|count| (count * ratio).div_ceil(height)).sum();
            assert!(tiles <= packed(ratio, [counts.iter().sum(), batch, queries]).most_tiles(height));
        }
        assert_eq!(packed(4, [64, 64, 64]).most_tiles(64), 64);
    }

    #[test]
    fn the_usual_mix_is_prompts_and_single_tokens() {
        let mix =
            |sizes| packed(4, sizes).usual_mix().map(|part| (part.batch, part.queries)).collect::<Vec<_>>();
        assert_eq!(mix([319, 64, 319]), [(1, 256), (63, 1)]);
        assert_eq!(mix([20, 4, 8]), [(2, 8), (1, 3), (1, 1)]);
        assert_eq!(mix([3, 8, 3]), [(3, 1)]);
        assert_eq!(mix([99, 2, 4]), [(2, 4)]);
    }
}
