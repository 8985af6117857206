//! One worker's scratch.

use flatmul_core::problem::Attention;

use super::block::{SCORE_LINES, VECTORS, tile_width};
use super::source::Source;
use super::{BLOCK, UNIT_ROWS, state};
use crate::simd::{LANES, Line, Simd};

/// The sizes of a unit's arrays, in lines.
pub struct Sizes {
    /// The most rows in a unit.
    rows: usize,
    pub query: usize,
    keys: usize,
    values: usize,
    factors: usize,
    pub state: usize,
}

impl Sizes {
    #[inline]
    pub fn new<S: Simd>(problem: &Attention) -> Self {
        let query = problem.head_size.div_ceil(LANES);
        let columns = problem.value_size.div_ceil(LANES).next_multiple_of(tile_width::<S>());
        Self {
            rows: UNIT_ROWS.min(problem.queries * problem.ratio()),
            query,
            keys: query * LANES * VECTORS,
            values: columns * BLOCK,
            factors: Source::factor_lines(problem),
            state: columns + state::EXTRA,
        }
    }

    /// The states of one partition of a unit.
    pub fn states(&self) -> usize {
        self.rows * self.state
    }

    pub fn workspace(&self) -> usize {
        self.rows * (self.query + SCORE_LINES + VECTORS)
            + self.keys
            + self.values
            + self.factors
            + 2 * self.states()
    }
}

pub struct Workspace<'a> {
    pub blocks: Blocks<'a>,
    pub total: &'a mut [Line],
    pub partition: &'a mut [Line],
}

/// The operands of the register tiles, and what they are made from.
pub struct Blocks<'a> {
    pub queries: &'a mut [Line],
    pub keys: &'a mut [Line],
    pub values: &'a mut [Line],
    pub factors: &'a mut [Line],
    pub scores: &'a mut [[Line; SCORE_LINES]],
    pub biases: &'a mut [[Line; VECTORS]],
}

impl<'a> Workspace<'a> {
    pub fn new(sizes: &Sizes, mut lines: &'a mut [Line]) -> Self {
        let mut take = |count: usize| lines.split_off_mut(..count).expect("the workspace counts every array");
        let blocks = Blocks {
            queries: take(sizes.rows * sizes.query),
            keys: take(sizes.keys),
            values: take(sizes.values),
            factors: take(sizes.factors),
            scores: take(sizes.rows * SCORE_LINES).as_chunks_mut().0,
            biases: take(sizes.rows * VECTORS).as_chunks_mut().0,
        };
        Self { blocks, total: take(sizes.states()), partition: take(sizes.states()) }
    }
}
