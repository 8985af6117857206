//! The tasks of packed queries. Each sequence gets the units that its rows need, and those units are split that
//! would otherwise keep the other threads waiting. One dispatch takes them all.

use flatmul_core::Operand;
use flatmul_core::problem::Attention;

use super::call::Call;
use super::{DISPATCH_MICROS, FOLD_MICROS, RUN, SPLIT_UNITS, STRAGGLING};
use crate::ceilings::serial_micros;
use crate::memory::{Rows, exclusive};
use crate::sequence::{Room, Sequence};
use crate::simd::{LINE, Simd};

/// A line of the table in the scratch: a sequence that has rows. Any bits are a value of this type.
#[derive(Clone, Copy)]
struct Entry {
    room: Room,
    units: usize,
    /// The keys that a unit reads, and the time that it takes, by estimate.
    keys: usize,
    micros: f64,
    /// The units that are walked, and those that are split, in this sequence and all before it.
    ends: [usize; 2],
}

const WALKED: usize = 0;
const SPLIT: usize = 1;

pub fn table_bytes(problem: &Attention) -> usize {
    problem.tokens.map_or(0, |tokens| tokens.min(problem.batch) * size_of::<Entry>())
}

impl<S: Simd> Call<'_, S> {
    pub fn run_packed(self, starts: &Operand) {
        let (tokens, partitions) = (self.operands.q.shape::<4>()[2], self.partitions);
        let address = self.scratch + self.kernel.lines_before_table(&self.problem) * LINE;
        // SAFETY: the scratch ends with room for the table, which nothing else reaches.
        let table: &mut [Entry] = unsafe { exclusive(address, 0..tokens.min(self.problem.batch)) };
        let mut length = 0;
        // SAFETY: the starts are an input.
        for room in unsafe { Room::packed(starts, [tokens, self.problem.queries], &self.kernel.status) } {
            table[length] = self.entry(room);
            length += 1;
        }
        let table = &mut table[..length];
        let [walked, split] = self.deal(table);

        let ends = table.first().zip(table.last());
        let owned =
            ends.map_or(0..0, |(first, last)| first.room.first_row..last.room.first_row + last.room.rows);
        (0..owned.start).chain(owned.end..tokens).for_each(|row| self.clear(row));

        let unit = |kind: usize, index: usize| {
            let entry = &table[table.partition_point(|entry| entry.ends[kind] <= index)];
            // SAFETY: the room is this call's, and its units are the last before its end.
            unsafe { self.unit(entry.room, index + entry.units - entry.ends[kind]) }
        };
        let scores =
            table.iter().fold(0, |sum: usize, entry| sum.saturating_add(entry.room.rows * entry.keys));
        self.kernel.threads.run(walked + split * partitions, self.is_parallel(scores), &|task, worker| {
            match task.checked_sub(walked) {
                // SAFETY: rooms do not overlap, so this task alone has the unit's rows.
                None => unsafe { unit(WALKED, task).walk(partitions, self.workspace(worker)) },
                // SAFETY: `deal` splits no more units than the kernel has states for.
                Some(task) => unsafe { self.take_partition(&unit(SPLIT, task / partitions), task, worker) },
            }
        });
        // SAFETY: the partitions have ended.
        unsafe { self.finish(split, |index| unit(SPLIT, index)) };
    }

    fn entry(&self, room: Room) -> Entry {
        let (problem, operands) = (&self.problem, self.operands);
        let cache = (&operands.sequences, problem.cache.layout, &operands.k);
        // SAFETY: these are the running launch's operands, and the room is one of its sequences'.
        let keys = unsafe { Sequence::new(cache, room, &self.kernel.status) }.keys;
        let alone = Attention { tokens: None, batch: 1, queries: room.rows, keys, ..*problem };
        let (work, units) = (alone.work(), problem.kv_heads * self.cut(room).count());
        let (bytes, operations) = (work.bytes / problem.kv_heads as f64, work.operations / units as f64);
        let micros = serial_micros(bytes, operations, 1.0);
        Entry { room, units, keys: alone.span(room.rows), micros, ends: [0; 2] }
    }

    /// Decides which sequences are split, and numbers the units of both kinds. Returns how many there are.
    fn deal(&self, table: &mut [Entry]) -> [usize; 2] {
        let (threads, most) = (self.kernel.threads.count(), self.kernel.split_units(&self.problem));
        // What each thread would work if all ended together.
        let even = table.iter().map(|entry| entry.units as f64 * entry.micros).sum::<f64>() / threads as f64;
        let mut ends = [0; 2];
        for entry in table {
            let in_turn = even / entry.micros;
            let lines = self.cut(entry.room).piece(0).len() * self.sizes.state * self.partitions;
            let gain = (STRAGGLING * entry.micros).max(entry.micros - even);
            let splits = threads > 1
                && entry.keys > RUN
                && in_turn <= SPLIT_UNITS as f64
                && gain > DISPATCH_MICROS + in_turn * lines as f64 * FOLD_MICROS
                && ends[SPLIT] + entry.units <= most;
            ends[if splits { SPLIT } else { WALKED }] += entry.units;
            entry.ends = ends;
        }
        ends
    }

    /// Gives a row that no sequence owns zeros, and a log-sum-exp of minus infinity.
    fn clear(&self, row: usize) {
        let operands = self.operands;
        for head in 0..self.problem.heads {
            // SAFETY: no task is running, and the row is within the output.
            unsafe { Rows::of(&operands.out, &[0, head]).row_mut(row) }.fill(0);
            if let Some(array) = &operands.log_sum_exp {
                let [_, heads, rows] = array.strides();
                let at = head * heads + row * rows;
                // SAFETY: as above.
                unsafe { exclusive(array.address, at..at + 1)[0] = f32::NEG_INFINITY };
            }
        }
    }
}
