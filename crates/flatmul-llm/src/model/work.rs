//! The least that a step must read and compute, from which its floor follows.

use anyhow::Result;
use flatmul::Precision;

use super::{Model, Stack, cache};
use crate::checkpoint::MixerConfig;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    /// Of weights, keys and values, and of recurrent state, which is read and written.
    pub bytes: f64,
    /// A multiply-add is two.
    pub operations: f64,
    pub precision: Precision,
}

impl Model {
    /// The work of a step in which each of `sequences` has `cached` tokens and gets logits for `rows` more. It reads
    /// the experts that its rows are expected to meet, if each chooses at random.
    pub fn work(&self, sequences: usize, cached: usize, rows: usize) -> Result<Work> {
        let Stack { setup, blocks, outer, .. } = &self.stack;
        let (config, count) = (&setup.config, sequences as f64);
        let mut work = Work { bytes: 0.0, operations: 0.0, precision: setup.precision };
        for block in &config.blocks {
            let (bytes, operations) = match &block.mixer {
                MixerConfig::Attention(own) => {
                    let window = setup.window(own).unwrap_or(config.context);
                    let scores: usize = (1..=rows).map(|row| window.min(cached + row)).sum();
                    let keys = cached.min(window - 1) + rows;
                    (keys * cache::token_bytes(setup, own)?, 4 * scores * own.heads * own.head_size)
                }
                MixerConfig::Delta(own) => (
                    2 * size_of::<f32>() * own.key_size * own.values(),
                    7 * rows * own.key_size * own.values(),
                ),
            };
            work.bytes += count * bytes as f64;
            work.operations += count * operations as f64;
        }
        let chosen = config.blocks.iter().find_map(|block| block.experts).map_or(1, |experts| experts.chosen);
        let linears = blocks.iter().chain([outer]).flat_map(|tensors| &tensors.linears).map(|own| &own.1);
        for linear in linears.filter(|linear| !linear.is_table).chain([&self.head]) {
            let share = linear.experts.map_or(1.0, |experts| chosen as f64 / experts as f64);
            let weights: usize =
                linear.parts.iter().map(|part| part.weights.rows() * part.weights.columns()).sum();
            work.bytes += share_met(share, sequences * rows) * linear.bytes as f64;
            work.operations += share * count * (2 * rows * weights) as f64;
        }
        Ok(work)
    }
}

/// The share of the experts that at least one of `rows` rows chooses, if each chooses this share of them.
fn share_met(share: f64, rows: usize) -> f64 {
    1.0 - libm::pow(1.0 - share, rows as f64)
}
