//! The architectures. Each is one file, which turns transformers' `config.json` into a [`Config`], and names the keys of its GGUF
//! files. To add one, write that file and list it in [`ALL`].

mod common;
mod dflash;
mod gemma;
mod gpt_oss;
mod llama;
mod qwen3_5;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Config;
use super::settings::required;

const ALL: [Architecture; 5] =
    [llama::LLAMA, qwen3_5::QWEN3_5, gemma::GEMMA3, gemma::GEMMA4, gpt_oss::GPT_OSS];

struct Architecture {
    model_types: &'static [&'static str],
    describe: fn(&Value) -> Result<Config>,
    gguf: &'static [GgufFamily],
}

/// One value of GGUF's `general.architecture`.
pub struct GgufFamily {
    pub name: &'static str,
    pub model_type: &'static str,
    /// Its keys beyond those that all have, each with the setting that it becomes.
    pub keys: &'static [(&'static str, &'static str)],
    /// Its keys whose value may be a list.
    pub lists: &'static [&'static str],
    /// Puts those settings in transformers' terms. It can ask whether the file has a tensor.
    pub finish: fn(&mut Value, HasTensor<'_>) -> Result<()>,
}

pub type HasTensor<'a> = &'a dyn Fn(&str) -> bool;

pub fn describe(json: &Value) -> Result<Config> {
    if dflash::is_one(json) {
        return dflash::describe(json);
    }
    let name: String = required(json, "model_type")?;
    let found = ALL.iter().find(|own| own.model_types.contains(&name.as_str())).with_context(|| {
        let known = Vec::from_iter(ALL.iter().flat_map(|own| own.model_types).copied());
        format!("`model_type` is `{name}`; the supported ones are {}", known.join(", "))
    })?;
    (found.describe)(json)
}

pub fn gguf_family(name: &str) -> Result<&'static GgufFamily> {
    let families = || ALL.iter().flat_map(|own| own.gguf);
    families().find(|family| family.name == name).with_context(|| {
        let known = Vec::from_iter(families().map(|family| family.name));
        format!("its architecture is `{name}`; the supported ones are {}", known.join(", "))
    })
}
