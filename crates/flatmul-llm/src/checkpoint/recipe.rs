//! What becomes of each float tensor of a checkpoint. Loading and writing both follow it, so they give one result.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use flatmul::{DType, Format, Stored, View, quantize};

use super::budget::Auto;
use super::choice::{self, Choice, Exception, Reason};
use super::config::Gains;
use super::target::Target;
use super::{Checkpoint, Layer, Matrix, Purpose, Vector, importance, range, widened};

/// The codes, and the scales and biases if there are any.
pub(super) fn arrays<'a>(stored: &'a Stored<'_>) -> impl Iterator<Item = View<'a>> {
    [Some(stored.codes()), stored.scales(), stored.biases()].into_iter().flatten()
}

/// The size of those arrays.
pub(crate) fn bytes_of(stored: &Stored<'_>) -> usize {
    arrays(stored).map(|array| array.shape().iter().product::<usize>() * array.dtype().size()).sum()
}

/// The formats of a checkpoint's layers. It displays as one line that says what was chosen.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// The format of most layers, if the checkpoint is converted at all.
    pub(super) usual: Option<Format>,
    is_auto: bool,
    /// Whether floats are being quantized.
    quantizes: bool,
    /// The type that floats are rounded to before anything else, if they do not keep their own.
    rounding: Option<DType>,
    /// For each layer that is stored as floats, by its path.
    targets: HashMap<String, Target>,
    exceptions: Vec<Exception>,
    /// The size and the number of all weights, norms and biases, once the floats are converted.
    bytes: u64,
    weights: u64,
}

impl Recipe {
    /// Converts a float checkpoint to `format`, where `None` is `auto` within a `budget` of bits a weight, and leaves a
    /// quantized one as it is. It reads every float, on rayon's threads, and refuses one that is not finite.
    pub(crate) fn new(checkpoint: &Checkpoint, format: Option<Format>, budget: Option<f64>) -> Result<Self> {
        ensure!(budget.is_none() || format.is_none(), "a number of bits a weight is for the format `auto`");
        if checkpoint.is_quantized() {
            return Self::default().with_tensors(checkpoint, |_, stored| (Target::floats(stored), None));
        }
        let Some(format) = format else {
            let vectors =
                Self { rounding: rounding(checkpoint), ..Self::default() }.with_vectors(checkpoint)?;
            let float_bits = 8.0 * vectors.rounded(checkpoint.weights_dtype()?).size() as f64;
            let fixed = ([vectors.weights, 8 * vectors.bytes], float_bits);
            let auto = Auto::new(&checkpoint.config, checkpoint.is_tied(), budget, fixed)?;
            let start = Self { usual: Some(auto.usual), is_auto: true, ..Self::default() };
            return start.quantizing(checkpoint, |layer| auto.choose(layer));
        };
        let start = Self { usual: Some(format), ..Self::default() };
        let mut floats = [DType::F32, DType::F16, DType::BF16].into_iter();
        match floats.find(|&dtype| Format::dense(dtype).is_ok_and(|dense| dense == format)) {
            Some(dtype) => start.with_tensors(checkpoint, |_, _| (Target::floats(dtype), None)),
            None => start.quantizing(checkpoint, |layer| choice::named(format, layer)),
        }
    }

    pub(super) fn quantizing(
        self,
        checkpoint: &Checkpoint,
        choose: impl Fn(&Layer) -> Choice,
    ) -> Result<Self> {
        let (rounding, is_auto) = (rounding(checkpoint), self.is_auto);
        Self { rounding, quantizes: true, ..self }.with_tensors(checkpoint, |layer, stored| {
            let ((format, reason), dtype) = (choose(layer), rounding.unwrap_or(stored));
            // Scales take the type of the floats, and in f32 they would cost another half bit a weight.
            let halves_scales = is_auto && format.is_some() && dtype == DType::F32;
            (Target { dtype: if halves_scales { DType::BF16 } else { dtype }, format }, reason)
        })
    }

