//! Each architecture and each kind of draft head on the CPU.

mod common;

use common::{architectures, cpu, draft_heads};

#[test]
fn logits_are_those_of_transformers() {
    architectures::logits_are_those_of_transformers(&cpu(2));
}

#[test]
fn feeds_batches_and_drafts_change_no_bit() {
    architectures::feeds_batches_and_drafts_change_no_bit(&cpu(2));
}

#[test]
fn draft_heads_give_their_makers_guesses() {
    draft_heads::guesses_are_their_makers(&cpu(2));
}

#[test]
fn a_round_accepts_any_count_on_the_device() {
    draft_heads::a_round_accepts_any_count_on_the_device(&cpu(1));
}

#[test]
fn any_count_of_accepted_tokens_leaves_no_trace() {
    draft_heads::any_count_of_accepted_tokens_leaves_no_trace(&cpu(1));
}

#[test]
fn with_a_draft_head_answers_are_those_of_plain_decoding() {
    draft_heads::answers_are_those_of_plain_decoding(&cpu(1));
}
