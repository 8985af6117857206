//! From an instruction's [`Place`] to the addresses of a block's vectors.
//!
//! The accumulator has a fixed count of *slots*, a vector each. In a block with fewer vectors, the other slots repeat
//! some of those: they read the same memory, compute the same bits and store them again. So no instruction has a tail.

use flatmul_core::DType;
use flatmul_core::rowwise::{Function, Geometry, MAX_ARRAYS, Split};

use super::machine::{Block, Machine};
use super::routine::Place;
use crate::simd::{LANES, LINE, Line};

/// The most bytes from row to row for which the offsets within a block of several rows fit 32 bits.
const MAX_ROW_PITCH: usize = 1 << 27;

/// What lies at a vector's address.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Storage {
    /// Sixteen floats or integers of 32 bits.
    #[default]
    Words,
    BF16,
    F16,
    /// One word for all sixteen lanes.
    Broadcast,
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
    /// Which of those the current block has.
    current: usize,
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
        (lanes.address, lanes.storage) = (machine.lanes.as_ptr().expose_provenance(), Storage::Broadcast);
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
    pub fn enter(&mut self, block: &Block, full: [usize; 2]) {
        let shape = [block.rows, block.vectors];
        let current = usize::from(shape != full);
        self.current = current;
        if self.shapes[current] == shape {
            return;
        }
        self.shapes[current] = shape;
        let [rows, vectors] = shape.map(|size| size as u32);
        let (mut row_of, mut vector_of) = ([0; LANES], [0; LANES]);
        // For numbers up to 16, this product and shift is the quotient by `vectors`.
        let inverse = 256u32.div_ceil(vectors);
        for slot in 0..LANES {
            let own = (slot as u32).min(rows * vectors - 1);
            row_of[slot] = (own * inverse) >> 8;
            vector_of[slot] = own - row_of[slot] * vectors;
        }
        for (index, bank) in self.banks[..self.count].iter_mut().enumerate() {
            let (row_pitch, vector_pitch) = match index {
                Place::REGISTERS => (vectors * LINE as u32, LINE as u32),
                _ => (bank.row_pitch as u32, (bank.column_pitch * LANES) as u32),
            };
            for slot in 0..LANES {
                bank.offsets[current][slot] = row_of[slot] * row_pitch + vector_of[slot] * vector_pitch;
            }
        }
    }

    /// The vectors of the block that was entered last.
    #[inline(always)]
    pub fn vectors(&self, place: Place, block: &Block) -> Vectors<'_> {
        let bank = &self.banks[usize::from(place.bank)];
        let start = bank.address + usize::from(place.index) * bank.index_pitch;
        Vectors {
            first: start + block.row * bank.row_pitch + block.first * bank.column_pitch,
            offsets: &bank.offsets[self.current & 1],
            storage: bank.storage,
        }
    }
}
