//! Quantizing a model into a folder of its own, which is whole or absent.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flatmul::Format;
use tempfile::TempDir;

use crate::checkpoint::{LayerReport, check_format};
use crate::{Checkpoint, files, pool};

/// The files beside the weights that go along, by the start of their names.
pub(crate) const COMPANIONS: [&str; 8] = [
    "tokenizer",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template",
    "generation_config.json",
    "LICENSE",
];

/// A conversion whose format and destination have been checked, which needs no model.
pub struct Conversion {
    format: Format,
    out: PathBuf,
    threads: Option<usize>,
}

impl Conversion {
    /// `out` must be new or empty. `threads` of `None` means one for each core.
    pub fn new(format: Format, out: &Path, threads: Option<usize>) -> Result<Self> {
        check_format(format)?;
        if out.symlink_metadata().is_ok() {
            let mut entries =
                fs::read_dir(out).with_context(|| format!("cannot write into {}", out.display()))?;
            if let Some(entry) = entries.next() {
                let name = entry?.file_name();
                bail!(
                    "{} is not empty: it holds {}; give a new or empty folder",
                    out.display(),
                    name.display()
                );
            }
        }
        Ok(Self { format, out: out.to_owned(), threads })
    }

    /// Quantizes the float checkpoint in `folder`. An error of `report` ends the work, and leaves nothing behind.
    pub fn run(&self, folder: &Path, mut report: impl FnMut(LayerReport) -> Result<()> + Send) -> Result<()> {
        ensure!(folder.is_dir(), "{} is a GGUF file; quantize reads float safetensors", folder.display());
        let checkpoint = Checkpoint::open(folder)?;
        ensure!(
            !checkpoint.is_quantized(),
            "{} is already quantized; give the float checkpoint",
            folder.display()
        );
        let mut write = || {
            let staging = self.staging()?;
            for name in files::names_in(folder)?
                .iter()
                .filter(|name| COMPANIONS.iter().any(|start| name.starts_with(start)))
            {
                // Python's readers do not expect a byte-order mark.
                let bytes = fs::read(folder.join(name)).context(name.clone())?;
                let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
                fs::write(staging.path().join(name), bytes).context(name.clone())?;
            }
            checkpoint.write(
                staging.path(),
                Some(self.format),
                |layer| layer.format_under(self.format),
                &mut report,
            )?;
            self.publish(staging)
        };
        pool::run(self.threads, &mut write).with_context(|| format!("cannot write {}", self.out.display()))
    }

    /// A hidden folder on the result's file system. An empty `out` may be a mount point or someone's working folder,
    /// so it is filled and not replaced.
    fn staging(&self) -> Result<TempDir> {
        let parent = if self.out.is_dir() { &self.out } else { files::folder_of(&self.out) };
        fs::create_dir_all(parent)?;
        Ok(tempfile::Builder::new().prefix(".flatmul-partial-").tempdir_in(parent)?)
    }

    fn publish(&self, staging: TempDir) -> Result<()> {
        if !self.out.is_dir() {
            return Ok(fs::rename(staging.path(), &self.out)?);
        }
        let mut others = fs::read_dir(&self.out)?.flatten().map(|entry| entry.file_name());
        ensure!(
            others.all(|name| staging.path().ends_with(name)),
            "something else has written to it meanwhile"
        );
        // Without its config, no reader takes the folder for a model.
        let mut names = files::names_in(staging.path())?;
        names.sort_by_key(|name| name == "config.json");
        names.iter().try_for_each(|name| Ok(fs::rename(staging.path().join(name), self.out.join(name))?))
    }
}
