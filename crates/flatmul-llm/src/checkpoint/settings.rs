//! Reading one setting of a config, with an error that names its key.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The largest value of any size in a config.
pub const MAX_SIZE: usize = 1 << 24;

/// The value at `key` of a JSON object. Null counts as absent.
pub fn optional<T: DeserializeOwned>(object: &Value, key: &str) -> Result<Option<T>> {
    let value = object.get(key).filter(|value| !value.is_null());
    value.map(T::deserialize).transpose().with_context(|| format!("`{key}` is not valid"))
}

pub fn required<T: DeserializeOwned>(object: &Value, key: &str) -> Result<T> {
    optional(object, key)?.with_context(|| format!("`{key}` is missing"))
}

pub fn size(object: &Value, key: &str, default: Option<usize>) -> Result<usize> {
    let size = optional(object, key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
    ensure!((1..=MAX_SIZE).contains(&size), "`{key}` must be 1 to {MAX_SIZE}, not {size}");
    Ok(size)
}

/// A setting that is off unless it is there and true.
pub fn flag(object: &Value, key: &str) -> Result<bool> {
    Ok(optional(object, key)? == Some(true))
}
