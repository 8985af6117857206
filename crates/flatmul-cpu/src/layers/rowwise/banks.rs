//! From an instruction's [`Place`] to the addresses of a block's vectors.
//!
//! The accumulator has a fixed count of *slots*, a vector each. In a block with fewer vectors, the other slots repeat
//! some of those: they read the same memory, compute the same bits and store them again. So no instruction has a tail.

use flatmul_core::DType;
use flatmul_core::rowwise::{Function, Geometry, MAX_ARRAYS, Split};

use super::machine::{Block, LANE_NUMBERS, Machine};
use super::routine::Place;
use crate::simd::{Aligned, LANES, LINE, Line, MAX_ROWS, Simd};

/// The most bytes from row to row for which the offsets within a block of several rows fit 32 bits.
const MAX_ROW_PITCH: usize = 1 << 27;

/// Line `n - 1` has each lane's number divided by `n`.
static QUOTIENTS: Aligned<[Line; MAX_ROWS]> = {
    let (mut lines, mut index) = ([[0; LANES]; MAX_ROWS], 0);
    while index < MAX_ROWS * LANES {
        lines[index / LANES][index % LANES] = (index % LANES / (index / LANES + 1)) as u32;
        index += 1;
    }
    Aligned(lines)
};

/// The type of the elements at a vector's address.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Storage {
    /// Floats or integers of 32 bits.
    #[default]
    Words,
    BF16,
    F16,
}

/// The registers, the lanes, or one array. Pitches count bytes.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Bank {
    /// From a block's first vector to that of each slot: in a full block, and in the latest smaller one.
    offsets: [Line; 2],
    /// Of the tile's first column in its first row.
    address: usize,
    row_pitch: usize,
    column_pitch: usize,
    /// From one [`Place::index`] to the next.
    index_pitch: usize,
    storage: Storage,
}

/// The vectors of one operand.
#[derive(Clone, Copy)]
pub struct Vectors<'a> {
    first: usize,
    offsets: &'a Line,
    pub storage: Storage,
}

impl Vectors<'_> {
    #[inline(always)]
    pub fn address(self, slot: usize) -> usize {
        self.first + self.offsets[slot] as usize
    }
}

#[derive(Default)]
pub struct Banks {
    banks: [Bank; Place::ARRAYS + MAX_ARRAYS],
    count: usize,
    /// The rows and the vectors in each row, for each of [`Bank::offsets`].
    shapes: [[usize; 2]; 2],
    /// Whether the current block has the second of those.
    is_smaller: bool,
    /// Whether an array that is read or written by column has gaps between its elements, or repeats one.
    pub has_gaps: bool,
}

impl Banks {
    /// Whether a block can have several rows.
    #[inline]
    pub fn reach_across_rows(geometry: &Geometry) -> bool {
        geometry.arrays.iter().all(|array| array.strides[0] <= MAX_ROW_PITCH / size_of::<f32>())
    }

    /// Describes the memory of a machine that runs `function`.
    pub fn describe(&mut self, machine: &Machine<'_>, function: &Function) {
        let [registers, lanes, arrays @ ..] = &mut self.banks;
        registers.address = machine.spare.as_ptr().expose_provenance();
        registers.index_pitch = machine.register_lines * LINE;
        lanes.address = machine.lanes.as_ptr().expose_provenance();
        (lanes.row_pitch, lanes.index_pitch) = (size_of::<u32>(), LINE);
        for (index, (bank, array)) in arrays.iter_mut().zip(function.arrays).enumerate() {
            let Some(split) = array.split else { continue };
            let (placement, dtype) = (&machine.geometry.arrays[index], machine.operands.array(index).dtype);
            let size = dtype.size();
            bank.row_pitch = placement.strides[0] * size;
            (bank.column_pitch, bank.index_pitch) = match split {
                Split::Whole | Split::Halves => (size, machine.geometry.width * size),
                Split::Pairs => (2 * size, LANES * size),
            };
            bank.storage = match dtype {
                DType::BF16 => Storage::BF16,
                DType::F16 => Storage::F16,
                _ => Storage::Words,
            };
            self.has_gaps |= placement.step != 1;
        }
        self.count = Place::ARRAYS + function.arrays.len();
    }

    /// Sets the address of an array's row for the tile's first row.
    #[inline(always)]
    pub fn point(&mut self, array: usize, address: usize) {
        self.banks[Place::ARRAYS + array].address = address;
    }

    /// Readies the offsets for a block. `full` is the most rows and vectors that a block of this call has.
    #[inline(always)]
    pub fn enter(&mut self, s: impl Simd, block: &Block, full: [usize; 2]) {
        let shape = [block.rows, block.vectors];
        self.is_smaller = shape != full;
        if self.shapes[usize::from(self.is_smaller)] != shape {
            s.enter(
                #[inline(always)]
                move || self.lay_out(shape),
            );
        }
    }

    #[inline(always)]
    fn lay_out(&mut self, shape @ [rows, vectors]: [usize; 2]) {
        let which = usize::from(self.is_smaller);
        self.shapes[which] = shape;
        let (mut row_of, mut vector_of) = ([0; LANES], [0; LANES]);
        for (slot, &row) in QUOTIENTS.0[vectors - 1].iter().enumerate() {
            row_of[slot] = row.min(rows as u32 - 1);
            vector_of[slot] = LANE_NUMBERS[slot] - row * vectors as u32;
        }
        for (index, bank) in self.banks[..self.count].iter_mut().enumerate() {
            let (row_pitch, vector_pitch) = match index {
                Place::REGISTERS => (vectors * LINE, LINE),
                _ => (bank.row_pitch, bank.column_pitch * LANES),
            };
            let mut offsets = [0; LANES];
            for (slot, offset) in offsets.iter_mut().enumerate() {
                *offset = row_of[slot] * row_pitch as u32 + vector_of[slot] * vector_pitch as u32;
            }
            bank.offsets[which] = offsets;
        }
    }

    /// The vectors of a block with the shape of the one that was entered last.
    #[inline(always)]
    pub fn vectors(&self, place: Place, block: Block) -> Vectors<'_> {
        let bank = &self.banks[usize::from(place.bank)];
        let start = bank.address + usize::from(place.index) * bank.index_pitch;
        Vectors {
            first: start + block.row * bank.row_pitch + block.first * bank.column_pitch,
            offsets: &bank.offsets[usize::from(self.is_smaller)],
            storage: bank.storage,
        }
    }
}
