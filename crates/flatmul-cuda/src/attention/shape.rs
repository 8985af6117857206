//! How a tile fits a problem: its step of keys, its slices of V, its shared memory and its registers.

use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Attention;
use flatmul_core::{DType, Mask, Precision};

use super::{Engine, FoldMode, Tile};
use crate::Hardware;

/// What barriers and a few words take of shared memory.
pub const HEADER_BYTES: usize = 384;

/// The settings of tile.cuh and attend.cu that follow from a tile and a problem.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub block: usize,
    pub head: usize,
    pub value: usize,
    pub slices: usize,
    pub raw_stages: usize,
    /// The shared memory ahead of the stages, and that of one stage.
    pub fixed_bytes: usize,
    pub stage_bytes: usize,
    /// The registers of a multiplying thread and of a loader, if the one borrows from the other.
    pub registers: Option<(usize, usize)>,
    /// The threads that fill the stages.
    pub loaders: usize,
    /// The blocks that fit a multiprocessor's registers.
    pub resident: usize,
    pub may_merge: bool,
}

impl Shape {
    /// Across all slices.
    pub fn patches(&self) -> usize {
        self.slices * self.value / 16
    }
}

pub fn uses_tensor_cores(problem: &Attention) -> bool {
    problem.dtype != DType::F32 && problem.precision != Precision::Exact
}

/// Of the cache. Floats have neither, and FP8 has no groups.
pub fn bits_and_group(problem: &Attention) -> (usize, usize) {
    problem.cache.bits_and_group().unwrap_or((if problem.cache.is_fp8() { 8 } else { 0 }, 0))
}

/// That of the second product. One instruction makes two FP8 codes into f16, where bf16 takes four.
pub fn value_type(problem: &Attention) -> DType {
    if problem.cache.is_fp8() && problem.dtype == DType::BF16 { DType::F16 } else { problem.dtype }
}

/// The keys in one step of the online softmax. It decides bits, so it follows from the heads and the device alone.
pub fn block(problem: &Attention, hardware: &Hardware) -> usize {
    let (tensor, width) = (uses_tensor_cores(problem), problem.head_size.max(problem.value_size));
    let most = match width {
        ..=128 if tensor && hardware.is_hopper() => 128,
        ..=256 if tensor => 64,
        _ => 32,
    };
    let probe = Tile {
        engine: if tensor { Engine::Warps } else { Engine::Scalars },
        rows: 64,
        fold_mode: FoldMode::Walk,
    };
    let fits = |&block: &usize| block <= most && probe.shape_at(problem, hardware, block).is_ok();
    [128, 64, 32].into_iter().find(fits).unwrap_or(16)
}

impl Tile {
    pub(super) fn shape(&self, problem: &Attention, hardware: &Hardware) -> Result<Shape, Declined> {
        match self.engine {
            Engine::Scalars => {
                require(!uses_tensor_cores(problem), "it has f32 products, which give other bits")?
            }
            _ => require(uses_tensor_cores(problem), "it has 16-bit operands, and the precision needs f32")?,
        }
        self.shape_at(problem, hardware, block(problem, hardware))
    }

    fn shape_at(&self, problem: &Attention, hardware: &Hardware, block: usize) -> Result<Shape, Declined> {
        let (size, (bits, group)) = (problem.dtype.size(), bits_and_group(problem));
        // A thread holds half of a block's scores and of a slice's sums, and in a walk as many totals.
        let has_array = !matches!(problem.mask, Mask::None | Mask::Causal);
        let extras = has_array || problem.capped;
        let team = self.team();
        require(block >= 16 * team, "a step has too few keys for its four warps")?;
        let widest = match (self.engine, self.walks()) {
            _ if team > 1 => 256,
            (Engine::Warpgroups, false) => 256,
            (engine, true) if block == 128 && (engine == Engine::Warps || has_array) => 64,
            (Engine::Scalars, _) if block == 16 => 64,
            _ => 128,
        };
        let slices = problem.value_size.div_ceil(widest.max(group));
        let value = problem.value_size.div_ceil(slices).next_multiple_of(group.max(16 * team));
        let head = problem.head_size.next_multiple_of(16);

        let panels = |rows: usize, bytes: usize| rows * bytes.next_multiple_of(128);
        let stage = panels(block, head * size) + panels(block, value * size);
        let raw_stage = panels(block, head * bits / 8) + panels(block, value * bits / 8);
        let table = match self.engine {
            Engine::Scalars => self.rows * (block * 4 + 16),
            _ if team > 1 => self.rows * block * 4,
            _ => 0,
        };
        let fixed = (panels(self.rows, head * size) + HEADER_BYTES + 8 * self.workers() + table)
            .next_multiple_of(1024);
        let room = hardware.shared_limit(1).saturating_sub(fixed);
        let raw_stages = (room.saturating_sub(stage) / raw_stage.max(1)).clamp(1, 2) * usize::from(bits > 0);
        require(raw_stages * raw_stage + stage <= room, "too little shared memory")?;

        // Decoding a quantized cache keeps eight warps busy.
        let doubled =
            bits > 0 && block == 128 && (team > 1 || self.engine == Engine::Warpgroups && !self.walks());
        let loaders = if doubled && (self.rows <= 64 || !extras) { 256 } else { 128 };
        let sums = block / 2 + if self.walks() { value } else { value / 2 };
        let registers = match (self.rows, loaders) {
            (64, 256) => Some((248, 128)),
            (128, 256) => Some((176, 80)),
            (128, _) if bits > 0 => Some((208, 88)),
            (128, _) if self.walks() => Some((232, 40)),
            (128, _) => Some((216, 72)),
            _ => None,
        };
        require(registers.is_none() || bits == 0 || block == 128, "its loaders have too few registers")?;
        require(
            registers.is_none_or(|(own, _)| sums + if extras { 56 } else { 32 } <= own),
            "too few registers",
        )?;
        Ok(Shape {
            block,
            head,
            value,
            slices: problem.value_size.div_ceil(value),
            raw_stages,
            fixed_bytes: fixed + raw_stages * raw_stage,
            stage_bytes: stage,
            registers,
            loaders,
            resident: if team > 1 && bits == 0 && !extras { 2 } else { 1 },
            may_merge: hardware.is_hopper() && self.can_merge(),
        })
    }
}
