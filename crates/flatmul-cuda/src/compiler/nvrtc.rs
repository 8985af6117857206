//! NVIDIA's run-time compiler.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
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

/// The variable that names NVRTC's folder.
const FOLDER_VARIABLE: &str = "FLATMUL_NVRTC_DIR";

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
    _builtins: Option<Library>,
}

/// The folders to try. The empty one stands for the loader's own search.
fn folders() -> Vec<PathBuf> {
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE) {
        return vec![folder.into()];
    }
    let roots = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let inside = if cfg!(windows) { ["bin/x64", "bin"] } else { ["lib64", "lib"] };
    let toolkits =
        roots.chain(["/usr/local/cuda".into()]).flat_map(|root| inside.map(|name| root.join(name)));
    std::iter::once(PathBuf::new()).chain(toolkits).collect()
}

impl Nvrtc {
    /// Opens the newest NVRTC whose code a driver of this major version of CUDA can load.
    pub fn open(driver_major: u32) -> Result<Self> {
        let majors = (12..=driver_major.min(13)).rev();
        let name = |major| {
            if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
        };
        let names: Vec<_> = majors.map(name).collect();
        let folders = folders();
        let mut places = names.iter().flat_map(|name| folders.iter().map(move |folder| (folder, name)));
        // SAFETY: this is NVIDIA's library, which any process may load.
        let found = places
            .find_map(|(folder, name)| Some((folder, unsafe { Library::new(folder.join(name)) }.ok()?)));
        let (folder, library) = found.ok_or_else(|| {
            error!(
                Unavailable,
                "NVRTC was not found: install the CUDA toolkit, or set {FOLDER_VARIABLE} to a folder that holds {}",
                names.join(" or ")
            )
        })?;
        // SAFETY: the types above are those of nvrtc.h.
        let api = unsafe { Api::find(library) }?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { (api.nvrtcVersion)(&mut major, &mut minor) };
        ensure!(
            (major, minor) >= (12, 1),
            Unavailable,
            "NVRTC is {major}.{minor}, and the kernels need 12.1 or later"
        );
        // NVRTC opens this by its bare name, which finds it outside the loader's path only if it is open already.
        let builtins = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        // SAFETY: as for NVRTC itself.
        let builtins = unsafe { Library::new(folder.join(builtins)) }.ok();
        Ok(Self { api, version: (major, minor), _builtins: builtins })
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
