//! Finding a model in the cache, without the hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::cache::Snapshot;
use super::request::Request;
use super::verify::{Expected, Hash};
use super::{Progress, gguf};
use crate::checkpoint::{Config, shard_names};
use crate::files;

/// The model's path, if every file that it needs is as the hub described it. An error says what is missing or damaged,
/// and `None` means that the cache does not hold the hub's description.
pub fn verified(request: &Request, snapshot: &Snapshot, progress: &dyn Progress) -> Result<Option<PathBuf>> {
    let Some(listing) = snapshot.listing() else { return Ok(None) };
    let mut is_described = true;
    let path =
        request.gather(&listing.names(), &snapshot.folder, |name| match snapshot.expected(&listing, name) {
            Some(expected) => snapshot.check(name, &expected, progress),
            None => {
                is_described = false;
                Ok(())
            }
        });
    if is_described { path.map(Some) } else { Ok(None) }
}

/// The model's path in a snapshot that came without the hub's description, for when the hub cannot be asked.
pub fn unverified(request: &Request, snapshot: &Snapshot, progress: &dyn Progress) -> Result<PathBuf> {
    let listing = snapshot.listing();
    let names = match &listing {
        Some(listing) => listing.names(),
        None => stand_in_for_listing(request, snapshot)?,
    };
    request.gather(&names, &snapshot.folder, |name| {
        let described = listing.as_ref().and_then(|listing| snapshot.expected(listing, name));
        // A link leads to a blob, whose name is its hash.
        let link = fs::read_link(snapshot.folder.join(name)).unwrap_or_default();
        let hash = link.file_name().and_then(|blob| Hash::parse(blob.to_str()?));
        match described {
            Some(expected) => snapshot.check(name, &expected, progress),
            None if hash.is_some() => {
                snapshot.check(name, &Expected { hash, ..Expected::default() }, progress)
            }
            // This leaves no receipt, so that the hub is asked once it can be.
            None => snapshot.check_form(name),
        }
    })
}

/// The names of the cached files, unless the repository may have others that would change what runs.
fn stand_in_for_listing(request: &Request, snapshot: &Snapshot) -> Result<Vec<String>> {
    let folder = &snapshot.folder;
    let mut names = files::names_in(folder)?;
    // The parts of a split file often have a folder of their own.
    for inner in fs::read_dir(folder)?.flatten() {
        let inside = files::names_in(&inner.path()).unwrap_or_default();
        names.extend(inside.iter().map(|name| format!("{}/{name}", inner.file_name().display())));
    }
    if let Some(file) = gguf::choose(&names, request.wanted)? {
        ensure!(
            request.wanted.is_some_and(|wanted| gguf::is_surely_meant(file, wanted)),
            "only the hub knows which file is meant; the cached one is {}/{file}",
            request.id
        );
    } else if let Some(name) = doubtful_absence(snapshot, &names)? {
        bail!("{name} is missing; if the model has none, name the folder {} instead", folder.display());
    }
    Ok(names)
}

/// A file that is not cached, that the model may have, and that would change the prompt or where an answer ends.
fn doubtful_absence(snapshot: &Snapshot, names: &[String]) -> Result<Option<&'static str>> {
    let folder: &Path = &snapshot.folder;
    let has = |name: &str| names.iter().any(|cached| cached == name);
    let is_doubtful = |name: &str| !has(name) && !snapshot.is_marked_absent(name);
    ensure!(has("config.json"), "config.json is missing");
    if Config::parse(&files::json(&folder.join("config.json"), files::SETTINGS_MIB)?)
        .is_ok_and(|own| own.is_draft_head())
    {
        return Ok(None);
    }
    ensure!(has("tokenizer.json"), "tokenizer.json is missing");
    if is_doubtful("tokenizer_config.json") {
        return Ok(Some("tokenizer_config.json"));
    }
    // Only a download of the whole repository brings this file.
    if has(".gitattributes") {
        return Ok(None);
    }
    // Weights that are no links are those of a copied folder, or of flatmul 0.1.0, which fetches them last.
    let is_linked = shard_names(folder, names)?.iter().any(|name| folder.join(name).is_symlink());
    let settings = files::optional_json::<Value>(&folder.join("tokenizer_config.json"), files::SETTINGS_MIB)?;
    let settings = settings.unwrap_or_default();
    let matters = [
        ("generation_config.json", is_linked),
        ("chat_template.jinja", settings["chat_template"].is_null()),
        ("special_tokens_map.json", is_linked && settings["eos_token"].is_null()),
    ];
    Ok(matters.into_iter().find(|&(name, matters)| matters && is_doubtful(name)).map(|(name, _)| name))
}
