//! The attention kernels: which problems each takes, and at what cost.

mod cache;
mod launch;

use flatmul_core::backend::{Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Attention, AttentionEdges};
use flatmul_core::{Precision, Result};

pub use self::cache::{CACHE, cache_bindings, cache_parameters, plane_bindings};
use self::launch::{Ready, Tiling};
use crate::Matrices;
use crate::backend::Target;
use crate::shader::{NUMBERS, Settings, kind};

const SHARED: &str = include_str!("lanes.wgsl");
const SIGHT: &str = include_str!("sight.wgsl");
const ATTEND: &str = include_str!("attend.wgsl");

static MATRIX: [&str; 6] = [NUMBERS, SHARED, CACHE, SIGHT, ATTEND, include_str!("matrix.wgsl")];
static PLAIN: [&str; 6] = [NUMBERS, SHARED, CACHE, SIGHT, ATTEND, include_str!("plain.wgsl")];
static FOLD: [&str; 3] = [NUMBERS, SHARED, include_str!("fold.wgsl")];

/// As in lanes.wgsl and attend.wgsl.
const LANES: usize = 64;
const RUN: usize = 128;
const BLOCK: usize = 32;
const PARTS: usize = 8;

const FEWEST_ROWS: usize = 16;

pub fn kernels(target: &Target) -> Vec<Box<dyn Kernel<Attention>>> {
    let tiles =
        target.hardware.matrices.into_iter().flat_map(|own| [FEWEST_ROWS, 32].map(|rows| (Some(own), rows)));
    let kernel = |(matrices, rows)| Box::new(Attend { target: target.clone(), matrices, rows }) as _;
    tiles.chain([(None, FEWEST_ROWS)]).map(kernel).collect()
}

struct Attend {
    target: Target,
    matrices: Option<Matrices>,
    /// In a tile.
    rows: usize,
}

/// The heads of keys and of values, as matrix.wgsl pads them.
fn widths(problem: &Attention) -> [usize; 2] {
    [problem.head_size, problem.value_size].map(|size| size.next_multiple_of(4 * PARTS))
}

/// The workgroup's memory under matrix.wgsl.
fn shared_bytes(problem: &Attention, rows: usize) -> usize {
    let [keys, values] = widths(problem);
    let row = 2 * (keys + 8) + 2 * (BLOCK + 8) + 4 * (values + 4) + 16 * PARTS;
    rows * row + BLOCK * (2 * (keys.max(values) + 8) + 12)
}

impl Kernel<Attention> for Attend {
    fn name(&self) -> String {
        format!("attend-{}-q{}", if self.matrices.is_some() { "matrix" } else { "plain" }, self.rows)
    }

    fn edges(&self, _problem: &Attention) -> AttentionEdges {
        AttentionEdges { rows: self.rows, block: BLOCK, run: RUN, lanes: LANES }
    }

    fn cost(&self, problem: &Attention) -> Result<Cost, Declined> {
        // The arithmetic follows from the heads and the precision, and never from the counts.
        let (hardware, rounds) = (&self.target.hardware, problem.precision != Precision::Exact);
        let fits = |rows| shared_bytes(problem, rows) <= hardware.shared_bytes;
        if self.matrices.is_some() {
            require(rounds, "f16 operands are not exact")?;
            require(fits(self.rows), "its heads exceed a workgroup's memory")?;
        } else {
            require(
                !(hardware.matrices.is_some() && rounds && fits(FEWEST_ROWS)),
                "cooperative matrices give this precision",
            )?;
        }
        let (rates, tiling, width) =
            (hardware.rates(), Tiling::new(problem, self.rows), widths(problem).iter().sum::<usize>());
        let (planes, keys) =
            ((problem.batch * problem.kv_heads).max(1) as f64, tiling.span.next_multiple_of(BLOCK) as f64);
        let visits = planes * tiling.tiles as f64 * keys;
        let products = visits * (self.rows * width) as f64;
        // For each key: loading and converting it, a score for each row, and the row's share of rescaling its sums.
        let instructions = visits * (6 * width + self.rows * (40 + 5 * problem.value_size / BLOCK)) as f64;
        let multiplying = if self.matrices.is_some() { rates.products } else { rates.instructions / 2.0 };
        let arithmetic = instructions / rates.instructions + products / multiplying;
        let bytes = problem.work().bytes + 2.0 * planes * (tiling.tiles * tiling.tile_bytes) as f64;
        let fill = rates.fill(planes * tiling.turns as f64);
        let micros = 2.0 * rates.dispatch_micros + (bytes / rates.bytes).hypot(arithmetic) / fill;
        Ok(Cost { bytes, operations: 2.0 * products, fill, micros })
    }

    fn scratch_bytes(&self, problem: &Attention) -> usize {
        let Tiling { tiles, tile_bytes, .. } = Tiling::new(problem, self.rows);
        let all = (problem.batch * problem.kv_heads * tiles).saturating_mul(tile_bytes);
        all.min(self.target.hardware.pass_bytes()).max(tile_bytes)
    }

    fn sources(&self, problem: &Attention) -> Vec<Source> {
        let (settings, [keys, values]) = (Settings::on(&self.target.hardware), widths(problem));
        let (settings, values, files) = match self.matrices {
            Some(matrices) => {
                let settings = settings.with_matrices(matrices, PARTS * self.rows);
                (settings.set("WIDTH_0", keys).set("WIDTH_1", values), values, &MATRIX)
            }
            None => (settings, values.next_multiple_of(8 * PARTS), &PLAIN),
        };
        let settings =
            settings.set("ROWS", self.rows).set("QUADS", values / 4 / PARTS).set("TYPE", kind(problem.dtype));
        let (bits, _) = problem.cache.bits_and_group().unwrap_or_default();
        vec![settings.set("BITS", bits).over(files), Settings::default().over(&FOLD)]
    }

    fn load(&self, problem: Accepted<'_, Attention>) -> Result<Box<dyn Launch<Attention>>> {
        let (gpu, sources) = (self.target.gpu()?, self.sources(&problem));
        Ok(Box::new(Ready {
            gpu: gpu.clone(),
            attend: gpu.program(&sources[0])?,
            fold: gpu.program(&sources[1])?,
            problem: *problem,
            rows: self.rows,
            has_matrices: self.matrices.is_some(),
            scratch_bytes: self.scratch_bytes(&problem),
        }))
    }
}
