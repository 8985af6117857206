//! Shares the staging of activations out among threads.
//!
//! A step of decoding has one pass, or a few. So a task is a *piece* of a pass: all its rows, and some of its columns.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flatmul_core::format::CHUNK;

use super::batches::{Batch, Places};
use super::outliers::Outliers;
use super::{Loaded, Method};
use crate::memory::{exclusive, shared};
use crate::simd::{LANES, LINE};
use crate::threads::Cut;

/// Activations below which staging is not worth a dispatch.
const PARALLEL_STAGING: usize = 1 << 14;
/// Activations that are worth a task.
const TASK_STAGING: usize = 1 << 12;

pub struct Piece {
    /// The rows of the pass.
    pub rows: usize,
    /// The rows of all passes of its batch.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only the matrix unit asks"))]
    pub batch_rows: usize,
    /// Whole chunks, of which the last may reach past the end of the row.
    pub columns: Range<usize>,
    /// Where the pass is staged, and its words.
    address: usize,
    words: usize,
}

impl Piece {
    /// The piece's part of each section of its pass. A section is given as its words for each chunk of one row, and its
    /// columns. The sections follow one another, and in each the chunks do.
    #[inline(always)]
    pub fn parts<const N: usize>(&mut self, sections: [(usize, usize); N]) -> [&mut [u32]; N] {
        let mut end = 0;
        sections.map(|(in_chunk, columns)| {
            let (start, at) = (end, |column: usize| self.rows * (column.min(columns) * in_chunk / CHUNK));
            end += at(columns);
            assert!(end <= self.words);
            // SAFETY: this lies in the pass. Its other pieces have other columns, and one method names the sections for all.
            unsafe { exclusive(self.address, start + at(self.columns.start)..start + at(self.columns.end)) }
        })
    }
}

impl<M: Method> Loaded<M> {
    /// Stages the batches, which have so many rows and passes. Returns the outliers if there are any.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    pub(super) unsafe fn stage(
        &self,
        places: &Places<'_>,
        batches: &[Batch],
        [rows, passes]: [usize; 2],
        scratch: usize,
    ) -> Option<Outliers> {
        let (method, threads, problem) = (self.kernel.method, &self.kernel.threads, &self.problem);
        let (elements, chunks) = (rows * problem.k(), self.panels.padded.div_ceil(CHUNK));
        let parallel = elements >= PARALLEL_STAGING;
        let wanted = if parallel { threads.count().min(elements / TASK_STAGING).div_ceil(passes) } else { 1 };
        let pieces = Cut::new(chunks, wanted.min(chunks).max(1));
        // SAFETY: `x` is an input.
        let x = |row: usize| unsafe { shared(places.input(row), 0..problem.k() * problem.dtype.size()) };
        let (lists, any_outliers) = (scratch + self.outliers_at(), AtomicBool::new(false));
        let list = |row: usize| {
            // SAFETY: one task lists a row, before any reads its list.
            if self.outliers.is_some_and(|own| unsafe { own.list(method.simd(), (lists, row), x(row)) }) {
                any_outliers.store(true, Relaxed);
            }
        };
        if pieces.count() > 1 && self.outliers.is_some() {
            threads.run(rows, true, &|row, _| list(row));
        }
        threads.run(passes * pieces.count(), parallel, &|task, worker| {
            let (pass, chunks) = (task / pieces.count(), pieces.piece(task % pieces.count()));
            let batch = &batches[batches.partition_point(|batch| batch.first_pass <= pass) - 1];
            let own = self.passes_of(batch).piece(pass - batch.first_pass);
            let first = batch.start + own.start;
            let mut piece = Piece {
                rows: own.len(),
                batch_rows: batch.rows,
                columns: chunks.start * CHUNK..chunks.end * CHUNK,
                address: scratch + first * self.row_lines * LINE,
                words: own.len() * self.row_lines * LANES,
            };
            for row in first..first + own.len() {
                if pieces.count() == 1 {
                    list(row);
                }
                // SAFETY: the row is listed, and the worker has staged its previous one.
                let rest = self.outliers.map_or(x(row), |own| unsafe {
                    own.without((lists, row), worker, x(row), &piece.columns)
                });
                method.stage(&self.panels, (problem.dtype, rest), row - first, &mut piece);
            }
        });
        self.outliers.filter(|_| any_outliers.into_inner())
    }
}
