//! Kernels that are written from row-wise functions. A thread takes four neighbouring columns at a time.
//!
//! Without a sum or a maximum, the threads of a grid take any columns of any rows. With one, a *team* takes a row: a warp
//! if the row is short, and otherwise a block. That follows from the width alone, and so does the order of each sum.

pub mod inline;
pub mod rotating;
mod writer;

use std::ffi::CString;

use flatmul_core::backend::Source;
use flatmul_core::problem::Layers;
use flatmul_core::rowwise::{self, FunctionOperands, MAX_ARRAYS, MAX_AXES, MAX_SCALARS, Placement};
use flatmul_core::{Operand, Result, declare};

use super::THREADS;
use crate::Hardware;
use crate::machine::{Function, Grid, Machine};
use crate::settings::{NUMBERS, PTX, Settings, Type};

const ROWS: &str = include_str!("rows.cuh");
static FILES: [&str; 4] = [PTX, NUMBERS, inline::ARITHMETIC, ROWS];

/// The threads of a block that takes one row.
const ROW_THREADS: usize = 512;

/// The groups of four columns that a thread of a team loads together. The time of a short kernel is that of its loads'
/// latency, so they go out at once, and stay in registers if the row has no more.
const BATCH: usize = 2;

declare! {
    /// Strides count bytes. A kernel reads the address and the outer stride before it waits for the previous launch,
    /// which brings all that lies between them into the constant cache.
    #[derive(Clone, Copy, Default)]
    struct Array {
        address: usize,
        /// Between the rows of a table.
        row_stride: usize,
        /// Between the elements of a row.
        step: usize,
        rows: i32,
        length: i32,
        dtype: Type,
        outer_stride: usize,
        inner_strides: [usize; MAX_AXES],
    }

    /// The parameter of every such kernel. See `Geometry` in the core.
    pub struct Call {
        status: usize,
        rows: usize,
        width: i32,
        /// The axes that count rows, but for the outermost, which takes what is left of a row's number. A matrix has none.
        inner_axes: i32,
        /// A block that takes a row prefetches the one that is so many further on.
        rows_ahead: i32,
        sizes: [u32; MAX_AXES],
        scalars: [u32; MAX_SCALARS],
        arrays: [Array; MAX_ARRAYS],
    }
}

/// One program with all the problem's functions, since each program costs a run of the compiler.
pub fn source(problem: &Layers) -> Source {
    let settings = Settings::default().declare::<Call>().set_type("TYPE", problem.dtype);
    let settings = settings.set("THREADS", THREADS).set("ROW_THREADS", ROW_THREADS).set("BATCH", BATCH);
    let kernels =
        problem.functions.iter().enumerate().map(|(index, own)| writer::kernels(own, &name(index, own)));
    Source { generated: kernels.collect(), ..settings.over(&FILES) }
}

