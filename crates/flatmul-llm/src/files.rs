//! Reading a model's files, with the file's name in every error.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use serde::de::DeserializeOwned;

/// The most mebibytes in a file of settings, and in a tokenizer or an index of shards.
pub const SETTINGS_MIB: u64 = 2;
pub const TABLE_MIB: u64 = 64;

fn refuse_pointer(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
    Ok(())
}

/// Opens a file that has an end, which a pipe or a device need not have.
fn open(path: &Path) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

pub fn map(path: &Path) -> Result<Mmap> {
    // SAFETY: we only read the map, and only while loading. A process that rewrites a checkpoint during
    // that time breaks every loader that maps it; the hub's cache publishes files by renaming.
    let map = unsafe { Mmap::map(&open(path)?)? };
    refuse_pointer(&map).map(|()| map)
}

/// UTF-8 of at most `mib` mebibytes, without its byte-order mark.
pub fn read_text(source: impl Read, mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    source.take((mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= mib << 20, "it is larger than the limit of {mib} MiB");
    let mut text = String::from_utf8(bytes).context("it is not UTF-8")?;
    text.drain(..text.len() - text.trim_start_matches('\u{FEFF}').len());
    Ok(text)
}

/// `None` if there is no such file.
pub fn optional_text(path: &Path, mib: u64) -> Result<Option<String>> {
    let read = || {
        let text = path.try_exists()?.then(|| read_text(open(path)?, mib)).transpose()?;
        refuse_pointer(text.as_deref().unwrap_or_default().as_bytes()).map(|()| text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn optional_json<T: DeserializeOwned>(path: &Path, mib: u64) -> Result<Option<T>> {
    let parsed = optional_text(path, mib)?.map(|text| serde_json::from_str(&text)).transpose();
    parsed.with_context(|| format!("{} is not valid", path.display()))
}

pub fn json<T: DeserializeOwned>(path: &Path, mib: u64) -> Result<T> {
    optional_json(path, mib)?.with_context(|| format!("{} is missing", path.display()))
}

/// The names of the files in a folder. A link whose target is gone is not among them.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let files = entries.flatten().filter(|entry| entry.path().is_file());
    Ok(files.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The names of all the parts of a file that is named like `model-00002-of-00003.gguf`, and else its own.
pub fn parts_of(name: &str) -> impl Iterator<Item = String> {
    let numbered = || {
        let (start, extension) = name.rsplit_once('.')?;
        let (start, count) = start.rsplit_once("-of-")?;
        let (stem, own) = start.rsplit_once('-')?;
        let number =
            |digits: &str| digits.parse::<u16>().ok().filter(|&number| digits.len() == 5 && number > 0);
        number(own).and(number(count)).map(|count| (stem, count, extension))
    };
    let parts = numbered();
    (1..=parts.map_or(1, |parts| parts.1)).map(move |part| match parts {
        Some((stem, count, extension)) => format!("{stem}-{part:05}-of-{count:05}.{extension}"),
        None => name.to_owned(),
    })
}

/// [`parts_of`], for a path.
pub fn paths_of_parts(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(OsStr::to_str) {
        Some(name) => parts_of(name).map(|part| path.with_file_name(part)).collect(),
        None => vec![path.to_owned()],
    }
}
