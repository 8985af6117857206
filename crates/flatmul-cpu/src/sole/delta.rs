//! The gated delta rule. A task takes a strip of one head's columns, whose state stays in the L1 cache from token to token.
//!
//! Both sums of a token are over the state before it: `y = decay * Sᵀq + (k · q) * update`. That saves a pass over the strip.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use flatmul_core::dtype::{bytes_of, bytes_of_mut, widen};
use flatmul_core::problem::{DELTA_EPSILON, DELTA_STEP, DeltaOperands, DeltaRule, MAX_DELTA_SIZE};
use flatmul_core::{DType, Operand};
use libm::{expf, log1pf};

use super::slots::Run;
use super::{Sole, Solved};
use crate::memory::{Rows, exclusive, shared};
use crate::sequence::{integer, report_bad_index};
use crate::simd::math::{load_floats, store_floats};
use crate::simd::{LANES, LINE, Simd};

/// Vectors in a row of a strip.
const WIDTH: usize = DELTA_STEP / LANES;

impl Solved for DeltaRule {
    const NAME: &str = "delta";

    unsafe fn run<S: Simd>(&self, device: &Sole<S>, operands: &DeltaOperands) {
        let per_head = self.value_size / DELTA_STEP;
        device.threads.run(self.strips(), true, &|task, _| {
            let strip =
                Strip { problem: self, operands, head: task / per_head, first: task % per_head * DELTA_STEP };
            for index in 0..operands.sequences.batch() {
                // SAFETY: these are the running launch's operands, and no other task has this strip.
                unsafe {
                    let Some((run, counts)) = strip.open(index, device) else { continue };
                    device.simd.enter(
                        #[inline(always)]
                        || strip.advance(device.simd, run, counts),
                    );
                }
            }
        });
    }
}

/// The safety condition of each method is that the operands are those of the launch that is running, and that no other task
/// has this strip.
struct Strip<'a> {
    problem: &'a DeltaRule,
    operands: &'a DeltaOperands,
    head: usize,
    /// Its first column.
    first: usize,
}