/// A name that C++ takes, and that tells a profiler's reader which function it is.
fn name(index: usize, function: &rowwise::Function) -> String {
    format!("row{index}_{}", function.name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_"))
}

/// Who takes what.
#[derive(Clone, Copy)]
enum Sharing {
    /// A thread takes four columns.
    Columns,
    /// A team takes a row.
    Warps,
    Blocks,
}

impl Sharing {
    fn entry(self, name: &str, aligned: bool) -> String {
        let suffix = match self {
            Self::Columns => "",
            Self::Warps => "_by_warp",
            Self::Blocks => "_by_block",
        };
        format!("{name}{suffix}{}", if aligned { "_aligned" } else { "" })
    }
}

/// The kernel for any rows, and that for aligned ones.
type Forms = [Box<dyn Function>; 2];

enum Kernels {
    Columns(Forms),
    Teams { warps: Forms, blocks: Forms },
}

pub struct LoadedFunction {
    function: &'static rowwise::Function,
    kernels: Kernels,
}

pub fn load(machine: &dyn Machine, problem: &Layers) -> Result<Vec<LoadedFunction>> {
    let source = source(problem);
    let load = |(index, &function): (usize, &&'static rowwise::Function)| {
        let forms = |sharing: Sharing| -> Result<Forms> {
            let [any, aligned] = [false, true].map(|aligned| {
                let entry = CString::new(sharing.entry(&name(index, function), aligned));
                machine.function(&source, &entry.expect("a name has no zero byte"))
            });
            Ok([any?, aligned?])
        };
        let kernels = match function.passes().len() {
            1 => Kernels::Columns(forms(Sharing::Columns)?),
            _ => Kernels::Teams { warps: forms(Sharing::Warps)?, blocks: forms(Sharing::Blocks)? },
        };
        Ok(LoadedFunction { function, kernels })
    };
    problem.functions.iter().enumerate().map(load).collect()
}

impl Array {
    fn new(operand: &Operand, placement: &Placement, inner_axes: usize) -> Self {
        let size = operand.dtype.size();
        Self {
            address: operand.address,
            row_stride: placement.row_stride * size,
            step: placement.step * size,
            rows: placement.rows as i32,
            length: placement.length as i32,
            dtype: Type::of(operand.dtype),
            outer_stride: placement.strides[inner_axes] * size,
            inner_strides: placement.strides.map(|stride| stride * size),
        }
    }

    /// Whether every row has no gaps, and starts at a multiple of four elements of `size` bytes.
    fn is_aligned(&self, size: usize) -> bool {
        let offsets =
            self.inner_strides.iter().fold(self.address | self.row_stride, |all, stride| all | stride);
        self.step == size && offsets.is_multiple_of(4 * size)
    }
}

impl Call {
    /// The parameter for these operands, and whether they suit the aligned form of a kernel.
    fn new(function: &rowwise::Function, operands: &FunctionOperands, status: usize) -> Result<(Self, bool)> {
        let geometry = operands.geometry(function)?;
        let inner_axes = geometry.sizes[1..].iter().filter(|&&size| size > 1).count();
        let (mut arrays, mut aligned) = ([Array::default(); MAX_ARRAYS], geometry.width.is_multiple_of(4));
        for (index, parameter) in function.arrays.iter().enumerate() {
            let operand = operands.array(index);
            arrays[index] = Array::new(operand, &geometry.arrays[index], inner_axes);
            aligned &= parameter.split.is_none() || arrays[index].is_aligned(operand.dtype.size());
        }
        let call = Self {
            status,
            rows: geometry.rows(),
            width: geometry.width as i32,
            inner_axes: inner_axes as i32,
            rows_ahead: 0,
            sizes: geometry.sizes.map(|size| size as u32),
            scalars: operands.scalars,
            arrays,
        };
        Ok((call, aligned))
    }
}

impl LoadedFunction {
    /// The kernel for a call, with its grid and its parameter.
    pub fn prepare(
        &self,
        operands: &FunctionOperands,
        hardware: &Hardware,
        status: usize,
    ) -> Result<(&dyn Function, Grid, Call)> {
        let (call, aligned) = Call::new(self.function, operands, status)?;
        let (rows, width) = (call.rows, call.width as usize);
        let (forms, grid) = match &self.kernels {
            Kernels::Columns(forms) => (forms, Grid::covering(rows * width.div_ceil(4), THREADS, hardware)),
            Kernels::Teams { warps, .. } if width <= 32 * 4 * BATCH => {
                (warps, Grid::covering(rows * 32, THREADS, hardware))
            }
            Kernels::Teams { blocks, .. } => (
                blocks,
                Grid { blocks: rows, threads: ROW_THREADS, cluster: 1, shared_bytes: ROW_THREADS / 32 * 4 },
            ),
        };
        Ok((
            &*forms[usize::from(aligned)],
            grid,
            Call { rows_ahead: hardware.multiprocessors as i32, ..call },
        ))
    }
}
