//! The host's side of warps.cu: the matmul of GPUs without `wgmma`, and of f32 operands on any.

mod constants;
mod cost;
mod fit;

use flatmul_core::Result;
use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{Matmul, MatmulEdges};

pub use self::constants::Constants;
pub(super) use self::cost::decoding;
pub use self::fit::{Fitted, Split};
use super::launch::{CudaMatmulLaunch, DECODE, PRODUCT};
use super::layout::UNIT_K;
use super::route::ROUTES;
use super::task::Task;
use crate::machine::Reporting;
use crate::settings::{NUMBERS, PTX};

static FILES: [&str; 9] = [
    PTX,
    NUMBERS,
    DECODE,
    ROUTES,
    PRODUCT,
    include_str!("ring.cuh"),
    include_str!("scan.cuh"),
    include_str!("multiply.cuh"),
    include_str!("../warps.cu"),
];

/// The rows of weights in a tile, each with the rows of x that it comes with.
const TENSOR_TILES: [(usize, &[usize]); 4] = [
    (32, &[8, 16, 24, 32]),
    (64, &[8, 16, 24, 32, 40, 48, 56, 64]),
    (128, &[16, 24, 32, 40, 48, 56, 64]),
    (256, &[32, 48, 64]),
];
const SCALAR_TILES: [(usize, &[usize]); 2] = [(64, &[8, 16]), (128, &[16])];

/// The choices that make a kernel: a block's piece of y.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Whether it is for f32 operands, or for the tensor cores.
    pub scalar: bool,
    pub tokens: usize,
    /// Of weights.
    pub rows: usize,
}

impl Tile {
    pub fn all() -> impl Iterator<Item = Self> {
        let tiles = |scalar| {
            move |(rows, heights): (usize, &'static [usize])| {
                heights.iter().map(move |&tokens| Self { scalar, tokens, rows })
            }
        };
        TENSOR_TILES.into_iter().flat_map(tiles(false)).chain(SCALAR_TILES.into_iter().flat_map(tiles(true)))
    }

    pub fn name(&self) -> String {
        format!("{}-m{}-n{}", if self.scalar { "fma" } else { "mma" }, self.tokens, self.rows)
    }

    /// Short tiles scan for their experts' rows. A thread loads one row, so a K slice needs eight threads for each.
    pub fn task(&self, problem: &Matmul) -> Task {
        let task = Task::new(problem);
        if !self.scalar && self.tokens <= 16 && 4 * self.tokens <= self.rows { task.scanning() } else { task }
    }

    pub fn source(&self, task: &Task, split: Split) -> Source {
        task.settings(self.tokens)
            .set("K_SLICES", split.k_slices)
            .set("WARPS", self.warps(split))
            .set("DEPTH", split.depth)
            .set("STAGES", split.stages)
            .set("BLOCKS", split.resident)
            .set("AHEAD", split.ahead)
            .over(&FILES)
    }
}

pub struct Warps {
    pub device: Reporting,
    pub tile: Tile,
}

// SAFETY: the kernels guard their tails and check every id, and the scratch holds a staged x with its routes.
unsafe impl Kernel<Matmul> for Warps {
    fn name(&self) -> String {
        self.tile.name()
    }

    fn edges(&self, _problem: &Matmul) -> MatmulEdges {
        MatmulEdges { m: self.tile.tokens, n: self.tile.rows, k: UNIT_K }
    }

    fn cost(&self, problem: &Matmul) -> Result<Cost, Declined> {
        self.tile.cost(&self.tile.task(problem), self.device.machine.hardware())
    }

    fn scratch_bytes(&self, problem: &Matmul) -> usize {
        self.tile.task(problem).scratch_bytes()
    }

    fn sources(&self, problem: &Matmul) -> Vec<Source> {
        let task = self.tile.task(problem);
        let fitted = self.tile.fit(&task, self.device.machine.hardware());
        fitted.map_or(Vec::new(), |fitted| task.sources(self.tile.source(&task, fitted.split)))
    }

    fn load(&self, problem: Accepted<'_, Matmul>) -> Result<Box<dyn Launch<Matmul>>> {
        let task = self.tile.task(&problem);
        let fitted =
            self.tile.fit(&task, self.device.machine.hardware()).expect("the cost came from the same fit");
        Ok(CudaMatmulLaunch::load(&self.device, task, fitted.cover, &self.tile.source(&task, fitted.split))?)
    }
}
