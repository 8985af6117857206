//! The Metal and Vulkan back end: kernels in WGSL, and for Apple's GPUs in Metal's own language, run through wgpu.
//!
//! This crate is internal to flatmul and may change in any release. Use the `flatmul` crate.

mod attention;
mod backend;
mod gemm;
mod gpu;
mod hardware;
mod layers;
mod metal;
mod shader;
mod sole;

use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::Backend;

use self::backend::{Target, Wgpu};
pub use self::gpu::{Adapter, Gpu, Twin, TwinKernel};
pub use self::hardware::{Class, Hardware, Matrices};
pub use self::metal::{Apple, Argument, Chip, ENTRY, Engine, Rung, Signature, is_native, layout_probe};
pub use self::shader::{msl, wgsl};

/// The back end that runs on `gpu`.
pub fn backend(gpu: Arc<Gpu>) -> Arc<dyn Backend> {
    Arc::new(Wgpu::new(Target::on(gpu)))
}

/// Where each native engine stands on `gpu`, after its first check. Only an Apple GPU has any.
pub fn rungs(gpu: Arc<Gpu>) -> Vec<Rung> {
    Target::on(gpu).rungs()
}

/// A back end that plans for hardware that is absent. It runs nothing.
pub fn described(hardware: Hardware) -> Arc<dyn Backend> {
    Arc::new(Wgpu::new(Target { hardware, gpu: None, ladder: Arc::default() }))
}

/// The back end on the best adapter, which may be a software one.
pub fn open() -> Result<Arc<dyn Backend>> {
    Adapter::best()?.open().map(backend)
}
