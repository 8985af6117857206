//! The time that a tile takes: a start, a rounded maximum of reading and of its steps, and the folding of its
//! partitions.
//!
//! By timestamps on an H100, a step over 128 keys takes 1.3 us with one warpgroup and 1.8 with two. A block starts in
//! 1 us, and stores a partition of 128 rows in 1.4.

use flatmul_core::Mask;
use flatmul_core::planner::{Cost, Declined, require};
use flatmul_core::problem::Attention;

use super::passes::{Lengths, Pass};
use super::spread::{BAND, Positions, Spread, bands};
use super::{Constants, Engine, FoldMode, Tile};
use crate::Hardware;
use crate::hardware::soft_max;

/// What it takes a block to find its packed tile: a load from the L2, and a scan. It is estimated, and not fitted.
const FINDING_MICROS: f64 = 0.6;

impl Tile {
    /// Of one launch that takes every sequence.
    pub fn cost(&self, problem: &Attention, hardware: &Hardware, c: &Constants) -> Result<Cost, Declined> {
        Pass { tile: *self, shape: self.shape(problem, hardware)?, lengths: Lengths::ANY }
            .cost(problem, hardware, c)
    }
}

/// Two pieces of work, one after the other.
pub fn in_turn(a: Cost, b: Cost) -> Cost {
    let micros = a.micros + b.micros;
    let fill = (a.fill * a.micros + b.fill * b.micros) / micros;
    Cost { bytes: a.bytes + b.bytes, operations: a.operations + b.operations, fill, micros }
}

/// A walk, and the short sequences that start beside it under dependent launch. The host does not know their key counts,
/// so the walk is not relied on to hide any of their time: they only take the multiprocessors that it leaves.
pub fn side_by_side(walk: Cost, short: Cost) -> Cost {
    Cost { micros: walk.micros.max(short.micros + walk.fill * walk.micros), ..in_turn(walk, short) }
}

impl Pass {
    /// Packed queries are taken to be the usual mix, and idle blocks to cost nothing. Its parts count one after the
    /// other: the host does not know their key counts, so it cannot rely on a prompt to hide the single tokens' time.
    pub fn cost(&self, problem: &Attention, hardware: &Hardware, c: &Constants) -> Result<Cost, Declined> {
        let spread = self.spread(problem, hardware, Positions::FromZero);
        require(
            spread.merges == (self.tile.fold_mode == FoldMode::Merge),
            "its partitions do not fit one wave of clusters",
        )?;
        let starts = if self.tile.team() > 1 { c.team_start } else { c.start };
        let start = starts[self.tile.fold_mode as usize] + problem.tokens.map_or(0.0, |_| FINDING_MICROS);
        let parts =
            self.lengths.expected(problem).map(|part| self.cost_once_started(&part, hardware, &spread, c));
        let all =
            parts.reduce(in_turn).unwrap_or(Cost { bytes: 0.0, operations: 0.0, fill: 0.0, micros: 0.0 });
        Ok(Cost { micros: start + all.micros, ..all })
    }

    /// Of the padded `problem`, whose rows are spread as `spread` says.
    fn cost_once_started(
        &self,
        problem: &Attention,
        hardware: &Hardware,
        spread: &Spread,
        c: &Constants,
    ) -> Cost {
        let (Self { tile, shape, .. }, &Spread { seats, takers, steps, .. }) = (self, spread);
        let tile_rows = spread.tile_rows.min((problem.ratio() * problem.queries).next_multiple_of(BAND));
        let tiles = problem.most_tiles(tile_rows);
        let blocks = problem.kv_heads * shape.slices * tiles * takers;
        let places = hardware.multiprocessors * spread.resident;
        let (waves, all_steps) = (blocks.div_ceil(places).max(1), (blocks * steps) as f64);

        let fill = blocks as f64 / (waves * places) as f64;
        // In units of 64 rows of 128 columns.
        let sums = (tile_rows * shape.value) as f64 / 8192.0;
        let ending = sums
            * match tile.fold_mode {
                FoldMode::Split => c.leaving * seats.div_ceil(takers) as f64,
                FoldMode::Merge => c.sending + c.exchanging * fill + c.merging / seats as f64,
                FoldMode::Walk => c.writing,
            };
        let stepping = steps as f64 * self.step_micros(problem, hardware, spread, tile_rows, c);
        let loaded = all_steps
            * (shape.block * problem.cache.row_bytes(problem.dtype, shape.head + shape.value)) as f64;
        let reading = (c.reading * problem.work().bytes + c.loading * loaded) / hardware.bandwidth();
        let working = soft_max(
            c.corner,
            &[reading, waves as f64 * stepping + (waves - 1) as f64 * (c.restart + ending)],
        );

        let patches = if tile.fold_mode == FoldMode::Split { bands(problem) * shape.patches() } else { 0 };
        let left = (patches * seats * super::spread::PATCH_BYTES) as f64;
        // Blocks of 128 rows leave no registers for those of the fold, which must wait unless there is room elsewhere.
        let crowding =
            if tile.rows > 64 { c.crowding * soft_max(-3.0, &[1.0, patches as f64 / c.crowd]) } else { 0.0 };
        let folding = if patches > 0 {
            crowding + c.patch * patches as f64 + c.folding * left / hardware.bandwidth()
        } else {
            0.0
        };
        let rereading = if tiles > problem.batch { c.rereading * (steps as f64).min(4.0) } else { 0.0 };
        Cost {
            bytes: loaded + 2.0 * left,
            operations: all_steps * (2 * tile.rows * shape.block * (shape.head + shape.value)) as f64,
            fill,
            micros: rereading + working + ending + folding,
        }
    }

