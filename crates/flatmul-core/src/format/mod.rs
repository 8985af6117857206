//! Weight formats as data, and matrices in their stored layout.

pub mod affine;
pub mod bits;
mod matrix;

use std::fmt;
use std::str::FromStr;

pub use matrix::Matrix;

use crate::dtype::FLOATS;
use crate::{DType, Error, Result, ensure, error};

const AFFINE_BITS: [u32; 7] = [1, 2, 3, 4, 5, 6, 8];
const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

/// What one stored element is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// An unsigned integer of this many bits.
    Unsigned(u32),
    /// A float that stands for itself.
    Float(DType),
}

/// What is added to a scaled element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offset {
    None,
    /// One value a group, of the scale's type.
    Bias,
}

/// A way to store weights, named like `affine4-g64` or `bf16`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Format {
    code: Code,
    group: Option<usize>,
    offset: Offset,
}

impl Format {
    /// MLX's affine format: a weight is `code * scale + bias`, with a scale and a bias for each group.
    /// `bits` is 1, 2, 3, 4, 5, 6 or 8, and `group_size` is 32, 64 or 128.
    pub fn affine(bits: u32, group_size: usize) -> Result<Self> {
        ensure!(AFFINE_BITS.contains(&bits), Argument, "affine codes have {AFFINE_BITS:?} bits, not {bits}");
        ensure!(
            AFFINE_GROUPS.contains(&group_size),
            Argument,
            "affine groups have {AFFINE_GROUPS:?} elements, not {group_size}"
        );
        Ok(Self { code: Code::Unsigned(bits), group: Some(group_size), offset: Offset::Bias })
    }

    /// Floats that are not quantized.
    pub fn dense(dtype: DType) -> Result<Self> {
        ensure!(dtype.is_float(), DType, "dense weights are f32, f16 or bf16, not {dtype}");
        Ok(Self { code: Code::Float(dtype), group: None, offset: Offset::None })
    }

    /// Every format of this release.
    pub fn all() -> Vec<Self> {
        let affine =
            AFFINE_BITS.iter().flat_map(|&bits| AFFINE_GROUPS.map(|group| Self::affine(bits, group)));
        affine.chain(FLOATS.map(Self::dense)).flatten().collect()
    }

    /// Bits per element, scales aside.
    pub fn bits(self) -> u32 {
        match self.code {
            Code::Unsigned(bits) => bits,
            Code::Float(dtype) => 8 * dtype.size() as u32,
        }
    }

    /// How many neighbours along a row share a scale; `None` for a dense format.
    pub fn group_size(self) -> Option<usize> {
        self.group
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Code::Unsigned(bits) => f.pad(&format!("affine{bits}-g{}", self.group.unwrap_or(1))),
            Code::Float(dtype) => fmt::Display::fmt(&dtype, f),
        }
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::all().into_iter().find(|format| format.to_string() == text).ok_or_else(|| {
            error!(
                Argument,
                "unknown format `{text}`; expected f32, f16, bf16 or affineB-gG, such as affine4-g64, \
                 with B in {AFFINE_BITS:?} and G in {AFFINE_GROUPS:?}"
            )
        })
    }
}

/// A format with the type of its scales: all that a kernel needs in order to decode a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub code: Code,
    /// Elements that share a scale; 1 where there are no scales.
    pub group: usize,
    pub scale: Option<DType>,
    pub offset: Offset,
}

impl Encoding {
    /// `format` with scales of the float type `scale`, which a dense format ignores.
    pub fn new(format: Format, scale: DType) -> Self {
        let Format { code, group, offset } = format;
        Self { code, group: group.unwrap_or(1), scale: group.map(|_| scale), offset }
    }

    /// Every format with every type of scale that it can have.
    pub fn all() -> Vec<Self> {
        let mut all: Vec<_> = Format::all()
            .into_iter()
            .flat_map(|format| FLOATS.map(|scale| Self::new(format, scale)))
            .collect();
        all.dedup();
        all
    }

    pub fn format(self) -> Format {
        Format { code: self.code, group: self.scale.map(|_| self.group), offset: self.offset }
    }

    pub fn bits(self) -> usize {
        self.format().bits() as usize
    }

    /// The type that dequantizing gives.
    pub fn dtype(self) -> DType {
        match self.code {
            Code::Float(dtype) => dtype,
            Code::Unsigned(_) => self.scale.unwrap_or(DType::F32),
        }
    }

    /// Stored bytes of codes, scales and biases in one row of `columns` elements.
    pub fn row_bytes(self, columns: usize) -> [usize; 3] {
        let scales = self.scale.map_or(0, |dtype| columns / self.group * dtype.size());
        [columns * self.bits() / 8, scales, if self.offset == Offset::Bias { scales } else { 0 }]
    }

    /// Stored bytes of a whole matrix.
    pub fn stored_bytes(self, rows: usize, columns: usize) -> usize {
        rows * self.row_bytes(columns).iter().sum::<usize>()
    }

    /// Refuses a matrix shape that this encoding cannot hold.
    pub fn check_shape(self, rows: usize, columns: usize) -> Result<()> {
        let limit = crate::MAX_EXTENT;
        ensure!(
            rows <= limit && (1..=limit).contains(&columns),
            Shape,
            "weights have at most {limit} rows and 1 to {limit} columns, not {rows} rows of {columns}"
        );
        ensure!(
            columns.is_multiple_of(self.group),
            Shape,
            "{} needs K to be a multiple of its group size {}, and K is {columns}",
            self.format(),
            self.group
        );
        Ok(())
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scale {
            Some(scale) => write!(f, "{} with {scale} scales", self.format()),
            None => write!(f, "{}", self.format()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_reads_back() {
        assert_eq!(Format::all().len(), 24);
        for format in Format::all() {
            assert_eq!(format.to_string().parse::<Format>().unwrap(), format);
            assert_eq!(Encoding::new(format, DType::F16).format(), format);
        }
    }

    #[test]
    fn an_unknown_name_is_quoted_with_the_choices() {
        let message = "affine7-g64".parse::<Format>().unwrap_err().to_string();
        assert!(message.contains("`affine7-g64`") && message.contains("[1, 2, 3, 4, 5, 6, 8]"), "{message}");
    }
}
