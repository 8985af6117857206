//! The rotation that some checkpoints put before a product.

use flatmul::{DType, Hadamard};
use pyo3::prelude::*;

use crate::Outcome;
use crate::array::Array;
use crate::device::Device;
use crate::stream::{Stream, run};

/// The type, the block, and whether it is the inverse.
pub type Key = (DType, usize, bool);

/// `inputs` are x and the factors. All axes of x and y but the last count rows.
#[pyfunction]
pub fn hadamard(
    py: Python<'_>,
    device: &Device,
    inputs: [Array; 2],
    mut y: Array,
    block: usize,
    inverse: bool,
    stream: Stream<'_>,
) -> Outcome {
    let [x, factors] = &inputs;
    let plan = device.hadamard.get(py, &device.inner, (x.dtype(), block, inverse), || {
        let plain = Hadamard::new(x.dtype(), block);
        if inverse { plain.inverse() } else { plain }
    })?;
    let call = plan.call(x.matrix(device)?, factors.view(device)?, y.matrix_mut(device, &inputs)?);
    run(py, device, &plan, call, stream, false)
}
