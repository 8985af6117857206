//! The files of a repository at one commit.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::client::Client;
use super::verify::{Expected, Hash, is_web_page};
use super::{failure, is_name, refusal};

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    files: BTreeMap<String, Expected>,
}

/// The answer of `api/models/ID/revision/main`.
#[derive(Deserialize)]
struct Info {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// An item in the answer of `api/models/ID/tree/COMMIT`.
#[derive(Deserialize)]
struct TreeEntry {
    path: String,
    size: Option<u64>,
    oid: Option<String>,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: Option<String>,
}

fn listed(size: Option<u64>, hash: Option<String>) -> Expected {
    let hash = hash.as_deref().and_then(Hash::parse);
    Expected { size, is_listed: hash.is_some(), hash }
}

impl Listing {
    /// Asks the hub for the newest commit of the main branch.
    pub fn fetch(client: &Client, id: &str) -> Result<Self> {
        let reply = client.ask(&format!("api/models/{id}/revision/main"))?;
        if !reply.status().is_success() {
            return Err(refusal::of_listing(&reply, id));
        }
        let (host, body) = (reply.host.clone(), reply.into_bytes()?);
        let Ok(Info { sha: commit, siblings }) = serde_json::from_slice(&body) else {
            let what = if is_web_page(&body) { "a web page" } else { "something else" };
            bail!("{host} sent {what} in place of the model's list of files; {}", failure::CHECK_THE_ROUTE);
        };
        ensure!(is_name(&commit), "the hub names the revision `{commit}`, which cannot be a folder");
        let mut files =
            BTreeMap::from_iter(siblings.into_iter().map(|file| (file.rfilename, Expected::default())));

        // The tree adds sizes and hashes. A mirror may not have it, and a long one comes in pages, of which we read
        // the first. A file that it leaves out is described by the headers of its own address.
        let reply = client.ask(&format!("api/models/{id}/tree/{commit}?recursive=true"))?;
        if reply.is_temporary_failure() {
            return Err(refusal::of_listing(&reply, id));
        }
        for entry in serde_json::from_slice::<Vec<TreeEntry>>(&reply.into_bytes()?).unwrap_or_default() {
            if let Some(expected) = files.get_mut(&entry.path) {
                // The `oid` of a file in Git LFS is that of its pointer.
                *expected = listed(entry.size, entry.lfs.map_or(entry.oid, |lfs| lfs.oid));
            }
        }
        Ok(Self { commit, files })
    }

    /// Reads the listing that huggingface_hub keeps in `trees/COMMIT.json`.
    pub fn from_tree_cache(commit: &str, json: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: BTreeMap<String, Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            size: u64,
            blob_id: String,
            lfs_sha256: Option<String>,
        }

        let tree = serde_json::from_slice::<Tree>(json).ok().filter(|tree| tree.format_version == 1)?;
        let expected = |entry: Entry| listed(Some(entry.size), entry.lfs_sha256.or(Some(entry.blob_id)));
        let files = tree.files.into_iter().map(|(name, entry)| (name, expected(entry))).collect();
        Some(Self { commit: commit.to_owned(), files })
    }

    /// The files' names, without any that would lead out of a folder.
    pub fn names(&self) -> Vec<String> {
        let is_inside = |name: &&String| {
            !name.contains('\\')
                && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        self.files.keys().filter(is_inside).cloned().collect()
    }

    pub fn expected(&self, name: &str) -> Expected {
        self.files.get(name).cloned().unwrap_or_default()
    }
}
