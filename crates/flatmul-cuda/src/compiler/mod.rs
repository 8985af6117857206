//! From a kernel's source to machine code.

mod cache;
mod nvrtc;
mod search;

use std::sync::atomic::{AtomicUsize, Ordering};

use flatmul_core::Result;
use flatmul_core::backend::Source;

pub use self::cache::Cache;
pub use self::nvrtc::Compiled;
use self::nvrtc::Nvrtc;
pub use self::search::Folders;

/// NVRTC, set up for one architecture.
pub struct Compiler {
    nvrtc: Nvrtc,
    options: Vec<String>,
    cache: Cache,
}

impl Compiler {
    /// For a GPU of this compute capability, under a driver of this major version of CUDA.
    pub fn new(folders: &Folders, capability: u32, driver_major: u32) -> Result<Self> {
        let nvrtc = folders.newest(capability, driver_major)?;
        let architecture = format!("-arch=sm_{capability}{}", if capability == 90 { "a" } else { "" });
        let mut options = vec![architecture];
        options.extend(
            ["-std=c++17", "--fmad=false", "-default-device", "--diag-suppress=177"].map(String::from),
        );
        if std::env::var_os("FLATMUL_CUDA_RACECHECK").is_some() {
            options.extend(["-DRACECHECK=true".into(), "-lineinfo".into()]);
        }
        Ok(Self { nvrtc, options, cache: Cache::of_user() })
    }

    /// NVRTC's, as major and minor.
    pub fn version(&self) -> (i32, i32) {
        self.nvrtc.version
    }

    /// The cubin, from the cache if it is there.
    pub fn code(&self, source: &Source) -> Result<Vec<u8>> {
        let (text, how) = (source.text(), format!("NVRTC {:?} {:?}", self.nvrtc.version, self.options));
        self.cache
            .get(&[how.as_bytes(), text.as_bytes()], || Ok(self.nvrtc.compile(&text, &self.options)?.code))
    }

    /// Compiles afresh, with the assembler's report on registers, spills and speed in the log.
    pub fn inspect(&self, source: &Source) -> Result<Compiled> {
        let report = ["-v", "--warn-on-spills", "--warn-on-local-memory-usage"];
        let options = [&self.options[..], &report.map(|option| format!("--ptxas-options={option}"))].concat();
        self.nvrtc.compile(&source.text(), &options)
    }
}

/// Runs `work` on each item, on all cores, and returns an error if there was one.
pub fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let worker =
        || std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).try_for_each(&work);
    if items.len() < 2 {
        return worker();
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(items.len());
    std::thread::scope(|scope| {
        // NVRTC recurses deeply, and expects a main thread's stack.
        let spawn = |_| std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, worker).ok();
        let others: Vec<_> = (1..threads).filter_map(spawn).collect();
        let joined = |other: std::thread::ScopedJoinHandle<'_, _>| {
            other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        others.into_iter().map(joined).fold(worker(), Result::and)
    })
}
