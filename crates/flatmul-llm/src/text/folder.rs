//! The tokenizer of a folder, as transformers saves one.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Error, Result};
use serde_json::Value;
use tokenizers::AddedToken;

use super::{Key, Options, Tokenizer};
use crate::files;

/// The keys of `generation_config.json` that we follow.
const DEFAULTS: [(Key, &str); 5] = [
    (Key::TopK, "top_k"),
    (Key::TopP, "top_p"),
    (Key::MinP, "min_p"),
    (Key::RepetitionPenalty, "repetition_penalty"),
    (Key::Stop, "stop_strings"),
];

pub fn open(folder: &Path) -> Result<Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut inner: tokenizers::Tokenizer = files::json(&path, files::TABLE_MIB)?;
    // Settings left over from training would cut or pad a prompt without a word.
    inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;

    let settings = |name: &str| {
        files::optional_json::<Value>(&folder.join(name), files::SETTINGS_MIB).map(Option::unwrap_or_default)
    };
    let config = settings("tokenizer_config.json")?;
    // As in transformers, a config that lists the added tokens is complete, and otherwise an older file overrides it.
    let listed = &config["added_tokens_decoder"];
    let mut named = named_tokens(&config);
    if listed.is_null() {
        named.extend(named_tokens(&settings("special_tokens_map.json")?));
    }
    add_missing_tokens(&mut inner, listed)
        .context("tokenizer_config.json: `added_tokens_decoder` is not valid")?;

    let end = named.get("eos_token").and_then(|text| inner.token_to_id(text));
    let mut stop = Vec::from_iter(end);
    let generation = settings("generation_config.json")?;
    for settings in [&generation, &settings("config.json")?] {
        let ids = &settings["eos_token_id"];
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        stop.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }

    let mut defaults = Options::default();
    let warnings = DEFAULTS.into_iter().filter_map(|(key, name)| {
        let warning = defaults.suggest(key, name, Ok(generation[name].clone()))?;
        Some(format!("{}: {warning}", folder.join("generation_config.json").display()))
    });
    let warnings = warnings.collect();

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
    Ok(Tokenizer { inner, scores: None, start: None, end: None, template, named, stop, defaults, warnings })
}

/// `bos_token`, `eos_token` and their kin, with their texts.
fn named_tokens(settings: &Value) -> BTreeMap<String, String> {
    let usual = settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    let all = usual.chain(settings["extra_special_tokens"].as_object().into_iter().flatten());
    all.filter_map(|(name, token)| {
        Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.to_owned()))
    })
    .collect()
}

/// A config may list tokens that `tokenizer.json` lacks. transformers appends them in the order of their ids.
fn add_missing_tokens(tokenizer: &mut tokenizers::Tokenizer, listed: &Value) -> Result<()> {
    let mut missing = BTreeMap::new();
    for (id, token) in listed.as_object().into_iter().flatten() {
        let text = token["content"].as_str().with_context(|| format!("token {id} has no `content`"))?;
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(text) {
            let flag = |name: &str| token[name] == true;
            let added = AddedToken::from(text, flag("special")).single_word(flag("single_word"));
            let added = added.normalized(token["normalized"].as_bool().unwrap_or(!flag("special")));
            missing.insert(id.parse::<u32>()?, added.lstrip(flag("lstrip")).rstrip(flag("rstrip")));
        }
    }
    if !missing.is_empty() {
        tokenizer.add_tokens(missing.into_values()).map_err(Error::msg)?;
    }
    Ok(())
}
