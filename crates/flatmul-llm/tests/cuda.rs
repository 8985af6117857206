//! The runner on a CUDA device, with a seeded random checkpoint. It needs no file and no network.
//!
//! Without a device the tests are reported as ignored, unless `FLATMUL_REQUIRE` contains `cuda`.

mod common;

use common::{assert_close, assert_draft_changes_no_bit, assert_same_bits, cpu, load, logits, tiny, tokens};
use flatmul::{Device, DeviceId, Precision};
use flatmul_llm::Draft;
use libtest_mimic::{Arguments, Trial};

const FORMAT: &str = "affine4-g64";
const LENGTHS: [Option<usize>; 3] = [Some(3), Some(15), None];

/// Compares with the CPU at `exact`.
fn logits_agree(cuda: &Device, precision: Precision, bound: f64) {
    let (checkpoint, tokens) = (tiny(), tokens(160));
    let truth = logits(&load(&checkpoint, &cpu(1), FORMAT, Precision::Exact), &tokens, 40);
    let model = load(&checkpoint, cuda, FORMAT, precision);
    let ours = logits(&model, &tokens, 40);
    println!(
        "{precision}: off by at most {:.2e}",
        assert_close(&ours, &truth, bound, "CUDA against the CPU")
    );
    assert_same_bits(&logits(&model, &tokens, 1), &ours, "one token at a time");
}

fn exact_logits_agree_with_the_cpu(cuda: &Device) {
    logits_agree(cuda, Precision::Exact, common::F32_BOUND);
}

fn high_logits_agree_with_the_cpu(cuda: &Device) {
    logits_agree(cuda, Precision::High, common::BF16_BOUND);
}

fn an_ngram_draft_changes_no_bit(cuda: &Device) {
    assert_draft_changes_no_bit(&load(&tiny(), cuda, FORMAT, Precision::High), Draft::Ngram, &LENGTHS);
}

fn a_draft_at_another_bit_width_changes_no_bit(cuda: &Device) {
    let [model, draft] = [FORMAT, "affine8-g64"].map(|format| load(&tiny(), cuda, format, Precision::High));
    assert_draft_changes_no_bit(&model, Draft::Model(&draft), &LENGTHS);
}

fn main() -> std::process::ExitCode {
    let required = std::env::var("FLATMUL_REQUIRE").is_ok_and(|list| list.contains("cuda"));
    let ignored = !required && Device::open(DeviceId::Cuda(0)).is_err();
    macro_rules! trials {
        ($($test:ident),*) => {
            vec![$(Trial::test(stringify!($test), || {
                $test(&Device::open(DeviceId::Cuda(0))?);
                Ok(())
            }).with_ignored_flag(ignored)),*]
        };
    }
    let trials = trials![
        exact_logits_agree_with_the_cpu,
        high_logits_agree_with_the_cpu,
        an_ngram_draft_changes_no_bit,
        a_draft_at_another_bit_width_changes_no_bit
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
