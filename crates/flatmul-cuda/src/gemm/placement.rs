//! Keeps a product's blocks from piling up on some multiprocessors.
//!
//! Under dependent launch, blocks are placed while the launch before them still runs, wherever there is room. A
//! multiprocessor that it has left idle takes two blocks where the others take one, and the product then lasts as long as
//! that pair. On an H100, this costs a transformer's block a seventh of its time.
//!
//! So a block claims over half of something. Most claim shared memory. Two launches that both did so could not overlap,
//! and so a gate's wide blocks, which come between two other products in a model, claim registers instead.

use crate::Hardware;
use crate::machine::Grid;

/// `grid`, with enough shared memory that its blocks spread evenly after a launch of `before`.
pub fn spread_evenly(grid: Grid, before: Option<Grid>, hardware: &Hardware) -> Grid {
    // Each block of a like launch makes way for one. Larger clusters cannot use every multiprocessor, and need the room.
    let is_alike =
        before.is_some_and(|before| (before.blocks, before.threads) == (grid.blocks, grid.threads));
    if is_alike || grid.cluster > 2 {
        return grid;
    }
    let floor = hardware.shared_floor(grid.blocks.div_ceil(hardware.multiprocessors));
    Grid { shared_bytes: grid.shared_bytes.max(floor), ..grid }
}

/// The registers of a thread, if a multiprocessor has this many warps. Each quarter of it has 512 for each lane, and deals
/// them to its warps in eights.
pub fn registers_each(warps: usize) -> usize {
    (512 / warps.div_ceil(4) / 8 * 8).min(255)
}

/// The most warps that a multiprocessor may hold, if two blocks of `warps` are not to fit.
pub fn fewer_than_two_blocks(warps: usize) -> usize {
    (2 * warps - 1) / 4 * 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_takes_over_half_unless_the_one_before_is_like_it() {
        let grid = |blocks| Grid { blocks, threads: 288, cluster: 2, shared_bytes: 100 << 10 };
        let hardware = Hardware::h100();
        let grows =
            |before| spread_evenly(grid(112), before, &hardware).shared_bytes > hardware.shared_limit(2);
        assert_eq!(
            [Some(112), Some(128), Some(96), None].map(|blocks| grows(blocks.map(grid))),
            [false, true, true, true]
        );
    }

    #[test]
    fn claimed_registers_leave_room_for_one_block_only() {
        for warps in [9, 17] {
            let room = 4 * (512 / registers_each(fewer_than_two_blocks(warps)));
            assert!((warps..2 * warps).contains(&room), "{room} for blocks of {warps} warps");
        }
    }
}
