//! `y = x · Wᵀ + bias`.
//!
//! Every kernel sums each segment of K from zero, 16 columns at a time, and adds the segments in order.

mod arithmetic;
pub mod launch;
pub(crate) mod layout;
pub mod warpgroups;
mod warps;

use std::sync::Arc;

use flatmul_core::Encoding;
use flatmul_core::backend::Kernel;
use flatmul_core::problem::Matmul;

pub use self::layout::Layout;
use self::layout::{TILE_ROWS, UNIT_K};
use crate::{Hardware, Machine};

pub(crate) fn kernels(machine: &Arc<dyn Machine>) -> Vec<Box<dyn Kernel<Matmul>>> {
    let mut kernels: Vec<Box<dyn Kernel<Matmul>>> = Vec::new();
    if machine.hardware().is_hopper() {
        for tile in warpgroups::Tile::all() {
            kernels.push(Box::new(warpgroups::Warpgroups { machine: machine.clone(), tile }));
        }
    }
    for tile in warps::Tile::all() {
        kernels.push(Box::new(warps::Warps { machine: machine.clone(), tile }));
    }
    kernels
}

/// How many segments K is cut into.
pub(crate) fn segments(hardware: &Hardware, _encoding: Encoding, rows: usize, columns: usize) -> usize {
    let (tiles, units) = (rows.div_ceil(TILE_ROWS), columns.div_ceil(UNIT_K));
    [8, 4, 2].into_iter().find(|s| tiles * s <= 2 * hardware.multiprocessors && units >= 2 * s).unwrap_or(1)
}
