//! Quantizing a model into a folder of its own, which is whole or absent.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flatmul::Format;

use crate::checkpoint::{LayerReport, Recipe, check_format};
use crate::staging::Staging;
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
    format: Option<Format>,
    bits_per_weight: Option<f64>,
    out: PathBuf,
    threads: Option<usize>,
}

/// A float checkpoint that a [`Conversion`] has examined.
pub struct Source {
    folder: PathBuf,
    checkpoint: Checkpoint,
    recipe: Recipe,
}

impl Source {
    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }
}

impl Conversion {
    /// A `format` of `None` is `auto`, with at most `bits_per_weight` if that is given. `out` must be new or empty. `threads`
    /// of `None` means one for each core.
    pub fn new(
        format: Option<Format>,
        bits_per_weight: Option<f64>,
        out: &Path,
        threads: Option<usize>,
    ) -> Result<Self> {
        format.map(check_format).transpose()?;
        Staging::check(out)?;
        Ok(Self { format, bits_per_weight, out: out.to_owned(), threads })
    }

    /// Checks the float checkpoint in `folder`, and chooses each layer's format. It writes nothing.
    pub fn examine(&self, folder: &Path) -> Result<Source> {
        ensure!(folder.is_dir(), "{} is a GGUF file; quantize reads float safetensors", folder.display());
        let checkpoint = Checkpoint::open(folder)?;
        ensure!(
            !checkpoint.is_quantized(),
            "{} is already quantized; give the float checkpoint",
            folder.display()
        );
        ensure!(
            !checkpoint.config().is_draft_head(),
            "{} is a drafter, which is quantized as it is loaded",
            folder.display()
        );
        let recipe = pool::run(self.threads, || Recipe::new(&checkpoint, self.format, self.bits_per_weight))?;
        Ok(Source { folder: folder.to_owned(), checkpoint, recipe })
    }

    /// Writes the quantized checkpoint. An error of `report` ends the work, and leaves nothing behind.
    pub fn run(
        &self,
        source: &Source,
        mut report: impl FnMut(LayerReport) -> Result<()> + Send,
    ) -> Result<()> {
        let Source { folder, checkpoint, recipe } = source;
        let mut write = || {
            let staging = Staging::new(&self.out)?;
            for name in files::names_in(folder)?
                .iter()
                .filter(|name| COMPANIONS.iter().any(|start| name.starts_with(start)))
            {
                // Python's readers do not expect a byte-order mark.
                let bytes = fs::read(folder.join(name)).context(name.clone())?;
                let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
                fs::write(staging.files().join(name), bytes).context(name.clone())?;
            }
            checkpoint.write(&staging.files(), recipe, &mut report)?;
            staging.publish()
        };
        pool::run(self.threads, &mut write).with_context(|| format!("cannot write {}", self.out.display()))
    }
}
