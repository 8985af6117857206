//! Scaled dot-product attention.
//!
//! A *row* is one query of one head, and a *unit* is up to [`UNIT_ROWS`] rows that read the same KV head, as the heads
//! of grouped-query attention (GQA) do. Runs of keys are dealt to [`PARTITIONS`] partitions by position. Each partition
//! takes its keys in order through an online softmax, and the partitions are folded in order. One kernel gives each
//! partition of a unit a task of its own, which is split-KV (flash-decoding), and the other walks the partitions in
//! turn. Both do the same arithmetic. With packed queries, the first splits only the sequences that gain by it.

mod block;
mod call;
mod elements;
mod mix;
mod pack;
mod sight;
mod source;
mod state;
mod unit;
mod workspace;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::Result;
use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Attention, AttentionEdges, AttentionOperands};

use crate::ceilings::estimate;
use crate::simd::{LINE, Simd};
use crate::threads::Threads;
use call::Call;
use workspace::Sizes;

/// Keys in one step of the online softmax.
const BLOCK: usize = 64;
/// Neighbouring keys that go to one partition.
const RUN: usize = 2 * BLOCK;
const PARTITIONS: usize = 8;
const UNIT_ROWS: usize = 96;
/// Units for each thread beyond which partitions are never split: there is work for all, and the scratch stays small.
const SPLIT_UNITS: usize = 4;
/// The time to bring one line of a split partition's states to the core that folds them, and that of a dispatch.
const FOLD_MICROS: f64 = 4e-3;
const DISPATCH_MICROS: f64 = 1.0;
/// Threads run at uneven speeds, so the last one ends about this share of a task late.
const STRAGGLING: f64 = 0.25;
/// Elements of keys, times rows, below which a call is not worth a dispatch.
const PARALLEL: usize = 1 << 14;

pub fn kernels<S: Simd>(s: S, threads: &Threads, status: &Arc<AtomicU32>) -> Vec<Box<dyn Kernel<Attention>>> {
    let kernel =
        |split| Box::new(Partitioned { s, split, threads: threads.clone(), status: status.clone() }) as _;
    vec![kernel(false), kernel(true)]
}

#[derive(Clone)]
struct Partitioned<S> {
    s: S,
    /// Whether each partition is a task.
    split: bool,
    threads: Threads,
    status: Arc<AtomicU32>,
}

fn units(problem: &Attention) -> usize {
    problem.kv_heads * problem.most_tiles(UNIT_ROWS)
}

/// The first partitions, outside which sequences that start at position 0 have no keys; at least one.
fn partitions(problem: &Attention) -> usize {
    problem.keys.div_ceil(RUN).clamp(1, PARTITIONS)
}

impl<S: Simd> Partitioned<S> {
    fn tasks(&self, problem: &Attention) -> usize {
        units(problem) * if self.split { partitions(problem) } else { 1 }
    }

    /// Lines of scratch for the workers. The states of split partitions follow them.
    fn workspaces(&self, problem: &Attention) -> usize {
        let tasks = units(problem) * if self.split { PARTITIONS } else { 1 };
        self.threads.count().min(tasks) * Sizes::new::<S>(problem).workspace()
    }

    /// The most units whose partitions are tasks.
    fn split_units(&self, problem: &Attention) -> usize {
        if self.split { units(problem).min(SPLIT_UNITS * self.threads.count()) } else { 0 }
    }

    /// Lines of scratch for the workers and the split partitions. The table of a packed call follows them.
    fn lines_before_table(&self, problem: &Attention) -> usize {
        self.workspaces(problem) + self.split_units(problem) * PARTITIONS * Sizes::new::<S>(problem).states()
    }
}

// SAFETY: the kernel checks every count, start, page and parent, and the scratch holds a workspace for each thread.
unsafe impl<S: Simd> Kernel<Attention> for Partitioned<S> {
    fn name(&self) -> String {
        format!("{}-attention-f32-{}", S::NAME, if self.split { "split" } else { "walk" })
    }

    fn edges(&self, _problem: &Attention) -> AttentionEdges {
        AttentionEdges { rows: block::tile_rows::<S>(), block: BLOCK, run: RUN, partitions: PARTITIONS }
    }

    fn cost(&self, problem: &Attention) -> Result<Cost, Declined> {
        let packed = problem.tokens.is_some();
        let few = units(problem) <= SPLIT_UNITS * self.threads.count();
        require(few || packed || !self.split, "there are enough heads and queries for every thread")?;
        let (work, heads) = (problem.work(), (problem.batch * problem.kv_heads).max(1));
        let bytes = work.bytes * (units(problem) / heads) as f64;
        let cost = estimate(bytes, work.operations, 1.0, self.tasks(problem), &self.threads);
        // Split partitions stage their queries apart, and their states cross between cores in a second dispatch.
        // A packed call weighs that for each sequence as it runs.
        let states = self.tasks(problem) * Sizes::new::<S>(problem).states();
        let folding = if self.split && !packed {
            DISPATCH_MICROS + states as f64 * FOLD_MICROS / self.threads.count() as f64
        } else {
            0.0
        };
        let straggling = match self.threads.count() {
            1 => 0.0,
            threads => STRAGGLING * cost.micros / self.tasks(problem).div_ceil(threads).max(1) as f64,
        };
        Ok(Cost { micros: cost.micros + folding + straggling, ..cost })
    }

    fn scratch_bytes(&self, problem: &Attention) -> usize {
        self.lines_before_table(problem) * LINE + mix::table_bytes(problem)
    }

    fn load(&self, problem: Accepted<'_, Attention>) -> Result<Box<dyn Launch<Attention>>> {
        Ok(Box::new(Loaded { kernel: self.clone(), bounds: *problem }))
    }
}

struct Loaded<S> {
    kernel: Partitioned<S>,
    bounds: Attention,
}

impl<S: Simd> Launch<Attention> for Loaded<S> {
    unsafe fn run(&self, operands: &AttentionOperands, context: Context) -> Result<()> {
        let problem = self.bounds.sized(operands);
        let operands = &operands.with_batch_axis();
        // SAFETY: these are the running launch's operands and scratch, and the problem has their sizes.
        let call = unsafe { Call::new(&self.kernel, problem, operands, context.scratch) };
        match &operands.sequences.query_starts {
            Some(starts) => call.run_packed(starts),
            None => call.run_padded(),
        }
        Ok(())
    }
}
