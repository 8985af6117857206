//! The host's side of bands.cu: Hopper's matmul for a few rows and narrow codes.

use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Epilogue, MatmulEdges};
use flatmul_core::{DType, Result};

use super::fusion;
use super::launch::{AsTask, Cover, CudaMatmulLaunch, DECODE, PRODUCT};
use super::layout::{TILE_ROWS, UNIT_K};
use super::route::ROUTES;
use super::task::Task;
use super::warps::decoding;
use crate::Hardware;
use crate::machine::{Grid, Reporting};
use crate::settings::{NUMBERS, PTX};

static FILES: [&str; 6] = [PTX, NUMBERS, DECODE, ROUTES, PRODUCT, include_str!("bands.cu")];

const FRAGMENT_ROWS: usize = 16;
/// With wider codes, memory is the limit of the other kernels too.
pub const MAX_BITS: usize = 2;
/// A producer keeps an address in a register for about every fragment.
const MAX_BAND: usize = 24;
const MAX_CONSUMERS: usize = 20;
/// Two barriers of 8 bytes for each stage of each ring, and one for a cluster.
const BARRIER_BYTES: usize = 2048;
/// The small launches after a product need registers, to wait beside it.
const ROOM_THREADS: usize = 320;
/// The weights that a block loads before its wait. The loads of the launch before queue behind them: with the whole ring, a step of
/// `random:27b` takes 5% longer on an H200.
const EARLY_BYTES: usize = 24 << 10;
/// What a block fetches of the next product's weights. It starts on that a whole ring before its end.
const PREFETCHED_BYTES: usize = 80 << 10;

// The cost is fitted to the products of `random:27b` in its step on an H100, and to four shapes in chains on an H200.

/// After a small launch the start takes 1.3 us. After another band, beside which it cannot wait, it takes about 3.
const START_MICROS: f64 = 1.9;
const HOP_MICROS: f64 = 0.1;
/// No product has been timed below this.
const LEAST_MICROS: f64 = 5.2;
/// The clocks of a fragment's step of 16 columns: for each instruction that decodes it, for each 8 rows of x, and those that a warp's
/// fragments share. A matrix instruction adds its time to the decoding, and does not hide behind it.
const STEP_CLOCKS: [f64; 3] = [1.9, 6.0, 2.0];
/// The least clocks of a warp's step, which waits on its own instructions: alone, for each fragment, and for each 8 rows of x.
const CHAIN_CLOCKS: [f64; 3] = [39.0, 13.0, 14.0];
/// The bytes a microsecond that the L2 gives all blocks together.
const L2_RATE: f64 = 5.7e6;

/// The choices that make a kernel. bands.cu explains the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub tokens: usize,
    pub depth: usize,
    pub cluster: usize,
}

/// A tile, fitted to a task.
struct Fitted {
    cover: Cover,
    warps: usize,
    x_rows: usize,
    stages: usize,
    early_stages: usize,
}

impl Tile {
    pub fn all() -> impl Iterator<Item = Self> {
        let forms = [(1, 1), (2, 1), (3, 1), (1, 2)];
        [8, 16]
            .into_iter()
            .flat_map(move |tokens| forms.map(|(depth, cluster)| Self { tokens, depth, cluster }))
    }

    /// With the narrowest bands that need no second block on a multiprocessor, if a block can be that wide.
    fn fit(&self, task: &Task, hardware: &Hardware) -> Result<Fitted, Declined> {
        let (problem, encoding) = (&task.problem, task.problem.weights.packing.encoding);
        task.check(self.tokens)?;
        require(
            encoding.bits() <= MAX_BITS && !encoding.across(),
            "it is for narrow codes, in groups along K",
        )?;
        require(
            task.arithmetic.operand != DType::F32,
            "it has 16-bit operands, and the precision needs f32",
        )?;
        require(problem.experts.is_none() && problem.rows <= self.tokens, "it takes one tile of x")?;
        require(task.layout.tile_bytes() * MAX_BAND <= u32::MAX as usize, "a band's offsets have 32 bits")?;
        match (task.fusion.norm, task.fusion.epilogue) {
            (None, None) => {}
            (None, Some(Epilogue::Residual)) => fusion::check_residual(problem, hardware)?,
            _ => return Err(Declined("it fuses only a residual")),
        }
        require(task.segments.is_multiple_of(self.cluster), "its blocks do not divide the segments of K")?;
        let (fragments, k_slices) =
            ((task.tiles * TILE_ROWS / FRAGMENT_ROWS).max(1), task.segments / self.cluster);
        let most = (MAX_CONSUMERS / k_slices).min(MAX_BAND / self.depth);
        let warps = (fragments * self.cluster).div_ceil(hardware.multiprocessors * self.depth).min(most);
        let (band, x_rows) = (warps * self.depth, if problem.rows <= 2 { 2 } else { self.tokens });

        // Just over half of the shared memory keeps the blocks apart, and the rest is for the launches before and after.
        let (shared_bytes, sums_bytes) =
            (hardware.shared_floor(1), band * FRAGMENT_ROWS * self.tokens * size_of::<f32>());
        let stage = x_rows * UNIT_K * 2 + (band * task.layout.unit_bytes / 4).next_multiple_of(512);
        let rings = shared_bytes.saturating_sub(BARRIER_BYTES + (self.cluster - 1) * sums_bytes);
        let stages = (rings / stage).min(BARRIER_BYTES / 16 - 1) / k_slices;
        require(stages >= 2 && stages * stage >= sums_bytes, "too little shared memory")?;
        let (blocks, threads) = (fragments.div_ceil(band) * self.cluster, 32 * k_slices * (warps + 1));
        let cover = Cover {
            tokens: self.tokens,
            tiles: task.tiles.max(1),
            place: Grid { blocks, threads, cluster: self.cluster, shared_bytes },
            most_places: 1,
            schedule: None,
            is_held_apart: false,
            prefetched_bytes: PREFETCHED_BYTES * blocks.min(hardware.multiprocessors),
        };
        let early_stages = (EARLY_BYTES / (k_slices * band * task.layout.unit_bytes / 4)).clamp(1, stages);
        Ok(Fitted { cover, warps, x_rows, stages, early_stages })
    }

