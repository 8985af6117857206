//! A writer of GGUF files, after ggml's description of the format.

use std::collections::BTreeMap;

use flatmul::{bf16, f16};
use flatmul_llm::Checkpoint;
use flatmul_llm::checkpoint::Matrix;
use serde_json::{Value, json};

pub struct Tensor {
    pub kind: u32,
    pub shape: Vec<u64>,
    pub bytes: Vec<u8>,
}

pub struct Gguf {
    pub settings: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

const RENAMED: [(&str, &str); 18] = [
    ("model.layers", "blk"),
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.", "attn_"),
    ("mlp.switch_mlp.gate_proj", "ffn_gate_exps"),
    ("mlp.switch_mlp.up_proj", "ffn_up_exps"),
    ("mlp.switch_mlp.down_proj", "ffn_down_exps"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
];

/// GGUF's name for a tensor of transformers'.
pub fn renamed(name: String) -> String {
    RENAMED.iter().fold(name, |name, (from, to)| name.replace(from, to))
}

impl Tensor {
    pub fn floats(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        let bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self { kind: 0, shape: shape.iter().map(|&size| size as u64).collect(), bytes }
    }

    /// Turns f32 into Q8_0 with a scale of 1/128, and gives the floats that the blocks stand for.
    pub fn quantize(&mut self) -> Self {
        let values = self.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let codes = Vec::from_iter(values.map(|value| (value * 128.0).round() as i8));
        let scale = f16::from_f32(1.0 / 128.0).to_le_bytes();
        self.bytes = codes
            .chunks(32)
            .flat_map(|block| scale.into_iter().chain(block.iter().map(|&code| code as u8)))
            .collect();
        self.kind = 8;
        Self {
            shape: self.shape.clone(),
            ..Self::floats(&[], codes.iter().map(|&code| f32::from(code) / 128.0))
        }
    }
}

impl Gguf {
    /// The tensors of a bf16 checkpoint as f32, in their order of rows, with a tokenizer of a few letters.
    pub fn of(architecture: &str, checkpoint: &Checkpoint) -> Self {
        let (config, mut tensors) = (checkpoint.config(), BTreeMap::new());
        let mut add = |name: String, shape: &[usize], views: Vec<flatmul::View>| {
            let values = views.iter().flat_map(|view| view.to_vec::<bf16>().unwrap()).map(f32::from);
            tensors.insert(renamed(name), Tensor::floats(shape, values));
        };
        for vector in config.vectors() {
            add(vector.name.clone(), &vector.shape, vec![checkpoint.vector(&vector).unwrap()]);
        }
        for layer in config.layers().filter(|layer| layer.path != "lm_head" || !checkpoint.is_tied()) {
            let floats = checkpoint.matrices(&layer).unwrap().into_iter().map(|matrix| match matrix {
                Matrix::Float(view) => view,
                _ => panic!("a float checkpoint"),
            });
            let shape = Vec::from_iter(layer.experts.into_iter().chain(layer.shape));
            add(format!("{}.weight", layer.path), &shape, floats.collect());
            if let Some(bias) = checkpoint.bias(&layer).unwrap() {
                add(format!("{}.bias", layer.path), &layer.shape[..1], vec![bias]);
            }
        }
        let mut settings = json!({
            "general.architecture": architecture,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": ["<s>", "<|im_end|>", "a", "b", "Ġ", "1", "ab", "Ġab", "11", "<tool>", "<", "s", ">"],
            "tokenizer.ggml.token_type": [3, 3, 1, 1, 1, 1, 1, 1, 1, 4, 1, 1, 1],
            "tokenizer.ggml.merges": ["a b", "Ġ ab", "1 1"],
            "tokenizer.ggml.bos_token_id": 0,
            "tokenizer.chat_template": "{{ bos_token }}{{ messages[-1].content }}",
        });
        let attention = config.blocks[0].attention().unwrap();
        let own = json!({
            "block_count": config.blocks.len(), "context_length": config.context, "embedding_length": config.hidden,
            "feed_forward_length": config.blocks[0].mlp.unwrap_or(0), "attention.head_count": attention.heads,
            "attention.head_count_kv": attention.kv_heads, "attention.key_length": attention.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e5, "rope.dimension_count": attention.head_size,
        });
        for (key, value) in own.as_object().unwrap() {
            settings[format!("{architecture}.{key}")] = value.clone();
        }
        Self { settings, tensors }
    }

    /// The file, and the length of its header.
    pub fn bytes(&self) -> (Vec<u8>, usize) {
        let settings =
            Vec::from_iter(self.settings.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()));
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        file.extend(
            [self.tensors.len(), settings.len()].map(|count| (count as u64).to_le_bytes()).as_flattened(),
        );
        for (key, value) in settings {
            let (kind, bytes) = encode(value);
            file.extend([encode(&json!(key)).1, kind.to_le_bytes().into(), bytes].concat());
        }
        let (alignment, mut data) =
            (self.settings["general.alignment"].as_u64().unwrap_or(32) as usize, Vec::new());
        for (name, tensor) in &self.tensors {
            file.extend(encode(&json!(name)).1);
            file.extend((tensor.shape.len() as u32).to_le_bytes());
            file.extend(tensor.shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            file.extend(tensor.kind.to_le_bytes());
            file.extend((data.len() as u64).to_le_bytes());
            data.extend(&tensor.bytes);
            data.resize(data.len().next_multiple_of(alignment), 0);
        }
        let header = file.len();
        file.resize(header.next_multiple_of(alignment), 0);
        file.extend(data);
        (file, header)
    }
}

/// A value's type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(truth) => (7, vec![u8::from(*truth)]),
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(values) => {
            let kind = values.first().map_or(8, |first| encode(first).0);
            let head = [&kind.to_le_bytes()[..], &(values.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(values.iter().flat_map(|value| encode(value).1)).collect())
        }
        _ => match value.as_i64() {
            Some(number) => (5, (number as i32).to_le_bytes().into()),
            None => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}
