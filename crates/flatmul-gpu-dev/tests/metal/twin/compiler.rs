//! Native programs as libraries of the host's, and Clang's check of their address spaces.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use flatmul_core::declare::{Declarations, Declared};
use flatmul_core::{Result, ensure, error};
use flatmul_wgpu::{Argument, ENTRY, Signature};
use libloading::Library;

use super::{Dispatch, Span};
use crate::fibers::{self, Launch};

const COMPILER: &str = "g++";
const INCLUDE: &str = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/tests/metal/twin/include");
const RUNTIME: [&str; 4] =
    [include_str!("prelude.hpp"), fibers::STATE, fibers::THREADS, include_str!("runtime.cpp")];

/// Gives a compiler a text, and returns its complaints as the error.
fn compile(command: &mut Command, text: &str) -> Result<()> {
    let mut run = || {
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // A compiler reads all of its input before it writes anything.
        child.stdin.take().expect("it is piped").write_all(text.as_bytes())?;
        child.wait_with_output()
    };
    let output = run().map_err(|cause| error!(Device, "cannot run the compiler: {cause}"))?;
    ensure!(output.status.success(), Device, "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// The fibers need glibc, and the kernels `_Float16`.
pub fn has_compiler() -> bool {
    let mut command = Command::new(COMPILER);
    cfg!(all(target_os = "linux", target_env = "gnu"))
        && compile(command.args(["-fsyntax-only", "-xc++", "-"]), "_Float16 number;").is_ok()
}

/// `FLATMUL_CLANG`, or else the one on the path, if it runs.
pub fn clang() -> Option<Command> {
    let name = std::env::var_os("FLATMUL_CLANG").unwrap_or("clang".into());
    Command::new(&name).arg("--version").output().is_ok().then(|| Command::new(name))
}

/// Compiles a program with `device`, `constant` and `threadgroup` as address spaces, and with every warning an error.
pub fn check_address_spaces(text: &str) -> Result<()> {
    let mut command = clang().ok_or_else(|| error!(Unavailable, "there is no clang"))?;
    // Metal's language is C++14, or C++17 with tensors. Only the stand-in for those needs more.
    let standard = if text.starts_with("#define FLATMUL_TENSORS 1") { "-std=c++20" } else { "-std=c++14" };
    command.args([standard, "-fsyntax-only", INCLUDE, "-DTWIN_ADDRESS_SPACES", "-D__METAL_VERSION__=400"]);
    command.args([
        "-Werror",
        "-Wold-style-cast",
        "-Wdouble-promotion",
        "-Wno-unknown-attributes",
        "-xc++",
        "-",
    ]);
    compile(&mut command, text)
}

fn build(text: &str, flags: &[&str], runtime: Option<&Path>) -> Result<tempfile::TempPath> {
    let file = tempfile::Builder::new().suffix(".so").tempfile_in(env!("CARGO_TARGET_TMPDIR"));
    let path = file.map_err(|cause| error!(Device, "{cause}"))?.into_temp_path();
    let mut command = Command::new(COMPILER);
    command.args(fibers::FLAGS).args(["-pipe", "-march=native", "-Wno-attributes"]);
    command.args(flags).args(["-xc++", "-", "-xnone"]).args(runtime).arg("-o").arg(&path);
    compile(&mut command, text).map(|()| path)
}

fn runtime() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf>> = OnceLock::new();
    let build = || {
        let mut declarations = Declarations::default();
        [Span::SHAPE, Dispatch::SHAPE, Launch::SHAPE].into_iter().for_each(|shape| declarations.add(shape));
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("metal-twin-runtime.so");
        let built = build(&(declarations.cpp() + &RUNTIME.concat()), &["-O3"], None)?;
        built.persist(&path).map(|()| path).map_err(|cause| error!(Device, "{cause}"))
    };
    BUILT.get_or_init(build).clone()
}

/// The call of a kernel, with what each of its attributes asks for.
fn wrapper(text: &str) -> Result<String> {
    let value = |Argument { attribute, .. }: &Argument<'_>| match attribute.split_once('(') {
        Some(("buffer", number)) => Ok(format!("twin::Buffer{{{}}}", number.trim_end_matches(')'))),
        Some(("threadgroup", _)) => Err(error!(Device, "wgpu gives no memory to a threadgroup argument")),
        _ => match *attribute {
            "threadgroup_position_in_grid" => {
                Ok("uint3{twin::place(0), twin::place(1), twin::place(2)}".into())
            }
            "simdgroup_index_in_threadgroup" => Ok("twin::thread_number() / 32".into()),
            "thread_index_in_simdgroup" => Ok("twin::thread_number() % 32".into()),
            other => Err(error!(Device, "the twin does not know [[{other}]]")),
        },
    };
    let values = Signature::of(text).arguments.iter().map(value).collect::<Result<Vec<_>>>()?;
    Ok(format!(
        "\nextern \"C\" void run_thread_of_entry(const void*) {{ {ENTRY}({}); }}\n",
        values.join(", ")
    ))
}

type Once = Arc<OnceLock<Result<Arc<Library>>>>;

/// `version` is that of Metal's language. All devices of a process share what has been compiled.
pub fn load(text: &str, version: u32) -> Result<Arc<Library>> {
    static LOADED: LazyLock<Mutex<HashMap<(String, u32), Once>>> = LazyLock::new(Mutex::default);
    let load = || {
        let (before, _) = text.split_once("#include").unwrap_or_default();
        let is_safe = ["math_mode(safe)", "contract(off)"]
            .map(|mode| before.contains(&format!("\n#pragma METAL fp {mode}")));
        ensure!(is_safe == [true; 2], Device, "the program does not begin by turning fast math off");
        let flags = ["-Og", INCLUDE, &format!("-D__METAL_VERSION__={version}")];
        let path = build(&format!("{text}{}", wrapper(text)?), &flags, Some(&runtime()?))?;
        // SAFETY: loading it runs nothing.
        unsafe { Library::new(path.to_path_buf()) }.map(Arc::new).map_err(|cause| error!(Device, "{cause}"))
    };
    let once = LOADED.lock().unwrap().entry((text.into(), version)).or_default().clone();
    once.get_or_init(load).clone()
}
