//! The weights of the next product, as Hopper's kernels fetch them into the L2.

use flatmul_core::declare;
use flatmul_core::problem::Upcoming;

use super::layout::{Layout, tiles_of};
use super::task::Task;
use crate::Hardware;

/// The most that each multiprocessor fetches: about what memory brings in the gap between two products.
const PREFETCHED_BYTES: usize = 27 << 10;
/// A block cannot end until its fetches have started, so a product fetches at most its own bytes divided by this.
const SHARE: usize = 3;

declare! {
    /// A stream is one segment of one tile. Its first units are the first that the next product loads.
    #[derive(Clone, Copy, Default)]
    pub struct Streams {
        address: usize,
        tile_bytes: usize,
        unit_bytes: u32,
        /// In a tile.
        units: i32,
        /// The logarithm of the count of segments.
        segment_bits: i32,
        count: i32,
        /// The units that every stream has.
        depth: i32,
        /// The units that a block fetches.
        pub each: i32,
    }
}

impl Streams {
    pub fn of(Upcoming { address, weights }: &Upcoming) -> Self {
        let (layout, tiles, segments) =
            (Layout::of(&weights.packing), tiles_of(weights), weights.packing.segments);
        // Where two tiles share their scales, a unit here is only near the real one.
        let unit_bytes = layout.tile_bytes().checked_div(layout.units).unwrap_or(0) / 16 * 16;
        Self {
            address: address + tiles.start * layout.tile_bytes(),
            tile_bytes: layout.tile_bytes(),
            unit_bytes: unit_bytes as u32,
            units: layout.units as i32,
            segment_bits: segments.ilog2() as i32,
            count: (tiles.len() * segments) as i32,
            depth: (layout.units / segments) as i32,
            each: 0,
        }
    }

    pub fn share_among(&mut self, blocks: usize, bytes: usize) {
        self.each = bytes.checked_div(blocks * self.unit_bytes as usize).unwrap_or(0) as i32;
    }
}

/// What a kernel fetches whose own loads last until its end.
pub fn gap_bytes(task: &Task, hardware: &Hardware) -> usize {
    (PREFETCHED_BYTES * hardware.multiprocessors).min(task.tiles * task.layout.tile_bytes() / SHARE)
}
