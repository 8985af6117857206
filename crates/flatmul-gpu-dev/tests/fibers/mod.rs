//! What the twins of CUDA and of Metal share: a launch whose threads run as fibers on one thread of the host.

use std::ffi::{CStr, c_char, c_void};

use flatmul_core::{Result, declare, ensure};

/// They go into a twin's runtime, after the declarations of [`Launch`] and of the twin's own `Span`.
pub const STATE: &str = include_str!("state.hpp");
pub const THREADS: &str = include_str!("threads.cpp");

/// For every library of a twin.
pub const FLAGS: [&str; 6] = [
    "-std=c++20",
    "-shared",
    "-fPIC",
    "-fno-semantic-interposition",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
];

declare! {
    pub struct Launch {
        /// The addresses of an [`Entry`], and of its parameter.
        pub kernel: usize,
        pub parameters: usize,
        pub blocks: usize,
        pub threads: usize,
        pub cluster: usize,
        pub shared_bytes: usize,
        /// The address of the spans of memory that the kernel may touch.
        pub spans: usize,
        pub span_count: usize,
    }
}

/// One thread of a kernel.
pub type Entry = unsafe extern "C" fn(*const c_void);
/// Returns the first fault as a string literal, or null.
pub type Run = unsafe extern "C" fn(&Launch) -> *const c_char;

impl Launch {
    /// # Safety
    /// `run` and the kernel are loaded, and the addresses are of what they take.
    pub unsafe fn run(&self, run: Run) -> Result<()> {
        // SAFETY: the caller's condition, and a fault is a C string.
        unsafe {
            let fault = run(self);
            ensure!(fault.is_null(), Device, "{}", CStr::from_ptr(fault).to_string_lossy());
        }
        Ok(())
    }
}
