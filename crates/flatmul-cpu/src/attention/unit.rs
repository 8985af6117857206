//! The rows that share one KV head's packed blocks, and their walk along one partition.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use flatmul_core::Mask;
use flatmul_core::dtype::widen;
use flatmul_core::problem::{Attention, AttentionOperands};

use super::block::{self, Scoring, VECTORS, tile_rows, tile_width};
use super::sight::{Sight, apply_array, extent};
use super::source::{Source, Wanted};
use super::workspace::{Blocks, Sizes, Workspace};
use super::{BLOCK, PARTITIONS, RUN, UNIT_ROWS, pack, state};
use crate::memory::{Rows, exclusive};
use crate::sequence::{Room, Sequence, report_bad_index};
use crate::simd::math::load_floats;
use crate::simd::{LANES, Line, Simd};
use crate::threads::Cut;

/// From this many rows on, the next block is requested during the arithmetic, and not while packing.
const BUSY_ROWS: usize = 12;

pub struct Unit<'a, S> {
    s: S,
    problem: &'a Attention,
    operands: &'a AttentionOperands,
    sizes: Sizes,
    sequence: Sequence<'a>,
    kv_head: usize,
    /// Among the KV head's rows, which run through its query heads for each query in turn.
    rows: Range<usize>,
    sights: [Sight; UNIT_ROWS],
    /// The keys that any row sees.
    keys: Range<usize>,
    k: Source,
    v: Source,
}

impl<'a, S: Simd> Unit<'a, S> {
    /// # Safety
    /// The operands are those of the launch that is running, with a batch axis. `problem` has their sizes, and
    /// the room is within them.
    pub unsafe fn new(
        s: S,
        (problem, operands): (&'a Attention, &'a AttentionOperands),
        (room, kv_head): (Room, usize),
        rows: Range<usize>,
        status: &AtomicU32,
    ) -> Self {
        let cache = (&operands.sequences, problem.cache.layout, &operands.k);
        // SAFETY: the caller's conditions.
        let sequence = unsafe { Sequence::new(cache, room, status) };
        let mut sights = [Sight::default(); UNIT_ROWS];
        for (sight, row) in sights.iter_mut().zip(rows.clone()) {
            // SAFETY: the caller's conditions.
            match unsafe { Sight::of(problem, &sequence, operands.mask.as_ref(), row / problem.ratio()) } {
                Some(found) => *sight = found,
                None => report_bad_index(status),
            }
        }
        let mut keys = Sight::hull(&sights[..rows.len()]);
        if !sequence.has_pages(keys.clone()) {
            report_bad_index(status);
            keys = 0..0;
        }
        let ([k, v], sizes) =
            ([&operands.k, &operands.v].map(|planes| Source::of(planes, kv_head)), Sizes::new::<S>(problem));
        Self { s, problem, operands, sizes, sequence, kv_head, rows, sights, keys, k, v }
    }

