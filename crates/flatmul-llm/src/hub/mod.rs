//! Finding a model: a folder or a file of the user's, or one on the Hugging Face hub.

mod download;
mod environment;
mod gguf;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::Cache;

pub use environment::is_set;

use crate::checkpoint::shard_names;
use crate::files;

const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];

/// Hears of each file's download.
pub trait Progress: Send + Sync {
    fn start(&self, file: &str, bytes: u64);
    fn advance(&self, bytes: u64);
}

/// The folder or the GGUF file of `model`. That is one of those, a safetensors file in such a folder, or an id on the
/// hub, which `:TAG` or `/FILE.gguf` may follow.
///
/// A model that is whole in the cache is used without a look at the network.
pub fn locate(model: &Path, progress: Arc<dyn Progress>) -> Result<PathBuf> {
    if model.is_dir() {
        let names = files::names_in(model)?;
        let file = gguf::choose(&names, None).with_context(|| model.display().to_string())?;
        return Ok(file.map_or(model.to_owned(), |name| model.join(name)));
    }
    if model.exists() {
        return locate_file(model);
    }
    let Some((id, wanted)) = model.to_str().and_then(split_id) else {
        bail!("there is no file or folder {}, and that is not a model id like owner/name", model.display());
    };

    let cache = Cache::new(environment::cache_folder()?);
    if let Some(path) = cached(&cache, id, wanted) {
        return Ok(path);
    }
    ensure!(
        !is_set("HF_HUB_OFFLINE"),
        "{} is not whole in {}, and HF_HUB_OFFLINE is set",
        model.display(),
        cache.path().display()
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let path = runtime.block_on(download::download(&cache, id, wanted, progress));
    // A name lookup that hangs must not hold up the error.
    runtime.shutdown_background();
    path
}

/// Any other file is taken for GGUF, since some tools store those without an extension.
fn locate_file(file: &Path) -> Result<PathBuf> {
    if file.extension().is_none_or(|extension| extension != "safetensors" && extension != "json") {
        return Ok(file.to_owned());
    }
    let folder = files::folder_of(file);
    let shards = shard_names(folder, &files::names_in(folder)?).unwrap_or_default();
    ensure!(
        shards.iter().any(|shard| file.ends_with(shard)),
        "{} is not a model: give a folder with config.json, a model*.safetensors file in one, or a GGUF file",
        file.display()
    );
    Ok(folder.to_owned())
}

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
}

/// An id on the hub, and the GGUF file or the tag that follows it.
fn split_id(text: &str) -> Option<(&str, Option<&str>)> {
    let file = text.match_indices('/').nth(1).filter(|_| text.ends_with(".gguf"));
    let cut = text.find(':').or(file.map(|(place, _)| place));
    let (id, wanted) = cut.map_or((text, None), |place| (&text[..place], Some(&text[place + 1..])));
    let is_id = id.split('/').count() <= 2 && id.split('/').all(is_name) && !id.ends_with(".gguf");
    is_id.then_some((id, wanted))
}

fn cached(cache: &Cache, id: &str, wanted: Option<&str>) -> Option<PathBuf> {
    let snapshots = cache.model(id.to_owned()).pointer_path("");
    let revision = std::fs::read_to_string(snapshots.with_file_name("refs").join("main")).ok()?;
    let folder = snapshots.join(revision.trim());
    let mut present = files::names_in(&folder).ok()?;
    if wanted.is_none() && is_whole(&folder, &present) {
        return Some(folder);
    }
    // The parts of a split file often have a folder of their own.
    for inner in std::fs::read_dir(&folder).ok()?.flatten() {
        let names = files::names_in(&inner.path()).unwrap_or_default();
        present.extend(names.iter().map(|name| format!("{}/{name}", inner.file_name().display())));
    }
    let name = gguf::choose(&present, wanted).ok()??;
    files::parts_of(name).all(|part| present.contains(&part)).then(|| folder.join(name))
}

/// A file enters a snapshot only when it is whole, and we fetch the weights last. So a snapshot that has them
/// all also has the small files that the model came with.
fn is_whole(folder: &Path, present: &[String]) -> bool {
    let has = |name: &str| present.iter().any(|file| file == name);
    REQUIRED.into_iter().all(has)
        && shard_names(folder, present).is_ok_and(|shards| shards.iter().all(|name| has(name)))
}
