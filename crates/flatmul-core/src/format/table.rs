//! Every format, as data. A new one needs only its entry here.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use super::gguf::Block;
use super::grids::Expansion;
use super::{Code, Levels, Offset, Scale, Small};
use crate::DType::{F16, F32};
use crate::dtype::FLOATS;
use crate::{DType, Error, Result, declare, ensure, error};

const AFFINE_BITS: [u32; 7] = [1, 2, 3, 4, 5, 6, 8];
const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];
/// Those of the integers that GPTQ, AWQ and their kin write.
const POINT_BITS: [u32; 4] = [2, 3, 4, 8];

declare! {
    /// How floats become a format.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Quantizer {
        /// They are only rounded.
        Dense,
        Affine,
        /// MLX's rule: the ratio of a group's largest magnitude to the largest code, and each quotient, are rounded to the
        /// type of the floats.
        Quotients,
        /// Elements are multiplied by the inverse of the stored scale.
        Inverse,
        /// The same with a scale that an f16 holds, which is 1 for a group of zeros.
        HalfInverse,
        /// Other tools make it, and it is only read.
        None,
    }
}

pub struct Entry {
    name: String,
    pub code: Code,
    /// 1 where there are no scales.
    pub group: usize,
    /// `None` for a dense format, and where scales may have any float type.
    pub scale: Option<Scale>,
    pub offset: Offset,
    pub quantizer: Quantizer,
    pub block: Option<Block>,
    pub expansion: Option<Expansion>,
}

impl Entry {
    pub fn has_any_scale(&self) -> bool {
        self.group > 1 && self.scale.is_none()
    }

    /// Whether it comes as arrays of codes and scales.
    pub fn has_planes(&self) -> bool {
        self.quantizer != Quantizer::None || self.block.is_none() || self.expansion.is_some()
    }
}

static TABLE: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    use Small::*;
    let mut table = Vec::new();
    let mut add = |name: &str, (code, offset), group, scale, quantizer| {
        let expansion = Expansion::named(name);
        let block = expansion.map(Expansion::block).or(Block::named(name));
        table.push(Entry { name: name.into(), code, group, scale, offset, quantizer, block, expansion })
    };
    let biased = |bits| (Code::Unsigned(bits), Offset::Bias);
    let signed = |bits| (Code::Unsigned(bits), Offset::Middle);
    let small = |small| (Code::Small(small), Offset::None);
    let [f32, f16, e8m0, e4m3, nested] =
        [Scale::Float(F32), Scale::Float(F16), Scale::E8M0, Scale::E4M3, Scale::Nested].map(Some);

    for (bits, group) in AFFINE_BITS.into_iter().flat_map(|bits| AFFINE_GROUPS.map(|group| (bits, group))) {
        add(&format!("affine{bits}-g{group}"), biased(bits), group, None, Quantizer::Affine);
    }
    for dtype in FLOATS {
        add(&dtype.to_string(), (Code::Float(dtype), Offset::None), 1, None, Quantizer::Dense);
    }
    add("mxfp4", small(E2M1), 32, e8m0, Quantizer::Quotients);
    add("mxfp8", small(E4M3), 32, e8m0, Quantizer::Quotients);
    add("mxfp8_e5m2", small(E5M2), 32, e8m0, Quantizer::Quotients);
    add("nvfp4", small(E2M1), 16, e4m3, Quantizer::Quotients);
    for (suffix, scale) in [("", f32), ("_f16", f16)] {
        add(&format!("nvfp8{suffix}"), small(E4M3), 16, scale, Quantizer::Inverse);
        add(&format!("fp4{suffix}"), small(E2M1), 32, scale, Quantizer::Inverse);
        add(&format!("fp8_e4m3{suffix}"), small(E4M3), 32, scale, Quantizer::Inverse);
        add(&format!("fp8_e5m2{suffix}"), small(E5M2), 32, scale, Quantizer::Inverse);
    }
    for bits in [2, 3, 4, 5, 6, 8] {
        add(&format!("int{bits}"), signed(bits), 64, f32, Quantizer::Inverse);
        add(&format!("int{bits}_f16"), signed(bits), 64, f16, Quantizer::Inverse);
        add(&format!("mxint{bits}"), signed(bits), 32, e8m0, Quantizer::Quotients);
    }
    add("q4", signed(4), 32, f16, Quantizer::Inverse);
    add("q8", signed(8), 32, f32, Quantizer::HalfInverse);
    add("q4_0", signed(4), 32, f16, Quantizer::None);
    add("q4_1", biased(4), 32, f16, Quantizer::None);
    add("q5_0", signed(5), 32, f16, Quantizer::None);
    add("q8_0", signed(8), 32, f16, Quantizer::None);
    add("q4_k", biased(4), 32, nested, Quantizer::None);
    add("q5_k", biased(5), 32, nested, Quantizer::None);
    add("q6_k", signed(6), 16, nested, Quantizer::None);

    let [nibbles, eighths] = [Scale::Nibbles, Scale::Eighths].map(Some);
    let (ternary, indexed) = ((Code::Unsigned(2), Offset::One), |levels| (Code::Table(levels), Offset::None));
    for (name, code, group, scale) in [
        ("q5_1", biased(5), 32, f16),
        ("q3_k", signed(3), 16, nested),
        ("q2_k", biased(2), 16, nibbles),
        ("q2_0", ternary, 64, f16),
        ("q1_0", indexed(Levels::Signs), 128, f16),
        ("tq2_0", ternary, 128, f16),
        ("tq1_0", ternary, 128, f16),
        ("pq2_0", ternary, 128, f16),
        ("ptq1_0", ternary, 128, f16),
        ("iq4_nl", indexed(Levels::Iq4), 32, f16),
        ("iq4_xs", indexed(Levels::Iq4), 32, nested),
        ("iq3_s", indexed(Levels::Odd), 32, nested),
        ("iq3_xxs", indexed(Levels::Iq3), 32, eighths),
        ("iq2_s", indexed(Levels::Iq2), 16, eighths),
        ("iq2_xs", indexed(Levels::Iq2), 16, eighths),
        ("iq2_xxs", indexed(Levels::Iq2), 32, eighths),
        ("iq1_m", indexed(Levels::Iq1), 16, eighths),
        ("iq1_s", indexed(Levels::Iq1), 32, eighths),
    ] {
        add(name, code, group, scale, Quantizer::None);
    }
    for group in AFFINE_GROUPS {
        for bits in POINT_BITS {
            add(&format!("int{bits}-g{group}"), signed(bits), group, None, Quantizer::None);
            let pointed = (Code::Unsigned(bits), Offset::Point);
            add(&format!("uint{bits}-g{group}"), pointed, group, None, Quantizer::None);
        }
        add(&format!("fp8-g{group}"), small(E4M3), group, None, Quantizer::None);
    }
    table
});

