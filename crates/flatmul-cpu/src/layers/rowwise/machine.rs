//! Runs a routine's instructions on some rows of a call.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::AtomicU32;

use flatmul_core::rowwise::{FunctionOperands, Geometry, Id, MAX_ARRAYS, MAX_VALUES, Node, Split};

use super::arithmetic::{Lines, apply, fold};
use super::routine::{Access, Instruction, Routine, Slot, Stage};
use super::rows::{Row, Span, TileRows};
use crate::memory::shared;
use crate::sequence::report_bad_index;
use crate::simd::math::unzip;
use crate::simd::{Aligned, LANES, Line, Simd};

/// The vectors in all registers together, if they are not too many to have one each. They fit a small L1 cache.
const CACHED_LINES: usize = 384;

/// The most vectors in one register. More would save no time, and a task has to clear them.
const REGISTER_LINES: usize = 40;

/// A value takes its lanes and at most two registers. Each output may take two more.
const MAX_LINES: usize = 3 * MAX_VALUES + 4 * MAX_ARRAYS;

const LANE_NUMBERS: Line = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

pub struct Machine<'a, S> {
    simd: S,
    routine: &'a Routine,
    operands: &'a FunctionOperands,
    geometry: &'a Geometry,
    status: &'a AtomicU32,
    /// One vector for each value.
    lanes: Lines<'a>,
    registers: Lines<'a>,
    /// The room in one register.
    register_lines: usize,
    /// For each array, the address of the tile's first row.
    starts: [usize; MAX_ARRAYS],
    /// The tile's rows, its first column, and its vectors in each row. A tile of several rows has them whole.
    rows: usize,
    first: usize,
    vectors: usize,
}

impl<'a, S: Simd> Machine<'a, S> {
    /// # Safety
    /// The operands are those of the launch that is running, with their function's routine and their geometry.
    /// Nothing else reaches these rows of the outputs. Only this makes a machine, so its methods rely on that.
    pub unsafe fn run(
        simd: S,
        routine: &'a Routine,
        operands: &'a FunctionOperands,
        geometry: &'a Geometry,
        status: &'a AtomicU32,
        mut rows: Range<usize>,
    ) {
        let (room, in_row) =
            ((CACHED_LINES / routine.registers).clamp(1, REGISTER_LINES), geometry.width.div_ceil(LANES));
        let (vectors, most_rows) =
            (in_row.div_ceil(in_row.div_ceil(room)), (room / in_row).clamp(1, LANES).min(rows.len()));
        let (values, register_lines) = (routine.function.values.len(), vectors * most_rows);
        let mut memory = Aligned([const { MaybeUninit::<Line>::uninit() }; MAX_LINES]);
        let used = &mut memory.0[..values + routine.registers * register_lines];
        used.fill(MaybeUninit::new([0; LANES]));
        // SAFETY: these were initialized just now.
        let (lanes, registers) =
            Cell::from_mut(unsafe { used.assume_init_mut() }).as_slice_of_cells().split_at(values);
        let mut machine = Machine {
            simd,
            routine,
            operands,
            geometry,
            status,
            lanes,
            registers,
            register_lines,
            starts: [0; MAX_ARRAYS],
            rows: 1,
            first: 0,
            vectors,
        };
        machine.execute(&routine.setup);
        while !rows.is_empty() {
            let position = geometry.position(rows.start);
            let arrays = operands.arrays.iter().flatten().zip(&geometry.arrays);
            for (start, (operand, placement)) in machine.starts.iter_mut().zip(arrays) {
                *start = operand.address + placement.offset(&position) * operand.dtype.size();
            }
            machine.rows = most_rows.min(rows.len()).min(geometry.sizes[0] - position[0]);
            routine.stages.iter().for_each(|stage| machine.stage(stage, vectors));
            rows.start += machine.rows;
        }
    }

