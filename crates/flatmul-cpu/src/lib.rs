//! The CPU back end. This crate is internal to flatmul and may change in any release.

#![deny(clippy::disallowed_methods)]

#[cfg(target_endian = "big")]
compile_error!("flatmul's layouts are little-endian");

mod attention;
mod ceilings;
mod device;
mod gemm;
mod isa;
mod layers;
mod layout;
mod memory;
mod sequence;
mod simd;
mod sole;
mod threads;

use std::num::NonZero;
use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::{Backend, ThreadPool};

pub use isa::INSTRUCTION_SETS;
use threads::{Pool, Threads};

/// Whose threads do the work.
#[derive(Clone, Default)]
pub struct Options {
    /// The size of our own pool; by default, the available cores.
    pub threads: Option<usize>,
    /// The caller's pool, in place of ours.
    pub pool: Option<Arc<dyn ThreadPool>>,
}

/// The CPU, with its best instruction set up to the one that `FLATMUL_CPU_ISA` names.
pub fn open(options: Options) -> Result<Arc<dyn Backend>> {
    let cap = std::env::var_os(isa::VARIABLE).filter(|cap| !cap.is_empty());
    open_capped(options, cap.as_deref().map(|cap| cap.to_string_lossy()).as_deref())
}

/// The CPU, with its best instruction set up to `cap`, which is one of [`INSTRUCTION_SETS`].
pub fn open_capped(options: Options, cap: Option<&str>) -> Result<Arc<dyn Backend>> {
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let pool = match options.pool {
        Some(pool) => pool,
        None => Arc::new(Pool::new(options.threads.unwrap_or_else(cores))?),
    };
    isa::best(cap, Threads::new(pool))
}

/// The portable set with AMX's kernels, on a twin of the matrix unit. It is for tests, so a release build lacks it.
#[cfg(all(target_arch = "x86_64", debug_assertions))]
pub fn open_amx_twin() -> Result<Arc<dyn Backend>> {
    let threads = Threads::new(Arc::new(Pool::new(2)?));
    Ok(Arc::new(device::Cpu::with_matrices("amx-twin", simd::amx::twin::Twin, &threads)))
}
