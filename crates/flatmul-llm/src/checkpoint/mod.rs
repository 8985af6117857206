//! A model as it is stored: its settings and its named tensors.

mod architectures;
mod budget;
mod choice;
mod config;
mod gguf;
mod gguf_rotations;
mod importance;
mod layers;
mod quantization;
pub mod random;
mod range;
mod recipe;
mod rope;
mod settings;
mod shards;
mod spelling;
mod target;
mod tensors;
mod tying;
mod write;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use flatmul::{DType, Format, Quantization, QuantizedLayer, Stored, View, quantize};
use serde_json::Value;

use config::Gains;
pub use config::{AttentionConfig, BlockConfig, Config, MixerConfig};
pub(crate) use config::{BlockDrafting, DeltaConfig, Drafting, Experts, Keys};
pub(crate) use layers::{Group, Product, Purpose};
pub use layers::{Layer, Vector};
pub(crate) use quantization::{MODELOPT, check_format};
pub(crate) use range::check_finite;
pub use recipe::Recipe;
pub(crate) use recipe::bytes_of;
pub(crate) use shards::{INDEX, shard_names};
use spelling::Spelled;
pub(crate) use target::Target;
use tensors::{Tensor, Tensors};
use tying::Tying;
pub use write::LayerReport;

use crate::files;

