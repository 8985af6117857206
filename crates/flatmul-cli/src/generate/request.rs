//! What one line of a prompts file means.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flatmul_llm::Sampling;
use flatmul_llm::text::{Key, Message, Role};
use serde::Deserialize;
use serde_json::Value;

use crate::runner::{Overrides, Prompt};

/// The most keys that are remembered as ignored.
const MAX_IGNORED: usize = 8;

/// Reads a request. A key whose value is null counts as absent, and one that means nothing to us is added to `ignored`.
pub fn parse(line: &str, ignored: &mut BTreeSet<String>) -> Result<(Prompt, Overrides)> {
    const EXAMPLE: &str = r#"each line must be one JSON object, such as {"prompt": "Hello"}"#;
    let value = serde_json::from_str(line).map_err(|error| {
        // The parser's own count of lines is always 1.
        anyhow!("{}; {EXAMPLE}", error.to_string().replace("at line 1 column", "at column"))
    })?;
    let Value::Object(object) = value else { bail!("it is {}; {EXAMPLE}", described(&value)) };

    let (mut prompts, mut own) = (Vec::new(), Overrides::default());
    for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
        let mut read = || {
            match key.as_str() {
                "prompt" => prompts.push(Prompt::Text(text(value)?.to_owned())),
                "messages" => prompts.push(Prompt::Messages(messages(value)?)),
                "max_tokens" => own.max_tokens = Some(whole_number(value)?.try_into()?),
                "temperature" => own.temperature = Some(temperature(value)?),
                "seed" => own.seed = Some(whole_number(value)?),
                "top_k" => own.options.set(Key::TopK, value)?,
                "top_p" => own.options.set(Key::TopP, value)?,
                "min_p" => own.options.set(Key::MinP, value)?,
                "repetition_penalty" => own.options.set(Key::RepetitionPenalty, value)?,
                "stop" => own.options.set(Key::Stop, value)?,
                _ => ignored.extend((ignored.len() < MAX_IGNORED).then(|| format!("`{key:.40}`"))),
            }
            anyhow::Ok(())
        };
        read().with_context(|| format!("`{key}`"))?;
    }
    ensure!(prompts.len() < 2, "it has both `prompt` and `messages`; keep the one that is meant");
    Ok((prompts.pop().context("it has neither `prompt` nor `messages`")?, own))
}

fn messages(value: &Value) -> Result<Vec<Message>> {
    let list = value.as_array().with_context(|| format!("it must be a list, not {}", described(value)))?;
    ensure!(!list.is_empty(), "the list is empty");
    (1..).zip(list).map(|(number, one)| message(one).with_context(|| format!("message {number}"))).collect()
}

fn message(value: &Value) -> Result<Message> {
    ensure!(value.is_object(), "it must be an object with `role` and `content`, not {}", described(value));
    let role = text(&value["role"]).and_then(|_| Ok(Role::deserialize(&value["role"])?)).context("`role`")?;
    // Without its calls the chat would be another one.
    ensure!(value["tool_calls"].as_array().is_none_or(Vec::is_empty), "`tool_calls` are not supported");
    Ok(Message::new(role, content(&value["content"]).context("`content`")?))
}

/// A string, or the parts that OpenAI's API takes in its place, with a line end between them.
fn content(value: &Value) -> Result<String> {
    let Value::Array(parts) = value else { return Ok(text(value)?.to_owned()) };
    let texts = parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>();
    Ok(texts.context(r#"only parts like {"type": "text", "text": "Hello"} are supported"#)?.join("\n"))
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("it must be a string, not {}", described(value)))
}

/// pandas writes 32 as 32.0 in a column that has gaps. From 2^53 up, that spelling may have lost digits.
fn whole_number(value: &Value) -> Result<u64> {
    let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..(1u64 << 53) as f64).contains(number);
    let number = value.as_u64().or(value.as_f64().filter(is_whole).map(|number| number as u64));
    number.with_context(|| format!("it must be a whole number from 0 up, not {}", described(value)))
}

fn temperature(value: &Value) -> Result<f32> {
    let number = value.as_f64().with_context(|| format!("it must be a number, not {}", described(value)))?;
    Sampling::new(number as f32, 1.0, 0).map(|_| number as f32)
}

/// A value in a few words, however long it is.
fn described(value: &Value) -> String {
    match value {
        Value::Null => "null or missing".into(),
        Value::String(_) => "a string".into(),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}
