//! Runs a body's instructions for a run of blocks, with the accumulator in the processor's registers.

use flatmul_core::DType;

use super::banks::{Banks, Storage};
use super::calls::call;
use super::machine::{Block, Machine};
use super::routine::{Body, Instruction, Place};
use crate::memory::{exclusive, shared};
use crate::simd::math::{load_bf16, store_floats};
use crate::simd::{LANES, MAX_ROWS, Simd, unroll};

/// The vectors in the accumulator: as many as a product's register tile has rows. The portable set has room for too few
/// to pay for choosing an instruction, so its accumulator is in memory, and its instructions are loops.
pub const fn slots<S: Simd>() -> usize {
    if S::UNROLLS_STEPS { S::FLOAT_ROWS } else { MAX_ROWS }
}

/// Blocks of one shape, from `first` on. They lie side by side in the same rows, or else one below the other.
#[derive(Clone, Copy)]
pub struct Run {
    pub first: Block,
    pub count: usize,
    pub is_down: bool,
}

/// # Safety
/// A `T` lies at the address, aligned and initialized, and nothing writes it while the reference lives.
#[inline(always)]
unsafe fn at<'a, T>(address: usize) -> &'a T {
    // SAFETY: the caller's conditions.
    unsafe { &*std::ptr::with_exposed_provenance(address) }
}

