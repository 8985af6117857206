//! The host's side of cache.wgsl.

use flatmul_core::problem::{Cache, Planes, Sequences};
use flatmul_core::{CacheLayout, Result};

use crate::gpu::{Binding, Gpu};

pub const CACHE: &str = include_str!("cache.wgsl");

/// `Cache` in numbers.wgsl, padded as a uniform must be.
pub fn cache_parameters(cache: Cache, sequences: &Sequences, planes: &Planes, queries: usize) -> [usize; 8] {
    let ([pages, _, slots, _], (_, group)) =
        (planes.elements.shape(), cache.bits_and_group().unwrap_or((0, 1)));
    [
        sequences.capacity(planes),
        queries,
        pages,
        slots,
        (cache.layout == CacheLayout::Ring).into(),
        group,
        0,
        0,
    ]
}

pub fn cache_bindings(gpu: &Gpu, sequences: &Sequences) -> Result<[Binding; 5]> {
    Ok([
        gpu.optional_input("the key counts", sequences.key_counts)?,
        gpu.optional_input("the query counts", sequences.query_counts)?,
        gpu.optional_input("the first positions", sequences.first_positions)?,
        gpu.optional_input("the page table", sequences.page_table)?,
        gpu.status.clone(),
    ])
}

/// The elements, the scales and the biases. `absent` stands in for the last two in a cache of floats.
pub fn plane_bindings(gpu: &Gpu, name: &str, planes: &Planes, absent: &Binding) -> Result<[Binding; 3]> {
    let side =
        |index: usize| planes.groups.map_or(Ok(absent.clone()), |groups| gpu.array(name, &groups[index]));
    Ok([gpu.array(name, &planes.elements)?, side(0)?, side(1)?])
}
