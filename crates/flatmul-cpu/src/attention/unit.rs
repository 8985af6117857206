//! The rows that share one KV head's packed blocks, and their walk along one lane.

use std::ops::Range;

use flatmul_core::problem::{Attention, AttentionOperands, visible_keys};

use super::block::{self, SCORE_LINES, VECTORS, tile_rows, tile_width};
use super::pack::{self, BlockRows};
use super::{BLOCK, KEY_LANES, RUN, UNIT_ROWS, state};
use crate::memory::Rows;
use crate::simd::product::Product;
use crate::simd::{LANES, LINE, Line, Simd};
use crate::threads::Cut;

/// From this many rows on, the next block is requested during the arithmetic, and not while packing.
const BUSY_ROWS: usize = 12;

/// The sizes of a unit's arrays, in lines.
pub struct Sizes {
    /// The most rows in a unit.
    rows: usize,
    query: usize,
    keys: usize,
    values: usize,
    state: usize,
}

impl Sizes {
    #[inline]
    pub fn new<P: Product>(problem: &Attention) -> Self {
        let per_word = if P::PAIRS { 2 } else { 1 };
        let query = problem.head_size.div_ceil(per_word * LANES);
        let columns = problem.value_size.div_ceil(LANES).next_multiple_of(tile_width::<P::S>());
        Self {
            rows: UNIT_ROWS.min(problem.queries * problem.ratio()),
            query,
            keys: query * LANES * VECTORS,
            values: columns * BLOCK / per_word,
            state: columns + state::EXTRA,
        }
    }

    /// The states of one lane of a unit.
    pub fn states(&self) -> usize {
        self.rows * self.state
    }

    pub fn workspace(&self) -> usize {
        self.rows * (self.query + SCORE_LINES) + self.keys + self.values + 2 * self.states()
    }
}

/// One worker's scratch.
pub struct Workspace<'a> {
    pub blocks: Blocks<'a>,
    pub total: &'a mut [Line],
    pub lane: &'a mut [Line],
}

/// The operands of the register tiles.
pub struct Blocks<'a> {
    queries: &'a mut [Line],
    keys: &'a mut [Line],
    values: &'a mut [Line],
    scores: &'a mut [[Line; SCORE_LINES]],
}

impl<'a> Workspace<'a> {
    pub fn new(sizes: &Sizes, lines: &'a mut [Line]) -> Self {
        let (queries, lines) = lines.split_at_mut(sizes.rows * sizes.query);
        let (keys, lines) = lines.split_at_mut(sizes.keys);
        let (values, lines) = lines.split_at_mut(sizes.values);
        let (scores, lines) = lines.split_at_mut(sizes.rows * SCORE_LINES);
        let (total, lane) = lines.split_at_mut(sizes.states());
        Self { blocks: Blocks { queries, keys, values, scores: scores.as_chunks_mut().0 }, total, lane }
    }
}

pub struct Unit<'a, P> {
    p: P,
    problem: &'a Attention,
    operands: &'a AttentionOperands,
    sizes: Sizes,
    sequence: usize,
    kv_head: usize,
    /// Among the KV head's rows, which run through its query heads for each query in turn.
    rows: Range<usize>,
    k: Rows,
    v: Rows,
}

impl<'a, P: Product> Unit<'a, P> {
    /// `head` counts the KV heads of all sequences.
    ///
    /// # Safety
    /// The operands are those of the launch that is running, and `problem` has their sizes.
    pub unsafe fn new(
        p: P,
        problem: &'a Attention,
        operands: &'a AttentionOperands,
        head: usize,
        rows: Range<usize>,
    ) -> Self {
        let (sequence, kv_head) = (head / problem.kv_heads, head % problem.kv_heads);
        let [k, v] = [&operands.k, &operands.v].map(|operand| Rows::of(operand, &[sequence, kv_head]));
        Self { p, problem, operands, sizes: Sizes::new::<P>(problem), sequence, kv_head, rows, k, v }
    }

