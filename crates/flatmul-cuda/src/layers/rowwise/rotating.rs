//! The host's side of rotating.cuh.

use std::ptr;

use flatmul_core::backend::{self, Context, Source};
use flatmul_core::problem::{Rotated, RotatedOperands};
use flatmul_core::rowwise::Split;
use flatmul_core::{Result, declare};

use super::{Call, ROWS, inline, writer};
use crate::machine::{Function, Grid, Reporting};
use crate::settings::{NUMBERS, PTX, Settings};
use crate::sole::hadamard::{TRANSFORM, threads};

static FILES: [&str; 6] = [PTX, NUMBERS, inline::ARITHMETIC, ROWS, TRANSFORM, include_str!("rotating.cuh")];

/// The columns that a warp holds. It is the least block, and the width of a function with a sum.
const WARP_COLUMNS: usize = 4 * 32;

declare! {
    struct Rotating {
        call: Call,
        factors: usize,
        y: usize,
        y_row_bytes: usize,
        columns: i32,
        scale: f32,
    }
}

struct Loaded {
    device: Reporting,
    problem: Rotated,
    has_sums: bool,
    kernel: Box<dyn Function>,
}

pub fn load(device: &Reporting, problem: &Rotated) -> Result<Option<Box<dyn backend::Rotating>>> {
    let function = problem.function();
    if problem.block < WARP_COLUMNS
        || function.outputs().any(|(_, output)| output.split != Some(Split::Whole))
    {
        return Ok(None);
    }
    let settings = Settings::default().declare::<Rotating>().set_type("TYPE", problem.layers.dtype);
    let settings =
        settings.set("BLOCK", problem.block).set("THREADS", threads(problem.block)).set("BATCH", 1);
    let source = Source { generated: writer::rotating(function), ..settings.over(&FILES) };
    let (kernel, has_sums) = (device.machine.function(&source, c"rotating")?, function.passes().len() > 1);
    Ok(Some(Box::new(Loaded { device: device.clone(), problem: *problem, has_sums, kernel })))
}

impl backend::Rotating for Loaded {
    unsafe fn try_run(&self, operands: &RotatedOperands, context: Context) -> Result<bool> {
        let (RotatedOperands { function, factors, y }, block) = (operands, self.problem.block);
        let (call, is_aligned) = Call::new(self.problem.function(), function, self.device.status.address())?;
        if !is_aligned
            || !factors.address.is_multiple_of(8)
            || self.has_sums && call.width != WARP_COLUMNS as i32
        {
            return Ok(false);
        }
        let [rows, columns] = y.shape();
        let parameter = Rotating {
            call,
            factors: factors.address,
            y: y.address,
            y_row_bytes: y.strides::<2>()[0] * y.dtype.size(),
            columns: columns as i32,
            scale: (block as f32).sqrt().recip(),
        };
        let (blocks, shared_bytes) = (rows * (columns / block), block * size_of::<f32>());
        let grid = Grid { blocks, threads: threads(block), cluster: 1, shared_bytes };
        // SAFETY: the parameter is the kernel's. The function's output has the elements of y, so each thread has four of its columns.
        unsafe { self.kernel.launch(grid, ptr::from_ref(&parameter).cast(), context.stream) }.map(|()| true)
    }
}
