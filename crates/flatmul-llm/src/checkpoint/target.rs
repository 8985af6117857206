//! The type and the format to which one matrix of floats is converted.

use anyhow::Result;
use flatmul::{DType, Format, Stored, View, quantize};

/// What a matrix of floats becomes: it is rounded to `dtype`, and then quantized if there is a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub dtype: DType,
    pub format: Option<Format>,
}

impl Target {
    pub fn floats(dtype: DType) -> Self {
        Self { dtype, format: None }
    }

    pub fn encode(self, floats: View<'_>) -> Result<Stored<'_>> {
        let dense = if floats.dtype() == self.dtype {
            Stored::dense(floats)?
        } else {
            quantize(floats, Format::dense(self.dtype)?)?
        };
        Ok(match self.format {
            Some(format) => quantize(dense.codes(), format)?,
            None => dense,
        })
    }
}