impl Strip<'_> {
    /// A sequence with its slot, and how many tokens its state holds before and after. One that has no state gets zeros.
    unsafe fn open<S>(&self, index: usize, device: &Sole<S>) -> Option<(Run, [usize; 3])> {
        let DeltaOperands { state, sequences, rollback, y, .. } = self.operands;
        // SAFETY: the caller's conditions.
        let run =
            unsafe { Run::new(sequences, index, [y.shape::<3>()[0], state.shape::<4>()[0]], &device.status) };
        let (position, end) = (run.position, run.position + run.rows.len());
        let ([before, after], ring) = rollback.as_ref().map_or(([position, end], 0), |rollback| {
            // SAFETY: the caller's conditions.
            let count = |array| unsafe { integer(array, 0, index) } as u32 as usize;
            ([count(&rollback.before), count(&rollback.after)], rollback.log.shape::<4>()[1])
        });
        let reach = if after < end { end } else { position };
        let is_legal = before <= position && (before..=end).contains(&after) && reach - before <= ring;
        match run.slot {
            Some(slot) if is_legal => return Some((run, [slot, before, after])),
            Some(_) => report_bad_index(&device.status),
            None => {}
        }
        // SAFETY: the caller's conditions.
        run.rows.for_each(|row| unsafe { self.output(row) }.fill(0));
        None
    }

    #[inline(always)]
    unsafe fn output<'b>(&self, row: usize) -> &'b mut [u8] {
        // SAFETY: the caller's conditions.
        unsafe { Rows::of(&self.operands.y, &[row]).part_mut(self.head, self.first..self.first + DELTA_STEP) }
    }

    /// A token's decay, and the strength of its update.
    #[inline(never)]
    unsafe fn gates(&self, row: usize) -> [f32; 2] {
        let number = |array: &Operand, row| {
            let (mut value, size) = ([0.0], array.dtype.size());
            // SAFETY: these are inputs.
            widen(
                array.dtype,
                &unsafe { Rows::of(array, &[]).row(row) }[self.head * size..][..size],
                &mut value,
            );
            value[0]
        };
        let DeltaOperands { a, b, decay, .. } = self.operands;
        let step = number(a, row) + number(decay, 1);
        let softplus = log1pf(expf(-step.abs())) + step.max(0.0);
        [expf(-expf(number(decay, 0)) * softplus), 1.0 / (1.0 + expf(-number(b, row)))]
    }

    /// The parts of the log's entry at a position that are this strip's: the key, the update and the decay.
    ///
    /// All strips of a head read the key and the decay, and only the first writes them. The entries that one sequence reads are
    /// not those that it writes, but two sequences may name one slot. So those two are atomics.
    #[inline(always)]
    unsafe fn entry<'b>(
        &self,
        slot: usize,
        position: usize,
    ) -> (&'b [AtomicU32], &'b mut [u8], &'b AtomicU32) {
        let DeltaRule { key_size, value_size, .. } = *self.problem;
        let log = &self.operands.rollback.as_ref().expect("only a call with a log has counts of its own").log;
        let entries = Rows::of(log, &[slot, position % log.shape::<4>()[1]]);
        let (address, own) = (entries.address(self.head), key_size + self.first);
        // SAFETY: the entry lies in the log, and every access to its key and its decay is atomic.
        unsafe {
            let decay = &shared(address, key_size + value_size..key_size + value_size + 1)[0];
            (shared(address, 0..key_size), entries.part_mut(self.head, own..own + DELTA_STEP), decay)
        }
    }

    #[inline(always)]
    unsafe fn advance<S: Simd>(&self, s: S, run: Run, [slot, before, after]: [usize; 3]) {
        let (DeltaRule { dtype, key_size, value_size, .. }, operands) = (*self.problem, self.operands);
        let start = slot * operands.state.broadcast_strides::<4>()[0]
            + self.head * key_size * value_size
            + self.first;
        // SAFETY: a slot has no gaps, and these columns of its row `i` are this strip's.
        let stored = |i: usize| unsafe {
            let at = start + i * value_size;
            bytes_of_mut(exclusive::<f32>(operands.state.address, at..at + DELTA_STEP))
        };
        let state = &mut [[s.zero(); WIDTH]; MAX_DELTA_SIZE][..key_size];
        if before > 0 {
            for (i, row) in state.iter_mut().enumerate() {
                let stored = stored(i);
                for (v, own) in row.iter_mut().enumerate() {
                    // The task that comes next reads the columns beside these.
                    s.prefetch(stored.as_ptr().addr() + (WIDTH + v) * LINE);
                    *own = load_floats(s, DType::F32, stored, v * LANES);
                }
            }
        }

        let (q, k) = (&mut [0f32; MAX_DELTA_SIZE][..key_size], &mut [0f32; MAX_DELTA_SIZE][..key_size]);
        let end = run.position + run.rows.len();
        for position in before..=end {
            if position == after {
                for (i, row) in state.iter().enumerate() {
                    for (v, &own) in row.iter().enumerate() {
                        store_floats(s, DType::F32, own, stored(i), v * LANES);
                    }
                }
            }
            let mut update = [s.zero(); WIDTH];
            let decay = if position == end {
                break;
            } else if position < run.position {
                // SAFETY: the caller's conditions.
                let (key, own, decay) = unsafe { self.entry(slot, position) };
                k.iter_mut().zip(key).for_each(|(k, bits)| *k = f32::from_bits(bits.load(Relaxed)));
                for (v, update) in update.iter_mut().enumerate() {
                    *update = load_floats(s, DType::F32, own, v * LANES);
                }
                f32::from_bits(decay.load(Relaxed))
            } else {
                let (row, key_head) =
                    (run.rows.start + position - run.position, self.problem.key_head(self.head));
                // SAFETY: these are inputs.
                let input = |array, head| unsafe { Rows::of(array, &[row]).row(head) };
                normalize(s, dtype, input(&operands.q, key_head), (key_size as f32).sqrt(), q);
                normalize(s, dtype, input(&operands.k, key_head), 1.0, k);
                // SAFETY: the caller's conditions.
                let ([decay, strength], y) = unsafe { (self.gates(row), self.output(row)) };
                let (overlap, [recalled, found]) = (s.splat(dot(s, q, k)), recall(s, state, k, q));
                for v in 0..WIDTH {
                    let value = load_floats(s, dtype, input(&operands.v, self.head), self.first + v * LANES);
                    update[v] = s.mul(s.splat(strength), s.mul_add(s.splat(-decay), recalled[v], value));
                    let sum = s.mul_add(overlap, update[v], s.mul(s.splat(decay), found[v]));
                    store_floats(s, dtype, sum, y, v * LANES);
                }
                if position >= after {
                    // SAFETY: the caller's conditions.
                    let (key, own, logged_decay) = unsafe { self.entry(slot, position) };
                    for (v, &update) in update.iter().enumerate() {
                        store_floats(s, DType::F32, update, own, v * LANES);
                    }
                    if self.first == 0 {
                        key.iter().zip(&*k).for_each(|(bits, k)| bits.store(k.to_bits(), Relaxed));
                        logged_decay.store(decay.to_bits(), Relaxed);
                    }
                }
                decay
            };
            for (row, &k) in state.iter_mut().zip(&*k) {
                for v in 0..WIDTH {
                    row[v] = s.mul_add(s.splat(k), update[v], s.mul(s.splat(decay), row[v]));
                }
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.zero();
    for first in (0..a.len()).step_by(LANES) {
        let a = load_floats(s, DType::F32, bytes_of(a), first);
        sum = s.mul_add(a, load_floats(s, DType::F32, bytes_of(b), first), sum);
    }
    s.sum(sum)
}

/// Gives `out` the elements of `head`, over their length and over `divisor`.
#[inline(always)]
fn normalize<S: Simd>(s: S, dtype: DType, head: &[u8], divisor: f32, out: &mut [f32]) {
    for first in (0..out.len()).step_by(LANES) {
        store_floats(s, DType::F32, load_floats(s, dtype, head, first), bytes_of_mut(out), first);
    }
    let factor = 1.0 / ((dot(s, out, out) + DELTA_EPSILON).sqrt() * divisor);
    out.iter_mut().for_each(|value| *value *= factor);
}

/// `Sᵀk` and `Sᵀq`.
#[inline(always)]
fn recall<S: Simd>(s: S, state: &[[S::V; WIDTH]], k: &[f32], q: &[f32]) -> [[S::V; WIDTH]; 2] {
    let mut sums = [[s.zero(); WIDTH]; 2];
    for ((row, &k), &q) in state.iter().zip(k).zip(q) {
        for v in 0..WIDTH {
            sums[0][v] = s.mul_add(row[v], s.splat(k), sums[0][v]);
            sums[1][v] = s.mul_add(row[v], s.splat(q), sums[1][v]);
        }
    }
    sums
}
