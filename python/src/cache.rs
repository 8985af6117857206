//! Caches of keys or values, and writing them.

use flatmul::{Append, CacheLayout, DType, Format, Sequences};
use pyo3::prelude::*;

use crate::array::{Array, optional};
use crate::device::Device;
use crate::stream::{Stream, run};
use crate::{Failure, Outcome};

/// Floats or codes; the scales and biases of affine codes; and the scale of FP8 ones.
#[derive(FromPyObject)]
pub struct Cache(pub Array, pub Option<[Array; 2]>, pub f32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Codes {
    Floats,
    Affine(Format),
    Fp8,
}

/// All of a cache that a plan depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub layout: CacheLayout,
    pub codes: Codes,
}

impl Kind {
    pub fn append(self, dtype: DType) -> Append {
        let plain = Append::new(dtype).cache_layout(self.layout);
        match self.codes {
            Codes::Floats => plain,
            Codes::Affine(format) => plain.cache_format(format),
            Codes::Fp8 => plain.fp8_cache(),
        }
    }
}

impl Cache {
    /// For heads of `size` elements, which tell the bits and the group size of affine codes.
    pub fn kind(&self, layout: CacheLayout, size: usize) -> Outcome<Kind> {
        let codes = match self {
            Self(words, Some([scales, _]), _) => {
                let (words, groups) = (words.columns(), scales.columns());
                if size == 0 || !(32 * words).is_multiple_of(size) || !size.is_multiple_of(groups) {
                    let found = format!("{words} words and {groups} scales cannot hold a head of {size}");
                    return Err(Failure::value(found));
                }
                Codes::Affine(Format::affine((32 * words / size) as u32, size / groups)?)
            }
            Self(bytes, ..) if bytes.dtype() == DType::U8 => Codes::Fp8,
            _ => Codes::Floats,
        };
        Ok(Kind { layout, codes })
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.1.iter().flatten().chain([&self.0])
    }
}

/// The key counts, the query counts, the query starts, the first positions and the page table.
pub type Numbers = [Option<Array>; 5];

pub fn sequences<'a>(numbers: &'a Numbers, device: &'a Device) -> Outcome<Sequences<'a>> {
    let setters = [
        Sequences::key_counts,
        Sequences::query_counts,
        Sequences::query_starts,
        Sequences::first_positions,
        Sequences::page_table,
    ];
    let mut sequences = Sequences::new();
    for (array, set) in numbers.iter().zip(setters) {
        sequences = optional(array, device)?.into_iter().fold(sequences, set);
    }
    Ok(sequences)
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "the call's operands")]
pub fn append(
    py: Python<'_>,
    device: &Device,
    x: Array,
    mut cache: Cache,
    layout: &str,
    slots: Option<Array>,
    numbers: Numbers,
    stream: Stream<'_>,
) -> Outcome {
    let (dtype, kind) = (x.dtype(), cache.kind(layout.parse()?, x.columns())?);
    let plan = device.append.get(py, &device.inner, (dtype, kind), || kind.append(dtype))?;
    let (Cache(elements, groups, scale), inputs) =
        (&mut cache, || numbers.iter().flatten().chain(&slots).chain([&x]));
    let mut call = plan.call(x.view(device)?, elements.view_mut(device, inputs())?).cache_scale(*scale);
    if let Some([scales, biases]) = groups {
        call = call.groups(scales.view_mut(device, inputs())?, biases.view_mut(device, inputs())?);
    }
    let call = optional(&slots, device)?.into_iter().fold(call, |call, slots| call.slots(slots));
    run(py, device, &plan, call.sequences(sequences(&numbers, device)?), stream, true)
}
