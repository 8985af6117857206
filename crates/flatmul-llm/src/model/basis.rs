//! Puts a layer of floats in a rotated basis.

use anyhow::Result;
use flatmul::{DType, Device, DeviceId, Format, Hadamard, Stored, View, ViewMut, quantize};

/// The weights, in `dtype`, that give the same product with `H(signs * x)` as these do with `x`. The rotation is orthogonal, so each
/// row takes the same one.
pub fn rotate(weights: &Stored<'_>, block: usize, signs: &[f32], dtype: DType) -> Result<Stored<'static>> {
    let floats = weights.dequantize_to(DType::F32)?;
    let (rows, shape) = (floats.codes(), floats.codes().shape().to_vec());
    let mut rotated = vec![0f32; shape.iter().product()];
    let plan = Device::builder(DeviceId::Cpu).threads(1).open()?.plan(Hadamard::new(DType::F32, block))?;
    plan.call(rows, View::from_slice(signs, &[signs.len()])?, ViewMut::from_slice(&mut rotated, &shape)?)
        .run()?;
    Ok(quantize(View::from_slice(&rotated, &shape)?, Format::dense(dtype)?)?)
}
