//! The `quantization` object of a config. mlx-lm's is checked here against the tensors that it describes, and the library
//! reads those of other tools.

use anyhow::{Context, Result, bail, ensure};
use flatmul::{Format, Stored, View};
use serde_json::{Value, json};

use super::settings::optional;

/// mlx-lm's modes beside `affine`.
const MODES: [&str; 3] = ["mxfp4", "mxfp8", "nvfp4"];

/// ModelOpt's settings, which its older releases leave out of `config.json`.
pub const MODELOPT: &str = "hf_quant_config.json";

#[derive(Clone, Debug)]
pub struct Quantization {
    /// The default `bits`, `group_size` and `mode`, and under each other key the settings of the layer at that path.
    mlx: Value,
    pub foreign: Option<flatmul::Quantization>,
}

impl Quantization {
    pub fn parse(config: &Value) -> Result<Self> {
        let settings = optional(config, "quantization")?.or(optional(config, "quantization_config")?);
        let settings: Value = settings.unwrap_or_default();
        // That is gpt-oss, whose arrays are those of mlx-lm's mode of the same name.
        if settings["quant_method"] == "mxfp4" {
            return Ok(Self { mlx: Value::Null, foreign: None });
        }
        if !settings["quant_method"].is_null() {
            return Self::of_other_tool(&settings).context("`quantization_config`");
        }
        if let Some(mode) = optional::<String>(&settings, "mode")? {
            ensure!(
                mode == "affine" || MODES.contains(&mode.as_str()),
                "quantization mode `{mode}` is not supported"
            );
        }
        Ok(Self { mlx: settings, foreign: None })
    }

    pub fn of_other_tool(settings: &Value) -> Result<Self> {
        Ok(Self { mlx: Value::Null, foreign: Some(flatmul::Quantization::from_json(&settings.to_string())?) })
    }

    /// Whether the config says that anything is quantized.
    pub fn is_stated(&self) -> bool {
        self.foreign.is_some() || !self.mlx["bits"].is_null()
    }

    /// The quantized layer at `path`, from its codes, scales, biases and global scale.
    pub fn stored<'a>(
        &self,
        path: &str,
        shape: [usize; 2],
        (codes, scales, biases, global): (View<'a>, View<'a>, Option<View<'a>>, Option<View<'a>>),
    ) -> Result<Stored<'a>> {
        let format = self.format(path, shape, codes, scales)?;
        let stored = match (format.is_affine(), biases) {
            (true, Some(biases)) => Stored::affine(format, codes, scales, biases)?,
            (true, None) => bail!("its scales are floats, and its `biases` tensor is missing"),
            (false, Some(_)) => bail!("it is {format}, which has no place for its `biases` tensor"),
            (false, None) => Stored::scaled(format, codes, scales)?,
        };
        match global.map(|global| global.to_vec::<f32>()).transpose().context("its global scale")?.as_deref()
        {
            None if self.mlx[path]["global_scale"] == true => bail!("its `global_scale` tensor is missing"),
            None => Ok(stored),
            Some(&[largest]) => Ok(stored.with_global_scale(largest)?),
            Some(values) => bail!("it has {} global scales", values.len()),
        }
    }

    /// The format follows from the tensors' shapes, so settings that were saved under a layer's former path cannot
    /// be missed. Those that name this path must agree.
    fn format(&self, path: &str, [outputs, inputs]: [usize; 2], codes: View, scales: View) -> Result<Format> {
        let own = &self.mlx[path];
        ensure!(own != false, "config.json leaves this layer float, and it has scales");
        let (&[rows, words], &[_, groups]) = (codes.shape(), scales.shape()) else {
            bail!("codes {:?} and scales {:?} must have 2 axes", codes.shape(), scales.shape());
        };
        ensure!(rows == outputs, "the codes have {rows} rows, and config.json implies {outputs}");
        ensure!(
            (32 * words).is_multiple_of(inputs),
            "{words} words a row are no whole number of bits at K={inputs}"
        );
        ensure!(inputs.is_multiple_of(groups), "{groups} scales a row do not divide K={inputs}");
        let (bits, group) = (32 * words / inputs, inputs / groups);
        if let Some(stated) = optional::<usize>(own, "bits")? {
            ensure!(
                stated == bits,
                "{words} words a row is {bits} bits at K={inputs}, and config.json says {stated}"
            );
        }
        if let Some(stated) = optional::<usize>(own, "group_size")? {
            ensure!(
                stated == group,
                "{groups} scales a row is groups of {group} at K={inputs}, and config.json says {stated}"
            );
        }
        let format = match scales.dtype().is_float() {
            true => Format::affine(bits.try_into()?, group)?,
            false => {
                let mut formats = MODES.iter().filter_map(|mode| mode.parse::<Format>().ok());
                let found = formats
                    .find(|format| (format.bits() as usize, format.group_size()) == (bits, Some(group)));
                found.with_context(|| {
                    format!("no mode has {bits} bits in groups of {group} with scales of one byte")
                })?
            }
        };
        if let Some(stated) = optional::<String>(own, "mode")? {
            ensure!(
                settings(format)?["mode"] == stated,
                "its tensors are {format}, and config.json says {stated}"
            );
        }
        Ok(format)
    }
}

/// How a config states `format`.
pub fn settings(format: Format) -> Result<Value> {
    let mode = if format.is_affine() { "affine".to_owned() } else { format.to_string() };
    ensure!(
        format.is_affine() || MODES.contains(&mode.as_str()),
        "mlx-lm does not read {format}; choose an affine format such as affine4-g64, or {}",
        MODES.join(", ")
    );
    Ok(json!({ "group_size": format.group_size(), "bits": format.bits(), "mode": mode }))
}

/// Refuses a format that mlx-lm's checkpoints cannot hold.
pub fn check_format(format: Format) -> Result<()> {
    settings(format).map(drop)
}
