//! The suites `requantize` and `patches`: what makes the input of a product.

use anyhow::Result;
use flatmul::{DType, Format, Layers, Matmul, View, quantize, quantize_with_global_scale};
use flatmul_core::dtype::{FLOATS, round, to_bytes};
use flatmul_core::options::{default_precision, error_ceiling};
use flatmul_core::random::Random;
use flatmul_core::{Encoding, reference};
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::Cases;
use super::guarded::{Operands, Spacing, run_in};
use crate::data::{Recipe, non_finite_rows, normals};
use crate::judge::{Tolerance, in_matrix, same_bits, same_numbers};

/// The device gives the bits of the host's quantizer and dequantizer, which the vectors hold to MLX's.
fn requantize(operands: Operands<'_>, dtype: DType, format: Format, largest: Option<f32>) -> Result<()> {
    let (mut random, columns) = (Random::new(3), 5 * format.group_size().unwrap_or(1));
    let sizes = [1.0, 0.0, -0.0, 1e-3, 1e-6, 1e-36, 30.0, 1e4];
    let mut values: Vec<_> =
        sizes.iter().flat_map(|&size| normals(&mut random, dtype, columns, size)).collect();
    // Ties of every grid, under a scale that is a power of two.
    values
        .extend((0..columns).map(|i| if i % 16 == 0 { 6.0 } else { random.below(193) as f32 / 16.0 - 6.0 }));
    values.extend(non_finite_rows(&mut random, dtype, columns));
    let (shape, bytes) = ([values.len() / columns, columns], to_bytes(dtype, &values));
    let host = View::from_bytes(&bytes, dtype, &shape)?;
    let stored = largest
        .map_or_else(|| quantize(host, format), |top| quantize_with_global_scale(host, format, top))?;

    let plan = operands.device.plan(Layers::new(dtype))?;
    let (x, mut y) = (operands.bytes(dtype, &shape, &bytes)?, operands.output(dtype, &shape)?);
    let global = largest.map(|largest| operands.input(DType::F32, &[1], &[largest])).transpose()?;
    let global = global.as_ref().map(|global| global.view()).transpose()?;
    run_in(plan.requantize(x.view()?, format, global, y.view_mut()?), &mut operands.scratch(&plan)?)?;
    same_numbers(
        dtype,
        &y.read()?,
        &stored.dequantize_to(dtype)?.codes().bytes()?,
        "on the host",
        in_matrix(columns),
    )
}

/// A patch embedding: 2 by 3 patches of an f32 image that has some rows and columns to spare, times weights.
fn embedding(operands: Operands<'_>, dtype: DType, format: Format) -> Result<()> {
    let ([channels, height, width], [tall, wide], hidden) = ([4, 9, 26], [4, 8], 19);
    let (device, k, mut random) = (operands.device, channels * tall * wide, Random::new(4));
    let (image, bias) = (random.normals(channels * height * width, 1.0), random.normals(hidden, 0.1));
    let pixel = |patch: usize, i: usize| {
        let (row, column) = (patch / 3 * tall + i / wide % tall, patch % 3 * wide + i % wide);
        round(dtype, image[(i / (tall * wide) * height + row) * width + column])
    };
    let flattened: Vec<_> = (0..6 * k).map(|i| pixel(i / k, i % k)).collect();
    let matrix = Recipe::normal(Encoding::new(format, dtype), hidden, k).matrix()?;
    let wanted = reference::matmul(&flattened, &matrix, Some(&bias));

    let (image, bias) = (
        operands.input(DType::F32, &[channels, height, width], &image)?,
        operands.input(DType::F32, &[hidden], &bias)?,
    );
    let (mut x, mut y) = (operands.output(dtype, &[6, k])?, operands.output(dtype, &[6, hidden])?);
    device.plan(Layers::new(dtype))?.patches(image.view()?, [tall, wide], x.view_mut()?).run()?;
    same_bits(dtype, &x.read()?, &to_bytes(dtype, &flattened), "in the image", in_matrix(k))?;
    let product = device.plan(Matmul::new(&device.prepare(&inspect::stored(matrix))?, dtype).max_rows(6))?;
    product.call(x.view()?, y.view_mut()?).bias(bias.view()?).run()?;
    let tolerance = Tolerance { ceiling: error_ceiling(default_precision(dtype), dtype), samples: k };
    tolerance.judge(dtype, &y.read()?, &wanted, in_matrix(hidden))
}

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    let device = cases.device;
    let operands = |index: usize| Operands { device, spacing: Spacing::ROWS[index % 3] };
    let formats =
        [("mxfp4", None), ("mxfp8", None), ("mxfp8_e5m2", None), ("nvfp4", None), ("nvfp4", Some(77.7))];
    for (index, (name, largest)) in formats.into_iter().enumerate() {
        for dtype in FLOATS {
            let (format, operands) = (name.parse()?, operands(index));
            let description = format!("{dtype} through {name}, global scale {largest:?}");
            cases.add("requantize", None, description, Vec::new(), move || {
                requantize(operands, dtype, format, largest)
            });
        }
    }
    let count = if cases.depth == Depth::Light { 1 } else { 3 };
    for (index, (name, dtype)) in ["mxfp8", "f16", "int4"].into_iter().zip(FLOATS).enumerate().take(count) {
        let (format, operands) = (name.parse()?, operands(index + 2));
        cases.add("patches", None, format!("{dtype} times {name}"), Vec::new(), move || {
            embedding(operands, dtype, format)
        });
    }
    Ok(())
}
