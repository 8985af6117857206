//! The row-wise operations between products, and the lookup of weight rows.

mod append;
mod lookup;
mod rows;
mod top;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use flatmul_core::backend::{BAD_INDEX, Context, Kernel, Launch};
use flatmul_core::dtype::{narrow, widen};
use flatmul_core::format::{CHUNK, Global};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{LayerOperands, Layers};
use flatmul_core::{Encoding, Operand, Result};

pub use lookup::Gather;

use crate::ceilings::estimate;
use crate::memory::{Rows, exclusive, shared};
use crate::simd::Simd;
use crate::threads::{Cut, Threads};

/// Elements in a task: a few microseconds of work. A call with no more runs on its caller's thread.
const TASK_ELEMENTS: usize = 1 << 14;

/// Calls `work` for each of `rows` rows of `columns` elements.
fn for_rows(threads: &Threads, rows: usize, columns: usize, work: impl Fn(usize) + Sync) {
    let tasks = Cut::at_most(rows, TASK_ELEMENTS.div_ceil(columns));
    threads.run(tasks.count(), true, &|task, _| tasks.piece(task).for_each(&work));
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
        status.fetch_or(BAD_INDEX, Ordering::Relaxed);
    }
    (index < bound).then_some(index)
}

#[derive(Clone)]
pub struct RowWise<S> {
    pub simd: S,
    pub threads: Threads,
    pub status: Arc<AtomicU32>,
}

// SAFETY: the kernels stay within the shapes of their operands, and check every index.
unsafe impl<S: Simd> Kernel<Layers> for RowWise<S> {
    fn name(&self) -> String {
        format!("{}-layers", S::NAME)
    }

    fn edges(&self, _problem: &Layers) {}

    fn cost(&self, _problem: &Layers) -> Result<Cost, Declined> {
        Ok(estimate(0.0, 0.0, 1.0, 1, &self.threads))
    }

    fn load(&self, _problem: Accepted<'_, Layers>) -> Result<Box<dyn Launch<Layers>>> {
        Ok(Box::new(self.clone()))
    }
}

