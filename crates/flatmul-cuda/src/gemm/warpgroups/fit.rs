//! How a tile shares a multiprocessor: its blocks, registers, stages and load schedule.

use flatmul_core::DType;
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Epilogue;

use super::{Constants, Tile};
use crate::Hardware;
use crate::gemm::arithmetic::Form;
use crate::gemm::launch::{Cover, LoadSchedule};
use crate::gemm::layout::UNIT_K;
use crate::gemm::placement::{fewer_than_two_blocks, registers_each};
use crate::gemm::task::Task;
use crate::gemm::{fusion, gather, upcoming};
use crate::machine::Grid;

// warpgroups.cu explains these two.
pub const BARRIER_BYTES: usize = 1024;
pub const PARCEL_BYTES: usize = 2048;

/// More stages than this, in all of a block's rings, gain nothing.
const MAX_SLOTS: usize = 32;
/// Nor do more multiplying warpgroups of one launch than this, on a multiprocessor.
/// By timestamps at 8 rows, one of an H100's decodes and multiplies 64 x 16 weights in about 52 clocks with one
/// warpgroup, 32 with two and 26 with four. Memory brings them in 45.
const MAX_WORKERS: usize = 4;
/// Registers that a loader keeps when it lends the rest.
pub const KEPT_REGISTERS: usize = 32;
/// Weights that a multiprocessor loads before the wait. The first x queues behind them, so more is slower.
const EARLY_BYTES: usize = 36 << 10;

/// A tile, fitted to a task.
#[derive(Clone, Copy, Debug)]
pub struct Fitted {
    pub cover: Cover,
    /// Blocks that fit on a multiprocessor, of this launch and of the next together.
    pub resident: usize,
    /// Blocks of this launch on the busiest multiprocessor: in all, and at one time.
    pub load: usize,
    pub active: usize,
    /// The units that one K slice sums for a place.
    pub units: usize,
    pub stages: usize,
    pub steps: usize,
    pub borrowed: usize,
    /// The warps that a multiprocessor's registers are dealt to, if a block claims more than it needs. See placement.rs.
    pub claims_for: Option<usize>,
}

impl Fitted {
    /// Whether the next launch has room to load while this one works.
    pub fn overlaps(&self) -> bool {
        self.resident >= 2 * self.load
    }
}

impl Tile {
    /// Leaves room for the next launch if the rings stay deep enough, and otherwise takes all there is.
    pub fn fit(&self, task: &Task, hardware: &Hardware) -> Result<Fitted, Declined> {
        let alone = self.fit_at(task, hardware, 1)?;
        let at = |resident| self.fit_at(task, hardware, resident).ok();
        let (workers, most) = (alone.load * self.workers(), alone.load.min(MAX_WORKERS / self.workers()));
        // One wide block with a deep ring beats two starved ones, unless the two save a wave.
        let roomy = |fitted: &Fitted| {
            fitted.steps > 1
                && fitted.stages >= if self.groups > 1 && fitted.load > fitted.resident { 4 } else { 3 }
        };
        let whole = (2..=most).rev().filter_map(at).find(roomy).unwrap_or(alone);
        // Over a long K, leaving room for the next launch costs up to 35% on an H100. Probably blocks drift apart, so
        // that one ends before that launch is placed, and two of its blocks take the one multiprocessor. Several
        // blocks with three or more warpgroups between them are faster with deep rings.
        let even = workers == 1 || (workers == 2 || alone.load == 1) && alone.units <= 40;
        // The overlap saves a fixed time, and a shallow ring loses some at every unit.
        let micros = |fitted: &Fitted| self.cost_as(task, hardware, fitted, &Constants::H100).micros;
        let pays = |halved: &Fitted| match halved.stages {
            6.. => true,
            5 => alone.units <= 40,
            4 if alone.units <= 16 || self.groups == 4 => true,
            // Taller tiles would have registers for only one step, and one of 112 rows then loses 20% on an H100.
            3 | 4 => alone.units <= 26 && halved.steps > 1 && micros(halved) < micros(&whole),
            _ => false,
        };
        Ok(at(2 * alone.load).filter(|halved| even && pays(halved)).unwrap_or(whole))
    }

