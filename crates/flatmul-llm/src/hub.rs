//! Finding a model: a folder of the user's, or a download into the cache that Hugging Face's clients share.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::tokio::{ApiBuilder, ApiError};
use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use reqwest::{RequestBuilder, StatusCode, header};

use crate::checkpoint::{Config, INDEX, shard_names};
use crate::files;

const REQUIRED: [&str; 2] = ["config.json", "tokenizer.json"];
const OPTIONAL: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    INDEX,
];

/// Hears of each file's download.
pub trait Progress: Send + Sync {
    fn start(&self, file: &str, bytes: u64);
    fn advance(&self, bytes: u64);
}

/// The folder of `model`, which is a folder, a safetensors file in one, or an id on the hub.
///
/// A model that is whole in the cache is used without a look at the network.
pub fn locate(model: &Path, progress: Arc<dyn Progress>) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.to_owned());
    }
    if model.is_file() {
        let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let shards = shard_names(folder, &files::names_in(folder)?).unwrap_or_default();
        ensure!(
            shards.iter().any(|shard| model.ends_with(shard)),
            "{} is not a model: give a folder with config.json, or a model*.safetensors file in one",
            model.display()
        );
        return Ok(folder.to_owned());
    }
    let Some(id) = model.to_str().filter(|id| is_id(id)) else {
        bail!("there is no folder {}, and that is not a model id like owner/name", model.display());
    };

    let cache =
        Cache::new(variable("HF_HUB_CACHE").map_or_else(|| home().map(|home| home.join("hub")), expand)?);
    if let Some(folder) = whole_snapshot(&cache, id) {
        return Ok(folder);
    }
    ensure!(
        !is_set("HF_HUB_OFFLINE"),
        "{id} is not whole in {}, and HF_HUB_OFFLINE is set",
        cache.path().display()
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let folder = runtime.block_on(download(&cache, id, progress));
    // A name lookup that hangs must not hold up the error.
    runtime.shutdown_background();
    folder
}

