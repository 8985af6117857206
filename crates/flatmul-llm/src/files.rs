//! Reading a checkpoint's small files, with the file's name in every error.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

/// A text file without its byte-order mark; `None` if there is no such file.
pub fn optional_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{FEFF}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

pub fn optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parsed = optional_text(path)?.map(|text| serde_json::from_str(&text)).transpose();
    parsed.with_context(|| format!("{} is not valid", path.display()))
}

pub fn json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    optional_json(path)?.with_context(|| format!("{} is missing", path.display()))
}

/// The names of the files in a folder. A link whose target is gone is not among them.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let files = entries.flatten().filter(|entry| entry.path().is_file());
    Ok(files.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}
