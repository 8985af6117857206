//! A GGUF file as a checkpoint: its settings become a config, and its tensors stay as they are.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flatmul::DType;
use serde_json::{Value, json};

use super::Config;
use super::architectures::{GgufFamily, gguf_family};
use super::gguf_rotations::Rotations;
use super::tensors::{Entry, Mapped, Tensors};
use crate::files;
use crate::gguf::{Header, TensorInfo};

pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Each key that all architectures have, after the architecture's name, with the place of its value in a config. The first four are required.
const SETTINGS: [(&str, &[&str]); 15] = [
    ("block_count", &["num_hidden_layers"]),
    ("context_length", &["max_position_embeddings"]),
    ("embedding_length", &["hidden_size"]),
    ("attention.head_count", &["num_attention_heads"]),
    ("feed_forward_length", &["intermediate_size"]),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.key_length", &["head_dim"]),
    ("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]),
    ("attention.causal", &["is_causal"]),
    ("rope.freq_base", &["rope_theta"]),
    ("rope.scaling.factor", &["rope_scaling", "factor"]),
    ("rope.scaling.original_context_length", &["rope_scaling", "original_max_position_embeddings"]),
    ("rope.scaling.yarn_beta_fast", &["rope_scaling", "beta_fast"]),
    ("rope.scaling.yarn_beta_slow", &["rope_scaling", "beta_slow"]),
    ("rope.scaling.yarn_truncate", &["rope_scaling", "truncate"]),
];
/// Keys that must equal the head size, unless the architecture reads them.
const HEAD_SIZES: [&str; 2] = ["attention.value_length", "rope.dimension_count"];
/// Keys that are read on their own, or that change no result.
const OTHERS: [&str; 6] = [
    "rope.scaling.type",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",
];
/// Keys that llama.cpp's converter writes, and that llama.cpp does not read for these architectures. The first cannot
/// be taken for the amplitude: it may be a config's `attn_factor`, which transformers ignores too.
const IGNORED: [&str; 2] = ["rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"];

/// ggml's number for each type of block that we read, with a block's elements and bytes.
const BLOCKS: [(u32, &str, u64, u64); 26] = [
    (2, "q4_0", 32, 18),
    (3, "q4_1", 32, 20),
    (6, "q5_0", 32, 22),
    (7, "q5_1", 32, 24),
    (8, "q8_0", 32, 34),
    (10, "q2_k", 256, 84),
    (11, "q3_k", 256, 110),
    (12, "q4_k", 256, 144),
    (13, "q5_k", 256, 176),
    (14, "q6_k", 256, 210),
    (16, "iq2_xxs", 256, 66),
    (17, "iq2_xs", 256, 74),
    (18, "iq3_xxs", 256, 98),
    (19, "iq1_s", 256, 50),
    (20, "iq4_nl", 32, 18),
    (21, "iq3_s", 256, 110),
    (22, "iq2_s", 256, 82),
    (23, "iq4_xs", 256, 136),
    (29, "iq1_m", 256, 56),
    (34, "tq1_0", 256, 54),
    (35, "tq2_0", 256, 66),
    (39, "mxfp4", 32, 17),
    (41, "q1_0", 128, 18),
    (42, "q2_0", 64, 18),
    (142, "pq2_0", 128, 34),
    (143, "ptq1_0", 128, 28),
];
const FLOATS: [(u32, DType); 3] = [(0, DType::F32), (1, DType::F16), (30, DType::BF16)];

/// Opens a file with all its parts. Of a split file, the first has the settings.
pub fn open(path: &Path) -> Result<(Config, Value, Mapped)> {
    let (mut tensors, mut settings, parts) = (Mapped::default(), None, files::paths_of_parts(path));
    let mut embedding = None;
    for part in &parts {
        let mut add = || {
            let map = files::map(part)?;
            let header = Header::parse(&map)?;
            let stated = header.get("split.count")?.unwrap_or(1).max(1);
            ensure!(
                stated == parts.len(),
                "it is one of {stated} parts, so its name must end like -00001-of-{stated:05}.gguf"
            );
            if settings.is_none() {
                settings = Some(Settings::read(&header)?);
            }
            let entry = |tensor: &TensorInfo| {
                Ok((tensor.name.to_owned(), entry(tensor).context(format!("tensor {}", tensor.name))?))
            };
            let entries = header.tensors.iter().map(entry).collect::<Result<Vec<_>>>()?;
            check_apart(&entries)?;
            let found = header.tensors.iter().find(|tensor| tensor.name == "token_embd.weight");
            embedding = embedding.or(found.and_then(|tensor| tensor.shape.first().copied()));
            tensors.add(map, entries)
        };
        add().with_context(|| format!("cannot load {}", part.display()))?;
    }
    let finish = || {
        let Settings { family, mut json, head_sizes, rope_gain, rotations } =
            settings.context("a file has a part")?;
        json["vocab_size"] = embedding.context("tensor token_embd.weight is missing")?.into();
        (family.finish)(&mut json, &|name| !matches!(tensors.get(name), Ok(None)))?;
        let mut config = Config::parse(&json)?;
        (config.names.gguf, config.tied) = (Some(0), None);
        config.ropes.iter_mut().for_each(|rope| rope.amplitude *= rope_gain);
        let largest = config.blocks.iter().filter_map(|block| Some(block.attention()?.head_size)).max();
        for ((key, size), head_size) in head_sizes.into_iter().zip(largest.into_iter().cycle()) {
            ensure!(size == head_size, "`{key}` is {size}, and only the head size {head_size} is supported");
        }
        rotations.map(|rotations| rotations.apply(&mut config)).transpose()?;
        Ok((config, json, tensors))
    };
    finish().with_context(|| path.display().to_string())
}

/// Tensors that overlap have types whose sizes are not the ones that we know.
fn check_apart(entries: &[(String, Entry)]) -> Result<()> {
    let mut sorted = Vec::from_iter(entries.iter().filter(|(_, entry)| !entry.bytes.is_empty()));
    sorted.sort_by_key(|(_, entry)| entry.bytes.start);
    for [(name, entry), (next, later)] in sorted.array_windows() {
        let is_q2_0 = matches!(entry.kind, Some((_, Some(format))) if format.to_string() == "q2_0");
        ensure!(
            entry.bytes.end <= later.bytes.start,
            "tensor {name} overlaps {next}{}",
            if is_q2_0 {
                "; its Q2_0 may have the blocks of 128 of early files, and only those of 64 are supported"
            } else {
                ""
            }
        );
    }
    Ok(())
}

fn entry(tensor: &TensorInfo) -> Result<Entry> {
    let mut shape = tensor.shape.clone();
    let kind = if let Some(&(_, dtype)) = FLOATS.iter().find(|float| float.0 == tensor.kind) {
        (dtype, None)
    } else if let Some(&(_, name, elements, bytes)) = BLOCKS.iter().find(|block| block.0 == tensor.kind) {
        let row = shape.last_mut().filter(|row| row.is_multiple_of(elements));
        let row = row.with_context(|| format!("{:?} is not whole blocks of {name}", tensor.shape))?;
        *row = (*row / elements).saturating_mul(bytes);
        (DType::U8, Some(name.parse()?))
    } else {
        let supported = BLOCKS.map(|block| block.1.to_uppercase()).join(", ");
        bail!("it holds {}, and the supported types are {supported} and floats", type_name(tensor.kind));
    };
    let size = shape.iter().try_fold(kind.0.size() as u64, |size, &extent| size.checked_mul(extent));
    let end = size.and_then(|size| tensor.start.checked_add(size));
    let end = end.with_context(|| format!("its shape {:?} or its offset overflows", tensor.shape))?;
    let shape = shape.into_iter().map(usize::try_from).collect::<Result<_, _>>()?;
    Ok(Entry {
        type_name: type_name(tensor.kind),
        kind: Some(kind),
        shape,
        bytes: tensor.start.try_into()?..end.try_into()?,
    })
}

/// It knows by name only the quantized types that we do not read.
fn type_name(kind: u32) -> String {
    let name = match kind {
        9 => "Q8_1",
        15 => "Q8_K",
        40 => "NVFP4",
        _ => return format!("ggml's type {kind}"),
    };
    name.to_owned()
}

struct Settings {
    family: &'static GgufFamily,
    /// A config, but for its vocabulary.
    json: Value,
    head_sizes: Vec<(String, usize)>,
    /// Multiplies the amplitude that the kind of rope gives.
    rope_gain: f64,
    rotations: Option<Rotations>,
}

impl Settings {
    fn read(header: &Header) -> Result<Self> {
        let name: String =
            header.get("general.architecture")?.context("`general.architecture` is missing")?;
        let family = gguf_family(&name)?;
        let get = |key: &str| {
            let full = format!("{name}.{key}");
            match family.lists.contains(&key).then(|| header.list::<Value>(&full)) {
                Some(Ok(list)) => Ok(list.map(Value::from)),
                _ => header.get::<Value>(&full),
            }
        };
        let is_off = |value: &Value| value == false || value.as_f64() == Some(0.0);
        let is_own = |key: &str| family.keys.iter().any(|own| own.0 == key);
        for key in header.keys().filter_map(|key| key.strip_prefix(&name)?.strip_prefix('.')) {
            let known = SETTINGS.iter().any(|setting| setting.0 == key) || is_own(key);
            let known = known || HEAD_SIZES.contains(&key) || OTHERS.contains(&key) || IGNORED.contains(&key);
            let harmless = known || get(key).is_ok_and(|value| value.as_ref().is_some_and(is_off));
            ensure!(harmless, "`{name}.{key}` is not supported");
        }

        let mut json = json!({
            "model_type": family.model_type, "num_key_value_heads": null, "head_dim": null,
            "rope_scaling": { "factor": get("rope.scale_linear")? },
        });
        let own = family.keys.iter().map(|(key, place)| (*key, std::slice::from_ref(place)));
        for (key, place) in SETTINGS.into_iter().chain(own) {
            match get(key)? {
                Some(value) => *place.iter().fold(&mut json, |json, key| &mut json[key]) = value,
                None => ensure!(!SETTINGS[..4].iter().any(|own| own.0 == key), "`{name}.{key}` is missing"),
            }
        }
        let (rope, kind) = (&mut json["rope_scaling"], get("rope.scaling.type")?.unwrap_or("linear".into()));
        let unscaled = rope["factor"].is_null() || is_off(&rope["factor"]);
        rope["rope_type"] = if kind == "none" || unscaled && (kind == "linear" || kind == "yarn") {
            "default".into()
        } else {
            kind
        };

        let mut head_sizes = Vec::new();
        for key in HEAD_SIZES.into_iter().filter(|key| !is_own(key)).map(|key| format!("{name}.{key}")) {
            head_sizes.extend(header.get(&key)?.map(|size| (key, size)));
        }
        let key = format!("{name}.rope.scaling.attn_factor");
        let rope_gain = header.get(&key)?.unwrap_or(1.0);
        ensure!(rope_gain > 0.0, "`{key}` must be positive, not {rope_gain}");
        Ok(Self { family, json, head_sizes, rope_gain, rotations: Rotations::read(header)? })
    }
}
