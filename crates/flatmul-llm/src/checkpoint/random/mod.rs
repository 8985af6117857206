//! Models with seeded random weights, for tests and benchmarks that have no network.

mod presets;
mod windows;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use flatmul::Format;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

pub use presets::{dflash, preset, rotated};

use super::shards::{SINGLE, stored_type};
use super::{Checkpoint, Config, Recipe, Tensors};
use windows::Windows;

/// A checkpoint in memory, for the `config.json` given. It is bf16, or packed as Bonsai 2 is if the config says so. With
/// `mtp_num_hidden_layers` it has a head that predicts one more token.
pub fn checkpoint(config: &Value, seed: u64) -> Result<Checkpoint> {
    let parsed = Config::parse(config)?;
    let mtp = parsed.mtp().filter(|_| config["mtp_num_hidden_layers"] == 1);
    let tensors = Windows::new(&Vec::from_iter([parsed.clone()].into_iter().chain(mtp)), seed);
    Checkpoint::new(parsed, config.clone(), Arc::new(tensors))
}

/// Writes that checkpoint to a new or empty folder, with a tokenizer whose tokens are bytes. A layer for whose
/// path `format_of` gives a format is quantized, as mlx-lm would store it.
pub fn write(
    folder: &Path,
    config: &Value,
    seed: u64,
    format_of: impl Fn(&str) -> Option<Format>,
) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    ensure!(folder.read_dir()?.next().is_none(), "{} is not empty", folder.display());
    let checkpoint = checkpoint(config, seed)?;
    ensure!(!checkpoint.is_quantized(), "a packed model can only be written as it is drawn");
    let recipe = Recipe::default().quantizing(&checkpoint, |layer| (format_of(&layer.path), None))?;
    checkpoint.write(folder, &recipe, &mut |_| Ok(()))?;
    for (name, json) in ["tokenizer", "tokenizer_config"].into_iter().zip(byte_tokenizer()) {
        std::fs::write(folder.join(format!("{name}.json")), format!("{json:#}\n"))?;
    }
    Ok(())
}

/// Writes every tensor of that checkpoint as it is, with its config, for other readers to start from.
pub fn write_as_drawn(folder: &Path, config: &Value, seed: u64) -> Result<()> {
    let checkpoint = checkpoint(config, seed)?;
    let mut tensors = Vec::new();
    for name in checkpoint.tensors.names() {
        let view = checkpoint.tensor(name)?.view;
        tensors.push((name, stored_type(view.dtype())?, view.shape().to_vec(), view.bytes()?));
    }
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| Ok((*name, TensorView::new(*dtype, shape.clone(), bytes)?)));
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join(SINGLE), safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)?;
    Ok(std::fs::write(folder.join("config.json"), format!("{config:#}\n"))?)
}

/// `tokenizer.json` and `tokenizer_config.json`. Tokens 0 to 255 are the bytes, 256 starts a turn and 257 ends one.
fn byte_tokenizer() -> [Value; 2] {
    let bytes: serde_json::Map<_, _> =
        (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
    let special = |id: u32, content: &str| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [special(256, "<|start|>"), special(257, "<|end|>")],
        "decoder": { "type": "ByteFallback" },
        "model": { "type": "BPE", "byte_fallback": true, "vocab": bytes, "merges": [] },
    });
    let template = "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}\
                    {% if add_generation_prompt %}<|start|>assistant\n{% endif %}";
    [tokenizer, json!({ "eos_token": "<|end|>", "chat_template": template })]
}
