//! A small Bonsai 2 as a GGUF file, in the layout that Prism's converter gives it.

use std::collections::BTreeMap;

use flatmul::{DType, Device, Format, Precision, View, f16, quantize};
use flatmul_llm::Checkpoint;
use flatmul_llm::checkpoint::{Matrix, random};
use serde_json::json;

use super::gguf::{Gguf, Tensor, renamed};
use super::{F32_BOUND, SEED, assert_close, assert_same_bits, config, load, logits, tokens};

/// ggml's numbers for the two types of block.
pub const PQ2_0: u32 = 142;
const PTQ1_0: u32 = 143;

const BLOCK: usize = 128;
const KEY_HEADS: usize = 2;
const VALUE_HEADS: usize = 6;
const KEY_SIZE: usize = 32;
const VALUE_SIZE: usize = 64;

const RENAMED: [(&str, &str); 11] = [
    ("language_model.", ""),
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.out_proj", "ssm_out"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
];

pub fn checkpoint(is_tied: bool) -> Checkpoint {
    let changes = json!({
        "model_type": "qwen3_5", "num_hidden_layers": 2, "full_attention_interval": 2, "hidden_size": 256,
        "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "linear_num_key_heads": KEY_HEADS, "linear_num_value_heads": VALUE_HEADS, "linear_key_head_dim": KEY_SIZE,
        "linear_value_head_dim": VALUE_SIZE, "rope_theta": 5e5, "tie_word_embeddings": is_tied,
    });
    random::checkpoint(&random::rotated(config(changes), BLOCK).unwrap(), SEED).unwrap()
}

fn floats(view: View<'_>) -> Vec<f32> {
    let row = view.reshape(&[1, view.shape().iter().product()]);
    quantize(row.unwrap_or(view), Format::dense(DType::F32).unwrap()).unwrap().codes().to_vec().unwrap()
}

/// Reorders the rows that belong to value heads, so that head `h` has key head `h % KEY_HEADS`.
fn tile(name: &str, values: &mut [f32], rows: usize) {
    let first = match name.split('.').nth(2) {
        Some("attn_qkv" | "ssm_conv1d") => 2 * KEY_HEADS * KEY_SIZE * (values.len() / rows),
        Some("attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt") => 0,
        _ => return,
    };
    let (grouped, size) = (values[first..].to_vec(), (values.len() - first) / VALUE_HEADS);
    for (head, own) in values[first..].chunks_mut(size).enumerate() {
        let source = head % KEY_HEADS * (VALUE_HEADS / KEY_HEADS) + head / KEY_HEADS;
        own.copy_from_slice(&grouped[source * size..][..size]);
    }
}

/// A block of 128 ternary weights.
fn pack(kind: u32, weights: &[f32]) -> Vec<u8> {
    let scale = weights.iter().fold(0.0, |scale, weight| weight.abs().max(scale));
    let codes = Vec::from_iter(weights.iter().map(|weight| (weight / scale + 1.0) as u32));
    let scale = f16::from_f32(scale).to_le_bytes();
    if kind == PQ2_0 {
        let bytes =
            codes.chunks(4).map(|four| four.iter().rev().fold(0, |byte, code| byte << 2 | code) as u8);
        return scale.into_iter().chain(bytes).collect();
    }
    let runs = [(&codes[..80], 16), (&codes[80..120], 8), (&codes[120..], 2)];
    let bytes = runs.into_iter().flat_map(|(codes, length)| {
        (0..length).map(move |byte| {
            let digits = (0..5).map(|place| codes.get(byte + place * length).unwrap_or(&0));
            (digits.fold(0, |number, digit| 3 * number + digit) * 256).div_ceil(243) as u8
        })
    });
    bytes.chain(scale).collect()
}

