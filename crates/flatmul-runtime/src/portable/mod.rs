//! Opening Metal and Vulkan adapters. Their drivers are many, so one that the caller did not ask for is checked first.

mod self_check;

use flatmul_core::{Result, error};
use flatmul_cuda::compiler::Cache;
use flatmul_wgpu::{Adapter, Class};
pub use flatmul_wgpu::{open, wgsl};

use crate::{Device, DeviceId};

/// `None` if there is no adapter, or only a software one.
pub fn open_trusted() -> Option<Result<Device>> {
    let adapter = Adapter::best().ok().filter(|adapter| adapter.hardware.class != Class::Software)?;
    Some(open_checked(adapter, &Cache::of_user()))
}

/// A pass is remembered for this release, adapter and driver. A failure is not, since its cause may go away.
pub fn open_checked(adapter: Adapter, cache: &Cache) -> Result<Device> {
    let (name, identity) = (adapter.hardware.name.clone(), adapter.identity());
    let device = Device::new(DeviceId::Wgpu, flatmul_wgpu::backend(adapter.open()?));
    let key = ["self-check", env!("CARGO_PKG_VERSION"), &identity].map(str::as_bytes);
    match cache.get(&key, || self_check::run(&device).map(|()| Vec::new())) {
        Ok(_) => Ok(device),
        Err(cause) => Err(error!(Device, "{name} failed its self-check: {cause}")),
    }
}
