//! How `auto` shares a budget of bits among the layers, judged by the model's shapes alone.
//!
//! Rounding a layer adds its *sensitivity* times its relative squared error to the model's KL divergence, and one more bit
//! divides that error by about four. So each bit goes where it saves the most for its size.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use flatmul::Format;

use super::choice::{Choice, Reason, affine_for};
use super::layers::Role;
use super::{Config, Layer};

/// The bits a weight by default, for a model with fewer weights than the limit. Models of up to 1.7 billion were measured to need
/// 6 bits (docs/checkpoints.md). The larger a model, the more its memory counts.
const DEFAULTS: [(u64, f64); 3] = [(2_500_000_000, 6.75), (6_000_000_000, 5.75), (u64::MAX, 4.75)];
const WIDTHS: [u32; 6] = [2, 3, 4, 5, 6, 8];
const GROUPS: [usize; 2] = [64, 32];

/// In units of a typical gate's, whatever the layers' sizes. These are rounded from the Fisher information of the three
/// SmolLM2 models, on which they agree within a factor of three.
fn sensitivity(role: Role, block: usize, blocks: usize) -> f64 {
    // The last two MLPs cancel the massive activations of earlier ones, and the first meets the bare embedding.
    let depth = match block {
        _ if block + 2 >= blocks => 12.0,
        0 => 2.5,
        _ => 1.0,
    };
    match role {
        Role::Head => 3.0 * blocks as f64,
        Role::Embedding => 0.2 * blocks as f64,
        Role::Query | Role::Key | Role::Value | Role::Other => 0.8,
        Role::Output => 0.6,
        Role::Gate | Role::Up => 1.1 * depth,
        Role::Down => 1.3 * depth,
        // A wrong choice of experts is no small error, and routers are tiny.
        Role::Router => f64::INFINITY,
    }
}

/// Layers that share an input. They get one format, so that they stay one launch.
struct Product {
    layers: Vec<Layer>,
    sensitivity: f64,
    /// An index into [`WIDTHS`].
    width: usize,
}

impl Product {
    fn format(&self, width: usize) -> Option<Format> {
        affine_for(&self.layers[0], WIDTHS[width], &GROUPS)
    }

    /// With a scale and a bias of 16 bits for each group.
    fn bits(&self, width: usize, float_bits: f64) -> f64 {
        let each = self
            .format(width)
            .and_then(|format| Some(f64::from(format.bits()) + 32.0 / format.group_size()? as f64));
        each.unwrap_or(float_bits) * self.layers.iter().map(Layer::weights).sum::<u64>() as f64
    }

    /// The bits that its next width takes, and the divergence that each of them saves.
    fn next(&self) -> Option<(f64, f64)> {
        let error = |bits: u32| libm::pow(f64::from((1 << bits) - 1), -2.0);
        let saved = self.sensitivity * (error(WIDTHS[self.width]) - error(*WIDTHS.get(self.width + 1)?));
        let bits = self.bits(self.width + 1, 0.0) - self.bits(self.width, 0.0);
        (bits > 0.0).then_some((bits, saved / bits))
    }
}

/// The formats of `--format auto`, for one model.
pub struct Auto {
    /// The format of the most weights in the blocks.
    pub usual: Format,
    formats: HashMap<String, Option<Format>>,
    /// The path of the layer whose weights give the logits, and why it may differ.
    head: (String, Reason),
}

