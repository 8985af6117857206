//! A model as it is stored: its settings and its named tensors.

mod config;
mod quantization;
pub mod random;
mod rope;
mod shards;

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flatmul::{DType, Stored, View};

pub use config::Config;
pub(crate) use shards::{INDEX, shard_names};

/// The paths of a Llama checkpoint's layers. A layer's tensors are its path with `.weight`, `.bias` and so on.
pub mod paths {
    pub const EMBEDDING: &str = "model.embed_tokens";
    pub const NORM: &str = "model.norm";
    pub const HEAD: &str = "lm_head";

    /// The path of `layer`, such as `mlp.up_proj`, in transformer block `block`.
    pub fn in_block(block: usize, layer: &str) -> String {
        format!("model.layers.{block}.{layer}")
    }
}

/// Named tensors in host memory.
trait Tensors: Send + Sync {
    fn names(&self) -> Vec<&str>;

    /// `None` if there is no such tensor.
    fn get(&self, name: &str) -> Result<Option<View<'_>>>;
}

/// A layer's weights as they are stored.
pub enum Matrix<'a> {
    Float(View<'a>),
    Quantized(Stored<'a>),
}

/// A model's settings and tensors. Tensors in files are mapped, not read.
pub struct Checkpoint {
    config: Config,
    tensors: Box<dyn Tensors>,
}

impl Checkpoint {
    /// Opens a folder as transformers or mlx-lm writes one.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let config =
            Config::parse(&crate::files::json(&path)?).with_context(|| path.display().to_string())?;
        Self::new(config, Box::new(shards::Shards::open(folder)?))
            .with_context(|| folder.display().to_string())
    }

    fn new(config: Config, tensors: Box<dyn Tensors>) -> Result<Self> {
        let checkpoint = Self { config, tensors };
        checkpoint.check()?;
        Ok(checkpoint)
    }

    /// Finds every fault that needs no tensor's values, so that a broken checkpoint fails before any work.
    fn check(&self) -> Result<()> {
        let mut known = HashSet::new();
        for (path, shape) in self.config.matrices() {
            if path != paths::HEAD || !self.is_tied() {
                self.matrix(&path, shape)?;
            }
            let mut parts = vec!["weight", "scales", "biases"];
            if path != paths::EMBEDDING {
                let required = self.config.requires_bias(&path);
                ensure!(self.bias(&path, shape[0])?.is_some() || !required, "tensor {path}.bias is missing");
                parts.push("bias");
            }
            known.extend(parts.iter().map(|part| format!("{path}.{part}")));
        }
        for path in self.config.norms() {
            self.norm(&path)?;
            known.insert(format!("{path}.weight"));
        }
        // Early checkpoints saved the rope frequencies, which follow from the config.
        let unknown = |name: &&str| !known.contains(*name) && !name.ends_with("rotary_emb.inv_freq");
        match self.tensors.names().into_iter().filter(unknown).min() {
            Some(name) => bail!("tensor {name} has no place in the Llama model that config.json describes"),
            None => Ok(()),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether the embedding also serves as the output layer.
    pub fn is_tied(&self) -> bool {
        self.config.tied.unwrap_or_else(|| !self.tensors.names().contains(&"lm_head.weight"))
    }

    /// Whether any layer is stored quantized.
    pub fn is_quantized(&self) -> bool {
        self.tensors.names().iter().any(|name| name.ends_with(".scales"))
    }

    /// The type of the scales, or else of the float weights, judged by the first product.
    pub fn dtype(&self) -> Result<DType> {
        let path = paths::in_block(0, "self_attn.q_proj");
        let scales = self.tensors.get(&format!("{path}.scales"))?;
        Ok(scales.map_or_else(|| self.tensor(&format!("{path}.weight")), Ok)?.dtype())
    }

    /// The weights of the layer at `path`, which has `[outputs, inputs]`.
    pub fn matrix(&self, path: &str, shape: [usize; 2]) -> Result<Matrix<'_>> {
        let Some(scales) = self.tensors.get(&format!("{path}.scales"))? else {
            return self.floats(&format!("{path}.weight"), &shape).map(Matrix::Float);
        };
        let codes = self.tensor(&format!("{path}.weight"))?;
        let format = self.config.quantization.format(path, shape, codes, scales).context(path.to_owned())?;
        let biases = self.tensor(&format!("{path}.biases"))?;
        Stored::affine(format, codes, scales, biases).map(Matrix::Quantized).context(path.to_owned())
    }

    /// What the layer at `path` adds to its outputs, if anything.
    pub fn bias(&self, path: &str, outputs: usize) -> Result<Option<View<'_>>> {
        let name = format!("{path}.bias");
        self.tensors.get(&name)?.map(|_| self.floats(&name, &[outputs])).transpose()
    }

    pub fn norm(&self, path: &str) -> Result<View<'_>> {
        self.floats(&format!("{path}.weight"), &[self.config.hidden])
    }

    fn tensor(&self, name: &str) -> Result<View<'_>> {
        self.tensors.get(name)?.with_context(|| format!("tensor {name} is missing"))
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<View<'_>> {
        let view = self.tensor(name)?;
        ensure!(view.dtype().is_float(), "tensor {name} holds {} and has no scales", view.dtype());
        ensure!(
            view.shape() == shape,
            "tensor {name} is {:?}, and config.json implies {shape:?}",
            view.shape()
        );
        Ok(view)
    }
}
