//! Which NVRTC is used, on a machine that has several. Each is a stand-in that knows only its version and its GPUs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use flatmul_cuda::compiler::{Compiler, Folders};

const STAND_IN: &str = r#"extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
int nvrtcGetSupportedArchs(int* list) { return list[0] = 80, list[1] = NEWEST, 0; }
void nvrtcCreateProgram() {} void nvrtcDestroyProgram() {} void nvrtcCompileProgram() {}
void nvrtcGetProgramLogSize() {} void nvrtcGetProgramLog() {} void nvrtcGetCUBINSize() {} void nvrtcGetCUBIN() {}
}"#;

fn install(root: &Path, [major, minor, newest]: [u32; 3]) -> Result<PathBuf> {
    let (folder, source) = (root.join(format!("{major}.{minor}")), root.join("nvrtc.cpp"));
    std::fs::create_dir(&folder)?;
    std::fs::write(&source, STAND_IN)?;
    let macros = [format!("-DMAJOR={major}"), format!("-DMINOR={minor}"), format!("-DNEWEST={newest}")];
    let library = folder.join(format!("libnvrtc.so.{major}"));
    let mut command = Command::new("g++");
    command.args(["-shared", "-fPIC", "-nostdlib"]).args(macros).arg(source).arg("-o").arg(library);
    ensure!(command.status()?.success(), "g++ failed");
    Ok(folder)
}

pub fn takes_the_newest_nvrtc_that_fits() -> Result<()> {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let releases = [[12, 0, 90], [12, 4, 90], [12, 8, 120], [13, 0, 120]];
    let all =
        releases.into_iter().map(|release| install(root.path(), release)).collect::<Result<Vec<_>>>()?;
    let chosen = |named: &[PathBuf], usual: &[PathBuf], capability, driver| {
        let folders = Folders { named: named.to_vec(), usual: usual.to_vec() };
        Compiler::new(&folders, capability, driver).map(|compiler| compiler.version())
    };
    assert_eq!(chosen(&[], &all, 80, 13)?, (13, 0));
    assert_eq!(chosen(&[], &all, 80, 12)?, (12, 8));
    assert_eq!(chosen(&all[1..2], &all, 80, 13)?, (12, 4), "the user's choice holds");
    assert_eq!(chosen(&all[1..2], &all, 120, 12)?, (12, 8), "unless it is too old for the card");

    let refusal = chosen(&all[3..], &all[..2], 120, 12).unwrap_err().to_string();
    for words in ["older than 12.1", "cannot compile for sm_120", "too new", "nvidia-cuda-nvrtc-cu12"] {
        ensure!(refusal.contains(words), "`{words}` is not in: {refusal}");
    }
    Ok(())
}
