//! The checks of `flatmul test`, on every device and instruction set that this machine has.

use flatmul::{Device, DeviceId};
use flatmul_harness::check::{self, Depth, Options, Report};
use flatmul_harness::skips;
use flatmul_runtime::inspect;
use libtest_mimic::{Arguments, Failed, Trial};

fn passes(device: &Device, filter: &str, depth: Depth) -> Result<Report, Failed> {
    let report = check::run(device, &Options { filter: filter.into(), depth }, &|_, _| ())?;
    let failures: Vec<_> = report.failures().map(String::as_str).collect();
    let summary = format!("{} of {} cases failed on {}", failures.len(), report.cases(), device.name());
    if failures.is_empty() {
        Ok(report)
    } else {
        Err(format!("{summary}\n{}", failures[..failures.len().min(20)].join("\n")).into())
    }
}

/// Narrows the runs of the instruction sets, for an emulator.
fn cpu_filter() -> String {
    std::env::var("FLATMUL_CPU_FILTER").unwrap_or_default()
}

/// The CPU with exactly this instruction set.
fn cpu(set: &str) -> Result<Device, Failed> {
    let backend = flatmul_cpu::open_capped(Default::default(), Some(set))?;
    match backend.name().contains(&format!("({set},")) {
        true => Ok(inspect::device(DeviceId::Cpu, backend)),
        false => Err(format!("{} lacks {set}", backend.name()).into()),
    }
}

/// As many as the manifest lists.
fn every_vector_runs() -> Result<(), Failed> {
    assert_eq!(passes(&Device::open(DeviceId::Cpu)?, "vectors", Depth::Pairwise)?.cases(), 427);
    Ok(())
}

fn main() -> std::process::ExitCode {
    let mut trials = vec![Trial::test("every_vector_runs", every_vector_runs)];
    for &set in flatmul_cpu::INSTRUCTION_SETS {
        // The portable vectors are slow in a debug build, and their kernels are those of every other set.
        let depth = if set == "portable" && cfg!(debug_assertions) { Depth::Light } else { Depth::Pairwise };
        // A matrix unit only adds kernels for integer products.
        let filter = match set {
            "amx" => "amx,matmul-formats,experts,outliers".into(),
            "i8mm" => "edges int,matmul-kernels,matmul-formats".into(),
            _ => cpu_filter(),
        };
        let trial = Trial::test(format!("cpu_{set}"), move || passes(&cpu(set)?, &filter, depth).map(drop));
        trials.push(trial.with_ignored_flag(skips(set, cpu(set).is_ok())));
    }
    #[cfg(all(target_arch = "x86_64", debug_assertions))]
    trials.push(Trial::test("cpu_twin_of_amx", || {
        passes(&inspect::device(DeviceId::Cpu, flatmul_cpu::open_amx_twin()?), "amx", Depth::Thorough)
            .map(drop)
    }));
    let stress = |id| move || passes(&Device::open(id)?, "stress", Depth::Pairwise).map(drop);
    let (cuda, no_cuda) = (DeviceId::Cuda(0), skips("cuda", Device::open(DeviceId::Cuda(0)).is_ok()));
    trials.extend([
        Trial::test("cpu_stress", stress(DeviceId::Cpu)),
        Trial::test("cuda", move || passes(&Device::open(cuda)?, "", Depth::Pairwise).map(drop))
            .with_ignored_flag(no_cuda),
        Trial::test("cuda_stress", stress(cuda)).with_ignored_flag(no_cuda),
    ]);
    // Each trial uses every core.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit_code()
}