/// Returns how many blocks it has done. It stops at one for which an [`Instruction::Choose`] fails, and has then changed
/// nothing of that block but lanes and registers.
///
/// # Safety
/// The banks are the machine's, and have entered the first block. The blocks are in the machine's tile, and the body's
/// registers are reserved. A direct body has blocks of whole vectors without gaps.
#[inline(always)]
pub unsafe fn run<S: Simd>(s: S, machine: &Machine<'_>, banks: &mut Banks, run: Run, body: &Body) -> usize {
    let (mut block, mut done, mut held) = (run.first, 0, [s.zero(); MAX_ROWS]);
    macro_rules! each_slot {
        ($slot:ident, $body:block) => {
            if const { S::UNROLLS_STEPS } {
                unroll!($slot < slots::<S>(), of 12, $body)
            } else {
                #[allow(clippy::needless_range_loop, reason = "most bodies also find an operand by the slot")]
                for $slot in 0..(block.rows * block.vectors).min(MAX_ROWS) $body
            }
        };
    }
    /// The vector at an address, from that storage.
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
        (Lane, $address:expr) => {
            s.splat_bits(*read!($address))
        };
        ($address:expr) => {{
            let address = $address;
            // SAFETY: the vector is in a register, in lanes, or in a row of an input or of this task's own.
            unsafe { at(address) }
        }};
    }
    /// Does `$body` for each slot, with the slot's vector of an operand as `$x`. A `wide` one has 32-bit elements.
    macro_rules! with {
        ($place:expr, |$slot:ident, $x:ident| $body:expr) => { with!(@ [BF16 F16] $place, $slot, $x, $body) };
        (wide $place:expr, |$slot:ident, $x:ident| $body:expr) => { with!(@ [] $place, $slot, $x, $body) };
        (@ [$($narrow:ident)*] $place:expr, $slot:ident, $x:ident, $body:expr) => {{
            let from = banks.vectors($place, block);
            if usize::from($place.bank) == Place::LANES {
                with!(@ Lane, from, $slot, $x, $body)
            } $(else if from.storage == Storage::$narrow {
                with!(@ $narrow, from, $slot, $x, $body)
            })* else {
                with!(@ Words, from, $slot, $x, $body)
            }
        }};
        (@ $storage:ident, $from:ident, $slot:ident, $x:ident, $body:expr) => {
            each_slot!($slot, {
                let $x = read!($storage, $from.address($slot));
                $body;
            })
        };
    }
    // The next block beside this one has the same rows, and so the same values in lanes.
    let again = body.instructions[if run.is_down { 0 } else { body.spreads }..].iter();
    let (mut left, mut loop_body, mut turns) = (body.instructions.iter(), again.clone(), 0..0);
    loop {
        let Some(instruction) = left.next() else {
            done += 1;
            if done == run.count {
                return done;
            } else if run.is_down {
                block.row += block.rows;
            } else {
                block.first += block.vectors * LANES;
            }
            left = again.clone();
            continue;
        };
        match *instruction {
            Instruction::Load(from) => with!(from, |slot, x| held[slot] = x),
            Instruction::Add(from) => with!(from, |slot, x| held[slot] = s.add(held[slot], x)),
            Instruction::Sub(from) => with!(from, |slot, x| held[slot] = s.sub(held[slot], x)),
            Instruction::Mul(from) => with!(from, |slot, x| held[slot] = s.mul(held[slot], x)),
            Instruction::AddProduct(first, second) => {
                let factors = banks.vectors(second, block);
                if usize::from(second.bank) == Place::LANES {
                    with!(first, |slot, x| held[slot] =
                        s.mul_add(x, read!(Lane, factors.address(slot)), held[slot]));
                } else {
                    with!(first, |slot, x| held[slot] =
                        s.mul_add(x, read!(Words, factors.address(slot)), held[slot]));
                }
            }
            Instruction::Neg => each_slot!(slot, { held[slot] = s.xor(held[slot], s.splat(-0.0)) }),
            Instruction::Select { condition, otherwise } => {
                let lanes = machine.lanes[usize::from(condition.index)].get();
                if lanes.iter().fold(false, |any, &lane| any | (lane == 0)) {
                    let conditions = banks.vectors(condition, block);
                    with!(wide otherwise, |slot, x| {
                        held[slot] = s.select_less(s.zero(), read!(Lane, conditions.address(slot)), held[slot], x)
                    });
                }
            }
            Instruction::Sum { factor } => {
                if block.rows == 1 && block.vectors == slots::<S>() {
                    let partial = &machine.partials[block.row];
                    let mut sum = s.load(&partial.get());
                    match factor {
                        Some(factor) => with!(wide factor, |slot, x| sum = s.mul_add(held[slot], x, sum)),
                        None => each_slot!(slot, { sum = s.mul_add(held[slot], held[slot], sum) }),
                    }
                    partial.set(s.store(sum));
                    left = [].iter();
                }
            }
            Instruction::Store(to) => {
                let to = banks.vectors(to, block);
                macro_rules! write {
                    ($dtype:expr) => {
                        each_slot!(slot, {
                            // SAFETY: the vector is in a register, or in a row of this task's own.
                            let bytes = unsafe { exclusive(to.address(slot), 0..LANES * $dtype.size()) };
                            store_floats(s, $dtype, held[slot], bytes, 0);
                        })
                    };
                }
                match to.storage {
                    Storage::BF16 => write!(DType::BF16),
                    Storage::F16 => write!(DType::F16),
                    Storage::Words => write!(DType::F32),
                }
            }
            Instruction::Choose { array, row } => {
                let (array, picks) =
                    (usize::from(array), &machine.lanes(row.into())[block.row..][..block.rows]);
                let (placement, pick) = (&machine.geometry.arrays[array], picks[0].get());
                if pick as usize >= placement.rows || picks[1..].iter().any(|other| other.get() != pick) {
                    return done;
                }
                let stride = placement.row_stride * machine.operands.array(array).dtype.size();
                banks.point(array, machine.starts[array] + pick as usize * stride);
            }
            Instruction::Element { array, column, to } => {
                let (placement, start) =
                    (&machine.geometry.arrays[usize::from(array)], machine.starts[usize::from(array)]);
                let (columns, to) = (machine.lanes(column.into()), machine.lanes(to.into()));
                for row in block.row..block.row + block.rows {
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
                if S::UNROLLS_STEPS {
                    held = [s.zero(); MAX_ROWS];
                }
            }
        }
    }
}
