//! Rope's settings, and the table of angles that they give.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::settings::{optional, required};

/// Which pairs of a head turn more slowly, so that a longer context fits the angles seen in training.
#[derive(Clone, Copy, Debug)]
enum Slowed {
    All,
    /// Pairs that made fewer than `few` turns over the `trained` context, fading out by turns up to `many`.
    Llama3 {
        trained: f64,
        few: f64,
        many: f64,
    },
    /// The same, fading out by the pair's index, between ends that are `whole` numbers or not.
    Yarn {
        trained: f64,
        few: f64,
        many: f64,
        whole: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Rope {
    theta: f64,
    factor: f64,
    slowed: Slowed,
    /// Multiplies the cosines and sines.
    pub(super) amplitude: f64,
    /// For each pair, what its angle is divided by as well. It may be empty.
    pub(super) divisors: Vec<f32>,
}

impl Rope {
    /// Reads `rope_scaling` or `rope_parameters`. Also gives the context, which scaling may make longer than
    /// the config's `positions`.
    pub(super) fn parse(config: &Value, positions: usize) -> Result<(Self, usize)> {
        let settings = optional(config, "rope_scaling")?.or(optional(config, "rope_parameters")?);
        let settings: &Value = &settings.unwrap_or_default();
        for key in ["mrope_section", "llama_4_scaling_beta", "full_attention", "sliding_attention"] {
            ensure!(settings[key].is_null(), "rope's `{key}` is not supported");
        }
        let number = |key: &str, default: f64| {
            let number = optional(settings, key)?.or(optional(config, key)?).unwrap_or(default);
            ensure!(number > 0.0, "rope's `{key}` must be positive, not {number}");
            Ok(number)
        };
        let partial = number("partial_rotary_factor", 1.0)?;
        ensure!(partial == 1.0, "`partial_rotary_factor` is {partial}, which is not supported");
        let plain = Self {
            theta: number("rope_theta", 1e4)?,
            factor: 1.0,
            slowed: Slowed::All,
            amplitude: 1.0,
            divisors: Vec::new(),
        };
        let factor = || required::<f64>(settings, "factor").and_then(|_| number("factor", 1.0));
        let trained = number("original_max_position_embeddings", positions as f64)?;

        let kind = optional::<String>(settings, "rope_type")?.or(optional(settings, "type")?);
        match kind.as_deref().unwrap_or("default") {
            // Dynamic scaling sets in only past `positions`, where a sequence ends for us.
            "default" | "dynamic" => Ok((plain, positions)),
            "linear" => {
                let factor = factor()?;
                Ok((Self { factor, ..plain }, positions.max((trained * factor) as usize)))
            }
            "llama3" => {
                let (few, many) = (number("low_freq_factor", 1.0)?, number("high_freq_factor", 4.0)?);
                ensure!(few <= many, "rope's `low_freq_factor` {few} is above its `high_freq_factor` {many}");
                Ok((
                    Self { factor: factor()?, slowed: Slowed::Llama3 { trained, few, many }, ..plain },
                    positions,
                ))
            }
            "yarn" => {
                let factor = number("factor", positions as f64 / trained)?;
                let (few, many) = (number("beta_slow", 1.0)?, number("beta_fast", 32.0)?);
                let slowed = Slowed::Yarn {
                    trained,
                    few,
                    many,
                    whole: optional(settings, "truncate")? != Some(false),
                };
                let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let amplitude = match (optional(settings, "mscale")?, optional(settings, "mscale_all_dim")?) {
                    (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
                    _ => gain(1.0),
                };
                let amplitude = number("attention_factor", amplitude)?;
                Ok((Self { factor, slowed, amplitude, ..plain }, positions.max((trained * factor) as usize)))
            }
            other => bail!("rope scaling of type `{other}` is not supported"),
        }
    }

    /// The angle by which one pair of a head turns from each position to the next.
    fn step(&self, pair: usize, head_size: usize) -> f64 {
        let step = self.theta.powf(-2.0 * pair as f64 / head_size as f64);
        let ramp = |value: f64, from: f64, to: f64| ((value - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);
        let share = match self.slowed {
            Slowed::All => 1.0,
            Slowed::Llama3 { trained, few, many } => 1.0 - ramp(trained * step / TAU, few, many),
            Slowed::Yarn { trained, few, many, whole } => {
                let pair_with =
                    |turns: f64| (trained / (turns * TAU)).log(self.theta) * head_size as f64 / 2.0;
                let (first, last) = (pair_with(many), pair_with(few));
                let (first, last) = if whole { (first.floor(), last.ceil()) } else { (first, last) };
                ramp(pair as f64, first.max(0.0), last.min(head_size as f64 - 1.0))
            }
        };
        step * (1.0 - share + share / self.factor)
            / f64::from(self.divisors.get(pair).copied().unwrap_or(1.0))
    }

    /// `[positions, head_size]`: for each position, the pairs' cosines and then their sines.
    pub fn table(&self, positions: usize, head_size: usize) -> Vec<f32> {
        let steps: Vec<f64> = (0..head_size / 2).map(|pair| self.step(pair, head_size)).collect();
        let mut table = Vec::with_capacity(positions * head_size);
        for position in 0..positions {
            for wave in [f64::cos, f64::sin] {
                table.extend(steps.iter().map(|step| (self.amplitude * wave(step * position as f64)) as f32));
            }
        }
        table
    }
}
