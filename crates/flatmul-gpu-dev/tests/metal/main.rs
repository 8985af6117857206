//! The native Metal kernels without a Mac: run by the host twin, checked by Clang, and priced for each chip.

mod devices;
mod faults;
#[path = "../fibers/mod.rs"]
mod fibers;
mod ladder;
mod planner;
mod products;
mod rules;
mod runner;
mod twin;

use flatmul_harness::check::Depth;
use flatmul_harness::skips;
use flatmul_wgpu::Adapter;
use libtest_mimic::{Arguments, Failed, Trial};

use self::twin::HostTwin;

type Outcome = Result<(), Failed>;

macro_rules! trials {
    ($($module:ident::$test:ident),* $(,)?) => {
        Vec::from([$(Trial::test(concat!(stringify!($module), "::", stringify!($test)), $module::$test)),*])
    };
}

/// The whole harness, or what `FLATMUL_TWIN_FILTER` keeps of it, at the depth that `FLATMUL_TWIN_DEPTH` names.
fn harness(chip: &str) -> Outcome {
    let depth = match std::env::var("FLATMUL_TWIN_DEPTH").unwrap_or_default().as_str() {
        "" | "light" => Depth::Light,
        "pairwise" => Depth::Pairwise,
        // The whole cross has some 100,000 variants for each kernel, and sizes that fill a GPU.
        "full" => Depth::Thorough,
        other => {
            return Err(format!("FLATMUL_TWIN_DEPTH is `{other}`; expected light, pairwise or full").into());
        }
    };
    let filter = std::env::var("FLATMUL_TWIN_FILTER").unwrap_or_default();
    devices::passes(&devices::open(devices::unchecked(chip, HostTwin::default())?)?, &filter, depth)
}

fn main() -> std::process::ExitCode {
    let no_compiler = skips("twin", twin::has_compiler());
    let no_twin = no_compiler || skips("wgpu", Adapter::best().is_ok());
    let no_clang = skips("clang", twin::clang().is_some());
    let described = trials![
        planner::products_are_flat_on_every_chip,
        planner::attention_is_flat_on_every_chip,
        planner::one_engine_takes_a_problem_at_every_size,
        planner::every_format_has_native_kernels,
    ];
    let with_clang =
        trials![rules::clang_accepts_every_kind_of_program, rules::clang_finds_mixed_address_spaces];
    let with_compiler = trials![rules::the_twin_enforces_apples_rules];
    let quick = trials![
        ladder::a_faithful_device_keeps_its_best_engine,
        products::up_to_16_rows_read_each_weight_once
    ];
    // These take minutes together. `.ci/metal` runs those without `rarer` in their names.
    let mut slow = trials![
        ladder::wrong_tensors_give_way_to_matrices,
        ladder::refused_tensors_give_way_to_matrices,
        ladder::tensors_whose_bits_follow_the_row_give_way,
        ladder::an_unknown_layout_gives_way,
        ladder::wrong_attention_leaves_products_on_tensors,
        ladder::matrices_with_other_bits_rule_out_the_scalar_kernel,
        ladder::a_wrong_format_alone_gives_way,
        ladder::wgsl_takes_over_when_all_is_wrong,
        ladder::rarer_sound_kernels_pass_their_checks,
        ladder::rarer_the_harness_passes_a_rung_down,
        products::inputs_may_share_a_buffer,
        products::weights_and_rows_may_exceed_a_binding,
        products::a_product_with_an_epilogue_or_experts_is_one_dispatch,
        runner::a_model_answers_as_on_the_cpu_with_and_without_a_draft,
    ];
    slow.extend(faults::trials());
    slow.extend(["m5", "m4"].map(|chip| Trial::test(format!("harness::{chip}"), move || harness(chip))));

    let groups = [
        (described, false),
        (with_clang, no_clang),
        (with_compiler, no_compiler),
        (quick, no_twin),
        (slow, true),
    ];
    let flagged = |(trials, ignored): (Vec<Trial>, bool)| {
        trials.into_iter().map(move |own| own.with_ignored_flag(ignored))
    };
    libtest_mimic::run(&Arguments::from_args(), groups.into_iter().flat_map(flagged).collect()).exit_code()
}
