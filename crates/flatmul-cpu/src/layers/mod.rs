//! The row-wise operations between products, and the lookup of weight rows.

mod append;
mod lookup;
mod rowwise;
mod top;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use flatmul_core::backend::{Context, Kernel, Launch};
use flatmul_core::dtype::{narrow, widen};
use flatmul_core::format::{CHUNK, Global};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{ArgmaxOperands, LayerOperands, Layers, RequantizeOperands, TopKOperands};
use flatmul_core::{Encoding, Operand, Result};

pub use lookup::Gather;

use self::rowwise::Routine;
use crate::ceilings::estimate;
use crate::memory::{Rows, exclusive, shared};
use crate::simd::Simd;
use crate::threads::{Cut, Threads};

/// A call with no more elements runs on its caller's thread: they are a few microseconds of work.
const SERIAL_ELEMENTS: usize = 1 << 14;
/// The fewest elements in a task. Most come from other cores' caches, at a rate that is limited for each core.
const TASK_ELEMENTS: usize = 1 << 12;

/// Cuts `rows` rows of `columns` elements into tasks.
fn tasks(threads: &Threads, rows: usize, columns: usize) -> Cut {
    let few = Cut::at_most(rows, SERIAL_ELEMENTS.div_ceil(columns));
    match few.count() {
        0 | 1 => few,
        count => {
            Cut::new(rows, count.max(rows.div_ceil(TASK_ELEMENTS.div_ceil(columns)).min(threads.count())))
        }
    }
}

/// Calls `work` for each of `rows` rows of `columns` elements.
fn for_rows(threads: &Threads, rows: usize, columns: usize, work: impl Fn(usize) + Sync) {
    let tasks = tasks(threads, rows, columns);
    threads.run(tasks.count(), true, &|task, _| tasks.piece(task).for_each(&work));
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

    fn load(&self, problem: Accepted<'_, Layers>) -> Result<Box<dyn Launch<Layers>>> {
        let routines = problem.functions.iter().map(|function| rowwise::compile(function)).collect();
        Ok(Box::new(LoadedLayers { kernel: self.clone(), routines }))
    }
}

struct LoadedLayers<S> {
    kernel: RowWise<S>,
    /// One for each of the problem's functions.
    routines: Vec<Routine>,
}

impl<S: Simd> Launch<Layers> for LoadedLayers<S> {
    unsafe fn run(&self, operands: &LayerOperands, _context: Context) -> Result<()> {
        let RowWise { simd: s, ref threads, ref status } = self.kernel;
        match operands {
            // SAFETY: these are the running launch's operands.
            LayerOperands::Function(operands) => unsafe {
                rowwise::run(s, threads, status, &self.routines[operands.function], operands)?
            },
            // SAFETY: these are the running launch's operands.
            LayerOperands::Requantize(operands) => unsafe { requantize(threads, operands) },
            LayerOperands::Argmax(ArgmaxOperands { x, indices, log_probabilities }) => {
                let x = Rows::of(x, &[]);
                // SAFETY: `x` is an input, and one task has each element of the outputs.
                for_rows(threads, x.count, x.columns, |row| unsafe {
                    let (index, log_probability) = top::argmax(s, x.dtype, x.row(row));
                    exclusive(indices.address, row..row + 1)[0] = index as u32;
                    exclusive(log_probabilities.address, row..row + 1)[0] = log_probability;
                });
            }
            // SAFETY: these are the running launch's operands.
            LayerOperands::TopK(operands) => unsafe { top_k(threads, operands) },
            // SAFETY: these are the running launch's operands.
            LayerOperands::Append(operands) => unsafe { append::append(threads, operands, status) },
        }
        Ok(())
    }
}

/// It is the same for every instruction set, so it is compiled once.
///
/// # Safety
/// The operands are those of the launch that is running.
#[inline(never)]
unsafe fn requantize(threads: &Threads, operands: &RequantizeOperands) {
    let RequantizeOperands { x, format, global_scale, y } = operands;
    let (x, y, encoding) = (Rows::of(x, &[]), Rows::of(y, &[]), Encoding::new(*format, x.dtype));
    // SAFETY: the global scale is an input.
    let global =
        global_scale.map_or(Global::None, |scale| Global::Largest(unsafe { shared(scale.address, 0..1)[0] }));
    for_rows(threads, y.count, y.columns, |row| {
        let (values, bytes) = (&mut [0.0; CHUNK][..encoding.group], encoding.group * y.dtype.size());
        // SAFETY: `y` is the output, each row of which one task has, and `x` is an input.
        let (from, to) = unsafe { (x.row(row), y.row_mut(row)) };
        for (from, to) in from.chunks(bytes).zip(to.chunks_mut(bytes)) {
            widen(y.dtype, from, values);
            encoding.requantize(y.dtype, global, values);
            narrow(y.dtype, values, to);
        }
    });
}

/// It is the same for every instruction set, so it is compiled once.
///
/// # Safety
/// The operands are those of the launch that is running.
#[inline(never)]
unsafe fn top_k(threads: &Threads, operands: &TopKOperands) {
    let TopKOperands { x, renormalize, indices, probabilities } = operands;
    let (x, [_, top]) = (Rows::of(x, &[]), indices.shape());
    let span = |array: &Operand, row| row * array.strides::<2>()[0]..row * array.strides::<2>()[0] + top;
    // SAFETY: `x` is an input, and one task has each row of the outputs.
    for_rows(threads, x.count, x.columns * top, |row| unsafe {
        let indices = exclusive(indices.address, span(indices, row));
        let probabilities = exclusive(probabilities.address, span(probabilities, row));
        top::top_k(x.dtype, x.row(row), *renormalize, indices, probabilities);
    });
}
