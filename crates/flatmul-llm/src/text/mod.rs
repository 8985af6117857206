//! Between text and tokens: the model's tokenizer, chat template and stop tokens.

mod folder;
mod gguf;
mod stream;
mod template;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use serde_json::{Map, Value};
use tokenizers::{Model, OffsetType, PreTokenizer};

pub use stream::TextStream;

/// A model's tokenizer, with its settings.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<String>,
    /// The texts of `bos_token`, `eos_token` and their kin, which templates use.
    named: Map<String, Value>,
    stop: Vec<u32>,
}

impl Tokenizer {
    /// That of a model's folder, or of its GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        let mut tokenizer = if path.is_dir() { folder::open(path)? } else { gguf::open(path)? };
        tokenizer.stop.sort_unstable();
        tokenizer.stop.dedup();
        Ok(tokenizer)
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

    /// The tokens of a chat in which the user says `text`, perhaps after a `system` prompt, and the model is about to
    /// answer. Both stay text, even where they spell a special token.
    pub fn encode_chat(&self, system: Option<&str>, text: &str) -> Result<Vec<u32>> {
        let source = self.template.as_deref().context("the model has no chat template")?;
        // A mark inside each spelling hides it while special tokens are picked out, and is removed before the
        // rest is tokenized. Unicode sets these noncharacters aside for such use.
        let used: HashSet<char> =
            [source, system.unwrap_or_default(), text].into_iter().flat_map(str::chars).collect();
        let mut marks = ('\u{FDD0}'..='\u{FDEF}').chain('\u{F0000}'..=char::MAX);
        let mark = marks.find(|mark| !used.contains(mark)).context("the prompt is not text")?;
        let added = self.inner.get_added_tokens_decoder();
        let hide = |text: &str| {
            let mut hidden = text.to_owned();
            for token in added.values().filter(|token| token.special) {
                let Some((second, _)) = token.content.char_indices().nth(1) else { continue };
                let (head, tail) = token.content.split_at(second);
                while hidden.contains(&token.content) {
                    hidden = hidden.replace(&token.content, &format!("{head}{mark}{tail}"));
                }
            }
            hidden
        };
        let chat = template::render(source, system.map(hide).as_deref(), &hide(text), &self.named);
        self.encode_without(&chat.context("the model's chat template failed")?, mark).map_err(Error::msg)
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
