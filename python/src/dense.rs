//! Products with plain floats.

use flatmul::{DType, DenseMatmul, Precision};
use pyo3::prelude::*;

use crate::Outcome;
use crate::array::{Array, optional};
use crate::device::{Device, bound};
use crate::stream::{Stream, run};

/// N and K, the types of the weights and of x, the precision and the most rows.
pub type Key = ([usize; 2], [DType; 2], Option<Precision>, usize);

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "the call's operands")]
pub fn multiply_dense(
    py: Python<'_>,
    device: &Device,
    x: Array,
    w: Array,
    bias: Option<Array>,
    mut y: Array,
    precision: Option<&str>,
    stream: Stream<'_>,
) -> Outcome {
    let (shape, rows, precision) =
        ([w.size(0), w.size(1)], bound(y.rows(), 64), precision.map(str::parse).transpose()?);
    let plan =
        device.dense.get(py, &device.inner, (shape, [w.dtype(), x.dtype()], precision, rows), || {
            let operation = DenseMatmul::new(shape, w.dtype(), x.dtype()).max_rows(rows);
            precision.into_iter().fold(operation, DenseMatmul::precision)
        })?;
    let y = y.matrix_mut(device, bias.iter().chain([&x, &w]))?;
    let call = plan.call(x.matrix(device)?, w.view(device)?, y);
    let call = optional(&bias, device)?.into_iter().fold(call, |call, bias| call.bias(bias));
    run(py, device, &plan, call, stream, false)
}