    /// Where each row lies in q and in the outputs: its head, and its index along the queries.
    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        let (ratio, first) = (self.problem.ratio(), self.sequence.room.first_row);
        self.rows.clone().map(move |row| (self.kv_head * ratio + row % ratio, first + row / ratio))
    }

    pub fn stage_queries(&self, blocks: &mut Blocks<'_>) {
        let (s, q) = (self.s, &self.operands.q);
        s.enter(
            #[inline(always)]
            || {
                for ((head, query), to) in
                    self.places().zip(blocks.queries.chunks_exact_mut(self.sizes.query))
                {
                    // SAFETY: `q` is an input.
                    let row = unsafe { Rows::of(q, &[self.sequence.room.outer, head]).row(query) };
                    for (line, to) in to.iter_mut().enumerate() {
                        *to = s.store(load_floats(s, q.dtype, row, line * LANES));
                    }
                }
            },
        );
    }

    /// The first key of each block of a partition that meets the unit's keys. Blocks lie by position, so it may be
    /// negative.
    fn blocks_of(&self, partition: usize) -> impl Iterator<Item = isize> + use<S> {
        const DEAL: isize = (PARTITIONS * RUN) as isize;
        let (start, end) = (self.keys.start as isize, self.keys.end as isize);
        let first_run = start - (self.sequence.first + start - (partition * RUN) as isize).rem_euclid(DEAL);
        let blocks =
            (first_run..end).step_by(DEAL as usize).flat_map(|run| (run..run + RUN as isize).step_by(BLOCK));
        blocks.filter(move |&block| block.max(start) < end.min(block + BLOCK as isize))
    }

    /// Leaves in `states` each row's state after the keys of one partition.
    pub fn run_partition(&self, partition: usize, blocks: &mut Blocks<'_>, states: &mut [Line]) {
        let states = &mut states[..self.rows.len() * self.sizes.state];
        states.chunks_exact_mut(self.sizes.state).for_each(state::clear);
        let mut starts = self.blocks_of(partition).peekable();
        while let Some(start) = starts.next() {
            // After its last block a worker usually goes on to the next partition.
            let next = starts
                .peek()
                .copied()
                .or_else(|| self.blocks_of(partition + 1).next())
                .map(|next| next.max(0) as usize);
            if const { tile_width::<S>() == VECTORS } {
                self.step::<VECTORS>(start, next, blocks, states);
            } else {
                self.step::<1>(start, next, blocks, states);
            }
        }
    }

    /// For each row, a bit for each key that it sees of the block that starts at key `start`.
    fn seen(&self, start: isize, biases: &mut [[Line; VECTORS]]) -> [u64; UNIT_ROWS] {
        let mut seen = [0; UNIT_ROWS];
        for (bits, sight) in seen.iter_mut().zip(&self.sights[..self.rows.len()]) {
            *bits = sight.bits(&self.sequence, start);
        }
        if let Some(mask) = self.operands.mask.as_ref().filter(|_| self.problem.mask != Mask::Tree) {
            for ((bits, biases), (head, query)) in seen.iter_mut().zip(biases).zip(self.places()) {
                if *bits != 0 {
                    // SAFETY: the mask is an input, and these keys are within the capacity.
                    *bits = unsafe {
                        apply_array(mask, [self.sequence.room.outer, head, query], start, *bits, biases)
                    };
                }
            }
        }
        seen
    }

    /// Takes the block that starts at key `start`, and prefetches the one at `next`.
    fn step<const WIDTH: usize>(
        &self,
        start: isize,
        next: Option<usize>,
        blocks: &mut Blocks<'_>,
        states: &mut [Line],
    ) {
        let (s, Sizes { query, state, .. }) = (self.s, &self.sizes);
        let seen = &self.seen(start, blocks.biases)[..self.rows.len()];
        // A row that sees nothing of this block keeps its state, whether it is taken along or not.
        let Some(last) = seen.iter().rposition(|&bits| bits != 0) else { return };
        let (skipped, live) =
            (seen.iter().take_while(|&&bits| bits == 0).count(), extent(seen.iter().fold(0, |a, b| a | b)));
        let wanted = Wanted { sequence: &self.sequence, start, live };

        let rows = last + 1 - skipped;
        let tiles = Cut::at_most(rows, tile_rows::<S>());
        let tiles = || tiles.pieces().map(|tile| skipped + tile.start..skipped + tile.end);
        let busy = rows >= BUSY_ROWS;
        let ahead = next.map(|next| {
            let wanted = Wanted { start: next.max(self.keys.start) as isize, live: 0..BLOCK, ..wanted };
            [&self.k, &self.v].map(|source| source.ahead(s, &wanted))
        });
        let early = |side: usize| ahead.as_ref().filter(|_| !busy).map(|ahead| &ahead[side]);
        let (mut late, share) =
            (ahead.iter().filter(|_| busy).flat_map(|[k, v]| k.iter().zip(v)), BLOCK.div_ceil(rows));
        let (keys, values) =
            (blocks.keys.as_chunks_mut::<WIDTH>().0, blocks.values.as_chunks_mut::<WIDTH>().0);

        // SAFETY: the keys are an input, in the sequence's cache.
        let cached = unsafe { self.k.block(s, self.problem, &wanted, blocks.factors) };
        pack::keys(s, &cached, early(0), keys);
        let (scale, cap) = (self.operands.score_scale(), self.problem.capped.then_some(self.operands.cap));
        for tile in tiles() {
            block::score(s, &blocks.queries[tile.start * query..], keys, &mut blocks.scores[tile.clone()]);
            s.enter(
                #[inline(always)]
                || {
                    for row in tile {
                        for (&k, &v) in late.by_ref().take(share) {
                            self.k.request(s, k);
                            self.v.request(s, v);
                        }
                        let biases = (self.problem.mask == Mask::Additive).then(|| &blocks.biases[row]);
                        let scoring = Scoring { scale, cap, biases, seen: seen[row] };
                        block::weigh(s, scoring, &mut states[(row + 1) * state - 1], &mut blocks.scores[row]);
                    }
                },
            );
        }
        let depth = wanted.live.end;
        // SAFETY: as for the keys.
        let cached = unsafe { self.v.block(s, self.problem, &wanted, blocks.factors) };
        pack::values(s, &cached, (depth, early(1)), values);
        for tile in tiles() {
            block::gather(
                s,
                (&blocks.scores[tile.clone()], &seen[tile.clone()]),
                (values, depth),
                &mut states[tile.start * state..],
            );
        }
    }

    /// Takes the first `partitions` in turn, and writes the result.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn walk(&self, partitions: usize, mut workspace: Workspace<'_>) {
        self.stage_queries(&mut workspace.blocks);
        self.run_partition(0, &mut workspace.blocks, workspace.total);
        for partition in (1..partitions).filter(|&partition| self.blocks_of(partition).next().is_some()) {
            self.run_partition(partition, &mut workspace.blocks, workspace.partition);
            self.fold(workspace.total, workspace.partition);
        }
        // SAFETY: the caller's condition.
        unsafe { self.write(workspace.total) };
    }

    /// Folds `states`, which has those that each partition left, and writes the result.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn finish(&self, states: &mut [Line]) {
        let (total, others) = states.split_at_mut(self.sizes.states());
        others.chunks_exact(self.sizes.states()).for_each(|partition| self.fold(total, partition));
        // SAFETY: the caller's condition.
        unsafe { self.write(total) };
    }

    fn fold(&self, total: &mut [Line], partition: &[Line]) {
        let (s, lines) = (self.s, self.sizes.state);
        s.enter(
            #[inline(always)]
            || {
                for (total, partition) in
                    total.chunks_exact_mut(lines).zip(partition.chunks_exact(lines)).take(self.rows.len())
                {
                    state::fold(s, total, partition);
                }
            },
        );
    }

    /// # Safety
    /// Nothing else reaches the unit's rows of the outputs.
    unsafe fn write(&self, total: &[Line]) {
        let (s, AttentionOperands { v, out, sinks, log_sum_exp, .. }) = (self.s, self.operands);
        s.enter(
            #[inline(always)]
            || {
                for ((head, query), total) in self.places().zip(total.chunks_exact(self.sizes.state)) {
                    let mut sink = [f32::NEG_INFINITY];
                    if let Some(sinks) = sinks {
                        // SAFETY: the sinks are an input.
                        widen(
                            sinks.dtype,
                            &unsafe { Rows::of(sinks, &[]).row(0) }[head * sinks.dtype.size()..],
                            &mut sink,
                        );
                    }
                    // SAFETY: the caller's condition.
                    let row = unsafe { Rows::of(out, &[self.sequence.room.outer, head]).row_mut(query) };
                    state::write(s, total, sink[0], v.scale, out.dtype, row);
                    if let Some(array) = log_sum_exp {
                        let [sequences, heads, queries] = array.strides();
                        let at = self.sequence.room.outer * sequences + head * heads + query * queries;
                        // SAFETY: the caller's condition.
                        unsafe {
                            exclusive(array.address, at..at + 1)[0] = state::log_sum_exp(s, total, sink[0])
                        };
                    }
                }
            },
        );
    }
}
