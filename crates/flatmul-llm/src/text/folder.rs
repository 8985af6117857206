//! The tokenizer of a folder, as transformers saves one.

use std::path::Path;

use anyhow::{Context, Error, Result};
use serde_json::{Map, Value};

use super::Tokenizer;
use crate::files;

pub fn open(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut inner: tokenizers::Tokenizer = files::json(&path, files::TABLE_MIB)?;
    // Settings left over from training would cut or pad a prompt without a word.
    inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;

    let settings = |name: &str| {
        files::optional_json::<Value>(&folder.join(name), files::SETTINGS_MIB).map(Option::unwrap_or_default)
    };
    let config = settings("tokenizer_config.json")?;
    let mut named = Map::new();
    for file in [&settings("special_tokens_map.json")?, &config] {
        for (key, token) in file.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"))
        {
            if let Some(text) = token.get("content").unwrap_or(token).as_str() {
                named.insert(key.clone(), text.into());
            }
        }
    }

    let end = named.get("eos_token").and_then(Value::as_str).and_then(|text| inner.token_to_id(text));
    let mut stop = Vec::from_iter(end);
    for name in ["generation_config.json", "config.json"] {
        let ids = &settings(name)?["eos_token_id"];
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        stop.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }

    let template = match (
        files::optional_text(&folder.join("chat_template.jinja"), files::SETTINGS_MIB)?,
        &config["chat_template"],
    ) {
        (Some(source), _) => Some(source),
        (None, Value::Array(templates)) => {
            let default = templates.iter().find(|template| template["name"] == "default");
            let source = default.and_then(|template| template["template"].as_str());
            Some(source.context("tokenizer_config.json has no chat template named `default`")?.to_owned())
        }
        (None, source) => source.as_str().map(str::to_owned),
    };
    Ok(Tokenizer { inner, template, named, stop })
}
