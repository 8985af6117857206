//! The CUDA back end. This crate is internal to flatmul and may change in any release.

use std::sync::Arc;

use flatmul_core::backend::Backend;
use flatmul_core::{Result, error};

/// How to use a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Options {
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

pub fn device_count() -> usize {
    0
}

/// # Safety
/// The handles in `options` are valid, and outlive the back end.
pub unsafe fn open(_ordinal: usize, _options: Options) -> Result<Arc<dyn Backend>> {
    Err(error!(Unavailable, "this build has no CUDA kernels"))
}
