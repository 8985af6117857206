//! What stands in for the wgpu back end in a build without it.

use std::sync::Arc;

use flatmul_core::backend::{Backend, Source};
use flatmul_core::{Result, error};

use crate::Device;

pub fn open() -> Result<Arc<dyn Backend>> {
    Err(error!(Unavailable, "flatmul was built without its `wgpu` feature"))
}

pub fn open_trusted() -> Option<Result<Device>> {
    None
}

pub fn wgsl(source: &Source) -> String {
    source.text()
}
