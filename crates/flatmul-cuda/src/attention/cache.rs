//! A cache, as cache.cuh sees it.

use flatmul_core::problem::{self, Sequences};
use flatmul_core::{CacheLayout, Operand};

pub const CACHE: &str = include_str!("cache.cuh");

/// Mirrors `Heads` in cache.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Heads {
    pub address: usize,
    pub strides: [usize; 3],
}

impl Heads {
    /// An array with these strides in elements.
    pub fn new(array: &Operand, strides: [usize; 3]) -> Self {
        Self { address: array.address, strides: strides.map(|stride| stride * array.dtype.size()) }
    }

    /// An array that broadcasts to rank 4.
    pub fn of(array: &Operand) -> Self {
        let [strides @ .., _] = array.broadcast_strides::<4>();
        Self::new(array, strides)
    }

    /// Whether every row starts at a multiple of `bytes`.
    pub fn aligned(&self, bytes: usize) -> bool {
        self.strides.iter().chain([&self.address]).all(|offset| offset.is_multiple_of(bytes))
    }
}

/// Mirrors `Planes` in cache.cuh.
#[repr(C)]
pub struct Planes {
    elements: Heads,
    groups: [Heads; 2],
}

impl Planes {
    pub fn of(planes: &problem::Planes) -> Self {
        let groups = planes.groups.as_ref().map(|groups| groups.each_ref().map(Heads::of));
        Self { elements: Heads::of(&planes.elements), groups: groups.unwrap_or_default() }
    }
}

/// Mirrors `Batch` in cache.cuh.
#[repr(C)]
pub struct Batch {
    arrays: [usize; 4],
    table_stride: usize,
    status: usize,
    keys: i32,
    queries: i32,
    pages: i32,
    slots: i32,
    ring: i32,
}

impl Batch {
    pub fn new(
        sequences: &Sequences,
        layout: CacheLayout,
        planes: &problem::Planes,
        queries: usize,
        status: usize,
    ) -> Self {
        let Sequences { key_counts, query_counts, first_positions, page_table } = sequences;
        let [pages, _, slots, _] = planes.elements.shape();
        Self {
            arrays: [key_counts, query_counts, first_positions, page_table]
                .map(|array| array.map_or(0, |array| array.address)),
            table_stride: page_table.map_or(0, |table| 4 * table.broadcast_strides::<2>()[0]),
            status,
            keys: sequences.capacity(planes) as i32,
            queries: queries as i32,
            pages: pages as i32,
            slots: slots as i32,
            ring: (layout == CacheLayout::Ring).into(),
        }
    }
}
