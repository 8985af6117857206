//! An f16 model in which one token overflows, and a draft that proposes nothing else.

use std::fs;

use flatmul::{DType, Device, bf16};
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Checkpoint, Draft, Engine, LoadOptions, Model, Request, Sampling};
use safetensors::SafeTensors;
use serde_json::json;

use super::answers::{answer_all, assert_same_answer, generate, request, settings};
use super::{SEED, config};

/// The tiny model in f16. `edit` is given a tensor's name and a weight's row and column, and may replace that weight.
fn edited(device: &Device, edit: impl Fn(&str, usize, usize) -> Option<f32>) -> Model {
    let folder = tempfile::tempdir().unwrap();
    random::write(folder.path(), &config(json!({})), SEED, |_| None).unwrap();
    let file = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    for (name, tensor) in metadata.tensors() {
        let ((start, end), columns) = (tensor.data_offsets, *tensor.shape.last().unwrap());
        for (index, weight) in bytes[8 + header..][start..end].chunks_mut(2).enumerate() {
            if let Some(value) = edit(&name, index / columns, index % columns) {
                weight.copy_from_slice(&bf16::from_f32(value).to_le_bytes());
            }
        }
    }
    fs::write(&file, bytes).unwrap();
    let (format, dtype) = (Some("bf16".parse().unwrap()), Some(DType::F16));
    let options = LoadOptions { format, dtype, ..LoadOptions::default() };
    Model::load(&Checkpoint::open(folder.path()).unwrap(), device, options).unwrap()
}

pub fn a_rejected_draft_token_may_overflow(device: &Device) {
    // Only token 0 has anything in channel 0, which makes its first value infinite. The model never picks it.
    let model = edited(device, |name, row, column| match name {
        "model.embed_tokens.weight" if row == 0 || column == 0 => Some(f32::from(row == column)),
        "model.layers.0.self_attn.v_proj.weight" if (row, column) == (0, 0) => Some(16384.0),
        "lm_head.weight" if row == 0 => Some(0.0),
        _ => None,
    });
    // The request that overflows fails alone, and the next one gets its pages.
    let (sound, mut batch) = (Request { max_tokens: 6, ..request(Sampling::GREEDY) }, settings(None, None));
    batch.limits.sequences = 2;
    let requests = [Request { prompt: vec![5, 0], ..sound.clone() }, sound.clone(), sound.clone()];
    let answers = answer_all(&mut Engine::new(&model, batch).unwrap(), &requests);
    let error = answers[0].end.unwrap().expect_err("token 0 does not overflow");
    assert!(error.to_string().contains("position 2 are not finite"), "{error}");

    // Among equal logits the first token wins.
    let draft = edited(device, |name, _, _| (name == "lm_head.weight").then_some(0.0));
    let drafted = generate(&model, settings(Some(Draft::Model(&draft)), Some(3)), sound);
    answers[1..].iter().for_each(|plain| assert_same_answer(&drafted, plain, "with an overflowing draft"));
    assert!(drafted.tokens.len() == 6 && drafted.drafted > 0 && drafted.accepted == 0);
}
