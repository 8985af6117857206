//! How one call's rows and partitions are spread over blocks.

use flatmul_core::problem::{Attention, Sequences};

use super::passes::Pass;
use super::shape::Shape;
use super::{FoldMode, PARTITIONS, RUN};
use crate::Hardware;
use crate::machine::Grid;

/// The partitions that keys are dealt to at a time.
const ROUND: usize = PARTITIONS / 2;
pub const MOST_STAGES: usize = 4;
/// launch.rs explains bands and patches.
pub const BAND: usize = 8;
pub const PATCH_BYTES: usize = 512;
pub const BAND_WEIGHT_BYTES: usize = 64;
/// Starting and ending a block takes about as long as this many steps.
const START_STEPS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub seats: usize,
    /// The blocks that share out a tile's seats.
    pub takers: usize,
    /// Of the longest sequence.
    pub tiles: usize,
    pub tile_rows: usize,
    /// The most steps of keys that a block takes.
    pub steps: usize,
    pub stages: usize,
    /// The blocks that share a multiprocessor.
    pub resident: usize,
    pub merges: bool,
    pub grid: Grid,
}

/// Of all sequences and KV heads.
pub fn bands(problem: &Attention) -> usize {
    problem.kv_heads * problem.most_tiles(BAND)
}

/// What the host knows of where the keys lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Positions {
    Anywhere,
    /// Sequences start at position 0.
    FromZero,
    /// They also have all the problem's keys and queries.
    Known,
}

impl Positions {
    pub fn of(sequences: &Sequences) -> Self {
        match (
            sequences.first_positions,
            sequences.key_counts.or(sequences.query_counts).or(sequences.query_starts),
        ) {
            (Some(_), _) => Self::Anywhere,
            (None, Some(_)) => Self::FromZero,
            (None, None) => Self::Known,
        }
    }
}

/// The most runs that a tile's keys can lie in.
fn runs(problem: &Attention, tile_rows: usize, positions: Positions) -> usize {
    let span = problem.span((tile_rows.div_ceil(problem.ratio()) + 1).min(problem.queries));
    let unseen =
        problem.window.map_or(0, |window| (problem.keys + 1).saturating_sub(problem.queries + window));
    let all = match positions {
        Positions::Anywhere => usize::MAX,
        Positions::FromZero => problem.keys.div_ceil(RUN),
        Positions::Known => problem.keys.div_ceil(RUN) - unseen / RUN,
    };
    (span.saturating_sub(1).div_ceil(RUN) + 1).min(all).max(1)
}

/// The most partitions that those runs can go to.
pub fn seats(problem: &Attention, tile_rows: usize, positions: Positions) -> usize {
    let opened = match positions {
        Positions::Anywhere => PARTITIONS,
        _ => problem.keys.div_ceil(RUN).saturating_sub(ROUND).clamp(ROUND, PARTITIONS),
    };
    runs(problem, tile_rows, positions).min(opened)
}

