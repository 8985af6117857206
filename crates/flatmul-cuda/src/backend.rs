//! The back end over a machine.

use std::ops::Range;
use std::sync::Arc;

use flatmul_core::backend::{
    Backend, Capture, ColumnGather, Converter, Kernel, Memory, Rotating, Source, Work,
};
use flatmul_core::packing::Joined;
use flatmul_core::problem::{
    Attention, Convolution, DeltaRule, Fused, Hadamard, Layers, Lookup, Matmul, Rotated,
};
use flatmul_core::{Encoding, Matrix, Packing, Precision, Result};

use crate::machine::{Machine, Reporting};
use crate::sole::Sole;
use crate::{attention, gemm, layers, weights};

struct Cuda {
    machine: Arc<dyn Machine>,
    status: Arc<dyn Memory>,
    converter: weights::Kernels,
    matmul: Vec<Box<dyn Kernel<Matmul>>>,
    fused: Vec<Box<dyn Kernel<Fused>>>,
    attention: Vec<Box<dyn Kernel<Attention>>>,
    layers: [Box<dyn Kernel<Layers>>; 1],
    convolution: [Box<dyn Kernel<Convolution>>; 1],
    delta: [Box<dyn Kernel<DeltaRule>>; 1],
    hadamard: [Box<dyn Kernel<Hadamard>>; 1],
    lookup: [Box<dyn Kernel<Lookup>>; 1],
}

/// The back end that runs on `machine`.
pub fn backend(machine: Arc<dyn Machine>) -> Result<Arc<dyn Backend>> {
    let reporting = Reporting::new(machine.clone())?;
    Ok(Arc::new(Cuda {
        converter: weights::Kernels::new(machine.clone()),
        matmul: gemm::kernels(&reporting),
        fused: gemm::fused_kernels(&reporting),
        status: reporting.status.clone(),
        attention: attention::kernels(&reporting),
        layers: [Box::new(layers::Rowwise(reporting.clone()))],
        convolution: [Box::new(Sole(reporting.clone()))],
        delta: [Box::new(Sole(reporting.clone()))],
        hadamard: [Box::new(Sole(reporting.clone()))],
        lookup: [Box::new(layers::Gather(reporting))],
        machine,
    }))
}

// SAFETY: the machine keeps the same contract, and the kernels and the converter are made for it and for one layout.
unsafe impl Backend for Cuda {
    fn name(&self) -> String {
        self.machine.hardware().name.clone()
    }

    fn is_host(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.machine.allocate(bytes)
    }

    unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.machine.write(address, bytes) }
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.machine.read(address, bytes) }
    }

    fn synchronize(&self) -> Result<()> {
        self.machine.synchronize()
    }

    fn take_status(&self) -> Result<u32> {
        let mut word = [0; 4];
        // SAFETY: the status word is ours, and four bytes long.
        unsafe { self.machine.read(self.status.address(), &mut word)? };
        if word != [0; 4] {
            // SAFETY: as above.
            unsafe { self.machine.write(self.status.address(), &[0; 4])? };
        }
        Ok(u32::from_le_bytes(word))
    }

    fn segments(&self, encoding: Encoding, rows: usize, columns: usize) -> usize {
        gemm::segments(self.machine.hardware(), encoding, rows, columns)
    }

    fn packed_bytes(&self, packing: &Packing) -> usize {
        gemm::Layout::of(packing).bytes()
    }

    fn pack(&self, packing: &Packing, weights: &Joined<'_>, packed: &mut [u8]) {
        gemm::Layout::of(packing).pack(weights, packed);
    }

    fn unpack(&self, packing: &Packing, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
        gemm::Layout::of(packing).unpack(packed, rows)
    }

    fn same_arithmetic(&self, one: &Matmul, other: &Matmul) -> bool {
        gemm::Arithmetic::of(one) == gemm::Arithmetic::of(other)
    }

    fn converter(&self) -> Option<&dyn Converter> {
        Some(&self.converter)
    }

    fn matmul_kernels(&self) -> &[Box<dyn Kernel<Matmul>>] {
        &self.matmul
    }

    fn fused_kernels(&self) -> &[Box<dyn Kernel<Fused>>] {
        &self.fused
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

    fn column_gather(&self, problem: &Matmul) -> Result<Option<Box<dyn ColumnGather>>> {
        gemm::gather::load(&*self.machine, problem)
    }

    fn rotating(&self, problem: &Rotated) -> Result<Option<Box<dyn Rotating>>> {
        layers::rotating::load(
            &Reporting { machine: self.machine.clone(), status: self.status.clone() },
            problem,
        )
    }

    fn compile(&self, sources: &[Source]) -> Result<()> {
        self.machine.compile(sources)
    }

    fn capture(&self) -> Result<Box<dyn Capture>> {
        self.machine.capture()
    }

    fn cache_bytes(&self) -> usize {
        self.machine.hardware().l2_bytes
    }

    fn floor_micros(&self, work: Work) -> f64 {
        let hardware = self.machine.hardware();
        let exact = work.precision == Precision::Exact;
        let rate = if exact { hardware.scalar_rate() } else { hardware.tensor_rate() };
        hardware.read_micros(work.bytes).max(work.operations / rate)
    }

    fn time(&self, replays: usize, calls: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        self.machine.time(replays, calls)
    }
}
