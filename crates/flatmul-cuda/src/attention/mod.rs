//! The host's side of attend.cu and fold.cu. partitions.cuh fixes the order of their sums.

pub(crate) mod cache;
mod constants;
mod cost;
mod launch;
mod shape;
mod spread;

use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::options::PerMask;
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Attention, AttentionEdges};
use flatmul_core::{Result, declare};

use self::cache::CACHE;
pub use self::constants::Constants;
use self::launch::{CudaAttentionLaunch, seat_bytes};
use self::shape::Shape;
use self::spread::Positions;
use crate::Hardware;
use crate::machine::Reporting;
use crate::settings::{NUMBERS, PTX, Settings};

const ORDER: &str = include_str!("partitions.cuh");
static FOLD: [&str; 5] = [PTX, NUMBERS, CACHE, ORDER, include_str!("fold.cu")];
static ATTEND: [&str; 10] = [
    PTX,
    NUMBERS,
    CACHE,
    ORDER,
    include_str!("tile.cuh"),
    include_str!("hidden.cuh"),
    include_str!("load.cuh"),
    include_str!("products.cuh"),
    include_str!("masks.cuh"),
    include_str!("attend.cu"),
];

/// As in partitions.cuh.
const PARTITIONS: usize = 32;
const RUN: usize = 128;
const MAX_SCRATCH_BYTES: usize = 128 << 20;

declare! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    enum Engine {
        Warpgroups,
        Warps,
        Scalars,
    }

    /// The kind of the mask's array.
    #[derive(Clone, Copy, Debug)]
    enum MaskArray {
        NoArray,
        Boolean,
        Additive,
        Tree,
    }
}

/// The choices that make a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    engine: Engine,
    rows: usize,
    fold_mode: FoldMode,
}

/// How the partitions are shared out and folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FoldMode {
    /// Each partition has its own block, and a second launch folds them.
    Split,
    /// The same program, whose blocks fold as a cluster. A call with too many seats or tiles for that splits.
    Merge,
    /// A block takes every partition in turn.
    Walk,
}

impl Tile {
    pub fn all(hardware: &Hardware) -> impl Iterator<Item = Self> + use<> {
        use Engine::*;
        // Tiles of 192 rows would spare 43 to 48 queries of 6 heads a third tile, but their kernel spills registers.
        // The tiles of 16 rows are for heads so wide that 64 queries do not fit in shared memory.
        let forms =
            [(Warpgroups, 64), (Warpgroups, 128), (Warps, 64), (Warps, 16), (Scalars, 64), (Scalars, 16)];
        let hopper = hardware.is_hopper();
        forms
            .into_iter()
            .flat_map(|(engine, rows)| {
                [FoldMode::Split, FoldMode::Merge, FoldMode::Walk].map(|fold_mode| Tile {
                    engine,
                    rows,
                    fold_mode,
                })
            })
            .filter(
                move |tile| {
                    if tile.engine == Warpgroups { hopper } else { tile.fold_mode != FoldMode::Merge }
                },
            )
    }

    pub fn name(&self) -> String {
        let (engine, fold_mode) = (
            ["wgmma", "mma", "fma"][self.engine as usize],
            ["split", "merge", "walk"][self.fold_mode as usize],
        );
        format!("attend-{engine}-q{}-{fold_mode}", self.rows)
    }

    fn walks(&self) -> bool {
        self.fold_mode == FoldMode::Walk
    }
}

pub(crate) fn kernels(device: &Reporting) -> Vec<Box<dyn Kernel<Attention>>> {
    Tile::all(device.machine.hardware())
        .map(|tile| Box::new(Attend { device: device.clone(), tile }) as _)
        .collect()
}

struct Attend {
    device: Reporting,
    tile: Tile,
}

impl Attend {
    /// For a problem that it accepts.
    fn shape(&self, problem: &Attention) -> Shape {
        self.tile.shape(problem, self.device.machine.hardware()).expect("the cost came from the same shape")
    }
}

// SAFETY: the kernels check every count, page and parent, and the scratch holds the seats of any call.
unsafe impl Kernel<Attention> for Attend {
    fn name(&self) -> String {
        self.tile.name()
    }

    fn edges(&self, problem: &Attention) -> AttentionEdges {
        let block = shape::block(problem, self.device.machine.hardware());
        AttentionEdges { rows: self.tile.rows, block, run: RUN, partitions: PARTITIONS }
    }

    fn cost(&self, problem: &Attention) -> Result<Cost, Declined> {
        require(problem.tokens.is_none(), "it takes no packed queries")?;
        let cost = self.tile.cost(problem, self.device.machine.hardware(), &Constants::H100)?;
        require(
            self.scratch_bytes(problem) <= MAX_SCRATCH_BYTES,
            "its partitions' sums would take over 128 MiB",
        )?;
        Ok(cost)
    }

    fn scratch_bytes(&self, problem: &Attention) -> usize {
        let seats = if self.tile.walks() {
            0
        } else {
            spread::seats(problem, self.tile.rows, Positions::Anywhere).max(2)
        };
        seat_bytes(problem, &self.shape(problem), seats).iter().sum()
    }

    fn sources(&self, problem: &Attention) -> Vec<Source> {
        let (Tile { engine, rows, .. }, walks, shape) = (self.tile, self.tile.walks(), self.shape(problem));
        let ((bits, group), (borrowed, kept)) =
            (problem.cache.bits_and_group().unwrap_or((0, 0)), shape.registers.unwrap_or((0, 0)));
        let arrays = PerMask {
            none: MaskArray::NoArray,
            causal: MaskArray::NoArray,
            boolean: MaskArray::Boolean,
            additive: MaskArray::Additive,
            tree: MaskArray::Tree,
        };
        let order = || {
            Settings::default().declare::<launch::Attention>().set_type("TYPE", problem.dtype).set("RUN", RUN)
        };
        let mut attend = order()
            .set_variant("ENGINE", engine)
            .set("ROWS", rows)
            .set("WALK", walks)
            .set("RAW_STAGES", shape.raw_stages)
            .set("BLOCK", shape.block)
            .set("HEAD", shape.head)
            .set("VALUE", shape.value)
            .set_variant("MASK", arrays.choose(problem.mask))
            .set("CAPPED", problem.capped)
            .set("BITS", bits)
            .set("GROUP", group)
            .set("BORROWED", borrowed)
            .set("KEPT", kept)
            .set("LOADERS", shape.loaders);
        if engine == Engine::Warpgroups {
            attend = attend.set_wgmma("WGMMA", problem.dtype, shape.value, 4).set_wgmma(
                "SCORE",
                problem.dtype,
                shape.block,
                1,
            );
        }
        std::iter::once(attend.over(&ATTEND)).chain((!walks).then(|| order().over(&FOLD))).collect()
    }

    fn load(&self, problem: Accepted<'_, Attention>) -> Result<Box<dyn Launch<Attention>>> {
        let (sources, machine) = (self.sources(&problem), &self.device.machine);
        Ok(Box::new(CudaAttentionLaunch {
            device: self.device.clone(),
            tile: self.tile,
            shape: self.shape(&problem),
            bounds: *problem,
            attend: machine.function(&sources[0], c"attend")?,
            fold: sources.get(1).map(|source| machine.function(source, c"fold")).transpose()?,
        }))
    }
}
