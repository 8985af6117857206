//! The CPU as a device: its memory, its layout and its lists of kernels.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use flatmul_core::backend::{Backend, Kernel, Memory, Work};
use flatmul_core::packing::{Extremes, Joined, Magnitudes};
use flatmul_core::problem::{Attention, Convolution, DeltaRule, Hadamard, Layers, Lookup, Matmul};
use flatmul_core::{Encoding, Matrix, Packing, Result};

use crate::ceilings::{self, Ceilings, Probe};
use crate::layout::{self, Panels};
use crate::memory::{Allocation, exclusive, shared};
use crate::simd::Simd;
use crate::sole::Sole;
use crate::threads::{Cut, Threads};
use crate::{attention, gemm, layers};

/// The weights whose magnitudes one task finds.
const SURVEY_WEIGHTS: usize = 1 << 19;

pub struct Cpu<S> {
    instruction_set: &'static str,
    simd: S,
    threads: Threads,
    status: Arc<AtomicU32>,
    ceilings: OnceLock<Ceilings>,
    /// The quickest loop of integer products that the device has.
    integers: Probe,
    matmul: Vec<Box<dyn Kernel<Matmul>>>,
    attention: Vec<Box<dyn Kernel<Attention>>>,
    layers: [Box<dyn Kernel<Layers>>; 1],
    convolution: [Box<dyn Kernel<Convolution>>; 1],
    delta: [Box<dyn Kernel<DeltaRule>>; 1],
    hadamard: [Box<dyn Kernel<Hadamard>>; 1],
    lookup: [Box<dyn Kernel<Lookup>>; 1],
}

impl<S: Simd> Cpu<S> {
    pub fn new(instruction_set: &'static str, simd: S, threads: &Threads) -> Self {
        let status = Arc::new(AtomicU32::new(0));
        let sole = Sole { simd, threads: threads.clone(), status: status.clone() };
        Self {
            instruction_set,
            simd,
            threads: threads.clone(),
            ceilings: OnceLock::new(),
            integers: Probe::vectors::<S, true>(simd),
            matmul: gemm::kernels(simd, threads, &status),
            attention: attention::kernels(simd, threads, &status),
            layers: [Box::new(layers::RowWise { simd, threads: threads.clone(), status: status.clone() })],
            convolution: [Box::new(sole.clone())],
            delta: [Box::new(sole.clone())],
            hadamard: [Box::new(sole)],
            lookup: [Box::new(layers::Gather { simd, threads: threads.clone(), status: status.clone() })],
            status,
        }
    }

    /// A device that also has a matrix unit. Its kernels come first, and so win where memory is the limit.
    #[cfg(target_arch = "x86_64")]
    pub fn with_matrices(
        instruction_set: &'static str,
        unit: impl crate::simd::amx::MatrixUnit<S = S>,
        threads: &Threads,
    ) -> Self {
        let mut device = Self::new(instruction_set, unit.simd(), threads);
        device.matmul.splice(..0, gemm::matrix_kernels(unit, threads, &device.status));
        device.integers = Probe::matrices(unit);
        device
    }
}

// SAFETY: its memory is the host's, each call ends before it returns, and all kernels share one layout.
unsafe impl<S: Simd> Backend for Cpu<S> {
    fn name(&self) -> String {
        let (processor, threads) = (ceilings::processor(), self.threads.count());
        format!(
            "{processor} ({}, {threads} thread{})",
            self.instruction_set,
            if threads == 1 { "" } else { "s" }
        )
    }

    fn is_host(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Allocation::new(bytes)?))
    }

    unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the caller may write these bytes.
            unsafe { exclusive(address, 0..bytes.len()) }.copy_from_slice(bytes);
        }
        Ok(())
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            // SAFETY: the caller may read these bytes.
            bytes.copy_from_slice(unsafe { shared(address, 0..bytes.len()) });
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_status(&self) -> Result<u32> {
        Ok(self.status.swap(0, Ordering::Relaxed))
    }

    /// Threads split N, so K is never cut.
    fn segments(&self, _encoding: Encoding, _rows: usize, _columns: usize) -> usize {
        1
    }

    fn packed_bytes(&self, packing: &Packing) -> usize {
        Panels::new(packing).bytes()
    }

    fn pack(&self, packing: &Packing, weights: &Joined<'_>, packed: &mut [u8]) {
        layout::pack(self.simd, &self.threads, &Panels::new(packing), weights, packed);
    }

    fn magnitudes(&self, weights: &Joined<'_>) -> Magnitudes {
        let tasks = (weights.rows() * weights.columns() / SURVEY_WEIGHTS).max(1);
        let (rows, found) = (Cut::new(weights.rows(), tasks), Mutex::new(Extremes::NONE));
        self.threads.run(tasks, true, &|task, _| {
            let own = self.simd.enter(
                #[inline(always)]
                || Extremes::of(weights, rows.piece(task)),
            );
            let mut found = found.lock().unwrap_or_else(PoisonError::into_inner);
            *found = found.and(own);
        });
        found.into_inner().unwrap_or_else(PoisonError::into_inner).into()
    }

    fn unpack(&self, packing: &Packing, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
        layout::unpack(packing, packed, rows)
    }

    fn matmul_kernels(&self) -> &[Box<dyn Kernel<Matmul>>] {
        &self.matmul
    }

    fn attention_kernels(&self) -> &[Box<dyn Kernel<Attention>>] {
        &self.attention
    }

    fn layer_kernels(&self) -> &[Box<dyn Kernel<Layers>>] {
        &self.layers
    }

    fn convolution_kernels(&self) -> &[Box<dyn Kernel<Convolution>>] {
        &self.convolution
    }

    fn delta_kernels(&self) -> &[Box<dyn Kernel<DeltaRule>>] {
        &self.delta
    }

    fn hadamard_kernels(&self) -> &[Box<dyn Kernel<Hadamard>>] {
        &self.hadamard
    }

    fn lookup_kernels(&self) -> &[Box<dyn Kernel<Lookup>>] {
        &self.lookup
    }

    fn cache_bytes(&self) -> usize {
        ceilings::cache_bytes()
    }

    fn floor_micros(&self, work: Work) -> f64 {
        self.ceilings
            .get_or_init(|| Ceilings::measure(self.simd, &self.integers, &self.threads))
            .floor_micros(work)
    }
}