    fn step_micros(
        &self,
        problem: &Attention,
        hardware: &Hardware,
        spread: &Spread,
        rows: usize,
        c: &Constants,
    ) -> f64 {
        let Self { tile, shape, .. } = self;
        let (keys, width) = (shape.block as f64 / 128.0, (shape.head + shape.value) as f64 / 256.0);
        let slowdown = match tile.engine {
            Engine::Warpgroups => 1.0,
            Engine::Warps => c.warps * 4096.0 / hardware.tensor_width(),
            // Not fitted: it counts the multiply-adds.
            Engine::Scalars => 25.0,
        };
        let pair = usize::from(rows > 64);
        let array = if matches!(problem.mask, Mask::Boolean | Mask::Additive) { c.array } else { 0.0 };
        let multiplying = match tile.team() {
            1 => c.softmax[pair] + array + slowdown * c.products[pair] * width,
            _ => c.team_step * width + array / 2.0,
        };
        let decoding =
            problem.cache.format.map_or(0.0, |_| c.decoding[usize::from(problem.cache.is_fp8())] * width);
        let exposed = if spread.stages < spread.steps.min(2) { 1.5 } else { 1.0 };
        let spare = if tile.rows > 64 && pair == 0 { c.half_empty } else { 1.0 };
        keys * exposed * spare * soft_max(c.corner, &[multiplying, decoding]) / hardware.megahertz
    }
}

#[cfg(test)]
mod tests {
    use flatmul_core::DType;

    use super::*;

    /// The planner's tile and its time.
    fn pick(problem: Attention) -> (Tile, f64) {
        let hardware = Hardware::h100();
        let offers = Tile::all(&hardware)
            .filter_map(|tile| Some((tile, tile.cost(&problem, &hardware, &Constants::H100).ok()?.micros)));
        offers.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
    }

    #[test]
    fn short_caches_merge_long_ones_split_and_prompts_walk() {
        let fold_mode = |kv_heads, queries, keys| {
            pick(Attention { queries, keys, ..Attention::plain(DType::BF16, 32, kv_heads, 128) }).0.fold_mode
        };
        assert_eq!(
            [fold_mode(8, 1, 1024), fold_mode(8, 1, 16384), fold_mode(8, 2048, 2048)],
            [FoldMode::Merge, FoldMode::Split, FoldMode::Walk]
        );
        // Eight clusters of ten blocks take two waves, unless their tiles are so short that two share a multiprocessor.
        assert_eq!(
            [fold_mode(4, 4, 1280), fold_mode(8, 4, 1280), fold_mode(8, 1, 1280)],
            [FoldMode::Merge, FoldMode::Split, FoldMode::Merge]
        );
    }

    #[test]
    fn tiles_of_eight_rows_give_way_before_their_clusters_take_two_waves() {
        let rows = |queries, keys| {
            pick(Attention { queries, keys, ..Attention::plain(DType::BF16, 24, 4, 128) }).0.rows
        };
        assert_eq!([rows(4, 1024), rows(9, 1024), rows(2, 2048), rows(4, 2048)], [8, 64, 8, 64]);
    }
}
