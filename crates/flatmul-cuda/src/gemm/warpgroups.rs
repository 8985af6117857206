//! The host's side of warpgroups.cu: Hopper's matmul.

use std::sync::Arc;

use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Matmul, MatmulEdges};
use flatmul_core::{DType, Result};

use super::arithmetic::Form;
use super::launch::{Cover, DECODE, PRODUCT, Pacing, Ready, Task, staging_source};
use super::layout::{TILE_ROWS, UNIT_K};
use crate::Hardware;
use crate::machine::{Grid, Machine};
use crate::settings::{NUMBERS, PTX};

static FILES: [&str; 5] = [PTX, NUMBERS, DECODE, PRODUCT, include_str!("warpgroups.cu")];

/// More stages than this, in all of a block's rings, gain nothing.
const MAX_SLOTS: usize = 32;
// These two mirror warpgroups.cu.
const BARRIER_BYTES: usize = 1024;
const PARCEL_BYTES: usize = 2048;

/// Registers that a loader keeps when it lends the rest.
const KEPT_REGISTERS: usize = 32;

/// The choices that make a kernel. warpgroups.cu explains the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub tokens: usize,
    pub groups: usize,
    pub ways: usize,
    /// Whether a block walks every segment of K. Otherwise a cluster has one way for each.
    pub walks: bool,
    /// Blocks that fit on a multiprocessor, of this launch and of the next together.
    pub resident: usize,
    /// The most steps that are decoded ahead.
    pub steps: usize,
}

/// A tile, fitted to a task.
#[derive(Clone, Copy, Debug)]
pub struct Fitted {
    pub cover: Cover,
    pub stages: usize,
    steps: usize,
    borrowed: usize,
}

