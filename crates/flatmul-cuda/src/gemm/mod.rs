//! `y = x · Wᵀ + bias`.
//!
//! Every kernel sums each segment of K from zero, 16 columns at a time, and adds the segments in order.
//! Giving the segments to different blocks is therefore a split-K that changes no bit.

mod arithmetic;
pub mod bands;
mod fusion;
pub mod gather;
pub mod launch;
pub(crate) mod layout;
mod placement;
mod route;
pub mod task;
mod upcoming;
pub mod warpgroups;
pub mod warps;

use flatmul_core::backend::Kernel;
use flatmul_core::packing::{Magnitudes, Part};
use flatmul_core::problem::{Fused, Matmul};
use flatmul_core::{DType, Encoding, Packing};

pub(crate) use self::arithmetic::Arithmetic;
use self::launch::AsTask;
pub use self::layout::Layout;
use self::task::Task;
use crate::Hardware;
use crate::machine::Reporting;

pub(crate) fn kernels(device: &Reporting) -> Vec<Box<dyn Kernel<Matmul>>> {
    let warps = warps::Tile::all().map(|tile| Box::new(warps::Warps { device: device.clone(), tile }) as _);
    of_hopper(device, warpgroups::Tile::all()).chain(warps).collect()
}

pub(crate) fn fused_kernels(device: &Reporting) -> Vec<Box<dyn Kernel<Fused>>> {
    of_hopper(device, warpgroups::Tile::all_fused()).collect()
}

/// On Hopper, these tiles of its main kernel and then the bands.
fn of_hopper<P: AsTask>(
    device: &Reporting,
    tiles: impl Iterator<Item = warpgroups::Tile>,
) -> impl Iterator<Item = Box<dyn Kernel<P>>> {
    let tiles = tiles.map(|tile| Box::new(warpgroups::Warpgroups { device: device.clone(), tile }) as _);
    let bands = bands::Tile::all().map(|tile| Box::new(bands::Bands { device: device.clone(), tile }) as _);
    tiles.chain(bands).filter(|_| device.machine.hardware().is_hopper())
}

/// The predicted time of the fastest kernel for a trained layer, or infinity if none takes it.
fn least_micros(hardware: &Hardware, packing: Packing, rows: usize) -> f64 {
    let dtype = if packing.encoding.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
    let weights = Part::whole(packing);
    let task = Task::new(&Matmul::plain(weights, rows, dtype));
    let bands = bands::Tile::all().map(|tile| tile.cost(&task, hardware));
    let hopper = warpgroups::Tile::all()
        .map(|tile| tile.cost(&task, hardware))
        .chain(bands)
        .filter(|_| hardware.is_hopper());
    let costs = hopper.chain(warps::Tile::all().map(|tile| tile.cost(&task, hardware)));
    costs.flatten().map(|cost| cost.micros).fold(f64::INFINITY, f64::min)
}

/// How many segments K is cut into. One count must serve every batch, so it is the one with the least
/// predicted time over a range of them.
pub(crate) fn segments(hardware: &Hardware, encoding: Encoding, rows: usize, columns: usize) -> usize {
    /// What twice the segments must gain: the model is kind to merges with many rows.
    const MARGIN: f64 = 1.05;
    /// A taller matrix is a vocabulary's head or a stack of experts. Neither takes many rows at a time, so segments cost
    /// it little, and a token's few experts need them to fill the GPU.
    const TALLEST_LAYER: usize = 1 << 16;
    let fewest = if rows > TALLEST_LAYER { 1 << (columns / 512).clamp(1, 4).ilog2() } else { 1 };
    let score = |segments: usize| {
        let packing = Packing { encoding, rows, columns, magnitudes: Magnitudes::TYPICAL, segments };
        let times = [8, 16, 32, 64, 128, 512].map(|batch| least_micros(hardware, packing, batch).ln());
        times.iter().sum::<f64>() / times.len() as f64 + f64::from(segments.ilog2()) * MARGIN.ln()
    };
    let scores = [1, 2, 4, 8].map(|segments| (segments, score(segments)));
    scores.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(1, |best| best.0).max(fewest)
}

#[cfg(test)]
mod tests {
    use flatmul_core::Format;
    use flatmul_core::random::Random;

    use super::*;

    fn packing(hardware: &Hardware, rows: usize, columns: usize) -> Packing {
        let encoding = Encoding::new(Format::affine(4, 64).unwrap(), DType::BF16);
        let segments = segments(hardware, encoding, rows, columns);
        Packing { encoding, rows, columns, magnitudes: Magnitudes::TYPICAL, segments }
    }

    /// Each row count at which the planner is asked, with the growth of the predicted time to the next.
    fn growths(k: usize, n: usize) -> impl Iterator<Item = (usize, f64)> {
        let hardware = Hardware::h100();
        let packing = packing(&hardware, n, k);
        let time = move |rows| least_micros(&hardware, packing, rows);
        (8..128).step_by(8).map(move |rows| (rows, time(rows + 8) / time(rows)))
    }

    #[test]
    fn segments_fill_the_chip() {
        let shapes = [
            [8192, 256],
            [4096, 1024],
            [14336, 4096],
            [8192, 8192],
            [8192, 28672],
            [64, 64],
            [64, 0],
            [2048, 98304],
        ];
        assert_eq!(shapes.map(|[k, n]| packing(&Hardware::h100(), n, k).segments), [8, 4, 2, 2, 1, 1, 1, 4]);
    }

    #[test]
    fn a_tall_tile_takes_a_deep_ring_rather_than_overlap() {
        let hardware = Hardware::h100();
        let overlaps = |tokens| {
            let weights = Part::whole(packing(&hardware, 16384, 2048));
            let task = Task::new(&Matmul::plain(weights, tokens, DType::BF16));
            let tile = warpgroups::Tile { tokens, groups: 2, k_slices: 1, walks: true };
            tile.fit(&task, &hardware).unwrap().overlaps()
        };
        assert_eq!([32, 80, 112].map(overlaps), [true, false, false]);
    }

    #[test]
    fn more_rows_are_never_predicted_to_be_faster() {
        let mut random = Random::new(5);
        for _ in 0..200 {
            let (k, n) = (64 * (8 + random.below(300)), 32 * (8 + random.below(1000)));
            for (rows, growth) in growths(k, n) {
                assert!(growth > 1.0 / 1.05, "{growth} past {rows} rows of {k}x{n}");
            }
        }
    }

    #[test]
    fn no_cliff_is_predicted_where_a_split_of_k_stops_paying() {
        for (k, n) in (6656..=8448).step_by(32).map(|n| (6656, n)) {
            for (rows, growth) in growths(k, n) {
                let allowed = (rows + if rows < 32 { 1 } else { 8 }) as f64 / rows as f64 + 0.10;
                assert!(growth <= allowed, "{growth} past {rows} rows of {k}x{n}");
            }
        }
    }
}
