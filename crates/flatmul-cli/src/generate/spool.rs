//! A list that is kept in a temporary file, so that its length costs no memory.

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek};
use std::marker::PhantomData;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The file has no name, so it goes away however the command ends.
pub struct Spool<T> {
    file: BufWriter<File>,
    length: usize,
    items: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub fn new() -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile().with_context(failure)?);
        Ok(Self { file, length: 0, items: PhantomData })
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// `item` must be a struct or a tuple, whose JSON shows where it ends.
    pub fn push(&mut self, item: &T) -> Result<()> {
        self.length += 1;
        serde_json::to_writer(&mut self.file, item).with_context(failure)
    }

    pub fn read(self) -> Result<impl Iterator<Item = Result<T>>> {
        let mut file = self.file.into_inner().with_context(failure)?;
        file.rewind().with_context(failure)?;
        let items = serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter();
        Ok(items.map(|item| item.with_context(failure)))
    }
}

fn failure() -> String {
    format!("cannot keep the requests in a temporary file in {}", std::env::temp_dir().display())
}
