//! Running a call on the caller's CUDA stream, with scratch from the caller's allocator.

use std::ffi::c_void;

use flatmul::{Call, Operation, Plan};
use pyo3::prelude::*;

use crate::Outcome;
use crate::array::Array;
use crate::device::{Device, released};

/// On CUDA: the caller's stream, and a function that allocates bytes on it.
pub type Stream<'py> = Option<(usize, Bound<'py, PyAny>)>;

/// Runs `call` on `stream`, or else as [`Device::run_on_host`] does.
pub fn run<O: Operation>(
    py: Python<'_>,
    device: &Device,
    plan: &Plan<O>,
    call: Call<'_, O>,
    stream: Stream<'_>,
    indexed: bool,
) -> Outcome
where
    for<'a> Call<'a, O>: Send,
{
    let Some((stream, allocate)) = stream else {
        return device.run_on_host(py, indexed, || Ok(call.run()?));
    };
    let bytes = plan.scratch_bytes();
    let mut scratch = (bytes > 0).then(|| allocate.call1((bytes,))?.extract::<Array>()).transpose()?;
    let call = match &mut scratch {
        Some(scratch) => call.scratch(scratch.view_mut(device, [])?),
        None => call,
    };
    // SAFETY: the stream is the caller's current one, whose allocator orders the reuse of the operands and of the
    // scratch after this work. The kernels stay loaded with the device, which is never closed.
    Ok(released(py, || unsafe { call.run_on(std::ptr::with_exposed_provenance_mut::<c_void>(stream)) })?)
}