impl Pass {
    pub(super) fn spread(&self, whole: &Attention, hardware: &Hardware, positions: Positions) -> Spread {
        let (Self { tile, shape, lengths }, problem) = (self, &self.lengths.narrow(whole));
        let (rows, runs) = (problem.ratio() * problem.queries, runs(problem, tile.rows, positions));
        let (seats, own_runs) = match tile.fold_mode {
            FoldMode::Walk => (1, runs),
            _ => (
                seats(problem, tile.rows, positions),
                runs / (4 * ROUND) * 2 + (runs % (4 * ROUND)).div_ceil(ROUND).min(2),
            ),
        };
        // A launch of one block is no cluster.
        let seats = if tile.fold_mode == FoldMode::Merge { seats.max(2) } else { seats };
        // Merging takes as long as a tile is tall, so a tall one is halved if there is room.
        let across = problem.batch * problem.kv_heads * shape.slices;
        let halves =
            tile.fold_mode == FoldMode::Merge && rows > 40 && 2 * across <= hardware.resident_clusters(seats);
        // Even tiles keep step, so that the L2 still holds the keys that the first of them read.
        // Tiles that drift apart cost 10% at 65,536 keys on an H100, as if each read them from memory.
        let even = rows.div_ceil(rows.div_ceil(tile.rows).max(1 + usize::from(halves)));
        let tile_rows = if tile.walks() { tile.rows.min(rows) } else { even }.max(1).next_multiple_of(BAND);
        let tiles = rows.div_ceil(tile_rows);

        let room = |resident| hardware.shared_limit(resident).saturating_sub(shape.fixed_bytes);
        let parcels = (tile_rows / BAND * shape.value / 16).next_multiple_of(seats) * PATCH_BYTES
            + tile_rows.div_ceil(2 * BAND) * seats * 2 * BAND_WEIGHT_BYTES;
        // A packed launch has blocks for any mix, and one at least, which clears the rows that nobody owns.
        let columns = problem.kv_heads * shape.slices * problem.most_tiles(tile_rows).max(1);
        let busy_tiles: usize = lengths.expected(whole).map(|part| part.most_tiles(tile_rows)).sum();
        let busy_columns = problem.kv_heads * shape.slices * busy_tiles.max(1);
        let most_resident =
            |parcels| (1..=shape.resident).rfind(|&resident| parcels + shape.stage_bytes <= room(resident));
        // By timings on an H200, a second block on each multiprocessor makes room for half as many clusters again.
        let in_one_wave = |resident: usize| (resident + 1) * hardware.resident_clusters(seats) / 2;
        let merges = tile.fold_mode == FoldMode::Merge
            && seats <= hardware.largest_cluster()
            && most_resident(parcels).is_some_and(|most| columns <= in_one_wave(most));
        let parcels = if merges { parcels } else { 0 };
        let partition_steps = (own_runs * RUN).div_ceil(shape.block);
        let time = |takers: &usize| {
            (busy_columns * takers).div_ceil(hardware.multiprocessors)
                * (START_STEPS + seats.div_ceil(*takers) * partition_steps)
        };
        // Of counts that tie, the largest has the fewest blocks that take the most seats.
        let takers = (1..=seats).rev().min_by_key(time).filter(|_| !merges).unwrap_or(seats);
        let waves = match merges {
            true => columns.div_ceil(hardware.resident_clusters(seats)),
            false => (busy_columns * takers).div_ceil(hardware.multiprocessors),
        };
        let resident = waves.clamp(1, most_resident(parcels).unwrap_or(1));
        let steps = seats.div_ceil(takers) * partition_steps;
        // A split leaves room for the blocks of its fold, unless its registers leave none.
        let wanted = if tile.walks() || tile.rows > 64 { 3 } else { (128 << 10) / shape.stage_bytes }
            .clamp(2, MOST_STAGES);
        let stages = wanted.min(steps).min((room(resident) - parcels) / shape.stage_bytes);
        // A persistent grid has a block for each tile of one long prompt, or else for each multiprocessor.
        let most_blocks = match problem.tokens.filter(|_| self.is_persistent()) {
            Some(tokens) => {
                (problem.kv_heads * shape.slices * (tokens * problem.ratio()).div_ceil(tile_rows))
                    .max(hardware.multiprocessors)
            }
            None => usize::MAX,
        };
        let grid = Grid {
            blocks: (columns * takers).min(most_blocks),
            threads: shape.loaders + tile.workers(),
            cluster: if merges { seats } else { 1 },
            shared_bytes: shape.fixed_bytes + stages * shape.stage_bytes + parcels,
        };
        Spread { seats, takers, tiles, tile_rows, steps, stages, resident, merges, grid }
    }
}

impl Spread {
    /// The first multiprocessors to fall idle would take all blocks, so these ask for more shared memory than they use.
    pub fn fold_grid(&self, problem: &Attention, hardware: &Hardware, shape: &Shape) -> Grid {
        let blocks = bands(problem) * shape.patches();
        let most = 2 * blocks.div_ceil(hardware.multiprocessors) + 1;
        let shared_bytes = (self.seats * (PATCH_BYTES + BAND_WEIGHT_BYTES)).max(hardware.shared_floor(most));
        Grid { blocks, threads: 32, cluster: 1, shared_bytes }
    }
}
