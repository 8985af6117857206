//! The sequences of a recurrent operation.
//!
//! A task takes the same columns of every sequence in turn. So two sequences that name one slot or one row never meet.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use flatmul_core::MAX_EXTENT;
use flatmul_core::problem::StateSlots;

use crate::sequence::{integer, report_bad_index};

pub struct Run {
    pub rows: Range<usize>,
    /// `None` if its rows give zeros.
    pub slot: Option<usize>,
    /// Of its first row.
    pub position: usize,
}

impl Run {
    /// Sequence `index`, among `rows` rows and with a pool of `slots`. Numbers that are out of range are reported.
    ///
    /// # Safety
    /// The arrays are checked inputs of the launch that is running, and its batch has the sequence.
    pub unsafe fn new(
        sequences: &StateSlots,
        index: usize,
        [rows, slots]: [usize; 2],
        status: &AtomicU32,
    ) -> Self {
        let StateSlots { starts, slots: own, positions, .. } = sequences;
        let [first, end, slot, position] =
            [(starts, index), (starts, index + 1), (own, index), (positions, index)]
                // SAFETY: the caller's conditions.
                .map(|(array, index)| unsafe { integer(array, 0, index) } as u32 as usize);
        let (has_rows, is_padding) = (first <= end && end <= rows, slot == u32::MAX as usize);
        let is_placed = has_rows && slot < slots && position < MAX_EXTENT;
        if !(is_placed || has_rows && is_padding) {
            report_bad_index(status);
        }
        Self { rows: if has_rows { first..end } else { 0..0 }, slot: is_placed.then_some(slot), position }
    }
}
