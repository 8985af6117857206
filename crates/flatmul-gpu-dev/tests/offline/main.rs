//! The kernels without a GPU: compiled by NVRTC, and run by the host twin.

mod compile;
mod disassembly;
#[path = "../fibers/mod.rs"]
mod fibers;
mod replay;
mod runner;
mod search;
mod twin;

use std::sync::Arc;

use flatmul_core::backend::Backend;
use flatmul_cuda::Hardware;
use flatmul_cuda::compiler::{Compiled, Compiler, Folders};
use flatmul_harness::check::{self, Depth, Options};
use flatmul_harness::skips;
use flatmul_runtime::{DeviceId, inspect};
use libtest_mimic::{Arguments, Failed, Trial};

use self::twin::{Programs, Twin};

/// The generations that every run compiles for, and all of those whose code is disassembled.
const CAPABILITIES: [u32; 3] = [80, 90, 120];
const DISASSEMBLED: [u32; 5] = [80, 89, 90, 100, 120];

/// The NVRTC that the kernels' registers are budgeted for. Under others they must be right, but may spill.
const TUNED_FOR: (i32, i32) = (13, 0);

/// Faults to plant: a name, the GPU, the cases to run, a text of the kernels, and what replaces it.
const FAULTS: [(&str, u32, &str, [&str; 2]); 14] = [
    ("wait_count", 80, "edges mma-m8-n64", ["wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>"]),
    ("missing_barrier", 80, "edges mma-m8-n64", ["sync_slice(k_slice);  // the stage", "//"]),
    (
        "tile_past_the_end",
        80,
        "edges mma-m64-n128",
        ["least(tile_of(p, tile_in_block), p.tiles - 1)", "tile_of(p, tile_in_block)"],
    ),
    ("unguarded_columns", 80, "edges mma-m8-n64", ["u32(column + i) < u32(p.n)", "column + i >= 0"]),
    (
        "rounded_down_tail",
        80,
        "edges mma-m8-n64",
        ["u32(column + i) < u32(p.n)", "u32(column + i) < u32(p.n / 64 * 64)"],
    ),
    ("unguarded_rows", 80, "edges mma-m8-n64", ["tokens = p.m - token - repeated;", "tokens = TOKENS;"]),
    (
        "scale_stride_times_groups",
        80,
        "faults",
        ["* 32 + slab * 16 +", "* 32 + slab * 16 * divide_up(TILE_ROWS, RUN) +"],
    ),
    ("rows_for_columns", 80, "resident", ["(has_k_first() ? u64(column) * rows + row :", "(false ? 0 :"]),
    (
        "split_follows_rows",
        80,
        "edges mma-m8-",
        ["segment * p.units / SEGMENTS", "(segment * p.units + (p.m > 8) * (SEGMENTS - 1)) / SEGMENTS"],
    ),
    ("early_release", 90, "edges wgmma-m128-", ["mma_wait<1>();", "mma_wait<3>();"]),
    (
        "unused_slots_are_read",
        80,
        "edges attend-mma-q64-split",
        ["key >= deal.start && key < end", "key >= deal.start"],
    ),
    ("pages_are_trusted", 80, "indices attend-mma-q16-walk", ["page < u32(batch.pages)", "true"]),
    ("starts_are_trusted", 80, "packed attend-mma-q64-walk", ["starts[i + 1] <= tokens &&", ""]),
    ("unawaited_values", 90, "indices attend-wgmma-q64-walk", ["[&] { await(1); }", "[] {}"]),
];

/// They take long to compile, and so run only under `--ignored`.
const SLOW_FAULTS: [&str; 5] =
    ["tile_past_the_end", "unguarded_columns", "early_release", "starts_are_trusted", "unawaited_values"];

