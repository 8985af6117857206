//! The back end over an adapter.

use std::ops::Range;
use std::sync::Arc;

use flatmul_core::backend::{Backend, Capture, Kernel, Memory, Source, Work};
use flatmul_core::packing::Joined;
use flatmul_core::problem::{Attention, Convolution, DeltaRule, Fused, Hadamard, Layers, Lookup, Matmul};
use flatmul_core::{Encoding, Matrix, Packing, Result, error};

use crate::gemm::Layout;
use crate::metal::Ladder;
use crate::sole::Sole;
use crate::{Gpu, Hardware, attention, gemm, layers, metal};

/// What kernels are planned for and, unless it is only described, run on.
#[derive(Clone)]
pub struct Target {
    pub hardware: Hardware,
    pub gpu: Option<Arc<Gpu>>,
    pub ladder: Arc<Ladder>,
}

impl Target {
    pub fn on(gpu: Arc<Gpu>) -> Self {
        Self { hardware: gpu.hardware.clone(), ladder: gpu.ladder.clone(), gpu: Some(gpu) }
    }

    pub fn gpu(&self) -> Result<&Arc<Gpu>> {
        self.gpu.as_ref().ok_or_else(|| error!(Unavailable, "{} runs nothing", self.hardware.name))
    }
}

pub struct Wgpu {
    target: Target,
    matmul: Vec<Box<dyn Kernel<Matmul>>>,
    attention: Vec<Box<dyn Kernel<Attention>>>,
    fused: Vec<Box<dyn Kernel<Fused>>>,
    layers: [Box<dyn Kernel<Layers>>; 1],
    convolution: [Box<dyn Kernel<Convolution>>; 1],
    delta: [Box<dyn Kernel<DeltaRule>>; 1],
    hadamard: [Box<dyn Kernel<Hadamard>>; 1],
    lookup: [Box<dyn Kernel<Lookup>>; 1],
}

impl Wgpu {
    pub fn new(target: Target) -> Self {
        Self {
            matmul: metal::product::kernels(&target).chain(gemm::kernels(&target)).collect(),
            attention: metal::attention::kernels(&target).chain(attention::kernels(&target)).collect(),
            fused: metal::product::fused_kernels(&target),
            layers: [Box::new(layers::Rowwise(target.clone()))],
            convolution: [Box::new(Sole(target.clone()))],
            delta: [Box::new(Sole(target.clone()))],
            hadamard: [Box::new(Sole(target.clone()))],
            lookup: [Box::new(layers::Gather(target.clone()))],
            target,
        }
    }
}

// SAFETY: its addresses name buffers of one device with one queue, and all kernels share one layout.
unsafe impl Backend for Wgpu {
    fn name(&self) -> String {
        self.target.hardware.name.clone()
    }

    fn remarks(&self) -> Vec<String> {
        self.target.ladder.remarks()
    }

    fn is_host(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.target.gpu()?.allocate(bytes)
    }

    unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        self.target.gpu()?.write(address, bytes)
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        self.target.gpu()?.read(address, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        self.target.gpu()?.synchronize()
    }

    fn take_status(&self) -> Result<u32> {
        self.target.gpu()?.take_status()
    }

    fn segments(&self, _encoding: Encoding, rows: usize, columns: usize) -> usize {
        match self.target.hardware.apple.filter(|_| self.target.has_native_kernels()) {
            Some(apple) => metal::product::segments(apple.chip, rows, columns),
            None => gemm::segments(&self.target.hardware, rows, columns),
        }
    }

    fn packed_bytes(&self, packing: &Packing) -> usize {
        Layout::of(packing).bytes()
    }

    fn pack(&self, packing: &Packing, weights: &Joined<'_>, packed: &mut [u8]) {
        Layout::of(packing).pack(weights, packed);
    }

    fn unpack(&self, packing: &Packing, packed: &[u8], rows: Range<usize>) -> Matrix<'static> {
        Layout::of(packing).unpack(packed, rows)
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

    fn fused_kernels(&self) -> &[Box<dyn Kernel<Fused>>] {
        &self.fused
    }

    fn compile(&self, sources: &[Source]) -> Result<()> {
        self.target.gpu()?.compile(sources)
    }

    fn capture(&self) -> Result<Box<dyn Capture>> {
        Ok(self.target.gpu()?.capture())
    }

    /// wgpu does not tell it. This is as large as the last cache of most GPUs, or larger.
    fn cache_bytes(&self) -> usize {
        64 << 20
    }

    /// Only the time to read, since an adapter's peak of arithmetic is not known.
    fn floor_micros(&self, work: Work) -> f64 {
        let measured = self.target.gpu.as_ref().and_then(|gpu| gpu.read_rate());
        let hardware = &self.target.hardware;
        let described = hardware.apple.map_or(hardware.rates().bytes, |apple| apple.chip.read_rate());
        work.bytes / measured.unwrap_or(described)
    }

    fn time(&self, replays: usize, calls: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        self.target.gpu()?.time(replays, calls)
    }
}
