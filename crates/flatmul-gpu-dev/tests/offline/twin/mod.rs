//! A GPU's twin on the host. It compiles the kernels' own files with a C++ compiler, with ptx.hpp in place of
//! ptx.cuh, and checks every access.

mod capture;
mod memory;
mod programs;

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use flatmul_core::backend::{Capture, Memory, Source};
use flatmul_core::{Result, ensure, error};
use flatmul_cuda::Hardware;
use flatmul_cuda::compiler::in_parallel;
use flatmul_cuda::machine::{Function, Grid, Machine, Slabs, TensorMap};

use self::memory::Allocations;
pub use self::programs::{Programs, has_compiler};
use crate::fibers::{Entry, Launch, Run};

#[derive(Clone)]
pub struct Twin {
    hardware: Hardware,
    programs: Arc<Programs>,
    allocations: Allocations,
    /// Runs when a launch has ended.
    pub after_launch: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Twin {
    pub fn new(hardware: Hardware, programs: Arc<Programs>) -> Self {
        Self { hardware, programs, allocations: Allocations::default(), after_launch: None }
    }
}

#[derive(Clone)]
struct Loaded {
    twin: Twin,
    parameter_bytes: usize,
    kernel: Entry,
    run: Run,
}

impl Function for Loaded {
    unsafe fn launch(&self, grid: Grid, parameters: *const c_void, stream: Option<usize>) -> Result<()> {
        if let Some(stream) = stream {
            // SAFETY: a twin's only streams are captures, and the parameter has the size that its program states.
            return unsafe { capture::add(stream, self.clone(), grid, parameters) };
        }
        let Grid { blocks, threads, cluster, shared_bytes } = grid;
        let fits = threads <= 1024
            && cluster <= self.twin.hardware.largest_cluster()
            && shared_bytes <= self.twin.hardware.shared_limit(1);
        ensure!(fits && blocks > 0 && blocks % cluster == 0, Device, "the driver would refuse {grid:?}");
        let spans = self.twin.allocations.spans();
        let launch = Launch {
            kernel: self.kernel as usize,
            parameters: parameters.expose_provenance(),
            blocks,
            threads,
            cluster,
            shared_bytes,
            spans: spans.as_ptr().expose_provenance(),
            span_count: spans.len(),
        };
        // SAFETY: the twin keeps both functions loaded. The spans are the allocations', in order.
        unsafe { launch.run(self.run)? };
        self.twin.after_launch.iter().for_each(|hook| hook());
        Ok(())
    }

    /// Its launches do not overlap.
    fn last_grid(&self) -> Option<Grid> {
        None
    }
}

// SAFETY: it compiles the given source, runs each launch at once, and checks every access.
unsafe impl Machine for Twin {
    fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.allocations.allocate(bytes)))
    }

    unsafe fn write(&self, address: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the twin's addresses are the host's, and the caller vouches for this one.
        unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as for `write`.
        unsafe { std::ptr::copy(address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn compile(&self, sources: &[Source]) -> Result<()> {
        in_parallel(sources, |source| self.programs.load(source).map(drop))
    }

    fn function(&self, source: &Source, name: &CStr) -> Result<Box<dyn Function>> {
        let (program, missing) = (self.programs.load(source)?, |cause| error!(Device, "{cause}"));
        // SAFETY: these are the types that KERNEL and threads.cpp give them.
        unsafe {
            let (kernel, run) =
                (*program.get(name).map_err(missing)?, *program.get(c"run_launch").map_err(missing)?);
            let size: *const usize =
                *program.get(format!("{}_bytes", name.to_string_lossy())).map_err(missing)?;
            Ok(Box::new(Loaded { twin: self.clone(), parameter_bytes: *size, kernel, run }))
        }
    }

    fn tensor_map(&self, slabs: Slabs) -> Result<TensorMap> {
        let Slabs { address, row_bytes, rows, slabs: count, box_rows } = slabs;
        let legal = address % 16 == 0 && row_bytes % 16 == 0 && rows * count > 0 && box_rows <= 256;
        ensure!(legal, Device, "the driver would refuse {slabs:?}");
        let fields = [address, row_bytes, rows, count, box_rows];
        Ok(std::array::from_fn(|i| fields.get(i).map_or(0, |&field| field as u64)))
    }

    fn capture(&self) -> Result<Box<dyn Capture>> {
        Ok(Box::<capture::Launches>::default())
    }

    /// Runs the calls, and reports no times.
    fn time(&self, replays: usize, calls: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        (0..=replays).try_for_each(|_| calls()).map(|()| Vec::new())
    }
}