impl Auto {
    /// `budget` is in bits a weight. It also pays for the `vectors`, which are the count and the bits of all norms and
    /// biases, and for the `float_bits` of each weight whose layer is not whole groups.
    pub fn new(
        config: &Config,
        tied: bool,
        budget: Option<f64>,
        (vectors, float_bits): ([u64; 2], f64),
    ) -> Result<Self> {
        let head = if tied { Layer { role: Role::Head, ..config.embedding() } } else { config.head() };
        let ends = [Some(head.clone()), (!tied).then(|| config.embedding())].into_iter().flatten();
        let ends = ends.filter(|_| !config.is_draft_head());
        let groups = config.groups().enumerate();
        let blocks =
            groups.flat_map(|(index, group)| group.products.into_iter().map(move |layers| (layers, index)));
        let product = |(layers, block): (Vec<Layer>, usize)| {
            let sensitivity: f64 =
                layers.iter().map(|layer| sensitivity(layer.role, block, config.blocks.len())).sum();
            Product { layers, sensitivity, width: if sensitivity.is_finite() { 0 } else { WIDTHS.len() - 1 } }
        };
        let mut products = Vec::from_iter(ends.map(|layer| (vec![layer], 0)).chain(blocks).map(product));

        let weights =
            vectors[0] + products.iter().flat_map(|own| &own.layers).map(Layer::weights).sum::<u64>();
        let least =
            vectors[1] as f64 + products.iter().map(|own| own.bits(own.width, float_bits)).sum::<f64>();
        let mut left = match budget {
            Some(budget) => {
                let needed = (100.0 * least / weights as f64).ceil() / 100.0;
                ensure!(
                    budget >= needed,
                    "{budget} bits a weight are too few: with 2-bit codes this model takes {needed}"
                );
                budget * weights as f64 - least
            }
            // Layers that must stay float take nothing from the others' share.
            None => {
                let (_, default) =
                    DEFAULTS.into_iter().find(|tier| weights < tier.0).expect("the last has no limit");
                let share = |own: &Product| {
                    own.layers.iter().map(|layer| layer.weights() as f64 * default).sum::<f64>()
                        - own.bits(own.width, default)
                };
                products.iter().map(share).sum()
            }
        };
        // The greatest saving is last, and of equal ones the earliest block's. Positive floats are ordered as their bits are.
        let entry = |products: &[Product], index: usize| {
            products[index].next().map(|(_, saved)| (saved.to_bits(), std::cmp::Reverse(index)))
        };
        let mut queue = BTreeSet::from_iter((0..products.len()).filter_map(|index| entry(&products, index)));
        while let Some((_, std::cmp::Reverse(index))) = queue.pop_last() {
            if let Some((bits, _)) = products[index].next().filter(|&(bits, _)| bits <= left) {
                (left, products[index].width) = (left - bits, products[index].width + 1);
                queue.extend(entry(&products, index));
            }
        }

        let layers =
            products.iter().flat_map(|own| own.layers.iter().map(|layer| (layer, own.format(own.width))));
        let in_blocks =
            layers.clone().filter(|(layer, _)| !matches!(layer.role, Role::Head | Role::Embedding));
        let count = |format: &Format| -> u64 {
            in_blocks.clone().filter(|own| own.1 == Some(*format)).map(|(layer, _)| layer.weights()).sum()
        };
        let all =
            GROUPS.iter().rev().flat_map(|&group| WIDTHS.map(|bits| Format::affine(bits, group))).flatten();
        Ok(Self {
            usual: all.max_by_key(count).expect("these are affine formats"),
            formats: layers.map(|(layer, format)| (layer.path.clone(), format)).collect(),
            head: (head.path, if tied { Reason::TiedHead } else { Reason::Head }),
        })
    }

    pub fn choose(&self, layer: &Layer) -> Choice {
        let format = self.formats[&layer.path];
        let reason = match format {
            None => Reason::Width,
            _ if layer.path == self.head.0 => self.head.1,
            _ if layer.role == Role::Router => Reason::Router,
            _ => Reason::Budget,
        };
        (format, (format != Some(self.usual)).then_some(reason))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::random;

    /// The bits of the head, of the middle block's MLP and of the last one's, and bits a weight over the whole model.
    fn shares(sizes: [usize; 6], tied: bool, budget: Option<f64>) -> Result<([u32; 3], f64)> {
        let mut json = random::preset("tiny").unwrap();
        let keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads";
        keys.split(' ').zip(sizes).for_each(|(key, size)| json[key] = size.into());
        json["head_dim"] = (sizes[1] / sizes[4]).into();
        let config = Config::parse(&json).unwrap();
        let norms = config.vectors().map(|norm| norm.shape[0] as u64).sum::<u64>();
        let auto = Auto::new(&config, tied, budget, ([norms, 16 * norms], 16.0))?;
        let format = |layer: &Layer| auto.choose(layer).0.unwrap();

        let (mut weights, mut bits) = (norms as f64, 16.0 * norms as f64);
        for layer in config.layers().filter(|layer| !(tied && layer.path == "lm_head")) {
            let (format, count) = (format(&layer), layer.weights() as f64);
            bits += count * (f64::from(format.bits()) + 32.0 / format.group_size().unwrap() as f64);
            weights += count;
        }
        for products in (0..config.blocks.len()).flat_map(|block| config.block(block).products) {
            assert!(products.iter().all(|layer| format(layer) == format(&products[0])));
        }
        let down = |block| config.block(block).products[3][0].clone();
        let layers = [
            if tied { config.embedding() } else { config.head() },
            down(config.blocks.len() / 2),
            down(config.blocks.len() - 1),
        ];
        Ok((layers.map(|layer| format(&layer).bits()), bits / weights))
    }

    #[test]
    fn a_budget_is_kept_and_spent_where_it_counts() {
        for (model, sizes, tied, default) in [
            ("SmolLM2-135M", [49_152, 576, 1536, 30, 9, 3], true, 6.75),
            ("Llama-3.2-3B", [128_256, 3072, 8192, 28, 24, 8], true, 5.75),
            ("Llama-3-8B", [128_256, 4096, 14_336, 32, 32, 8], false, 4.75),
        ] {
            for budget in [None, Some(3.3), Some(4.5), Some(6.0)] {
                let ([head, middle, last], bits) = shares(sizes, tied, budget).unwrap();
                let most = budget.unwrap_or(default + 0.01);
                assert!((most - 0.03..=most).contains(&bits), "{model} gets {bits} bits a weight of {most}");
                assert!(head >= middle && last > middle, "{model} at {most}: {head}, {middle} and {last}");
            }
            assert_eq!(shares(sizes, tied, Some(16.0)).unwrap().0, [8; 3]);
            assert!(shares(sizes, tied, Some(2.4)).unwrap_err().to_string().contains("takes 2.51"));
        }
    }
}
