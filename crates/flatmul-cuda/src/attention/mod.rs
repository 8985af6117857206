//! The host's side of attend.cu and fold.cu. partitions.cuh fixes the order of their sums.

pub(crate) mod cache;
mod constants;
mod cost;
mod launch;
mod passes;
mod shape;
mod spread;

use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::options::PerMask;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{Attention, AttentionEdges};
use flatmul_core::{Result, declare};

use self::cache::{CACHE, STARTS};
pub use self::constants::Constants;
use self::launch::{CudaAttentionLaunch, LoadedPass};
use self::passes::{Pass, Passes};
use crate::Hardware;
use crate::machine::Reporting;
use crate::settings::{NUMBERS, PTX, Settings};

const ORDER: &str = include_str!("partitions.cuh");
const PIECES: &str = include_str!("packed.cuh");
static FOLD: [&str; 7] = [PTX, NUMBERS, CACHE, STARTS, ORDER, PIECES, include_str!("fold.cu")];
static ATTEND: [&str; 13] = [
    PTX,
    NUMBERS,
    CACHE,
    STARTS,
    ORDER,
    PIECES,
    include_str!("tile.cuh"),
    include_str!("hidden.cuh"),
    include_str!("decode.cuh"),
    include_str!("load.cuh"),
    include_str!("products.cuh"),
    include_str!("masks.cuh"),
    include_str!("attend.cu"),
];

/// partitions.cuh explains these.
const PARTITIONS: usize = 32;
const RUN: usize = 128;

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
        let forms = [
            (Warpgroups, 64),
            (Warpgroups, 128),
            (Warps, 64),
            (Warps, 16),
            (Warps, 8),
            (Scalars, 64),
            (Scalars, 16),
        ];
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
            .filter(move |tile| match tile.fold_mode {
                FoldMode::Merge => hopper && tile.can_merge(),
                _ => hopper || tile.engine != Warpgroups,
            })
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

    /// The warps that share the same rows.
    fn team(&self) -> usize {
        if self.rows == 8 { 4 } else { 1 }
    }

    /// The threads that multiply.
    fn workers(&self) -> usize {
        32 * self.team() * self.rows.div_ceil(16)
    }

    /// Whether its program can fold as a cluster, on a GPU that has clusters.
    fn can_merge(&self) -> bool {
        !self.walks() && (self.engine == Engine::Warpgroups || self.team() > 1)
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
    fn passes(&self, problem: &Attention) -> Passes {
        self.tile.passes(problem, self.device.machine.hardware()).expect("the cost came from the same passes")
    }
}

// SAFETY: the kernels check every count, start, page and parent, and the scratch holds the seats of any call.
unsafe impl Kernel<Attention> for Attend {
    fn name(&self) -> String {
        self.tile.name()
    }

    fn edges(&self, problem: &Attention) -> AttentionEdges {
        let block = shape::block(problem, self.device.machine.hardware());
        AttentionEdges { rows: self.tile.rows, block, run: RUN, partitions: PARTITIONS }
    }

    fn cost(&self, problem: &Attention) -> Result<Cost, Declined> {
        Ok(self.tile.passes(problem, self.device.machine.hardware())?.cost)
    }

    fn scratch_bytes(&self, problem: &Attention) -> usize {
        self.passes(problem).first.scratch_bytes(problem)
    }

    fn sources(&self, problem: &Attention) -> Vec<Source> {
        self.passes(problem).all().flat_map(|pass| pass.sources(problem)).collect()
    }

    fn load(&self, problem: Accepted<'_, Attention>) -> Result<Box<dyn Launch<Attention>>> {
        let machine = &self.device.machine;
        let load = |pass: Pass| {
            let sources = pass.sources(&problem);
            Ok(LoadedPass {
                pass,
                attend: machine.function(&sources[0], c"attend")?,
                fold: sources.get(1).map(|source| machine.function(source, c"fold")).transpose()?,
            })
        };
        let passes = self.passes(&problem).all().map(load).collect::<Result<_>>()?;
        Ok(Box::new(CudaAttentionLaunch { device: self.device.clone(), bounds: *problem, passes }))
    }
}

impl Pass {
    /// Those of attend.cu and, unless it walks, of fold.cu.
    fn sources(&self, problem: &Attention) -> Vec<Source> {
        let (Tile { engine, rows, .. }, walks, shape) = (self.tile, self.tile.walks(), self.shape);
        let ((bits, group), (borrowed, kept)) =
            (shape::bits_and_group(problem), shape.registers.unwrap_or((0, 0)));
        let value_type = shape::value_type(problem);
        let arrays = PerMask {
            none: MaskArray::NoArray,
            causal: MaskArray::NoArray,
            boolean: MaskArray::Boolean,
            additive: MaskArray::Additive,
            tree: MaskArray::Tree,
        };
        let order = || {
            Settings::default()
                .declare::<launch::Attention>()
                .set_type("TYPE", problem.dtype)
                .set("PARTITIONS", PARTITIONS)
                .set("RUN", RUN)
                .set("PATCH_BYTES", spread::PATCH_BYTES)
                .set("PACKED", problem.tokens.is_some())
        };
        let mut attend = order()
            .set_variant("ENGINE", engine)
            .set("ROWS", rows)
            .set("TEAM", self.tile.team())
            .set("RESIDENT", shape.resident)
            .set("MAY_MERGE", shape.may_merge)
            .set("WALK", walks)
            .set("PERSISTENT", self.is_persistent())
            .set("MOST_STAGES", spread::MOST_STAGES)
            .set("HEADER_BYTES", shape::HEADER_BYTES)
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
            .set_type("VALUE_TYPE", value_type)
            .set("LOADERS", shape.loaders);
        if engine == Engine::Warpgroups {
            attend = attend.set_wgmma("WGMMA", value_type, shape.value, 4).set_wgmma(
                "SCORE",
                problem.dtype,
                shape.block,
                1,
            );
        }
        std::iter::once(attend.over(&ATTEND)).chain((!walks).then(|| order().over(&FOLD))).collect()
    }
}
