//! Allocations, and the step from an operand's address to slices.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use flatmul_core::backend::{ALIGNMENT, Memory};
use flatmul_core::dtype::{bytes_of, bytes_of_mut};
use flatmul_core::{DType, Operand, Result, error};

use crate::simd::Line;

/// Zeroed host memory.
pub struct Allocation {
    start: usize,
    layout: Layout,
}

impl Allocation {
    pub fn new(bytes: usize) -> Result<Self> {
        let failed = || error!(OutOfMemory, "cannot allocate {bytes} bytes of host memory");
        // Aligning by hand lets the allocator hand out fresh pages, which cost nothing until they are used.
        let layout = Layout::array::<u8>(bytes.saturating_add(ALIGNMENT)).map_err(|_| failed())?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() {
            return Err(failed());
        }
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(start, layout.size());
        Ok(Self { start: start.expose_provenance(), layout })
    }
}

/// Weights stream faster from huge pages, which many systems give only on request. A refusal costs only that.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = start.align_offset(HUGE_PAGE);
    let length = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies inside the allocation, and this advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
    }
}

// SAFETY: the bytes do not move, and only the drop frees them.
unsafe impl Memory for Allocation {
    fn address(&self) -> usize {
        self.start.next_multiple_of(ALIGNMENT)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this with the same layout.
        unsafe { dealloc(with_exposed_provenance_mut(self.start), self.layout) }
    }
}

#[inline(always)]
pub fn bytes(lines: &[Line]) -> &[u8] {
    bytes_of(lines.as_flattened())
}

#[inline(always)]
pub fn bytes_mut(lines: &mut [Line]) -> &mut [u8] {
    bytes_of_mut(lines.as_flattened_mut())
}

/// Elements `range` of the array at `address`.
///
/// # Safety
/// They are aligned and initialized, and nothing writes them while the slice lives.
#[inline(always)]
pub unsafe fn shared<'a, T>(address: usize, range: Range<usize>) -> &'a [T] {
    // SAFETY: the caller's conditions.
    unsafe { slice::from_raw_parts(with_exposed_provenance::<T>(address).add(range.start), range.len()) }
}

/// Elements `range` of the array at `address`, for writing.
///
/// # Safety
/// They are aligned and initialized, and nothing else reaches them while the slice lives.
#[inline(always)]
pub unsafe fn exclusive<'a, T>(address: usize, range: Range<usize>) -> &'a mut [T] {
    // SAFETY: the caller's conditions.
    unsafe {
        slice::from_raw_parts_mut(with_exposed_provenance_mut::<T>(address).add(range.start), range.len())
    }
}

/// Rows of an operand, each without gaps.
#[derive(Clone, Copy)]
pub struct Rows {
    address: usize,
    /// In bytes.
    stride: usize,
    pub count: usize,
    pub columns: usize,
    pub dtype: DType,
}

impl Rows {
    /// The last two axes of `operand`, at `index` along those before. An operand of rank 1 is one row.
    #[inline]
    pub fn of(operand: &Operand, index: &[usize]) -> Self {
        let (shape, strides, size) = (operand.layout.shape(), operand.layout.strides(), operand.dtype.size());
        let offset: usize = index.iter().zip(strides).map(|(index, stride)| index * stride).sum();
        let (count, stride, columns) = match shape[index.len()..] {
            [count, columns] => (count, strides[index.len()], columns),
            [columns] => (1, 0, columns),
            _ => unreachable!("rows of shape {shape:?} at {index:?}"),
        };
        Self {
            address: operand.address + offset * size,
            stride: stride * size,
            count,
            columns,
            dtype: operand.dtype,
        }
    }

    /// Where a row starts, or would.
    #[inline(always)]
    pub fn address(&self, row: usize) -> usize {
        self.address.wrapping_add(row.wrapping_mul(self.stride))
    }

    /// # Safety
    /// The operand is an input of the launch that is running.
    #[inline(always)]
    pub unsafe fn row<'a>(&self, row: usize) -> &'a [u8] {
        assert!(row < self.count);
        // SAFETY: the row lies within the operand, which nothing writes.
        unsafe { shared(self.address(row), 0..self.columns * self.dtype.size()) }
    }

    /// # Safety
    /// The operand is the output of the launch that is running, and nothing else reaches these elements.
    #[inline(always)]
    pub unsafe fn part_mut<'a>(&self, row: usize, columns: Range<usize>) -> &'a mut [u8] {
        assert!(row < self.count && columns.end <= self.columns);
        let size = self.dtype.size();
        // SAFETY: the elements lie within the operand, and the caller has them alone.
        unsafe { exclusive(self.address(row), columns.start * size..columns.end * size) }
    }

    /// # Safety
    /// As for [`Self::part_mut`].
    #[inline(always)]
    pub unsafe fn row_mut<'a>(&self, row: usize) -> &'a mut [u8] {
        // SAFETY: the caller's conditions.
        unsafe { self.part_mut(row, 0..self.columns) }
    }
}
