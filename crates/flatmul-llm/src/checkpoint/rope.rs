//! Rope's settings, and the table of angles that they give.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::settings::{optional, required, size};

const PARTIAL: &str = "partial_rotary_factor";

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
    /// The first elements of a head, which form its pairs.
    pub(crate) width: usize,
    /// How many of the pairs turn at all.
    turning: usize,
    theta: f64,
    factor: f64,
    slowed: Slowed,
    /// Multiplies the cosines and sines.
    pub(super) amplitude: f64,
    /// For each pair, what its angle is divided by as well. It may be empty.
    pub(super) divisors: Vec<f32>,
}

impl Rope {
    /// `rope_scaling` or `rope_parameters`.
    pub(super) fn settings(config: &Value) -> Result<Value> {
        Ok(optional(config, "rope_scaling")?.or(optional(config, "rope_parameters")?).unwrap_or_default())
    }

    /// The rope of an architecture that has one for all blocks, over whole heads. See [`Self::partial`].
    pub(super) fn whole(config: &Value, head_size: usize) -> Result<(Self, usize)> {
        let settings = &Self::settings(config)?;
        for key in ["mrope_section", "full_attention", "sliding_attention"] {
            ensure!(settings[key].is_null(), "rope's `{key}` is not supported");
        }
        let partial: f64 = optional(settings, PARTIAL)?.or(optional(config, PARTIAL)?).unwrap_or(1.0);
        ensure!(partial == 1.0, "`{PARTIAL}` is {partial}, which is not supported");
        Self::partial(config, settings, head_size)
    }

    /// A rope that may turn only a part of each head. Also gives the context, which scaling may make longer than the config's.
    pub(super) fn partial(config: &Value, settings: &Value, head_size: usize) -> Result<(Self, usize)> {
        ensure!(settings["llama_4_scaling_beta"].is_null(), "rope's `llama_4_scaling_beta` is not supported");
        let positions = size(config, "max_position_embeddings", Some(2048))?;
        let number = |key: &str, default: f64| {
            let number = optional(settings, key)?.or(optional(config, key)?).unwrap_or(default);
            ensure!(number > 0.0, "rope's `{key}` must be positive, not {number}");
            Ok(number)
        };
        let partial = number(PARTIAL, 1.0)?;
        // A factor that GGUF's count of elements gave must give that count again.
        let width = (partial * head_size as f64 + 1e-6) as usize / 2 * 2;
        ensure!((2..=head_size).contains(&width), "`{PARTIAL}` cannot be {partial} for heads of {head_size}");
        let plain = Self {
            width,
            turning: width / 2,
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
            // The pairs span the whole head, and the slow ones stand still.
            "proportional" => {
                Ok((Self { width: head_size, factor: number("factor", 1.0)?, ..plain }, positions))
            }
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
                let gain = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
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
    fn step(&self, pair: usize) -> f64 {
        if pair >= self.turning {
            return 0.0;
        }
        let step = libm::pow(self.theta, -2.0 * pair as f64 / self.width as f64);
        let ramp = |value: f64, from: f64, to: f64| ((value - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);
        let share = match self.slowed {
            Slowed::All => 1.0,
            Slowed::Llama3 { trained, few, many } => 1.0 - ramp(trained * step / TAU, few, many),
            Slowed::Yarn { trained, few, many, whole } => {
                let pair_with = |turns: f64| {
                    libm::log(trained / (turns * TAU)) / libm::log(self.theta) * self.width as f64 / 2.0
                };
                let (first, last) = (pair_with(many), pair_with(few));
                let (first, last) = if whole { (first.floor(), last.ceil()) } else { (first, last) };
                ramp(pair as f64, first.max(0.0), last.min(self.width as f64 - 1.0))
            }
        };
        step * (1.0 - share + share / self.factor)
            / f64::from(self.divisors.get(pair).copied().unwrap_or(1.0))
    }

    /// `[positions, width]`: for each position, the pairs' cosines and then their sines.
    pub fn table(&self, positions: usize) -> Vec<f32> {
        let steps: Vec<f64> = (0..self.width / 2).map(|pair| self.step(pair)).collect();
        let mut table = Vec::with_capacity(positions * self.width);
        for position in 0..positions {
            for wave in [libm::cos, libm::sin] {
                table.extend(steps.iter().map(|step| (self.amplitude * wave(step * position as f64)) as f32));
            }
        }
        table
    }
}
