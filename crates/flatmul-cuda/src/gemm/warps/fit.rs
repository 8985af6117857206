//! How a tile shares a multiprocessor: its warps, K slices, stages and blocks. warps.cu explains the words.

use flatmul_core::DType;
use flatmul_core::planner::{Declined, require};

use super::{Constants, Tile};
use crate::Hardware;
use crate::gemm::arithmetic::Form;
use crate::gemm::launch::Cover;
use crate::gemm::layout::{TILE_ROWS, UNIT_K};
use crate::gemm::task::{Grouping, Task};
use crate::machine::Grid;

/// The rows of weights in the matrix instruction.
const FRAGMENT_ROWS: usize = 16;
/// More stages than this gain nothing.
const MAX_STAGES: usize = 4;
/// Nor do more warps than this, on a multiprocessor.
const MAX_WARPS: usize = 16;

/// How the work is cut up. None of this changes a result.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    /// Blocks that fit on a multiprocessor.
    pub resident: usize,
    pub k_slices: usize,
    pub depth: usize,
    pub stages: usize,
    pub ahead: bool,
}

/// A tile, fitted to a task.
#[derive(Clone, Copy, Debug)]
pub struct Fitted {
    pub cover: Cover,
    pub split: Split,
}

impl Tile {
    /// As in ring.cuh.
    pub(super) fn stage_bytes(&self, task: &Task) -> usize {
        let weights = task.layout.unit_bytes * self.rows / TILE_ROWS;
        self.tokens * UNIT_K * task.arithmetic.operand.size() + weights.next_multiple_of(128)
    }

    /// As in scan.cuh.
    fn scan_bytes(&self, task: &Task) -> usize {
        if task.grouping == Grouping::Scanned { 20 * self.tokens + 4 * task.problem.rows } else { 0 }
    }

    /// Those of a K slice.
    pub(super) fn warps(&self, split: Split) -> usize {
        self.rows / FRAGMENT_ROWS / split.depth
    }

    /// With the split that is predicted to be fastest.
    pub fn fit(&self, task: &Task, hardware: &Hardware) -> Result<Fitted, Declined> {
        let alone = self.fit_as(task, hardware, self.least_split())?;
        let blocks = alone.cover.expected_places(task) * alone.cover.place.blocks;
        let mut best = (f64::INFINITY, alone);
        for resident in 1..=blocks.div_ceil(hardware.multiprocessors).clamp(1, 4) {
            for (k_slices, depth) in
                [1, 2, 4, 8].into_iter().flat_map(|k_slices| [(k_slices, 1), (k_slices, 2)])
            {
                let stages = (hardware.shared_limit(resident).saturating_sub(self.scan_bytes(task))
                    / self.stage_bytes(task)
                    / k_slices)
                    .min(MAX_STAGES);
                let at =
                    |ahead| self.fit_as(task, hardware, Split { resident, k_slices, depth, stages, ahead });
                // Short tiles have too few products for that to pay.
                let ahead = (!self.scalar && self.tokens >= 32).then(|| at(true).ok());
                let Some(fitted) = ahead.flatten().or_else(|| at(false).ok()) else { continue };
                let micros = self.cost_as(task, hardware, &fitted, &Constants::H100).micros;
                if micros < best.0 {
                    best = (micros, fitted);
                }
            }
        }
        Ok(best.1)
    }

    /// The split that asks the least of a multiprocessor: a block of up to eight warps, alone.
    fn least_split(&self) -> Split {
        Split {
            resident: 1,
            k_slices: 1,
            depth: self.rows.div_ceil(8 * FRAGMENT_ROWS),
            stages: 2,
            ahead: false,
        }
    }

    pub fn fit_as(&self, task: &Task, hardware: &Hardware, split: Split) -> Result<Fitted, Declined> {
        task.check(self.tokens)?;
        let (Split { resident, k_slices, stages, .. }, warps) = (split, self.warps(split));
        let scalar = task.arithmetic.operand == DType::F32;
        require(self.scalar || !scalar, "it has 16-bit operands, and the precision needs f32")?;
        require(!self.scalar || scalar, "it has f32 operands, which give other bits")?;
        require(
            self.rows >= TILE_ROWS || !task.problem.weights.packing.encoding.across(),
            "it takes half a tile of weights, and groups along N need the whole",
        )?;
        require(task.segments.is_multiple_of(k_slices), "its K slices do not divide the segments of K")?;
        let all_warps = resident * k_slices * warps;
        require(warps >= 2 && all_warps <= MAX_WARPS, "too few warps, or too many")?;
        let scans = task.grouping == Grouping::Scanned;
        require(!scans || self.tokens <= 4 * warps, "too few threads for the rows of a scan")?;
        let ring_bytes = stages * self.stage_bytes(task);
        let merges = k_slices == 1 || 4 * self.tokens * self.rows <= ring_bytes;
        let shared_bytes = k_slices * ring_bytes + self.scan_bytes(task);
        require(
            stages >= 2 && merges && shared_bytes <= hardware.shared_limit(resident),
            "too little shared memory",
        )?;
        // Each quarter of a multiprocessor has 512 registers for each lane, and deals them to its warps in eights.
        let registers = (512 / all_warps.div_ceil(4) / 8 * 8).min(255);
        require(self.registers(task, split) <= registers, "too few registers")?;

        let blocks = TILE_ROWS.div_ceil(self.rows);
        let cover = Cover {
            tokens: self.tokens,
            tiles: self.rows.div_ceil(TILE_ROWS),
            place: Grid { blocks, threads: 32 * warps * k_slices, cluster: 1, shared_bytes },
            most_places: usize::MAX,
            schedule: None,
            is_held_apart: false,
            prefetched_bytes: 0,
        };
        Ok(Fitted { cover, split })
    }

    /// The registers that a thread needs. CI compiles the kernels to see that this is enough.
    fn registers(&self, task: &Task, Split { k_slices, depth, ahead, .. }: Split) -> usize {
        let sums = depth * self.tokens / 2;
        let totals = if task.segments > k_slices { sums } else { 0 };
        let slab = task.layout.unit_bytes / 1024 + task.layout.side_words();
        let operands = 8 * depth + self.tokens / if ahead { 2 } else { 4 };
        let working = if self.scalar { 4 * sums + 32 } else { sums + operands * (1 + usize::from(ahead)) };
        let decoding = match task.arithmetic.form {
            Form::ThroughF32 => 16,
            Form::Centred => 12,
            _ => 4,
        };
        totals + working + depth * slab + decoding + 48
    }
}
