//! Rows of prepared weights by index.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::dtype::{bytes_of, widen};
use flatmul_core::format::{Code, bits};
use flatmul_core::packing::Part;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{Lookup, LookupOperands};
use flatmul_core::{DType, Result};

use super::{for_rows, index, rows};
use crate::ceilings::estimate;
use crate::layout::{BLOCK, Panels};
use crate::memory::{Rows, shared};
use crate::simd::Simd;
use crate::threads::Threads;

/// Columns that are decoded at once: a multiple of every group size.
const CHUNK: usize = 128;

#[derive(Clone)]
pub struct Gather<S> {
    pub simd: S,
    pub threads: Threads,
    pub status: Arc<AtomicU32>,
}

impl<S: Simd> Kernel<Lookup> for Gather<S> {
    fn name(&self) -> String {
        format!("{}-lookup", S::NAME)
    }

    fn edges(&self, _problem: &Lookup) {}

    fn cost(&self, problem: &Lookup) -> Result<Cost, Declined> {
        let packing = &problem.weights.packing;
        Ok(estimate(packing.encoding.stored_bytes(1, packing.columns) as f64, 0.0, 1.0, 1, &self.threads))
    }

    fn load(&self, problem: Accepted<'_, Lookup>) -> Result<Box<dyn Launch<Lookup>>> {
        let part = problem.weights;
        Ok(Box::new(Loaded { kernel: self.clone(), part, panels: Panels::new(&part.packing) }))
    }
}

struct Loaded<S> {
    kernel: Gather<S>,
    part: Part,
    panels: Panels,
}

impl<S: Simd> Launch<Lookup> for Loaded<S> {
    unsafe fn run(&self, operands: &LookupOperands, _context: Context) -> Result<()> {
        let y = Rows::of(&operands.y, &[]);
        // SAFETY: prepared weights never change, the ids are an input, and one task has each row of the output.
        for_rows(&self.kernel.threads, y.count, y.columns, |row| unsafe {
            let (packed, out) = (shared(operands.weights, 0..self.panels.bytes()), y.row_mut(row));
            match index(&operands.ids, row, self.part.rows, &self.kernel.status) {
                Some(id) => self.decode(packed, self.part.first + id, y.dtype, out),
                None => out.fill(0),
            }
        });
        Ok(())
    }
}

impl<S: Simd> Loaded<S> {
    fn decode(&self, packed: &[u8], row: usize, dtype: DType, out: &mut [u8]) {
        let (s, Panels { encoding, dtype: stored, .. }) = (self.kernel.simd, self.panels);
        let (mut codes, mut scales, mut biases) =
            ([0; 4 * CHUNK], [0; 4 * CHUNK / BLOCK], [0; 4 * CHUNK / BLOCK]);
        for (chunk, out) in out.chunks_mut(CHUNK * dtype.size()).enumerate() {
            let columns = out.len() / dtype.size();
            let [code_bytes, scale_bytes, bias_bytes] = encoding.row_bytes(columns);
            let planes = [&mut codes[..code_bytes], &mut scales[..scale_bytes], &mut biases[..bias_bytes]];
            self.panels.read_row(packed, row, chunk * CHUNK, planes);
            let Code::Unsigned(bits) = encoding.code else {
                rows::convert(s, (stored, &codes[..code_bytes]), (dtype, out));
                continue;
            };
            let (mut levels, mut values) = ([0; CHUNK], [0.0; CHUNK]);
            bits::unpack(bits as usize, &codes, &mut levels[..columns]);
            let groups = values[..columns].chunks_mut(encoding.group).zip(levels.chunks(encoding.group));
            for (group, (values, levels)) in groups.enumerate() {
                let (mut scale, mut bias) = ([0.0], [0.0]);
                widen(stored, &scales[group * stored.size()..], &mut scale);
                widen(stored, &biases[group * stored.size()..], &mut bias);
                values
                    .iter_mut()
                    .zip(levels)
                    .for_each(|(value, &level)| *value = f32::from(level) * scale[0] + bias[0]);
            }
            rows::convert(s, (DType::F32, bytes_of(&values[..columns])), (dtype, out));
        }
    }
}
