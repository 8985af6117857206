//! The time that a tile takes, from counts of bytes and instructions. It is not fitted to measurements.

use flatmul_core::planner::Cost;
use flatmul_core::problem::Attention;

use super::shape::Shape;
use super::spread::Spread;
use super::{Engine, Tile};
use crate::Hardware;

/// Microseconds: from a block's start to its first product, and of a fold that moves nothing.
const START: f64 = 1.2;
const FOLD: f64 = 1.5;
/// The bytes that a multiprocessor takes from the L2 in a clock.
const INTAKE: f64 = 40.0;

impl Tile {
    pub fn cost(&self, problem: &Attention, hardware: &Hardware, shape: &Shape, spread: &Spread) -> Cost {
        let (rows, seats, blocks, steps) =
            (problem.ratio() * problem.queries, spread.seats, spread.grid.blocks, spread.steps as f64);
        let waves = blocks.div_ceil(hardware.multiprocessors).max(1);

        // Clocks of one step, on a quarter of a multiprocessor, which has one warp of each 64 rows.
        let products = (2 * 16 * shape.block * (shape.head + shape.value)) as f64;
        let multiplying = match self.engine {
            Engine::Warpgroups => 4.0 * products / hardware.tensor_width(),
            Engine::Warps => 8.0 * products / hardware.tensor_width(),
            Engine::Scalars => products / 24.0,
        };
        let warps = self.rows.min(rows).div_ceil(64) as f64;
        let stage = (shape.block * problem.cache.row_bytes(problem.dtype, shape.head + shape.value)) as f64;
        let busy = (multiplying + 5.0 * shape.block as f64).max(1.2 * warps * multiplying);
        let clocks = if spread.stages > 1 { busy.max(stage / INTAKE) } else { busy + 0.5 * stage / INTAKE };

        let sums = (problem.batch * problem.kv_heads * rows * seats * problem.value_size * 4) as f64;
        let (moved, fold) = if self.walks() || spread.merges { (0.0, 0.0) } else { (2.0 * sums, FOLD) };
        let working = waves as f64 * (START + steps * clocks / hardware.megahertz);
        Cost {
            bytes: blocks as f64 * steps * stage + moved,
            operations: blocks as f64 * steps * products * (self.rows / 16) as f64,
            fill: blocks as f64 / (waves * hardware.multiprocessors) as f64,
            micros: (problem.work().bytes / hardware.bandwidth()).hypot(working)
                + fold
                + moved / hardware.bandwidth(),
        }
    }
}
