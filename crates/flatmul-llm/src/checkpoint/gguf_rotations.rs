//! The keys with which Prism's GGUF files, such as Bonsai 2's, say that weights are in a rotated basis.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

use super::Config;
use super::layers::Product;
use crate::gguf::Header;

const PREFIX: &str = "prism.hadamard.";
const KEYS: [&str; 11] = [
    "version",
    "transform",
    "axis",
    "block_size",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "weight_names",
    "inverse_weight_names",
    "gdn_v_grouped",
    "tied_output",
];

pub struct Rotations {
    block: usize,
    /// The tensors whose input is rotated, and the tables whose rows are rotated back.
    products: Vec<String>,
    tables: Vec<String>,
    /// The signs of each width of input. A file without them has all ones.
    signs: Option<HashMap<usize, Vec<f32>>>,
    is_grouped: bool,
}

fn required<T: DeserializeOwned>(header: &Header, key: &str) -> Result<T> {
    header.get(&format!("{PREFIX}{key}"))?.with_context(|| format!("`{PREFIX}{key}` is missing"))
}

fn list<T: DeserializeOwned>(header: &Header, key: &str) -> Result<Vec<T>> {
    Ok(header.list(&format!("{PREFIX}{key}"))?.unwrap_or_default())
}

/// The file has the signs of all widths in one list.
fn signs(header: &Header) -> Result<HashMap<usize, Vec<f32>>> {
    let (widths, values) = (list::<usize>(header, "sign_widths")?, list::<f32>(header, "sign_values")?);
    ensure!(
        values.iter().all(|sign| sign.abs() == 1.0),
        "`{PREFIX}sign_values` holds other numbers than 1 and -1"
    );
    let total = widths.iter().fold(0usize, |total, &width| total.saturating_add(width));
    ensure!(
        total == values.len(),
        "`{PREFIX}sign_widths` add up to {total}, and there are {} signs",
        values.len()
    );
    let mut values = values.into_iter();
    Ok(widths.into_iter().map(|width| (width, values.by_ref().take(width).collect())).collect())
}

impl Rotations {
    pub fn read(header: &Header) -> Result<Option<Self>> {
        let keys = Vec::from_iter(header.keys().filter_map(|key| key.strip_prefix(PREFIX)));
        if keys.is_empty() {
            return Ok(None);
        } else if let Some(key) = keys.iter().find(|key| !KEYS.contains(key)) {
            bail!("`{PREFIX}{key}` is not supported");
        }
        // Version 2 only adds that a rotated embedding may serve as the output layer.
        let version: usize = required(header, "version")?;
        ensure!(matches!(version, 1 | 2), "`{PREFIX}version` is {version}, and 1 and 2 are supported");
        for (key, known) in
            [("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")]
        {
            let value: String = required(header, key)?;
            ensure!(value == known, "`{PREFIX}{key}` is `{value}`, and only `{known}` is supported");
        }
        let signs = match required::<String>(header, "sign_mode")?.as_str() {
            "explicit" => Some(signs(header)?),
            "identity" => None,
            other => bail!("`{PREFIX}sign_mode` is `{other}`, and `explicit` and `identity` are supported"),
        };
        Ok(Some(Self {
            block: required(header, "block_size")?,
            products: list(header, "weight_names")?,
            tables: list(header, "inverse_weight_names")?,
            signs,
            is_grouped: header.get(&format!("{PREFIX}gdn_v_grouped"))?.unwrap_or(false),
        }))
    }

    /// Enters them in the config of the same file.
    pub fn apply(self, config: &mut Config) -> Result<()> {
        let Self { block, products, tables, signs, is_grouped } = self;
        ensure!(!products.is_empty(), "`{PREFIX}weight_names` names no tensor");
        let layers = HashMap::<_, _>::from_iter(
            config.layers().map(|layer| (format!("{}.weight", layer.path), layer)),
        );
        for (key, names, are_tables) in
            [("weight_names", products, false), ("inverse_weight_names", tables, true)]
        {
            for name in names {
                let fits = |layer: &&super::Layer| match are_tables {
                    true => layer.product == Product::Embedding,
                    false => !layer.is_table() && layer.experts.is_none(),
                };
                let layer = layers.get(&name).filter(fits);
                let layer = layer
                    .with_context(|| format!("`{PREFIX}{key}` has {name}, which cannot be rotated so"))?;
                let width = layer.shape[1];
                ensure!(
                    block.is_power_of_two() && (32..=4096).contains(&block) && width.is_multiple_of(block),
                    "`{PREFIX}block_size` is {block}; a block is a power of two from 32 to 4096 that divides the {width} inputs of {name}"
                );
                let own = signs.as_ref().map_or(Some(vec![1.0; width]), |signs| signs.get(&width).cloned());
                let own =
                    own.with_context(|| format!("`{PREFIX}sign_widths` lacks the {width} inputs of {name}"))?;
                config.signs.insert(width, own);
                config.rotations.insert(layer.path.clone(), block);
            }
        }
        let mut outputs = layers.values().filter(|layer| layer.path.ends_with(".ssm_out"));
        ensure!(
            !is_grouped || outputs.all(|layer| config.rotations.contains_key(&layer.path)),
            "with `{PREFIX}gdn_v_grouped`, `{PREFIX}weight_names` must have every `ssm_out`"
        );
        config.has_grouped_outputs = is_grouped;
        Ok(())
    }
}
