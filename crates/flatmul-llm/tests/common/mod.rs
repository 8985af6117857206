//! What the runner's tests share. Each test program uses a part of it.
#![allow(dead_code)]

pub mod answers;
pub mod architectures;
pub mod batches;
pub mod bonsai;
pub mod draft_heads;
pub mod gguf;
pub mod overflow;
pub mod quantized;

use flatmul::{Device, DeviceId, Precision};
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Bounds, Checkpoint, LoadOptions, Model, Session};
use serde_json::Value;

pub const SEED: u64 = 7;

/// Bounds on the relative error of a row of logits, by the activations' type. A 16-bit value is rounded some twenty
/// times on its way through the tiny model, each time by up to 4e-3 for bf16 and 5e-4 for f16.
pub const F32_BOUND: f64 = 2e-5;
pub const F16_BOUND: f64 = 3e-3;
pub const BF16_BOUND: f64 = 2e-2;

pub fn cpu(threads: usize) -> Device {
    Device::builder(DeviceId::Cpu).threads(threads).open().unwrap()
}

/// The tiny model's config, with `changes` laid over it.
pub fn config(changes: Value) -> Value {
    let mut config = random::preset("tiny").unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

pub fn tiny() -> Checkpoint {
    random::checkpoint(&random::preset("tiny").unwrap(), SEED).unwrap()
}

pub fn load(checkpoint: &Checkpoint, device: &Device, format: &str, precision: Precision) -> Model {
    let (format, precision) = (Some(format.parse().unwrap()), Some(precision));
    Model::load(checkpoint, device, LoadOptions { format, precision, ..LoadOptions::default() }).unwrap()
}

/// Tokens that jump about the tiny vocabulary.
pub fn tokens(count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| (index * index + 31 * index + 5) % 251).collect()
}

/// The logits after each token, from feeds of `rows` tokens.
pub fn logits(model: &Model, tokens: &[u32], rows: usize) -> Vec<Vec<f32>> {
    let mut session = Session::new(model, Bounds { rows, ..Bounds::single(tokens.len(), rows) }).unwrap();
    let mut all = Vec::new();
    for piece in tokens.chunks(rows) {
        session.feed(0, piece, piece.len()).unwrap();
        all.extend((0..piece.len()).map(|row| session.logits(row).unwrap().to_vec()));
    }
    all
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn assert_same_bits(ours: &[Vec<f32>], theirs: &[Vec<f32>], case: &str) {
    assert_eq!(ours.len(), theirs.len(), "{case}");
    let differing = ours.iter().zip(theirs).position(|(ours, theirs)| bits(ours) != bits(theirs));
    assert_eq!(differing, None, "{case}: a row's bits differ");
}

/// Checks each row's relative L2 error, and gives the largest.
pub fn assert_close<T: Copy + Into<f64>>(ours: &[Vec<f32>], truth: &[Vec<T>], bound: f64, case: &str) -> f64 {
    assert_eq!(ours.len(), truth.len(), "{case}");
    let errors = ours.iter().zip(truth).enumerate().map(|(row, (ours, truth))| {
        let gap: f64 = ours.iter().zip(truth).map(|(&a, &b)| (f64::from(a) - b.into()).powi(2)).sum();
        let error = (gap / truth.iter().map(|&b| b.into().powi(2)).sum::<f64>()).sqrt();
        assert!(error < bound, "{case}: row {row} is off by {error:.2e}, and the bound is {bound:.0e}");
        error
    });
    errors.fold(0.0, f64::max)
}
