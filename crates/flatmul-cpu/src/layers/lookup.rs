//! Rows of prepared weights by index.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::dtype::bytes_of;
use flatmul_core::format::{CHUNK, Code};
use flatmul_core::packing::Part;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{Lookup, LookupOperands};
use flatmul_core::{DType, Operand, Result};

use super::for_rows;
use crate::ceilings::estimate;
use crate::layout::Panels;
use crate::memory::{Rows, shared};
use crate::sequence::report_bad_index;
use crate::simd::math::{load_floats, store_floats};
use crate::simd::{LANES, Simd};
use crate::threads::Threads;

#[derive(Clone)]
pub struct Gather<S> {
    pub simd: S,
    pub threads: Threads,
    pub status: Arc<AtomicU32>,
}

// SAFETY: the kernel checks every id, and stays within the shapes of its operands.
unsafe impl<S: Simd> Kernel<Lookup> for Gather<S> {
    fn name(&self) -> String {
        format!("{}-lookup", S::NAME)
    }

    fn edges(&self, _problem: &Lookup) {}

    fn cost(&self, problem: &Lookup) -> Result<Cost, Declined> {
        let packing = &problem.weights.packing;
        Ok(estimate(
            packing.encoding.row_bytes(packing.columns).iter().sum::<usize>() as f64,
            0.0,
            1.0,
            1,
            &self.threads,
        ))
    }

    fn load(&self, problem: Accepted<'_, Lookup>) -> Result<Box<dyn Launch<Lookup>>> {
        let part = problem.weights;
        let Self { simd, threads, status } = self.clone();
        let convert = Box::new(move |from: (DType, &[u8]), to: (DType, &mut [u8])| convert(simd, from, to));
        Ok(Box::new(Loaded { convert, threads, status, part, panels: Panels::new(&part.packing) }))
    }
}

type Convert = dyn Fn((DType, &[u8]), (DType, &mut [u8])) + Send + Sync;

struct Loaded {
    /// Only this depends on the instruction set, so the rest is compiled once.
    convert: Box<Convert>,
    threads: Threads,
    status: Arc<AtomicU32>,
    part: Part,
    panels: Panels,
}

impl Launch<Lookup> for Loaded {
    unsafe fn run(&self, operands: &LookupOperands, _context: Context) -> Result<()> {
        let y = Rows::of(&operands.y, &[]);
        // SAFETY: prepared weights never change, the ids are an input, and one task has each row of the output.
        for_rows(&self.threads, y.count, y.columns, |row| unsafe {
            let (packed, out) = (shared(operands.weights, 0..self.panels.bytes()), y.row_mut(row));
            match index(&operands.ids, row, self.part.rows, &self.status) {
                Some(id) => self.decode(packed, self.part.first + id, y.dtype, out),
                None => out.fill(0),
            }
        });
        Ok(())
    }
}

impl Loaded {
    fn decode(&self, packed: &[u8], row: usize, dtype: DType, out: &mut [u8]) {
        let (convert, encoding) = (&self.convert, self.panels.encoding);
        let factor = self
            .panels
            .global_factors(&packed[self.panels.body()..], row)
            .first_chunk()
            .copied()
            .map_or(1.0, f32::from_le_bytes);
        let (mut planes, mut values) = ([[0; 4 * CHUNK]; 3], [0.0; CHUNK]);
        for (chunk, out) in out.chunks_mut(CHUNK * dtype.size()).enumerate() {
            let values = &mut values[..out.len() / dtype.size()];
            let mut lengths = encoding.row_bytes(values.len()).into_iter();
            let parts = planes.each_mut().map(|plane| &mut plane[..lengths.next().unwrap_or(0)]);
            self.panels.read_row(packed, row, chunk * CHUNK, parts);
            if let Code::Float(stored) = encoding.code {
                convert((stored, &planes[0][..values.len() * stored.size()]), (dtype, out));
                continue;
            }
            let planes = planes.each_ref().map(|plane| &plane[..]);
            encoding.decode_chunk(planes, factor, values, |code, scale, bias| code * scale + bias);
            convert((DType::F32, bytes_of(values)), (dtype, out));
        }
    }
}

/// The u32 `indices[row]`, if it is below `bound`. Otherwise the status word tells.
///
/// # Safety
/// `indices` is an input of the launch that is running.
unsafe fn index(indices: &Operand, row: usize, bound: usize, status: &AtomicU32) -> Option<usize> {
    // SAFETY: the caller's condition.
    let bytes = unsafe { Rows::of(indices, &[]).row(0) };
    let index = u32::from_le_bytes(bytes.as_chunks().0[row]) as usize;
    if index >= bound {
        report_bad_index(status);
    }
    (index < bound).then_some(index)
}

fn convert<S: Simd>(s: S, (from, x): (DType, &[u8]), (to, y): (DType, &mut [u8])) {
    if from == to {
        return y.copy_from_slice(x);
    }
    s.enter(
        #[inline(always)]
        || {
            for first in (0..x.len() / from.size()).step_by(LANES) {
                store_floats(s, to, load_floats(s, from, x, first), y, first);
            }
        },
    );
}
