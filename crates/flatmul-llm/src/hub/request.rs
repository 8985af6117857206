//! Which files of a repository a model's name stands for.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Purpose, gguf};
use crate::checkpoint::{Config, INDEX, MODELOPT, shard_names};
use crate::convert::COMPANIONS;
use crate::files;

/// The files that are read beside `config.json`, `tokenizer.json` and the weights, if the model has them.
const OPTIONAL: [&str; 6] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    INDEX,
    MODELOPT,
];

/// A model on the hub, as the user named it.
pub struct Request<'a> {
    pub id: &'a str,
    /// A GGUF file's name or tag.
    pub wanted: Option<&'a str>,
    pub purpose: Purpose,
}

impl Request<'_> {
    /// Has `provide` put each needed file into `folder`, and returns the model's path there.
    ///
    /// `names` are all the files of the repository. The choice follows from them alone, whatever the folder holds.
    pub fn gather(
        &self,
        names: &[String],
        folder: &Path,
        mut provide: impl FnMut(&str) -> Result<()>,
    ) -> Result<PathBuf> {
        let id = self.id;
        let mut provide = |name: &str| {
            ensure!(names.iter().any(|listed| listed == name), "{id} has no {name}");
            provide(name)
        };
        if let Some(name) = gguf::choose(names, self.wanted).context(id.to_owned())? {
            files::parts_of(name).try_for_each(|part| provide(&part))?;
            return Ok(folder.join(name));
        }

        // A model that cannot run is refused before its weights are fetched.
        provide("config.json")?;
        let config = Config::parse(&files::json(&folder.join("config.json"), files::SETTINGS_MIB)?)
            .with_context(|| format!("config.json of {id}"))?;
        // A drafter has the tokens of the model that it drafts for.
        if !config.is_draft_head() {
            provide("tokenizer.json")?;
        }
        let is_copied = |name: &str| {
            self.purpose == Purpose::Convert
                && !name.contains('/')
                && COMPANIONS.iter().any(|start| name.starts_with(start))
        };
        for name in names.iter().filter(|name| OPTIONAL.contains(&name.as_str()) || is_copied(name)) {
            provide(name)?;
        }
        shard_names(folder, names).context(id.to_owned())?.iter().try_for_each(|name| provide(name))?;
        Ok(folder.to_owned())
    }
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.wanted {
            Some(wanted) => write!(formatter, "{}:{wanted}", self.id),
            None => formatter.write_str(self.id),
        }
    }
}
