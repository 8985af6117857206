//! Writing a checkpoint's weights and config as mlx-lm does, a few rows at a time.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flatmul::{DType, Stored, View};
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Map, json};

use super::recipe::arrays;
use super::shards::{INDEX, SINGLE, stored_type};
use super::{Checkpoint, Layer, Matrix, Recipe, Target, quantization, range};

/// A file takes no further layer that would bring it above this.
const SHARD_BYTES: usize = 5 << 30;
/// The weights that one thread quantizes at a time, and how many such bands are in memory.
const BAND: usize = 1 << 18;
const BANDS: usize = 64;

/// What became of one layer.
#[derive(Clone, Debug, Serialize)]
pub struct LayerReport {
    pub layer: String,
    pub format: String,
    pub shape: Vec<usize>,
    /// The L2 norm of the change in its weights, over that of the weights.
    pub error: f64,
}

enum Content<'a> {
    Vector(Stored<'a>),
    Layer(Layer, Target),
}

/// Tensors that are made together, each with its name, type and shape.
struct Item<'a> {
    content: Content<'a>,
    tensors: Vec<(String, DType, Vec<usize>)>,
}

fn bytes_in((_, dtype, shape): &(String, DType, Vec<usize>)) -> usize {
    dtype.size() * shape.iter().product::<usize>()
}

impl Checkpoint {
    /// Writes this float checkpoint's weights and `config.json` to `folder`. An error of `report` ends the work.
    pub(crate) fn write(
        &self,
        folder: &Path,
        recipe: &Recipe,
        report: &mut dyn FnMut(LayerReport) -> Result<()>,
    ) -> Result<()> {
        let (items, mut json) = (self.items(recipe)?, self.json.clone());
        let formats = items.iter().filter_map(|item| match &item.content {
            Content::Layer(layer, target) => Some((&layer.path, target.format?)),
            Content::Vector(_) => None,
        });
        if let Some(default) = recipe.usual.or(formats.clone().next().map(|first| first.1)) {
            json["quantization"] = quantization::settings(default)?;
            for (path, format) in formats.filter(|own| own.1 != default) {
                json["quantization"][path] = quantization::settings(format)?;
            }
            json["quantization_config"] = json["quantization"].clone();
        }
        json["tie_word_embeddings"] = self.is_tied().into();
        if json["text_config"].is_object() {
            json["text_config"]["tie_word_embeddings"] = self.is_tied().into();
        }
        // Tensors get the names of the whole model, so mlx-lm must take it for that.
        if let Some(whole) = json["model_type"].as_str().and_then(|kind| kind.strip_suffix("_text"))
            && !self.config.names.prefix.is_empty()
        {
            json["model_type"] = whole.into();
        }

        let (mut shards, mut filled, mut total) = (Vec::<Vec<Item>>::new(), 0, 0);
        for item in items {
            let bytes: usize = item.tensors.iter().map(bytes_in).sum();
            match shards.last_mut().filter(|_| filled + bytes <= SHARD_BYTES) {
                Some(shard) => shard.push(item),
                None => {
                    shards.push(vec![item]);
                    filled = 0;
                }
            }
            (filled, total) = (filled + bytes, total + bytes);
        }
        let mut files = Map::new();
        for (shard, number) in shards.iter().zip(1..) {
            let count = shards.len();
            let name = if count == 1 {
                SINGLE.to_owned()
            } else {
                format!("model-{number:05}-of-{count:05}.safetensors")
            };
            self.write_shard(&folder.join(&name), shard, recipe, report)?;
            files.extend(
                shard.iter().flat_map(|item| &item.tensors).map(|tensor| (tensor.0.clone(), json!(name))),
            );
        }
        let index = json!({ "metadata": { "total_size": total }, "weight_map": files });
        for (name, json) in [(INDEX, index), ("config.json", json)] {
            std::fs::write(folder.join(name), format!("{json:#}\n")).context(name)?;
        }
        Ok(())
    }