    fn stage(&mut self, stage: &Stage, vectors: usize) {
        self.execute(&stage.before);
        if stage.live.is_some_and(|live| self.lanes[live].get()[..self.rows].iter().all(|&lane| lane == 0)) {
            return;
        }
        self.vectors = vectors;
        self.execute(&stage.spreads);
        for reduction in &stage.reductions {
            let neutral = if reduction.is_sum { 0.0 } else { f32::NEG_INFINITY };
            self.lines(reduction.partial)[..self.rows]
                .iter()
                .for_each(|line| line.set([neutral.to_bits(); LANES]));
        }
        self.first = 0;
        while self.first < self.geometry.width {
            self.vectors = vectors.min((self.geometry.width - self.first).div_ceil(LANES));
            self.execute(&stage.body);
            self.first += vectors * LANES;
        }
        for reduction in &stage.reductions {
            let mut results = [0; LANES];
            for (result, partial) in results.iter_mut().zip(&self.lines(reduction.partial)[..self.rows]) {
                let larger = |a: f32, b: f32| if b > a { b } else { a };
                let joined = if reduction.is_sum {
                    fold(partial.get(), |a, b| a + b)
                } else {
                    fold(partial.get(), larger)
                };
                *result = joined.to_bits();
            }
            self.lanes[reduction.id].set(results);
        }
    }

