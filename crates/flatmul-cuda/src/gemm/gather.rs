//! The host's side of gather.cu, which goes before a product whose weights have act-order.

use std::ptr;

use flatmul_core::backend::{ColumnGather, Context, Source};
use flatmul_core::problem::Matmul;
use flatmul_core::{Operand, Result, declare};

use crate::Hardware;
use crate::machine::{Function, Grid, Machine};
use crate::settings::{NUMBERS, PTX, Settings};

static FILES: [&str; 3] = [PTX, NUMBERS, include_str!("gather.cu")];

const THREADS: usize = 512;
/// The columns that a thread writes.
const PIECE: usize = 8;

declare! {
    struct Gathering {
        x: usize,
        /// In elements.
        x_stride: usize,
        places: usize,
        y: usize,
        k: i32,
        /// The blocks that share a row.
        sharers: i32,
    }
}

pub fn source() -> Source {
    Settings::default().declare::<Gathering>().set("THREADS", THREADS).over(&FILES)
}

/// The shared memory of a block, if the kernel goes before this product. It takes whole pieces of 16-bit elements, in rows
/// that leave half of that memory to the product.
pub(super) fn shared_bytes(problem: &Matmul, hardware: &Hardware) -> Option<usize> {
    let is_plain = problem.gathered && problem.experts.is_none();
    let has_pieces = problem.dtype.size() == 2 && problem.k().is_multiple_of(PIECE);
    Some(2 * problem.k()).filter(|&bytes| is_plain && has_pieces && bytes <= hardware.shared_limit(2))
}

pub(crate) fn load(machine: &dyn Machine, problem: &Matmul) -> Result<Option<Box<dyn ColumnGather>>> {
    let Some(shared_bytes) = shared_bytes(problem, machine.hardware()) else { return Ok(None) };
    Ok(Some(Box::new(Loaded { function: machine.function(&source(), c"gather")?, shared_bytes })))
}

struct Loaded {
    function: Box<dyn Function>,
    shared_bytes: usize,
}

impl ColumnGather for Loaded {
    unsafe fn run(&self, x: &Operand, places: &Operand, y: &Operand, context: Context) -> Result<()> {
        let ([m, k], [x_stride, _]) = (x.shape(), x.strides());
        let sharers = k.div_ceil(THREADS * PIECE);
        let parameter = Gathering {
            x: x.address,
            x_stride,
            places: places.address,
            y: y.address,
            k: k as i32,
            sharers: sharers as i32,
        };
        let grid =
            Grid { blocks: m * sharers, threads: THREADS, cluster: 1, shared_bytes: self.shared_bytes };
        // SAFETY: the kernel stays within the operands, for which the caller vouches, and shared memory holds a row.
        unsafe { self.function.launch(grid, ptr::from_ref(&parameter).cast(), context.stream) }
    }
}
