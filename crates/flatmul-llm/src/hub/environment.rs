//! The variables that Hugging Face's clients follow.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

/// Whether one of the hub's switches, such as `HF_HUB_OFFLINE`, is on.
pub fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn expand(path: String) -> Result<PathBuf> {
    match path.strip_prefix("~/") {
        Some(rest) => Ok(std::env::home_dir().context("there is no home folder; set HF_HOME")?.join(rest)),
        None => Ok(std::path::absolute(path)?),
    }
}

fn home() -> Result<PathBuf> {
    let caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| "~/.cache".to_owned());
    expand(variable("HF_HOME").unwrap_or_else(|| format!("{caches}/huggingface")))
}

pub fn token() -> Option<String> {
    let path = variable("HF_TOKEN_PATH").map_or_else(|| home().map(|home| home.join("token")), expand);
    let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(path.ok()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// How long the hub may stay silent: `name`'s seconds, or ten as in Hugging Face's own client.
pub fn patience(name: &str) -> Duration {
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(10u32).into())
}

pub fn cache_folder() -> Result<PathBuf> {
    variable("HF_HUB_CACHE").map_or_else(|| home().map(|home| home.join("hub")), expand)
}
