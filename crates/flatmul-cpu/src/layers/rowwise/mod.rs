//! Runs row-wise functions with an interpreter. Its instructions are compiled once for each instruction set, whatever the
//! functions, and are as fast for a caller that is built without optimization.
//!
//! | word | meaning |
//! |---|---|
//! | tile | up to sixteen neighbouring rows, which go through the function's passes together |
//! | lanes | one vector for a value that does not vary with the column, with a lane for each row of the tile |
//! | block | as many vectors of a tile as the processor's registers hold: a piece of a row, or of several short ones |
//! | accumulator | one value for a whole block, in the processor's registers |
//! | register | one value for a whole block, in the L1 cache |
//!
//! The common instructions combine the accumulator with an operand that they read, and convert, straight from an array,
//! from lanes or from a register. So a chain of them stores nothing on the way. The other
//! instructions are loops from registers to a register.

mod accumulator;
mod arithmetic;
mod banks;
mod calls;
mod compile;
mod machine;
mod routine;
mod rows;
mod tiles;

use std::sync::atomic::AtomicU32;

use flatmul_core::Result;
use flatmul_core::rowwise::{FunctionOperands, Role};

pub use self::compile::compile;
pub use self::routine::Routine;
use super::tasks;
use crate::simd::Simd;
use crate::threads::Threads;

/// # Safety
/// The operands are those of the launch that is running, and the routine is their function's.
pub unsafe fn run<S: Simd>(
    simd: S,
    threads: &Threads,
    status: &AtomicU32,
    routine: &Routine,
    operands: &FunctionOperands,
) -> Result<()> {
    // A pattern borrows the geometry where it lies, and `?` would copy it.
    let found = operands.geometry(routine.function);
    let geometry = match found {
        Ok(ref geometry) => geometry,
        Err(error) => return Err(error),
    };
    // A table that differs from row to row is likely to be read whole.
    let elements =
        routine.function.arrays.iter().zip(&geometry.arrays).map(|(array, own)| match array.role {
            Role::Table if own.strides[0] > 0 => own.rows.saturating_mul(own.length),
            _ => own.length,
        });
    let tasks = tasks(threads, geometry.rows(), elements.fold(1, usize::max));
    // SAFETY: the caller's conditions, and one task has each row of the outputs.
    threads.run(tasks.count(), true, &|task, _| unsafe {
        tiles::run(simd, routine, operands, geometry, status, tasks.piece(task))
    });
    Ok(())
}
