//! KV caches: where a sequence's keys lie, and how they are stored.

use super::{check_bound, expect, shape_of};
use crate::{CacheLayout, DType, Format, Operand, Result, ensure, error};

/// What a plan knows about a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cache {
    pub layout: CacheLayout,
    /// `None` for floats of the operation's own type.
    pub format: Option<Format>,
}

/// The keys, or the values, of a cache. Each array is `[B or pages, heads, slots, ..]`.
#[derive(Clone, Copy, Debug)]
pub struct Planes {
    /// Floats, or u32 words of codes.
    pub elements: Operand,
    /// The scales and the biases.
    pub groups: Option<[Operand; 2]>,
}

/// What the device knows about each sequence. Every element is read as an i32.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sequences {
    /// `[B]`. Without it a sequence fills its capacity.
    pub key_counts: Option<Operand>,
    /// `[B]`.
    pub query_counts: Option<Operand>,
    /// `[B + 1]`, for packed rows: sequence `b` owns those from start `b` up to start `b + 1`. The first sequence whose
    /// rows run backward, pass the end or are too many is reported, and neither it nor any after it owns a row.
    pub query_starts: Option<Operand>,
    /// `[B]`: the position of key 0. Keys at negative positions are padding.
    pub first_positions: Option<Operand>,
    /// `[B, pages]`.
    pub page_table: Option<Operand>,
}

/// [`shape_of`], for an array of either integer type.
pub(super) fn index_shape<const RANK: usize>(
    operation: &str,
    name: &str,
    array: &Operand,
) -> Result<[usize; RANK]> {
    let dtype = array.dtype;
    ensure!(
        matches!(dtype, DType::U32 | DType::I32),
        DType,
        "{operation}: {name} must be u32 or i32, not {dtype}"
    );
    shape_of(operation, name, array, dtype)
}

impl Sequences {
    /// How many sequences there are, if their rows are packed.
    pub(super) fn packed_batch(&self, operation: &str) -> Result<Option<usize>> {
        let Some(starts) = &self.query_starts else { return Ok(None) };
        ensure!(
            self.query_counts.is_none(),
            Argument,
            "{operation}: a call has query starts or query counts, not both"
        );
        let [length] = index_shape(operation, "the query starts", starts)?;
        ensure!(length > 0, Shape, "{operation}: the query starts are one more than the sequences, so not 0");
        Ok(Some(length - 1))
    }

    pub(super) fn check(&self, operation: &str, layout: CacheLayout, batch: usize) -> Result<()> {
        let arrays = [self.key_counts, self.query_counts, self.first_positions];
        for (array, name) in arrays.iter().zip(["the key counts", "the query counts", "the first positions"])
        {
            let [length] = array.as_ref().map_or(Ok([batch]), |array| index_shape(operation, name, array))?;
            ensure!(length == batch, Shape, "{operation}: {name} are for {length} sequences, not {batch}");
        }
        match (&self.page_table, layout == CacheLayout::Paged) {
            (None, true) => return Err(error!(Argument, "{operation}: a paged cache needs a page table")),
            (Some(_), false) => {
                return Err(error!(Argument, "{operation}: a {layout} cache has no page table"));
            }
            (Some(table), true) => {
                let [length, _] = index_shape(operation, "the page table", table)?;
                ensure!(
                    length == batch,
                    Shape,
                    "{operation}: the page table is for {length} sequences, not {batch}"
                );
            }
            (None, false) => {}
        }
        Ok(())
    }

    /// The most keys that a sequence can have in `planes`.
    pub fn capacity(&self, planes: &Planes) -> usize {
        let pages = self.page_table.map_or(1, |table| table.shape::<2>()[1]);
        planes.elements.shape::<4>()[2].saturating_mul(pages)
    }
}

impl Cache {
    /// The width of a code and the length of a group, if it is quantized.
    pub fn bits_and_group(&self) -> Option<(usize, usize)> {
        self.format.and_then(|format| Some((format.bits() as usize, format.group_size()?)))
    }

    /// The bytes of one head of `width` elements at one position.
    pub fn row_bytes(&self, dtype: DType, width: usize) -> usize {
        self.bits_and_group()
            .map_or(width * dtype.size(), |(bits, group)| width * bits / 8 + 2 * width / group * dtype.size())
    }

    /// Refuses a format that cannot hold heads of `width` elements.
    pub fn validate(&self, operation: &str, width: usize) -> Result<()> {
        let Some(format) = self.format else { return Ok(()) };
        let Some((4 | 8, group)) = self.bits_and_group().filter(|_| format.is_affine()) else {
            return Err(error!(
                Unsupported,
                "{operation}: a quantized cache is affine with 4 or 8 bits, not {format}"
            ));
        };
        ensure!(
            width.is_multiple_of(group),
            Shape,
            "{operation}: groups of {group} do not divide a head of {width}"
        );
        Ok(())
    }

    /// Checks one set of planes against `[B, heads, width]`. Returns its sequences or pages, and its slots.
    pub(super) fn check(
        &self,
        (operation, name): (&str, &str),
        planes: &Planes,
        sequences: &Sequences,
        dtype: DType,
        [batch, heads, width]: [usize; 3],
    ) -> Result<[usize; 2]> {
        let (stored, columns) =
            self.bits_and_group().map_or((dtype, width), |(bits, _)| (DType::U32, width * bits / 32));
        let [pages, _, slots, _] = shape_of(operation, name, &planes.elements, stored)?;
        let outer = if self.layout == CacheLayout::Paged { pages } else { batch };
        expect(operation, name, &planes.elements, stored, [outer, heads, slots, columns])?;
        match (self.bits_and_group(), &planes.groups) {
            (Some((_, group)), Some(groups)) => (groups.iter().zip(["the scales", "the biases"]))
                .try_for_each(|(array, name)| {
                    expect(operation, name, array, dtype, [outer, heads, slots, width / group])
                })?,
            (Some(_), None) => {
                return Err(error!(
                    Argument,
                    "{operation}: {name} is quantized, and lacks its scales and biases"
                ));
            }
            (None, Some(_)) => {
                return Err(error!(
                    Argument,
                    "{operation}: {name} has scales, and the plan has no cache format"
                ));
            }
            (None, None) => {}
        }
        check_bound(operation, "keys", sequences.capacity(planes))?;
        Ok([outer, slots])
    }
}
