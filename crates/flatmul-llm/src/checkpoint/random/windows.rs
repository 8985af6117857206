//! Random tensors that are overlapping windows on a few pools of numbers, so that billions of weights take megabytes.

use std::collections::BTreeMap;

use anyhow::Result;
use flatmul::{DType, View, bf16, f16};
use flatmul_numerics::Noise;

use crate::checkpoint::config::Gains;
use crate::checkpoint::layers::{Product, Purpose};
use crate::checkpoint::{Config, Layer, Tensor, Tensors, Vector};

/// How far each row of a matrix starts after the one before.
const ROW_STEP: usize = 13;
/// A window starts somewhere in this many first elements of its pool.
const STARTS: usize = 1 << 18;
/// The weights of a rotated layer that share a scale.
const GROUP: usize = 128;

/// What a tensor holds.
#[derive(Clone, Copy, PartialEq)]
enum Draw {
    /// Floats with this mean and deviation.
    Bell([f64; 2]),
    /// Words of sixteen codes from 0 to 2.
    Ternary,
    /// f32, each 1 or -1.
    Signs,
}

/// A tensor's name and shape, whether it is a matrix whose rows overlap, and what it holds.
type Wanted = (String, Vec<usize>, bool, Draw);

pub struct Windows {
    pools: Vec<(DType, Vec<u8>)>,
    /// Each tensor's pool, offset and shape, and whether its rows overlap.
    windows: BTreeMap<String, (usize, usize, Vec<usize>, bool)>,
}

fn vector(config: &Config, Vector { name, shape, purpose }: Vector) -> Wanted {
    let moments = match purpose {
        _ if purpose.has_gains() && config.gains == Gains::PlusOne => [0.0, 0.1],
        Purpose::Sinks | Purpose::StepBiases => [0.0, 1.0],
        Purpose::Taps | Purpose::Filter(_) => [0.0, 0.5],
        // Heads remember for one token to a hundred.
        Purpose::Rates => [-2.0, 1.5],
        _ => [1.0, 0.1],
    };
    (name, shape, false, Draw::Bell(moments))
}

/// Products keep their input's size, but those that write to the residual stream add less to it, and logits spread like a trained
/// model's.
fn gain(config: &Config, layer: &Layer) -> f64 {
    let has_experts = config.blocks.iter().any(|block| block.experts.is_some());
    match layer.product {
        Product::Embedding if config.tied != Some(true) => (layer.shape[1] as f64).sqrt(),
        Product::Embedding | Product::Head => 4.0,
        // Random attention is nearly a mean, which over many blocks would send a sequence's tokens to the same few experts.
        Product::MixerOutput if has_experts => (config.blocks.len() as f64).sqrt().recip().min(0.5),
        Product::MixerOutput | Product::Down | Product::ExpertDown => 0.5,
        Product::Predecessors | Product::Successors => (layer.shape[1] as f64).sqrt().sqrt() * 2.0,
        _ => 1.0,
    }
}

fn add_layer(config: &Config, layer: &Layer, tensors: &mut Vec<Wanted>) {
    let (path, [outputs, inputs]) = (&layer.path, layer.shape);
    if layer.requires_bias {
        let shape = layer.experts.into_iter().chain([outputs]).collect();
        tensors.push((format!("{path}.bias"), shape, false, Draw::Bell([0.0, 0.1])));
    }
    let deviation = gain(config, layer) / (inputs as f64).sqrt();
    if layer.product == Product::Head && config.tied == Some(true) {
    } else if config.rotations.contains_key(path) {
        // Two codes in three are not zero.
        let (scale, groups) = (deviation * 1.5f64.sqrt(), vec![outputs, inputs / GROUP]);
        tensors.extend([
            (format!("{path}.weight"), vec![outputs, inputs / 16], true, Draw::Ternary),
            (format!("{path}.scales"), groups.clone(), true, Draw::Bell([scale, 0.0])),
            (format!("{path}.biases"), groups, true, Draw::Bell([-scale, 0.0])),
        ]);
    } else {
        // Each expert is alone, as transformers saves most.
        for expert in 0..layer.experts.unwrap_or(1) {
            let path =
                if layer.experts.is_some() { config.path_of_expert(path, expert) } else { path.clone() };
            tensors.push((path + ".weight", vec![outputs, inputs], true, Draw::Bell([0.0, deviation])));
        }
    }
}

