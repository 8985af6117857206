//! Each architecture against transformers, whose logits tools/compare_transformers.py has put in architectures.jsonl.

use std::collections::BTreeMap;

use flatmul::{Device, Precision};
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Checkpoint, Draft};
use serde::Deserialize;
use serde_json::Value;

use super::batches::{Truth, requests};
use super::{SEED, assert_close, assert_same_bits, config, load, logits, tokens};

#[derive(Deserialize)]
struct Case {
    name: String,
    /// What differs from the tiny model's.
    config: Value,
    /// The block of its rotations, if it is packed as Bonsai 2 is. Its logits are then mlx-lm's.
    rotated: Option<usize>,
    /// At some positions, the first logits.
    logits: BTreeMap<usize, Vec<f32>>,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        include_str!("../architectures.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
    }

    fn checkpoint(&self) -> Checkpoint {
        let config = config(self.config.clone());
        let config = self.rotated.map_or(config.clone(), |block| random::rotated(config, block).unwrap());
        random::checkpoint(&config, SEED).unwrap()
    }
}

fn cases() -> impl Iterator<Item = (Checkpoint, Case)> {
    Case::all().map(|case| (case.checkpoint(), case))
}

pub fn checkpoint(name: &str) -> Checkpoint {
    Case::all().find(|case| case.name == name).expect("a case of this name").checkpoint()
}

pub fn logits_are_those_of_transformers(device: &Device) {
    for (checkpoint, case) in cases() {
        assert!(!case.logits.is_empty(), "{}", case.name);
        assert_eq!(checkpoint.is_quantized(), case.rotated.is_some(), "{}", case.name);
        let all = logits(&load(&checkpoint, device, "bf16", Precision::Exact), &tokens(48), 20);
        let (ours, theirs): (Vec<_>, Vec<_>) =
            case.logits.into_iter().map(|(position, row)| (all[position][..row.len()].to_vec(), row)).unzip();
        assert_close(&ours, &theirs, 1e-3, &case.name);
    }
}

pub fn feeds_batches_and_drafts_change_no_bit(device: &Device) {
    for (checkpoint, Case { name, .. }) in cases() {
        println!("{name}");
        let [model, draft] =
            ["affine4-g64", "affine5-g32"].map(|format| load(&checkpoint, device, format, Precision::High));
        assert_same_bits(&logits(&model, &tokens(40), 40), &logits(&model, &tokens(40), 1), &name);
        let made = Truth::new(&model, &[], requests(4, 40, 20)).check(
            3,
            Some((Draft::Model(&draft), Some(4))),
            false,
        );
        assert!(made.accepted > 0, "{name}");
    }
}
