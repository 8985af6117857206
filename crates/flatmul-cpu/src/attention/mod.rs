//! Scaled dot-product attention.
//!
//! A *row* is one query of one head, and a *unit* is up to [`UNIT_ROWS`] rows that read the same KV head, as the heads
//! of grouped-query attention (GQA) do. Runs of keys are dealt to [`PARTITIONS`] partitions by position. Each partition
//! takes its keys in order through an online softmax, and the partitions are folded in order. One kernel gives each
//! partition of a unit a task of its own, which is split-KV (flash-decoding), and the other walks the partitions in
//! turn. Both do the same arithmetic.

mod block;
mod pack;
mod sight;
mod source;
mod state;
mod unit;
mod workspace;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Attention, AttentionEdges, AttentionOperands};
use flatmul_core::{DType, Precision, Result};

use crate::ceilings::estimate;
use crate::memory::{exclusive, shared};
use crate::simd::product::Product;
use crate::simd::{LINE, Simd};
use crate::threads::{Cut, Threads};
use unit::Unit;
use workspace::{Sizes, Workspace};

/// Keys in one step of the online softmax.
const BLOCK: usize = 64;
/// Neighbouring keys that go to one partition.
const RUN: usize = 2 * BLOCK;
const PARTITIONS: usize = 8;
const UNIT_ROWS: usize = 96;
/// Units for each thread beyond which partitions are never split: there is work for all, and the scratch stays small.
const SPLIT_UNITS: usize = 4;
/// Elements of keys, times rows, below which a call is not worth a dispatch.
const PARALLEL: usize = 1 << 14;

/// The kernels for one kind of product. `has_pairs` says whether the device multiplies pairs of bf16.
pub fn kernels<P: Product>(
    product: P,
    has_pairs: bool,
    threads: &Threads,
    status: &Arc<AtomicU32>,
) -> Vec<Box<dyn Kernel<Attention>>> {
    let kernel = |split| {
        Box::new(Partitioned { product, has_pairs, split, threads: threads.clone(), status: status.clone() })
            as _
    };
    vec![kernel(false), kernel(true)]
}

#[derive(Clone)]
struct Partitioned<P> {
    product: P,
    has_pairs: bool,
    /// Whether each partition is a task.
    split: bool,
    threads: Threads,
    status: Arc<AtomicU32>,
}

fn units(problem: &Attention) -> usize {
    problem.batch * problem.kv_heads * (problem.queries * problem.ratio()).div_ceil(UNIT_ROWS)
}

/// The first partitions, outside which sequences that start at position 0 have no keys; at least one.
fn partitions(problem: &Attention) -> usize {
    problem.keys.div_ceil(RUN).clamp(1, PARTITIONS)
}

impl<P: Product> Partitioned<P> {
    fn tasks(&self, problem: &Attention) -> usize {
        units(problem) * if self.split { partitions(problem) } else { 1 }
    }

    /// Lines of scratch for the workers. The states of split partitions follow them.
    fn workspaces(&self, problem: &Attention) -> usize {
        let tasks = units(problem) * if self.split { PARTITIONS } else { 1 };
        self.threads.count().min(tasks) * Sizes::new::<P>(problem).workspace()
    }
}

// SAFETY: the kernel checks every count, page and parent, and the scratch holds a workspace for each thread.
unsafe impl<P: Product> Kernel<Attention> for Partitioned<P> {
    fn name(&self) -> String {
        let (product, mode) =
            (if P::PAIRS { "bf16" } else { "f32" }, if self.split { "split" } else { "walk" });
        format!("{}-attention-{product}-{mode}", P::S::NAME)
    }

    fn edges(&self, _problem: &Attention) -> AttentionEdges {
        AttentionEdges { rows: block::tile_rows::<P::S>(), block: BLOCK, run: RUN, partitions: PARTITIONS }
    }

