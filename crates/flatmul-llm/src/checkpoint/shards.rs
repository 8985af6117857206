//! The safetensors files of a folder, mapped into memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flatmul::DType;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::tensors::{Entry, Mapped};
use crate::files;

/// The most mebibytes in a file's header. That is room for about 50,000 tensors.
const HEADER_MIB: usize = 8;

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE: &str = "model.safetensors";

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
    let indexed = present.iter().any(|name| name == INDEX);
    let names: BTreeSet<String> = if indexed {
        files::json::<Index>(&folder.join(INDEX), files::TABLE_MIB)?.weight_map.into_values().collect()
    } else {
        let is_shard = |name: &&String| name.starts_with("model") && name.ends_with(".safetensors");
        present.iter().filter(is_shard).filter(|name| !name.contains('/')).cloned().collect()
    };
    for name in &names {
        // Without an index, only their numbers tell that shards are missing.
        if let Some(missing) =
            files::parts_of(name).take_while(|_| !indexed).find(|part| !names.contains(part))
        {
            bail!("{missing} is missing");
        }
        let inside = Path::new(name).file_name().is_some_and(|last| last == name.as_str());
        ensure!(inside, "{INDEX} names `{name}`, which is not a file of the model's folder");
    }
    ensure!(!names.is_empty(), "{SINGLE} is missing; weights must be in safetensors or GGUF files");
    Ok(names.into_iter().collect())
}

pub fn open(folder: &Path) -> Result<Mapped> {
    let names =
        shard_names(folder, &files::names_in(folder)?).with_context(|| folder.display().to_string())?;
    let mut tensors = Mapped::default();
    for path in names.iter().map(|name| folder.join(name)) {
        ensure!(path.exists(), "{} is missing", path.display());
        add(&mut tensors, &path).with_context(|| format!("cannot load {}", path.display()))?;
    }
    Ok(tensors)
}

fn add(tensors: &mut Mapped, path: &Path) -> Result<()> {
    let map = files::map(path)?;
    let stated = map.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    ensure!(
        stated <= (HEADER_MIB as u64) << 20 || stated > map.len() as u64,
        "its header has {stated} bytes, and the limit is {HEADER_MIB} MiB"
    );
    let (header, metadata) = SafeTensors::read_metadata(&map)
        .map_err(|error| anyhow!("its {} bytes are not a whole safetensors file ({error})", map.len()))?;
    let data = size_of::<u64>() + header;
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let kind = DTYPES.iter().find(|pair| pair.0 == info.dtype).map(|pair| (pair.1, None));
        let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
        (name, Entry { type_name: info.dtype.to_string(), kind, shape: info.shape.clone(), bytes })
    });
    tensors.add(map, entries)
}

/// The element types that we read and write.
const DTYPES: [(Dtype, DType); 5] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::U32, DType::U32),
    (Dtype::U8, DType::U8),
];

pub(super) fn stored_type(dtype: DType) -> Result<Dtype> {
    Ok(DTYPES.iter().find(|pair| pair.1 == dtype).context("safetensors lacks the type")?.0)
}
