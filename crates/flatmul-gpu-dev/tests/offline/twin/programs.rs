//! Kernels as libraries of the host's.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use flatmul_core::backend::Source;
use flatmul_core::declare::{Declarations, Declared};
use flatmul_core::{Result, ensure, error};
use flatmul_cuda::Type;
use flatmul_cuda::machine::Slabs;
use libloading::Library;
use tempfile::TempDir;

use super::memory::Span;
use crate::fibers::{self, Launch};

const COMPILER: &str = "g++";
const PTX: &str = include_str!("ptx.hpp");
const RUNTIME: [&str; 6] = [
    PTX,
    fibers::STATE,
    fibers::THREADS,
    include_str!("memory.cpp"),
    include_str!("matrices.cpp"),
    include_str!("hopper.cpp"),
];

/// The fibers need glibc.
pub fn has_compiler() -> bool {
    cfg!(all(target_os = "linux", target_env = "gnu"))
        && Command::new(COMPILER).arg("--version").output().is_ok()
}

type Once<T> = OnceLock<Result<T>>;

/// The programs that have been compiled. They stay loaded.
pub struct Programs {
    folder: TempDir,
    loaded: Mutex<HashMap<Source, Arc<Once<Arc<Library>>>>>,
    /// A fault to plant: a text of the kernels, and what replaces it.
    edit: Option<[&'static str; 2]>,
}

impl Programs {
    pub fn new(edit: Option<[&'static str; 2]>) -> std::io::Result<Arc<Self>> {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        Ok(Arc::new(Self { folder, loaded: Mutex::default(), edit }))
    }

    fn build(&self, text: &str, optimization: &str, runtime: Option<&Path>) -> Result<PathBuf> {
        let run = || {
            let (_, input) = tempfile::Builder::new().suffix(".cpp").tempfile_in(&self.folder)?.keep()?;
            let library = input.with_extension("so");
            std::fs::write(&input, text)?;
            let mut command = Command::new(COMPILER);
            command.args(fibers::FLAGS).arg(optimization);
            std::io::Result::Ok((command.arg(input).args(runtime).arg("-o").arg(&library).output()?, library))
        };
        let (output, library) = run().map_err(|cause| error!(Device, "cannot run {COMPILER}: {cause}"))?;
        ensure!(output.status.success(), Device, "{}", String::from_utf8_lossy(&output.stderr));
        Ok(library)
    }

    /// No fault is planted in it, so it is built once, and moved out of the folder of its first user.
    fn runtime(&self) -> Result<PathBuf> {
        static BUILT: Once<PathBuf> = OnceLock::new();
        let build = || {
            let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("twin-runtime.so");
            let mut declarations = Declarations::default();
            [Type::SHAPE, Slabs::SHAPE, Span::SHAPE, Launch::SHAPE]
                .into_iter()
                .for_each(|shape| declarations.add(shape));
            let moved =
                std::fs::rename(self.build(&(declarations.cpp() + &RUNTIME.concat()), "-O2", None)?, &path);
            moved.map(|()| path).map_err(|cause| error!(Device, "{cause}"))
        };
        BUILT.get_or_init(build).clone()
    }

    pub fn load(&self, source: &Source) -> Result<Arc<Library>> {
        let once = self.loaded.lock().unwrap().entry(source.clone()).or_default().clone();
        let load = || {
            let runtime = self.runtime()?;
            let text = format!("{}{PTX}{}{}", source.settings, source.files[1..].concat(), source.generated);
            let text = self.edit.map_or(text.clone(), |[old, new]| text.replace(old, new));
            let path = self.build(&text, "-Og", Some(&runtime))?;
            // SAFETY: loading it runs nothing.
            unsafe { Library::new(path) }.map(Arc::new).map_err(|cause| error!(Device, "{cause}"))
        };
        once.get_or_init(load).clone()
    }
}
