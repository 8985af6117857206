//! Runs the instructions for one block, with the accumulator in the processor's registers.

use flatmul_core::DType;

use super::banks::{Banks, Storage};
use super::calls::call;
use super::machine::{Block, Machine};
use super::routine::Instruction;
use crate::memory::{exclusive, shared};
use crate::simd::math::{load_bf16, store_floats};
use crate::simd::{LANES, MAX_ROWS, Simd, unroll};

/// The vectors in the accumulator: as many as a product's register tile has rows.
pub const fn slots<S: Simd>() -> usize {
    S::FLOAT_ROWS
}

/// # Safety
/// A `T` lies at the address, aligned and initialized, and nothing writes it while the reference lives.
#[inline(always)]
unsafe fn at<'a, T>(address: usize) -> &'a T {
    // SAFETY: the caller's conditions.
    unsafe { &*std::ptr::with_exposed_provenance(address) }
}

/// Returns false, having changed nothing but lanes and registers, if an [`Instruction::Choose`] fails.
///
/// # Safety
/// The banks are the machine's, and have entered the block, which is in its tile. The body's registers are reserved.
/// A direct body has a block of whole vectors without gaps.
#[inline(always)]
pub unsafe fn run<S: Simd>(
    s: S,
    machine: &Machine<'_>,
    banks: &mut Banks,
    block: &Block,
    body: &[Instruction],
) -> bool {
    let mut held = [s.zero(); MAX_ROWS];
    /// The vector of a slot, from an operand with that storage.
    macro_rules! read {
        (Words, $address:expr) => {
            s.load(read!($address))
        };
        (BF16, $address:expr) => {
            load_bf16(s, read!($address))
        };
        (F16, $address:expr) => {
            s.load_f16(read!($address))
        };
        (Broadcast, $address:expr) => {
            s.splat_bits(*read!($address))
        };
        ($address:expr) => {{
            let address = $address;
            // SAFETY: the vector is in a register, in lanes, or in a row of an input or of this task's own.
            unsafe { at(address) }
        }};
    }
    /// Sets each slot to `$result`, in which `$x` is the slot's vector of an operand with one of these storages.
    macro_rules! update {
        ($place:expr, |$slot:ident, $x:ident| $result:expr) => {
            update!($place, [Words BF16 F16] Broadcast, |$slot, $x| $result)
        };
        ($place:expr, [$($storage:ident)*] $last:ident, |$slot:ident, $x:ident| $result:expr) => {{
            let from = banks.vectors($place, block);
            match from.storage {
                $(Storage::$storage => update!(@ from, $storage, $slot, $x, $result),)*
                _ => update!(@ from, $last, $slot, $x, $result),
            }
        }};
        (@ $from:ident, $storage:ident, $slot:ident, $x:ident, $result:expr) => {
            unroll!($slot < slots::<S>(), of 12, {
                let $x = read!($storage, $from.address($slot));
                held[$slot] = $result;
            })
        };
    }
    let rows = block.row..block.row + block.rows;
    let (mut left, mut loop_body, mut turns) = (body.iter(), body.iter(), 0..0);
    while let Some(instruction) = left.next() {
        match *instruction {
            Instruction::Load(from) => update!(from, |slot, x| x),
            Instruction::Add(from) => update!(from, |slot, x| s.add(held[slot], x)),
            Instruction::Sub(from) => update!(from, |slot, x| s.sub(held[slot], x)),
            Instruction::Mul(from) => update!(from, |slot, x| s.mul(held[slot], x)),
            Instruction::AddProduct(first, second) => {
                let second = banks.vectors(second, block);
                if second.storage == Storage::Broadcast {
                    update!(first, |slot, x| s.mul_add(
                        x,
                        read!(Broadcast, second.address(slot)),
                        held[slot]
                    ));
                } else {
                    update!(first, |slot, x| s.mul_add(x, read!(Words, second.address(slot)), held[slot]));
                }
            }
            Instruction::Neg => {
                unroll!(slot < slots::<S>(), of 12, { held[slot] = s.xor(held[slot], s.splat(-0.0)) })
            }
            Instruction::Select { condition, otherwise } => {
                if machine.lanes(condition.index.into())[rows.clone()].iter().any(|lane| lane.get() == 0) {
                    let condition = banks.vectors(condition, block);
                    update!(otherwise, [Words] Broadcast, |slot, x| {
                        s.select_less(s.zero(), read!(Broadcast, condition.address(slot)), held[slot], x)
                    });
                }
            }
            Instruction::Store(to) => {
                let to = banks.vectors(to, block);
                macro_rules! write {
                    ($dtype:expr) => {
                        unroll!(slot < slots::<S>(), of 12, {
                            // SAFETY: the vector is in a register, or in a row of this task's own.
                            let bytes = unsafe { exclusive(to.address(slot), 0..LANES * $dtype.size()) };
                            store_floats(s, $dtype, held[slot], bytes, 0);
                        })
                    };
                }
                match to.storage {
                    Storage::BF16 => write!(DType::BF16),
                    Storage::F16 => write!(DType::F16),
                    Storage::Words | Storage::Broadcast => write!(DType::F32),
                }
            }
            Instruction::Choose { array, row } => {
                let (array, picks) = (usize::from(array), &machine.lanes(row.into())[rows.clone()]);
                let (placement, pick) = (&machine.geometry.arrays[array], picks[0].get());
                if pick as usize >= placement.rows || picks[1..].iter().any(|other| other.get() != pick) {
                    return false;
                }
                let stride = placement.row_stride * machine.operands.array(array).dtype.size();
                banks.point(array, machine.starts[array] + pick as usize * stride);
            }
            Instruction::Element { array, column, to } => {
                let (placement, start) =
                    (&machine.geometry.arrays[usize::from(array)], machine.starts[usize::from(array)]);
                let (columns, to) = (machine.lanes(column.into()), machine.lanes(to.into()));
                for row in rows.clone() {
                    // A negative column is a large one here, and so past the row's end.
                    let column = columns[row].get() as usize;
                    to[row].set(if column < placement.length {
                        let own = row * placement.strides[0] + column * placement.step;
                        // SAFETY: the element is in a row of an f32 input.
                        unsafe { shared(start, own..own + 1)[0] }
                    } else {
                        0
                    });
                }
            }
            Instruction::Loop { counter, bounds } => {
                let [start, end] = bounds.map(|bound| machine.lanes(bound.into())[0].get().cast_signed());
                (turns, loop_body) = (start..end, left.clone());
                match turns.next() {
                    Some(turn) => machine.lanes[usize::from(counter)].set([turn.cast_unsigned(); LANES]),
                    None => _ = left.find(|later| matches!(later, Instruction::EndLoop { .. })),
                }
            }
            Instruction::EndLoop { counter } => {
                if let Some(turn) = turns.next() {
                    machine.lanes[usize::from(counter)].set([turn.cast_unsigned(); LANES]);
                    left = loop_body.clone();
                }
            }
            Instruction::Call(ref work) => {
                call(s, machine, block, work);
                // Otherwise the compiler would save the accumulator around the call.
                held = [s.zero(); MAX_ROWS];
            }
        }
    }
    true
}
