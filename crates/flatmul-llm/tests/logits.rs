//! The transformer against a plain one in f64, and its bits however a sequence is fed.

mod common;

use common::{BF16_BOUND, F16_BOUND, F32_BOUND, SEED};
use common::{assert_close, assert_same_bits, bits, config, cpu, load, logits, tiny, tokens};
use flatmul::{DType, Format, Precision, View, bf16};
use flatmul_llm::checkpoint::{Layer, Matrix, random};
use flatmul_llm::{Bounds, Checkpoint, LoadOptions, Model, Session};
use serde_json::{Value, json};

fn floats(view: View) -> Vec<f64> {
    view.to_vec::<bf16>().unwrap().into_iter().map(f64::from).collect()
}

/// Llama as its paper has it, for a bf16 checkpoint, with no cache and no rounding.
struct Reference<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Value,
}

impl Reference<'_> {
    fn layer(&self, path: &str) -> Layer {
        self.checkpoint.config().layers().find(|layer| layer.path == path).unwrap()
    }

    fn weights(&self, path: &str) -> Vec<Vec<f64>> {
        let shape = self.layer(path).shape;
        let values = match self.checkpoint.matrices(&self.layer(path)).unwrap().remove(0) {
            // The golden vectors check these formats' values.
            Matrix::Quantized(stored) if !stored.format().is_affine() => {
                let values = stored.dequantize_to(DType::F32).unwrap().codes().to_vec::<f32>().unwrap();
                values.into_iter().map(f64::from).collect()
            }
            Matrix::Float(view) => floats(view),
            Matrix::Foreign(_) => panic!("these checkpoints are mlx-lm's"),
            Matrix::Quantized(stored) => {
                let (width, group) = (stored.format().bits() as usize, stored.format().group_size().unwrap());
                let words = stored.codes().to_vec::<u32>().unwrap();
                let [scales, biases] = [stored.scales(), stored.biases()].map(|view| floats(view.unwrap()));
                let bit = |place: usize| words[place / 32] >> (place % 32) & 1;
                let code = |i: usize| (0..width).map(|j| bit(i * width + j) << j).sum::<u32>();
                let value = |i: usize| f64::from(code(i)) * scales[i / group] + biases[i / group];
                (0..shape[0] * shape[1]).map(value).collect()
            }
        };
        values.chunks(shape[1]).map(<[f64]>::to_vec).collect()
    }

    fn linear(&self, path: &str, x: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let weights = self.weights(path);
        let bias = self.checkpoint.bias(&self.layer(path)).unwrap().map_or(vec![0.0; weights.len()], floats);
        x.iter().map(|x| weights.iter().zip(&bias).map(|(row, bias)| dot(x, row) + bias).collect()).collect()
    }

    fn norm(&self, path: &str, x: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let weight = floats(
            self.checkpoint
                .vector(
                    &self
                        .checkpoint
                        .config()
                        .vectors()
                        .find(|own| own.name == format!("{path}.weight"))
                        .unwrap(),
                )
                .unwrap(),
        );
        let size =
            |x: &[f64]| (dot(x, x) / x.len() as f64 + self.config["rms_norm_eps"].as_f64().unwrap()).sqrt();
        x.iter()
            .map(|x| x.iter().zip(&weight).map(|(value, weight)| value / size(x) * weight).collect())
            .collect()
    }

    fn rope(&self, mut x: Vec<Vec<f64>>) -> Vec<Vec<f64>> {
        let (size, theta) = (
            self.checkpoint.config().blocks[0].attention().unwrap().head_size,
            self.config["rope_theta"].as_f64().unwrap(),
        );
        for (position, row) in x.iter_mut().enumerate() {
            for head in row.chunks_mut(size) {
                for pair in 0..size / 2 {
                    let adjacent = self.config["rope_traditional"] == true;
                    let (a, b) = if adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + size / 2) };
                    let (sin, cos) =
                        (position as f64 / theta.powf(2.0 * pair as f64 / size as f64)).sin_cos();
                    (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
        }
        x
    }

    fn attend(&self, query: &[f64], keys: &[Vec<f64>], values: &[Vec<f64>]) -> Vec<f64> {
        let config = self.checkpoint.config().blocks[0].attention().unwrap();
        let (size, mut out) = (config.head_size, Vec::new());
        for (head, query) in query.chunks(size).enumerate() {
            let start = head / (config.heads / config.kv_heads) * size;
            let weight = |key: &Vec<f64>| (dot(query, &key[start..]) / (size as f64).sqrt()).exp();
            let weights: Vec<f64> = keys.iter().map(weight).collect();
            let sum =
                |i: usize| weights.iter().zip(values).map(|(weight, value)| weight * value[i]).sum::<f64>();
            out.extend((start..start + size).map(|i| sum(i) / weights.iter().sum::<f64>()));
        }
        out
    }

    fn logits(&self, tokens: &[u32]) -> Vec<Vec<f64>> {
        let embedding = self.weights("model.embed_tokens");
        let mut x: Vec<_> = tokens.iter().map(|&token| embedding[token as usize].clone()).collect();
        for block in 0..self.checkpoint.config().blocks.len() {
            let at = |layer: &str| format!("model.layers.{block}.{layer}");
            let normed = self.norm(&at("input_layernorm"), &x);
            let [q, k, v] =
                ["q", "k", "v"].map(|name| self.linear(&at(&format!("self_attn.{name}_proj")), &normed));
            let (q, k) = (self.rope(q), self.rope(k));
            let mixed: Vec<_> = (0..x.len()).map(|row| self.attend(&q[row], &k[..=row], &v)).collect();
            x = combine(&x, &self.linear(&at("self_attn.o_proj"), &mixed), |a, b| a + b);

            let normed = self.norm(&at("post_attention_layernorm"), &x);
            let [gate, up] = ["mlp.gate_proj", "mlp.up_proj"].map(|name| self.linear(&at(name), &normed));
            let gated = combine(&gate, &up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
            x = combine(&x, &self.linear(&at("mlp.down_proj"), &gated), |a, b| a + b);
        }
        let head = if self.config["tie_word_embeddings"] == true { "model.embed_tokens" } else { "lm_head" };
        self.linear(head, &self.norm("model.norm", &x))
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn combine(a: &[Vec<f64>], b: &[Vec<f64>], rule: fn(f64, f64) -> f64) -> Vec<Vec<f64>> {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| rule(a, b)).collect()).collect()
}

/// Writes a checkpoint, and checks its logits with each type of activations.
fn check(changes: Value, format_of: fn(&str) -> Option<&str>) {
    let (folder, config, tokens) = (tempfile::tempdir().unwrap(), config(changes), tokens(70));
    random::write(folder.path(), &config, SEED, |path| format_of(path).map(|name| name.parse().unwrap()))
        .unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let truth = Reference { checkpoint: &checkpoint, config: &config }.logits(&tokens);
    for (dtype, bound) in [(DType::F32, F32_BOUND), (DType::F16, F16_BOUND), (DType::BF16, BF16_BOUND)] {
        let format = Format::dense(DType::BF16).ok();
        let options = LoadOptions { format, dtype: Some(dtype), ..LoadOptions::default() };
        let model = Model::load(&checkpoint, &cpu(2), options).unwrap();
        let error = assert_close(&logits(&model, &tokens, 32), &truth, bound, &dtype.to_string());
        println!("{dtype}: off by at most {error:.2e}");
    }
}

#[test]
fn a_float_checkpoint() {
    check(json!({}), |_| None);
}

#[test]
fn a_quantized_checkpoint_with_a_tied_embedding() {
    check(json!({ "tie_word_embeddings": true }), |_| Some("affine4-g64"));
}

#[test]
fn siblings_of_different_formats_with_biases() {
    let changes =
        json!({ "attention_bias": true, "mlp_bias": true, "head_dim": 128, "rope_traditional": true });
    check(changes, |path| match path.rsplit('.').next() {
        Some("k_proj" | "lm_head") => None,
        Some("up_proj") => Some("affine6-g32"),
        _ => Some("affine3-g128"),
    });
}

#[test]
fn modes_mixed_in_one_checkpoint() {
    check(json!({}), |path| match path.rsplit('.').next() {
        Some("v_proj") => Some("affine8-g64"),
        Some("up_proj") => Some("nvfp4"),
        Some("lm_head") => Some("mxfp8"),
        _ => Some("mxfp4"),
    });
}

#[test]
fn quantizing_on_load_equals_a_quantized_checkpoint() {
    let (folder, config) = (tempfile::tempdir().unwrap(), config(json!({ "intermediate_size": 480 })));
    // 480 inputs are no whole number of groups, so mlx-lm leaves that layer float.
    let format_of = |path: &str| Format::affine(4, 64).ok().filter(|_| !path.ends_with("down_proj"));
    random::write(folder.path(), &config, SEED, format_of).unwrap();
    let options = LoadOptions { format: Format::affine(4, 64).ok(), ..LoadOptions::default() };
    let [stored, float] =
        [Checkpoint::open(folder.path()), random::checkpoint(&config, SEED)].map(|checkpoint| {
            logits(&Model::load(&checkpoint.unwrap(), &cpu(2), options).unwrap(), &tokens(20), 20)
        });
    assert_same_bits(&float, &stored, "quantized on load");
}

#[test]
fn logits_have_the_same_bits_in_feeds_of_any_size_on_any_threads() {
    let tokens = tokens(300);
    for precision in [Precision::Exact, Precision::High, Precision::Fast] {
        let alone = logits(&load(&tiny(), &cpu(1), "affine4-g64", precision), &tokens, 1);
        let model = load(&tiny(), &cpu(3), "affine4-g64", precision);
        for rows in [7, 16, 300] {
            assert_same_bits(&logits(&model, &tokens, rows), &alone, &format!("{precision}, {rows} rows"));
        }
        // A prompt takes several steps, and its last block skips the rows that need no logits.
        let mut session = Session::new(&model, Bounds::single(1024, 2)).unwrap();
        session.feed(0, &tokens, 2).unwrap();
        assert_eq!(bits(session.logits(0).unwrap()), bits(&alone[298]), "{precision}");
    }
}
