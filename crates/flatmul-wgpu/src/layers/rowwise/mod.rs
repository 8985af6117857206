//! Programs that are written from row-wise functions. A thread takes two neighbouring columns at a time, which as
//! 16-bit floats share a word. With a sum or a maximum a workgroup takes a row, and otherwise any thread takes any row.

mod writer;

use std::sync::Arc;

use flatmul_core::backend::Source;
use flatmul_core::rowwise::{Function, FunctionOperands, MAX_ARRAYS, MAX_SCALARS, Placement};
use flatmul_core::{Result, declare};

use crate::Hardware;
use crate::gpu::{Dispatch, Gpu, Grid, Program};
use crate::shader::{NUMBERS, REDUCE, Settings};

pub const ARITHMETIC: &str = include_str!("arithmetic.wgsl");
static FILES: [&str; 4] = [NUMBERS, REDUCE, ARITHMETIC, include_str!("rows.wgsl")];

declare! {
    /// What an array needs beside the strides of its binding.
    #[derive(Clone, Copy)]
    #[repr(align(16))]
    struct Extent {
        length: u32,
        /// The count of a table's rows, and their stride.
        rows: u32,
        row_stride: u32,
    }

    /// See `Geometry` in the core.
    struct Call {
        extents: [Extent; MAX_ARRAYS],
        scalars: [[u32; 4]; MAX_SCALARS / 4],
        /// Of the four innermost axes that count rows. The fifth takes what is left.
        sizes: [u32; 4],
        rows: u32,
        width: u32,
    }
}

pub fn source(function: &Function, hardware: &Hardware) -> Source {
    Source {
        generated: writer::program(function),
        ..Settings::on(hardware).parameters::<Call>().over(&FILES)
    }
}

pub struct LoadedFunction {
    function: &'static Function,
    program: Arc<Program>,
    reduces: bool,
}

impl LoadedFunction {
    pub fn new(gpu: &Gpu, function: &'static Function, hardware: &Hardware) -> Result<Self> {
        Ok(Self {
            function,
            program: gpu.program(&source(function, hardware))?,
            reduces: function.passes().len() > 1,
        })
    }

    pub fn dispatch(&self, gpu: &Gpu, operands: &FunctionOperands) -> Result<Dispatch> {
        let (geometry, mut bindings) = (operands.geometry(self.function)?, vec![gpu.status.clone()]);
        for (index, array) in self.function.arrays.iter().enumerate() {
            let Placement { strides: [a, b, c, d, e], step, .. } = geometry.arrays[index];
            bindings.push(gpu.array(array.label, operands.array(index))?.with_strides([e, d, c, b, a, step]));
        }
        // An output fits a binding, so its counts fit 32 bits.
        let (rows, width) = (geometry.rows(), geometry.width);
        let extent = |own: Placement| Extent {
            length: own.length as u32,
            rows: own.rows as u32,
            row_stride: own.row_stride as u32,
        };
        let call = Call {
            extents: geometry.arrays.map(extent),
            scalars: std::array::from_fn(|four| operands.scalars.as_chunks().0[four]),
            sizes: std::array::from_fn(|axis| geometry.sizes[axis] as u32),
            rows: rows as u32,
            width: width as u32,
        };
        let grid = if self.reduces { Grid::folded(rows) } else { Grid::of_threads(rows * width.div_ceil(2)) };
        Dispatch::new(&self.program, bindings, &call, grid)
    }
}
