//! The tokenizer in a GGUF file, rebuilt so that it gives llama.cpp's tokens.

mod families;
mod special;
mod templates;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::sentence_piece::Scores;
use super::{Key, Options, Tokenizer};
use crate::files;
use crate::gguf::Header;
use families::Family;

/// Real tokens have at most a few hundred.
const MAX_TOKEN_BYTES: usize = 4096;

/// Where llama.cpp's converter puts the settings of `generation_config.json`. There is no key for stop strings.
const DEFAULTS: [(Key, &str); 4] = [
    (Key::TopK, "general.sampling.top_k"),
    (Key::TopP, "general.sampling.top_p"),
    (Key::MinP, "general.sampling.min_p"),
    (Key::RepetitionPenalty, "general.sampling.penalty_repeat"),
];

pub fn open(path: &Path) -> Result<Tokenizer> {
    let first = &files::paths_of_parts(path)[0];
    let read = || read(&Header::parse(&files::map(first)?)?);
    let mut tokenizer =
        read().with_context(|| format!("cannot load the tokenizer of {}", first.display()))?;
    tokenizer.warnings.iter_mut().for_each(|warning| *warning = format!("{}: {warning}", first.display()));
    Ok(tokenizer)
}

fn read(header: &Header) -> Result<Tokenizer> {
    let tokens: Vec<String> =
        header.list("tokenizer.ggml.tokens")?.context("`tokenizer.ggml.tokens` is missing")?;
    let longest = tokens.iter().map(String::len).max().unwrap_or(0);
    ensure!(longest <= MAX_TOKEN_BYTES, "a token has {longest} bytes, and the limit is {MAX_TOKEN_BYTES}");
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let (added, mut stop) = special::read(header, &tokens, &vocabulary)?;
    let flag = |name: &str| header.get::<bool>(&format!("tokenizer.ggml.{name}"));
    let text = |key: &str| anyhow::Ok(header.get::<String>(key)?.filter(|text| !text.is_empty()));

    let mut normalizers =
        Vec::from_iter((flag("normalizer.nfc")? == Some(true)).then(|| json!({ "type": "NFC" })));
    let mut warnings = Vec::new();
    let model = text("tokenizer.ggml.model")?.context("`tokenizer.ggml.model` is missing")?;
    let (mut inner, scores, starts) = match model.as_str() {
        "gpt2" => {
            let name = text("tokenizer.ggml.pre")?;
            warnings.extend(name.is_none().then(|| {
                "`tokenizer.ggml.pre` is missing, so how the model cuts text into words is a guess, and answers may \
                 be worse. Convert the model again with a current llama.cpp, or download a newer file"
                    .to_owned()
            }));
            let family = Family::named(name.as_deref().unwrap_or("default"))?;
            (byte_level(header, vocabulary, &family)?, None, family.starts)
        }
        "llama" => {
            normalizers.push(replace(" ", "▁"));
            if flag("add_space_prefix")? != Some(false) {
                normalizers.push(json!({ "type": "Prepend", "prepend": "▁" }));
            }
            (sentence_piece(vocabulary)?, Some(scores(header, tokens.len())?), true)
        }
        "gemma4" => {
            normalizers.push(replace(" ", "▁"));
            (by_lines(header, vocabulary)?, None, true)
        }
        _ => bail!("`tokenizer.ggml.model` is `{model}`; gpt2, llama and gemma4 are supported"),
    };
    let normalizer = stage::<NormalizerWrapper>(json!({ "type": "Sequence", "normalizers": normalizers }))?;
    inner.with_normalizer(Some(normalizer)).map_err(Error::msg)?;
    inner.add_tokens(added).map_err(Error::msg)?;

    let token = |role: &str| {
        // SentencePiece's first tokens have these roles, unless the file says otherwise.
        let usual = ["unknown", "bos", "eos"].iter().position(|usual| *usual == role && scores.is_some());
        let id = special::id_of(header, role, &tokens)?.or(usual.map(|id| id as u32));
        anyhow::Ok(id.and_then(|id| Some((id, tokens.get(id as usize)?.clone()))))
    };
    let mut named = BTreeMap::new();
    // The spelling `seperator` is GGUF's.
    let roles = ["bos", "eos", "unknown", "padding", "seperator", "cls", "mask"];
    for (role, name) in roles.into_iter().zip(["bos", "eos", "unk", "pad", "sep", "cls", "mask"]) {
        named.extend(token(role)?.map(|(_, text)| (format!("{name}_token"), text)));
    }
    stop.extend(token("eos")?.map(|(id, _)| id));
    let framing = |role: &str, usually: bool| {
        let is_added = flag(&format!("add_{role}_token"))?.unwrap_or(usually);
        let missing =
            || format!("each text needs the token `tokenizer.ggml.{role}_token_id`, which is missing");
        is_added.then(|| token(role)?.with_context(missing)).transpose()
    };
    // Early files of Gemma 4 say that no text has a start token, and llama.cpp overrules them.
    let start = if model == "gemma4" { token("bos")? } else { framing("bos", starts)? };
    let end = framing("eos", false)?;
    warnings.extend(end.is_some().then(|| {
        "`tokenizer.ggml.add_eos_token` puts an end token after the prompt, so the model may start a new text. If it \
         does, clear that key with llama.cpp's gguf-set-metadata"
            .to_owned()
    }));
    let template = text("tokenizer.chat_template")?.or(text("tokenizer.chat_template.tool_use")?);
    let template = template.map(|source| templates::named(&source).unwrap_or(source));
    let mut defaults = Options::default();
    for (key, name) in DEFAULTS {
        warnings.extend(defaults.suggest(key, name, header.get(name).map(Option::unwrap_or_default)));
    }
    Ok(Tokenizer { inner, scores, start, end, template, named, stop, defaults, warnings })
}

