//! Writing new keys or values into a cache.

use super::packed::as_one_sequence;
use super::{Cache, Planes, Sequences, shape_of};
use crate::{DType, Operand, Result, ensure};

/// Stores the rows of `x`: at their slots, or else as the last keys of their sequences.
#[derive(Clone, Copy, Debug)]
pub struct AppendOperands {
    /// `[B, H, T, D]`, or `[T, H, D]` with slots or query starts.
    pub x: Operand,
    pub cache: Cache,
    pub planes: Planes,
    pub sequences: Sequences,
    /// `[T]` with any stride, read as i32. They count along the cache's third axis, then its first. -1 skips a row.
    pub slots: Option<Operand>,
}

impl AppendOperands {
    /// The checked `x` as `[B, H, T, D]`. A packed one becomes a batch of one.
    pub fn x_with_batch_axis(&self) -> Operand {
        match self.slots.or(self.sequences.query_starts) {
            Some(_) => as_one_sequence(self.x, [1, 0, 2]),
            None => self.x,
        }
    }

    pub(super) fn check(&self, dtype: DType) -> Result<()> {
        let Self { x, cache, planes, sequences, slots } = self;
        let check_cache = |shape @ [.., width]: [usize; 3]| {
            cache.validate("append", width)?;
            cache.check(("append", "the cache"), planes, sequences, dtype, shape).map(drop)
        };
        if let Some(slots) = slots {
            let [tokens, heads, width] = shape_of("append", "a packed x", x, dtype)?;
            self.check_slots(slots, tokens)?;
            let outer = planes.elements.layout.shape().first().copied().unwrap_or(0);
            return check_cache([outer, heads, width]);
        }
        if let Some(batch) = sequences.packed_batch("append")? {
            let [_, heads, width] = shape_of("append", "a packed x", x, dtype)?;
            sequences.check("append", cache.layout, batch)?;
            return check_cache([batch, heads, width]);
        }
        ensure!(
            x.layout.shape().len() != 3,
            Shape,
            "append: x must have 4 axes, not shape {:?}; a packed x needs slots or query starts",
            x.layout.shape()
        );
        let [batch, heads, rows, width] = shape_of("append", "x", x, dtype)?;
        sequences.check("append", cache.layout, batch)?;
        check_cache([batch, heads, width])?;
        let capacity = sequences.capacity(planes);
        ensure!(
            rows <= capacity || sequences.query_counts.is_some(),
            Shape,
            "append: {rows} rows do not fit a cache for {capacity}"
        );
        Ok(())
    }

    fn check_slots(&self, Operand { dtype, layout, .. }: &Operand, tokens: usize) -> Result<()> {
        let Sequences { key_counts, query_counts, query_starts, first_positions, page_table } =
            self.sequences;
        ensure!(
            key_counts.or(query_counts).or(query_starts).or(first_positions).or(page_table).is_none(),
            Argument,
            "append: a call has slots or sequences, not both"
        );
        ensure!(
            matches!(dtype, DType::U32 | DType::I32),
            DType,
            "append: the slots must be u32 or i32, not {dtype}"
        );
        let shape = layout.shape();
        ensure!(shape == [tokens], Shape, "append: the slots must have shape [{tokens}], not {shape:?}");
        Ok(())
    }
}
