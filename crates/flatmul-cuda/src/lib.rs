//! The CUDA back end. This crate is internal to flatmul and may change in any release.
//!
//! Kernels are header-free `.cu` files, which NVRTC specialises. They reach the GPU through [`Machine`], for which
//! the tests have a twin that runs on the host.

pub mod attention;
mod backend;
pub mod compiler;
mod driver;
pub mod gemm;
mod hardware;
mod layers;
pub mod machine;
mod settings;
mod sole;
pub mod weights;

use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::Backend;

pub use backend::backend;
pub use driver::{Gpu, device_count};
pub use hardware::Hardware;
pub use machine::Machine;
pub use settings::Type;

/// How to use a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it.
    pub dependent_launch: bool,
    /// The caller's `CUcontext`.
    pub context: Option<usize>,
    /// The caller's `CUstream`.
    pub stream: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self { dependent_launch: true, context: None, stream: None }
    }
}

/// # Safety
/// The handles in `options` are valid, and outlive the back end.
pub unsafe fn open(ordinal: usize, options: Options) -> Result<Arc<dyn Backend>> {
    // SAFETY: the caller's conditions are the same.
    backend(Arc::new(unsafe { Gpu::open(ordinal, options) }?))
}