    /// `wanted` gives the target of a layer that is stored in a given type.
    fn with_tensors(
        mut self,
        checkpoint: &Checkpoint,
        wanted: impl Fn(&Layer, DType) -> (Target, Option<Reason>),
    ) -> Result<Self> {
        self = self.with_vectors(checkpoint)?;
        for layer in checkpoint.config.layers().filter(|layer| !checkpoint.borrows_weights(layer)) {
            let mut matrices = Vec::new();
            self.weights += layer.weights();
            for matrix in checkpoint.matrices(&layer)? {
                match matrix {
                    Matrix::Float(floats) => {
                        matrices.push((floats, range::largest_by_row(&layer.path, floats)?))
                    }
                    Matrix::Quantized(stored) => {
                        range::check_finite(&layer.path, &stored)?;
                        self.bytes += bytes_of(&stored) as u64;
                    }
                    Matrix::Foreign(foreign) => self.bytes += foreign.stored_bytes() as u64,
                }
            }
            if let Some((first, _)) = matrices.first() {
                let wanted = wanted(&layer, first.dtype());
                self.add_layer(&layer, &matrices, wanted).with_context(|| layer.path.clone())?;
            }
        }
        Ok(self)
    }

    /// Counts the norms and the biases.
    fn with_vectors(mut self, checkpoint: &Checkpoint) -> Result<Self> {
        for vector in checkpoint.config.vectors() {
            self.add_vector(vector.name.trim_end_matches(".weight"), checkpoint.vector(&vector)?)?;
        }
        for layer in checkpoint.config.layers() {
            if let Some(bias) = checkpoint.bias(&layer)? {
                self.add_vector(&format!("{}.bias", layer.path), bias)?;
            }
        }
        Ok(self)
    }

    fn add_vector(&mut self, name: &str, vector: View<'_>) -> Result<()> {
        let length = vector.shape()[0];
        range::largest_by_row(name, vector.reshape(&[1, length])?)?;
        let dtype = self.rounded(vector.dtype());
        ensure!(
            range::largest_by_row(name, self.vector(vector)?.codes()).is_ok(),
            "{name} has weights that are too large for {dtype}; remove `torch_dtype` from config.json"
        );
        self.bytes += (length * dtype.size()) as u64;
        self.weights += length as u64;
        Ok(())
    }

    /// Each of the layer's matrices comes with the largest magnitudes of its rows.
    fn add_layer(
        &mut self,
        layer: &Layer,
        matrices: &[(View<'_>, Vec<f32>)],
        (wanted, reason): (Target, Option<Reason>),
    ) -> Result<()> {
        let (target, first) = (target_that_holds(layer, matrices, wanted)?, matrices[0].0);
        let row = target.encode(first.narrow(0, 0..1)?)?;
        self.bytes += (bytes_of(&row) * layer.shape[0] * matrices.len()) as u64;
        self.targets.insert(layer.path.clone(), target);

        if let Some(reason) = if target == wanted { reason } else { Some(Reason::Range) } {
            let (format, path) = (row.format(), layer.path.clone());
            match self.exceptions.iter_mut().find(|known| (known.format, known.reason) == (format, reason)) {
                Some(known) => known.paths.push(path),
                None => self.exceptions.push(Exception { format, reason, paths: vec![path] }),
            }
        }
        Ok(())
    }

    /// What becomes of a layer that is stored as floats.
    pub(crate) fn target(&self, layer: &Layer) -> Target {
        self.targets[&layer.path]
    }

    /// What [`Target::encode_with`] takes for one of a layer's matrices.
    pub(crate) fn importance(
        &self,
        checkpoint: &Checkpoint,
        layer: &Layer,
        floats: View<'_>,
    ) -> Result<Option<Vec<f32>>> {
        if !self.is_auto || self.target(layer).format.is_none() {
            return Ok(None);
        }
        // An embedding that is tied does more harm as the head.
        let (head, config) = (checkpoint.config.head(), &checkpoint.config);
        let layer = if checkpoint.is_tied() && layer.path == config.embedding().path { &head } else { layer };
        let norm =
            layer.norm.as_ref().map(|norm| self.values(checkpoint, norm)).transpose()?.map(|own| own.1);
        importance::of(layer.role, floats, norm.as_deref()).map(Some)
    }

    /// The type that a norm or a bias ends in.
    pub(crate) fn rounded(&self, stored: DType) -> DType {
        self.rounding.unwrap_or(stored)
    }

    /// What becomes of a norm or a bias, as a matrix of one row.
    pub(crate) fn vector<'a>(&self, vector: View<'a>) -> Result<Stored<'a>> {
        Target::floats(self.rounded(vector.dtype())).encode(vector.reshape(&[1, vector.shape()[0]])?)
    }

