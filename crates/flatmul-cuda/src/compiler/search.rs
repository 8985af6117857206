//! Finds the NVRTC to use, among all that a machine has.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};

use flatmul_core::{Result, error};

use super::nvrtc::Nvrtc;

/// The variable that lists NVRTC's folders, in the form of `PATH`.
const FOLDERS_VARIABLE: &str = "FLATMUL_NVRTC_DIR";

const OLDEST: (i32, i32) = (12, 1);

/// Where to look for NVRTC. The empty path stands for the loader's own search.
pub struct Folders {
    /// A usable NVRTC in one of these wins, so that a user can choose.
    pub named: Vec<PathBuf>,
    pub usual: Vec<PathBuf>,
}

impl Folders {
    pub fn of_machine() -> Self {
        let named =
            env::var_os(FOLDERS_VARIABLE).map_or(Vec::new(), |list| env::split_paths(&list).collect());
        // Windows has a CUDA_PATH_V12_8 and so on for each toolkit, and Linux a /usr/local/cuda-12.8.
        let is_root =
            |name: &str| matches!(name, "CUDA_HOME" | "CONDA_PREFIX") || name.starts_with("CUDA_PATH");
        let variables = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_root));
        let installed = ["/usr/local", "/opt"].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
        let installed = installed.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"cuda"));
        let roots = variables.map(|(_, root)| root.into()).chain(installed.map(|entry| entry.path()));
        let inside = if cfg!(windows) { ["bin/x64", "bin"] } else { ["lib64", "lib"] };
        let toolkits = roots.flat_map(|root: PathBuf| inside.map(|name| root.join(name)));
        Self { named, usual: std::iter::once(PathBuf::new()).chain(toolkits).collect() }
    }

    /// The newest NVRTC that knows this compute capability, and whose code a driver of this major version can load.
    pub fn newest(&self, capability: u32, driver_major: u32) -> Result<Nvrtc> {
        let (mut tried, mut refusals) = (HashSet::new(), Vec::new());
        for folders in [&self.named, &self.usual] {
            // One major version past the driver's is opened only so that the error can name it.
            let places =
                folders.iter().flat_map(|folder| (11..=driver_major + 1).map(move |major| (folder, major)));
            let places = places.filter(|&(folder, major)| tried.insert((real(folder), major)));
            let mut usable = Vec::new();
            for (folder, major) in places {
                let Some(nvrtc) = Nvrtc::open(folder, major) else { continue };
                match objection(&nvrtc, capability, driver_major) {
                    None => usable.push(nvrtc),
                    Some(why) => refusals.push(format!("{nvrtc} {why}")),
                }
            }
            if let Some(newest) = usable.into_iter().max_by_key(|nvrtc| nvrtc.version) {
                return Ok(newest);
            }
        }
        let cause = if refusals.is_empty() { "NVRTC was not found".into() } else { refusals.join(", and ") };
        let wheel = match driver_major {
            12 => "nvidia-cuda-nvrtc-cu12".into(),
            major => format!("nvidia-cuda-nvrtc=={major}.*"),
        };
        Err(error!(
            Unavailable,
            "{cause}: install the newest CUDA {driver_major} toolkit, or `pip install '{wheel}'` and set \
             {FOLDERS_VARIABLE} to the folder of its library"
        ))
    }
}

/// The same for all names of one folder.
fn real(folder: &Path) -> PathBuf {
    folder.canonicalize().unwrap_or_else(|_| folder.into())
}

fn objection(nvrtc: &Nvrtc, capability: u32, driver_major: u32) -> Option<String> {
    if nvrtc.version < OLDEST {
        Some(format!("is older than {}.{}", OLDEST.0, OLDEST.1))
    } else if nvrtc.version.0 > driver_major as i32 {
        Some(format!("is too new for a driver of CUDA {driver_major}"))
    } else {
        (!nvrtc.supports(capability)).then(|| format!("cannot compile for sm_{capability}"))
    }
}
