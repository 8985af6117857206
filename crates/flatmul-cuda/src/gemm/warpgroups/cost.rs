//! The time that a tile takes.

use flatmul_core::DType;
use flatmul_core::format::{Code, Scale};
use flatmul_core::planner::{Cost, Declined};

use super::{Constants, Fitted, Tile};
use crate::Hardware;
use crate::gemm::arithmetic::Form;
use crate::gemm::layout::{TILE_ROWS, UNIT_K};
use crate::gemm::task::Task;
use crate::hardware::soft_max;

const STEPS_IN_UNIT: f64 = (UNIT_K / 16) as f64;
/// To fetch x for a norm, and for each row that a warpgroup norms. It is from timestamps on an H200, and not fitted.
const NORM_MICROS: f64 = 0.6;

impl Tile {
    pub fn cost(&self, task: &Task, hardware: &Hardware) -> Result<Cost, Declined> {
        Ok(self.cost_as(task, hardware, &self.fit(task, hardware)?, &Constants::H100))
    }

    pub fn cost_as(&self, task: &Task, hardware: &Hardware, fitted: &Fitted, c: &Constants) -> Cost {
        let cluster = fitted.cover.place.cluster;
        let blocks = (fitted.cover.expected_places(task) * cluster).max(1);
        // Clusters of more than two blocks are slow on an H100, as if a tenth of the multiprocessors were idle.
        let usable = hardware.multiprocessors - if cluster > 2 { hardware.multiprocessors / 11 } else { 0 };
        let load = blocks.div_ceil(usable);
        let active = load.min(fitted.resident);
        let units = task.layout.units.div_ceil(cluster * self.k_slices);

        let step = |blocks| if blocks == 0 { 0.0 } else { self.step_clocks(task, fitted, blocks, c) };
        let clocks =
            units as f64 * STEPS_IN_UNIT * ((load / active) as f64 * step(active) + step(load % active));
        let stages = (blocks * units * self.k_slices) as f64;
        let loaded = stages * (self.tokens * UNIT_K * 2 + self.groups * task.layout.unit_bytes) as f64;
        let busy = c.clock_factor[self.form()] * clocks / hardware.megahertz + c.loading * 1e-6 * loaded;
        let reading = (task.matrices * task.tiles * task.layout.tile_bytes()) as f64 / hardware.bandwidth();
        let (start, exposed) = match fitted.overlaps() {
            true => (c.start[self.form()], c.overlapped_reading),
            false => (c.start[self.form()] + c.late_start[self.form()], c.reading),
        };

        let (sums, hops) = ((load * self.tokens * self.workers()) as f64, (cluster as f64).log2());
        let sent = if cluster > 1 { 1.0 - 1.0 / (cluster * self.k_slices) as f64 } else { 0.0 };
        let merging = c.sending * sums * sent + (c.hop + c.hop_sums * sums) * hops;
        let restarts = if self.walks { 0.0 } else { c.restart * (load.div_ceil(active) - 1) as f64 };
        let rereading = if task.rows > self.tokens { c.rereading } else { 0.0 };
        let tall = self.tokens.saturating_sub(32) as f64;
        let (ending, crowding) = match cluster {
            ..=2 if fitted.overlaps() => (c.overlapped_sums * tall * (load * self.workers()) as f64, 0.0),
            3.. if fitted.load > 1 => (0.0, c.crowding * tall),
            _ => (0.0, 0.0),
        };
        // The model's errors must not make a tile that is too tall look better than the one that fits.
        let spare_steps = self.tokens.saturating_sub(task.rows) / 8;
        let norming =
            task.fusion.norm.map_or(0.0, |_| NORM_MICROS * (1 + task.rows.div_ceil(self.workers())) as f64);
        let start = start + task.grouping_micros() + norming + ending;
        let micros = start + soft_max(c.corner, &[exposed * reading, busy]) + merging + restarts + rereading;
        Cost {
            bytes: loaded,
            operations: stages * (2 * UNIT_K * TILE_ROWS * self.groups * self.tokens) as f64,
            fill: blocks as f64 / (load * hardware.multiprocessors) as f64,
            micros: micros * (1.0 + crowding) * (1.0 + 0.1 * spare_steps as f64),
        }
    }

    /// The clocks in which `blocks` blocks on one multiprocessor each advance by 16 columns.
    fn step_clocks(&self, task: &Task, fitted: &Fitted, blocks: usize, c: &Constants) -> f64 {
        let encoding = task.problem.weights.packing.encoding;
        let odd = 3.65 * (encoding.bits() % 2) as f64;
        let nested = if encoding.scale == Some(Scale::Nested) { 7.3 } else { 0.0 };
        let decoding = match task.arithmetic.form {
            // Most of these are counted in instructions, and not fitted.
            Form::ThroughF32 => 23.0,
            Form::Centred => 7.3 + odd + 0.6 * nested,
            Form::Unbiased if matches!(encoding.code, Code::Table(_)) => 8.0 + 0.4 * nested,
            Form::Unbiased if matches!(encoding.code, Code::Small(_)) => 7.3,
            // With scales that need no rounding, this has timed the same as affine codes.
            Form::Unbiased if encoding.scale == Some(Scale::Float(DType::BF16)) => odd,
            Form::Unbiased => 2.0 + odd + 2.0 * nested,
            Form::Pointed | Form::Offset => 3.65,
            _ => odd,
        };
        // Blocks that leave room for the next launch do not spread evenly, which shows once decoding is the limit.
        // Two on each multiprocessor then cost up to 35% on an H200. Counting their decoding twice is not fitted.
        // Without that room, it has cost a tenth more in two blocks than in one of twice the width, on an H100.
        // Small floats have cost less in two.
        let decoding = decoding
            * match fitted.load {
                1 => 1.0,
                _ if fitted.overlaps() => 2.0,
                _ if matches!(encoding.code, Code::Small(_)) => 0.9,
                _ => 1.1,
            };
        let tokens = self.tokens as f64;
        let shared = (c.shared_step + decoding + c.shared_token * tokens).max(c.tensor_token * tokens);
        let issue = match blocks * self.workers() {
            // A lone warpgroup waits on its own chain of instructions.
            1 => c.lone_step + decoding + c.lone_token * tokens,
            workers => c.chain + workers as f64 * shared,
        };
        let prefetches = fitted.cover.schedule.is_some_and(|schedule| schedule.prefetch_units > 0);
        let latency = c.latency[usize::from(prefetches)] / (fitted.stages - 1) as f64 / STEPS_IN_UNIT;
        soft_max(c.step_corner, &[issue, latency])
    }
}
