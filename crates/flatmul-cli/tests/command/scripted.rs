//! Float checkpoints whose weights a test chooses.

use std::collections::BTreeMap;
use std::fs;

use flatmul::{DType, Format, View, bf16, quantize};
use flatmul_llm::checkpoint::random;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::Shell;

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";
/// The token that ends an answer. The others that we use are bytes.
pub const END: usize = 257;
pub const WIDTH: usize = 64;

pub struct Tensor {
    shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// A small Llama of one block.
pub struct Floats {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
    pub dtype: DType,
}

impl Floats {
    /// Random weights, for a config with these changes.
    pub fn random(changes: Value) -> Self {
        let (folder, mut config) = (tempfile::tempdir().unwrap(), random::preset("tiny").unwrap());
        for changes in
            [json!({ "hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 1 }), changes]
        {
            config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        }
        random::write(folder.path(), &config, 0, |_| None).unwrap();
        let bytes = fs::read(folder.path().join("model.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
            let values = view.data().as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).into());
            (name, Tensor { shape: view.shape().to_vec(), values: values.collect() })
        });
        Self { config, tensors: tensors.collect(), dtype: DType::BF16 }
    }

    /// A model in which each token of `chain` leads to the next, by a weight of `strength` in the head.
    pub fn scripted(chain: &[usize], strength: f32) -> Self {
        let mut model = Self::random(json!({}));
        for (name, tensor) in &mut model.tensors {
            tensor.values.fill(if name.contains("norm") { 1.0 } else { 0.0 });
        }
        for (place, pair) in chain.windows(2).enumerate() {
            model.values(EMBEDDING)[pair[0] * WIDTH + place] = 1.0;
            model.values(HEAD)[pair[1] * WIDTH + place] = strength;
        }
        model
    }

    pub fn values(&mut self, name: &str) -> &mut Vec<f32> {
        &mut self.tensors.get_mut(name).unwrap().values
    }

    /// Saves it in place of the shell's `model`, whose tokenizer stays.
    pub fn save(&self, shell: &Shell) {
        let bytes = self.tensors.values().map(|Tensor { values, .. }| {
            let row = View::from_slice(values, &[1, values.len()]).unwrap();
            quantize(row, Format::dense(self.dtype).unwrap()).unwrap().codes().bytes().unwrap().into_owned()
        });
        let dtype = match self.dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            _ => Dtype::BF16,
        };
        let (bytes, folder) = (Vec::from_iter(bytes), shell.0.path().join("model"));
        let views = self.tensors.iter().zip(&bytes).map(|((name, tensor), bytes)| {
            (name, TensorView::new(dtype, tensor.shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
    }
}
