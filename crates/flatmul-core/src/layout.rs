//! Shapes and strides, and operands as back ends see them.

use std::ops::Range;

use crate::{DType, Result, ensure, error};

/// The most axes that a view can have.
pub const MAX_RANK: usize = 6;

/// Sizes and strides, in elements. Its element count and its span fit in an `isize` of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

/// Keeps byte counts of the widest element within `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / 8;

impl Layout {
    pub fn new(shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, Shape, "a view has at most {MAX_RANK} axes, not {rank}");
        ensure!(strides.len() == rank, Shape, "shape {shape:?} and strides {strides:?} differ in length");
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        let span = (shape.iter().zip(strides))
            .fold(1usize, |span, (size, &stride)| span.saturating_add(size.max(&1).saturating_mul(stride)));
        ensure!(count.max(span) <= MAX_ELEMENTS, Shape, "shape {shape:?} is too large to address");
        let mut layout = Self { rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        Ok(layout)
    }

    /// Row-major, without gaps.
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        let mut strides = [1usize; MAX_RANK];
        let rank = shape.len().min(MAX_RANK);
        for axis in (1..rank).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self::new(shape, &strides[..rank])
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// Elements from the first to just past the last, gaps included.
    pub fn span(&self) -> usize {
        if self.count() == 0 {
            return 0;
        }
        1 + self.shape().iter().zip(self.strides()).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }

    /// The axes longer than one, as (size, stride).
    fn long_axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + Clone {
        self.shape().iter().copied().zip(self.strides().iter().copied()).filter(|axis| axis.0 > 1)
    }

    pub fn is_contiguous(&self) -> bool {
        let covered = |step, (size, stride)| (stride == step).then_some(step * size);
        self.count() == 0 || self.long_axes().rev().try_fold(1, covered).is_some()
    }

    /// Whether each axis steps over all that the axes of smaller stride reach, so no element has two indices.
    pub fn is_injective(&self) -> bool {
        let axes = self.long_axes().enumerate();
        self.count() == 0
            || axes.clone().all(|(i, (_, stride))| {
                let inner = axes.clone().filter(|&(j, (_, other))| j != i && other <= stride);
                stride > inner.map(|(_, (size, stride))| (size - 1) * stride).sum()
            })
    }

    fn check_axis(&self, axis: usize) -> Result<()> {
        ensure!(axis < self.rank, Shape, "a view of shape {:?} has no axis {axis}", self.shape());
        Ok(())
    }

    /// The part of one axis in `range`, and the offset of its first element.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<(Self, usize)> {
        self.check_axis(axis)?;
        ensure!(
            range.start <= range.end && range.end <= self.shape[axis],
            Shape,
            "{range:?} is outside axis {axis} of shape {:?}",
            self.shape()
        );
        self.shape[axis] = range.len();
        Ok((self, if self.count() == 0 { 0 } else { range.start * self.strides[axis] }))
    }

    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        self.check_axis(a.max(b))?;
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let mut reshaped = Self::contiguous(shape)?;
        ensure!(reshaped.count() == self.count(), Shape, "cannot reshape {:?} to {shape:?}", self.shape());
        if self.count() == 0 {
            return Ok(reshaped);
        }
        // From the innermost axis outward, `left` elements at distance `step` remain to be shared out.
        let mut old = self.long_axes().rev();
        let (mut left, mut step) = old.next().unwrap_or((1, 1));
        for axis in (0..shape.len()).rev() {
            while !left.is_multiple_of(shape[axis]) {
                (left, step) = match old.next() {
                    Some(next) if left == 1 => next,
                    Some((size, stride)) if stride == left * step => (left * size, step),
                    _ => {
                        let (old, strides) = (self.shape(), self.strides());
                        return Err(error!(
                            Shape,
                            "{old:?} with strides {strides:?} needs a copy to become {shape:?}"
                        ));
                    }
                };
            }
            reshaped.strides[axis] = step;
            (left, step) = (left / shape[axis], step * shape[axis]);
        }
        Ok(reshaped)
    }

    /// The offset of the element that is number `index` in row-major order.
    #[inline]
    pub fn offset(&self, mut index: usize) -> usize {
        let mut offset = 0;
        for (size, stride) in self.long_axes().rev() {
            offset += index % size * stride;
            index /= size;
        }
        offset
    }

    /// The length of the runs of neighbours in which the elements lie, and the offset of each run in order.
    pub fn runs(&self) -> (usize, impl Iterator<Item = usize> + use<>) {
        let mut run = 1;
        for (size, stride) in self.long_axes().rev() {
            if stride != run {
                break;
            }
            run *= size;
        }
        let layout = *self;
        (run, (0..self.count() / run).map(move |i| layout.offset(i * run)))
    }
}

