//! Runs row-wise functions. A function becomes a list of instructions on *registers*, each of which holds many
//! vectors. An instruction is a tight loop over those, so that choosing it costs little. The loops are compiled once
//! for each instruction set, whatever the functions, and are as fast for a caller that is built without optimization.
//!
//! A *tile* is up to sixteen neighbouring rows, as many as a register has room for, or a piece of one long row. A value
//! that varies with the column takes a register. Any other takes one vector, with a lane for each row of the tile.

mod arithmetic;
mod machine;
mod routine;
mod rows;

use std::sync::atomic::AtomicU32;

use flatmul_core::Result;
use flatmul_core::rowwise::{FunctionOperands, Role};

use self::machine::Machine;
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
    let geometry = &operands.geometry(routine.function)?;
    // A table that differs from row to row is likely to be read whole.
    let elements =
        routine.function.arrays.iter().zip(&geometry.arrays).map(|(array, own)| match array.role {
            Role::Table if own.strides[0] > 0 => own.rows.saturating_mul(own.length),
            _ => own.length,
        });
    let tasks = tasks(geometry.rows(), elements.fold(1, usize::max));
    // SAFETY: the caller's conditions, and one task has each row of the outputs.
    threads.run(tasks.count(), true, &|task, _| unsafe {
        Machine::run(simd, routine, operands, geometry, status, tasks.piece(task))
    });
    Ok(())
}