    /// With `resident` blocks on a multiprocessor.
    pub fn fit_at(&self, task: &Task, hardware: &Hardware, resident: usize) -> Result<Fitted, Declined> {
        task.check(self.tokens)?;
        let operand = task.arithmetic.operand;
        require(operand != DType::F32, "it has 16-bit operands, and the precision needs f32")?;
        fusion::check(&task.fusion, &task.problem, operand, self.groups)?;
        if task.fusion.epilogue == Some(Epilogue::Residual) {
            fusion::check_residual(&task.problem, hardware)?;
        }
        let gates = matches!(task.fusion.epilogue, Some(Epilogue::Gate(_)));
        require(self.groups < 4 || gates, "it is for gates, which cannot have three groups")?;
        let norms = task.fusion.norm.is_some();
        require(!norms || self.tokens == 8, "it is too tall for the few rows that it could norm")?;
        require(task.segments.is_multiple_of(self.k_slices), "its K slices do not divide the segments of K")?;
        require(self.walks || task.segments > 1, "it shares out segments, and K has only one")?;
        let shares = if self.walks { 1 } else { task.segments };
        let (cluster, units) = (shares / self.k_slices, task.layout.units / shares);
        let (steps, borrowed) = self.registers(task, resident).ok_or(Declined("too few registers"))?;
        require(steps > 1 || self.groups < 3, "too few registers to decode ahead")?;

        let inboxes = self.groups * (self.tokens / 8).div_ceil(cluster) * (shares - 1) * PARCEL_BYTES;
        let owned = (self.tokens / 8).div_ceil(shares) * 8;
        let tiles =
            (self.k_slices * fusion::tile_bytes(&task.fusion, self.groups, owned)).next_multiple_of(128);
        let normed = fusion::norm_bytes(&task.fusion, &task.problem, task.layout.units.div_ceil(cluster));
        let x_bytes = if norms { 0 } else { self.tokens * UNIT_K * 2 };
        let stage = self.k_slices * (x_bytes + self.groups * task.layout.unit_bytes);
        let beside = BARRIER_BYTES + inboxes + tiles + normed;
        // Half of the shared memory, less what the launch beside this one claims beyond its own half.
        let claims = resident == 2 && gates && cluster <= 2;
        let room = hardware.shared_limit(resident).saturating_sub(beside + if claims { 128 } else { 0 });
        let stages = (room / stage).min(MAX_SLOTS / self.k_slices);
        require(stages >= 2, "too little shared memory")?;
        // A block that is alone gives up the end of a deep ring, so that the next gather can wait beside it.
        let gathering = gather::shared_bytes(&task.problem, hardware).filter(|_| resident == 1);
        let spared =
            gathering.map_or(0, |bytes| room.saturating_sub(bytes + hardware.reserved_bytes) / stage);
        let stages = if spared >= 6 { stages.min(spared) } else { stages };

        let threads = self.workers() * 128 + if borrowed > 0 { 128 } else { 32 };
        let shared_bytes = beside + stages * stage;
        let mut cover = Cover {
            tokens: self.tokens,
            tiles: self.groups,
            place: Grid { blocks: cluster, threads, cluster, shared_bytes },
            most_places: if self.walks { hardware.multiprocessors * resident } else { usize::MAX },
            schedule: None,
            is_held_apart: false,
            prefetched_bytes: upcoming::gap_bytes(task, hardware),
        };
        let load = (cover.expected_places(task) * cluster).div_ceil(hardware.multiprocessors).max(1);
        let active = load.min(resident);
        cover.is_held_apart = claims && load == 1 && borrowed == 0;
        let claims_for = cover.is_held_apart.then(|| fewer_than_two_blocks(threads / 32));
        let mut fitted = Fitted { cover, resident, load, active, units, stages, steps, borrowed, claims_for };
        fitted.cover.schedule = Some(self.schedule(task, &fitted));
        Ok(fitted)
    }

    fn schedule(&self, task: &Task, fitted: &Fitted) -> LoadSchedule {
        let (workers, few) = (fitted.active * self.workers(), self.tokens <= 32);
        let early = (EARLY_BYTES / (workers * task.layout.unit_bytes)).max(2);
        let (early, prefetch_units, admit_steps) = match fitted.overlaps() {
            // A shallow ring cannot cover memory's latency, so the L2 runs ahead of it.
            true if fitted.stages <= 4 && !few => (fitted.stages, 4, 4),
            true => (early, 0, if workers > 2 { 2 } else { (fitted.units as i32 / 7).max(4) }),
            false if few && (fitted.load > fitted.resident || workers >= MAX_WORKERS) => {
                (fitted.stages, 0, 8)
            }
            false if few => (early.max(4), 0, 2),
            false => (2, 0, 4),
        };
        // A norm needs all of x before anything can start.
        let early = if task.fusion.norm.is_some() { 2 } else { early };
        LoadSchedule {
            early_stages: early.min(fitted.stages).min(fitted.units) as i32,
            prefetch_units,
            admit_steps,
        }
    }

    /// The steps that are decoded at a time, and the registers that a multiplying thread borrows up to, or 0.
    fn registers(&self, task: &Task, resident: usize) -> Option<(usize, usize)> {
        let each = |warps: usize| registers_each(warps * resident);
        let (own, launched) = (each(4 * self.workers() + 1), each(4 * self.workers() + 4));
        let pool = (launched * (self.workers() + 1)).saturating_sub(KEPT_REGISTERS);
        // The assembler wants room for one instruction in what a thread has before it borrows.
        let pooled =
            if launched >= self.tokens / 2 + 30 { (pool / self.workers() / 8 * 8).min(240) } else { 0 };
        // With its second multiply-add, this form is 1% faster at 64 rows on an H100 if it decodes between the products of a slab.
        let most = if task.arithmetic.form == Form::Pointed && self.tokens == 64 { 2 } else { 4 };
        let steps = [most, 2, 1].into_iter().find(|&steps| self.needed(task, steps) <= own.max(pooled))?;
        Some((steps, if self.needed(task, steps) > own { pooled } else { 0 }))
    }

    /// The registers that a multiplying thread needs. CI compiles the kernels to see that this is enough.
    fn needed(&self, task: &Task, steps: usize) -> usize {
        let (encoding, form) = (task.problem.weights.packing.encoding, task.arithmetic.form);
        let sums = self.tokens / 2 * if self.walks && task.segments > 1 { 2 } else { 1 };
        let slab = task.layout.unit_bytes / 1024 + task.layout.side_words();
        let slabs = if encoding.bits() <= 8 || form == Form::StoredAsIs { 2 * slab } else { slab };
        let routing = task.problem.experts.map_or(0, |_| 8);
        let head_weights = task.fusion.heads().and_then(|heads| heads.norm).map_or(0, |_| 4);
        sums + 8 * steps
            + slabs
            + routing
            + head_weights
            + match form {
                Form::ThroughF32 => 32,
                Form::Centred => 24,
                _ => 18,
            }
    }
}
