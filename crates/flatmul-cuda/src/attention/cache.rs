//! A cache, as cache.cuh sees it.

use flatmul_core::problem::{self, Sequences};
use flatmul_core::{CacheLayout, Operand, declare};

pub const CACHE: &str = include_str!("cache.cuh");
pub const STARTS: &str = include_str!("starts.cuh");

declare! {
    /// Divides numbers from 0 up to 2^31 in three instructions, where a plain division takes some twenty.
    pub struct Divisor {
        value: u32,
        factor: u32,
        shift: u32,
    }

    /// An array of rank 4 whose last axis has no gaps.
    #[derive(Clone, Copy, Default)]
    pub struct Heads {
        pub address: usize,
        /// In bytes: between sequences or pages, between heads, and between rows.
        pub strides: [usize; 3],
    }

    /// The keys, or the values.
    pub struct Planes {
        elements: Heads,
        scales: Heads,
        biases: Heads,
    }

    /// The sequences of a call. An array that the call lacks has the address 0.
    pub struct Batch {
        key_counts: usize,
        query_counts: usize,
        first_positions: usize,
        page_table: usize,
        table_stride: usize,
        status: usize,
        /// The room that a sequence has.
        keys: i32,
        queries: i32,
        pages: i32,
        ring: i32,
        slots: Divisor,
    }

    /// The starts of packed sequences. A call without them has the address 0.
    pub struct Starts {
        address: usize,
        sequences: i32,
        /// No start may be past this, and no sequence may have more rows than the next.
        tokens: u32,
        most_queries: u32,
    }
}

impl Divisor {
    /// `2^32 + factor` is `2^(32 + shift) / value`, rounded up. No kernel divides by a `value` of 0.
    pub fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().ilog2();
        let factor = (1u128 << (32 + shift)).div_ceil(value.max(1) as u128);
        Self { value: value as u32, factor: factor as u32, shift }
    }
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

impl Planes {
    pub fn of(planes: &problem::Planes) -> Self {
        let groups = planes.groups.as_ref().map(|groups| groups.each_ref().map(Heads::of));
        let [scales, biases] = groups.unwrap_or_default();
        Self { elements: Heads::of(&planes.elements), scales, biases }
    }
}

impl Batch {
    pub fn new(
        sequences: &Sequences,
        layout: CacheLayout,
        planes: &problem::Planes,
        queries: usize,
        status: usize,
    ) -> Self {
        let Sequences { key_counts, query_counts, first_positions, page_table, .. } = sequences;
        let [pages, _, slots, _] = planes.elements.shape();
        let address = |array: &Option<Operand>| array.map_or(0, |array| array.address);
        Self {
            key_counts: address(key_counts),
            query_counts: address(query_counts),
            first_positions: address(first_positions),
            page_table: address(page_table),
            table_stride: page_table.map_or(0, |table| 4 * table.broadcast_strides::<2>()[0]),
            status,
            keys: sequences.capacity(planes) as i32,
            queries: queries as i32,
            pages: pages as i32,
            slots: Divisor::new(slots),
            ring: (layout == CacheLayout::Ring).into(),
        }
    }
}

impl Starts {
    pub fn new(sequences: &Sequences, tokens: usize, most_queries: usize) -> Self {
        let (address, count) =
            sequences.query_starts.map_or((0, 1), |array| (array.address, array.layout.count()));
        Self {
            address,
            sequences: count as i32 - 1,
            tokens: tokens as u32,
            most_queries: most_queries as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_divisor_is_exact_up_to_two_to_the_31() {
        for value in (1..300).chain([4097, 65535, (1 << 30) - 1, 1 << 30]) {
            let Divisor { factor, shift, .. } = Divisor::new(value as usize);
            let last = i32::MAX as u32 / value * value;
            for n in [0, value - 1, value, last - 1, last, i32::MAX as u32] {
                let high = ((u64::from(n) * u64::from(factor)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / value, "{n} / {value}");
            }
        }
    }
}
