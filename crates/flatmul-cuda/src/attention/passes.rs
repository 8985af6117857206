//! The launches that a kernel makes of a problem.
//!
//! Padded queries take one. Among packed ones, a single token gains most from a split over its keys, and a prompt
//! would fill the scratch with partial sums. So a kernel may take only the sequences that fit one tile,
//! and leave the others to a walk in another launch. The device sorts them, by their starts.

use flatmul_core::planner::{Cost, Declined, require};
use flatmul_core::problem::Attention;

use super::cost::{in_turn, side_by_side};
use super::launch::seat_bytes;
use super::shape::Shape;
use super::spread::{self, Positions};
use super::{Constants, Engine, Tile};
use crate::Hardware;

const MAX_SCRATCH_BYTES: usize = 128 << 20;

/// The sequences that a launch takes, by their count of queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub fewest: usize,
    pub most: usize,
}

impl Lengths {
    pub const ANY: Self = Self { fewest: 1, most: usize::MAX };

    /// The bounds of those sequences alone.
    pub fn narrow(self, problem: &Attention) -> Attention {
        let batch = problem.tokens.map_or(problem.batch, |tokens| problem.batch.min(tokens / self.fewest));
        Attention { batch, queries: problem.queries.min(self.most), ..*problem }
    }

    /// Their part of the problem's usual mix.
    pub fn expected(self, problem: &Attention) -> impl Iterator<Item = Attention> + Clone + use<> {
        problem.usual_mix().filter(move |part| (self.fewest..=self.most).contains(&part.queries))
    }
}

/// One launch of attend.cu, with its fold.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub tile: Tile,
    pub shape: Shape,
    pub lengths: Lengths,
}

impl Pass {
    /// Whether its blocks go on to further tiles. A launch admits the next only once all its blocks have started, and
    /// each of a walk's needs a whole multiprocessor. So spare blocks would keep the short sequences waiting.
    pub fn is_persistent(&self) -> bool {
        self.tile.engine == Engine::Warpgroups && self.lengths.fewest > 1
    }

