//! Devices, their plans, and running a call without the GIL.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flatmul::{
    Append, Attention, DType, DeltaRule, DenseMatmul, DeviceId, Hadamard, Layers, Operation, Plan,
    ShortConvolution,
};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::kernels::Kernels;
use crate::{Outcome, attention_key, cache, dense, hadamard, recurrent};

/// Calls that are working without the GIL.
static WORKING: AtomicUsize = AtomicUsize::new(0);

/// Threads that are about to fork.
static FORKING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` without the GIL, and not during another thread's fork. Only such work may hold a lock for long.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    struct Working;
    impl Drop for Working {
        fn drop(&mut self) {
            WORKING.fetch_sub(1, SeqCst);
        }
    }
    // A fork is announced with the GIL, so none can be between this test and the count.
    while FORKING.load(SeqCst) > 0 && !IS_FORKING.get() {
        py.detach(std::thread::yield_now);
    }
    WORKING.fetch_add(1, SeqCst);
    py.detach(|| {
        let _working = Working;
        work()
    })
}

/// Waits for other threads' calls, so that a fork copies no lock that is held. None starts until [`resume_calls`], though
/// the hooks of other modules that run before the fork may let go of the GIL.
#[pyfunction]
pub fn finish_calls() {
    FORKING.fetch_add(1, SeqCst);
    IS_FORKING.set(true);
    while WORKING.load(SeqCst) > 0 {
        std::thread::yield_now();
    }
}

/// After a fork, in the parent and in the child, which has none of the other threads.
#[pyfunction]
pub fn resume_calls(is_child: bool) {
    if IS_FORKING.replace(false) {
        FORKING.fetch_sub(if is_child { FORKING.load(SeqCst) } else { 1 }, SeqCst);
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Plans by what they are for.
pub struct Plans<K, O: Operation>(Mutex<HashMap<K, Arc<Plan<O>>>>);

impl<K, O: Operation> Default for Plans<K, O> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, O: Operation> Plans<K, O> {
    /// Beyond this many, all are made anew.
    const KEPT: usize = 256;

    pub fn get(
        &self,
        py: Python<'_>,
        device: &flatmul::Device,
        key: K,
        describe: impl FnOnce() -> O,
    ) -> Outcome<Arc<Plan<O>>> {
        if let Some(plan) = lock(&self.0).get(&key) {
            return Ok(plan.clone());
        }
        let operation = describe();
        let plan = Arc::new(released(py, || device.plan(operation))?);
        let mut plans = lock(&self.0);
        if plans.len() >= Self::KEPT {
            plans.clear();
        }
        plans.insert(key, plan.clone());
        Ok(plan)
    }
}

/// The bound of a plan for calls of this size: one of few, so that plans are reused.
pub fn bound(size: usize, least: usize) -> usize {
    size.checked_next_power_of_two().unwrap_or(size).max(least)
}

#[pyclass(frozen, module = "flatmul._native")]
pub struct Device {
    pub inner: flatmul::Device,
    /// The ordinal of a CUDA device.
    pub gpu: Option<usize>,
    pub attention: Plans<attention_key::Key, Attention>,
    pub layers: Plans<DType, Layers>,
    pub append: Plans<(DType, cache::Kind), Append>,
    pub dense: Plans<dense::Key, DenseMatmul>,
    pub convolution: Plans<recurrent::ConvolutionKey, ShortConvolution>,
    pub delta: Plans<recurrent::DeltaKey, DeltaRule>,
    pub hadamard: Plans<hadamard::Key, Hadamard>,
    pub kernels: Kernels,
    /// Held from a call on the CPU that takes indices until its status is read.
    indexing: Mutex<()>,
}

#[pymethods]
impl Device {
    #[new]
    fn new(py: Python<'_>, gpu: Option<usize>, threads: Option<usize>) -> Outcome<Self> {
        let builder = flatmul::Device::builder(gpu.map_or(DeviceId::Cpu, DeviceId::Cuda));
        let builder = threads.into_iter().fold(builder, |builder, threads| builder.threads(threads));
        let inner = released(py, || builder.open())?;
        // A fork's child must never drop it, which would wait for threads that only the parent has.
        std::mem::forget(inner.clone());
        Ok(Self {
            inner,
            gpu,
            attention: Plans::default(),
            layers: Plans::default(),
            append: Plans::default(),
            dense: Plans::default(),
            convolution: Plans::default(),
            delta: Plans::default(),
            hadamard: Plans::default(),
            kernels: Kernels::default(),
            indexing: Mutex::default(),
        })
    }

    fn check_indices(&self, py: Python<'_>) -> Outcome {
        released(py, || check_status(&self.inner))
    }
}

pub fn check_status(device: &flatmul::Device) -> Outcome {
    match device.take_status()?.bad_index() {
        true => {
            Err(PyIndexError::new_err("an index, a count, a position or a page number is out of range")
                .into())
        }
        false => Ok(()),
    }
}

impl Device {
    /// `indexed` says that the call takes indices, which are then checked at once.
    pub fn run_on_host(
        &self,
        py: Python<'_>,
        indexed: bool,
        call: impl FnOnce() -> Outcome + Send,
    ) -> Outcome {
        released(py, || {
            let turn = indexed.then(|| lock(&self.indexing));
            call()?;
            turn.as_ref().map_or(Ok(()), |_| check_status(&self.inner))
        })
    }
}