    fn float_matrices(&self, layer: &Layer) -> Result<Vec<View<'_>>> {
        let floats = self.matrices(layer)?.into_iter().map(|matrix| match matrix {
            Matrix::Float(floats) => Ok(floats),
            Matrix::Quantized(stored) => bail!("{} is already quantized, to {}", layer.path, stored.format()),
            Matrix::Foreign(_) => bail!("{} is already quantized", layer.path),
        });
        floats.collect()
    }

    fn items<'a>(&'a self, recipe: &Recipe) -> Result<Vec<Item<'a>>> {
        let vector = |name, shape, row: Stored<'a>| Item {
            tensors: vec![(name, row.codes().dtype(), shape)],
            content: Content::Vector(row),
        };
        let mut items = Vec::new();
        for own in self.config.vectors() {
            items.push(vector(own.name.clone(), own.shape.clone(), recipe.converted(self, &own)?));
        }
        for layer in self.config.layers() {
            if let Some(bias) = self.bias(&layer)? {
                let shape = layer.experts.into_iter().chain([layer.shape[0]]).collect();
                items.push(vector(format!("{}.bias", layer.path), shape, recipe.vector(bias)?));
            }
            if self.borrows_weights(&layer) {
                continue;
            }
            // A first row shows the arrays' types and widths.
            let target = recipe.target(&layer);
            let row = target.encode(self.float_matrices(&layer)?[0].narrow(0, 0..1)?)?;
            let tensors = arrays(&row).zip(["weight", "scales", "biases"]).map(|(array, suffix)| {
                let shape = layer.experts.into_iter().chain([layer.shape[0], array.shape()[1]]);
                (format!("{}.{suffix}", layer.path), array.dtype(), shape.collect())
            });
            items.push(Item { tensors: tensors.collect(), content: Content::Layer(layer, target) });
        }
        Ok(items)
    }

    fn write_shard(
        &self,
        path: &Path,
        items: &[Item],
        recipe: &Recipe,
        report: &mut dyn FnMut(LayerReport) -> Result<()>,
    ) -> Result<()> {
        let (mut header, mut end) = (json!({ "__metadata__": { "format": "mlx" } }), 0);
        for tensor @ (name, dtype, shape) in items.iter().flat_map(|item| &item.tensors) {
            let dtype = stored_type(*dtype)?;
            header[name] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes_in(tensor)] });
            end += bytes_in(tensor);
        }
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');

        let name = path.file_name().unwrap_or_default().display().to_string();
        let mut file = BufWriter::new(File::create_new(path).context(name.clone())?);
        let mut put = |bytes: &[u8]| file.write_all(bytes).with_context(|| name.clone());
        put(&(header.len() as u64).to_le_bytes())?;
        put(&header)?;
        for Item { content, .. } in items {
            match content {
                Content::Vector(row) => put(&row.codes().bytes()?)?,
                Content::Layer(layer, _) => report(self.write_layer(layer, recipe, &mut put)?)?,
            }
        }
        file.flush().and_then(|()| file.get_ref().sync_all()).context(name)
    }

    /// The codes go out as they are made. The scales and biases, which follow them, wait in memory.
    fn write_layer(
        &self,
        layer: &Layer,
        recipe: &Recipe,
        put: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<LayerReport> {
        let ([rows, columns], matrices) = (layer.shape, self.float_matrices(layer)?);
        let (height, target) = (BAND.div_ceil(columns), recipe.target(layer));
        let matrices =
            matrices.into_par_iter().map(|matrix| Ok((matrix, recipe.importance(self, layer, matrix)?)));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let starts =
            matrices.iter().flat_map(|matrix| (0..rows).step_by(height).map(move |first| (matrix, first)));
        let (mut waiting, mut squares) = ([Vec::new(), Vec::new()], [0.0; 2]);
        for wave in Vec::from_iter(starts).chunks(BANDS) {
            let bands = wave.par_iter().map(|&((matrix, importance), first)| {
                let floats = matrix.narrow(0, first..rows.min(first + height))?;
                let stored = target.encode_with(floats, importance.as_deref())?;
                let sums = range::squares(floats, &stored)?;
                Ok((stored, sums))
            });
            for (stored, sums) in bands.collect::<Result<Vec<_>>>()? {
                put(&stored.codes().bytes()?)?;
                for (waiting, array) in waiting.iter_mut().zip(arrays(&stored).skip(1)) {
                    waiting.extend_from_slice(&array.bytes()?);
                }
                squares = [squares[0] + sums[0], squares[1] + sums[1]];
            }
        }
        waiting.iter().try_for_each(|bytes| put(bytes))?;
        Ok(LayerReport {
            layer: layer.path.clone(),
            format: target.format.map_or(target.dtype.to_string(), |format| format.to_string()),
            shape: layer.experts.into_iter().chain(layer.shape).collect(),
            error: (squares[0] / squares[1].max(f64::MIN_POSITIVE)).sqrt(),
        })
    }
}
