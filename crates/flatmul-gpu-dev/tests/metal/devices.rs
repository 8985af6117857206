//! Devices whose native kernels run on the twin. Their memory and their WGSL are those of this machine's adapter.

use std::sync::Arc;

use flatmul::{Device, DeviceId};
use flatmul_harness::check::{self, Depth, Options};
use flatmul_runtime::inspect;
use flatmul_wgpu::{Adapter, Apple};
use libtest_mimic::Failed;

use crate::twin::HostTwin;

/// A Mac whose chip has this name.
pub fn mac(chip: &str, twin: HostTwin) -> Result<Adapter, Failed> {
    let mut adapter = Adapter::best()?;
    (adapter.hardware.apple, adapter.twin) = (Some(Apple::new(chip.parse()?)), Some(Arc::new(twin) as _));
    Ok(adapter)
}

/// One whose ladder hides no fault.
pub fn unchecked(chip: &str, twin: HostTwin) -> Result<Adapter, Failed> {
    let mut adapter = mac(chip, twin)?;
    adapter.skips_checks = true;
    Ok(adapter)
}

pub fn open(adapter: Adapter) -> Result<Device, Failed> {
    Ok(inspect::device(DeviceId::Wgpu, flatmul_wgpu::backend(adapter.open()?)))
}

/// The failures of a run of the harness.
pub fn failures(device: &Device, filter: &str, depth: Depth) -> Result<Vec<String>, Failed> {
    let progress = |done: usize, total: usize| {
        if depth > Depth::Light && done.is_multiple_of(500) {
            eprintln!("{done} of {total} cases are done");
        }
    };
    let report = check::run(device, &Options { filter: filter.into(), depth }, &progress)?;
    println!("{} cases with {} programs", report.cases(), report.sources);
    Ok(report.failures().cloned().collect())
}

pub fn passes(device: &Device, filter: &str, depth: Depth) -> Result<(), Failed> {
    let failures = failures(device, filter, depth)?;
    let first = failures[..failures.len().min(20)].join("\n");
    if failures.is_empty() {
        Ok(())
    } else {
        Err(format!("{} cases failed:\n{first}", failures.len()).into())
    }
}