/// A GPU of this generation, with few multiprocessors, so that small problems take several waves.
fn twin(capability: u32, edit: Option<[&'static str; 2]>) -> Result<Twin, Failed> {
    let kilobytes = match capability {
        80 => 164,
        90 | 100 => 228,
        _ => 100,
    };
    let hardware =
        Hardware { capability, multiprocessors: 4, shared_bytes: kilobytes << 10, ..Hardware::h100() };
    Ok(Twin::new(hardware, Programs::new(edit)?))
}

fn backend(capability: u32, edit: Option<[&'static str; 2]>) -> Result<Arc<dyn Backend>, Failed> {
    Ok(flatmul_cuda::backend(Arc::new(twin(capability, edit)?))?)
}

fn none_of(problems: Vec<String>) -> Result<(), Failed> {
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n").into()) }
}

fn compiler(capability: u32) -> flatmul_core::Result<Compiler> {
    Compiler::new(&Folders::of_machine(), capability, 13)
}

fn compile(capability: u32) -> Result<(), Failed> {
    let judge = |compiled: &_| Ok(compile::slowness(compiled));
    none_of(compile::complaints(&compiler(capability)?, &*backend(capability, None)?, false, judge)?)
}

/// A trial for each NVRTC that `FLATMUL_NVRTC_DIR` lists, and each generation that it knows. They take minutes, and so
/// run only under `--ignored`.
fn disassemblies() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (folder, capability) in Folders::of_machine().named.iter().flat_map(|f| DISASSEMBLED.map(|c| (f, c)))
    {
        let alone = Folders { named: vec![folder.clone()], usual: Vec::new() };
        let Ok(compiler) = Compiler::new(&alone, capability, 13) else { continue };
        let (major, minor) = compiler.version();
        let run = move || {
            let judge = |compiled: &Compiled| {
                let mut complaints = disassembly::unsound_instructions(&compiled.code)?;
                if (major, minor) == TUNED_FOR {
                    complaints.extend(compile::slowness(compiled));
                }
                Ok(complaints)
            };
            none_of(compile::complaints(&compiler, &*backend(capability, None)?, true, judge)?)
        };
        let name = format!("disassembly_nvrtc_{major}_{minor}_sm_{capability}");
        trials.push(Trial::test(name, run).with_ignored_flag(true));
    }
    trials
}

/// The failures of a run of the harness.
fn failures(backend: Arc<dyn Backend>, filter: &str, depth: Depth) -> Result<Vec<String>, Failed> {
    let options = Options { filter: filter.into(), depth };
    let report = check::run(&inspect::device(DeviceId::Cuda(0), backend), &options, &|_, _| ())?;
    Ok(report.failures().cloned().collect())
}

fn catches(capability: u32, filter: &str, depth: Depth, edit: [&'static str; 2]) -> Result<(), Failed> {
    let failures = failures(backend(capability, Some(edit))?, filter, depth)?;
    let caught = !failures.is_empty() && !failures.iter().any(|failure| failure.starts_with("compile"));
    if caught { Ok(()) } else { Err(format!("the fault went unseen: {failures:?}").into()) }
}

fn main() {
    let no_twin = skips("twin", twin::has_compiler());
    let mut trials = Vec::new();
    for capability in CAPABILITIES {
        let trial = Trial::test(format!("nvrtc_sm_{capability}"), move || compile(capability));
        trials.push(trial.with_ignored_flag(skips("nvrtc", compiler(capability).is_ok())));
    }
    trials.extend(disassemblies());
    let run = || Ok(disassembly::finds_descriptors_that_nothing_writes()?);
    trials.push(Trial::test("finds_descriptors_that_nothing_writes", run));
    let run = || Ok(search::takes_the_newest_nvrtc_that_fits()?);
    trials.push(Trial::test("takes_the_newest_nvrtc_that_fits", run).with_ignored_flag(no_twin));
    let run = || Ok(replay::waits_for_a_call_of_several_launches(twin(80, None)?)?);
    trials.push(Trial::test("a_replay_waits_for_a_call_of_several_launches", run).with_ignored_flag(no_twin));
    // An sm_120 runs the kernels of an sm_80, in less shared memory.
    // Hopper's matmul is one source for all heights of tile, and two of the sixteen keep this to a minute.
    let hopper = "wgmma-m8-,wgmma-m128-,attend-wgmma,chain";
    // The `mma` matmul is one source too. This leaves each width of tile, and four heights.
    let others = "!mma-m24- !mma-m40- !mma-m48- !mma-m56- !mma-m16-n32 !mma-m32-n64 !mma-m32-n128 !mma-m32-n256 !mma-m64-n64";
    for (capability, filter) in [(120, others), (90, hopper)] {
        let run = move || none_of(failures(backend(capability, None)?, filter, Depth::Light)?);
        trials.push(Trial::test(format!("twin_sm_{capability}"), run).with_ignored_flag(no_twin));
    }
    let run = || none_of(failures(backend(120, None)?, "mma-m", Depth::Light)?);
    trials.push(Trial::test("twin_every_mma_tile", run).with_ignored_flag(true));
    for (name, depth, is_ignored) in
        [("twin_bands", Depth::Light, no_twin), ("twin_bands_pairwise", Depth::Pairwise, true)]
    {
        let run = move || none_of(failures(backend(90, None)?, "band-", depth)?);
        trials.push(Trial::test(name, run).with_ignored_flag(is_ignored));
    }
    // Every fusion, with tiles of three heights.
    let fusing = "fused wgmma-m8-,fused wgmma-m24-,fused wgmma-m128-";
    let run = || none_of(failures(backend(90, None)?, fusing, Depth::Pairwise)?);
    trials.push(Trial::test("twin_fused_pairwise", run).with_ignored_flag(true));
    // Every shape of the recurrent operations, and of the Hadamard transform.
    let run = || none_of(failures(backend(90, None)?, "recurrent,hadamard", Depth::Pairwise)?);
    trials.push(Trial::test("twin_recurrent", run).with_ignored_flag(true));
    let run =
        || catches(90, "recurrent delta", Depth::Light, ["if (first + i == after) wait", "if (false) wait"]);
    trials
        .push(Trial::test("twin_catches_a_state_that_a_replay_leaves_unstored", run).with_ignored_flag(true));
    // Each decoder of other tools' formats, and act-order.
    let run = || none_of(failures(backend(90, None)?, "matmul-decoders,matmul-order", Depth::Pairwise)?);
    trials.push(Trial::test("twin_decoders", run).with_ignored_flag(true));
    // Packed queries with every mask and cache take minutes, and so run only under `--ignored`.
    let run = || none_of(failures(backend(90, None)?, "attention-packed", Depth::Pairwise)?);
    trials.push(Trial::test("twin_packed_pairwise", run).with_ignored_flag(true));
    // A walk that goes on to no second tile must fail the case of many short sequences.
    let run = || {
        let edit = ["if (!uniform(goes_on)) return false;", "return false;"];
        catches(90, "attention-packed q8-split", Depth::Pairwise, edit)
    };
    trials.push(Trial::test("twin_catches_a_walk_of_one_tile", run).with_ignored_flag(true));
    for (name, model, is_ignored) in [
        ("twin_runs_a_model", runner::with_experts as fn(&_) -> _, no_twin),
        ("twin_runs_a_recurrent_model", runner::recurrent, true),
    ] {
        let run = move || {
            let device = inspect::device(DeviceId::Cuda(0), backend(90, None)?);
            Ok(runner::recorded_steps_give_the_bits_of_a_prompt(model, &device)?)
        };
        trials.push(Trial::test(name, run).with_ignored_flag(is_ignored));
    }
    let run = || {
        let device = inspect::device(DeviceId::Cuda(0), backend(90, None)?);
        Ok(runner::recorded_rounds_give_the_bits_of_a_prompt(&device)?)
    };
    trials.push(Trial::test("twin_runs_rounds_of_a_drafter", run).with_ignored_flag(true));
    for (name, capability, filter, edit) in FAULTS {
        let run = move || catches(capability, filter, Depth::Light, edit);
        let skipped = no_twin || SLOW_FAULTS.contains(&name);
        trials.push(Trial::test(format!("twin_catches_{name}"), run).with_ignored_flag(skipped));
    }
    // Each trial uses every core.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit();
}
