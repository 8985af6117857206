//! What the command says on a machine whose NVIDIA driver it cannot use. The driver is a stand-in.

use std::process::Command;

use flatmul_harness::skips;
use libtest_mimic::{Arguments, Failed, Trial};

/// A driver with two GPUs of a generation that no NVRTC knows, unless `START` is the error that it starts with.
const DRIVER: &str = r#"
int cuInit(unsigned) { return START; }
int cuGetErrorString(int, const char** text) { return *text = "mismatch", 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 77, 0; }
"#;

/// The functions that flatmul looks up.
const DECLARATIONS: &str = include_str!("../../flatmul-cuda/src/driver/api.rs");

/// The remarks of a command that leaves the device to `auto`.
fn remarks(start: u32) -> Result<String, Failed> {
    let names = DECLARATIONS.lines().filter_map(|line| Some(line.strip_prefix("    cu")?.split_once('(')?.0));
    let others = names.filter(|name| !DRIVER.contains(&format!("cu{name}(")));
    let others = String::from_iter(others.map(|name| format!("int cu{name}() {{ return 0; }}\n")));
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("driver.cpp"), format!("extern \"C\" {{ {DRIVER} {others} }}"))?;
    let flags =
        ["-shared", "-fPIC", "-nostdlib", &format!("-DSTART={start}"), "driver.cpp", "-olibcuda.so.1"];
    assert!(Command::new("g++").args(flags).current_dir(&folder).status()?.success());

    let mut command = Command::new(env!("CARGO_BIN_EXE_flatmul"));
    let output = command.args(["explain", "matmul"]).env("LD_LIBRARY_PATH", folder.path()).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

fn says_in_one_line(start: u32, words: [&str; 2]) -> Result<(), Failed> {
    let remarks = remarks(start)?;
    let lines = Vec::from_iter(remarks.lines().filter(|line| line.starts_with("using ")));
    assert!(lines.len() == 1 && words.iter().all(|words| lines[0].matches(words).count() == 1), "{remarks}");
    Ok(())
}

fn main() {
    let trials = [
        Trial::test("auto_names_the_nvrtc_to_install", || {
            says_in_one_line(0, ["is not available: NVRTC", "pip install 'nvidia-cuda-nvrtc==13.*'"])
        }),
        Trial::test("auto_names_a_broken_driver", || says_in_one_line(803, ["mismatch", "nvidia-smi"])),
        Trial::test("auto_is_silent_on_a_driver_without_gpus", || {
            assert!(!remarks(100)?.contains("CUDA"));
            Ok(())
        }),
    ];
    let has_compiler = cfg!(target_os = "linux") && Command::new("g++").arg("--version").output().is_ok();
    let trials = trials.map(|trial| trial.with_ignored_flag(skips("twin", has_compiler)));
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit();
}