    /// A vector as mlx-lm's converter writes it, as a matrix of one row.
    pub(super) fn converted(&self, checkpoint: &Checkpoint, vector: &Vector) -> Result<Stored<'static>> {
        let stored = checkpoint.vector(vector)?;
        let (mut values, dtype) = (widened(stored)?, self.rounded(stored.dtype()));
        if vector.purpose.has_gains() && checkpoint.config.gains == Gains::PlusOneUntilConverted {
            values.iter_mut().for_each(|value| *value += 1.0);
            values = widened(
                quantize(View::from_slice(&values, &[1, values.len()])?, Format::dense(stored.dtype())?)?
                    .codes(),
            )?;
        }
        let dtype = if vector.purpose == Purpose::Rates { stored.dtype() } else { dtype };
        Ok(quantize(View::from_slice(&values, &[1, values.len()])?, Format::dense(dtype)?)?)
    }

    /// The numbers that a vector stands for, and a type that holds them. In a model that is being quantized they are those that
    /// would be written, so that it runs as the saved one does.
    pub(crate) fn values(&self, checkpoint: &Checkpoint, vector: &Vector) -> Result<(DType, Vec<f32>)> {
        let gains = if vector.purpose.has_gains() { checkpoint.config.gains } else { Gains::Stored };
        let (stored, converted) = (checkpoint.vector(vector)?, self.converted(checkpoint, vector)?);
        let plus_one = |values: Vec<f32>| (DType::F32, values.into_iter().map(|value| value + 1.0).collect());
        Ok(match gains {
            Gains::PlusOne => plus_one(widened(converted.codes())?),
            Gains::PlusOneUntilConverted if !self.quantizes => plus_one(widened(stored)?),
            // GGUF holds minus the rates themselves.
            _ if vector.purpose == Purpose::Rates && checkpoint.config.names.gguf.is_some() => {
                let rates = widened(stored)?;
                ensure!(
                    rates.iter().all(|&rate| rate <= 0.0),
                    "tensor {} must hold no positive number",
                    vector.name
                );
                (DType::F32, rates.into_iter().map(|rate| libm::logf(rate.abs())).collect())
            }
            _ => (converted.codes().dtype(), widened(converted.codes())?),
        })
    }

    /// Whether anything was chosen that the caller did not name.
    pub fn has_choices(&self) -> bool {
        self.is_auto || !self.exceptions.is_empty()
    }

    /// The size of all that the checkpoint is or becomes, scales and norms included, over its number of weights.
    pub fn bits_a_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.weights as f64
    }
}

/// The type that floats are rounded to first. Like mlx-lm's converter, we follow the config's older spelling, or
/// else the newer one in the settings of its text.
fn rounding(checkpoint: &Checkpoint) -> Option<DType> {
    match checkpoint.json["torch_dtype"].as_str().or(checkpoint.json["text_config"]["dtype"].as_str()) {
        Some("float32") => Some(DType::F32),
        Some("float16") => Some(DType::F16),
        Some("bfloat16") => Some(DType::BF16),
        _ => None,
    }
}

/// `wanted` if its scales reach the layer's weights, or else an affine format, or else the floats as they are. A global
/// scale would serve nvfp4 too, but mlx-lm loads one only for experts.
fn target_that_holds(layer: &Layer, matrices: &[(View<'_>, Vec<f32>)], wanted: Target) -> Result<Target> {
    let unchanged = Target::floats(matrices[0].0.dtype());
    let affine = wanted.format.filter(|format| !format.is_affine());
    let affine = affine.and_then(|format| choice::affine_for(layer, format.bits(), &[32]));
    let candidates = [Some(wanted), affine.map(|format| Target { format: Some(format), ..wanted })];
    for target in candidates.into_iter().flatten().take_while(|&target| target != unchanged) {
        let mut verdicts = matrices.iter().map(|(floats, largest)| range::holds(target, *floats, largest));
        if verdicts.find(|verdict| !matches!(verdict, Ok(true))).unwrap_or(Ok(true))? {
            return Ok(target);
        }
    }
    Ok(unchanged)
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(usual) = self.usual else { return f.write_str("the weights are used as they are stored") };
        write!(f, "format{}: {usual}", if self.is_auto { " auto" } else { "" })?;
        self.exceptions.iter().try_for_each(|exception| write!(f, "; {exception}"))?;
        write!(f, "; {:.2} bits a weight", self.bits_a_weight())
    }
}
