//! What `flatmul test`, `bench` and `explain` reach below the public API.

use std::sync::Arc;

use flatmul_core::backend::{Backend, Kernel};
use flatmul_core::format::Arrays;
use flatmul_core::{DType, Matrix, Packing, Result, ensure, problem};

use crate::ops::Extras;
#[cfg(feature = "wgpu")]
pub use crate::portable::open_checked;
use crate::schedule::Schedule;
use crate::stored::Held;
use crate::{Attention, Call, Device, DeviceId, Layers, Matmul, Operation, Plan, Stored, Weights};

/// A device over any back end, such as the CUDA kernels' host twin.
pub fn device(id: DeviceId, backend: Arc<dyn Backend>) -> Device {
    Device::new(id, backend)
}

/// The back end on which a device runs.
pub fn backend(device: &Device) -> &dyn Backend {
    device.backend()
}

/// The problem that an operation poses to the planner.
pub fn problem<O: Operation>(device: &Device, operation: &O) -> Result<O::Problem> {
    operation.problem(device)
}

/// The problem that [`Layers`] poses on any device.
pub fn layers(dtype: DType) -> problem::Layers {
    Layers::new(dtype).0
}

/// The soft cap that [`attention`] gives a capped problem. It is low, so that normal scores feel it.
pub const SOFT_CAP: f32 = 2.5;

/// The operation that poses this problem.
pub fn attention(problem: problem::Attention) -> Attention {
    Attention(problem, Extras { cap: SOFT_CAP, bounds_queries: true })
}

/// A plan that uses `kernel`, one of the device's, at every size up to the operation's bounds.
pub fn plan_with<O: Operation>(
    device: &Device,
    operation: O,
    kernel: &dyn Kernel<O::Problem>,
) -> Result<Plan<O>> {
    let schedule = Schedule::forced(device.backend(), operation.problem(device)?, kernel)?;
    let schedule = Arc::new(operation.complete(schedule)?);
    Plan::new(device, operation, schedule)
}

/// Weights on the host that borrow the planes of `matrix`.
pub fn stored(matrix: Matrix<'_>) -> Stored<'_> {
    Stored::on_host(Arrays::of(matrix))
}

/// Weights on the host that borrow `arrays`, in whichever container those are.
pub fn stored_arrays(arrays: Arrays<'_>) -> Stored<'_> {
    Stored::on_host(arrays)
}

/// For weights on the host.
pub fn matrix<'a>(stored: &'a Stored<'_>) -> Matrix<'a> {
    let Held::Host(arrays) = &stored.held else { panic!("{stored:?} is on a device") };
    arrays.matrix()
}

/// A copy in the memory of a device that is not the host.
pub fn upload(stored: &Stored<'_>, device: &Device) -> Result<Stored<'static>> {
    stored.upload(device)
}

/// The description and the bytes of the layout.
pub fn packed(weights: &Weights) -> Result<(Packing, Vec<u8>)> {
    Ok((weights.part.packing, weights.packed()?.into_owned()))
}

/// The same weights with K cut into another number of segments, which changes their products' bits. No layout
/// depends on the cut. A kernel declines a count that it cannot run.
pub fn with_segments(weights: &Weights, segments: usize) -> Weights {
    let mut weights = weights.clone();
    weights.part.packing.segments = segments;
    weights
}

/// `count` copies of weights, each in memory of its own, for a benchmark to rotate through.
pub fn copies(weights: &Weights, count: usize) -> Result<Vec<Weights>> {
    weights.copies(count)
}

/// The same call on one of the [`copies`] of its plan's weights.
pub fn with_weights<'a>(call: Call<'a, Matmul>, copy: &'a Weights) -> Call<'a, Matmul> {
    let planned = call.plan.schedule.problem.weights;
    call.amend(|operands, binder| {
        let mut part = copy.part_on(binder.device)?;
        part.packing.segments = planned.packing.segments;
        ensure!(part == planned, Argument, "{copy:?} is no copy of the plan's weights");
        operands.weights = copy.buffer.operand.address;
        Ok(())
    })
}
