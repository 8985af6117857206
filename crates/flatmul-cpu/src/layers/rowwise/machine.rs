//! What instructions work on: a call's arrays, the memory for its values, and the current tile.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::AtomicU32;

use flatmul_core::rowwise::{FunctionOperands, Geometry, Id, MAX_ARRAYS};

use super::arithmetic::{Lines, apply_all};
use super::routine::{Pick, Register, RowInstruction};
use super::rows::{BlockRows, Row};
use crate::memory::shared;
use crate::sequence::report_bad_index;
use crate::simd::{LANES, Line, Simd};

pub const LANE_NUMBERS: Line = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// Vectors that may not be initialized.
pub type Spare<'a> = &'a [Cell<MaybeUninit<Line>>];

/// Some vectors of some rows of a tile. A register has them row by row.
#[derive(Clone, Copy)]
pub struct Block {
    pub row: usize,
    pub rows: usize,
    /// The first column.
    pub first: usize,
    /// In each row.
    pub vectors: usize,
}

/// Only [`super::tiles::run`] makes one, and all that takes a machine relies on that function's conditions.
pub struct Machine<'a> {
    pub operands: &'a FunctionOperands,
    pub geometry: &'a Geometry,
    pub status: &'a AtomicU32,
    /// One vector for each value.
    pub lanes: Lines<'a>,
    /// For each of a stage's reductions, one vector for each row of the tile.
    pub partials: Lines<'a>,
    /// The room for registers, and the part of it that is initialized.
    pub spare: Spare<'a>,
    pub registers: Lines<'a>,
    /// The room in one register.
    pub register_lines: usize,
    /// For each array, the address of the tile's first row.
    pub starts: [usize; MAX_ARRAYS],
    /// The rows in the tile.
    pub rows: usize,
}

/// Fills each line with its own bits.
#[inline(always)]
pub fn initialize(lines: Spare<'_>, bits: impl Fn(usize) -> u32) -> Lines<'_> {
    for (index, line) in lines.iter().enumerate() {
        line.set(MaybeUninit::new([bits(index); LANES]));
    }
    // SAFETY: the two types have one layout, and the lines were initialized just now. Nothing stores an uninitialized one.
    unsafe { std::slice::from_raw_parts(lines.as_ptr().cast(), lines.len()) }
}

impl<'a> Machine<'a> {
    /// Initializes the first `count` registers, unless that has been done. Most calls never need those of a staged body.
    #[inline(always)]
    pub fn reserve(&mut self, count: usize) {
        if self.registers.len() < count * self.register_lines {
            self.registers = initialize(&self.spare[..count * self.register_lines], |_| 0);
        }
    }

    #[inline(always)]
    pub fn register(&self, register: Register, block: &Block) -> Lines<'a> {
        &self.registers[register * self.register_lines..][..block.rows * block.vectors]
    }

    /// A value for each row of the tile. Later lanes hold anything.
    #[inline(always)]
    pub fn lanes(&self, id: Id) -> &'a [Cell<u32>; LANES] {
        self.lanes[id].as_array_of_cells()
    }

    /// An array's rows, from row `first` of the tile on.
    #[inline(always)]
    pub fn array(&self, Pick { array, row }: Pick, first: usize) -> BlockRows<'a> {
        let (placement, dtype) = (&self.geometry.arrays[array], self.operands.array(array).dtype);
        let stride = placement.strides[0] * dtype.size();
        let address = self.starts[array] + first * stride;
        BlockRows {
            first: Row { address, length: placement.length, step: placement.step, dtype },
            stride,
            picks: row
                .map(|row| (&self.lanes(row)[first..], placement.rows, placement.row_stride * dtype.size())),
        }
    }

    /// Computes values in lanes, for at least these rows of the tile.
    #[inline(always)]
    pub fn execute<S: Simd>(&self, s: S, instructions: &[RowInstruction], rows: Range<usize>) {
        for instruction in instructions {
            match instruction {
                RowInstruction::Apply(operations) => apply_all(s, operations, self.lanes, 1, 1),
                _ => self.fetch(instruction, rows.clone()),
            }
        }
    }

    /// Does an instruction that is not arithmetic, and so is the same for all instruction sets.
    #[inline(never)]
    fn fetch(&self, instruction: &RowInstruction, rows: Range<usize>) {
        let arrays = &self.geometry.arrays;
        let fill = |to: Id, bits: u32| self.lanes[to].set([bits; LANES]);
        match *instruction {
            RowInstruction::Apply(_) => unreachable!("arithmetic fetches nothing"),
            RowInstruction::Scalar { index, to } => fill(to, self.operands.scalars[index]),
            RowInstruction::Width { to } => fill(to, self.geometry.width as u32),
            RowInstruction::Length { array, to } => fill(to, arrays[array].length as u32),
            RowInstruction::Rows { array, to } => fill(to, arrays[array].rows as u32),
            RowInstruction::Index { array, to } => {
                let stride = arrays[array].strides[0];
                // SAFETY: the array is an input with one word for each row.
                let index =
                    |row: usize| unsafe { shared(self.starts[array], row * stride..row * stride + 1)[0] };
                if stride == 0 {
                    fill(to, index(0));
                } else {
                    rows.for_each(|row| self.lanes(to)[row].set(index(row)));
                }
            }
            RowInstruction::Gather { pick, column, to } => {
                let array = self.array(pick, 0);
                for row in rows {
                    let column = self.lanes(column)[row].get() as usize;
                    // SAFETY: the array is an input. A negative column is a large one here, and so past the row's end.
                    self.lanes(to)[row].set(unsafe { array.row(row).get::<1>(column)[0] });
                }
            }
            RowInstruction::CheckIndex { array, index, live } => {
                let (indices, count) = (self.lanes[index].get(), arrays[array].rows as u32);
                let is_bad = |row: usize| indices[row] >= count;
                let is_live = |row: usize| live.is_none_or(|live| self.lanes(live)[row].get() != 0);
                // A look at all the lanes takes a few vector instructions, and most often settles it.
                if (0..LANES).fold(false, |any, row| any | is_bad(row))
                    && rows.into_iter().any(|row| is_bad(row) && is_live(row))
                {
                    report_bad_index(self.status);
                }
            }
        }
    }
}
