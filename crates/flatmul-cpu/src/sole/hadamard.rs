//! The Walsh-Hadamard transform. A task takes a row.

use flatmul_core::DType;
use flatmul_core::problem::{Hadamard, HadamardOperands, MAX_HADAMARD};

use super::{Sole, Solved};
use crate::memory::Rows;
use crate::simd::math::{load_floats, store_floats};
use crate::simd::{LANES, Simd};

impl Solved for Hadamard {
    const NAME: &str = "hadamard";

    unsafe fn run<S: Simd>(&self, device: &Sole<S>, operands: &HadamardOperands) {
        let [x, factors, y] = [&operands.x, &operands.factors, &operands.y].map(|array| Rows::of(array, &[]));
        device.threads.run(x.count, true, &|row, _| {
            // SAFETY: two are inputs, and one task has each row of the output.
            let (x, factors, y) = unsafe { (x.row(row), factors.row(0), y.row_mut(row)) };
            device.simd.enter(
                #[inline(always)]
                || transform(device.simd, self, operands.epsilon, [x, factors], y),
            );
        });
    }
}

#[inline(always)]
fn transform<S: Simd>(
    s: S,
    problem: &Hadamard,
    epsilon: Option<f32>,
    [x, factors]: [&[u8]; 2],
    y: &mut [u8],
) {
    let (Hadamard { dtype, block, inverse }, columns) = (*problem, x.len() / problem.dtype.size());
    let mut scale = 1.0 / (block as f32).sqrt();
    if let Some(epsilon) = epsilon {
        let mut squares = s.zero();
        for first in (0..columns).step_by(LANES) {
            let v = load_floats(s, dtype, x, first);
            squares = s.mul_add(v, v, squares);
        }
        scale /= (s.sum(squares) / columns as f32 + epsilon).sqrt();
    }
    let [from, to] = &mut [[s.zero(); MAX_HADAMARD / LANES]; 2];
    let (mut from, mut to) = (&mut from[..block / LANES], &mut to[..block / LANES]);
    for start in (0..columns).step_by(block) {
        for (v, first) in from.iter_mut().zip((start..).step_by(LANES)) {
            *v = load_floats(s, dtype, x, first);
            if !inverse {
                *v = s.mul(*v, load_floats(s, DType::F32, factors, first));
            }
        }
        // Each round takes the highest bit of an index and moves it to the lowest place, so all end where they began.
        for _ in 0..block.ilog2() {
            let (low, high) = from.split_at(from.len() / 2);
            for ((&a, &b), pair) in low.iter().zip(high).zip(to.as_chunks_mut().0) {
                *pair = s.zip(s.add(a, b), s.sub(a, b));
            }
            std::mem::swap(&mut from, &mut to);
        }
        for (&v, first) in from.iter().zip((start..).step_by(LANES)) {
            let v = if inverse { s.mul(v, load_floats(s, DType::F32, factors, first)) } else { v };
            store_floats(s, dtype, s.mul(v, s.splat(scale)), y, first);
        }
    }
}
