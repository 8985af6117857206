//! The short convolution. A task takes some channels of every sequence.

use std::ops::Range;

use flatmul_core::DType;
use flatmul_core::problem::{Convolution, ConvolutionOperands, MAX_TAPS};

use super::slots::Run;
use super::{Sole, Solved};
use crate::memory::Rows;
use crate::simd::math::{exp, load_floats, store_floats};
use crate::simd::{LANES, Simd};

/// In a task.
const CHANNELS: usize = 512;
/// A call with fewer elements runs on its caller's thread.
const PARALLEL_ELEMENTS: usize = 1 << 14;

impl Solved for Convolution {
    const NAME: &str = "convolution";

    unsafe fn run<S: Simd>(&self, device: &Sole<S>, operands: &ConvolutionOperands) {
        let ([rows, channels], [slots, _, _]) = (operands.x.shape(), operands.history.shape());
        device.threads.run(channels.div_ceil(CHANNELS), rows * channels >= PARALLEL_ELEMENTS, &|task, _| {
            for index in 0..operands.sequences.batch() {
                let own = task * CHANNELS..channels.min((task + 1) * CHANNELS);
                // SAFETY: these are the running launch's operands, and no other task has these channels.
                unsafe {
                    let run = Run::new(&operands.sequences, index, [rows, slots], &device.status);
                    device.simd.enter(
                        #[inline(always)]
                        || convolve(device.simd, self, operands, run, own),
                    );
                }
            }
        });
    }
}

/// # Safety
/// The operands are those of the launch that is running, and nothing else reaches these channels of its outputs.
#[inline(always)]
unsafe fn convolve<S: Simd>(
    s: S,
    &Convolution { dtype, taps, silu }: &Convolution,
    operands: &ConvolutionOperands,
    Run { rows, slot, position }: Run,
    channels: Range<usize>,
) {
    let [x, weights, y] = [&operands.x, &operands.weights, &operands.y].map(|array| Rows::of(array, &[]));
    // SAFETY: the caller's conditions. No two slices of an output live at once unless both are only read.
    let output = |array: &Rows, row| unsafe { array.part_mut(row, channels.clone()) };
    // SAFETY: the caller's conditions.
    let input = |array: &Rows, row| unsafe {
        &array.row(row)[channels.start * array.dtype.size()..channels.end * array.dtype.size()]
    };
    let Some(slot) = slot else { return rows.for_each(|row| output(&y, row).fill(0)) };
    let history = Rows::of(&operands.history, &[slot]);
    for (token, row) in rows.clone().enumerate() {
        // An empty row reads as zeros.
        let mut terms: [[&[u8]; 2]; MAX_TAPS] = Default::default();
        for (tap, term) in terms[..taps].iter_mut().enumerate() {
            let back = taps - 1 - tap;
            let earlier = match (position + token).checked_sub(back) {
                _ if back <= token => input(&x, row - back),
                Some(position) => output(&history, position % history.count),
                None => &[][..],
            };
            *term = [earlier, input(&weights, tap)];
        }
        let y = output(&y, row);
        for first in (0..channels.len()).step_by(LANES) {
            let mut sum = s.zero();
            for [x, weight] in &terms[..taps] {
                sum = s.mul_add(
                    load_floats(s, dtype, x, first),
                    load_floats(s, DType::F32, weight, first),
                    sum,
                );
            }
            if silu {
                sum = s.div(sum, s.add(s.splat(1.0), exp(s, negated(s, sum))));
            }
            store_floats(s, dtype, sum, y, first);
        }
    }
    for token in rows.len().saturating_sub(history.count)..rows.len() {
        output(&history, (position + token) % history.count).copy_from_slice(input(&x, rows.start + token));
    }
}

/// `-v`, but no more than the exponential takes.
#[inline(always)]
fn negated<S: Simd>(s: S, v: S::V) -> S::V {
    s.sub(s.zero(), s.max(s.splat(-89.0), v))
}
