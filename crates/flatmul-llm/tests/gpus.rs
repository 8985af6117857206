//! The runner on each kind of GPU, with a seeded random checkpoint. It needs no file and no network.
//!
//! Without a device the tests are reported as ignored, unless `FLATMUL_REQUIRE` names it: `cuda` or `wgpu`. The wgpu
//! device is often a software one, so there the long ones run only under `--ignored`.

mod common;

use common::answers::assert_draft_changes_no_bit;
use common::architectures::{feeds_batches_and_drafts_change_no_bit, logits_are_those_of_transformers};
use common::batches::{Truth, requests};
use common::bonsai::gguf_has_the_logits_of_the_mlx_files;
use common::draft_heads;
use common::gguf::Gguf;
use common::overflow::a_rejected_draft_token_may_overflow;
use common::{assert_close, assert_same_bits, cpu, load, logits, tiny, tokens};
use flatmul::{Device, DeviceId, Precision};
use flatmul_llm::{Checkpoint, Draft};
use libtest_mimic::{Arguments, Trial};

const FORMAT: &str = "affine4-g64";

/// Of drafts. The wgpu device is often a software one, which is slow.
fn lengths(gpu: &Device) -> &'static [Option<usize>] {
    if gpu.id() == DeviceId::Wgpu { &[Some(3)] } else { &[Some(3), Some(15), None] }
}

/// Compares with the CPU at `exact`.
fn logits_agree(gpu: &Device, precision: Precision, bound: f64) {
    let (checkpoint, tokens) = (tiny(), tokens(160));
    let truth = logits(&load(&checkpoint, &cpu(1), FORMAT, Precision::Exact), &tokens, 40);
    let model = load(&checkpoint, gpu, FORMAT, precision);
    let ours = logits(&model, &tokens, 40);
    println!(
        "{precision}: off by at most {:.2e}",
        assert_close(&ours, &truth, bound, "the GPU against the CPU")
    );
    assert_same_bits(&logits(&model, &tokens, 1), &ours, "one token at a time");
}

fn exact_logits_agree_with_the_cpu(gpu: &Device) {
    logits_agree(gpu, Precision::Exact, common::F32_BOUND);
}

fn high_logits_agree_with_the_cpu(gpu: &Device) {
    logits_agree(gpu, Precision::High, common::BF16_BOUND);
}

fn a_gguf_agrees_with_the_cpu(gpu: &Device) {
    let (mut gguf, file) =
        (Gguf::of("llama", &tiny()), tempfile::NamedTempFile::with_suffix(".gguf").unwrap());
    gguf.tensors
        .values_mut()
        .filter(|tensor| tensor.shape.len() == 2)
        .for_each(|tensor| drop(tensor.quantize()));
    std::fs::write(&file, gguf.bytes().0).unwrap();
    let (checkpoint, tokens) = (Checkpoint::open(file.path()).unwrap(), tokens(24));
    let truth = logits(&load(&checkpoint, &cpu(1), FORMAT, Precision::Exact), &tokens, 24);
    let model = load(&checkpoint, gpu, FORMAT, Precision::High);
    let ours = logits(&model, &tokens, 24);
    assert_close(&ours, &truth, common::BF16_BOUND, "the GPU against the CPU");
    assert_same_bits(&logits(&model, &tokens, 1), &ours, "one token at a time");
}

fn an_ngram_draft_changes_no_bit(gpu: &Device) {
    assert_draft_changes_no_bit(&load(&tiny(), gpu, FORMAT, Precision::High), Draft::Ngram, lengths(gpu));
}

fn a_draft_at_another_bit_width_changes_no_bit(gpu: &Device) {
    let [model, draft] = [FORMAT, "affine8-g64"].map(|format| load(&tiny(), gpu, format, Precision::High));
    assert_draft_changes_no_bit(&model, Draft::Model(&draft), lengths(gpu));
}

fn forty_requests_get_what_each_gets_alone(gpu: &Device) {
    let [model, draft] = [FORMAT, "affine8-g64"].map(|format| load(&tiny(), gpu, format, Precision::High));
    Truth::new(&model, &[], requests(40, 300, 40)).check_every_way(&draft);
}

fn draft_heads_give_their_makers_guesses(gpu: &Device) {
    draft_heads::guesses_are_their_makers(gpu);
}

fn draft_heads_change_no_bit(gpu: &Device) {
    draft_heads::any_count_of_accepted_tokens_leaves_no_trace(gpu);
    draft_heads::a_round_accepts_any_count_on_the_device(gpu);
    draft_heads::answers_are_those_of_plain_decoding(gpu);
}

fn main() -> std::process::ExitCode {
    let (required, mut trials) = (std::env::var("FLATMUL_REQUIRE").unwrap_or_default(), Vec::new());
    for (name, id) in [("cuda", DeviceId::Cuda(0)), ("wgpu", DeviceId::Wgpu)] {
        let device = Device::open(id);
        let ignored = !required.contains(name) && device.is_err();
        macro_rules! add {
            ($ignored:expr; $($test:ident),*) => {$(
                let own = device.clone();
                let trial = Trial::test(format!("{name}::{}", stringify!($test)), move || {
                    $test(&own?);
                    Ok(())
                });
                trials.push(trial.with_ignored_flag($ignored));
            )*};
        }
        add!(
            ignored;
            exact_logits_agree_with_the_cpu,
            high_logits_agree_with_the_cpu,
            a_draft_at_another_bit_width_changes_no_bit,
            a_rejected_draft_token_may_overflow
        );
        add!(
            ignored || id == DeviceId::Wgpu;
            an_ngram_draft_changes_no_bit,
            forty_requests_get_what_each_gets_alone,
            logits_are_those_of_transformers,
            feeds_batches_and_drafts_change_no_bit,
            draft_heads_give_their_makers_guesses,
            draft_heads_change_no_bit,
            a_gguf_agrees_with_the_cpu,
            gguf_has_the_logits_of_the_mlx_files
        );
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