    /// The head and the query of each row.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        let ratio = self.problem.ratio();
        self.rows.clone().map(move |row| (self.kv_head * ratio + row % ratio, row / ratio))
    }

    fn visible(&self, query: usize) -> usize {
        visible_keys(self.problem.mask, query, self.problem.queries, self.problem.keys)
    }

    /// The keys that any row sees.
    pub fn keys(&self) -> usize {
        self.visible((self.rows.end - 1) / self.problem.ratio())
    }

    pub fn stage_queries(&self, blocks: &mut Blocks<'_>) {
        let (p, q) = (self.p, &self.operands.q);
        p.enter(
            #[inline(always)]
            || {
                for ((head, query), to) in
                    self.places().zip(blocks.queries.chunks_exact_mut(self.sizes.query))
                {
                    // SAFETY: `q` is an input.
                    let row = unsafe { Rows::of(q, &[self.sequence, head]).row(query) };
                    for (line, to) in to.iter_mut().enumerate() {
                        *to = p.simd().store(pack::load_words(p, q.dtype, row, line));
                    }
                }
            },
        );
    }

    /// Leaves in `states` each row's state after the keys of one lane.
    pub fn run_lane(&self, lane: usize, blocks: &mut Blocks<'_>, states: &mut [Line]) {
        let states = &mut states[..self.rows.len() * self.sizes.state];
        states.chunks_exact_mut(self.sizes.state).for_each(state::clear);
        let (keys, mut visible) = (self.keys(), [0; UNIT_ROWS]);
        visible.iter_mut().zip(self.places()).for_each(|(keys, (_, query))| *keys = self.visible(query));
        let runs = (lane * RUN..keys).step_by(KEY_LANES * RUN);
        let mut starts = runs.flat_map(|run| (run..keys.min(run + RUN)).step_by(BLOCK)).peekable();
        while let Some(start) = starts.next() {
            // After its last block a worker usually goes on to the next lane.
            let next = starts.peek().copied().or(Some((lane + 1) * RUN).filter(|&next| next < keys));
            let step =
                Step { keys: start..keys.min(start + BLOCK), next, visible: &visible[..self.rows.len()] };
            if const { tile_width::<P::S>() == VECTORS } {
                self.step::<VECTORS>(&step, blocks, states);
            } else {
                self.step::<1>(&step, blocks, states);
            }
        }
    }

    fn block_rows(from: &Rows, keys: &Range<usize>) -> BlockRows<'a> {
        // SAFETY: keys and values are inputs.
        std::array::from_fn(|i| if i < keys.len() { unsafe { from.row(keys.start + i) } } else { &[] })
    }

    fn step<const WIDTH: usize>(&self, step: &Step<'_>, blocks: &mut Blocks<'_>, states: &mut [Line]) {
        let (p, Sizes { query, state, .. }, dtype) = (self.p, &self.sizes, self.problem.dtype);
        let (keys, values) =
            (blocks.keys.as_chunks_mut::<WIDTH>().0, blocks.values.as_chunks_mut::<WIDTH>().0);
        // Rows that see nothing of this block come first, and their states would not change.
        let skipped = step.visible.partition_point(|&visible| visible <= step.keys.start);
        let rows = step.visible.len() - skipped;
        let tiles = Cut::at_most(rows, tile_rows::<P::S>());
        let tiles = || tiles.pieces().map(|tile| skipped + tile.start..skipped + tile.end);
        let (early, late) = if rows < BUSY_ROWS { (step.next, None) } else { (None, step.next) };
        let distance =
            |from: &Rows| early.map(|next| from.address(next).wrapping_sub(from.address(step.keys.start)));
        let (mut wanted, share) = (late.map_or(0..0, |next| next..next + BLOCK), BLOCK.div_ceil(rows));

        pack::keys(p, dtype, &Self::block_rows(&self.k, &step.keys), distance(&self.k), keys);
        for tile in tiles() {
            block::score(p, &blocks.queries[tile.start * query..], keys, &mut blocks.scores[tile.clone()]);
            p.enter(
                #[inline(always)]
                || {
                    for row in tile {
                        wanted.by_ref().take(share).for_each(|key| self.request(key));
                        let (visible, largest) =
                            (step.visible[row] - step.keys.start, &mut states[(row + 1) * state - 1]);
                        block::weigh(p, self.operands.scale, visible, largest, &mut blocks.scores[row]);
                    }
                },
            );
        }
        let depth = step.keys.len().div_ceil(if P::PAIRS { 2 } else { 1 });
        pack::values(p, dtype, &Self::block_rows(&self.v, &step.keys), (depth, distance(&self.v)), values);
        for tile in tiles() {
            block::gather(
                p,
                &blocks.scores[tile.clone()],
                (values, depth),
                &mut states[tile.start * state..],
            );
        }
    }

    /// Prefetches one key and its value.
    #[inline(always)]
    fn request(&self, key: usize) {
        for rows in [&self.k, &self.v] {
            for offset in (0..rows.columns * rows.dtype.size()).step_by(LINE) {
                self.p.simd().prefetch(rows.address(key).wrapping_add(offset));
            }
        }
    }

    pub fn fold(&self, total: &mut [Line], lane: &[Line]) {
        let (s, lines) = (self.p.simd(), self.sizes.state);
        s.enter(
            #[inline(always)]
            || {
                for (total, lane) in
                    total.chunks_exact_mut(lines).zip(lane.chunks_exact(lines)).take(self.rows.len())
                {
                    state::fold(s, total, lane);
                }
            },
        );
    }

    /// # Safety
    /// Nothing else reaches the unit's rows of the output.
    pub unsafe fn write(&self, total: &[Line]) {
        let (s, out) = (self.p.simd(), &self.operands.out);
        s.enter(
            #[inline(always)]
            || {
                for ((head, query), total) in self.places().zip(total.chunks_exact(self.sizes.state)) {
                    // SAFETY: the caller's condition.
                    state::write(s, total, out.dtype, unsafe {
                        Rows::of(out, &[self.sequence, head]).row_mut(query)
                    });
                }
            },
        );
    }
}

/// One block of a lane.
struct Step<'a> {
    keys: Range<usize>,
    /// The first key of the block to prefetch.
    next: Option<usize>,
    /// How many keys each row sees, in all.
    visible: &'a [usize],
}