/// A layer's weights, or one expert's, as they are stored.
pub enum Matrix<'a> {
    Float(View<'a>),
    Quantized(Stored<'a>),
    /// In the layout of AWQ, GPTQ or another such tool. Reading it takes time and memory.
    Foreign(QuantizedLayer<'a>),
}

/// A model's settings and tensors. Tensors in files are mapped, not read.
pub struct Checkpoint {
    config: Config,
    /// What `config` was read from.
    json: Value,
    /// As they are saved, and as mlx-lm would name them.
    stored: Arc<dyn Tensors>,
    tensors: Spelled,
    tying: Tying,
    /// The names that nothing has asked for yet.
    unread: Mutex<BTreeSet<String>>,
}

impl Checkpoint {
    /// Opens a folder as transformers, mlx-lm or a quantizing tool writes one, or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        let (config, json, tensors) = if path.is_dir() {
            let file = path.join("config.json");
            let json = files::json(&file, files::SETTINGS_MIB)?;
            let mut config = Config::parse(&json).with_context(|| file.display().to_string())?;
            let file = path.join(MODELOPT);
            if !config.quantization.is_stated()
                && let Some(settings) = files::optional_json(&file, files::SETTINGS_MIB)?
            {
                let found = quantization::Quantization::of_other_tool(&settings);
                config.quantization = found.with_context(|| file.display().to_string())?;
            }
            (config, json, shards::open(path)?)
        } else {
            gguf::open(path)?
        };
        Self::new(config, json, Arc::new(tensors)).with_context(|| path.display().to_string())
    }

    fn new(config: Config, json: Value, stored: Arc<dyn Tensors>) -> Result<Self> {
        let mut checkpoint = Self::unchecked(config, json, stored)?;
        if !checkpoint.config.is_draft_head() {
            checkpoint.tying = checkpoint.find_tying()?;
        }
        // Where a config has a rule for rope, such as Llama 3's, GGUF has its result.
        if checkpoint.find(gguf::ROPE_DIVISORS)?.is_some() {
            let divisors = checkpoint.floats(gguf::ROPE_DIVISORS, &[checkpoint.config.ropes[0].width / 2])?;
            checkpoint.config.ropes[0].divisors = widened(divisors)?;
        }
        // mlx-lm's converter also moves the axes of a convolution, which is how mlx-lm itself tells its own files.
        let taps = checkpoint.config.vectors().find(|vector| vector.purpose == Purpose::Taps);
        let taps = taps.map(|taps| checkpoint.find(&taps.name)).transpose()?.flatten();
        let is_converted = taps.is_some_and(|taps| taps.view.shape().last() == Some(&1));
        if is_converted || checkpoint.config.names.gguf.is_some() {
            checkpoint.config.gains = Gains::Stored;
        }
        checkpoint.check()?;
        checkpoint.check_for_strays()?;
        Ok(checkpoint)
    }

    fn unchecked(config: Config, json: Value, stored: Arc<dyn Tensors>) -> Result<Self> {
        let tensors = Spelled::new(stored.clone(), &config)?;
        let unread = Mutex::new(tensors.names().into_iter().map(str::to_owned).collect());
        Ok(Self { config, json, stored, tensors, tying: Tying::Separate, unread })
    }

    /// The model's own head for drafts, which predicts one more token (MTP).
    pub fn mtp(&self) -> Result<Self> {
        let config = self.config.mtp().context("this architecture has no MTP head")?;
        let head = Self::unchecked(config, self.json.clone(), self.stored.clone())?;
        let name = head.config.last_norm().name;
        ensure!(
            head.find(&name)?.is_some(),
            "the checkpoint has no MTP head: it lacks {name}, as those that mlx-lm converts do"
        );
        head.check().map(|()| head)
    }

    /// Finds every fault in the tensors' names, types and shapes, so that a broken checkpoint fails before any work.
    fn check(&self) -> Result<()> {
        for layer in self.config.layers() {
            if !self.borrows_weights(&layer) {
                self.matrices(&layer)?;
                self.rotation(&layer)?;
            }
            let missing = !layer.is_table() && self.bias(&layer)?.is_none();
            ensure!(!(missing && layer.requires_bias), "tensor {}.bias is missing", layer.path);
        }
        self.config.vectors().try_for_each(|vector| self.vector(&vector).map(drop))
    }

    fn check_for_strays(&self) -> Result<()> {
        // A tied output layer may be saved too, and early checkpoints saved the rope frequencies.
        let mut starts = self.config.spare_names();
        starts.extend(self.is_tied().then(|| self.config.head().path + "."));
        let spare = |name: &str| {
            name.ends_with("rotary_emb.inv_freq")
                || starts.iter().any(|start| name.starts_with(start))
                || self.config.quantization.foreign.is_some() && Quantization::is_for_activations(name)
        };
        let unread = std::mem::take(&mut *self.unread.lock().expect("no holder panics"));
        match unread.iter().find(|name| !spare(name)) {
            Some(name) => bail!("tensor {name} has no place in the model that the config describes"),
            None => Ok(()),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether the embedding also serves as the output layer.
    pub fn is_tied(&self) -> bool {
        self.tying != Tying::Separate
    }

    fn borrows_weights(&self, layer: &Layer) -> bool {
        layer.product == Product::Head && self.is_tied()
    }

    /// Whether any layer is stored quantized.
    pub fn is_quantized(&self) -> bool {
        let has_blocks = |name| matches!(self.tensors.get(name), Ok(Some(Tensor { blocks: Some(_), .. })));
        // That of Gemma 4's router is a vector of gains.
        let has_scales = |name: &str| {
            [".scales", ".weight_scale", ".weight_scale_inv", ".scale"].iter().any(|end| name.ends_with(end))
                && !name.ends_with("router.scale")
        };
        self.tensors.names().into_iter().any(|name| has_scales(name) || has_blocks(name))
    }

    /// What a user should know of how the checkpoint runs here.
    pub fn remark(&self) -> Option<&'static str> {
        let quantizes_activations = self.config.quantization.foreign.as_ref()?.quantizes_activations()
            || self.tensors.names().into_iter().any(Quantization::is_for_activations);
        quantizes_activations.then_some(
            "the checkpoint was made for quantized activations or a quantized KV cache; it runs weight-only, without their scales",
        )
    }

    /// The float type that the model was saved in, judged by its norms. GGUF does not keep it.
    pub fn dtype(&self) -> Result<DType> {
        Ok(self.vector(&self.config.last_norm())?.dtype())
    }

    /// The type of a float checkpoint's matrices, judged by its first block.
    pub fn weights_dtype(&self) -> Result<DType> {
        match self.matrices(&self.config.block(0).products[0][0])?[0] {
            Matrix::Float(floats) => Ok(floats.dtype()),
            _ => self.dtype(),
        }
    }

    /// The weights of a layer: one matrix, or one for each expert.
    pub fn matrices(&self, layer: &Layer) -> Result<Vec<Matrix<'_>>> {
        let path = &layer.path;
        if self.tying == Tying::AsHead && *path == self.config.embedding().path {
            return self.matrices(&self.config.head());
        }
        let Some(count) = layer.experts else { return Ok(vec![self.matrix(path, layer.shape, None)?]) };
        let stacked = self.find(&format!("{path}.weight"))?.is_some();
        let are_alone = !stacked && self.config.names.gguf.is_none();
        let expert = |expert: usize| match are_alone {
            true => self.matrix(&self.config.path_of_expert(path, expert), layer.shape, None),
            false => self.matrix(path, layer.shape, Some([expert, count])),
        };
        (0..count).map(expert).collect()
    }

    /// The matrix at `path`, or one of those that are stacked there.
    fn matrix(&self, path: &str, shape: [usize; 2], place: Option<[usize; 2]>) -> Result<Matrix<'_>> {
        if let Some(layer) = self.foreign(path).context(path.to_owned())? {
            let found = [layer.rows(), layer.columns()];
            ensure!(place.is_none(), "{path}: stacked experts are read only in mlx-lm's formats");
            ensure!(
                found == shape,
                "the tensors of {path} hold {found:?} weights, and the config implies {shape:?}"
            );
            return Ok(Matrix::Foreign(layer));
        }
        let name = format!("{path}.weight");
        let weight = self.tensor(&name)?;
        let part = |suffix: &str| {
            let name = format!("{path}.{suffix}");
            self.find(&name)?.map(|tensor| one_of(tensor.view, place).context(name)).transpose()
        };
        let codes = || one_of(weight.view, place).context(name.clone());
        let stored = match (weight.blocks, part("scales")?) {
            (Some(format), _) => Stored::gguf(format, codes()?).context(name.clone())?,
            (None, Some(scales)) => {
                let arrays = (codes()?, scales, part("biases")?, part("global_scale")?);
                self.config.quantization.stored(path, shape, arrays).context(path.to_owned())?
            }
            (None, None) => {
                let whole = Vec::from_iter(place.map(|[_, count]| count).into_iter().chain(shape));
                return one_of(self.floats(&name, &whole)?, place).map(Matrix::Float);
            }
        };
        let found = [stored.rows(), stored.columns()];
        ensure!(found == shape, "tensor {name} is {found:?}, and the config implies {shape:?}");
        Ok(Matrix::Quantized(stored))
    }

    /// The layer at `path`, if another tool than mlx-lm has quantized it.
    fn foreign(&self, path: &str) -> Result<Option<QuantizedLayer<'_>>> {
        let Some(quantization) = &self.config.quantization.foreign else { return Ok(None) };
        Ok(quantization.layer(|suffix| {
            let name = format!("{path}.{suffix}");
            self.unread.lock().expect("no holder panics").remove(&name);
            self.tensors.raw(&name)
        })?)
    }

    /// What a layer adds to its outputs, if anything. For experts, it is each one's in turn.
    pub fn bias(&self, layer: &Layer) -> Result<Option<View<'_>>> {
        let (name, shape) = (
            format!("{}.bias", layer.path),
            Vec::from_iter(layer.experts.into_iter().chain([layer.shape[0]])),
        );
        self.find(&name)?
            .map(|_| Ok(self.floats(&name, &shape)?.reshape(&[shape.iter().product()])?))
            .transpose()
    }

    /// The size of a block of the layer's Hadamard transform, and the signs of its inputs, if it is rotated.
    pub fn rotation(&self, layer: &Layer) -> Result<Option<(usize, Vec<f32>)>> {
        let Some(&block) = self.config.rotations.get(&layer.path) else { return Ok(None) };
        if let Some(signs) = self.config.signs.get(&layer.shape[1]) {
            return Ok(Some((block, signs.clone())));
        }
        let name = format!("{}.signs", layer.path);
        let signs = widened(self.floats(&name, &layer.shape[1..])?)?;
        ensure!(
            signs.iter().all(|sign| sign.abs() == 1.0),
            "tensor {name} holds other numbers than 1 and -1"
        );
        Ok(Some((block, signs)))
    }

    /// Its elements as they are stored, along one axis. Savers differ in where they put axes of one element.
    pub fn vector(&self, Vector { name, shape, .. }: &Vector) -> Result<View<'_>> {
        let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let stored = self.tensor(name)?.view;
        let floats =
            self.floats(name, if long(stored.shape()) == long(shape) { stored.shape() } else { shape })?;
        Ok(floats.reshape(&[shape.iter().product()])?)
    }

    fn find(&self, name: &str) -> Result<Option<Tensor<'_>>> {
        self.unread.lock().expect("no holder panics").remove(name);
        self.tensors.get(name)
    }

    fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        self.find(name)?.with_context(|| format!("tensor {name} is missing"))
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<View<'_>> {
        let Tensor { view, blocks } = self.tensor(name)?;
        let held = blocks.map_or(view.dtype().to_string(), |format| format.to_string());
        ensure!(view.dtype().is_float(), "tensor {name} holds {held}, where floats are expected");
        ensure!(
            view.shape() == shape,
            "tensor {name} is {:?}, and the config implies {shape:?}",
            view.shape()
        );
        Ok(view)
    }
}

/// Entry `index` of the `count` along the first axis, if a place is given.
fn one_of(view: View<'_>, place: Option<[usize; 2]>) -> Result<View<'_>> {
    let Some([index, count]) = place else { return Ok(view) };
    let shape = view.shape();
    ensure!(shape.first() == Some(&count), "it is {shape:?}, and the config has {count} experts");
    Ok(view.narrow(0, index..index + 1)?.reshape(&shape[1..])?)
}

/// The elements of a vector or a matrix of floats.
pub(crate) fn widened(floats: View<'_>) -> Result<Vec<f32>> {
    let matrix = if let &[length] = floats.shape() { floats.reshape(&[1, length])? } else { floats };
    Ok(quantize(matrix, Format::dense(DType::F32)?)?.codes().to_vec()?)
}
