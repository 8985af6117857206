//! Whether a file is the one that the hub describes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ring::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};
use safetensors::SafeTensors;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::files;

/// In hexadecimal digits, the SHA-256 of a file in Git LFS, or git's SHA-1 of a smaller one.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Hash(String);

impl Hash {
    /// `None` for any other text, such as the ETag of a plain web server.
    pub fn parse(text: &str) -> Option<Self> {
        let is_hash = matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_hash.then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn matches(&self, path: &Path, size: u64) -> io::Result<bool> {
        if self.0.len() == 64 {
            return Ok(hash(&SHA256, "", path)? == self.0);
        }
        // Git hashes a header and then the file. A mirror's ETag may be the SHA-1 of the file alone.
        Ok(hash(&SHA1, &format!("blob {size}\0"), path)? == self.0 || hash(&SHA1, "", path)? == self.0)
    }
}

impl TryFrom<String> for Hash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a hash")
    }
}

fn hash(algorithm: &'static Algorithm, header: &str, path: &Path) -> io::Result<String> {
    let (mut state, mut file) = (digest::Context::new(algorithm), File::open(path)?);
    state.update(header.as_bytes());
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = file.read(&mut buffer)? {
        state.update(&buffer[..count]);
    }
    Ok(state.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// What the hub says of a file. A mirror may say nothing.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Expected {
    pub size: Option<u64>,
    pub hash: Option<Hash>,
    /// Whether the hash comes from the repository's listing. One from a response's headers could be that of a login page.
    pub is_listed: bool,
}

impl Expected {
    /// Fills what is unknown from `other`.
    pub fn or(self, other: Self) -> Self {
        Self { size: self.size.or(other.size), hash: self.hash.or(other.hash), is_listed: self.is_listed }
    }

    pub fn check_size(&self, size: u64) -> Result<()> {
        let right = self.size.unwrap_or(size);
        ensure!(size == right, "it has {size} bytes, and should have {right}");
        Ok(())
    }

    /// Checks the file at `path`, which the repository calls `name`. An [`io::Error`] means that it could not be read.
    pub fn check(&self, path: &Path, name: &str) -> Result<()> {
        let size = path.metadata()?.len();
        let mut start = Vec::new();
        File::open(path)?.take(256).read_to_end(&mut start)?;
        let check_size_and_hash = || {
            self.check_size(size)?;
            match &self.hash {
                Some(hash) => ensure!(hash.matches(path, size)?, "its hash is not {}", hash.0),
                None => ensure!(size > 0, "it is empty"),
            }
            Ok(())
        };
        if self.is_listed {
            return check_size_and_hash();
        }
        ensure!(!is_web_page(&start), "it is a web page");
        check_size_and_hash()?;
        match name.to_lowercase().rsplit_once('.') {
            Some((_, "gguf")) => ensure!(start.starts_with(b"GGUF"), "it is not a GGUF file"),
            Some((_, "json")) => {
                let text = files::read_text(File::open(path)?, files::TABLE_MIB)?;
                serde_json::from_str::<IgnoredAny>(&text).context("it is not JSON")?;
            }
            Some((_, "safetensors")) => {
                SafeTensors::read_metadata(&files::map(path)?)
                    .context("it is not a whole safetensors file")?;
            }
            _ => (),
        }
        Ok(())
    }
}

/// A chat template may start with `<` too, so only HTML's own tags count.
pub fn is_web_page(bytes: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(256)]).to_lowercase();
    let start = start.trim_start_matches('\u{FEFF}').trim_start();
    ["<!doctype html", "<html", "<head", "<?xml"].iter().any(|tag| start.starts_with(tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_agree_with_sha256sum_git_and_sha1sum() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for hash in [
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
            "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f",
            "a9993e364706816aba3e25717850c26c9cd0d89d",
        ] {
            for (content, is_right) in [("abc", true), ("abd", false)] {
                std::fs::write(&file, content).unwrap();
                assert_eq!(Hash::parse(hash).unwrap().matches(file.path(), 3).unwrap(), is_right);
            }
        }
    }
}