impl Tile {
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for tokens in [8, 16, 32, 64] {
            for (groups, ways, resident) in [(1, 1, 4), (1, 2, 2), (2, 1, 2)] {
                all.push(Self { tokens, groups, ways, walks: false, resident, steps: 4 });
            }
            all.push(Self { tokens, groups: 2, ways: 1, walks: true, resident: 2, steps: 4 });
        }
        for (tokens, groups) in [(128, 1), (128, 2), (192, 2), (256, 2)] {
            for walks in [false, true] {
                all.push(Self { tokens, groups, ways: 1, walks, resident: 1, steps: 4 });
            }
        }
        all
    }

    fn workers(&self) -> usize {
        self.groups * self.ways
    }

    /// The registers of a multiplying thread: beside a loader of one warp, beside one of four, and once those
    /// four have lent theirs.
    fn registers(&self) -> [usize; 3] {
        // Each quarter of a multiprocessor has 512 for each lane, and deals them to its warps in eights.
        let each = |warps: usize| (512 / (warps * self.resident).div_ceil(4) / 8 * 8).min(255);
        let launched = each(4 * self.workers() + 4);
        let pool = (launched * (self.workers() + 1)).saturating_sub(KEPT_REGISTERS);
        [each(4 * self.workers() + 1), launched, (pool / self.workers() / 8 * 8).min(240)]
    }

    /// The registers that a multiplying thread needs. CI compiles the kernels to see that this is enough.
    fn needed(&self, task: &Task, steps: usize) -> usize {
        let encoding = task.problem.weights.packing.encoding;
        let sums = self.tokens / 2 * if self.walks && task.segments > 1 { 2 } else { 1 };
        let slab = task.layout.unit_bytes / 1024
            + encoding.scale.map_or(0, |scale| scale.size() * 64usize.div_ceil(encoding.group));
        let slabs =
            if encoding.bits() <= 8 || task.arithmetic.form == Form::StoredAsIs { 2 * slab } else { slab };
        sums + 8 * steps + slabs + if task.arithmetic.form == Form::ThroughF32 { 26 } else { 18 }
    }

    pub fn fit(&self, task: &Task, hardware: &Hardware) -> Result<Fitted, Declined> {
        task.check_segments()?;
        require(
            task.arithmetic.operand != DType::F32,
            "it has 16-bit operands, and the precision needs f32",
        )?;
        require(task.segments.is_multiple_of(self.ways), "its ways do not divide the segments of K")?;
        require(self.walks || task.segments > 1, "it shares out segments, and K has only one")?;
        let shares = if self.walks { 1 } else { task.segments };

        let [own, launched, pooled] = self.registers();
        // The assembler wants room for one instruction in what a thread has before it borrows.
        let pooled = if launched >= self.tokens / 2 + 30 { pooled } else { 0 };
        let steps = [4, 2, 1]
            .into_iter()
            .find(|&steps| steps <= self.steps && self.needed(task, steps) <= own.max(pooled));
        let steps = steps.ok_or(Declined("too few registers"))?;
        let borrowed = if self.needed(task, steps) > own { pooled } else { 0 };

        let cluster = shares / self.ways;
        let inboxes = self.groups * (self.tokens / 8).div_ceil(cluster) * (shares - 1) * PARCEL_BYTES;
        let stage = self.ways * (self.tokens * UNIT_K * 2 + self.groups * task.layout.unit_bytes);
        let room = hardware.shared_limit(self.resident).saturating_sub(BARRIER_BYTES + inboxes);
        let stages = (room / stage).min(MAX_SLOTS / self.ways);
        require(stages >= 2, "too little shared memory")?;

        let threads = self.workers() * 128 + if borrowed > 0 { 128 } else { 32 };
        let place = Grid {
            blocks: cluster,
            threads,
            cluster,
            shared_bytes: BARRIER_BYTES + stages * stage + inboxes,
        };
        let early_stages = stages.min(task.layout.units / shares) as u32;
        let pacing = Pacing { early_stages, prefetch_units: 0, admit_steps: 0 };
        let most_places = if self.walks { hardware.multiprocessors * self.resident } else { usize::MAX };
        let cover =
            Cover { tokens: self.tokens, tiles: self.groups, place, most_places, pacing: Some(pacing) };
        Ok(Fitted { cover, stages, steps, borrowed })
    }

    pub fn cost(&self, task: &Task, hardware: &Hardware) -> Result<Cost, Declined> {
        let cover = self.fit(task, hardware)?.cover;
        let blocks = cover.places(task, task.problem.rows) * cover.place.cluster;
        let waves = blocks.div_ceil(hardware.multiprocessors);
        let units = task.layout.units.div_ceil(cover.place.cluster * self.ways);
        let steps = (units * self.workers() * UNIT_K / 16) as f64;
        let clocks = (self.tokens as f64 / 2.0)
            .max(22.0)
            .max(40.0 / (self.workers() * waves.min(self.resident)) as f64);
        let bytes = (task.tiles * task.layout.tile_bytes()) as f64;
        Ok(Cost {
            bytes,
            operations: blocks as f64 * steps * (2 * 16 * TILE_ROWS * self.tokens) as f64,
            fill: blocks as f64 / (waves * hardware.multiprocessors) as f64,
            micros: hardware.read_micros(bytes).hypot(waves as f64 * steps * clocks / hardware.megahertz),
        })
    }

    pub fn source(&self, task: &Task, fitted: &Fitted) -> Source {
        let (sums, operand) = (self.tokens / 2, task.arithmetic.operand);
        let list = |items: std::ops::Range<usize>, item: fn(usize) -> String| {
            items.map(item).collect::<Vec<_>>().join(", ")
        };
        let slots = |items| list(items, |i| format!("%{i}"));
        let shape = format!(
            "\"m64n{}k16.f32.{operand}.{operand} {{{}}}, {{{}}}, %{}\"",
            self.tokens,
            slots(0..sums),
            slots(sums..sums + 4),
            sums + 4
        );
        task.settings(self.tokens)
            .set("GROUPS", self.groups)
            .set("WAYS", self.ways)
            .set("CLUSTER", fitted.cover.place.cluster)
            .set("STAGES", fitted.stages)
            .set("STEPS", fitted.steps)
            .set("BLOCKS", self.resident)
            .set("BORROWED", fitted.borrowed)
            .set("KEPT", KEPT_REGISTERS)
            .set("WGMMA_SHAPE", shape)
            .set("WGMMA_SUMS", list(0..sums, |i| format!("\"+f\"(d[{i}])")))
            .over(&FILES)
    }
}

pub struct Warpgroups {
    pub machine: Arc<dyn Machine>,
    pub tile: Tile,
}

impl Kernel<Matmul> for Warpgroups {
    fn name(&self) -> String {
        let Tile { tokens, groups, ways, walks, resident, .. } = self.tile;
        let order = if walks { "walk".into() } else { format!("split{ways}") };
        format!("wgmma-m{tokens}-n{}-{order}-r{resident}", groups * TILE_ROWS)
    }

    fn edges(&self, _problem: &Matmul) -> MatmulEdges {
        MatmulEdges { m: self.tile.tokens, n: self.tile.groups * TILE_ROWS, k: UNIT_K }
    }

    fn cost(&self, problem: &Matmul) -> Result<Cost, Declined> {
        self.tile.cost(&Task::new(problem), self.machine.hardware())
    }

    fn scratch_bytes(&self, problem: &Matmul) -> usize {
        Task::new(problem).scratch_bytes()
    }

    fn sources(&self, problem: &Matmul) -> Vec<Source> {
        let task = Task::new(problem);
        let fitted = self.tile.fit(&task, self.machine.hardware());
        fitted.map_or(Vec::new(), |fitted| vec![self.tile.source(&task, &fitted), staging_source()])
    }

    fn load(&self, problem: Accepted<'_, Matmul>) -> Result<Box<dyn Launch<Matmul>>> {
        let task = Task::new(&problem);
        let fitted = self.tile.fit(&task, self.machine.hardware()).expect("the cost came from the same fit");
        Ready::load(&self.machine, task, fitted.cover, &self.tile.source(&task, &fitted))
    }
}
