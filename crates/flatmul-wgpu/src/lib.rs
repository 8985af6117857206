//! The Metal and Vulkan back end: kernels in WGSL, run through wgpu.
//!
//! This crate is internal to flatmul and may change in any release. Use the `flatmul` crate.

mod attention;
mod backend;
mod gemm;
mod gpu;
mod hardware;
mod layers;
mod shader;

use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::Backend;

use self::backend::{Target, Wgpu};
pub use self::gpu::{Adapter, Gpu};
pub use self::hardware::{Class, Hardware, Matrices};
pub use self::shader::{msl, wgsl};

/// The back end that runs on `gpu`.
pub fn backend(gpu: Arc<Gpu>) -> Arc<dyn Backend> {
    Arc::new(Wgpu::new(Target { hardware: gpu.hardware.clone(), gpu: Some(gpu) }))
}

/// A back end that plans for hardware that is absent. It runs nothing.
pub fn described(hardware: Hardware) -> Arc<dyn Backend> {
    Arc::new(Wgpu::new(Target { hardware, gpu: None }))
}

/// The back end on the best adapter, which may be a software one.
pub fn open() -> Result<Arc<dyn Backend>> {
    Adapter::best()?.open().map(backend)
}