    pub fn cost(&self, task: &Task, hardware: &Hardware) -> Result<Cost, Declined> {
        let Fitted { cover, warps, .. } = self.fit(task, hardware)?;
        let (blocks, [decode, multiply, shared]) = (cover.place.blocks, STEP_CLOCKS);
        let waves = blocks.div_ceil(hardware.multiprocessors);
        // The warps are dealt to the four quarters of a multiprocessor.
        let turns = (warps * task.segments / self.cluster).div_ceil(4) as f64;
        let (depth, chunks) = (self.depth as f64, (self.tokens / 8) as f64);
        let issue = turns * (depth * (decode * decoding(task) + multiply * chunks) + shared);
        let step = issue.max(CHAIN_CLOCKS[0] + CHAIN_CLOCKS[1] * depth + CHAIN_CLOCKS[2] * chunks);
        let steps = (waves * task.layout.units.div_ceil(task.segments) * UNIT_K / 16) as f64;
        let weights = (task.tiles * task.layout.tile_bytes()) as f64;
        let bytes = weights + (blocks / self.cluster * task.rows * task.problem.k() * 2) as f64;
        let limits = [steps * step / hardware.megahertz, weights / hardware.bandwidth(), bytes / L2_RATE];
        let ends = START_MICROS + HOP_MICROS * (self.cluster - 1) as f64;
        Ok(Cost {
            bytes,
            operations: (2 * self.tokens * task.tiles * TILE_ROWS * task.problem.k()) as f64,
            fill: blocks as f64 / (waves * hardware.multiprocessors) as f64,
            // A further wave has loaded nothing when it starts.
            micros: LEAST_MICROS.max(ends * (2 * waves - 1) as f64 + limits.into_iter().fold(0.0, f64::max)),
        })
    }

    fn source(&self, task: &Task, fitted: &Fitted) -> Source {
        task.settings(self.tokens)
            .set("WARPS", fitted.warps)
            .set("DEPTH", self.depth)
            .set("X_ROWS", fitted.x_rows)
            .set("STAGES", fitted.stages)
            .set("EARLY_STAGES", fitted.early_stages)
            .set("BARRIER_BYTES", BARRIER_BYTES)
            .set("CLUSTER", self.cluster)
            .set("ROOM", ROOM_THREADS)
            // This declares Hopper's instructions.
            .set_wgmma("WGMMA", task.arithmetic.operand, self.tokens, 4)
            .over(&FILES)
    }
}

pub struct Bands {
    pub device: Reporting,
    pub tile: Tile,
}

// SAFETY: the kernel guards its tails, and the scratch holds a staged x.
unsafe impl<P: AsTask> Kernel<P> for Bands {
    fn name(&self) -> String {
        let Tile { tokens, depth, cluster } = self.tile;
        format!("band-m{tokens}-n{}-split{cluster}", depth * FRAGMENT_ROWS)
    }

    fn edges(&self, _problem: &P) -> MatmulEdges {
        MatmulEdges { m: self.tile.tokens, n: self.tile.depth * TILE_ROWS, k: UNIT_K }
    }

    fn cost(&self, problem: &P) -> Result<Cost, Declined> {
        self.tile.cost(&problem.task(), self.device.machine.hardware())
    }

    fn scratch_bytes(&self, problem: &P) -> usize {
        problem.task().scratch_bytes()
    }

    fn sources(&self, problem: &P) -> Vec<Source> {
        let task = problem.task();
        let fitted = self.tile.fit(&task, self.device.machine.hardware());
        fitted.map_or(Vec::new(), |fitted| task.sources(self.tile.source(&task, &fitted)))
    }

    fn load(&self, problem: Accepted<'_, P>) -> Result<Box<dyn Launch<P>>> {
        let task = problem.task();
        let fitted =
            self.tile.fit(&task, self.device.machine.hardware()).expect("the cost came from the same fit");
        CudaMatmulLaunch::load(&self.device, task, fitted.cover, &self.tile.source(&task, &fitted))
            .map(P::launch)
    }
}
