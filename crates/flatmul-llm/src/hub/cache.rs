//! The cache that Hugging Face's clients share, in huggingface_hub's layout.
//!
//! ```text
//! .locks/models--OWNER--NAME/HASH.lock    is locked while that blob is written
//! models--OWNER--NAME/
//!     blobs/HASH                          a file's content
//!     snapshots/COMMIT/FILE               a link to its blob, or the file itself
//!     refs/main                           the commit in use
//!     trees/COMMIT.json                   huggingface_hub's listing, which we only read
//!     .no_exist/COMMIT/FILE               its mark that there is no such file, which we only read
//!     .flatmul/COMMIT/                    ours, which other clients pass over:
//!         listing.json                    the repository's files
//!         checked/FILE                    what the file should be, and the state in which it passed
//!         partial/FILE                    a download that is unfinished or unchecked
//!         replaced/FILE                   a small file that differed from the hub's
//! ```
//!
//! Our listing is not in `trees`, since huggingface_hub would then refuse a snapshot for lacking the README.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Error, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::listing::Listing;
use super::verify::{Expected, Hash};
use super::{Progress, failure, is_name};
use crate::files;

/// A file from this size on takes long enough to hash that the user is told.
const SLOW_TO_CHECK: u64 = 64 << 20;

/// One model's part of the cache.
pub struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

/// A repository at one commit.
pub struct Snapshot<'a> {
    repository: &'a Repository,
    commit: String,
    pub folder: PathBuf,
    own: PathBuf,
}

/// The result of a check, which spares later runs the hashing and the network.
#[derive(Serialize, Deserialize)]
struct Receipt {
    expected: Expected,
    /// The size and the time of modification with which the file passed.
    passed: Option<(u64, SystemTime)>,
}

impl Repository {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot<'_> {
        let [folder, own] = ["snapshots", ".flatmul"].map(|kind| self.folder.join(kind).join(commit));
        Snapshot { repository: self, commit: commit.to_owned(), folder, own }
    }

    /// The snapshot that a client last downloaded from the main branch.
    pub fn main(&self) -> Option<Snapshot<'_>> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        is_name(commit.trim()).then(|| self.snapshot(commit.trim()))
    }

    pub fn blob(&self, hash: &Hash) -> PathBuf {
        self.folder.join("blobs").join(hash.as_str())
    }
}

