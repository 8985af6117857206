//! The host's side of append.wgsl.

use std::sync::Arc;

use flatmul_core::backend::Source;
use flatmul_core::problem::AppendOperands;
use flatmul_core::{Result, declare, ensure};

use crate::Hardware;
use crate::attention::{CACHE, Cache, cache_bindings, plane_bindings};
use crate::gpu::{Dispatch, Gpu, Grid, Program};
use crate::shader::{EXACT, NUMBERS, Settings};

static FILES: [&str; 4] = [NUMBERS, EXACT, CACHE, include_str!("append.wgsl")];

declare! {
    struct Append {
        cache: Cache,
        batch: u32,
        heads: u32,
        width: u32,
        /// 0 for a cache of floats.
        bits: u32,
    }
}

pub fn source(hardware: &Hardware) -> Source {
    Settings::on(hardware).parameters::<Append>().over(&FILES)
}

pub fn dispatch(gpu: &Gpu, program: &Arc<Program>, operands: &AppendOperands) -> Result<Dispatch> {
    let AppendOperands { x, cache, planes, sequences, slots } = operands;
    ensure!(slots.or(sequences.query_starts).is_none(), Unsupported, "append: wgpu takes no packed x");
    let [batch, heads, rows, width] = x.shape();
    let (threads, (bits, _)) =
        (batch * heads * rows * width.div_ceil(8), cache.bits_and_group().unwrap_or_default());
    // Only an x that is broadcast can have so many.
    ensure!(threads < 1 << 31, Unsupported, "append: x has {} elements, which is too many", x.layout.count());
    let own = plane_bindings(gpu, "append: the cache", planes, &gpu.nowhere)?;
    let bindings = [&cache_bindings(gpu, sequences)?[..], &[gpu.array("append: x", x)?], &own].concat();
    let parameters = Append {
        cache: Cache::new(*cache, sequences, planes, rows),
        batch: batch as u32,
        heads: heads as u32,
        width: width as u32,
        bits: bits as u32,
    };
    Dispatch::new(program, bindings, &parameters, Grid::of_threads(threads))
}
