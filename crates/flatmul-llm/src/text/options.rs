//! Settings for decoding that a model's files, a flag or a request may each give.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Sampling;

/// What one source says of how to choose tokens, and of where to stop. `None` leaves a setting to another source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// 0 is no limit.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub stop: Option<Vec<String>>,
}

/// One of the [`Options`].
#[derive(Clone, Copy)]
pub enum Key {
    TopK,
    TopP,
    MinP,
    RepetitionPenalty,
    Stop,
}

impl Options {
    /// These options, with `fallback`'s for those that are not given.
    pub fn or(&self, fallback: &Self) -> Self {
        Self {
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
            repetition_penalty: self.repetition_penalty.or(fallback.repetition_penalty),
            stop: self.stop.as_ref().or(fallback.stop.as_ref()).cloned(),
        }
    }

    /// An option that is not given is off.
    pub fn sampling(&self, temperature: f32, seed: u64) -> Result<Sampling> {
        Sampling::new(temperature, self.top_p.unwrap_or(1.0), seed)?
            .with_top_k(self.top_k.unwrap_or(0))
            .with_min_p(self.min_p.unwrap_or(0.0))?
            .with_repetition_penalty(self.repetition_penalty.unwrap_or(1.0))
    }

    /// Sets an option from JSON. Null sets nothing, and neither does a value that is refused.
    pub fn set(&mut self, key: Key, value: &Value) -> Result<()> {
        if value.is_null() {
            return Ok(());
        }
        let number = || value.as_f64().context("it must be a number");
        let mut changed = self.clone();
        match key {
            Key::TopK => match number()? {
                // vLLM writes -1 for no limit, which the cast turns into 0.
                count if count.fract() == 0.0 && count >= -1.0 => changed.top_k = Some(count as usize),
                count => bail!("top-k must be a whole number, or 0 or -1 for no limit, not {count}"),
            },
            Key::TopP => changed.top_p = Some(number()? as f32),
            Key::MinP => changed.min_p = Some(number()? as f32),
            Key::RepetitionPenalty => changed.repetition_penalty = Some(number()? as f32),
            Key::Stop => {
                let strings = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let strings = strings.iter().map(|string| string.as_str().map(str::to_owned));
                let strings = strings.collect::<Option<_>>();
                changed.stop = Some(strings.context("it must be a string, or a list of strings")?);
            }
        }
        changed.sampling(0.0, 0)?;
        *self = changed;
        Ok(())
    }

    /// Sets an option from the key `name` of a model's file. The model can run without it, so the result is a warning.
    pub(super) fn suggest(&mut self, key: Key, name: &str, value: Result<Value>) -> Option<String> {
        let error = value.and_then(|value| self.set(key, &value)).err()?;
        Some(format!("`{name}` is ignored: {}", error.root_cause()))
    }
}