impl Snapshot<'_> {
    pub fn make_main(&self) -> Result<()> {
        if self.repository.main().is_some_and(|main| main.commit == self.commit) {
            return Ok(());
        }
        self.store(&self.repository.folder.join("refs/main"), self.commit.as_bytes())
    }

    pub fn listing(&self) -> Option<Listing> {
        recall(&self.own.join("listing.json")).or_else(|| {
            let tree = self.repository.folder.join("trees").join(format!("{}.json", self.commit));
            Listing::from_tree_cache(&self.commit, &fs::read(tree).ok()?)
        })
    }

    pub fn keep_listing(&self, listing: &Listing) {
        self.remember(&self.own.join("listing.json"), listing);
    }

    pub fn is_marked_absent(&self, name: &str) -> bool {
        self.repository.folder.join(".no_exist").join(&self.commit).join(name).exists()
    }

    /// What the file `name` should be, if the listing has its hash or the hub has been asked about it.
    pub fn expected(&self, listing: &Listing, name: &str) -> Option<Expected> {
        let listed = Some(listing.expected(name)).filter(|expected| expected.is_listed);
        listed.or_else(|| Some(recall::<Receipt>(&self.receipt(name))?.expected))
    }

    /// Checks the file `name`, unless it has passed the same check and has not changed since.
    pub fn check(&self, name: &str, expected: &Expected, progress: &dyn Progress) -> Result<()> {
        let path = self.folder.join(name);
        ensure!(path.is_file(), "{name} is missing");
        let state = state(&path)?;
        let receipt = recall::<Receipt>(&self.receipt(name));
        if receipt.is_some_and(|receipt| receipt.expected == *expected && receipt.passed == Some(state)) {
            return Ok(());
        }
        if state.0 >= SLOW_TO_CHECK && expected.hash.is_some() {
            progress.note(&format!("checking {name}"));
        }
        let result = expected.check(&path, name);
        let passed = result.is_ok().then_some(state);
        self.remember(&self.receipt(name), &Receipt { expected: expected.clone(), passed });
        result.map_err(|error| fault(error, name))
    }

    /// Checks as much of the file `name` as needs no word from the hub.
    pub fn check_form(&self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        ensure!(path.is_file(), "{name} is missing");
        Expected::default().check(&path, name).map_err(|error| fault(error, name))
    }

    /// Waits until no other client writes this file, and keeps them out until the result is dropped.
    pub fn lock(&self, name: &str, expected: &Expected, progress: &dyn Progress) -> Result<File> {
        let unhashed = || format!("{}-{}", self.commit, name.replace('/', "--"));
        let key = expected.hash.as_ref().map_or_else(unhashed, |hash| hash.as_str().to_owned());
        write(&self.repository.locks.join(format!("{key}.lock")), |path| {
            let file = File::options().append(true).create(true).open(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    progress.note(&format!("waiting for another program, which is downloading {name}"));
                    file.lock()?;
                }
                // Some cluster file systems have no locks. What two writers garble there fails its check.
                Err(TryLockError::Error(error)) if error.kind() != ErrorKind::Unsupported => {
                    return Err(error);
                }
                _ => (),
            }
            Ok(file)
        })
    }

    pub fn partial(&self, name: &str) -> PathBuf {
        self.own.join("partial").join(name)
    }

    /// Gives the name `name` to `source`, which has passed its check. It is a partial file, or the blob itself.
    pub fn publish(
        &self,
        source: &Path,
        name: &str,
        expected: &Expected,
        progress: &dyn Progress,
    ) -> Result<()> {
        let path = self.folder.join(name);
        // A small file may differ because somebody edited it, and that work must not be lost.
        if path.metadata().is_ok_and(|old| old.len() < SLOW_TO_CHECK) && !name.ends_with(".safetensors") {
            let kept = self.own.join("replaced").join(name);
            write(&kept, |kept| fs::copy(&path, kept))?;
            progress.note(&format!("the {name} that was cached is kept as {}", kept.display()));
        }
        let mut source = source.to_owned();
        if let Some(hash) = &expected.hash {
            let blob = self.repository.blob(hash);
            write(&blob, |blob| fs::rename(&source, blob))?;
            // The link is made aside and then moved, so that a reader finds either the old file or the new one.
            source = self.partial(name);
            let target = format!("{}blobs/{}", "../".repeat(2 + name.matches('/').count()), hash.as_str());
            let _ = fs::remove_file(&source);
            write(&source, |link| {
                symlink(&target, link)
                    .or_else(|_| fs::hard_link(&blob, link))
                    .or_else(|_| fs::rename(&blob, link))
            })?;
        }
        write(&path, |path| fs::rename(&source, path))?;
        // An interrupted download of flatmul 0.1.0 lies in the snapshot, where it would pass for one of the model's files.
        let _ = fs::remove_file(path.with_added_extension("part"));
        self.remember(
            &self.receipt(name),
            &Receipt { expected: expected.clone(), passed: state(&path).ok() },
        );
        Ok(())
    }

    fn receipt(&self, name: &str) -> PathBuf {
        self.own.join("checked").join(name)
    }

    /// Writes what only saves work later, so that a cache that is read-only can still be used.
    fn remember(&self, path: &Path, value: &impl Serialize) {
        if let Ok(json) = serde_json::to_vec(value) {
            // huggingface_hub takes a repository without snapshots for corrupted.
            let _ = fs::create_dir_all(&self.folder);
            let _ = self.store(path, &json);
        }
    }

    /// Replaces a small file in one step. It gets the usual permissions, since users may share the cache.
    fn store(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        write(path, |path| {
            fs::create_dir_all(&self.own)?;
            let mut file = tempfile::Builder::new().make_in(&self.own, |path| File::create_new(path))?;
            file.write_all(bytes)?;
            Ok(file.persist(path).map(drop)?)
        })
    }
}

/// Makes the folder of `path` and runs `action` on it, with the way out in any error.
pub fn write<T>(path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let result = fs::create_dir_all(files::folder_of(path)).and_then(|()| action(path));
    result.map_err(|error| failure::of_writing(error, path))
}

fn fault(error: Error, name: &str) -> Error {
    let problem = if error.is::<io::Error>() { "cannot be read" } else { "is damaged" };
    error.context(format!("{name} {problem}"))
}

fn recall<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn state(path: &Path) -> io::Result<(u64, SystemTime)> {
    let metadata = path.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

/// Windows lets few users make symbolic links.
#[cfg(not(unix))]
fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}
