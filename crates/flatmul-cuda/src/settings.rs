//! The constants that specialise a kernel's files.

use std::fmt::Display;

use flatmul_core::DType;
use flatmul_core::backend::Source;

/// The first two files of every program. The host twin replaces the first.
pub(crate) const PTX: &str = include_str!("ptx.cuh");
pub(crate) const NUMBERS: &str = include_str!("numbers.cuh");

#[derive(Default)]
pub(crate) struct Settings(String);

impl Settings {
    pub(crate) fn set(mut self, name: &str, value: impl Display) -> Self {
        self.0 += &format!("#define {name} {value}\n");
        self
    }

    pub(crate) fn set_type(self, name: &str, dtype: DType) -> Self {
        self.set(name, dtype.to_string().to_uppercase())
    }

    pub(crate) fn over(self, files: &'static [&'static str]) -> Source {
        Source { settings: self.0, files }
    }
}

/// A float type's value in the kernels' `enum Type`.
pub(crate) fn type_code(dtype: DType) -> i32 {
    match dtype {
        DType::F16 => 1,
        DType::BF16 => 2,
        _ => 0,
    }
}
