//! The host's side of requantize.cu.

use flatmul_core::backend::Source;
use flatmul_core::problem::RequantizeOperands;
use flatmul_core::{Encoding, declare};

use super::THREADS;
use crate::settings::{Kinds, NUMBERS, Number, PTX, Settings, Type};
use crate::weights::RULES;

static FILES: [&str; 4] = [PTX, NUMBERS, RULES, include_str!("requantize.cu")];

pub fn source() -> Source {
    Settings::default().declare::<Requantize>().set("THREADS", THREADS).over(&FILES)
}

declare! {
    /// Strides count elements.
    pub struct Requantize {
        x: usize,
        y: usize,
        x_stride: usize,
        y_stride: usize,
        /// The elements in all rows.
        pub count: usize,
        /// 0 if there is none.
        global_scale: usize,
        columns: u32,
        dtype: Type,
        group: i32,
        code: Number,
        scale: Number,
    }
}

impl Requantize {
    pub fn new(RequantizeOperands { x, format, global_scale, y }: &RequantizeOperands) -> Self {
        let encoding = Encoding::new(*format, x.dtype);
        let Kinds { code, scale, .. } = Kinds::of(encoding);
        Self {
            x: x.address,
            y: y.address,
            x_stride: x.strides::<2>()[0],
            y_stride: y.strides::<2>()[0],
            count: y.layout.count(),
            global_scale: global_scale.map_or(0, |scale| scale.address),
            columns: y.shape::<2>()[1] as u32,
            dtype: Type::of(x.dtype),
            group: encoding.group as i32,
            code,
            scale,
        }
    }
}
