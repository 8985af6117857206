//! Text from tokens as they come.

use anyhow::{Error, Result};
use tokenizers::{Decoder, DecoderWrapper};

use super::Tokenizer;
use super::stop::Stops;

/// Turns a growing list of tokens into pieces of text, which continue the prompt. A character that spans tokens
/// comes once it is whole.
///
/// Each token is taken as bytes. The decoders of the tokenizers crate are for whole texts: they drop a first space,
/// and lose the good bytes around one that is not UTF-8.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The first bytes of a character.
    pending: Vec<u8>,
    stops: Stops,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self::until(tokenizer, Vec::new())
    }

    /// A stream whose text ends before the first of the `stop` strings. Text that may be the start of one is held
    /// back until that is decided. A special token has no text, but ends the stream if it is spelled like one.
    pub fn until(tokenizer: &'a Tokenizer, stop: Vec<String>) -> Self {
        Self { tokenizer, pending: Vec::new(), stops: Stops::new(stop) }
    }

    /// Whether a stop string has come. Further tokens then add no text.
    pub fn is_stopped(&self) -> bool {
        self.stops.is_reached()
    }

    /// The text that `token` completes, which may be none. Special and stop tokens have no text.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let added = self.tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token);
        if let Some(special) = added.filter(|added| added.special) {
            self.stops.push_silent(&special.content);
        }
        self.pending.extend(bytes_of(self.tokenizer, token)?);
        let last = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if may_go_on { last.len() } else { 0 };
        Ok(self.stops.push(&String::from_utf8_lossy(self.pending.drain(..ready).as_slice())))
    }

    /// The text that was held back.
    pub fn finish(mut self) -> Result<String> {
        Ok(self.stops.push(&String::from_utf8_lossy(&self.pending)) + &self.stops.finish())
    }
}

fn bytes_of(tokenizer: &Tokenizer, id: u32) -> Result<Vec<u8>> {
    let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id);
    let is_silent = tokenizer.stop.contains(&id) || added.is_some_and(|added| added.special);
    let token = added.map(|added| added.content.clone()).or_else(|| tokenizer.inner.id_to_token(id));
    let Some(token) = token.filter(|_| !is_silent) else { return Ok(Vec::new()) };
    let Some(decoder) = tokenizer.inner.get_decoder() else { return Ok(format!(" {token}").into_bytes()) };

    if has_stage(decoder, |stage| matches!(stage, DecoderWrapper::ByteLevel(_))) {
        // An added token is plain text, and is not written in the alphabet of bytes.
        let bytes = token.chars().map(byte_of).collect::<Option<_>>().filter(|_| added.is_none());
        return Ok(bytes.unwrap_or_else(|| token.into_bytes()));
    }
    if has_stage(decoder, |stage| matches!(stage, DecoderWrapper::ByteFallback(_)))
        && let Some(digits) = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'))
        && let Ok(byte) = u8::from_str_radix(digits, 16)
    {
        return Ok(vec![byte]);
    }
    // After another token, the decoder does not take this one for the start of a text.
    let text = decoder.decode(vec!["a".to_owned(), token]).map_err(Error::msg)?;
    Ok(text.strip_prefix('a').unwrap_or(&text).into())
}

fn has_stage(decoder: &DecoderWrapper, is_wanted: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(stages) => {
            stages.get_decoders().iter().any(|stage| has_stage(stage, is_wanted))
        }
        _ => is_wanted(decoder),
    }
}

/// In GPT-2's alphabet a byte that is a visible character of Latin-1 stands for itself. The other bytes are written
/// as the characters from U+0100 on, in their order.
fn byte_of(character: char) -> Option<u8> {
    let is_visible = |byte: &u8| matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_visible(byte)).nth(character as usize - 0x100),
    }
}
