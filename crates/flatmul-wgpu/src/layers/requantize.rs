//! The host's side of requantize.wgsl.

use std::sync::Arc;

use flatmul_core::backend::Source;
use flatmul_core::format::{Code, Scale};
use flatmul_core::problem::RequantizeOperands;
use flatmul_core::{Encoding, Result, declare};

use crate::Hardware;
use crate::gpu::{Dispatch, Gpu, Grid, Program};
use crate::shader::{EXACT, NUMBERS, Settings};

static FILES: [&str; 3] = [NUMBERS, EXACT, include_str!("requantize.wgsl")];

declare! {
    struct Requantize {
        rows: u32,
        columns: u32,
        group: u32,
        e4m3_scales: u32,
        /// These three describe the small floats of the elements.
        mantissa: i32,
        least_exponent: i32,
        top: f32,
    }
}

pub fn source(hardware: &Hardware) -> Source {
    Settings::on(hardware).parameters::<Requantize>().over(&FILES)
}

pub fn dispatch(gpu: &Gpu, program: &Arc<Program>, operands: &RequantizeOperands) -> Result<Dispatch> {
    let RequantizeOperands { x, format, global_scale, y } = operands;
    let ([rows, columns], encoding) = (x.shape(), Encoding::new(*format, x.dtype));
    let Code::Small(small) = encoding.code else { unreachable!("{format} has no small floats") };
    let (mantissa, least_exponent) = small.shape();
    let bindings = [
        gpu.array("requantize: x", x)?,
        gpu.optional_input("the global scale", *global_scale)?,
        gpu.array("requantize: y", y)?,
    ];
    let parameters = Requantize {
        rows: rows as u32,
        columns: columns as u32,
        group: encoding.group as u32,
        e4m3_scales: (encoding.scale == Some(Scale::E4M3)).into(),
        mantissa,
        least_exponent,
        top: small.top(),
    };
    Dispatch::new(program, bindings, &parameters, Grid::of_threads(rows * columns / 2))
}