/// A strided array at an address in the device's memory. It borrows nothing: see [`crate::backend::Launch`].
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: usize,
    pub dtype: DType,
    pub layout: Layout,
}

impl Operand {
    /// The sizes of an operand of rank `RANK`.
    #[inline]
    pub fn shape<const RANK: usize>(&self) -> [usize; RANK] {
        debug_assert_eq!(RANK, self.layout.rank);
        std::array::from_fn(|axis| self.layout.shape[axis])
    }

    /// The strides of an operand of rank `RANK`, in elements.
    #[inline]
    pub fn strides<const RANK: usize>(&self) -> [usize; RANK] {
        debug_assert_eq!(RANK, self.layout.rank);
        std::array::from_fn(|axis| self.layout.strides[axis])
    }

    /// Its strides once it is broadcast from the right to rank `RANK`: 0 along an axis of one element.
    #[inline]
    pub fn broadcast_strides<const RANK: usize>(&self) -> [usize; RANK] {
        let Layout { rank, shape, strides } = &self.layout;
        let own = |axis: usize| (axis + rank).checked_sub(RANK).filter(|&own| shape[own] > 1);
        std::array::from_fn(|axis| own(axis).map_or(0, |own| strides[own]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn offsets(layout: &Layout) -> Vec<usize> {
        (0..layout.count()).map(|i| layout.offset(i)).collect()
    }

    #[test]
    fn a_column_slice_splits_into_heads_but_does_not_flatten() {
        let (slice, offset) = Layout::contiguous(&[5, 40]).unwrap().narrow(1, 8..32).unwrap();
        assert_eq!((offset, slice.reshape(&[5, 3, 8]).unwrap().strides()), (8, &[40, 8, 1][..]));
        assert!(slice.reshape(&[120]).is_err());
    }

    #[test]
    fn random_layouts_agree_with_their_listed_offsets() {
        let (mut random, mut reshaped) = (Random::new(1), 0);
        for _ in 0..20_000 {
            let shape = [(); 3].map(|()| 1 + random.below(4));
            let layout = Layout::new(&shape, &[(); 3].map(|()| random.below(13))).unwrap();
            let listed = offsets(&layout);
            assert_eq!(layout.span(), listed.iter().max().unwrap() + 1);
            assert_eq!(layout.is_contiguous(), listed.iter().copied().eq(0..listed.len()));
            let distinct: std::collections::HashSet<_> = listed.iter().collect();
            assert!(!layout.is_injective() || distinct.len() == listed.len(), "{layout:?}");
            let (run, starts) = layout.runs();
            assert_eq!(starts.flat_map(|start| start..start + run).collect::<Vec<_>>(), listed);
            let first = 1 + random.below(6);
            if let Ok(other) = layout.reshape(&[first, 1, listed.len() / first]) {
                assert_eq!(offsets(&other), listed, "{layout:?}");
                reshaped += 1;
            }
        }
        assert!(reshaped > 1000);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::contiguous(&[1 << 40, 1 << 40]).is_err());
        assert!(Layout::new(&[3], &[usize::MAX / 2]).is_err());
        assert!(Layout::contiguous(&[1; 7]).is_err());
    }
}
