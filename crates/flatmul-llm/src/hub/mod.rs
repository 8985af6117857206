//! Finding a model: a folder or a file of the user's, or one on the Hugging Face hub.

mod cache;
mod client;
mod download;
mod environment;
mod failure;
mod gguf;
mod listing;
mod offline;
mod proxy;
mod refusal;
mod request;
mod verify;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

pub use environment::is_set;

use crate::checkpoint::shard_names;
use crate::files;
use cache::Repository;
use client::Client;
use listing::Listing;
use request::Request;

/// Hears of each file's download.
pub trait Progress {
    fn start(&self, file: &str, bytes: u64);
    fn advance(&self, bytes: u64);
    /// A line for the user, such as why nothing moves or why a cached file is fetched again.
    fn note(&self, text: &str);
}

/// What a model is wanted for, which decides the files that are downloaded.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Run,
    /// A conversion also copies files that running does not read, such as the license.
    Convert,
}

/// The folder or the GGUF file of `model`. That is one of those, a safetensors file in such a folder, or an id on the
/// hub, which `:TAG` or `/FILE.gguf` may follow.
///
/// A model that is known to be whole in the cache is used without a look at the network.
pub fn locate(model: &Path, purpose: Purpose, progress: &dyn Progress) -> Result<PathBuf> {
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

    locate_on_hub(&Request { id, wanted, purpose }, progress)
}

fn locate_on_hub(request: &Request, progress: &dyn Progress) -> Result<PathBuf> {
    let cache = environment::cache_folder()?;
    let repository = Repository::new(&cache, request.id);
    let cached = repository.main();
    let verified = cached.as_ref().map(|snapshot| offline::verified(request, snapshot, progress));
    if let Some(Ok(Some(path))) = verified {
        return Ok(path);
    }

    let is_offline = is_set("HF_HUB_OFFLINE");
    let answer = if is_offline {
        Err(anyhow!("HF_HUB_OFFLINE is set; unset it to download the model"))
    } else {
        Client::new().and_then(|client| Ok((Listing::fetch(&client, request.id)?, client)))
    };
    let obstacle = match answer {
        Ok((listing, client)) => return download::model(request, &client, &repository, &listing, progress),
        Err(obstacle) => obstacle,
    };
    let fault = match cached.zip(verified) {
        None if is_offline => anyhow!("it has not been downloaded"),
        None => return Err(obstacle.context(format!("cannot download {request}"))),
        Some((snapshot, Err(fault))) => {
            // The files that a conversion only copies do not change the model, so it can do without them.
            let to_run = Request { purpose: Purpose::Run, ..*request };
            if request.purpose == Purpose::Convert
                && let Ok(Some(path)) = offline::verified(&to_run, &snapshot, progress)
            {
                progress.note(&format!("the hub cannot be asked for the files that go along ({fault:#})"));
                return Ok(path);
            }
            fault
        }
        Some((snapshot, Ok(_))) => match offline::unverified(request, &snapshot, progress) {
            Ok(path) => {
                progress.note(&format!("using {}, which is not yet checked against the hub", path.display()));
                return Ok(path);
            }
            Err(fault) => fault,
        },
    };
    bail!("{request} is not whole in {} ({fault:#}), and {obstacle:#}", cache.display())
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
