//! From a checkpoint to a device: quantizing and packing, on all threads.

use anyhow::{Context, Result};
use flatmul::{Buffer, DType, Device, Format, Precision, Stored, View, quantize};
use rayon::prelude::*;

use super::{Block, Linear, Model, cache_format};
use crate::checkpoint::{Checkpoint, Matrix, paths};

/// Blocks are loaded in this many waves. However many threads there are, only one wave's weights are held twice.
const WAVES: usize = 16;
/// A matrix is quantized in at most this many bands of rows, so that the largest does not leave threads idle.
const BANDS: usize = 16;
const MIN_BAND_ROWS: usize = 256;

/// How [`Model::load`] loads. The default is the command's.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions {
    /// What a float checkpoint is quantized to; every layer must fit it. `None` means affine4-g64 for the layers
    /// that fit that, while the others stay float. A quantized checkpoint is used as it is.
    pub format: Option<Format>,
    /// `None` means `Exact` for f32 activations, and else `High`.
    pub precision: Option<Precision>,
    /// The activations' type. `None` means f32 at `Exact`, and else f16 for an f16 checkpoint and bf16 for others.
    pub dtype: Option<DType>,
    /// Quantizes the KV cache to 4 or 8 bits.
    pub kv_bits: Option<u32>,
    /// Threads that quantize and pack. `None` means one for each core.
    pub threads: Option<usize>,
}

impl Model {
    pub fn load(checkpoint: &Checkpoint, device: &Device, options: LoadOptions) -> Result<Self> {
        let dtype = match (options.dtype, options.precision, checkpoint.dtype()?) {
            (Some(dtype), ..) => dtype,
            (_, Some(Precision::Exact), _) => DType::F32,
            (.., DType::F16) => DType::F16,
            _ => DType::BF16,
        };
        let default_precision = if dtype == DType::F32 { Precision::Exact } else { Precision::High };
        let loader =
            Loader { checkpoint, device, format: options.format, quantizes: !checkpoint.is_quantized() };
        let config = checkpoint.config();
        let cache_format = options.kv_bits.map(|bits| cache_format(bits, config.head_size)).transpose()?;
        on_threads(options.threads, || {
            // The largest matrices go first, while there is the most room for their second copies.
            let end = |path: &str| loader.linear(&[(path.to_owned(), [config.vocabulary, config.hidden])]);
            let embedding = end(paths::EMBEDDING)?.parts.remove(0);
            let head = match checkpoint.is_tied() {
                true => {
                    let bias =
                        loader.bias(&[(paths::HEAD.to_owned(), [config.vocabulary, config.hidden])])?;
                    Linear { parts: vec![embedding.clone()], bias }
                }
                false => end(paths::HEAD)?,
            };
            let mut blocks = Vec::new();
            while blocks.len() < config.blocks {
                let wave = blocks.len()..config.blocks.min(blocks.len() + config.blocks.div_ceil(WAVES));
                blocks.extend(
                    wave.into_par_iter().map(|index| loader.block(index)).collect::<Result<Vec<_>>>()?,
                );
            }
            Ok(Self {
                device: device.clone(),
                config: config.clone(),
                dtype,
                precision: options.precision.unwrap_or(default_precision),
                cache_format,
                embedding,
                blocks,
                norm: loader.norm(paths::NORM)?,
                head,
            })
        })
    }
}

/// Runs `work` on a pool whose threads have ended when this returns, so that none competes with decoding.
fn on_threads<T: Send>(threads: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let mut handles = Vec::new();
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).spawn_handler(|thread| {
        handles.push(std::thread::Builder::new().spawn(|| thread.run())?);
        Ok(())
    });
    let result = builder.build()?.install(work);
    for handle in handles {
        handle.join().expect("rayon hands a task's panic to `install`");
    }
    result
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    device: &'a Device,
    format: Option<Format>,
    quantizes: bool,
}

impl<'a> Loader<'a> {
    fn block(&self, index: usize) -> Result<Block> {
        let config = self.checkpoint.config();
        let [first, second] = config.block_norms(index).map(|path| self.norm(&path));
        let products: Vec<_> =
            config.products(index).par_iter().map(|layers| self.linear(layers)).collect::<Result<_>>()?;
        let products = products.try_into().ok().context("a block has four products")?;
        Ok(Block { norms: [first?, second?], products })
    }

    fn norm(&self, path: &str) -> Result<Buffer> {
        Ok(self.device.upload(self.checkpoint.norm(path)?)?)
    }

    fn linear(&self, layers: &[(String, [usize; 2])]) -> Result<Linear> {
        let bands = layers.par_iter().map(|(path, shape)| self.bands(path, *shape).context(path.clone()));
        let bands = bands.collect::<Result<Vec<_>>>()?;
        let bands: Vec<&Stored> = bands.iter().flatten().collect();
        let encoding = |stored: &Stored| (stored.format(), stored.scales().map(|scales| scales.dtype()));
        let parts =
            bands.chunk_by(|a, b| encoding(a) == encoding(b)).map(|same| self.device.prepare_siblings(same));
        Ok(Linear { parts: parts.collect::<Result<_, _>>()?, bias: self.bias(layers)? })
    }

    /// A layer's weights in their final format, as bands of rows. Preparing them as siblings joins them again.
    fn bands(&self, path: &str, shape @ [rows, columns]: [usize; 2]) -> Result<Vec<Stored<'a>>> {
        let floats = match self.checkpoint.matrix(path, shape)? {
            Matrix::Quantized(stored) => return Ok(vec![stored]),
            Matrix::Float(floats) => floats,
        };
        let default = Format::affine(4, 64)?;
        let fits = default.group_size().is_some_and(|group| columns.is_multiple_of(group));
        let format = self.format.or(fits.then_some(default)).filter(|_| self.quantizes);
        let Some(format) = format.filter(|&format| Format::dense(floats.dtype()).ok() != Some(format)) else {
            return Ok(vec![Stored::dense(floats)?]);
        };
        let height = rows.div_ceil(BANDS).next_multiple_of(MIN_BAND_ROWS);
        let band = |index: usize| {
            quantize(floats.narrow(0, index * height..rows.min((index + 1) * height))?, format)
        };
        Ok((0..rows.div_ceil(height)).into_par_iter().map(band).collect::<Result<_, _>>()?)
    }

    fn bias(&self, layers: &[(String, [usize; 2])]) -> Result<Option<Buffer>> {
        let (mut joined, mut found) = (Vec::new(), false);
        for (path, [outputs, _]) in layers {
            let start = joined.len();
            joined.resize(start + outputs, 0.0f32);
            if let Some(bias) = self.checkpoint.bias(path, *outputs)? {
                quantize(bias.reshape(&[1, *outputs])?, Format::dense(DType::F32)?)?
                    .codes()
                    .read(&mut joined[start..])?;
                found = true;
            }
        }
        Ok(found.then(|| self.device.upload(View::from_slice(&joined, &[joined.len()])?)).transpose()?)
    }
}
