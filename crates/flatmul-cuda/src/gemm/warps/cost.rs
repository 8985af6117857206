//! The time that a tile takes.

use flatmul_core::format::{Code, Scale};
use flatmul_core::planner::{Cost, Declined};

use super::{Constants, Fitted, Split, Tile};
use crate::Hardware;
use crate::gemm::arithmetic::Form;
use crate::gemm::bands;
use crate::gemm::layout::{TILE_ROWS, UNIT_K};
use crate::gemm::task::{Grouping, Task};
use crate::hardware::soft_max;

const STEPS_IN_UNIT: f64 = (UNIT_K / 16) as f64;
/// The constants are fitted to four bits. Beside Hopper's other kernels, products of two bits with up to two blocks for
/// a multiprocessor have taken 1 to 1.6 times the prediction.
const NARROW_CODES: f64 = 1.2;

/// The instructions that decode a fragment of 16 x 16 weights, as counted in the machine code.
pub fn decoding(task: &Task) -> f64 {
    let encoding = task.problem.weights.packing.encoding;
    let odd = if encoding.bits().is_power_of_two() { 0.0 } else { 2.0 };
    let nested = if encoding.scale == Some(Scale::Nested) { 12.0 } else { 0.0 };
    odd + nested
        + match task.arithmetic.form {
            Form::StoredAsIs => 0.0,
            Form::Subnormal => 10.0,
            Form::Unbiased if matches!(encoding.code, Code::Small(_)) => 23.0,
            Form::Unbiased => 12.0,
            Form::Pointed | Form::Offset => 14.0,
            Form::Centred => 21.0,
            Form::ThroughF32 => 36.0,
        }
}

impl Tile {
    pub fn cost(&self, task: &Task, hardware: &Hardware) -> Result<Cost, Declined> {
        let fitted = self.fit(task, hardware)?;
        let cost = self.cost_as(task, hardware, &fitted, &Constants::H100);
        let has_few_blocks = fitted.cover.expected_places(task) <= 2 * hardware.multiprocessors;
        let is_narrow = task.problem.weights.packing.encoding.bits() <= bands::MAX_BITS;
        let is_slower = is_narrow && has_few_blocks && hardware.is_hopper() && task.problem.experts.is_none();
        Ok(Cost { micros: cost.micros * if is_slower { NARROW_CODES } else { 1.0 }, ..cost })
    }

    pub fn cost_as(&self, task: &Task, hardware: &Hardware, fitted: &Fitted, c: &Constants) -> Cost {
        let Split { resident, k_slices, .. } = fitted.split;
        let blocks = (fitted.cover.expected_places(task) * fitted.cover.place.blocks).max(1);
        let load = blocks.div_ceil(hardware.multiprocessors);
        let rounds = if k_slices > 1 { task.segments / k_slices } else { 1 };
        let pieces = if task.grouping == Grouping::Scanned { task.rows.div_ceil(self.tokens) } else { 1 };
        let units = pieces * rounds * task.layout.units.div_ceil(rounds * k_slices);

        let step =
            |blocks| if blocks == 0 { 0.0 } else { self.step_clocks(task, hardware, fitted, blocks, c) };
        let clocks = units as f64
            * STEPS_IN_UNIT
            * ((load / resident) as f64 * step(resident) + step(load % resident));
        let reading = (task.matrices * task.tiles * task.layout.tile_bytes()) as f64 / hardware.bandwidth();
        let working = soft_max(c.corner, &[c.reading * reading, clocks / hardware.megahertz]);

        let (fillings, sums) =
            (load.div_ceil(resident) * rounds, (load * self.tokens * self.rows) as f64 / 1e3);
        let merging = c.merge * fillings as f64 + c.merging * sums * task.segments as f64;
        let ending = c.storing * sums + if k_slices > 1 { merging } else { 0.0 };
        let stages = (blocks * task.layout.units) as f64;
        Cost {
            bytes: stages * self.stage_bytes(task) as f64,
            operations: stages * (2 * UNIT_K * self.rows * self.tokens) as f64,
            fill: blocks as f64 / (load * hardware.multiprocessors) as f64,
            micros: task.grouping_micros() + c.start + c.restart * (fillings - 1) as f64 + working + ending,
        }
    }

    /// The clocks in which every K slice of `blocks` blocks on one multiprocessor advances by 16 columns.
    fn step_clocks(
        &self,
        task: &Task,
        hardware: &Hardware,
        fitted: &Fitted,
        blocks: usize,
        c: &Constants,
    ) -> f64 {
        let (slices, depth) = (blocks * fitted.split.k_slices, fitted.split.depth as f64);
        // Warps are dealt to the four quarters of a multiprocessor, each of which has a tensor core.
        let (warps, chunks) = (slices * self.warps(fitted.split), (self.tokens / 8) as f64);
        let product = match hardware.tensor_width() {
            // A fragment and a chunk make 64 multiply-adds for each thread.
            _ if self.scalar => 64.0 * 256.0 / hardware.scalar_width(),
            4096.0.. => c.tensor,
            width => 4.0 * 4096.0 / width,
        };
        let multiplying = depth * chunks * product;
        let issuing = if self.scalar { multiplying } else { depth * chunks * c.issue_product };
        let issue = c.issue_step + depth * c.issue_decoding * decoding(task) + issuing;
        let chain = c.chain + c.chain_factor * issue.max(multiplying);

        let lines = |bytes: usize| bytes as f64 / 128.0 / STEPS_IN_UNIT;
        let weights = lines(task.layout.unit_bytes * self.rows / TILE_ROWS);
        let x = lines(self.tokens * UNIT_K * task.arithmetic.operand.size());
        // In f32, all the rows of a fragment read the same x at once, which uses little of a line.
        let x_reads = if self.scalar { 4.0 } else { 1.0 } * x * warps as f64;
        let entering = slices as f64 * (weights + x);
        let sharing = c.sharing * (entering + slices as f64 * weights + x_reads);
        let latency = c.latency / (fitted.split.stages - 1) as f64 / STEPS_IN_UNIT;
        let turns = warps.div_ceil(4) as f64;
        let limits = [turns * multiplying, turns * issue, chain, sharing, c.loading * entering, latency];
        soft_max(c.step_corner, &limits) * if fitted.split.ahead { c.ahead } else { 1.0 }
    }
}
