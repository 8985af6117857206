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
    "avx512",
    #[cfg(target_arch = "x86_64")]
    "amx",
    #[cfg(target_arch = "aarch64")]
    "neon",
    #[cfg(target_arch = "aarch64")]
    "i8mm",
];

/// The device of one instruction set, if the machine has it.
fn detect(name: &'static str, threads: &Threads) -> Option<Arc<dyn Backend>> {
    #[cfg(target_arch = "aarch64")]
    use crate::simd::neon::Neon;
    #[cfg(target_arch = "x86_64")]
    use crate::simd::{amx::Amx, avx2::Avx2, avx512::Avx512};

    Some(match name {
        #[cfg(target_arch = "x86_64")]
        "avx2" => Arc::new(Cpu::new(name, Avx2::detect()?, threads)),
        #[cfg(target_arch = "x86_64")]
        "avx512" => Arc::new(Cpu::new(name, Avx512::detect()?, threads)),
        #[cfg(target_arch = "x86_64")]
        "amx" => Arc::new(Cpu::with_matrices(name, Amx::detect(Avx512::detect()?)?, threads)),
        #[cfg(target_arch = "aarch64")]
        "neon" => Arc::new(Cpu::new(name, Neon::detect()?, threads)),
        #[cfg(target_arch = "aarch64")]
        "i8mm" => Arc::new(Cpu::new(name, Neon::detect()?.with_i8mm()?, threads)),
        _ => Arc::new(Cpu::new(name, Portable, threads)),
    })
}

/// Nothing is known of the speed of i8mm's kernels on Apple's processors. So there they must be asked for.
const DEFAULT_CAP: Option<&str> =
    if cfg!(all(target_arch = "aarch64", target_vendor = "apple")) { Some("neon") } else { None };

pub fn best(cap: Option<&str>, threads: Threads) -> Result<Arc<dyn Backend>> {
    let cap = cap.or(DEFAULT_CAP);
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
