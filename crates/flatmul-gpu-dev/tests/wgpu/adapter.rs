//! The harness and the self-check, on the adapter as it is and as lesser ones.

use flatmul::{DType, Device, DeviceId, Layers, View};
use flatmul_cuda::compiler::Cache;
use flatmul_harness::check::{self, Depth, Options};
use flatmul_runtime::inspect;
use flatmul_wgpu::{Adapter, Class, Hardware, Matrices};
use libtest_mimic::Failed;

use crate::Outcome;

pub fn open(change: impl FnOnce(Hardware) -> Hardware) -> Result<Device, Failed> {
    let mut adapter = Adapter::best()?;
    adapter.hardware = change(adapter.hardware);
    Ok(inspect::device(DeviceId::Wgpu, flatmul_wgpu::backend(adapter.open()?)))
}

fn passes(device: &Device, filter: &str, depth: Depth) -> Outcome {
    let report = check::run(device, &Options { filter: filter.into(), depth }, &|_, _| ())?;
    let failures = Vec::from_iter(report.failures().take(20).cloned());
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}

/// A software adapter compiles for a second a program, so it gets the light run.
pub fn the_harness_passes() -> Outcome {
    let device = Device::open(DeviceId::Wgpu)?;
    match Adapter::best()?.hardware.class {
        Class::Software => passes(&device, "", Depth::Light),
        _ => passes(&device, "", Depth::Pairwise),
    }
}

/// With the least memory for a workgroup that Vulkan allows.
pub fn the_harness_passes_without_optional_features() -> Outcome {
    let device = open(|hardware| Hardware { shared_bytes: 16 << 10, ..hardware.plain() })?;
    passes(&device, "argmax,top-k,chain", Depth::Light)
}

/// They store single halves, and are for subgroups of 32, which may be wider than the adapter's.
fn with_apples_matrices(own: Hardware) -> Hardware {
    let apple = Hardware::apple().matrices;
    let fits = |own: Matrices| apple.is_some_and(|its| own.side == its.side && own.width <= its.width);
    let scalars = own.matrices.map(|own| Matrices { vectors: false, ..own });
    Hardware { matrices: if own.matrices.is_some_and(fits) { apple } else { scalars }, ..own }
}

pub fn the_harness_passes_with_apples_matrices() -> Outcome {
    passes(&open(with_apples_matrices)?, "chain", Depth::Light)
}

/// They also have their loops unrolled, which takes a software driver a minute.
pub fn the_harness_passes_with_apples_programs() -> Outcome {
    let class = Hardware::apple().class;
    passes(&open(|own| Hardware { class, ..with_apples_matrices(own) })?, "chain", Depth::Light)
}

pub fn auto_takes_no_software_adapter() -> Outcome {
    let (device, is_software) =
        (Device::open(DeviceId::Auto)?, Adapter::best()?.hardware.class == Class::Software);
    assert!(device.fallback_reason().is_none(), "{:?}", device.fallback_reason());
    assert!(
        matches!(device.id(), DeviceId::Cuda(_)) || (device.id() == DeviceId::Cpu) == is_software,
        "{device:?}"
    );
    Ok(())
}

fn checked(edit: Option<[&'static str; 2]>, cache: &tempfile::TempDir) -> flatmul::Result<Device> {
    let mut adapter = Adapter::best()?;
    adapter.edit = edit;
    inspect::open_checked(adapter, &Cache { folder: Some(cache.path().into()) })
}

pub fn a_passed_self_check_is_remembered() -> Outcome {
    let cache = tempfile::tempdir()?;
    let written = || -> Result<_, Failed> {
        assert_eq!(checked(None, &cache)?.id(), DeviceId::Wgpu);
        Ok(cache
            .path()
            .read_dir()?
            .map(|entry| entry?.metadata()?.modified())
            .collect::<Result<Vec<_>, _>>()?)
    };
    let first = written()?;
    assert_eq!((first.len(), written()?), (1, first));
    Ok(())
}

pub fn a_faulty_driver_fails_the_self_check() -> Outcome {
    let cache = tempfile::tempdir()?;
    for (edit, complaint) in [
        (["coopLoad<Right>", "coopLoadT<Right>"], "a product in bf16 is off by"),
        (["enable f16;", "enable nothing;"], "failed to compile a kernel"),
        (["var sum = total;", "var sum = total + f32(p.rows) * 4e3;"], "other bits alone than in a batch"),
    ] {
        let message = checked(Some(edit), &cache).expect_err(complaint).to_string();
        assert!(message.contains("failed its self-check") && message.contains(complaint), "{message}");
    }
    assert_eq!(cache.path().read_dir()?.count(), 0, "a failure was remembered");
    Ok(())
}

/// There are more calls than one submission takes.
pub fn timing_runs_the_calls_once_to_warm_up_and_once_for_each_replay() -> Outcome {
    let device = Device::open(DeviceId::Wgpu)?;
    let (plan, one) =
        (device.plan(Layers::new(DType::F32))?, device.upload(View::from_slice(&[1f32], &[1, 1])?)?);
    let mut count = device.zeros(DType::F32, &[1, 1])?;
    let mut calls = || (0..100).try_for_each(|_| plan.add(one.view(), count.view_mut()).run());
    let micros = inspect::backend(&device).time(2, &mut calls)?;
    assert!(micros.len() == 2 && micros.iter().all(|&micros| micros > 0.0), "{micros:?}");
    assert_eq!(count.view().to_vec::<f32>()?, [300.0]);
    Ok(())
}
