//! The row-wise operations that models in Python need beside those of `Layers`.

use flatmul::{DType, Kernel};
use pyo3::prelude::*;

use crate::array::Array;
use crate::device::{Device, Plans};
use crate::stream::{Stream, run};
use crate::{Failure, Outcome};

#[flatmul::kernel]
fn layer_norm(x: &Row, weight: &Row<AnyFloat>, bias: &Row<AnyFloat>, epsilon: f32, y: &mut Row) {
    let centred = x - x.mean();
    *y = centred / ((centred * centred).mean() + epsilon).sqrt() * weight + bias;
}

/// `x · sigmoid(linear · x + cubic · x³)`, which is SiLU or GELU with tanh.
#[flatmul::kernel]
fn activate(x: &Row, linear: f32, cubic: f32, y: &mut Row) {
    let logit = if cubic == 0.0 { x * linear } else { x * (x * x).mul_add(cubic, linear) };
    *y = x * logit.sigmoid();
}

#[flatmul::kernel]
fn sigmoid(x: &Row, y: &mut Row) {
    *y = x.sigmoid();
}

/// The gate of gpt-oss. Comparisons keep a NaN, which `min` would drop.
#[flatmul::kernel]
fn clamped_gate(gate: &Row, up: &Row, alpha: f32, limit: f32, y: &mut Row) {
    let below = |value| if value > limit { limit } else { value };
    let (gate, up) = (below(gate), -below(-below(up)));
    *y = gate * (gate * alpha).sigmoid() * (up + 1.0);
}

#[flatmul::kernel]
fn add(a: &Row, b: &Row, y: &mut Row) {
    *y = a + b;
}

/// `best` and `peak` are what `argmax` gave for the row, so that its log-probability is the same here.
#[flatmul::kernel]
fn log_softmax(x: &Row, best: Index, peak: &Row<f32>, y: &mut Row<f32>) {
    *y = (x - x[best]) + peak[0];
}

/// One element of [`log_softmax`]. As a table with rows of one element, `x` reports an id that it lacks.
#[flatmul::kernel]
fn log_probability(x: &Table, best: Index, peak: &Row<f32>, id: Index, y: &mut Row<f32>) {
    let found = (0 <= id) & (id < x.len());
    let value = (x[id] - x[best]) + peak;
    *y = if found { value } else { 0.0 };
}

/// The plans of each, by the type of its first array.
#[derive(Default)]
pub struct Kernels {
    layer_norm: Plans<DType, Kernel<layer_norm>>,
    activate: Plans<DType, Kernel<activate>>,
    sigmoid: Plans<DType, Kernel<sigmoid>>,
    clamped_gate: Plans<DType, Kernel<clamped_gate>>,
    add: Plans<DType, Kernel<add>>,
    log_softmax: Plans<DType, Kernel<log_softmax>>,
    log_probability: Plans<DType, Kernel<log_probability>>,
}

/// Runs the kernel `name`, which has one output.
pub fn launch(
    py: Python<'_>,
    device: &Device,
    name: &str,
    inputs: &[Array],
    outputs: &mut [Array],
    scalars: &[f32],
    stream: Stream<'_>,
) -> Outcome {
    let unknown = || Failure::value(format!("there is no operation {name} with such arguments"));
    let ([first, ..], [y]) = (inputs, outputs) else { return Err(unknown()) };
    let (dtype, y) = (first.dtype(), y.view_mut(device, inputs)?);
    let views = inputs.iter().map(|array| array.view(device)).collect::<Outcome<Vec<_>>>()?;
    macro_rules! call {
        ($kernel:ident($($argument:expr),*)) => {{
            let plan = device.kernels.$kernel.get(py, &device.inner, dtype, || $kernel(dtype))?;
            run(py, device, &plan, plan.call(($($argument,)* y)), stream, name == "log_probability")
        }};
    }
    match (name, &views[..], scalars) {
        ("layer_norm", &[x, weight, bias], &[epsilon]) => call!(layer_norm(x, weight, bias, epsilon)),
        ("activate", &[x], &[linear, cubic]) => call!(activate(x, linear, cubic)),
        ("sigmoid", &[x], []) => call!(sigmoid(x)),
        ("clamped_gate", &[gate, up], &[alpha, limit]) => call!(clamped_gate(gate, up, alpha, limit)),
        ("add", &[a, b], []) => call!(add(a, b)),
        ("log_softmax", &[x, best, peak], []) => call!(log_softmax(x, best, peak)),
        ("log_probability", &[x, best, peak, id], []) => call!(log_probability(x, best, peak, id)),
        _ => Err(unknown()),
    }
}
