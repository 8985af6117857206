//! New keys or values into a cache.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use flatmul_core::DType;
use flatmul_core::dtype::widen;
use flatmul_core::format::affine::quantize_group;
use flatmul_core::format::{Scale, bits};
use flatmul_core::problem::{AppendOperands, CacheFormat};

use super::tasks;
use crate::memory::{Rows, exclusive};
use crate::sequence::{Plane, Room, Sequence, integer, report_bad_index};
use crate::threads::Threads;

const MAX_GROUP: usize = 128;

/// A row of a head usually misses the caches. It then takes as long as this many elements of a row-wise kernel.
const ROW_ELEMENTS: usize = 256;

/// Threads share out the heads, and not the rows, since a page table may name a page twice.
///
/// # Safety
/// The operands are those of the launch that is running.
pub unsafe fn append(threads: &Threads, operands: &AppendOperands, status: &AtomicU32) {
    let [batch, heads, rows, _] = operands.x_with_batch_axis().shape();
    let tasks = tasks(threads, heads, (batch * rows).max(1).saturating_mul(ROW_ELEMENTS));
    // SAFETY: the caller's condition, and one task has each head.
    threads.run(tasks.count(), true, &|task, _| unsafe { append_heads(operands, tasks.piece(task), status) });
}

/// # Safety
/// As for [`append`]. The cache has these heads, and nothing else reaches them.
unsafe fn append_heads(operands: &AppendOperands, heads: Range<usize>, status: &AtomicU32) {
    let AppendOperands { cache, planes, sequences, slots, .. } = operands;
    let x = &operands.x_with_batch_axis();
    let [batch, _, rows, _] = x.shape();
    let store = |[outer, row]: [usize; 2], place: Option<[usize; 2]>| {
        let Some(place) = place else { return report_bad_index(status) };
        for head in heads.clone() {
            let target = |array| {
                let plane = Plane::of(array, head);
                // SAFETY: the three arrays are separate outputs, and the place is theirs.
                unsafe { exclusive(plane.address(place), 0..plane.row_bytes) }
            };
            // SAFETY: `x` is an input.
            let from = unsafe { Rows::of(x, &[outer, head]).row(row) };
            match cache.bits_and_group().zip(planes.groups.as_ref()) {
                Some((format, [scales, biases])) => {
                    quantize(x.dtype, format, from, [&planes.elements, scales, biases].map(target))
                }
                None if cache.is_fp8() => to_fp8(x.dtype, planes.scale, from, target(&planes.elements)),
                None => target(&planes.elements).copy_from_slice(from),
            }
        }
    };
    let store_sequence = |room: Room| {
        // SAFETY: the caller's condition.
        let sequence = unsafe { Sequence::new((sequences, cache.layout, planes), room, status) };
        for row in (0..sequence.queries).filter(|&row| !(0..-sequence.first).contains(&sequence.key_of(row)))
        {
            store([room.outer, room.first_row + row], sequence.place(sequence.key_of(row) as usize));
        }
    };
    match (slots, &sequences.query_starts) {
        (Some(slots), _) => {
            let [pages, _, size, _] = planes.elements.shape();
            // SAFETY: the slots are an input, with one for each row.
            let slots = (0..rows).map(|row| (row, unsafe { integer(slots, 0, row) }));
            for (row, slot) in slots.filter(|&(_, slot)| slot != -1) {
                let slot = usize::try_from(slot).ok().filter(|&slot| slot < pages * size);
                store([0, row], slot.map(|slot| [slot / size, slot % size]));
            }
        }
        (None, Some(starts)) => {
            // SAFETY: the starts are an input.
            unsafe { Room::packed(starts, [rows, rows], status) }.for_each(store_sequence)
        }
        (None, None) => (0..batch).map(|index| Room::padded(index, rows)).for_each(store_sequence),
    }
}

fn to_fp8(dtype: DType, scale: f32, from: &[u8], codes: &mut [u8]) {
    let mut values = [0.0; MAX_GROUP];
    for (from, codes) in from.chunks(MAX_GROUP * dtype.size()).zip(codes.chunks_mut(MAX_GROUP)) {
        widen(dtype, from, &mut values[..codes.len()]);
        for (code, &value) in codes.iter_mut().zip(&values) {
            *code = CacheFormat::fp8_code(value, scale);
        }
    }
}

fn quantize(
    dtype: DType,
    (width, group): (usize, usize),
    from: &[u8],
    [codes, scales, biases]: [&mut [u8]; 3],
) {
    let (values, levels) = (&mut [0.0; MAX_GROUP][..group], &mut [0; MAX_GROUP][..group]);
    for (index, from) in from.chunks(group * dtype.size()).enumerate() {
        widen(dtype, from, values);
        let (scale, bias) = quantize_group(values, width, levels);
        Scale::Float(dtype).narrow(&[scale], &mut scales[index * dtype.size()..]);
        Scale::Float(dtype).narrow(&[bias], &mut biases[index * dtype.size()..]);
        bits::pack(width, levels, &mut codes[index * group * width / 8..]);
    }
}
