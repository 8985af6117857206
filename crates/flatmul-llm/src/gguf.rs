//! The header of a GGUF file: its settings, and where its tensors lie.
//!
//! Arrays stay in the file's bytes until they are asked for, so memory does not follow the sizes that a file states.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Real headers have up to 16 MiB, 100 keys, 2,000 tensors and 270,000 elements in an array, and no nested arrays.
const HEADER_MIB: usize = 64;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_ELEMENTS: u64 = 1 << 20;
const MAX_NESTING: usize = 4;
const MAX_AXES: u32 = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub struct TensorInfo<'a> {
    pub name: &'a str,
    /// ggml's number for its type.
    pub kind: u32,
    /// The last axis runs fastest, which is the reverse of the file's order.
    pub shape: Vec<u64>,
    /// From the start of the file.
    pub start: u64,
}

pub struct Header<'a> {
    /// Each key's type, and its bytes.
    settings: BTreeMap<&'a str, (u32, &'a [u8])>,
    pub tensors: Vec<TensorInfo<'a>>,
}

/// The bytes that are left.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(count).ok().and_then(|count| self.0.split_off(..count));
        taken
            .with_context(|| format!("the header is cut short, or longer than the limit of {HEADER_MIB} MiB"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= limit, "it states {count} {what}, and the limit is {limit}");
        Ok(count)
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    fn name(&mut self) -> Result<&'a str> {
        let length = self.count("bytes in a name", u16::MAX.into())?;
        str::from_utf8(self.take(length)?).context("a name is not UTF-8")
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f64::from(f32::from_le_bytes(self.bytes()?)).into(),
            7 => (self.bytes()? != [0]).into(),
            STRING => String::from_utf8_lossy(self.string()?).into(),
            ARRAY => bail!("it is an array"),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => bail!("its type is {kind}, which GGUF does not have"),
        })
    }

    /// The type and the count of an array's elements.
    fn array(&mut self) -> Result<(u32, u64)> {
        Ok((self.u32()?, self.count("elements", MAX_ELEMENTS)?))
    }

    /// Passes over `count` values.
    fn skip(&mut self, kind: u32, count: u64, depth: usize) -> Result<()> {
        let size = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            STRING => return (0..count).try_for_each(|_| self.string().map(drop)),
            ARRAY => {
                ensure!(depth < MAX_NESTING, "its arrays nest deeper than the limit of {MAX_NESTING}");
                return (0..count).try_for_each(|_| {
                    self.array().and_then(|(kind, count)| self.skip(kind, count, depth + 1))
                });
            }
            _ => bail!("its type is {kind}, which GGUF does not have"),
        };
        self.take(count * size).map(drop)
    }
}

impl<'a> Header<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        ensure!(file.starts_with(b"GGUF"), "its {} bytes are not a GGUF file", file.len());
        let room = file.len().min(HEADER_MIB << 20);
        let mut reader = Reader(&file[4..room]);
        let version = reader.u32()?;
        ensure!(!matches!(version.swap_bytes(), 2 | 3), "it is big-endian, which is not supported");
        ensure!(matches!(version, 2 | 3), "it is GGUF version {version}; 2 and 3 are supported");
        let (tensors, keys) = (reader.count("tensors", MAX_TENSORS)?, reader.count("keys", MAX_KEYS)?);

        let mut header = Self { settings: BTreeMap::new(), tensors: Vec::new() };
        for _ in 0..keys {
            let (key, kind) = (reader.name()?, reader.u32()?);
            let value = reader.0;
            reader.skip(kind, 1, 0).with_context(|| format!("key `{}`", key.escape_debug()))?;
            let earlier = header.settings.insert(key, (kind, &value[..value.len() - reader.0.len()]));
            ensure!(earlier.is_none(), "key `{}` is there twice", key.escape_debug());
        }
        for _ in 0..tensors {
            let (name, axes) = (reader.name()?, reader.u32()?);
            ensure!(
                axes <= MAX_AXES,
                "tensor {} has {axes} axes, and the limit is {MAX_AXES}",
                name.escape_debug()
            );
            let mut shape = (0..axes).map(|_| reader.u64()).collect::<Result<Vec<_>>>()?;
            shape.reverse();
            header.tensors.push(TensorInfo { name, shape, kind: reader.u32()?, start: reader.u64()? });
        }
        let alignment: u32 = header.get("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two(), "`general.alignment` is {alignment}, which is no power of two");
        let data = ((room - reader.0.len()) as u64).next_multiple_of(alignment.into());
        header.tensors.iter_mut().for_each(|tensor| tensor.start = tensor.start.saturating_add(data));
        Ok(header)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.settings.keys().copied()
    }

    /// The number, truth value or text at `key`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |&(kind, bytes): &(u32, &[u8])| anyhow::Ok(T::deserialize(Reader(bytes).scalar(kind)?)?);
        self.settings.get(key).map(read).transpose().with_context(|| format!("`{key}` is not valid"))
    }

    /// The array at `key`.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Vec<T>>> {
        let read = |&(kind, bytes): &(u32, &[u8])| {
            ensure!(kind == ARRAY, "it is no array");
            let mut reader = Reader(bytes);
            let (kind, count) = reader.array()?;
            (0..count).map(|_| Ok(T::deserialize(reader.scalar(kind)?)?)).collect()
        };
        self.settings.get(key).map(read).transpose().with_context(|| format!("`{key}` is not valid"))
    }
}