/// A stage of a tokenizer, from its description in the terms of `tokenizer.json`.
fn stage<T: serde::de::DeserializeOwned>(description: Value) -> Result<T> {
    Ok(serde_json::from_value(description)?)
}

fn merges(header: &Header, vocabulary: &Vocab) -> Result<Merges> {
    let merges: Vec<String> =
        header.list("tokenizer.ggml.merges")?.context("`tokenizer.ggml.merges` is missing")?;
    // Of a merge that is listed twice, llama.cpp keeps the first place, and the tokenizers crate the last.
    let mut seen = HashSet::new();
    let merges = merges.iter().filter(|merge| seen.insert(*merge)).map(|merge| {
        let (left, right) =
            merge.split_once(' ').with_context(|| format!("the merge {merge:?} is no pair"))?;
        ensure!(vocabulary.contains_key(&format!("{left}{right}")), "the merge {merge:?} gives no token");
        Ok((left.to_owned(), right.to_owned()))
    });
    merges.collect()
}

fn split(pattern: &str) -> Value {
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

fn byte_level(header: &Header, vocabulary: Vocab, family: &Family) -> Result<tokenizers::Tokenizer> {
    let merges = merges(header, &vocabulary)?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(family.whole_words);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(Error::msg)?);

    let bytes =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let stages = Vec::from_iter(family.patterns.iter().map(|pattern| split(pattern)).chain([bytes.clone()]));
    tokenizer.with_pre_tokenizer(Some(stage::<PreTokenizerWrapper>(
        json!({ "type": "Sequence", "pretokenizers": stages }),
    )?));
    tokenizer.with_decoder(Some(stage::<DecoderWrapper>(bytes)?));
    Ok(tokenizer)
}

fn replace(from: &str, to: &str) -> Value {
    json!({ "type": "Replace", "pattern": { "String": from }, "content": to })
}

/// Its model only holds the vocabulary. `Scores` does the joining.
fn sentence_piece(vocabulary: Vocab) -> Result<tokenizers::Tokenizer> {
    of_characters(BPE::builder().vocab_and_merges(vocabulary, Merges::new()))
}

/// Gemma 4's has SentencePiece's tokens, and merges them by rank within each line.
fn by_lines(header: &Header, vocabulary: Vocab) -> Result<tokenizers::Tokenizer> {
    let merges = merges(header, &vocabulary)?;
    let mut tokenizer =
        of_characters(BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true))?;
    tokenizer.with_pre_tokenizer(Some(stage::<PreTokenizerWrapper>(split("\n+"))?));
    Ok(tokenizer)
}

/// With tokens of characters, `▁` for a space, and a token for each byte.
fn of_characters(model: BpeBuilder) -> Result<tokenizers::Tokenizer> {
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(Error::msg)?);
    let decoders = [replace("▁", " "), json!({ "type": "ByteFallback" })];
    tokenizer
        .with_decoder(Some(stage::<DecoderWrapper>(json!({ "type": "Sequence", "decoders": decoders }))?));
    Ok(tokenizer)
}

fn scores(header: &Header, count: usize) -> Result<Scores> {
    let scores: Vec<f32> = header.list("tokenizer.ggml.scores")?.unwrap_or(vec![0.0; count]);
    ensure!(scores.len() == count, "it has {count} tokens, and scores for {}", scores.len());
    Ok(Scores::new(&scores))
}
