//! The host's side of convert.cu.

use flatmul_core::backend::Source;
use flatmul_core::format::Code;
use flatmul_core::layout::MAX_RANK;
use flatmul_core::{Encoding, Format, Operand};

use super::padded;
use crate::settings::{NUMBERS, PTX, Settings, type_code};

static FILES: [&str; 3] = [PTX, NUMBERS, include_str!("convert.cu")];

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
    mantissa: i32,
    least_exponent: i32,
    has_global: i32,
    top: f32,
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
        let Code::Small(small) = encoding.code else { unreachable!("the format was checked") };
        let (mantissa, least_exponent) = small.shape();
        Self {
            global_scale: global_scale.map_or(0, |scale| scale.address),
            group: encoding.group as i32,
            mantissa,
            least_exponent,
            has_global: encoding.has_global().into(),
            top: small.top(),
            ..Self::copy(x, y)
        }
    }
}
