//! The twin's graphs: lists of launches with copies of their parameters.

use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

use flatmul_core::Result;
use flatmul_core::backend::{Capture, Replay};
use flatmul_cuda::machine::{Function, Grid};

use super::Loaded;

#[repr(align(64))]
struct Parameters([u8; 1024]);

/// Its address stands for a stream.
#[derive(Default)]
pub struct Launches(Mutex<Vec<(Loaded, Grid, Parameters)>>);

/// # Safety
/// `stream` is that of living [`Launches`], and `parameters` points to the function's parameter.
pub unsafe fn add(stream: usize, function: Loaded, grid: Grid, parameters: *const c_void) -> Result<()> {
    let mut copy = Parameters([0; 1024]);
    let target = &mut copy.0[..function.parameter_bytes];
    // SAFETY: the caller's conditions.
    unsafe {
        ptr::copy_nonoverlapping(parameters.cast(), target.as_mut_ptr(), target.len());
        (*ptr::with_exposed_provenance::<Launches>(stream)).0.lock().unwrap().push((function, grid, copy));
    }
    Ok(())
}

// SAFETY: the stream is the address of this boxed list, which replays its launches in order.
unsafe impl Capture for Launches {
    fn stream(&self) -> usize {
        ptr::from_ref(self).expose_provenance()
    }

    fn finish(self: Box<Self>) -> Result<Box<dyn Replay>> {
        Ok(self)
    }
}

impl Replay for Launches {
    unsafe fn run(&self) -> Result<()> {
        self.0.lock().unwrap().iter().try_for_each(|(function, grid, parameters)| {
            // SAFETY: the caller answers for each launch.
            unsafe { function.launch(*grid, parameters.0.as_ptr().cast(), None) }
        })
    }
}