impl<S: Simd> Launch<Layers> for RowWise<S> {
    unsafe fn run(&self, operands: &LayerOperands, _context: Context) -> Result<()> {
        let (s, threads) = (self.simd, &self.threads);
        let of = |operand| Rows::of(operand, &[]);
        match operands {
            LayerOperands::RmsNorm { x, weight, epsilon, y } => {
                let (x, weight, y) = (of(x), of(weight), of(y));
                // SAFETY: `y` is the output, each row of which one task has, and the rest are inputs.
                for_rows(threads, y.count, y.columns, |row| unsafe {
                    rows::rms_norm(
                        s,
                        y.dtype,
                        Some(x.row(row)),
                        (weight.dtype, weight.row(0)),
                        *epsilon,
                        y.row_mut(row),
                    );
                });
            }
            LayerOperands::HeadNorm { x, weight, epsilon } => {
                let ([count, heads, size], weight) = (x.shape(), of(weight));
                // SAFETY: `x` is the output, each row of which one task has, and `weight` is an input.
                for_rows(threads, count, heads * size, |row| unsafe {
                    let x = Rows::of(x, &[row]);
                    for head in 0..heads {
                        rows::rms_norm(
                            s,
                            x.dtype,
                            None,
                            (weight.dtype, weight.row(head)),
                            *epsilon,
                            x.row_mut(head),
                        );
                    }
                });
            }
            LayerOperands::Rope { x, positions, table, pairing } => {
                let ([count, heads, size], table) = (x.shape(), of(table));
                // SAFETY: `x` is the output, each row of which one task has, and the rest are inputs.
                for_rows(threads, count, heads * size, |row| unsafe {
                    let angles = index(positions, row, table.count, &self.status).map(|at| table.row(at));
                    let x = Rows::of(x, &[row]);
                    let heads = (0..heads).map(|head| x.part_mut(head, 0..table.columns));
                    match angles {
                        Some(angles) => rows::rope(s, x.dtype, angles, *pairing, heads),
                        None => heads.for_each(|head| head.fill(0)),
                    }
                });
            }
            LayerOperands::Gate { gate, up, activation, y } => {
                let (gate, up, y) = (of(gate), of(up), of(y));
                // SAFETY: `y` is the output, each row of which one task has, and the rest are inputs.
                for_rows(threads, y.count, y.columns, |row| unsafe {
                    rows::gate(s, y.dtype, gate.row(row), up.row(row), *activation, y.row_mut(row));
                });
            }
            LayerOperands::Add { x, y } => {
                let (x, y) = (of(x), of(y));
                // SAFETY: `y` is the output, each row of which one task has, and `x` is an input.
                for_rows(threads, y.count, y.columns, |row| unsafe {
                    rows::add(s, y.dtype, x.row(row), y.row_mut(row))
                });
            }
            LayerOperands::Copy { x, y } => {
                let dense = |operand: &Operand| operand.layout.strides().last() == Some(&1);
                let run = y.layout.shape().last().copied().filter(|_| dense(x) && dense(y)).unwrap_or(1);
                for_rows(threads, y.layout.count() / run, run, |row| {
                    let bytes = |operand: &Operand| {
                        let start = operand.layout.offset(row * run) * operand.dtype.size();
                        start..start + run * operand.dtype.size()
                    };
                    // SAFETY: `y` is the output, each run of which one task has, and `x` is an input.
                    let (from, to) = unsafe { (shared(x.address, bytes(x)), exclusive(y.address, bytes(y))) };
                    rows::convert(s, (x.dtype, from), (y.dtype, to));
                });
            }
            LayerOperands::Requantize { x, format, global_scale, y } => {
                let (x, y, encoding) = (of(x), of(y), Encoding::new(*format, x.dtype));
                // SAFETY: the global scale is an input.
                let global = global_scale
                    .map_or(Global::None, |scale| Global::Largest(unsafe { shared(scale.address, 0..1)[0] }));
                for_rows(threads, y.count, y.columns, |row| {
                    let (values, bytes) =
                        (&mut [0.0; CHUNK][..encoding.group], encoding.group * y.dtype.size());
                    // SAFETY: `y` is the output, each row of which one task has, and `x` is an input.
                    let (from, to) = unsafe { (x.row(row), y.row_mut(row)) };
                    for (from, to) in from.chunks(bytes).zip(to.chunks_mut(bytes)) {
                        widen(y.dtype, from, values);
                        encoding.requantize(y.dtype, global, values);
                        narrow(y.dtype, values, to);
                    }
                });
            }
            LayerOperands::Argmax { x, indices, log_probabilities } => {
                let x = of(x);
                // SAFETY: `x` is an input, and one task has each element of the outputs.
                for_rows(threads, x.count, x.columns, |row| unsafe {
                    let (index, log_probability) = rows::argmax(s, x.dtype, x.row(row));
                    exclusive(indices.address, row..row + 1)[0] = index as u32;
                    exclusive(log_probabilities.address, row..row + 1)[0] = log_probability;
                });
            }
            LayerOperands::TopK { x, renormalize, indices, probabilities } => {
                let (x, [_, top]) = (of(x), indices.shape());
                let span =
                    |array: &Operand, row| row * array.strides::<2>()[0]..row * array.strides::<2>()[0] + top;
                // SAFETY: `x` is an input, and one task has each row of the outputs.
                for_rows(threads, x.count, x.columns * top, |row| unsafe {
                    let indices = exclusive(indices.address, span(indices, row));
                    let probabilities = exclusive(probabilities.address, span(probabilities, row));
                    top::top_k(x.dtype, x.row(row), *renormalize, indices, probabilities);
                });
            }
            LayerOperands::WeightedSum { x, weights, y } => {
                let (weights, y) = (of(weights), of(y));
                // SAFETY: `y` is the output, each row of which one task has, and the rest are inputs.
                for_rows(threads, y.count, y.columns * weights.columns, |row| unsafe {
                    let (x, weights) = (Rows::of(x, &[row]), weights.row(row).as_chunks().0.iter());
                    let terms =
                        weights.enumerate().map(|(term, &bytes)| (x.row(term), f32::from_le_bytes(bytes)));
                    rows::weighted_sum(s, y.dtype, terms, y.row_mut(row));
                });
            }
            // SAFETY: these are the running launch's operands.
            LayerOperands::Append(operands) => unsafe { append::append(operands, &self.status) },
        }
        Ok(())
    }
}
