//! The host's side of convert.cu.

use flatmul_core::backend::Source;
use flatmul_core::layout::MAX_RANK;
use flatmul_core::{Encoding, Format, Operand};

use super::padded;
use crate::settings::{Kinds, NUMBERS, PTX, Settings, type_code};
use crate::weights::RULES;

static FILES: [&str; 4] = [PTX, NUMBERS, RULES, include_str!("convert.cu")];

pub fn source() -> Source {
    Settings::default().over(&FILES)
}

/// Mirrors `Conversion` in convert.cu.
#[derive(Default)]
#[repr(C)]
pub struct Conversion {
    addresses: [usize; 2],
    strides: [[usize; MAX_RANK]; 2],
    pub count: usize,
    global_scale: usize,
    shape: [u32; MAX_RANK],
    types: [i32; 2],
    group: i32,
    code: i32,
    scale: i32,
}

impl Conversion {
    pub fn copy(x: &Operand, y: &Operand) -> Self {
        Self {
            addresses: [x.address, y.address],
            strides: [x, y].map(|array| padded(array.layout.strides(), 0)),
            count: y.layout.count(),
            shape: padded(y.layout.shape(), 1).map(|size| size as u32),
            types: [x.dtype, y.dtype].map(type_code),
            ..Self::default()
        }
    }

    pub fn requantize(x: &Operand, format: Format, global_scale: Option<Operand>, y: &Operand) -> Self {
        let encoding = Encoding::new(format, x.dtype);
        let Kinds { code, scale, .. } = Kinds::of(encoding);
        Self {
            global_scale: global_scale.map_or(0, |scale| scale.address),
            group: encoding.group as i32,
            code: code as i32,
            scale: scale as i32,
            ..Self::copy(x, y)
        }
    }
}
