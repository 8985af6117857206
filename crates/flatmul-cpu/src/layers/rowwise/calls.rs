//! The instructions that are loops over registers.

use flatmul_core::rowwise::Split;

use super::arithmetic::apply_all;
use super::machine::{Block, LANE_NUMBERS, Machine};
use super::routine::{Access, Call, Pick, Register};
use super::rows::Span;
use crate::simd::{LANES, Simd};

#[inline(always)]
pub fn call<S: Simd>(s: S, machine: &Machine<'_>, block: Block, call: &Call) {
    match call {
        Call::Apply(operations) => {
            let count = block.rows * block.vectors;
            apply_all(s, operations, machine.registers, machine.register_lines, count);
        }
        _ => s.enter(
            #[inline(always)]
            move || transfer(s, machine, &block, call),
        ),
    }
}

#[inline(always)]
fn transfer<S: Simd>(s: S, machine: &Machine<'_>, block: &Block, call: &Call) {
    let lines = |register| machine.register(register, block);
    match *call {
        Call::Apply(_) => unreachable!("arithmetic has its own function"),
        Call::Row(ref instruction) => {
            machine.execute(s, std::slice::from_ref(instruction), block.row..block.row + block.rows);
        }
        Call::Column { to } => {
            for (to, vector) in lines(to).iter().zip((0..block.vectors).cycle()) {
                let first = s.splat_bits((block.first + vector * LANES) as u32);
                to.set(s.store(s.add_integers(first, s.load(&LANE_NUMBERS))));
            }
        }
        // SAFETY: the rows are an input's, or this task's own.
        Call::Load { access, to } => unsafe {
            machine.array(access.pick, block.row).load(s, span(machine, block, access), lines(to))
        },
        // SAFETY: the rows are this task's own.
        Call::Store { access, from } => unsafe {
            machine.array(access.pick, block.row).store(s, span(machine, block, access), lines(from))
        },
        Call::Gather { pick, columns, to } => gather(machine, block, pick, columns, to),
        Call::Unzip([a, b]) => {
            for (a, b) in lines(a).iter().zip(lines(b)) {
                let [even, odd] = s.unzip([s.load(&a.get()), s.load(&b.get())]);
                a.set(s.store(even));
                b.set(s.store(odd));
            }
        }
        Call::Zip { from: [a, b], to: [low, high] } => {
            let (b, low, high) = (lines(b), lines(low), lines(high));
            for (i, a) in lines(a).iter().enumerate() {
                let [first, second] = s.zip(s.load(&a.get()), s.load(&b[i].get()));
                low[i].set(s.store(first));
                high[i].set(s.store(second));
            }
        }
        Call::Accumulate { factors, reduction } => reduce(
            s,
            machine,
            block,
            (factors, reduction),
            #[inline(always)]
            |a, b, sum| s.mul_add(a, b, sum),
        ),
        Call::Maximize { from, reduction } => reduce(
            s,
            machine,
            block,
            ([from; 2], reduction),
            #[inline(always)]
            |a, _, largest| s.max(a, largest),
        ),
    }
}

#[inline(always)]
fn span(machine: &Machine<'_>, block: &Block, Access { split, part, .. }: Access) -> Span {
    let width = machine.geometry.width;
    let [start, distance, end] = match split {
        Split::Whole | Split::Halves => [part * width + block.first, LANES, (part + 1) * width],
        Split::Pairs => [2 * block.first + part * LANES, 2 * LANES, 2 * width],
    };
    Span { start, distance, end, vectors: block.vectors }
}

#[inline(never)]
fn gather(machine: &Machine<'_>, block: &Block, pick: Pick, columns: Register, to: Register) {
    let array = machine.array(pick, block.row);
    for (i, (to, columns)) in
        machine.register(to, block).iter().zip(machine.register(columns, block)).enumerate()
    {
        let (row, mut values) = (array.row(i / block.vectors), columns.get());
        for value in &mut values {
            // SAFETY: the array is an input. A negative column is a large one here, and so past the row's end.
            *value = unsafe { row.get::<1>(*value as usize)[0] };
        }
        to.set(values);
    }
}

/// Takes each row's vectors, in order, into its one vector of partial results. So lane `i` has every sixteenth column
/// from column `i` on, however the row is cut into blocks.
#[inline(always)]
fn reduce<S: Simd>(
    s: S,
    machine: &Machine<'_>,
    block: &Block,
    ([a, b], reduction): ([Register; 2], usize),
    take: impl Fn(S::V, S::V, S::V) -> S::V,
) {
    let left = machine.geometry.width - block.first;
    let (a, b, whole) =
        (machine.register(a, block), machine.register(b, block), block.vectors.min(left / LANES));
    for (row, partial) in
        machine.partials[reduction * machine.rows + block.row..][..block.rows].iter().enumerate()
    {
        let (a, b) = (&a[row * block.vectors..][..block.vectors], &b[row * block.vectors..][..block.vectors]);
        let mut own = s.load(&partial.get());
        for (a, b) in a[..whole].iter().zip(b) {
            own = take(s.load(&a.get()), s.load(&b.get()), own);
        }
        if whole < block.vectors {
            let all = take(s.load(&a[whole].get()), s.load(&b[whole].get()), own);
            own = s.select_less(s.load(&LANE_NUMBERS), s.splat_bits((left % LANES) as u32), all, own);
        }
        partial.set(s.store(own));
    }
}
