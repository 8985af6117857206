//! The back end on this machine's adapter, and on descriptions of others.

mod adapter;
mod fast_math;
mod limits;
mod metal;
mod planner;

use flatmul_harness::skips;
use flatmul_wgpu::Adapter;
use libtest_mimic::{Arguments, Failed, Trial};

type Outcome = Result<(), Failed>;

macro_rules! trials {
    ($($module:ident::$test:ident),* $(,)?) => {
        [$(Trial::test(concat!(stringify!($module), "::", stringify!($test)), $module::$test)),*]
    };
}

fn main() -> std::process::ExitCode {
    let described = trials![
        planner::costs_on_an_apple_gpu_have_no_inversion_and_no_cliff,
        planner::up_to_128_rows_take_one_tile_on_an_h100,
        planner::all_kernels_that_accept_a_problem_share_one_arithmetic,
        fast_math::chains_and_special_constants_are_found,
        fast_math::no_program_leaves_the_compiler_a_choice,
        metal::products_and_attention_use_simdgroup_matrices,
        metal::norms_reduce_in_simdgroups,
        metal::tests_for_infinity_and_nan_are_hidden_from_the_compiler,
        metal::every_kernel_translates,
        metal::programs_for_matrices_of_16_are_valid,
    ];
    let on_an_adapter = trials![
        adapter::the_harness_passes,
        adapter::the_harness_passes_without_optional_features,
        adapter::the_harness_passes_with_apples_matrices,
        adapter::auto_takes_no_software_adapter,
        adapter::a_passed_self_check_is_remembered,
        adapter::timing_runs_the_calls_once_to_warm_up_and_once_for_each_replay,
        limits::weights_and_rows_may_exceed_a_binding,
        limits::attention_takes_several_passes_but_no_pool_past_a_binding,
        limits::a_failed_allocation_is_an_error,
        limits::a_lost_device_is_an_error,
        limits::foreign_streams_and_addresses_are_refused,
        limits::copies_may_start_and_end_within_a_word,
    ];
    let hardware = Adapter::best().map(|adapter| adapter.hardware);
    let no_adapter = skips("wgpu", hardware.is_ok());
    let no_matrices = skips("wgpu-matrices", hardware.is_ok_and(|hardware| hardware.matrices.is_some()));
    let mut trials = Vec::from(described);
    trials.extend(on_an_adapter.map(|trial| trial.with_ignored_flag(no_adapter)));
    trials.extend(
        trials![adapter::a_faulty_driver_fails_the_self_check]
            .map(|trial| trial.with_ignored_flag(no_matrices)),
    );
    let slow = trials![adapter::the_harness_passes_with_apples_programs];
    trials.extend(slow.map(|trial| trial.with_ignored_flag(true)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
