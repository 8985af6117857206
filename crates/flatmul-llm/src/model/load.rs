//! From a checkpoint to a device: quantizing and packing, on all threads.

use anyhow::{Context, Result};
use flatmul::{Buffer, DType, Device, Format, Precision, Stored, View};
use rayon::prelude::*;

use super::attention::SelfAttention;
use super::block::{Block, Mixer, Mlp};
use super::cache::{KvBits, Storage};
use super::experts::Mixture;
use super::mlp::Gated;
use super::{Linear, Model, Setup};
use crate::checkpoint::{Checkpoint, Layer, Matrix, Norm, Recipe, Target, bytes_of, check_finite, widened};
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
        let storage = Storage::new(options.kv_bits, config.head_size)?;
        pool::run(options.threads, || {
            let recipe = Recipe::new(checkpoint, options.format, options.bits_per_weight)?;
            let dtype = match (options.dtype, options.precision, recipe.rounded(checkpoint.dtype()?)) {
                (Some(dtype), ..) => dtype,
                (_, Some(Precision::Exact), _) => DType::F32,
                (.., DType::F16) => DType::F16,
                _ => DType::BF16,
            };
            let default_precision = if dtype == DType::F32 { Precision::Exact } else { Precision::High };
            let loader = Loader { checkpoint, device, recipe: &recipe };
            // The largest matrices go first, while there is the most room for their second copies.
            let table = loader.linear(&[config.embedding()])?;
            let embedding = table.parts[0].clone();
            let head = match checkpoint.is_tied() {
                true => Linear { bias: loader.bias(&[config.head()])?, ..table },
                false => loader.linear(&[config.head()])?,
            };
            let mut blocks = Vec::new();
            while blocks.len() < config.blocks {
                let wave = blocks.len()..config.blocks.min(blocks.len() + config.blocks.div_ceil(WAVES));
                blocks.extend(
                    wave.into_par_iter().map(|index| loader.block(index)).collect::<Result<Vec<_>>>()?,
                );
            }
            let precision = options.precision.unwrap_or(default_precision);
            Ok(Self {
                setup: Setup { device: device.clone(), config: config.clone(), dtype, precision, storage },
                embedding,
                blocks,
                norm: loader.norm(&config.last_norm())?,
                head,
                recipe,
            })
        })
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    device: &'a Device,
    recipe: &'a Recipe,
}

impl<'a> Loader<'a> {
    fn block(&self, index: usize) -> Result<Block> {
        let config = self.checkpoint.config();
        let layers = config.block(index);
        let [first, second] = layers.norms.each_ref().map(|norm| self.norm(norm));
        let products: Vec<_> =
            layers.products.par_iter().map(|layers| self.linear(layers)).collect::<Result<_>>()?;
        let head_norms = layers.head_norms.map(|[queries, keys]| {
            let repeated = |norm, heads| anyhow::Ok(self.widened(self.checkpoint.norm(norm)?)?.repeat(heads));
            let all = [repeated(&queries, config.heads)?, repeated(&keys, config.kv_heads)?].concat();
            anyhow::Ok(
                self.device
                    .upload(View::from_slice(&all, &[config.heads + config.kv_heads, config.head_size])?)?,
            )
        });
        let [qkv, output, gate_and_up, down] =
            products.try_into().ok().context("a block has four products")?;
        Ok(Block {
            norms: [first?, second?],
            mixer: Mixer::Attention(SelfAttention { qkv, head_norms: head_norms.transpose()?, output }),
            mlp: match layers.router {
                Some(router) => Mlp::Experts(Mixture { router: self.linear(&[router])?, gate_and_up, down }),
                None => Mlp::Gated(Gated { gate_and_up, down }),
            },
        })
    }

    fn norm(&self, norm: &Norm) -> Result<Buffer> {
        let row = self.recipe.vector(self.checkpoint.norm(norm)?)?;
        Ok(self.device.upload(row.codes().reshape(&[norm.size])?)?)
    }

    /// The values that the recipe gives a norm or a bias.
    fn widened(&self, vector: View<'_>) -> Result<Vec<f32>> {
        widened(self.recipe.vector(vector)?.codes())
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
        let bands = bands.collect::<Result<Vec<_>>>()?;
        fn encoding<'a>(layer: &'a [Vec<Stored>]) -> (Format, Option<DType>, Vec<Option<&'a [u32]>>) {
            let (first, orders) = (&layer[0][0], layer.iter().map(|expert| expert[0].order()));
            (first.format(), first.scales().map(|scales| scales.dtype()), orders.collect())
        }
        let experts = layers[0].experts;
        let parts = bands.chunk_by(|a, b| encoding(a) == encoding(b)).map(|same| {
            let siblings = (0..experts.unwrap_or(1))
                .flat_map(|expert| same.iter().flat_map(move |layer| &layer[expert]));
            self.device.prepare_siblings(&Vec::from_iter(siblings))
        });
        let parts = parts.collect::<Result<_, _>>().context(layers[0].path.clone())?;
        let bytes = bands.iter().flatten().flatten().map(bytes_of).sum();
        Ok(Linear { parts, bias: self.bias(layers)?, experts, bytes })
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

    fn bias(&self, layers: &[Layer]) -> Result<Option<Buffer>> {
        let (mut joined, mut found) = (Vec::new(), false);
        for layer in layers {
            let bias = self.checkpoint.bias(layer)?.map(|bias| self.widened(bias)).transpose()?;
            found |= bias.is_some();
            joined.extend(bias.unwrap_or_else(|| vec![0.0; layer.shape[0]]));
        }
        Ok(found.then(|| self.device.upload(View::from_slice(&joined, &[joined.len()])?)).transpose()?)
    }
}
