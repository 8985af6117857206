//! Each architecture on the CPU.

mod common;

use common::{architectures, cpu};

#[test]
fn logits_are_those_of_transformers() {
    architectures::logits_are_those_of_transformers(&cpu(2));
}

#[test]
fn feeds_batches_and_drafts_change_no_bit() {
    architectures::feeds_batches_and_drafts_change_no_bit(&cpu(2));
}
