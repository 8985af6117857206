//! The short convolution and the gated delta rule.

use flatmul::{DType, DeltaRule, ShortConvolution, StateSlots};
use pyo3::prelude::*;

use crate::Outcome;
use crate::array::Array;
use crate::device::Device;
use crate::stream::{Stream, run};

/// The type, the taps, and whether SiLU follows.
pub type ConvolutionKey = (DType, usize, bool);
/// The type; the key heads, the value heads and their sizes; and whether the heads are tiled.
pub type DeltaKey = (DType, [usize; 4], bool);

fn state_slots<'a>(
    [starts, slots, positions]: &'a [Array; 3],
    device: &'a Device,
) -> Outcome<StateSlots<'a>> {
    Ok(StateSlots::new(starts.view(device)?, slots.view(device)?, positions.view(device)?))
}

/// `inputs` are x and the weights, and `outputs` are the history and y.
#[pyfunction]
pub fn short_convolution(
    py: Python<'_>,
    device: &Device,
    inputs: [Array; 2],
    sequences: [Array; 3],
    outputs: [Array; 2],
    silu: bool,
    stream: Stream<'_>,
) -> Outcome {
    let ([x, weights], [mut history, mut y]) = (&inputs, outputs);
    let (dtype, taps) = (x.dtype(), weights.size(0));
    let plan = device.convolution.get(py, &device.inner, (dtype, taps, silu), || {
        let plain = ShortConvolution::new(dtype, taps);
        if silu { plain.silu() } else { plain }
    })?;
    let read = || inputs.iter().chain(&sequences);
    let history = history.view_mut(device, read().chain([&y]))?;
    let (slots, y) = (state_slots(&sequences, device)?, y.view_mut(device, read())?);
    let call = plan.call(x.view(device)?, weights.view(device)?, history, slots, y);
    run(py, device, &plan, call, stream, true)
}

/// `inputs` are q, k, v, a, b and the decay, and `outputs` are the state and y. `rollback` has the log, and the counts before and after.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "the call's operands")]
pub fn delta_rule(
    py: Python<'_>,
    device: &Device,
    inputs: [Array; 6],
    sequences: [Array; 3],
    outputs: [Array; 2],
    rollback: Option<(Array, [Array; 2])>,
    tiled: bool,
    stream: Stream<'_>,
) -> Outcome {
    let ([q, k, v, a, b, decay], [mut state, mut y]) = (&inputs, outputs);
    let (dtype, sizes) = (q.dtype(), [q.size(1), v.size(1), q.size(2), v.size(2)]);
    let plan = device.delta.get(py, &device.inner, (dtype, sizes, tiled), || {
        let plain = DeltaRule::new(dtype, sizes[0], sizes[1], sizes[2], sizes[3]);
        if tiled { plain.tiled_heads() } else { plain }
    })?;
    let (mut log, counts) = rollback.unzip();
    let read = || inputs.iter().chain(&sequences).chain(counts.as_slice().as_flattened());
    // Each output is held against the inputs, and against the outputs after it.
    let log = log.as_mut().map(|log| log.view_mut(device, read().chain([&state, &y]))).transpose()?;
    let state = state.view_mut(device, read().chain([&y]))?;
    let mut call = plan.call(
        [q.view(device)?, k.view(device)?, v.view(device)?],
        [a.view(device)?, b.view(device)?],
        decay.view(device)?,
        state,
        state_slots(&sequences, device)?,
        y.view_mut(device, read())?,
    );
    if let Some((log, [before, after])) = log.zip(counts.as_ref()) {
        call = call.rollback(log, before.view(device)?, after.view(device)?);
    }
    run(py, device, &plan, call, stream, true)
}
