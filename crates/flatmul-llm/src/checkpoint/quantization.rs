//! The `quantization` object of an mlx-lm config, checked against the tensors that it describes.

use anyhow::{Context, Result, bail, ensure};
use flatmul::{Format, View};
use serde_json::Value;

use super::config::optional;

/// The default `bits`, `group_size` and `mode`, and under each other key the settings of the layer at that path.
#[derive(Clone, Debug)]
pub struct Quantization(Value);

impl Quantization {
    pub fn parse(config: &Value) -> Result<Self> {
        let settings = optional(config, "quantization")?.or(optional(config, "quantization_config")?);
        let settings: Value = settings.unwrap_or_default();
        if let Some(method) = optional::<String>(&settings, "quant_method")? {
            bail!("`quant_method` is `{method}`; only float and mlx-lm affine checkpoints are supported");
        }
        Ok(Self(settings))
    }

    /// The format of the quantized layer at `path`. It follows from the tensors' shapes, so settings that were
    /// saved under a layer's former path cannot be missed. Those that name this path must agree.
    pub fn format(
        &self,
        path: &str,
        [outputs, inputs]: [usize; 2],
        codes: View,
        scales: View,
    ) -> Result<Format> {
        let own = self.0.get(path).unwrap_or(&Value::Null);
        ensure!(own != false, "config.json leaves this layer float, and it has scales");
        if !scales.dtype().is_float() {
            let mode = optional(own, "mode")?.or(optional::<String>(&self.0, "mode")?);
            let mode = mode.context("the scales are not floats, and config.json names no mode")?;
            bail!("mode `{mode}` with {} scales is not supported; only `affine` is", scales.dtype());
        }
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
        Ok(Format::affine(bits.try_into()?, group)?)
    }
}
