//! The format that each layer is meant to have, judged by the model's shapes alone.

use std::fmt;

use flatmul::Format;

use super::{Config, Layer};

/// The bits of the blocks' layers under `auto`, for a model with fewer weights than the limit. Models of up to
/// 1.7 billion were measured to need 6 bits (docs/checkpoints.md). The larger a model, the more its memory counts.
const AUTO_BITS: [(u64, u32); 3] = [(2_500_000_000, 6), (6_000_000_000, 5), (u64::MAX, 4)];

/// Why a layer differs from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Head,
    TiedHead,
    Router,
    /// Its inputs are not whole groups.
    Width,
    /// Its weights are beyond the reach of the format's scales.
    Range,
}

/// A layer's format, or `None` for floats, with the reason if that is not the usual one.
pub type Choice = (Option<Format>, Option<Reason>);

fn fits(format: Format, layer: &Layer) -> bool {
    format.group_size().is_none_or(|group| layer.shape[1].is_multiple_of(group))
}

/// The affine format with the first of these group sizes that fits the layer.
pub fn affine_for(layer: &Layer, bits: u32, groups: &[usize]) -> Option<Format> {
    groups.iter().filter_map(|&group| Format::affine(bits, group).ok()).find(|&format| fits(format, layer))
}

/// What mlx-lm makes of a layer when it quantizes a model to `format`.
pub fn named(format: Format, layer: &Layer) -> Choice {
    let own = if layer.is_router { affine_for(layer, 8, &[64]) } else { Some(format) };
    match own.filter(|_| fits(format, layer)) {
        Some(own) => (Some(own), (own != format).then_some(Reason::Router)),
        None => (None, Some(Reason::Width)),
    }
}

/// The rule of `--format auto`, for one model.
pub struct Auto {
    /// The format of most layers.
    pub usual: Format,
    /// The path of the layer whose weights give the logits.
    head: String,
    tied: bool,
}

impl Auto {
    pub fn new(config: &Config, tied: bool) -> Self {
        let all: u64 = config.layers().map(|layer| layer.weights()).sum();
        let weights = all - if tied { config.head().weights() } else { 0 };
        let (_, bits) = AUTO_BITS.into_iter().find(|tier| weights < tier.0).expect("the last has no limit");
        let head = if tied { config.embedding() } else { config.head() }.path;
        Self { usual: Format::affine(bits, 64).expect("these are affine formats"), head, tied }
    }

    pub fn choose(&self, layer: &Layer) -> Choice {
        let role = match layer.path == self.head {
            true => Some(if self.tied { Reason::TiedHead } else { Reason::Head }),
            false => layer.is_router.then_some(Reason::Router),
        };
        let format = affine_for(layer, if role.is_some() { 8 } else { self.usual.bits() }, &[64, 32]);
        (format, role.or((format != Some(self.usual)).then_some(Reason::Width)))
    }
}

/// Layers that differ from the others in the same way.
#[derive(Clone, Debug)]
pub struct Exception {
    pub format: Format,
    pub reason: Reason,
    pub paths: Vec<String>,
}

impl fmt::Display for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers = match &self.paths[..] {
            [path] => path.clone(),
            paths => format!("{} layers", paths.len()),
        };
        write!(f, "{} for ", self.format)?;
        match self.reason {
            Reason::Head => write!(f, "the head"),
            Reason::TiedHead => write!(f, "the tied embedding and head"),
            Reason::Router => write!(f, "the routers"),
            Reason::Width => write!(f, "{layers}, whose width is not whole groups"),
            Reason::Range => write!(f, "{layers}, whose weights are too small or too large for the format"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::random;

    /// Bits a weight under `auto`, with 16 for each norm's weight and for each group's scale and bias.
    fn bits_a_weight(sizes: [usize; 6], tied: bool) -> f64 {
        let mut json = random::preset("tiny").unwrap();
        let keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads";
        keys.split(' ').zip(sizes).for_each(|(key, size)| json[key] = size.into());
        let config = Config::parse(&json).unwrap();
        let auto = Auto::new(&config, tied);
        let head = auto.choose(&if tied { config.embedding() } else { config.head() });
        assert_eq!(head.0.unwrap().bits(), 8);

        let mut weights = config.norms().map(|norm| norm.size as f64).sum::<f64>();
        let mut bits = 16.0 * weights;
        for layer in config.layers().filter(|layer| !(tied && layer.path == "lm_head")) {
            let (format, count) = (auto.choose(&layer).0.unwrap(), layer.weights() as f64);
            bits += count * (f64::from(format.bits()) + 32.0 / format.group_size().unwrap() as f64);
            weights += count;
        }
        bits / weights
    }

    #[test]
    fn a_larger_model_gets_fewer_bits() {
        for (model, sizes, tied, allowed) in [
            ("SmolLM2-135M", [49_152, 576, 1536, 30, 9, 3], true, 6.5..=7.0),
            ("SmolLM2-360M", [49_152, 960, 2560, 32, 15, 5], true, 6.5..=7.0),
            ("Llama-3.2-3B", [128_256, 3072, 8192, 28, 24, 8], true, 5.5..=6.0),
            ("Mistral-7B", [32_768, 4096, 14_336, 32, 32, 8], false, 4.5..=5.0),
            ("Llama-3-8B", [128_256, 4096, 14_336, 32, 32, 8], false, 4.5..=5.0),
            ("Qwen3-8B", [151_936, 4096, 12_288, 36, 32, 8], false, 4.5..=5.0),
        ] {
            let bits = bits_a_weight(sizes, tied);
            println!("{model}: {bits:.2} bits a weight");
            assert!(allowed.contains(&bits), "{model} gets {bits} bits a weight");
        }
    }
}
