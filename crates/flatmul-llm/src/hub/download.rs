//! Downloads into the cache that Hugging Face's clients share.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::api::tokio::{ApiBuilder, ApiError};
use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use reqwest::{RequestBuilder, StatusCode, header};

use super::environment::{patience, token, variable};
use super::{Progress, REQUIRED, gguf, is_name};
use crate::checkpoint::{Config, INDEX, shard_names};
use crate::files;

const OPTIONAL: [&str; 5] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    INDEX,
];

pub async fn download(
    cache: &Cache,
    id: &str,
    wanted: Option<&str>,
    progress: Arc<dyn Progress>,
) -> Result<PathBuf> {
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
    ensure!(is_name(&info.sha), "the hub names the revision `{}`, which cannot be a folder", info.sha);
    let local: CacheRepo = cache.model(id.to_owned());
    let folder = local.pointer_path(&info.sha);
    let remote = api.repo(Repo::with_revision(id.to_owned(), RepoType::Model, info.sha.clone()));
    let fetch = async |name: &str| {
        ensure!(listed.iter().any(|file| file == name), "{id} has no {name}");
        let fetched = fetch_file(api.client().get(remote.url(name)), &folder, name, &*progress).await;
        fetched.with_context(|| format!("cannot download {name} of {id}"))
    };

    let gguf = gguf::choose(&listed, wanted).context(id.to_owned())?;
    if let Some(name) = gguf {
        for part in files::parts_of(name) {
            fetch(&part).await?;
        }
    } else {
        // A model that cannot run is refused before its weights are fetched.
        fetch(REQUIRED[0]).await?;
        Config::parse(&files::json(&folder.join(REQUIRED[0]), files::SETTINGS_MIB)?)
            .with_context(|| format!("config.json of {id}"))?;
        fetch(REQUIRED[1]).await?;
        for name in OPTIONAL.into_iter().filter(|name| listed.iter().any(|file| file == name)) {
            fetch(name).await?;
        }
        for name in shard_names(&folder, &listed).context(id.to_owned())? {
            fetch(&name).await?;
        }
    }
    local.create_ref(&info.sha).with_context(|| format!("cannot write to {}", cache.path().display()))?;
    Ok(gguf.map_or(folder.clone(), |name| folder.join(name)))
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
    let opened = fs::create_dir_all(files::folder_of(&path))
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
        file.write_all(&chunk).with_context(|| format!("cannot write to {}", folder.display()))?;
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
