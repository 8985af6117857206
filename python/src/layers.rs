//! The row-wise operations.

use std::sync::Arc;

use flatmul::{Activation, DType, Layers, Pairing, Plan};
use pyo3::prelude::*;

use crate::array::{Array, optional};
use crate::device::Device;
use crate::stream::{Stream, run};
use crate::{Outcome, kernels};

fn plan(py: Python<'_>, device: &Device, dtype: DType) -> Outcome<Arc<Plan<Layers>>> {
    device.layers.get(py, &device.inner, dtype, || Layers::new(dtype))
}

pub fn activation(gelu: bool) -> Activation {
    if gelu { Activation::GeluTanh } else { Activation::Silu }
}

pub fn pairing(adjacent: bool) -> Pairing {
    if adjacent { Pairing::Adjacent } else { Pairing::Halves }
}

/// Runs the method `name` of [`Layers`], or else one of [`kernels`]. Arrays and scalars are in the order of its parameters,
/// and a scalar that chooses is 0 or 1. Where the method takes a matrix, all axes but the last count rows.
#[pyfunction]
pub fn rowwise(
    py: Python<'_>,
    device: &Device,
    name: &str,
    inputs: Vec<Array>,
    mut outputs: Vec<Array>,
    scalars: Vec<f32>,
    stream: Stream<'_>,
) -> Outcome {
    let chooses = matches!(name, "argmax" | "top_k");
    let floats = if chooses { inputs.first() } else { outputs.first() };
    let plan = plan(py, device, floats.map_or(DType::F32, Array::dtype))?;
    let all = || inputs.iter();
    let call = match (name, &inputs[..], &mut outputs[..], &scalars[..]) {
        ("rms_norm", [x, weight], [y], &[epsilon]) => {
            plan.rms_norm(x.matrix(device)?, weight.view(device)?, epsilon, y.matrix_mut(device, all())?)
        }
        ("head_norm", [weight], [x], &[epsilon]) => {
            plan.head_norm(x.view_mut(device, all())?, weight.view(device)?, epsilon)
        }
        ("gate", [gate, up], [y], &[gelu]) => plan.gate(
            gate.matrix(device)?,
            up.matrix(device)?,
            activation(gelu > 0.0),
            y.matrix_mut(device, all())?,
        ),
        ("rope", [positions, table], [x], &[adjacent]) => {
            let x = x.view_mut(device, all())?;
            plan.rope(x, positions.view(device)?, table.view(device)?, pairing(adjacent > 0.0))
        }
        ("weighted_sum", [x, weights], [y], []) => {
            plan.weighted_sum(x.view(device)?, weights.view(device)?, y.view_mut(device, all())?)
        }
        ("argmax", [x], [indices, values], []) => {
            plan.argmax(x.matrix(device)?, indices.view_mut(device, all())?, values.view_mut(device, all())?)
        }
        ("top_k", [x], [indices, values], &[renormalize]) => {
            let (indices, values) = (indices.matrix_mut(device, all())?, values.matrix_mut(device, all())?);
            plan.top_k(x.matrix(device)?, renormalize > 0.0, indices, values)
        }
        (_, inputs, outputs, scalars) => {
            return kernels::launch(py, device, name, inputs, outputs, scalars, stream);
        }
    };
    run(py, device, &plan, call, stream, name == "rope")
}

#[pyfunction]
pub fn requantize(
    py: Python<'_>,
    device: &Device,
    x: Array,
    format: &str,
    global_scale: Option<Array>,
    mut y: Array,
    stream: Stream<'_>,
) -> Outcome {
    let (plan, y) = (plan(py, device, x.dtype())?, y.view_mut(device, global_scale.iter().chain([&x]))?);
    let call = plan.requantize(x.view(device)?, format.parse()?, optional(&global_scale, device)?, y);
    run(py, device, &plan, call, stream, false)
}
