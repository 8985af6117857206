//! From a checkpoint to a device: quantizing and packing, on all threads.

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, DType, Device, Format, Precision, Stored, View};
use rayon::prelude::*;

use super::basis;
use super::cache::{self, KvBits};
use super::linear::Part;
use super::tensors::{Floats, Tensors};
use super::{BLOCK_CACHE_BYTES, DraftHead, Linear, Model, PAGE_TOKENS, Setup, Stack};
use crate::checkpoint::{Checkpoint, Group, Layer, Matrix, Recipe, Target, bytes_of, check_finite, widened};
use crate::pool;

/// Blocks are loaded in this many waves. However many threads there are, only one wave's weights are held twice.
const WAVES: usize = 16;
/// A matrix is quantized in at most this many bands of rows, so that the largest does not leave threads idle.
const BANDS: usize = 16;
const MIN_BAND_ROWS: usize = 256;

/// How [`Model::load`] loads. The default is the command's.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions {
    /// What a float checkpoint is quantized to, where `None` is `auto`. A quantized checkpoint is used as it is.
    pub format: Option<Format>,
    /// The most bits a weight that `auto` may spend. `None` means a number that follows from the model's size.
    pub bits_per_weight: Option<f64>,
    /// `None` means `Exact` for f32 activations, and else `High`.
    pub precision: Option<Precision>,
    /// The activations' type. `None` means f32 at `Exact`, and else f16 for an f16 checkpoint and bf16 for others.
    pub dtype: Option<DType>,
    /// Quantizes the KV cache.
    pub kv_bits: Option<KvBits>,
    /// Threads that quantize and pack. `None` means one for each core.
    pub threads: Option<usize>,
}

impl Model {
    pub fn load(checkpoint: &Checkpoint, device: &Device, options: LoadOptions) -> Result<Self> {
        let config = checkpoint.config();
        ensure!(
            !config.is_draft_head(),
            "the checkpoint only drafts for another model; give it as `--draft`"
        );
        pool::run(options.threads, || {
            let recipe = Recipe::new(checkpoint, options.format, options.bits_per_weight)?;
            let dtype = match (options.dtype, options.precision, recipe.rounded(checkpoint.dtype()?)) {
                (Some(dtype), ..) => dtype,
                (_, Some(Precision::Exact), _) => DType::F32,
                (.., DType::F16) if !config.overflows_f16 => DType::F16,
                _ => DType::BF16,
            };
            let default_precision = if dtype == DType::F32 { Precision::Exact } else { Precision::High };
            let (precision, kv_bits) = (options.precision.unwrap_or(default_precision), options.kv_bits);
            let setup = Setup { device: device.clone(), config: config.clone(), dtype, precision, kv_bits };
            let mut token_bytes = 1;
            for attention in config.blocks.iter().filter_map(|block| block.attention()) {
                token_bytes = token_bytes.max(cache::token_bytes(&setup, attention)?);
            }
            let loader = Loader { checkpoint, device, dtype, recipe: &recipe };
            // The largest matrices go first, while there is the most room for their second copies.
            let embedding = loader.linear(&[config.embedding()])?;
            let head = match checkpoint.is_tied() {
                true => {
                    let Part { weights, rotation, .. } = &embedding.parts[0];
                    let part = Part {
                        weights: weights.clone(),
                        bias: loader.bias(&[config.head()])?,
                        rotation: rotation.clone(),
                    };
                    Linear { parts: vec![part], ..embedding }
                }
                false => loader.linear(&[config.head()])?,
            };
            let cache_cap = (BLOCK_CACHE_BYTES / token_bytes).next_multiple_of(PAGE_TOKENS);
            Ok(Self { stack: Stack::load(checkpoint, setup, recipe)?, embedding, head, cache_cap })
        })
    }
}

impl DraftHead {
    /// Loads a DFlash checkpoint, or the result of [`Checkpoint::mtp`], to draft for `target`. It gets that model's device and
    /// arithmetic, so only the format and the threads of `options` count.
    pub fn load(checkpoint: &Checkpoint, target: &Model, options: LoadOptions) -> Result<Self> {
        Self::check(checkpoint.config(), target.config())?;
        let Setup { device, dtype, precision, .. } = &target.stack.setup;
        let setup = Setup {
            device: device.clone(),
            config: checkpoint.config().clone(),
            dtype: *dtype,
            precision: *precision,
            kv_bits: None,
        };
        pool::run(options.threads, || {
            Stack::load(checkpoint, setup, Recipe::new(checkpoint, options.format, options.bits_per_weight)?)
                .map(Self)
        })
    }
}

