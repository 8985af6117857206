//! NVIDIA's run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use flatmul_core::{Result, ensure, error};
use libloading::Library;

use crate::driver::api::{Handle, functions};

functions!(Api {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
});

/// What the compiler made of a program.
pub struct Compiled {
    /// A cubin.
    pub code: Vec<u8>,
    pub log: String,
}

pub struct Nvrtc {
    api: Api,
    /// Major and minor.
    pub version: (i32, i32),
    folder: PathBuf,
    _builtins: Option<Library>,
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version;
        match self.folder.as_os_str().is_empty() {
            true => write!(f, "NVRTC {major}.{minor}"),
            false => write!(f, "NVRTC {major}.{minor} in {}", self.folder.display()),
        }
    }
}

impl Nvrtc {
    /// The NVRTC of this major version in a folder, if it has one. The empty path leaves the search to the loader.
    pub fn open(folder: &Path, major: u32) -> Option<Self> {
        // Every NVRTC from 11.2 to 11.8 has the name of the first.
        let name = match (cfg!(windows), major) {
            (true, 11) => "nvrtc64_112_0.dll".into(),
            (true, _) => format!("nvrtc64_{major}0_0.dll"),
            (false, 11) => "libnvrtc.so.11.2".into(),
            (false, _) => format!("libnvrtc.so.{major}"),
        };
        // SAFETY: this is NVIDIA's library, which any process may load, and the types above are those of nvrtc.h.
        let api = unsafe { Api::find(Library::new(folder.join(name)).ok()?) }.ok()?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (api.nvrtcVersion)(&mut major, &mut minor) };
        // NVRTC opens this by its bare name, which finds it outside the loader's path only if it is open already.
        let builtins = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        // SAFETY: as for NVRTC itself.
        let builtins = unsafe { Library::new(folder.join(builtins)) }.ok();
        Some(Self { api, version: (major, minor), folder: folder.into(), _builtins: builtins })
    }

    pub fn supports(&self, capability: u32) -> bool {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (self.api.nvrtcGetNumSupportedArchs)(&mut count) };
        let mut capabilities = vec![0; count as usize];
        // SAFETY: the array has the length that NVRTC gave.
        unsafe { (self.api.nvrtcGetSupportedArchs)(capabilities.as_mut_ptr()) };
        capabilities.contains(&(capability as i32))
    }

    pub fn compile(&self, text: &str, options: &[String]) -> Result<Compiled> {
        let c_string =
            |text: &str| CString::new(text).map_err(|cause| error!(Device, "a kernel's source: {cause}"));
        let text = c_string(text)?;
        let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (api, mut program) = (&self.api, 0);
        // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC gave for it.
        let (status, log, code) = unsafe {
            let status = (api.nvrtcCreateProgram)(
                &mut program,
                text.as_ptr(),
                c"flatmul.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            ensure!(status == 0, Device, "NVRTC cannot start a program (error {status})");
            let status = (api.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr());
            let (mut log_size, mut code_size) = (0, 0);
            (api.nvrtcGetProgramLogSize)(program, &mut log_size);
            (api.nvrtcGetCUBINSize)(program, &mut code_size);
            let (mut log, mut code) = (vec![0; log_size], vec![0; code_size]);
            (api.nvrtcGetProgramLog)(program, log.as_mut_ptr());
            (api.nvrtcGetCUBIN)(program, code.as_mut_ptr());
            (api.nvrtcDestroyProgram)(&mut program);
            (status, log, code)
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
        ensure!(status == 0, Device, "NVRTC failed to compile a kernel (error {status}): {log}");
        Ok(Compiled { code, log })
    }
}
