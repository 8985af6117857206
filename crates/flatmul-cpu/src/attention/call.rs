//! One running call: its units, its scratch, and the tasks of padded queries.

use std::ops::Range;

use flatmul_core::problem::{Attention, AttentionOperands};

use super::unit::Unit;
use super::workspace::{Sizes, Workspace};
use super::{PARALLEL, PARTITIONS, Partitioned, UNIT_ROWS, partitions, units};
use crate::memory::exclusive;
use crate::sequence::Room;
use crate::simd::{Line, Simd};
use crate::threads::Cut;

/// Lines of states below which folding them is not worth a dispatch.
const PARALLEL_FOLD: usize = 512;

pub struct Call<'a, S> {
    pub(super) kernel: &'a Partitioned<S>,
    pub problem: Attention,
    pub operands: &'a AttentionOperands,
    pub sizes: Sizes,
    /// The first partitions, outside which there are no keys.
    pub partitions: usize,
    pub scratch: usize,
}

impl<'a, S: Simd> Call<'a, S> {
    /// # Safety
    /// The operands, which have a batch axis, and the scratch are those of a launch of `kernel` that runs while the
    /// result lives. `problem` has their sizes.
    pub(super) unsafe fn new(
        kernel: &'a Partitioned<S>,
        problem: Attention,
        operands: &'a AttentionOperands,
        scratch: usize,
    ) -> Self {
        let partitions =
            if operands.sequences.first_positions.is_some() { PARTITIONS } else { partitions(&problem) };
        Self { kernel, problem, operands, sizes: Sizes::new::<S>(&problem), partitions, scratch }
    }

    /// How the rows of one KV head of a sequence are cut into units.
    pub fn cut(&self, room: Room) -> Cut {
        Cut::at_most(room.rows * self.problem.ratio(), UNIT_ROWS)
    }

    /// One of a sequence's units, which run through its KV heads.
    ///
    /// # Safety
    /// The room is one of this call's, and has that many units.
    pub unsafe fn unit(&self, room: Room, index: usize) -> Unit<'_, S> {
        let (rows, Partitioned { s, status, .. }) = (self.cut(room), self.kernel);
        // Under a causal mask later rows see more keys. They go first, so that the last tasks are short.
        let (kv_head, piece) = (index / rows.count(), rows.count() - 1 - index % rows.count());
        // SAFETY: the conditions of `new`, and the caller's.
        unsafe { Unit::new(*s, (&self.problem, self.operands), (room, kv_head), rows.piece(piece), status) }
    }

    /// # Safety
    /// This is the calling task's worker, and the task takes its workspace once.
    pub unsafe fn workspace(&self, worker: usize) -> Workspace<'a> {
        let lines = self.sizes.workspace();
        // SAFETY: the scratch has a workspace for each worker, and tasks that overlap have different workers.
        Workspace::new(&self.sizes, unsafe { exclusive(self.scratch, worker * lines..(worker + 1) * lines) })
    }

    /// The states of some partitions, counted through all the units that are split.
    ///
    /// # Safety
    /// The kernel splits that many units, and nothing else reaches these states.
    unsafe fn states(&self, partitions: Range<usize>) -> &'a mut [Line] {
        let line = |partition| self.kernel.workspaces(&self.problem) + partition * self.sizes.states();
        // SAFETY: the caller's conditions.
        unsafe { exclusive(self.scratch, line(partitions.start)..line(partitions.end)) }
    }

    /// Takes partition `task % partitions` of `unit`, which is number `task / partitions` of those that are split.
    ///
    /// # Safety
    /// The kernel splits that many units, no other task has this number, and `worker` is this task's.
    pub unsafe fn take_partition(&self, unit: &Unit<'_, S>, task: usize, worker: usize) {
        // SAFETY: the caller's conditions.
        let (mut workspace, states) = unsafe { (self.workspace(worker), self.states(task..task + 1)) };
        unit.stage_queries(&mut workspace.blocks);
        unit.run_partition(task % self.partitions, &mut workspace.blocks, states);
    }

    /// Folds and writes the `count` units that were split.
    ///
    /// # Safety
    /// All their partitions have ended, and `unit` gives each number the unit that had it then.
    pub unsafe fn finish<'u>(&self, count: usize, unit: impl Fn(usize) -> Unit<'u, S> + Sync) {
        let partitions = self.partitions;
        self.kernel.threads.run(
            count,
            count * partitions * self.sizes.states() >= PARALLEL_FOLD,
            &|index, _| {
                // SAFETY: this task alone has the unit's states and its output.
                unsafe { unit(index).finish(self.states(index * partitions..(index + 1) * partitions)) }
            },
        );
    }

    /// Whether this many products of a query and a key, for each head, are worth a dispatch.
    pub fn is_parallel(&self, scores: usize) -> bool {
        scores.saturating_mul(self.problem.heads * self.problem.head_size) >= PARALLEL
    }

    /// Every sequence has the same units, and they are all split or all walked.
    pub fn run_padded(self) {
        let (Attention { batch, queries, keys, .. }, threads) = (self.problem, &self.kernel.threads);
        let (units, partitions) = (units(&self.problem), self.partitions);
        let (each, parallel) = (units / batch, self.is_parallel((batch * queries).saturating_mul(keys)));
        // SAFETY: each sequence of the batch has this room, and so many units.
        let unit = |index: usize| unsafe { self.unit(Room::padded(index / each, queries), index % each) };
        if !self.kernel.split || partitions == 1 {
            // SAFETY: this task alone has the unit.
            return threads.run(units, parallel, &|index, worker| unsafe {
                unit(index).walk(partitions, self.workspace(worker))
            });
        }
        // SAFETY: a kernel that splits takes no padded problem with more units than it has states for.
        threads.run(units * partitions, parallel, &|task, worker| unsafe {
            self.take_partition(&unit(task / partitions), task, worker)
        });
        // SAFETY: the partitions have ended.
        unsafe { self.finish(units, unit) };
    }
}
