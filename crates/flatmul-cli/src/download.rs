//! Finding a model, with a progress bar if it must be downloaded.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flatmul_llm::hub::{self, Purpose};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::common::note;

/// The model that `generate`, `chat` and `bench model` run unless they are given one.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// The folder or the GGUF file of `model`.
pub fn locate(model: &Path) -> Result<PathBuf> {
    locate_for(model, Purpose::Run)
}

pub fn locate_for(model: &Path, purpose: Purpose) -> Result<PathBuf> {
    let style = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(style)?);
    let folder = hub::locate(model, purpose, &Download { model: model.to_owned(), bar: bar.clone() });
    bar.finish_and_clear();
    folder
}

struct Download {
    model: PathBuf,
    bar: ProgressBar,
}

impl hub::Progress for Download {
    fn start(&self, file: &str, bytes: u64) {
        // The bar shows on a terminal only, and this line in a log too.
        self.note(&format!("downloading {file} of {} ({})", self.model.display(), HumanBytes(bytes)));
        self.bar.set_message(file.escape_debug().to_string());
        self.bar.set_length(bytes);
        self.bar.reset();
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
    }

    fn note(&self, text: &str) {
        self.bar.suspend(|| note(text));
    }
}
