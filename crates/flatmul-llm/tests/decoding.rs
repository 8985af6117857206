//! Plain and speculative decoding on the CPU.

mod common;

use common::{SEED, assert_draft_changes_no_bit, assert_same_answer, config, cpu, generate, load};
use common::{logits, samplings, settings, tiny, tokens};
use flatmul::Precision;
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Draft, LoadOptions, MAX_DRAFT_TOKENS, Model, Sampling, Settings};
use serde_json::{Value, json};

const LENGTHS: [Option<usize>; 5] = [Some(1), Some(3), Some(15), Some(MAX_DRAFT_TOKENS), None];

fn model(changes: Value) -> Model {
    load(&random::checkpoint(&config(changes), SEED).unwrap(), &cpu(1), "affine4-g64", Precision::High)
}

#[test]
fn greedy_decoding_takes_the_likeliest_token_and_reports_its_logprob() {
    let model = model(json!({}));
    let answer = generate(&model, None, settings(Sampling::GREEDY, None));
    assert_eq!(answer.tokens().len(), 120);
    let rows = logits(&model, &[&tokens(40), answer.tokens()].concat(), 64);
    for ((row, &token), &logprob) in rows[39..].iter().zip(answer.tokens()).zip(answer.logprobs()) {
        assert!(row.iter().all(|&logit| logit <= row[token as usize]));
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        assert!((f64::from(row[token as usize]) - total.ln() - f64::from(logprob)).abs() < 1e-6);
    }
}

#[test]
fn the_seed_decides_a_sampled_answer() {
    let model = model(json!({}));
    let [a, b, c] =
        [1, 1, 2].map(|seed| generate(&model, None, settings(Sampling::new(1.0, 1.0, seed).unwrap(), None)));
    assert_same_answer(&a, &b, "one seed");
    assert_ne!(a.tokens(), c.tokens());
}

#[test]
fn an_ngram_draft_changes_no_bit() {
    assert_draft_changes_no_bit(&model(json!({})), Draft::Ngram, &LENGTHS);
}

#[test]
fn a_draft_at_another_bit_width_changes_no_bit() {
    for precision in [Precision::Exact, Precision::High, Precision::Fast] {
        let [model, draft] =
            ["affine4-g64", "affine8-g64"].map(|format| load(&tiny(), &cpu(1), format, precision));
        assert_draft_changes_no_bit(&model, Draft::Model(&draft), &[Some(3), Some(15), None]);
    }
}

#[test]
fn a_rejected_draft_token_may_overflow() {
    common::overflow::a_rejected_draft_token_may_overflow(&cpu(1));
}

#[test]
fn a_quantized_cache_keeps_the_promise_and_loses_little() {
    let with = |kv_bits| Model::load(&tiny(), &cpu(2), LoadOptions { kv_bits, ..LoadOptions::default() });
    let truth = logits(&with(None).unwrap(), &tokens(60), 60);
    // Rounding to 8 bits is about as coarse as to bf16, and to 4 bits 17 times coarser.
    for (bits, bound) in [(8, common::BF16_BOUND), (4, 17.0 * common::BF16_BOUND)] {
        let model = with(Some(bits)).unwrap();
        assert!(
            common::assert_close(&logits(&model, &tokens(60), 7), &truth, bound, "a quantized cache") > 0.0
        );
        assert_draft_changes_no_bit(&model, Draft::Ngram, &[Some(3), None]);
    }
    assert!(with(Some(3)).is_err_and(|error| error.to_string().contains("4 or 8 bits")));
}

/// This holds only if the draft's cache is rolled back right, and if it samples with the model's noise.
#[test]
fn a_model_accepts_every_token_that_it_drafts_itself() {
    let model = model(json!({}));
    for sampling in samplings() {
        let answer = generate(&model, Some(Draft::Model(&model)), settings(sampling, Some(6)));
        // After the first token, 17 steps give 7 each.
        assert_eq!((answer.drafted(), answer.accepted()), (102, 102), "{sampling:?}");
    }
}

#[test]
fn a_draft_may_have_another_vocabulary_size_or_a_shorter_context() {
    let target = model(json!({}));
    let plain = generate(&target, None, settings(Sampling::GREEDY, None));
    for (key, size) in [("vocab_size", 100), ("vocab_size", 999), ("max_position_embeddings", 50)] {
        let draft = model(json!({ key: size }));
        let ours = generate(&target, Some(Draft::Model(&draft)), settings(Sampling::GREEDY, Some(4)));
        assert_same_answer(&ours, &plain, key);
        assert!(ours.drafted() > 0, "{key}");
    }
}

#[test]
fn an_answer_ends_at_a_stop_token_a_limit_or_the_context_even_inside_a_draft() {
    let (model, short) = (model(json!({})), model(json!({ "max_position_embeddings": 45 })));
    let open = settings(samplings()[1], Some(8));
    let whole = generate(&model, None, open);
    let stop_tokens = &whole.tokens()[5..6];
    let stopped = 1 + whole.tokens().iter().position(|token| stop_tokens.contains(token)).unwrap();
    let limited = |max_tokens| (&model, Settings { max_tokens, ..open }, max_tokens);
    let endless = Settings { max_tokens: usize::MAX, ..open };
    let ends = [(&model, Settings { stop_tokens, ..open }, stopped), (&short, endless, 5)];
    for (model, settings, length) in [0, 1, 2, 7].map(limited).into_iter().chain(ends) {
        for draft in [None, Some(Draft::Model(model))] {
            let answer = generate(model, draft, settings);
            assert_eq!(answer.tokens(), &whole.tokens()[..length]);
            assert_eq!(answer.logprobs(), &whole.logprobs()[..length]);
            assert_eq!(answer.is_stopped(), !settings.stop_tokens.is_empty());
        }
    }
}
