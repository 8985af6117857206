//! Finding a model, with a progress bar if it must be downloaded.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use flatmul_llm::hub;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

/// The model that `generate` and `bench model` run unless they are given one.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

/// The folder or the GGUF file of `model`.
pub fn locate(model: &Path) -> Result<PathBuf> {
    let style = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(style)?);
    let folder = hub::locate(model, Arc::new(Download { model: model.to_owned(), bar: bar.clone() }));
    bar.finish_and_clear();
    folder
}

struct Download {
    model: PathBuf,
    bar: ProgressBar,
}

impl hub::Progress for Download {
    fn start(&self, file: &str, bytes: u64) {
        // The bar shows on a terminal only, and this line in a log too. Progress that cannot be shown is no error.
        let line = format!("downloading {file} of {} ({})", self.model.display(), HumanBytes(bytes));
        let _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{line}"));
        self.bar.set_message(file.to_owned());
        self.bar.set_length(bytes);
        self.bar.reset();
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
    }
}
