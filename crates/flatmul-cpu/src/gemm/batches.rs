//! The rows of a call, in *batches* that each meet one matrix.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use flatmul_core::Operand;
use flatmul_core::backend::BAD_INDEX;
use flatmul_core::problem::{Route, Routes};

use crate::memory::{Rows, exclusive, shared};

/// Rows that are staged side by side.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub expert: usize,
    pub start: usize,
    pub rows: usize,
    /// The passes and the tasks of the batches before it.
    pub first_pass: usize,
    pub first_task: usize,
}

/// A row's expert, and the addresses of its x and its y.
pub type Sorted = [usize; 3];

/// The scratch that a routed row takes beside its activations.
pub const ROW_BYTES: usize = size_of::<Sorted>() + size_of::<Batch>();

/// Where the staged rows come from and go to.
pub enum Places<'a> {
    /// The rows of x from this one on.
    InOrder(Rows, usize),
    Sorted(&'a [Sorted]),
}

impl Places<'_> {
    /// The address of a staged row's x.
    #[inline(always)]
    pub fn input(&self, row: usize) -> usize {
        match self {
            Self::InOrder(x, first) => x.address(first + row),
            Self::Sorted(rows) => rows[row][1],
        }
    }

    /// The address of a staged row in one of the outputs.
    #[inline(always)]
    pub fn output(&self, y: &Operand, row: usize) -> usize {
        match self {
            Self::InOrder(_, first) => y.address + (first + row) * y.layout.strides()[0] * y.dtype.size(),
            Self::Sorted(rows) => rows[row][2],
        }
    }
}

/// Sorts some rows by their experts, into `scratch`. A bad one gets `y_bytes` of zeros.
///
/// # Safety
/// `routes` names the operands of the launch that is running, which has [`ROW_BYTES`] of aligned scratch for each row.
pub unsafe fn sort<'a>(
    routes: &Routes,
    rows: Range<usize>,
    (scratch, y_bytes): (usize, usize),
    status: &AtomicU32,
) -> (&'a [Sorted], &'a mut [Batch]) {
    let (room, mut count) = (rows.len(), 0);
    // SAFETY: the caller's condition. Any bytes are values of both types.
    let (sorted, batches) = unsafe {
        (exclusive::<Sorted>(scratch, 0..room), exclusive(scratch + room * size_of::<Sorted>(), 0..room))
    };
    for row in rows {
        // SAFETY: the numbers are inputs.
        match routes.route(row, |address| unsafe { shared(address, 0..1)[0] }) {
            Route::Product { expert, x, y } => (sorted[count], count) = ([expert as usize, x, y], count + 1),
            Route::Bad { y } => {
                status.fetch_or(BAD_INDEX, Ordering::Relaxed);
                // SAFETY: it is a row of the output, which no task will have.
                unsafe { exclusive(y, 0..y_bytes) }.fill(0u8);
            }
            Route::Past => {}
        }
    }
    let (sorted, mut start, mut filled) = (&mut sorted[..count], 0, 0);
    sorted.sort_unstable();
    for run in sorted.chunk_by(|a, b| a[0] == b[0]) {
        batches[filled] = Batch { expert: run[0][0], start, rows: run.len(), ..Batch::default() };
        (start, filled) = (start + run.len(), filled + 1);
    }
    (sorted, &mut batches[..filled])
}
