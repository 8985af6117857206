//! Picks the instruction set.

use std::sync::Arc;

use flatmul_core::backend::Backend;
use flatmul_core::{Result, ensure};

use crate::device::Cpu;
use crate::simd::portable::Portable;
use crate::threads::Threads;

/// The environment variable that caps the instruction set.
pub const VARIABLE: &str = "FLATMUL_CPU_ISA";

/// This architecture's instruction sets, each needing more of the machine than the one before.
pub const INSTRUCTION_SETS: &[&str] = &[
    "portable",
    #[cfg(target_arch = "x86_64")]
    "avx2",
    #[cfg(target_arch = "x86_64")]
    "avx512-no-bf16",
    #[cfg(target_arch = "x86_64")]
    "avx512",
    #[cfg(target_arch = "aarch64")]
    "neon",
];

/// The device of one instruction set, if the machine has it.
fn detect(name: &'static str, threads: &Threads) -> Option<Arc<dyn Backend>> {
    #[cfg(target_arch = "x86_64")]
    use crate::simd::{avx2::Avx2, avx512::Avx512, avx512::Bf16Pairs};

    Some(match name {
        #[cfg(target_arch = "x86_64")]
        "avx2" => Arc::new(Cpu::new(name, Avx2::detect()?, threads)),
        #[cfg(target_arch = "x86_64")]
        "avx512-no-bf16" => Arc::new(Cpu::new(name, Avx512::detect()?, threads)),
        #[cfg(target_arch = "x86_64")]
        "avx512" => Arc::new(Cpu::with_pairs(name, Bf16Pairs::detect(Avx512::detect()?)?, threads)),
        #[cfg(target_arch = "aarch64")]
        "neon" => Arc::new(Cpu::new(name, crate::simd::neon::Neon::detect()?, threads)),
        _ => Arc::new(Cpu::new(name, Portable, threads)),
    })
}

/// Intel's processors multiply pairs of bf16 at half the rate of f32, and AMD's at twice.
fn default_cap() -> Option<&'static str> {
    #[cfg(target_arch = "x86_64")]
    if raw_cpuid::CpuId::new().get_vendor_info().is_some_and(|vendor| vendor.as_str() == "GenuineIntel") {
        return Some("avx512-no-bf16");
    }
    None
}

pub fn best(cap: Option<&str>, threads: Threads) -> Result<Arc<dyn Backend>> {
    let cap = cap.or(default_cap());
    if let Some(cap) = cap {
        ensure!(
            INSTRUCTION_SETS.contains(&cap),
            Argument,
            "{VARIABLE} is `{cap}`; on {} it must be one of {}",
            std::env::consts::ARCH,
            INSTRUCTION_SETS.join(", ")
        );
    }
    let mut allowed = INSTRUCTION_SETS.iter().rev().skip_while(|&&name| cap.is_some_and(|cap| cap != name));
    Ok(allowed.find_map(|name| detect(name, &threads)).expect("every machine runs the portable set"))
}