/// A way to store weights, named like `affine4-g64`, `mxfp4`, `q4_k` or `bf16`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[deny(missing_docs)]
pub struct Format(u16);

pub fn entry(format: Format) -> &'static Entry {
    &TABLE[usize::from(format.0)]
}

fn find(wanted: impl Fn(&Entry) -> bool) -> Option<Format> {
    TABLE.iter().position(wanted).map(|index| Format(index as u16))
}

#[deny(missing_docs)]
impl Format {
    /// MLX's affine format: a weight is `code * scale + bias`, with a scale and a bias for each group.
    /// `bits` is 1, 2, 3, 4, 5, 6 or 8, and `group_size` is 32, 64 or 128.
    pub fn affine(bits: u32, group_size: usize) -> Result<Self> {
        ensure!(AFFINE_BITS.contains(&bits), Argument, "affine codes have {AFFINE_BITS:?} bits, not {bits}");
        find(|e| (e.quantizer, e.code, e.group) == (Quantizer::Affine, Code::Unsigned(bits), group_size))
            .ok_or_else(|| {
                error!(Argument, "affine groups have {AFFINE_GROUPS:?} elements, not {group_size}")
            })
    }

    /// Floats that are not quantized.
    pub fn dense(dtype: DType) -> Result<Self> {
        find(|entry| entry.code == Code::Float(dtype))
            .ok_or_else(|| error!(DType, "dense weights are f32, f16 or bf16, not {dtype}"))
    }

    /// Every format of this release. A later one may have more.
    pub fn all() -> Vec<Self> {
        (0..TABLE.len() as u16).map(Self).collect()
    }

    /// Bits per element, scales aside.
    pub fn bits(self) -> u32 {
        entry(self).code.bits()
    }

    /// How many neighbours share a scale; `None` for a dense format.
    pub fn group_size(self) -> Option<usize> {
        Some(entry(self).group).filter(|&group| group > 1)
    }

    /// Whether it is one of [`Self::affine`]'s.
    pub fn is_affine(self) -> bool {
        entry(self).quantizer == Quantizer::Affine
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&entry(*self).name)
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Capitals are allowed, as in `Q4_K`.
impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = if text.eq_ignore_ascii_case("mxfp8_e4m3") { "mxfp8" } else { text };
        find(|entry| entry.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let others = TABLE.iter().filter(|entry| !entry.has_any_scale());
            error!(
                Argument,
                "unknown format `{text}`; expected affineB-gG, such as affine4-g64, with B in {AFFINE_BITS:?} \
                 and G in {AFFINE_GROUPS:?}; intB-gG or uintB-gG with B in {POINT_BITS:?}; fp8-gG; or one of {}",
                others.map(|entry| &*entry.name).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_reads_back() {
        assert_eq!(Format::all().len(), 21 + 3 + 30 + 2 + 7 + 18 + 27);
        for format in Format::all() {
            assert_eq!(format.to_string().to_uppercase().parse::<Format>().unwrap(), format);
        }
    }

    #[test]
    fn an_unknown_name_is_quoted_with_the_choices() {
        let message = "affine7-g64".parse::<Format>().unwrap_err().to_string();
        assert!(message.contains("`affine7-g64`") && message.contains("[1, 2, 3, 4, 5, 6, 8]"), "{message}");
    }
}