pub fn as_gguf(checkpoint: &Checkpoint, kind: u32) -> Gguf {
    let (config, mut tensors) = (checkpoint.config(), BTreeMap::new());
    let rename =
        |name: &str| renamed(RENAMED.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to)));
    for vector in config.vectors() {
        let (name, mut values) = (rename(&vector.name), floats(checkpoint.vector(&vector).unwrap()));
        tile(&name, &mut values, vector.shape[0]);
        if name.ends_with("ssm_a") {
            values.iter_mut().for_each(|rate| *rate = -rate.exp());
        }
        tensors.insert(name, Tensor::floats(&vector.shape[..vector.shape.len().min(2)], values));
    }
    let (mut products, mut signs) = (Vec::new(), BTreeMap::new());
    for layer in config.layers().filter(|layer| !(layer.path.ends_with("lm_head") && checkpoint.is_tied())) {
        let name = rename(&format!("{}.weight", layer.path));
        let mut values = match &checkpoint.matrices(&layer).unwrap()[0] {
            Matrix::Float(view) => floats(*view),
            Matrix::Quantized(stored) => stored.dequantize_to(DType::F32).unwrap().codes().to_vec().unwrap(),
            Matrix::Foreign(_) => panic!("a checkpoint in mlx-lm's layout"),
        };
        tile(&name, &mut values, layer.shape[0]);
        let mut tensor = Tensor::floats(&layer.shape, values.iter().copied());
        if let Some((_, own)) = checkpoint.rotation(&layer).unwrap() {
            (tensor.kind, tensor.bytes) =
                (kind, values.chunks(128).flat_map(|block| pack(kind, block)).collect());
            signs.insert(own.len(), Vec::from_iter(own.into_iter().map(|sign| sign as i32)));
            products.extend((name != "token_embd.weight").then(|| name.clone()));
        }
        tensors.insert(name, tensor);
    }
    let settings = json!({
        "general.architecture": "qwen35", "qwen35.block_count": 2, "qwen35.full_attention_interval": 2,
        "qwen35.context_length": config.context, "qwen35.embedding_length": 256, "qwen35.feed_forward_length": 512,
        "qwen35.attention.head_count": 4, "qwen35.attention.head_count_kv": 2, "qwen35.attention.key_length": 64,
        "qwen35.attention.layer_norm_rms_epsilon": 1e-5, "qwen35.rope.freq_base": 5e5, "qwen35.rope.dimension_count": 16,
        "qwen35.ssm.conv_kernel": 4, "qwen35.ssm.state_size": KEY_SIZE, "qwen35.ssm.group_count": KEY_HEADS,
        "qwen35.ssm.time_step_rank": VALUE_HEADS, "qwen35.ssm.inner_size": VALUE_HEADS * VALUE_SIZE,
        "prism.hadamard.version": 1 + u32::from(checkpoint.is_tied()), "prism.hadamard.tied_output": checkpoint.is_tied(),
        "prism.hadamard.transform": "normalized-sylvester-walsh-hadamard", "prism.hadamard.axis": "input-last-dimension",
        "prism.hadamard.block_size": BLOCK, "prism.hadamard.sign_mode": "explicit", "prism.hadamard.gdn_v_grouped": true,
        "prism.hadamard.sign_widths": Vec::from_iter(signs.keys()),
        "prism.hadamard.sign_values": Vec::from_iter(signs.values().flatten()),
        "prism.hadamard.weight_names": products, "prism.hadamard.inverse_weight_names": ["token_embd.weight"],
    });
    Gguf { settings, tensors }
}

pub fn gguf_has_the_logits_of_the_mlx_files(device: &Device) {
    for (kind, is_tied) in [(PQ2_0, false), (PTQ1_0, true)] {
        let (source, file) = (checkpoint(is_tied), tempfile::NamedTempFile::with_suffix(".gguf").unwrap());
        std::fs::write(&file, as_gguf(&source, kind).bytes().0).unwrap();
        let [theirs, ours] = [source, Checkpoint::open(file.path()).unwrap()]
            .map(|own| load(&own, device, "f32", Precision::Exact));
        let (case, whole) = (format!("type {kind}"), logits(&ours, &tokens(8), 8));
        assert_close(&whole, &logits(&theirs, &tokens(8), 8), F32_BOUND, &case);
        assert_same_bits(&logits(&ours, &tokens(8), 1), &whole, &case);
    }
}
