//! One sequence of a batch: its counts, and where its keys lie in a cache.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use flatmul_core::backend::BAD_INDEX;
use flatmul_core::problem::{Planes, Sequences};
use flatmul_core::{CacheLayout, MAX_EXTENT, Operand};

use crate::memory::shared;

/// An element of an index array, which is broadcast to `[rows, columns]`.
///
/// # Safety
/// The array is an input of the launch that is running, and has that element.
#[inline]
pub unsafe fn integer(array: &Operand, row: usize, column: usize) -> i32 {
    let [row_stride, stride] = array.broadcast_strides();
    let at = row * row_stride + column * stride;
    // SAFETY: the caller's conditions.
    unsafe { shared(array.address, at..at + 1)[0] }
}

pub fn report_bad_index(status: &AtomicU32) {
    status.fetch_or(BAD_INDEX, Ordering::Relaxed);
}

/// The rows that a sequence has room for, in arrays `[B, H, rows, ..]`. Packed arrays are a batch of one.
#[derive(Clone, Copy)]
pub struct Room {
    pub sequence: usize,
    /// The index along the batch axis.
    pub outer: usize,
    pub first_row: usize,
    pub rows: usize,
}

impl Room {
    pub fn padded(sequence: usize, rows: usize) -> Self {
        Self { sequence, outer: sequence, first_row: 0, rows }
    }

    /// Those of packed sequences that have rows, of at most `most` among `tokens`. They follow each other without a
    /// gap, and end before the first sequence whose starts are bad, which is reported.
    ///
    /// # Safety
    /// `starts` is a checked input of a launch that runs while the result lives.
    pub unsafe fn packed<'a>(
        starts: &'a Operand,
        [tokens, most]: [usize; 2],
        status: &'a AtomicU32,
    ) -> impl Iterator<Item = Self> + Clone + 'a {
        // SAFETY: the caller's condition.
        let starts: &[u32] = unsafe { shared(starts.address, 0..starts.layout.count()) };
        let rooms = starts.windows(2).enumerate().map_while(move |(sequence, pair)| {
            let (first_row, end) = (pair[0] as usize, pair[1] as usize);
            let rows = end.checked_sub(first_row).filter(|&rows| rows <= most && end <= tokens);
            if rows.is_none() {
                report_bad_index(status);
            }
            Some(Self { sequence, outer: 0, first_row, rows: rows? })
        });
        rooms.filter(|room| room.rows > 0)
    }
}

pub struct Sequence<'a> {
    index: usize,
    pub room: Room,
    pub keys: usize,
    pub queries: usize,
    /// The position of key 0.
    pub first: isize,
    layout: CacheLayout,
    /// Its own row of the page table, if it has keys there.
    table: Option<&'a [u32]>,
    pages: usize,
    slots: usize,
}

impl<'a> Sequence<'a> {
    /// The sequence that has this room. One whose numbers are out of range is reported, and is empty.
    ///
    /// # Safety
    /// The arrays are checked inputs of a launch that runs while the result lives, and its batch has the sequence.
    pub unsafe fn new(
        (sequences, layout, planes): (&'a Sequences, CacheLayout, &Planes),
        room: Room,
        status: &AtomicU32,
    ) -> Self {
        let index = room.sequence;
        let own = |array: &Option<Operand>| {
            // SAFETY: the caller's conditions.
            array.as_ref().map(|array| unsafe { integer(array, 0, index) } as isize)
        };
        let count =
            |array, room: usize| own(array).map_or(Some(room), |n| Some(n as usize).filter(|&n| n <= room));
        let first =
            Some(own(&sequences.first_positions).unwrap_or(0)).filter(|p| p.unsigned_abs() <= MAX_EXTENT);
        let counts = count(&sequences.key_counts, sequences.capacity(planes))
            .zip(count(&sequences.query_counts, room.rows));
        let ((keys, queries), first) = counts.zip(first).unwrap_or_else(|| {
            report_bad_index(status);
            ((0, 0), 0)
        });
        let [pages, _, slots, _] = planes.elements.shape();
        let table = sequences.page_table.as_ref().filter(|_| keys > 0).map(|table| {
            let ([stride, _], [_, width]) = (table.broadcast_strides(), table.shape());
            // SAFETY: the caller's conditions. A checked table has a row without gaps for each sequence.
            unsafe { shared(table.address, index * stride..index * stride + width) }
        });
        Self { index, room, keys, queries, first, layout, table, pages, slots }
    }

    /// The key at which a query stands. It is negative where there are more queries than keys.
    #[inline]
    pub fn key_of(&self, query: usize) -> isize {
        (self.keys + query) as isize - self.queries as isize
    }

    /// The part of `keys` that the sequence has, padding aside.
    #[inline]
    pub fn clip(&self, keys: Range<isize>) -> Range<usize> {
        let start = keys.start.max(-self.first).max(0);
        start as usize..keys.end.min(self.keys as isize).max(start) as usize
    }

    /// The sequence or page of a key, and its slot; `None` if it has no such key, or its page is outside the pool.
    #[inline]
    pub fn place(&self, key: usize) -> Option<[usize; 2]> {
        match self.table {
            _ if key >= self.keys => None,
            Some(table) => {
                let page = table[key / self.slots] as usize;
                (page < self.pages).then_some([page, key % self.slots])
            }
            None if self.layout == CacheLayout::Ring => {
                Some([self.index, (self.first + key as isize).rem_euclid(self.slots as isize) as usize])
            }
            None => Some([self.index, key]),
        }
    }

    /// Sets each of `addresses` to that of a row of `plane`, from `key` on, as far as the keys have places.
    #[inline]
    pub fn locate(&self, plane: &Plane, mut key: usize, mut addresses: &mut [usize]) {
        while let Some(place @ [_, slot]) = self.place(key).filter(|_| !addresses.is_empty()) {
            let (run, rest) =
                addresses.split_at_mut(addresses.len().min(self.slots - slot).min(self.keys - key));
            let first = plane.address(place);
            run.iter_mut().enumerate().for_each(|(i, address)| *address = first + i * plane.strides[1]);
            (key, addresses) = (key + run.len(), rest);
        }
    }

    /// Whether each of these keys has a place.
    pub fn has_pages(&self, keys: Range<usize>) -> bool {
        let mut probes = keys.clone().step_by(self.slots.max(1)).chain(keys.last());
        self.table.is_none() || probes.all(|key| self.place(key).is_some())
    }
}

/// One head of one array of a cache.
#[derive(Clone, Copy)]
pub struct Plane {
    start: usize,
    /// In bytes: from one sequence or page to the next, and from slot to slot.
    strides: [usize; 2],
    pub row_bytes: usize,
}

impl Plane {
    #[inline]
    pub fn of(array: &Operand, head: usize) -> Self {
        let ([outer, heads, slots, _], size) = (array.broadcast_strides(), array.dtype.size());
        let row_bytes = array.shape::<4>()[3] * size;
        Self { start: array.address + head * heads * size, strides: [outer * size, slots * size], row_bytes }
    }

    /// The address of the row at a [`Sequence::place`].
    #[inline(always)]
    pub fn address(&self, [outer, slot]: [usize; 2]) -> usize {
        self.start + outer * self.strides[0] + slot * self.strides[1]
    }
}