    #[inline(always)]
    fn lines(&self, slot: Slot) -> Lines<'a> {
        match slot {
            Slot::Lanes(id) => std::slice::from_ref(&self.lanes[id]),
            Slot::Register(number) => {
                &self.registers[number * self.register_lines..][..self.rows * self.vectors]
            }
        }
    }

    /// The vectors of a register that belong to one row of the tile.
    #[inline(always)]
    fn of_row(&self, lines: Lines<'a>, row: usize) -> Lines<'a> {
        &lines[row * self.vectors..][..self.vectors]
    }

    #[inline(always)]
    fn lane(&self, id: Id, row: usize) -> u32 {
        let line: &Cell<[u32]> = &self.lanes[id];
        line.as_slice_of_cells()[row].get()
    }

    /// An array's rows for the rows of the tile.
    #[inline(always)]
    fn array(&self, array: usize, pick: Option<Id>) -> TileRows<'a> {
        let (placement, dtype) = (&self.geometry.arrays[array], self.operands.array(array).dtype);
        TileRows {
            first: Row { address: self.starts[array], length: placement.length, step: placement.step, dtype },
            stride: placement.strides[0] * dtype.size(),
            picks: pick.map(|pick| &self.lanes[pick]),
            pick_stride: placement.row_stride * dtype.size(),
        }
    }

    #[inline(always)]
    fn span(&self, Access { split, part, .. }: Access) -> Span {
        let width = self.geometry.width;
        let [start, distance, end] = match split {
            Split::Whole | Split::Halves => [part * width + self.first, LANES, (part + 1) * width],
            Split::Pairs => [2 * self.first + part * LANES, 2 * LANES, 2 * width],
        };
        Span { start, distance, end, vectors: self.vectors }
    }

    fn execute(&self, instructions: &[Instruction]) {
        self.simd.enter(
            #[inline(always)]
            || {
                for instruction in instructions {
                    self.instruction(instruction);
                }
            },
        );
    }

    #[inline(always)]
    fn instruction(&self, instruction: &Instruction) {
        let s = self.simd;
        match *instruction {
            Instruction::Source { id, to } => self.source(id, self.lines(to)),
            Instruction::Spread { from, to } => {
                let (lanes, to) = (self.lanes[from].get(), self.lines(to));
                for (row, &lane) in lanes[..self.rows].iter().enumerate() {
                    for to in self.of_row(to, row) {
                        to.set(s.store(s.splat_bits(lane)));
                    }
                }
            }
            Instruction::Copy { from, to } => {
                for (to, from) in self.lines(to).iter().zip(self.lines(from)) {
                    to.set(from.get());
                }
            }
            Instruction::Apply { op, from: [a, b, c], to } => {
                apply(s, op, [self.lines(a), self.lines(b), self.lines(c)], self.lines(to));
            }
            // SAFETY: the rows are an input's, or this task's own.
            Instruction::Load { access, to } => unsafe {
                self.array(access.array, access.row).load(s, self.span(access), self.lines(to))
            },
            // SAFETY: the rows are this task's own.
            Instruction::Store { access, from } => unsafe {
                self.array(access.array, None).store(s, self.span(access), self.lines(from))
            },
            Instruction::Gather { array, row, columns, to } => self.gather(array, row, columns, to),
            Instruction::Unzip { from: [a, b], part, to } => {
                for ((to, a), b) in self.lines(to).iter().zip(self.lines(a)).zip(self.lines(b)) {
                    let [even, odd] = unzip(s, [s.load(&a.get()), s.load(&b.get())]);
                    to.set(s.store(if part == 0 { even } else { odd }));
                }
            }
            Instruction::Zip { from: [a, b], to: [low, high] } => {
                let (b, low, high) = (self.lines(b), self.lines(low), self.lines(high));
                for (i, a) in self.lines(a).iter().enumerate() {
                    let [first, second] = s.zip(s.load(&a.get()), s.load(&b[i].get()));
                    low[i].set(s.store(first));
                    high[i].set(s.store(second));
                }
            }
            Instruction::Accumulate { factors, sums } => self.reduce(
                factors,
                sums,
                #[inline(always)]
                |a, b, sum| s.mul_add(a, b, sum),
            ),
            Instruction::Maximize { from, largest } => self.reduce(
                [from; 2],
                largest,
                #[inline(always)]
                |a, _, largest| s.max(a, largest),
            ),
            Instruction::Loop { counter, bounds: [start, end], ref body } => {
                for turn in self.lane(start, 0).cast_signed()..self.lane(end, 0).cast_signed() {
                    self.lanes[counter].set([turn.cast_unsigned(); LANES]);
                    self.execute(body);
                }
            }
        }
    }

    #[inline(always)]
    fn source(&self, id: Id, to: Lines<'a>) {
        let (s, arrays) = (self.simd, &self.geometry.arrays);
        let mut line = [0; LANES];
        match self.routine.function.values[id].node {
            Node::Constant(bits) => line.fill(bits),
            Node::Scalar(index) => line.fill(self.operands.scalars[index]),
            Node::Width => line.fill(self.geometry.width as u32),
            Node::Length(array) => line.fill(arrays[array].length as u32),
            Node::Rows(array) => line.fill(arrays[array].rows as u32),
            Node::Index(array) => {
                for (row, index) in line[..self.rows].iter_mut().enumerate() {
                    // SAFETY: the array is an input with one word for each row.
                    *index = unsafe { shared(self.array(array, None).row(row).address, 0..1)[0] };
                }
            }
            Node::Pick { array, index, live } => {
                line = self.lanes[index].get();
                for (row, pick) in line[..self.rows].iter_mut().enumerate() {
                    if *pick as usize >= arrays[array].rows {
                        *pick = u32::MAX;
                        if live.is_none_or(|live| self.lane(live, row) != 0) {
                            report_bad_index(self.status);
                        }
                    }
                }
            }
            Node::Column => {
                for (i, to) in to.iter().enumerate() {
                    let first = s.splat_bits((self.first + i % self.vectors * LANES) as u32);
                    to.set(s.store(s.add_integers(first, s.load(&LANE_NUMBERS))));
                }
                return;
            }
            other => unreachable!("{other:?} has an instruction of its own"),
        }
        to[0].set(line);
    }

    #[inline(never)]
    fn gather(&self, array: usize, pick: Option<Id>, columns: Slot, to: Slot) {
        for (i, (line, columns)) in self.lines(to).iter().zip(self.lines(columns)).enumerate() {
            let mut values = columns.get();
            for (lane, value) in values.iter_mut().enumerate() {
                let row = if matches!(to, Slot::Lanes(_)) { lane } else { i / self.vectors };
                *value = if row < self.rows {
                    // SAFETY: the array is an input. A negative column is a large one here, and so past the row's end.
                    unsafe { self.array(array, pick).row(row).get::<1>(*value as usize)[0] }
                } else {
                    0
                };
            }
            line.set(values);
        }
    }

    /// Takes each row's vectors, in order, into its one vector of `partial`. So lane `i` has every sixteenth column
    /// from column `i` on, however the row is cut into tiles.
    #[inline(always)]
    fn reduce(&self, [a, b]: [Slot; 2], partial: Slot, take: impl Fn(S::V, S::V, S::V) -> S::V) {
        let (s, left) = (self.simd, self.geometry.width - self.first);
        let whole = self.vectors.min(left / LANES);
        for (row, partial) in self.lines(partial)[..self.rows].iter().enumerate() {
            let (a, b) = (self.of_row(self.lines(a), row), self.of_row(self.lines(b), row));
            let mut own = s.load(&partial.get());
            for (a, b) in a[..whole].iter().zip(b) {
                own = take(s.load(&a.get()), s.load(&b.get()), own);
            }
            if whole < self.vectors {
                let all = take(s.load(&a[whole].get()), s.load(&b[whole].get()), own);
                own = s.select_less(s.load(&LANE_NUMBERS), s.splat_bits((left % LANES) as u32), all, own);
            }
            partial.set(s.store(own));
        }
    }
}
