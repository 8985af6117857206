//! A scene's rows, end to end.

use super::scene::Scene;
use super::storage::Placement;

/// What surrounds the packed rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Margins {
    /// The rows that no sequence owns, at the start and at the end.
    pub unowned: [usize; 2],
    /// The sequences without rows that come before each of the scene's, if the cache is paged. Their numbers are bad.
    pub idle: usize,
}

pub struct Packing {
    /// For each token, its sequence in the scene and its query there.
    pub tokens: Vec<Option<[usize; 2]>>,
}

impl Packing {
    /// Packs the whole scene, and changes what `placement` tells a call to suit.
    pub fn new(scene: &Scene, placement: &mut Placement, Margins { unowned, idle }: Margins) -> Self {
        let (told, batch) = (&mut placement.told, scene.problem.batch);
        let idle = if told.page_table.is_empty() { 0 } else { idle };
        let mut tokens = vec![None; unowned[0]];
        for sequence in 0..batch {
            told.query_starts.extend(vec![tokens.len() as i32; idle + 1]);
            tokens.extend((0..scene.counts(sequence)[1]).map(|query| Some([sequence, query])));
        }
        told.query_starts.push(tokens.len() as i32);
        tokens.extend(vec![None; unowned[1]]);
        told.query_counts.clear();
        for numbers in [&mut told.key_counts, &mut told.first_positions, &mut told.page_table] {
            let width = (numbers.len() / batch).max(1);
            *numbers =
                numbers.chunks(width).flat_map(|own| [&vec![i32::MAX; idle * width], own].concat()).collect();
        }
        placement.plain = false;
        Self { tokens }
    }

    /// Leaves the rows of these sequences to nobody.
    pub fn disown(&mut self, sequences: std::ops::Range<usize>) {
        for token in &mut self.tokens {
            token.take_if(|[sequence, _]| sequences.contains(sequence));
        }
    }

    /// `[T, heads, ..]` from `[B, heads, queries, ..]`. A row that nobody owns is `filler`.
    pub fn gather<T: Copy>(&self, padded: &[T], [heads, queries]: [usize; 2], filler: &[T]) -> Vec<T> {
        let row = |token: Option<[usize; 2]>, head| match token {
            Some([sequence, query]) => {
                &padded[((sequence * heads + head) * queries + query) * filler.len()..][..filler.len()]
            }
            None => filler,
        };
        self.tokens
            .iter()
            .flat_map(|&token| (0..heads).flat_map(move |head| row(token, head)))
            .copied()
            .collect()
    }
}
