//! The host's side of warpgroups.cu: Hopper's matmul.

mod constants;
mod cost;
mod fit;

use flatmul_core::Result;
use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::MatmulEdges;

pub use self::constants::Constants;
pub use self::fit::Fitted;
use super::fusion::{self, EPILOGUE, FUSED, NORM};
use super::launch::{AsTask, CudaMatmulLaunch, DECODE, PRODUCT};
use super::layout::{TILE_ROWS, UNIT_K};
use super::placement::registers_each;
use super::route::ROUTES;
use super::task::Task;
use crate::layers::inline::ARITHMETIC;
use crate::machine::Reporting;
use crate::settings::{NUMBERS, PTX};

static FILES: [&str; 10] = [
    PTX,
    NUMBERS,
    DECODE,
    ROUTES,
    PRODUCT,
    ARITHMETIC,
    FUSED,
    NORM,
    EPILOGUE,
    include_str!("../warpgroups.cu"),
];

/// The groups, K slices and `walks` of the listed tiles.
const FORMS: [(usize, usize, bool); 7] =
    [(1, 1, false), (1, 2, false), (2, 1, false), (3, 1, false), (1, 1, true), (2, 1, true), (3, 1, true)];

/// The choices that make a kernel. warpgroups.cu explains the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub tokens: usize,
    pub groups: usize,
    pub k_slices: usize,
    /// Whether a block walks every segment of K. Otherwise a cluster has one K slice for each.
    pub walks: bool,
}

impl Tile {
    /// Every step of the matrix instruction up to 128 rows has its own tiles, which keeps the cost flat.
    pub fn all() -> impl Iterator<Item = Self> {
        let tiles = |tokens| FORMS.map(|(groups, k_slices, walks)| Self { tokens, groups, k_slices, walks });
        // A third group pays by sharing x, of which few rows have too little.
        (8..=128).step_by(8).flat_map(tiles).filter(|tile| tile.groups < 3 || tile.tokens >= 32)
    }

    /// Those, and the tiles that only a fused product has.
    pub fn all_fused() -> impl Iterator<Item = Self> {
        let wide = |tokens| Self { tokens, groups: 4, k_slices: 1, walks: true };
        Self::all().chain((8..=64).step_by(8).map(wide))
    }

    /// Its place in [`FORMS`]. Four groups count as three, and any other unlisted tile as the first.
    fn form(&self) -> usize {
        FORMS.iter().position(|&form| form == (self.groups.min(3), self.k_slices, self.walks)).unwrap_or(0)
    }

    fn workers(&self) -> usize {
        self.groups * self.k_slices
    }

    pub fn source(&self, task: &Task, fitted: &Fitted) -> Source {
        let source = task
            .settings(self.tokens)
            .set("GROUPS", self.groups)
            .set("K_SLICES", self.k_slices)
            .set("CLUSTER", fitted.cover.place.cluster)
            .set("STAGES", fitted.stages)
            .set("STEPS", fitted.steps)
            .set("BLOCKS", fitted.resident)
            .set("CLAIMING_WARPS", fitted.claims_for.unwrap_or(0))
            .set("CLAIMED", fitted.claims_for.map_or(0, registers_each))
            .set("BORROWED", fitted.borrowed)
            .set("KEPT", fit::KEPT_REGISTERS)
            .set("BARRIER_BYTES", fit::BARRIER_BYTES)
            .set("PARCEL_BYTES", fit::PARCEL_BYTES)
            .set_wgmma("WGMMA", task.arithmetic.operand, self.tokens, 4)
            .over(&FILES);
        Source { generated: fusion::generated(&task.fusion), ..source }
    }
}

pub struct Warpgroups {
    pub device: Reporting,
    pub tile: Tile,
}

// SAFETY: the kernels guard their tails and check every id, and the scratch holds a staged x with its routes.
unsafe impl<P: AsTask> Kernel<P> for Warpgroups {
    fn name(&self) -> String {
        let Tile { tokens, groups, k_slices, walks } = self.tile;
        let order = if walks { "walk".into() } else { format!("split{k_slices}") };
        format!("wgmma-m{tokens}-n{}-{order}", groups * TILE_ROWS)
    }

    fn edges(&self, _problem: &P) -> MatmulEdges {
        MatmulEdges { m: self.tile.tokens, n: self.tile.groups * TILE_ROWS, k: UNIT_K }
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
