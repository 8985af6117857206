//! New keys or values into a cache.

use std::sync::atomic::AtomicU32;

use flatmul_core::DType;
use flatmul_core::dtype::widen;
use flatmul_core::format::affine::quantize_group;
use flatmul_core::format::{Scale, bits};
use flatmul_core::problem::AppendOperands;

use crate::memory::{Rows, exclusive};
use crate::sequence::{Plane, Sequence, report_bad_index};

const MAX_GROUP: usize = 128;

/// It runs on one thread, since a page table may name a page twice.
///
/// # Safety
/// The operands are those of the launch that is running.
pub unsafe fn append(operands: &AppendOperands, status: &AtomicU32) {
    let AppendOperands { x, cache, planes, sequences } = operands;
    let [batch, heads, rows, _] = x.shape();
    for index in 0..batch {
        // SAFETY: the caller's condition.
        let sequence = unsafe { Sequence::new((sequences, cache.layout, planes), [index, rows], status) };
        for (row, head) in (0..sequence.queries).flat_map(|row| (0..heads).map(move |head| (row, head))) {
            let key = sequence.key_of(row);
            if (0..-sequence.first).contains(&key) {
                continue;
            }
            let Some(place) = sequence.place(key as usize) else {
                report_bad_index(status);
                continue;
            };
            let target = |array| {
                let plane = Plane::of(array, head);
                // SAFETY: the three arrays are separate outputs, and the place is theirs.
                unsafe { exclusive(plane.address(place), 0..plane.row_bytes) }
            };
            // SAFETY: `x` is an input.
            let from = unsafe { Rows::of(x, &[index, head]).row(row) };
            match cache.bits_and_group().zip(planes.groups.as_ref()) {
                Some((format, [scales, biases])) => {
                    quantize(x.dtype, format, from, [&planes.elements, scales, biases].map(target))
                }
                None => target(&planes.elements).copy_from_slice(from),
            }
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