    pub fn scratch_bytes(&self, problem: &Attention) -> usize {
        if self.tile.walks() {
            return 0;
        }
        let own = self.lengths.narrow(problem);
        let seats = spread::seats(&own, self.tile.rows, Positions::Anywhere).max(2);
        seat_bytes(&own, &self.shape, seats).iter().sum()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Passes {
    pub first: Pass,
    /// For the sequences that are too long for the first.
    pub walk: Option<Pass>,
    pub cost: Cost,
}

impl Passes {
    /// In the order of their launches. A prompt's walk leaves the memory idle, and often multiprocessors too, so the
    /// short sequences start beside it.
    pub fn all(self) -> impl Iterator<Item = Pass> {
        self.walk.into_iter().chain([self.first])
    }

    fn alone(pass: Pass, problem: &Attention, hardware: &Hardware) -> Result<Self, Declined> {
        let cost = pass.cost(problem, hardware, &Constants::H100)?;
        require(
            pass.scratch_bytes(problem) <= MAX_SCRATCH_BYTES,
            "its partitions' sums would take over 128 MiB",
        )?;
        Ok(Self { first: pass, walk: None, cost })
    }

    /// `pass` for the sequences of one tile, or for shorter ones if the scratch demands it, and the cheapest walk.
    fn with_walk(pass: Pass, problem: &Attention, hardware: &Hardware) -> Option<Self> {
        let halvings = std::iter::successors(Some((pass.tile.rows / problem.ratio()).max(1)), |&most| {
            (most > 1).then_some(most / 2)
        });
        let short = (halvings.filter(|&most| most < problem.queries))
            .map(|most| Pass { lengths: Lengths { fewest: 1, most }, ..pass })
            .find(|short| short.scratch_bytes(problem) <= MAX_SCRATCH_BYTES)?;
        let Self { cost: first, .. } = Self::alone(short, problem, hardware).ok()?;
        let lengths = Lengths { fewest: short.lengths.most + 1, ..Lengths::ANY };
        let walks = Tile::all(hardware).filter(Tile::walks).filter_map(|tile| {
            let shape = tile.shape(problem, hardware).ok()?;
            let Self { first: walk, cost, .. } =
                Self::alone(Pass { tile, shape, lengths }, problem, hardware).ok()?;
            let both = if walk.is_persistent() { side_by_side } else { in_turn };
            Some(Self { first: short, walk: Some(walk), cost: both(cost, first) })
        });
        cheapest(walks)
    }
}

fn cheapest(offers: impl Iterator<Item = Passes>) -> Option<Passes> {
    offers.min_by(|a, b| a.cost.micros.total_cmp(&b.cost.micros))
}

impl Tile {
    pub(super) fn passes(self, problem: &Attention, hardware: &Hardware) -> Result<Passes, Declined> {
        let pass = Pass { tile: self, shape: self.shape(problem, hardware)?, lengths: Lengths::ANY };
        let alone = Passes::alone(pass, problem, hardware);
        if problem.usual_mix().count() < 2 {
            return alone;
        }
        cheapest(alone.into_iter().chain(Passes::with_walk(pass, problem, hardware))).map_or(alone, Ok)
    }
}

#[cfg(test)]
mod tests {
    use flatmul_core::{DType, Mask};

    use super::*;

    fn pick(problem: Attention) -> Passes {
        let hardware = Hardware::h100();
        cheapest(Tile::all(&hardware).filter_map(|tile| tile.passes(&problem, &hardware).ok())).unwrap()
    }

    fn padded([heads, kv_heads]: [usize; 2], [batch, queries, keys]: [usize; 3]) -> Attention {
        Attention {
            batch,
            queries,
            keys,
            mask: Mask::Causal,
            ..Attention::plain(DType::BF16, heads, kv_heads, 128)
        }
    }

    /// One prompt, and single tokens.
    fn packed(heads: [usize; 2], [batch, prompt, keys]: [usize; 3]) -> Attention {
        let tokens = prompt + batch - 1;
        Attention { tokens: Some(tokens), ..padded(heads, [batch, tokens, keys]) }
    }

    /// On an H200, one launch for both takes 8 to 13% longer.
    #[test]
    fn many_single_tokens_keep_their_short_tile_beside_a_prompt() {
        for keys in [256, 1024, 4096] {
            let together = pick(packed([24, 4], [64, 256, keys]));
            assert!(together.first.tile.rows == 8 && together.walk.is_some(), "{together:?}");
        }
    }

    #[test]
    fn a_prompt_leaves_most_multiprocessors_to_many_single_tokens() {
        let (problem, hardware) = (packed([24, 4], [64, 256, 4096]), Hardware::h100());
        let walk = pick(problem).walk.unwrap();
        let blocks = walk.spread(&problem, &hardware, Positions::FromZero).grid.blocks;
        assert_eq!((walk.tile.rows, blocks), (128, hardware.multiprocessors));
    }

    #[test]
    fn single_tokens_keep_their_kernel_when_packed_and_their_split_beside_a_prompt() {
        for (batch, keys) in [1, 4, 16, 64].into_iter().flat_map(|b| [1024, 16384].map(|k| (b, k))) {
            let (alone, packed) =
                (pick(padded([32, 8], [batch, 1, keys])), pick(packed([32, 8], [batch, 1, keys])));
            assert_eq!(alone.first.tile.name(), packed.first.tile.name(), "{batch} x {keys}");
            assert!(packed.walk.is_none(), "{batch} x {keys}");
        }
        for sizes in [[3, 256, 4096], [3, 2048, 32768]] {
            let mixed = pick(packed([32, 8], sizes));
            assert!(!mixed.first.tile.walks() && mixed.walk.is_some(), "{mixed:?}");
        }
    }
}