/// Whether one of the hub's switches, such as `HF_HUB_OFFLINE`, is on.
pub fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn variable(name: &str) -> Option<String> {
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

fn token() -> Option<String> {
    let path = variable("HF_TOKEN_PATH").map_or_else(|| home().map(|home| home.join("token")), expand);
    let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(path.ok()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// How long the hub may stay silent: `name`'s seconds, or ten as in Hugging Face's own client.
fn patience(name: &str) -> Duration {
    Duration::from_secs(variable(name).and_then(|seconds| seconds.parse().ok()).unwrap_or(10u32).into())
}

fn is_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

/// A file enters a snapshot only when it is whole, and we fetch the weights last. So a snapshot that has them
/// all also has the small files that the model came with.
fn whole_snapshot(cache: &Cache, id: &str) -> Option<PathBuf> {
    let folder = cache.model(id.to_owned()).get(REQUIRED[0])?.parent()?.to_owned();
    let present = files::names_in(&folder).ok()?;
    let shards = shard_names(&folder, &present).ok()?;
    // Without an index there is no telling whether numbered shards are all there.
    let counted = shards == ["model.safetensors"] || present.iter().any(|name| name == INDEX);
    let mut needed = REQUIRED.into_iter().chain(shards.iter().map(String::as_str));
    (counted && needed.all(|name| present.iter().any(|file| file == name))).then_some(folder)
}

async fn download(cache: &Cache, id: &str, progress: Arc<dyn Progress>) -> Result<PathBuf> {
    let mut builder = ApiBuilder::from_cache(cache.clone()).with_token(token());
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    let api = builder.build().map_err(cause)?;
    let wait = patience("HF_HUB_ETAG_TIMEOUT");
    let info = match tokio::time::timeout(wait, api.model(id.to_owned()).info()).await {
        Ok(Ok(info)) => info,
        // To a caller without a token, the hub answers alike for private models and absent ones.
        Ok(Err(ApiError::RequestError(error))) if error.status().is_some_and(is_refusal) => {
            bail!(
                "there is no folder or public model named {id}; check the spelling, or set HF_TOKEN if it is private"
            )
        }
        Ok(Err(error)) => {
            return Err(cause(error).context(format!("{id} is not cached, and the hub cannot be reached")));
        }
        Err(_) => bail!("{id} is not cached, and the hub did not answer in {wait:?}"),
    };
    let listed: Vec<String> = info.siblings.into_iter().map(|file| file.rfilename).collect();
    let local: CacheRepo = cache.model(id.to_owned());
    let folder = local.pointer_path(&info.sha);
    let remote = api.repo(Repo::with_revision(id.to_owned(), RepoType::Model, info.sha.clone()));
    let fetch = async |name: &str| {
        ensure!(listed.iter().any(|file| file == name), "{id} has no {name}");
        let fetched = fetch_file(api.client().get(remote.url(name)), &folder, name, &*progress).await;
        fetched.with_context(|| format!("cannot download {name} of {id}"))
    };

    // A model that cannot run is refused before its weights are fetched.
    fetch(REQUIRED[0]).await?;
    Config::parse(&files::json(&folder.join(REQUIRED[0]))?)
        .with_context(|| format!("config.json of {id}"))?;
    fetch(REQUIRED[1]).await?;
    for name in OPTIONAL.into_iter().filter(|name| listed.iter().any(|file| file == name)) {
        fetch(name).await?;
    }
    for name in shard_names(&folder, &listed).context(id.to_owned())? {
        fetch(&name).await?;
    }
    local.create_ref(&info.sha).with_context(|| format!("cannot write to {}", cache.path().display()))?;
    Ok(folder)
}

/// Downloads beside the file's place and then renames. A later run resumes what an interrupted one left.
///
/// hf-hub's own download is of no use here: it needs headers that mirrors send only in answer to HEAD.
async fn fetch_file(
    request: RequestBuilder,
    folder: &Path,
    name: &str,
    progress: &dyn Progress,
) -> Result<()> {
    let (path, partial) = (folder.join(name), folder.join(format!("{name}.part")));
    if path.is_file() {
        return Ok(());
    }
    let opened = fs::create_dir_all(folder)
        .and_then(|()| File::options().write(true).create(true).truncate(false).open(&partial));
    let mut file = opened.with_context(|| format!("cannot write to {}", folder.display()))?;
    file.lock()?;
    if path.is_file() {
        return Ok(()); // Another process held the lock, and finished.
    }

    let wait = patience("HF_HUB_DOWNLOAD_TIMEOUT");
    let silence = |_| anyhow!("nothing arrived for {wait:?}");
    // The last byte comes again, since a range must not be empty.
    let kept = file.metadata()?.len().saturating_sub(1);
    let request = if kept > 0 { request.header(header::RANGE, format!("bytes={kept}-")) } else { request };
    let response = tokio::time::timeout(wait, request.send()).await.map_err(silence)?.map_err(cause)?;
    ensure!(
        !is_refusal(response.status()),
        "access is refused; if the model is gated, accept its terms on the hub and set HF_TOKEN"
    );
    let mut response = response.error_for_status().map_err(cause)?;
    let kept = if response.status() == StatusCode::PARTIAL_CONTENT { kept } else { 0 };
    file.set_len(kept)?;
    file.seek(SeekFrom::End(0))?;
    progress.start(name, kept + response.content_length().unwrap_or(0));
    progress.advance(kept);
    while let Some(chunk) =
        tokio::time::timeout(wait, response.chunk()).await.map_err(silence)?.map_err(cause)?
    {
        file.write_all(&chunk)?;
        progress.advance(chunk.len() as u64);
    }
    file.sync_all()?;
    Ok(fs::rename(partial, path)?)
}

fn is_refusal(status: StatusCode) -> bool {
    [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::NOT_FOUND].contains(&status)
}

/// The root of an error's chain, whose other links repeat it.
fn cause(error: impl Into<anyhow::Error>) -> anyhow::Error {
    anyhow!("{}", error.into().root_cause())
}
