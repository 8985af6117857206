//! The safetensors files of a folder, mapped into memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flatmul::{DType, View};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::Tensors;
use crate::files;

pub const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

/// The names of the weight files of a model whose folder has, or will have, the files `present`. The index, if
/// it is among them, is read from `folder`. The files that it names need not be present.
pub fn shard_names(folder: &Path, present: &[String]) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    // As in transformers, a single file wins over an index, which an earlier save may have left behind.
    if present.iter().any(|name| name == SINGLE) {
        return Ok(vec![SINGLE.to_owned()]);
    }
    let names: BTreeSet<String> = if present.iter().any(|name| name == INDEX) {
        files::json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect()
    } else {
        let is_shard = |name: &&String| name.starts_with("model") && name.ends_with(".safetensors");
        present.iter().filter(is_shard).filter(|name| !name.contains('/')).cloned().collect()
    };
    for name in &names {
        let inside = Path::new(name).file_name().is_some_and(|last| last == name.as_str());
        ensure!(inside, "{INDEX} names `{name}`, which is not a file of the model's folder");
    }
    ensure!(!names.is_empty(), "{SINGLE} is missing; weights must be in safetensors files");
    Ok(names.into_iter().collect())
}

struct Entry {
    shard: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

pub struct Shards {
    maps: Vec<Mmap>,
    entries: HashMap<String, Entry>,
}

impl Shards {
    pub fn open(folder: &Path) -> Result<Self> {
        let names =
            shard_names(folder, &files::names_in(folder)?).with_context(|| folder.display().to_string())?;
        let mut shards = Self { maps: Vec::new(), entries: HashMap::new() };
        for name in names {
            let path = folder.join(name);
            shards.add(&path).with_context(|| format!("cannot load {}", path.display()))?;
        }
        Ok(shards)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: we only read the map, and only while loading. A process that rewrites a checkpoint during
        // that time breaks every loader that maps it; the hub's cache publishes files by renaming.
        let map = unsafe { Mmap::map(&File::open(path)?)? };
        ensure!(!map.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull`");
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| {
            anyhow::anyhow!("its {} bytes are not a whole safetensors file ({error})", map.len())
        })?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let entry = Entry { shard: self.maps.len(), dtype: info.dtype, shape: info.shape.clone(), bytes };
            ensure!(!self.entries.contains_key(&name), "tensor {name} is in another file too");
            self.entries.insert(name, entry);
        }
        self.maps.push(map);
        Ok(())
    }
}

/// The element types that we read and write.
pub(super) const DTYPES: [(Dtype, DType); 5] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::U32, DType::U32),
    (Dtype::U8, DType::U8),
];

impl Tensors for Shards {
    fn names(&self) -> Vec<&str> {
        self.entries.keys().map(String::as_str).collect()
    }

    fn get(&self, name: &str) -> Result<Option<View<'_>>> {
        let Some(entry) = self.entries.get(name) else { return Ok(None) };
        let Some(&(_, dtype)) = DTYPES.iter().find(|pair| pair.0 == entry.dtype) else {
            bail!("tensor {name} holds {:?}, which is not supported", entry.dtype);
        };
        let view = View::from_bytes(&self.maps[entry.shard][entry.bytes.clone()], dtype, &entry.shape);
        view.map(Some).with_context(|| format!("tensor {name}"))
    }
}