impl Windows {
    /// The tensors of each of `configs`. Floats are bf16, or f16 in a model with rotated layers.
    pub fn new(configs: &[Config], seed: u64) -> Self {
        let mut tensors = Vec::new();
        for config in configs {
            tensors.extend(config.vectors().map(|own| vector(config, own)));
            config.layers().for_each(|layer| add_layer(config, &layer, &mut tensors));
        }
        let noise = Noise::new(seed);
        let (mut kinds, mut windows) = (Vec::<(Draw, usize)>::new(), BTreeMap::new());
        let mut add = |(name, shape, overlaps, draw): Wanted, start: usize| {
            let pool = kinds.iter().position(|kind| kind.0 == draw).unwrap_or_else(|| {
                kinds.push((draw, 0));
                kinds.len() - 1
            });
            let span = if overlaps { shape[0] * ROW_STEP + shape[1] } else { shape.iter().product() };
            kinds[pool].1 = kinds[pool].1.max(start + span);
            windows.insert(name, (pool, start, shape, overlaps));
        };
        for (index, tensor) in tensors.into_iter().enumerate() {
            add(tensor, noise.branch(0).bits(index as u64) as usize % STARTS);
        }
        // Layers of one width have the same signs, so those that share an input stay one launch.
        for Layer { path, shape: [_, inputs], .. } in
            configs[0].layers().filter(|own| configs[0].rotations.contains_key(&own.path))
        {
            add((format!("{path}.signs"), vec![inputs], false, Draw::Signs), inputs % STARTS);
        }

        let is_f16 = !configs[0].rotations.is_empty();
        let pools = kinds.iter().zip(1..).map(|(&(draw, length), index)| {
            let (noise, indices) = (noise.branch(index), 0..length as u64);
            match draw {
                Draw::Bell([mean, deviation]) => {
                    // The sum of three uniform numbers is bell-shaped, with mean 3/2 and deviation 1/2.
                    let bell = |i: u64| 2.0 * (0..3).map(|j| noise.uniform(3 * i + j)).sum::<f64>() - 3.0;
                    let values = indices.map(|i| mean + deviation * bell(i));
                    match is_f16 {
                        true => (
                            DType::F16,
                            values.flat_map(|value| f16::from_f64(value).to_le_bytes()).collect(),
                        ),
                        false => (
                            DType::BF16,
                            values.flat_map(|value| bf16::from_f64(value).to_le_bytes()).collect(),
                        ),
                    }
                }
                Draw::Ternary => {
                    let word = |bits: u64| {
                        (0..16)
                            .fold((0u32, bits), |(word, bits), _| (word << 2 | (bits % 3) as u32, bits / 3))
                            .0
                    };
                    (DType::U32, indices.flat_map(|i| word(noise.bits(i)).to_le_bytes()).collect())
                }
                Draw::Signs => (
                    DType::F32,
                    indices.flat_map(|i| [1f32, -1.0][noise.bits(i) as usize % 2].to_le_bytes()).collect(),
                ),
            }
        });
        Self { pools: pools.collect(), windows }
    }
}

impl Tensors for Windows {
    fn names(&self) -> Vec<&str> {
        self.windows.keys().map(String::as_str).collect()
    }

    fn get(&self, name: &str) -> Result<Option<Tensor<'_>>> {
        let Some((pool, start, shape, overlaps)) = self.windows.get(name) else { return Ok(None) };
        let (dtype, bytes) = &self.pools[*pool];
        let pool = View::from_bytes(bytes, *dtype, &[bytes.len() / dtype.size()])?;
        let view = match overlaps {
            true => pool.strided(*start, shape, &[ROW_STEP, 1])?,
            false => pool.narrow(0, *start..start + shape.iter().product::<usize>())?.reshape(shape)?,
        };
        Ok(Some(Tensor { view, blocks: None }))
    }
}
