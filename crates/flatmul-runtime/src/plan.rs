//! Plans, and the one path by which every call is checked and run.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, PoisonError};

use flatmul_core::backend::{ALIGNMENT, Context};
use flatmul_core::problem::Problem;
use flatmul_core::{DType, Operand, Result, ensure};

use crate::binder::Binder;
use crate::device::Arena;
use crate::schedule::Schedule;
use crate::{Device, ViewMut};

pub(crate) mod sealed {
    use super::*;

    pub trait Describe: Clone + fmt::Debug + Send + Sync + 'static {
        type Problem: Problem;

        fn problem(&self, device: &Device) -> Result<Self::Problem>;

        fn schedule(&self, device: &Device) -> Result<Arc<Schedule<Self::Problem>>> {
            self.complete(Schedule::cheapest(device.backend(), self.problem(device)?)?).map(Arc::new)
        }

        /// Adds the launches that the operation needs beside its problem's kernels.
        fn complete(&self, schedule: Schedule<Self::Problem>) -> Result<Schedule<Self::Problem>> {
            Ok(schedule)
        }
    }
}

/// The description of an operation, which [`Device::plan`] takes. Only flatmul implements this.
pub trait Operation: sealed::Describe {}

type Operands<O> = <<O as sealed::Describe>::Problem as Problem>::Operands;

/// An operation with its kernels chosen and compiled, for all sizes up to its bounds.
///
/// Running a plan does not allocate, compile or wait for the device, so a CUDA graph can capture it. Only on
/// wgpu does it allocate. Threads may share a plan.
pub struct Plan<O: Operation> {
    pub(crate) operation: O,
    pub(crate) device: Device,
    pub(crate) schedule: Arc<Schedule<O::Problem>>,
    pub(crate) arena: Option<Arc<Arena>>,
}

impl Device {
    /// Checks an operation, picks its kernels and compiles them.
    pub fn plan<O: Operation>(&self, operation: O) -> Result<Plan<O>> {
        let schedule = operation.schedule(self)?;
        Plan::new(self, operation, schedule)
    }
}

impl<O: Operation> Plan<O> {
    pub(crate) fn new(device: &Device, operation: O, schedule: Arc<Schedule<O::Problem>>) -> Result<Self> {
        let arena = (schedule.scratch_bytes > 0).then(|| device.arena(schedule.scratch_bytes)).transpose()?;
        Ok(Self { operation, device: device.clone(), schedule, arena })
    }

    /// The size of the scratch memory that [`Call::scratch`] takes.
    pub fn scratch_bytes(&self) -> usize {
        match self.schedule.scratch_bytes {
            0 => 0,
            bytes => bytes + ALIGNMENT - 1,
        }
    }

    /// A call whose operands `operands` finds, or refuses, in the plan's device.
    pub(crate) fn call_with<'a>(
        &'a self,
        operands: impl FnOnce(&mut Binder<'a>) -> Result<Operands<O>>,
    ) -> Call<'a, O> {
        let mut binder = Binder::new(&self.device);
        Call { plan: self, operands: operands(&mut binder), binder, scratch: None }
    }
}

impl<O: Operation> fmt::Debug for Plan<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} on {})", self.schedule.problem, self.device.id())
    }
}

/// One run of a plan, with its operands. Nothing happens, and no error shows, until [`Self::run`].
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a, O: Operation> {
    pub(crate) plan: &'a Plan<O>,
    operands: Result<Operands<O>>,
    pub(crate) binder: Binder<'a>,
    scratch: Option<Operand>,
}

impl<'a, O: Operation> Call<'a, O> {
    /// Changes the operands, unless they are already refused.
    pub(crate) fn amend(
        mut self,
        change: impl FnOnce(&mut Operands<O>, &mut Binder<'a>) -> Result<()>,
    ) -> Self {
        if let Ok(operands) = &mut self.operands
            && let Err(error) = change(operands, &mut self.binder)
        {
            self.operands = Err(error);
        }
        self
    }

    /// Uses the caller's scratch memory: contiguous u8, at least [`Plan::scratch_bytes`] long. Without it, a run
    /// uses memory that the device's plans share.
    pub fn scratch(self, scratch: ViewMut<'a>) -> Self {
        let mut bound = None;
        let call =
            self.amend(|_, binder| binder.bind(scratch.0, "scratch").map(|operand| bound = Some(operand)));
        Self { scratch: bound, ..call }
    }

    /// Checks the operands, and runs the operation or puts it on the device's own stream. A refused call
    /// writes nothing.
    pub fn run(self) -> Result<()> {
        let device = &self.plan.device;
        let _held = (!device.backend().is_host()).then(|| device.hold_stream());
        // SAFETY: every other use of the operands, and the freeing of them, comes before or after on the same stream.
        unsafe { self.launch(None) }
    }

    /// [`Self::run`], on the caller's `CUstream`, which may be capturing a graph. Null is the default stream.
    ///
    /// # Safety
    /// The stream belongs to the device's context. The plan, the operands and the scratch stay alive until
    /// the work has ended, or until the last replay of a graph has. The caller orders this work against all
    /// other uses of the operands and of the scratch; without [`Self::scratch`], that means against the runs of
    /// all the device's plans.
    pub unsafe fn run_on(self, stream: *mut c_void) -> Result<()> {
        ensure!(!self.plan.device.backend().is_host(), Argument, "the CPU device has no streams");
        // SAFETY: the caller orders the work.
        unsafe { self.launch(Some(stream.expose_provenance())) }
    }

    /// # Safety
    /// The operands and the scratch are not used or freed while the work on `stream` is under way.
    pub(crate) unsafe fn launch(self, stream: Option<usize>) -> Result<()> {
        let (plan, operands) = (self.plan, self.operands?);
        let Some(sizes) = plan.schedule.problem.check(&operands)? else { return Ok(()) };
        let shared = plan.arena.as_ref().filter(|_| self.scratch.is_none());
        let shared = shared.map(|arena| arena.memory.lock().unwrap_or_else(PoisonError::into_inner));
        let scratch = match &self.scratch {
            None => shared.as_ref().map_or(0, |memory| memory.address()),
            Some(operand) => {
                let (shape, bytes) = (operand.layout.shape(), plan.scratch_bytes());
                ensure!(operand.dtype == DType::U8, DType, "scratch must be u8, not {}", operand.dtype);
                let fits = operand.layout.is_contiguous() && operand.layout.count() >= bytes;
                ensure!(fits, Shape, "scratch must be {bytes} contiguous bytes or more, not shape {shape:?}");
                operand.address.next_multiple_of(ALIGNMENT)
            }
        };
        // SAFETY: the operands were checked just now, and are aligned views of this device's memory. The
        // output and the scratch are borrowed exclusively, or locked; the caller answers for the time after.
        unsafe { plan.schedule.launch(sizes).run(&operands, Context { scratch, stream }) }
    }
}

impl<O: Operation> fmt::Debug for Call<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({:?})", self.plan)
    }
}
