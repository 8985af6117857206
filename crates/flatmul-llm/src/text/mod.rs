//! Between text and tokens: the model's tokenizer, chat template and stop tokens.

mod stream;
mod template;

use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use serde_json::{Map, Value};
use tokenizers::{Model, OffsetType, PreTokenizer};

pub use stream::TextStream;

use crate::files;

/// A model's tokenizer, with the settings in the files beside it.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<String>,
    /// The texts of `bos_token`, `eos_token` and their kin, which templates use.
    named: Map<String, Value>,
    stop: Vec<u32>,
}

impl Tokenizer {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let mut inner: tokenizers::Tokenizer = files::json(&path)?;
        // Settings left over from training would cut or pad a prompt without a word.
        inner.with_padding(None).with_truncation(None).map_err(Error::msg)?;

        let settings =
            |name: &str| files::optional_json::<Value>(&folder.join(name)).map(Option::unwrap_or_default);
        let config = settings("tokenizer_config.json")?;
        let mut named = Map::new();
        for file in [&settings("special_tokens_map.json")?, &config] {
            for (key, token) in
                file.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"))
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
        stop.sort_unstable();
        stop.dedup();

        let template =
            match (files::optional_text(&folder.join("chat_template.jinja"))?, &config["chat_template"]) {
                (Some(source), _) => Some(source),
                (None, Value::Array(templates)) => {
                    let default = templates.iter().find(|template| template["name"] == "default");
                    let source = default.and_then(|template| template["template"].as_str());
                    Some(
                        source
                            .context("tokenizer_config.json has no chat template named `default`")?
                            .to_owned(),
                    )
                }
                (None, source) => source.as_str().map(str::to_owned),
            };
        Ok(Self { inner, template, named, stop })
    }

    /// The tokens that end an answer: those that the tokenizer or either config names.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Refuses a draft model's tokenizer if its ids mean other text than ours. Either may have further tokens,
    /// and special tokens may have other names, as they do between a base model and its tuned form.
    pub fn check_draft(&self, draft: &Self) -> Result<()> {
        let shared = self.inner.get_vocab_size(false).min(draft.inner.get_vocab_size(false)) as u32;
        let added = [self, draft].map(|tokenizer| tokenizer.inner.get_added_tokens_decoder());
        for id in (0..shared).filter(|id| !added.iter().all(|added| added.contains_key(id))) {
            let [ours, theirs] =
                [self, draft].map(|tokenizer| tokenizer.inner.id_to_token(id).unwrap_or_default());
            ensure!(
                ours == theirs,
                "the draft model has another tokenizer: its token {id} is {theirs:?}, and the model's is {ours:?}"
            );
        }
        Ok(())
    }

    /// The tokens of `text` as it stands: special tokens in it count as such. The tokenizer adds its start
    /// token, if it has one and the text does not begin with it.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let started =
            self.named.get("bos_token").and_then(Value::as_str).is_some_and(|start| text.starts_with(start));
        Ok(self.inner.encode_fast(text, !started).map_err(Error::msg)?.get_ids().to_vec())
    }

    /// The tokens of a chat in which the user says `text` and the model is about to answer. The user's text stays
    /// text, even where it spells a special token.
    pub fn encode_chat(&self, text: &str) -> Result<Vec<u32>> {
        let source = self.template.as_deref().context("the model has no chat template")?;
        // A mark inside each spelling hides it while special tokens are picked out, and is removed before the
        // rest is tokenized. Unicode sets these noncharacters aside for such use.
        let mut marks = ('\u{FDD0}'..='\u{FDEF}').chain('\u{F0000}'..=char::MAX);
        let mark = marks
            .find(|&mark| !text.contains(mark) && !source.contains(mark))
            .context("the prompt is not text")?;
        let mut hidden = text.to_owned();
        for token in self.inner.get_added_tokens_decoder().values().filter(|token| token.special) {
            let Some((second, _)) = token.content.char_indices().nth(1) else { continue };
            let (head, tail) = token.content.split_at(second);
            while hidden.contains(&token.content) {
                hidden = hidden.replace(&token.content, &format!("{head}{mark}{tail}"));
            }
        }
        let chat =
            template::render(source, &hidden, &self.named).context("the model's chat template failed")?;
        self.encode_without(&chat, mark).map_err(Error::msg)
    }

    /// The tokenizer's own stages, with `mark` dropped after added tokens have been found.
    fn encode_without(&self, text: &str, mark: char) -> tokenizers::Result<Vec<u32>> {
        let mut pieces =
            self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if text.contains(mark) {
            pieces.normalize(|piece| {
                piece.filter(|character| character != mark);
                Ok(())
            })?;
        }
        if let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    /// The text of `tokens`, without special and stop tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let tokens: Vec<u32> = tokens.iter().copied().filter(|token| !self.stop.contains(token)).collect();
        self.inner.decode(&tokens, true).map_err(Error::msg)
    }
}
