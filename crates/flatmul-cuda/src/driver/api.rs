//! The functions and constants of `cuda.h` that we use. All are in every driver from CUDA 12.0 on.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use flatmul_core::{Error, Result, error};
use libloading::Library;

/// A `CUcontext`, `CUstream`, `CUmodule` or the like. The driver lets any thread use one.
pub type Handle = usize;

/// A `CUresult`.
pub type Status = c_int;

pub mod attribute {
    pub const CLOCK_KILOHERTZ: i32 = 13;
    pub const MULTIPROCESSORS: i32 = 16;
    pub const MEMORY_KILOHERTZ: i32 = 36;
    pub const MEMORY_BUS_BITS: i32 = 37;
    pub const L2_BYTES: i32 = 38;
    pub const CAPABILITY_MAJOR: i32 = 75;
    pub const CAPABILITY_MINOR: i32 = 76;
    pub const SHARED_BYTES: i32 = 81;
    pub const RESERVED_SHARED_BYTES: i32 = 111;
}

pub const FUNCTION_MAX_SHARED_BYTES: i32 = 8;
pub const FUNCTION_SHARED_CARVEOUT: i32 = 9;
pub const FUNCTION_LARGE_CLUSTERS: i32 = 14;
pub const LAUNCH_CLUSTER_DIMENSION: u32 = 4;
pub const LAUNCH_PROGRAMMATIC_SERIALIZATION: u32 = 6;
pub const STREAM_NON_BLOCKING: u32 = 1;
pub const CAPTURE_RELAXED: i32 = 2;
pub const MAP_UINT16: i32 = 1;
pub const MAP_SWIZZLE_128B: i32 = 3;
pub const MAP_L2_PROMOTION_128B: i32 = 2;
const OUT_OF_MEMORY: Status = 2;
const STUB_LIBRARY: Status = 34;
const NO_DEVICE: Status = 100;

/// `CUlaunchAttribute`, for values that are up to three integers.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

impl LaunchAttribute {
    pub fn new(id: u32, integers: [u32; 3]) -> Self {
        let mut value = [0; 16];
        value[..3].copy_from_slice(&integers);
        Self { id, padding: 0, value }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// Declares a struct of a library's functions, which return a status, and the function that looks them up.
macro_rules! functions {
    ($name:ident { $($function:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub struct $name {
            $(pub $function: unsafe extern "system" fn($($argument),*) -> c_int,)*
            _library: Library,
        }

        impl $name {
            /// # Safety
            /// The library's functions have the declared types.
            unsafe fn find(library: Library) -> Result<Self> {
                Ok(Self {
                    // SAFETY: the caller vouches for the type, and the pointer is stored beside its library.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(|_| {
                        error!(Unavailable, "the library is too old: it lacks {}", stringify!($function))
                    })?,)*
                    _library: library,
                })
            }
        }
    };
}
pub(crate) use functions;

functions!(Api {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuMemAlloc_v2(*mut usize, usize);
    cuMemFree_v2(usize);
    cuMemsetD8Async(usize, u8, usize, Handle);
    cuMemcpyHtoDAsync_v2(usize, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, Handle);
    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const *const c_void);
    cuTensorMapEncodeTiled(
        *mut u64, c_int, u32, usize, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int
    );
    cuStreamBeginCapture_v2(Handle, c_int);
    cuStreamEndCapture(Handle, *mut Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuEventDestroy_v2(Handle);
});

/// Calls a function of the driver, and turns its status into a result that names it.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}
pub(crate) use call;

/// Why there is no driver to call.
pub enum Missing {
    /// The machine has none, or shows it no GPU.
    Absent(Error),
    Broken(Error),
}

impl Api {
    /// The driver, opened and initialized once.
    pub fn opened() -> &'static Result<Self, Missing> {
        static API: OnceLock<Result<Api, Missing>> = OnceLock::new();
        API.get_or_init(Self::open)
    }

    pub fn get() -> Result<&'static Self> {
        Self::opened().as_ref().map_err(|(Missing::Absent(cause) | Missing::Broken(cause))| cause.clone())
    }

    fn open() -> Result<Self, Missing> {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: this is NVIDIA's driver, which any process may load.
        let library = unsafe { Library::new(name) }.map_err(|_| {
            Missing::Absent(error!(Unavailable, "no NVIDIA driver was found: {name} cannot be loaded"))
        })?;
        // SAFETY: the types above are those of cuda.h.
        let api = unsafe { Self::find(library) }.map_err(|cause| {
            Missing::Broken(error!(Unavailable, "{cause}: install a driver for CUDA 12 or later"))
        })?;
        // SAFETY: 0 is the only legal argument.
        let status = unsafe { (api.cuInit)(0) };
        api.check("cuInit", status).map_err(|cause| match status {
            STUB_LIBRARY | NO_DEVICE => Missing::Absent(cause),
            _ => Missing::Broken(error!(Unavailable, "{cause}: check the driver with nvidia-smi")),
        })?;
        Ok(api)
    }

    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: on success, the driver stores a pointer to a static C string.
        let text = unsafe { ((self.cuGetErrorString)(status, &mut text) == 0).then(|| CStr::from_ptr(text)) };
        let text = text.unwrap_or(c"unknown error").to_string_lossy();
        Err(match status {
            OUT_OF_MEMORY => error!(OutOfMemory, "the GPU is out of memory"),
            _ => error!(Device, "{function} failed: {text} (CUDA error {status})"),
        })
    }
}