    fn cost(&self, problem: &Attention) -> Result<Cost, Declined> {
        let pairs = self.has_pairs && problem.dtype == DType::BF16 && problem.precision != Precision::Exact;
        match P::PAIRS {
            true => require(pairs, "bf16 products are for bf16 arrays below `exact`")?,
            false => require(!pairs, "bf16 arrays below `exact` take bf16 products")?,
        }
        let few = units(problem) <= SPLIT_UNITS * self.threads.count();
        require(few || !self.split, "there are enough heads and queries for every thread")?;
        let (work, heads) = (problem.work(), (problem.batch * problem.kv_heads).max(1));
        let bytes = work.bytes * (units(problem) / heads) as f64;
        let cost = estimate(
            bytes,
            work.operations,
            if pairs { 2.0 } else { 1.0 },
            self.tasks(problem),
            &self.threads,
        );
        // Split partitions stage their queries apart, and their states cross between cores in a second dispatch.
        let states = self.tasks(problem) * Sizes::new::<P>(problem).states();
        let folding = if self.split { 1.0 + states as f64 * 4e-3 / self.threads.count() as f64 } else { 0.0 };
        // Threads run at uneven speeds, so the last one ends about a quarter of a task late.
        let straggling = match self.threads.count() {
            1 => 0.0,
            threads => 0.25 * cost.micros / self.tasks(problem).div_ceil(threads).max(1) as f64,
        };
        Ok(Cost { micros: cost.micros + folding + straggling, ..cost })
    }

    fn scratch_bytes(&self, problem: &Attention) -> usize {
        let states =
            if self.split { units(problem) * PARTITIONS * Sizes::new::<P>(problem).states() } else { 0 };
        (self.workspaces(problem) + states) * LINE
    }

    fn load(&self, problem: Accepted<'_, Attention>) -> Result<Box<dyn Launch<Attention>>> {
        Ok(Box::new(Loaded { kernel: self.clone(), bounds: *problem }))
    }
}

struct Loaded<P> {
    kernel: Partitioned<P>,
    bounds: Attention,
}

impl<P: Product> Launch<Attention> for Loaded<P> {
    unsafe fn run(&self, operands: &AttentionOperands, context: Context) -> Result<()> {
        let Partitioned { product, split, ref threads, ref status, .. } = self.kernel;
        let problem @ Attention { batch, queries, keys, .. } = self.bounds.sized(operands);
        let partitions =
            if operands.sequences.first_positions.is_some() { PARTITIONS } else { partitions(&problem) };
        let (sizes, units) = (Sizes::new::<P>(&problem), units(&problem));
        let rows = Cut::at_most(queries * problem.ratio(), UNIT_ROWS);
        // Under a causal mask later rows see more keys. They go first, so that the last tasks are short.
        let unit = |index: usize| {
            let (head, piece) = (index / rows.count(), rows.count() - 1 - index % rows.count());
            // SAFETY: these are the running launch's operands.
            unsafe { Unit::new(product, (&problem, operands), head, rows.piece(piece), status) }
        };
        let workspace = |worker: usize| {
            let lines = sizes.workspace();
            // SAFETY: the scratch has a workspace for each worker, and tasks that overlap have different workers.
            Workspace::new(&sizes, unsafe {
                exclusive(context.scratch, worker * lines..(worker + 1) * lines)
            })
        };
        let parallel = (batch * problem.heads * queries).saturating_mul(keys * problem.head_size) >= PARALLEL;
        if !split || partitions == 1 {
            threads.run(units, parallel, &|index, worker| {
                let (unit, mut workspace) = (unit(index), workspace(worker));
                unit.stage_queries(&mut workspace.blocks);
                unit.run_partition(0, &mut workspace.blocks, workspace.total);
                for partition in
                    (1..partitions).filter(|&partition| unit.blocks_of(partition).next().is_some())
                {
                    unit.run_partition(partition, &mut workspace.blocks, workspace.partition);
                    unit.fold(workspace.total, workspace.partition);
                }
                // SAFETY: this task alone has the unit.
                unsafe { unit.write(workspace.total) };
            });
            return Ok(());
        }
        let start = self.kernel.workspaces(&problem);
        let states = |task: usize| start + task * sizes.states()..start + (task + 1) * sizes.states();
        threads.run(units * partitions, parallel, &|task, worker| {
            let (unit, mut workspace) = (unit(task / partitions), workspace(worker));
            unit.stage_queries(&mut workspace.blocks);
            // SAFETY: the scratch has states for each task.
            unit.run_partition(task % partitions, &mut workspace.blocks, unsafe {
                exclusive(context.scratch, states(task))
            });
        });
        threads.run(units, units * partitions * sizes.states() >= 512, &|index, _| {
            // SAFETY: the partitions have ended, and this task alone has the unit's states and its output.
            unsafe {
                let (unit, total) = (unit(index), exclusive(context.scratch, states(index * partitions)));
                (1..partitions).for_each(|partition| {
                    unit.fold(total, shared(context.scratch, states(index * partitions + partition)))
                });
                unit.write(total);
            }
        });
        Ok(())
    }
}
