//! The tokenizer in a GGUF file, rebuilt so that it gives llama.cpp's tokens.

use std::path::Path;

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::Tokenizer;
use crate::files;
use crate::gguf::Header;

/// GGUF's types of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// Real tokens have at most a few hundred.
const MAX_TOKEN_BYTES: usize = 4096;

/// Tokens that end an answer, though a file names only one or two of them.
const ENDS: [&str; 6] =
    ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"];

const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";

/// How a family of byte-level tokenizers cuts text into words, which a file states by a name alone.
struct Family {
    /// Applied in turn.
    patterns: Vec<String>,
    /// Whether a word that is a token skips the merges. These families also start with a token by default.
    whole_words: bool,
}

impl Family {
    fn named(name: &str) -> Result<Self> {
        let modern = |words: &str, digits: &str, after_signs: &str| {
            vec![format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+")]
        };
        let lead = r"[^\r\n\p{L}\p{N}]?";
        let words = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{lead}\p{{L}}+");
        let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let cased = format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*");
        let (patterns, whole_words) = match name {
            "gpt-2" => (vec![GPT_2.to_owned()], false),
            "smollm" => (vec![r"\p{N}".to_owned(), GPT_2.to_owned()], false),
            "qwen2" | "deepseek-r1-qwen" => (modern(&words, r"\p{N}", r"\r\n"), false),
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" => (modern(&words, r"\p{N}{1,3}", r"\r\n"), true),
            "tekken" => (modern(&cased, r"\p{N}", r"\r\n/"), true),
            "default" => {
                ([r"[\p{P}$+<=>^~|]+", GPT_2, r"\p{N}+", "[0-9]{3}"].map(str::to_owned).into(), false)
            }
            _ => bail!("`tokenizer.ggml.pre` is `{name}`, which is not supported"),
        };
        Ok(Self { patterns, whole_words })
    }
}

pub fn open(path: &Path) -> Result<Tokenizer> {
    let first = &files::paths_of_parts(path)[0];
    let read = || read(&Header::parse(&files::map(first)?)?);
    read().with_context(|| format!("cannot load the tokenizer of {}", first.display()))
}

fn read(header: &Header) -> Result<Tokenizer> {
    let tokens: Vec<String> =
        header.list("tokenizer.ggml.tokens")?.context("`tokenizer.ggml.tokens` is missing")?;
    let kinds = header.list("tokenizer.ggml.token_type")?.unwrap_or(vec![NORMAL; tokens.len()]);
    ensure!(kinds.len() == tokens.len(), "it has {} tokens, and types for {}", tokens.len(), kinds.len());
    let longest = tokens.iter().map(String::len).max().unwrap_or(0);
    ensure!(longest <= MAX_TOKEN_BYTES, "a token has {longest} bytes, and the limit is {MAX_TOKEN_BYTES}");
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();

    let model: String = header.get("tokenizer.ggml.model")?.context("`tokenizer.ggml.model` is missing")?;
    let (mut inner, starts, default_ids) = match model.as_str() {
        "gpt2" => {
            let family = Family::named(&header.get("tokenizer.ggml.pre")?.unwrap_or("default".to_owned()))?;
            (byte_level(header, vocabulary, &family)?, family.whole_words, [None; 2])
        }
        "llama" => (sentence_piece(header, &tokens, vocabulary)?, true, [Some(1), Some(2)]),
        _ => bail!("`tokenizer.ggml.model` is `{model}`; gpt2 and llama are supported"),
    };
    let added = tokens.iter().zip(&kinds).filter_map(|(token, kind)| {
        let special = matches!(*kind, UNKNOWN | CONTROL) || ENDS.contains(&token.as_str());
        (special || *kind == USER_DEFINED).then(|| AddedToken::from(token, special).normalized(false))
    });
    inner.add_tokens(added).map_err(Error::msg)?;

    let id_of = |name: &str| {
        let default = default_ids[usize::from(name == "eos")].filter(|_| matches!(name, "bos" | "eos"));
        let id: Option<i64> = header.get(&format!("tokenizer.ggml.{name}_token_id"))?.or(default);
        // As in llama.cpp, an id that is out of range names no token.
        anyhow::Ok(id.and_then(|id| Some((u32::try_from(id).ok()?, tokens.get(id as usize)?))))
    };
    let (mut named, mut stop) =
        (Map::new(), Vec::from_iter(ENDS.iter().filter_map(|end| inner.token_to_id(end))));
    for (name, key) in
        [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        named.extend(id_of(name)?.map(|(_, text)| (key.to_owned(), json!(text))));
    }
    for name in ["eos", "eot", "eom"] {
        stop.extend(id_of(name)?.map(|(id, _)| id));
    }
    if header.get("tokenizer.ggml.add_bos_token")?.unwrap_or(starts) {
        let (id, text) =
            id_of("bos")?.context("a text starts with a token, and the file does not say which")?;
        let sequence = json!([{ "SpecialToken": { "id": "start", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        inner.with_post_processor(Some(stage::<PostProcessorWrapper>(json!({
            "type": "TemplateProcessing", "single": sequence, "pair": sequence,
            "special_tokens": { "start": { "id": "start", "ids": [id], "tokens": [text] } },
        }))?));
    }
    Ok(Tokenizer { inner, template: header.get("tokenizer.chat_template")?, named, stop })
}

/// A stage of a tokenizer, from its description in the terms of `tokenizer.json`.
fn stage<T: serde::de::DeserializeOwned>(description: Value) -> Result<T> {
    Ok(serde_json::from_value(description)?)
}

fn byte_level(header: &Header, vocabulary: Vocab, family: &Family) -> Result<tokenizers::Tokenizer> {
    let merges: Vec<String> =
        header.list("tokenizer.ggml.merges")?.context("`tokenizer.ggml.merges` is missing")?;
    let merges = merges.iter().map(|merge| {
        let (left, right) =
            merge.split_once(' ').with_context(|| format!("the merge {merge:?} is no pair"))?;
        ensure!(vocabulary.contains_key(&format!("{left}{right}")), "the merge {merge:?} gives no token");
        Ok((left.to_owned(), right.to_owned()))
    });
    let merges = merges.collect::<Result<Merges>>()?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(family.whole_words);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(Error::msg)?);

    let bytes =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let split = |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let stages = Vec::from_iter(family.patterns.iter().map(split).chain([bytes.clone()]));
    tokenizer.with_pre_tokenizer(Some(stage::<PreTokenizerWrapper>(
        json!({ "type": "Sequence", "pretokenizers": stages }),
    )?));
    tokenizer.with_decoder(Some(stage::<DecoderWrapper>(bytes)?));
    Ok(tokenizer)
}

/// SentencePiece joins the two neighbours that give the token with the best score. As merges, those are all the ways
/// to cut a token into two others, in the order of the scores.
fn sentence_piece(header: &Header, tokens: &[String], vocabulary: Vocab) -> Result<tokenizers::Tokenizer> {
    let scores: Vec<f32> = header.list("tokenizer.ggml.scores")?.unwrap_or(vec![0.0; tokens.len()]);
    ensure!(scores.len() == tokens.len(), "it has {} tokens, and scores for {}", tokens.len(), scores.len());
    let mut ranked = Vec::from_iter(tokens.iter().zip(scores));
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let cuts = ranked
        .iter()
        .flat_map(|(token, _)| token.char_indices().skip(1).map(|(place, _)| token.split_at(place)));
    let cuts = cuts.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
    let merges = cuts.map(|(left, right)| (left.to_owned(), right.to_owned())).collect();
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(Error::msg)?);

    let replace = |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut inward = vec![replace(" ", "▁")];
    let mut outward = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if header.get("tokenizer.ggml.add_space_prefix")? != Some(false) {
        inward.push(json!({ "type": "Prepend", "prepend": "▁" }));
        outward.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let normalizer = stage::<NormalizerWrapper>(json!({ "type": "Sequence", "normalizers": inward }))?;
    tokenizer.with_normalizer(Some(normalizer)).map_err(Error::msg)?;
    tokenizer
        .with_decoder(Some(stage::<DecoderWrapper>(json!({ "type": "Sequence", "decoders": outward }))?));
    Ok(tokenizer)
}