impl Stack {
    fn load(checkpoint: &Checkpoint, setup: Setup, recipe: Recipe) -> Result<Self> {
        let (config, loader) = (
            &setup.config,
            Loader { checkpoint, device: &setup.device, dtype: setup.dtype, recipe: &recipe },
        );
        let (outer, count, mut blocks) = (loader.group(config.outer())?, config.blocks.len(), Vec::new());
        while blocks.len() < count {
            let wave = (blocks.len()..count.min(blocks.len() + count.div_ceil(WAVES))).into_par_iter();
            blocks.extend(wave.map(|index| loader.group(config.block(index))).collect::<Result<Vec<_>>>()?);
        }
        Ok(Self { setup, recipe, blocks, outer })
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    device: &'a Device,
    /// Of the activations.
    dtype: DType,
    recipe: &'a Recipe,
}

impl<'a> Loader<'a> {
    fn group(&self, Group { vectors, products }: Group) -> Result<Tensors> {
        let linears = products.par_iter().map(|layers| Ok((layers[0].product, self.linear(layers)?)));
        let vectors = vectors.iter().map(|vector| {
            let (dtype, values) = self.recipe.values(self.checkpoint, vector)?;
            Ok((vector.purpose, Floats { dtype, values }))
        });
        Ok(Tensors { linears: linears.collect::<Result<_>>()?, vectors: vectors.collect::<Result<_>>()? })
    }

    fn linear(&self, layers: &[Layer]) -> Result<Linear> {
        // For each layer and each of its experts, the bands.
        let bands = layers.par_iter().map(|layer| {
            let matrices = self.checkpoint.matrices(layer)?.into_par_iter();
            matrices
                .map(|matrix| self.bands(layer, matrix))
                .collect::<Result<Vec<_>>>()
                .context(layer.path.clone())
        });
        let mut bands = bands.collect::<Result<Vec<_>>>()?;
        let bytes = bands.iter().flatten().flatten().map(bytes_of).sum();
        fn encoding<'a>(layer: &'a [Vec<Stored>]) -> (Format, Option<DType>, Vec<Option<&'a [u32]>>) {
            let (first, orders) = (&layer[0][0], layer.iter().map(|expert| expert[0].order()));
            (first.format(), first.scales().map(|scales| scales.dtype()), orders.collect())
        }
        let experts = layers[0].experts;
        let mut rotations =
            layers.iter().map(|layer| self.checkpoint.rotation(layer)).collect::<Result<Vec<_>>>()?;
        // Floats beside a rotated layer are put in its basis. They then take its input, and need no norm of their own.
        for index in 1..layers.len() {
            let is_float = bands[index].iter().flatten().all(|band| band.scales().is_none());
            if let (Some((block, signs)), None, true) = (&rotations[0], &rotations[index], is_float) {
                for band in bands[index].iter_mut().flatten() {
                    *band = basis::rotate(band, *block, signs, self.dtype)?;
                }
                rotations[index] = rotations[0].clone();
            }
        }
        let indices = Vec::from_iter(0..layers.len());
        let is_alike = |&a: &usize, &b: &usize| {
            encoding(&bands[a]) == encoding(&bands[b]) && rotations[a] == rotations[b]
        };
        let parts = indices.chunk_by(is_alike).map(|same| {
            let same = same[0]..same[0] + same.len();
            let siblings = (0..experts.unwrap_or(1))
                .flat_map(|expert| bands[same.clone()].iter().flat_map(move |layer| &layer[expert]));
            let weights = self.device.prepare_siblings(&Vec::from_iter(siblings))?;
            Ok(Part { weights, rotation: rotations[same.start].clone(), bias: self.bias(&layers[same])? })
        });
        let parts = parts.collect::<Result<_>>().context(layers[0].path.clone())?;
        Ok(Linear { parts, experts, bytes, is_table: layers[0].is_table() })
    }

    /// A matrix in its final format, as bands of rows. Preparing them as siblings joins them again.
    fn bands(&self, layer: &Layer, matrix: Matrix<'a>) -> Result<Vec<Stored<'a>>> {
        let floats = match matrix {
            Matrix::Quantized(stored) => return Ok(vec![stored]),
            Matrix::Foreign(foreign) => {
                let stored = foreign.read()?;
                return check_finite("it", &stored).map(|()| vec![stored]);
            }
            Matrix::Float(floats) => floats,
        };
        let target = self.recipe.target(layer);
        if target == Target::floats(floats.dtype()) {
            return Ok(vec![Stored::dense(floats)?]);
        }
        let rows = layer.shape[0];
        let height = rows.div_ceil(BANDS).next_multiple_of(MIN_BAND_ROWS);
        let importance = self.recipe.importance(self.checkpoint, layer, floats)?;
        let band = |index: usize| {
            target.encode_with(
                floats.narrow(0, index * height..rows.min((index + 1) * height))?,
                importance.as_deref(),
            )
        };
        (0..rows.div_ceil(height)).into_par_iter().map(band).collect()
    }

    /// That of some layers side by side, for each expert in turn.
    fn bias(&self, layers: &[Layer]) -> Result<Option<Buffer>> {
        let of_layer = |layer| {
            self.checkpoint.bias(layer)?.map(|bias| widened(self.recipe.vector(bias)?.codes())).transpose()
        };
        let biases = layers.iter().map(of_layer).collect::<Result<Vec<_>>>()?;
        if biases.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut joined = Vec::new();
        for expert in 0..layers[0].experts.unwrap_or(1) {
            for (&Layer { shape: [outputs, _], .. }, bias) in layers.iter().zip(&biases) {
                joined.extend(
                    (0..outputs)
                        .map(|output| bias.as_ref().map_or(0.0, |bias| bias[expert * outputs + output])),
                );
            }
        }
        Ok(Some(self.device.upload(View::from_slice(&joined, &[joined.len()])?)?))
    }
}
