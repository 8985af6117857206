//! Which keys a query sees.

use std::ops::Range;

use flatmul_core::dtype::{bytes_of_mut, widen};
use flatmul_core::problem::Attention;
use flatmul_core::{MAX_EXTENT, Mask, Operand};

use super::BLOCK;
use super::block::VECTORS;
use crate::memory::{bytes_mut, shared};
use crate::sequence::{Sequence, integer};
use crate::simd::Line;

/// What a query sees, apart from a mask's array. The default is nothing.
#[derive(Clone, Copy, Default)]
pub struct Sight {
    start: usize,
    end: usize,
    /// A bit for each query of a tree whose key is hidden.
    strangers: u64,
}

/// The bits of a block's keys that lie in `keys`. The block's first key may be negative.
#[inline]
fn bits_of(keys: Range<usize>, block: isize) -> u64 {
    let below = |key: usize| {
        1u64.unbounded_shl((key as isize - block).clamp(0, BLOCK as isize) as u32).wrapping_sub(1)
    };
    below(keys.end) & !below(keys.start)
}

impl Sight {
    /// `None` if a parent on the query's path does not come before its child.
    ///
    /// # Safety
    /// Under a tree mask, `parents` is that input of the launch that is running.
    #[inline]
    pub unsafe fn of(
        problem: &Attention,
        sequence: &Sequence,
        parents: Option<&Operand>,
        query: usize,
    ) -> Option<Self> {
        if query >= sequence.queries {
            return Some(Self::default());
        }
        let (own, window) = (sequence.key_of(query), problem.window.unwrap_or(MAX_EXTENT) as isize);
        let (mut start, mut end, mut strangers) = (own - window + 1, own + 1, 0);
        match (problem.mask, parents) {
            (Mask::Tree, Some(parents)) => {
                let (mut node, mut depth, mut path) = (query as i32, -1, 0u64);
                while node >= 0 {
                    depth += 1;
                    path |= u64::from(depth < window) << node;
                    // SAFETY: the caller's condition, and the node is one of the queries.
                    let parent = unsafe {
                        integer(parents, sequence.room.outer, sequence.room.first_row + node as usize)
                    };
                    node = (-1..node).contains(&parent).then_some(parent)?;
                }
                (start, strangers) = (sequence.key_of(0) + (depth - window + 1).min(0), !path);
            }
            (Mask::Causal, _) => {}
            _ => end = own + window,
        }
        let Range { start, end } = sequence.clip(start..end);
        Some(Self { start, end, strangers })
    }

    /// The least range that has all that these queries see.
    pub fn hull(sights: &[Self]) -> Range<usize> {
        let ranges = sights.iter().map(|sight| sight.start..sight.end).filter(|keys| !keys.is_empty());
        ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
    }

    /// A bit for each key that it sees of the block that starts at key `block`.
    #[inline]
    pub fn bits(&self, sequence: &Sequence, block: isize) -> u64 {
        let hidden = match sequence.key_of(0) - block {
            _ if self.strangers == 0 => 0,
            ahead @ 0.. => self.strangers.unbounded_shl(ahead as u32),
            behind => self.strangers.unbounded_shr(-behind as u32),
        };
        bits_of(self.start..self.end, block) & !hidden
    }
}

/// The places from the lowest set bit to the highest.
#[inline]
pub fn extent(bits: u64) -> Range<usize> {
    bits.trailing_zeros() as usize..BLOCK - bits.leading_zeros() as usize
}

/// Takes from `bits`, not 0, the keys that one row of a mask's array hides. An additive mask goes to `biases`.
///
/// # Safety
/// `mask` is an input of the launch that is running. It broadcasts to this row, and to the keys of `bits`.
pub unsafe fn apply_array(
    mask: &Operand,
    row: [usize; 3],
    block: isize,
    bits: u64,
    biases: &mut [Line; VECTORS],
) -> u64 {
    let ([strides @ .., stride], size, live) =
        (mask.broadcast_strides::<4>(), mask.dtype.size(), extent(bits));
    let corner: usize = strides.iter().zip(row).map(|(stride, index)| stride * index).sum();
    let (first, count) =
        (corner + stride * (block + live.start as isize) as usize, 1 + stride * (live.len() - 1));
    // SAFETY: the caller's conditions.
    let bytes: &[u8] = unsafe { shared(mask.address, first * size..(first + count) * size) };
    let mut floats = [0.0; BLOCK];
    if mask.dtype.is_float() {
        widen(mask.dtype, bytes, &mut floats[live.start..][..count]);
    } else {
        let values = floats[live.start..].iter_mut().zip(bytes);
        values.for_each(|(bias, &byte)| *bias = if byte == 0 { f32::NEG_INFINITY } else { 0.0 });
    }
    if stride == 0 {
        floats = [floats[live.start]; BLOCK];
    }
    bytes_mut(biases).copy_from_slice(bytes_of_mut(&mut floats));
    (0..BLOCK).fold(0, |seen, key| seen | u64::from(floats[key] != f32::NEG_INFINITY) << key) & bits
}
