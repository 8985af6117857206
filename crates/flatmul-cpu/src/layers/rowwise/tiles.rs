//! Cuts a task's rows into tiles and blocks, and takes them through a routine's stages.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::AtomicU32;

use flatmul_core::rowwise::{FunctionOperands, Geometry, MAX_ARRAYS, MAX_VALUES};

use super::accumulator::{self, Run, slots};
use super::arithmetic::fold;
use super::banks::Banks;
use super::machine::{Block, Machine, Spare, initialize};
use super::routine::{Routine, Stage};
use crate::simd::{Aligned, LANES, Line, Simd};

/// The vectors in all registers and partial results, if they are not too many to have one each. They fit a small L1 cache.
const CACHED_LINES: usize = 384;

/// A value takes its lanes and at most two more vectors. Each output may take more, to join its pairs.
const MAX_LINES: usize = 3 * MAX_VALUES + 4 * MAX_ARRAYS;

/// Most functions need no more. A call touches every page of its stack frame, so a small one is faster.
const USUAL_LINES: usize = 160;

/// The columns in all the rows of a tile, unless one row has more. A later stage then finds them in a near cache.
const TILE_COLUMNS: usize = 1 << 14;

/// The most rows in a tile, and the most rows and vectors in a block.
struct Sizes {
    tile_rows: usize,
    block: [usize; 2],
}

impl Sizes {
    fn new(routine: &Routine, geometry: &Geometry, rows: usize, slots: usize) -> Self {
        let users = routine.registers + routine.reductions;
        let room = if users * LANES <= CACHED_LINES { LANES } else { (CACHED_LINES / users).max(1) };
        let (slots, in_row) = (slots.min(room), geometry.width.div_ceil(LANES));
        let tile_rows = match rows.min(geometry.sizes[0]) {
            1 => return Self { tile_rows: 1, block: [1, in_row.min(slots)] },
            rows => rows.min(room).min(TILE_COLUMNS.div_ceil(geometry.width)),
        };
        if in_row >= slots || !Banks::reach_across_rows(geometry) {
            return Self { tile_rows, block: [1, in_row.min(slots)] };
        }
        // Halves of rows may fill more of the slots than whole ones.
        let [whole, halves] =
            [in_row, in_row.div_ceil(2)].map(|vectors| [tile_rows.min(slots / vectors), vectors]);
        let block = if halves[0] > 2 * whole[0] { halves } else { whole };
        let is_only_tile = tile_rows >= geometry.sizes[0];
        Self { tile_rows: if is_only_tile { tile_rows } else { tile_rows / block[0] * block[0] }, block }
    }
}

#[inline(never)]
fn on_stack<const LINES: usize>(work: &dyn Fn(Spare<'_>)) {
    let mut memory = Aligned([const { MaybeUninit::<Line>::uninit() }; LINES]);
    work(Cell::from_mut(&mut memory.0[..]).as_slice_of_cells());
}

/// # Safety
/// The operands are those of the launch that is running, with their function's routine and their geometry.
/// Nothing else reaches these rows of the outputs.
pub unsafe fn run<S: Simd>(
    s: S,
    routine: &Routine,
    operands: &FunctionOperands,
    geometry: &Geometry,
    status: &AtomicU32,
    rows: Range<usize>,
) {
    let sizes = Sizes::new(routine, geometry, rows.len(), slots::<S>());
    let (values, partials) = (routine.constants.len(), routine.reductions * sizes.tile_rows);
    let register_lines = sizes.block[0] * sizes.block[1];
    let is_usual = values + partials + routine.registers * register_lines <= USUAL_LINES;
    (if is_usual { on_stack::<USUAL_LINES> } else { on_stack::<MAX_LINES> })(&|memory| {
        s.enter(
            #[inline(always)]
            || {
                let mut machine = Machine {
                    operands,
                    geometry,
                    status,
                    lanes: initialize(&memory[..values], |id| routine.constants[id]),
                    partials: initialize(&memory[values..][..partials], |_| 0),
                    spare: &memory[values + partials..],
                    registers: &[],
                    register_lines,
                    starts: [0; MAX_ARRAYS],
                    rows: 1,
                };
                let mut banks = Banks::default();
                banks.describe(&machine, routine.function);
                machine.execute(s, &routine.setup, 0..1);
                let mut row = rows.start;
                while row < rows.end {
                    place_tile(&mut machine, &mut banks, row..rows.end.min(row + sizes.tile_rows));
                    for own in &routine.stages {
                        stage(s, &mut machine, &mut banks, own, sizes.block);
                    }
                    row += machine.rows;
                }
            },
        );
    });
}

/// Makes the tile as many of these rows as lie along the innermost axis.
#[inline(never)]
fn place_tile(machine: &mut Machine<'_>, banks: &mut Banks, rows: Range<usize>) {
    let (geometry, position) = (machine.geometry, machine.geometry.position(rows.start));
    for (array, operand) in machine.operands.arrays.iter().map_while(Option::as_ref).enumerate() {
        machine.starts[array] =
            operand.address + geometry.arrays[array].offset(&position) * operand.dtype.size();
        banks.point(array, machine.starts[array]);
    }
    machine.rows = rows.len().min(geometry.sizes[0] - position[0]);
}

#[inline(always)]
fn stage<S: Simd>(s: S, machine: &mut Machine<'_>, banks: &mut Banks, stage: &Stage, full: [usize; 2]) {
    let (rows, width) = (machine.rows, machine.geometry.width);
    machine.execute(s, &stage.before, 0..rows);
    if stage.live.is_some_and(|live| machine.lanes(live)[..rows].iter().all(|lane| lane.get() == 0)) {
        return;
    }
    let all_partials = machine.partials;
    let partials = |reduction: usize| &all_partials[reduction * rows..][..rows];
    for (index, reduction) in stage.reductions.iter().enumerate() {
        let neutral = if reduction.is_sum { 0.0 } else { f32::NEG_INFINITY };
        partials(index).iter().for_each(|line| line.set([neutral.to_bits(); LANES]));
    }
    let [most_rows, most_vectors] = full;
    // The blocks in a row that are full and have no cut vector.
    let (columns, whole) = (most_vectors * LANES, width / (most_vectors * LANES));
    let (mut row, mut across, mut has_failed) = (0, 0, false);
    while row < rows {
        let first = across * columns;
        let vectors = most_vectors.min((width - first).div_ceil(LANES));
        let block = Block { row, rows: most_rows.min(rows - row), first, vectors };
        let is_down = width <= columns;
        let count = match (has_failed, is_down) {
            (true, _) => 1,
            (false, true) => (rows - row) / block.rows,
            (false, false) => (whole - across).max(1),
        };
        let is_staged = has_failed || banks.has_gaps || first + vectors * LANES > width;
        let body = if is_staged { &stage.staged } else { &stage.direct };
        banks.enter(s, &block, full);
        machine.reserve(body.registers);
        let done = s.enter(
            #[inline(always)]
            // SAFETY: the lines above establish each condition.
            || unsafe { accumulator::run(s, machine, banks, Run { first: block, count, is_down }, body) },
        );
        has_failed = done < count;
        if is_down {
            row += done * block.rows;
        } else if (across + done) * columns < width {
            across += done;
        } else {
            (row, across) = (row + block.rows, 0);
        }
    }
    for (index, reduction) in stage.reductions.iter().enumerate() {
        for (result, partial) in machine.lanes(reduction.id).iter().zip(partials(index)) {
            result.set(fold(partial.get(), reduction.is_sum).to_bits());
        }
    }
}
