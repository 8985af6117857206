//! The lengths, positions and pages of a batch's sequences.

use flatmul_core::{Result, problem};

use crate::View;
use crate::binder::Binder;

/// What differs between the sequences of a batch, in u32 or i32 arrays on the device.
///
/// A count that exceeds its array, or a first position beyond ±2^30, makes that sequence's output zeros and
/// shows in [`Device::take_status`](crate::Device::take_status). So does a page number outside the pool, for the
/// queries that see its keys; the sequence's other queries are then right or zeros. An [`Append`](crate::Append)
/// leaves out the rows that have no place.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Sequences<'a> {
    key_counts: Option<View<'a>>,
    query_counts: Option<View<'a>>,
    query_starts: Option<View<'a>>,
    first_positions: Option<View<'a>>,
    page_table: Option<View<'a>>,
}

impl<'a> Sequences<'a> {
    /// Sequences that start at position 0, and fill their queries and their cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// `[B]`: how many keys each sequence has, its queries' own included. The other slots may hold anything.
    pub fn key_counts(self, counts: View<'a>) -> Self {
        Self { key_counts: Some(counts), ..self }
    }

    /// `[B]`: how many queries each sequence has. They come first, and the rows after them give zeros.
    pub fn query_counts(self, counts: View<'a>) -> Self {
        Self { query_counts: Some(counts), ..self }
    }

    /// `[B + 1]`, ascending, for [packed](crate::Attention::packed) rows: sequence `b` owns those from `starts[b]` up
    /// to `starts[b + 1]`, which may be none. This is FlashAttention's `cu_seqlens_q`, and replaces the query counts.
    ///
    /// Rows that no sequence owns give zeros. If a sequence's rows run backward, pass the last row or exceed the
    /// plan's most queries, that shows in the status, and neither it nor any sequence after it owns a row.
    pub fn query_starts(self, starts: View<'a>) -> Self {
        Self { query_starts: Some(starts), ..self }
    }

    /// `[B]`: the position of each sequence's key 0, which keeps its bits the same after earlier keys are dropped.
    ///
    /// For a sequence that is padded on the left it is negative. Keys before position 0 are hidden and never
    /// read, but still count as keys.
    pub fn first_positions(self, positions: View<'a>) -> Self {
        Self { first_positions: Some(positions), ..self }
    }

    /// `[B, pages]`: each sequence's pages in order, for [`CacheLayout::Paged`](flatmul_core::CacheLayout::Paged).
    /// Entries past its keys, or outside every query's window, may hold anything.
    pub fn page_table(self, table: View<'a>) -> Self {
        Self { page_table: Some(table), ..self }
    }

    pub(crate) fn bind(self, binder: &mut Binder<'a>) -> Result<problem::Sequences> {
        let mut bind = |view: Option<View<'a>>, name| view.map(|view| binder.bind(view.0, name)).transpose();
        Ok(problem::Sequences {
            key_counts: bind(self.key_counts, "the key counts")?,
            query_counts: bind(self.query_counts, "the query counts")?,
            query_starts: bind(self.query_starts, "the query starts")?,
            first_positions: bind(self.first_positions, "the first positions")?,
            page_table: bind(self.page_table, "the page table")?,
        })
    }
}
