//! What every part of a step needs for its calls: a place to send them, and memory for what lies between them.

use flatmul::{Buffer, Call, Layers, Operation, Plan, Recorder, ViewMut};

use super::delta::PlannedDelta;
use super::setup::Setup;
use crate::checkpoint::MixerConfig;

/// Where a step's calls go: into a recording, or else to the device.
pub struct Sink<'a>(pub Option<&'a mut Recorder>);

impl Sink<'_> {
    pub fn take<O: Operation>(&mut self, call: Call<'_, O>) -> flatmul::Result<()> {
        match &mut self.0 {
            Some(recorder) => call.record(recorder),
            None => call.run(),
        }
    }
}

/// What mixers and MLPs use in turn. Neither keeps anything here.
pub struct Scratch {
    pub layers: Plan<Layers>,
    /// What a first product writes: Q, K and V side by side, or gate and up.
    pub wide: Buffer,
    /// What a second product reads: the attention's output, or the gated activation.
    pub narrow: Buffer,
    /// What a mixer makes of its first product: shaped heads, or the convolution's output.
    pub heads: Buffer,
    /// A product's input in a rotated basis.
    pub rotated: Buffer,
}

impl Scratch {
    pub fn new(setup: &Setup, rows: usize) -> flatmul::Result<Self> {
        let config = &setup.config;
        let (mut wide, mut narrow) = (0, config.block_inputs.unwrap_or(0));
        for block in &config.blocks {
            let (first, second) = match &block.mixer {
                MixerConfig::Attention(own) => {
                    ((own.projected()[0] + 2 * own.kv_heads) * own.head_size, own.heads * own.head_size)
                }
                MixerConfig::Delta(own) => (PlannedDelta::width(own), own.values()),
            };
            let (chosen, width) = block.experts.map_or((0, 0), |experts| (experts.chosen, experts.width));
            narrow = narrow.max(second).max(block.mlp.unwrap_or(0)).max(chosen * width);
            // The experts' outputs pass through `wide` too.
            wide = wide.max(first).max(2 * narrow).max(chosen * config.hidden);
        }
        let has_own_heads = |mixer: &MixerConfig| match mixer {
            MixerConfig::Attention(own) => own.has_separate_heads(),
            MixerConfig::Delta(_) => true,
        };
        let heads = wide * usize::from(config.blocks.iter().any(|block| has_own_heads(&block.mixer)));
        // A draft head takes the embedding and the output layer of a model that may be rotated.
        let rotated =
            narrow.max(config.hidden) * usize::from(config.has_rotations() || config.is_draft_head());
        Ok(Self {
            layers: setup.device.plan(Layers::new(setup.dtype))?,
            wide: setup.activations(rows * wide)?,
            narrow: setup.activations(rows * narrow)?,
            heads: setup.activations(rows * heads)?,
            rotated: setup.activations(rows * rotated)?,
        })
    }
}

/// The start of a flat buffer, as `rows` rows of `width`.
pub fn matrix(buffer: &mut Buffer, rows: usize, width: usize) -> flatmul::Result<ViewMut<'_>> {
    buffer.view_mut().narrow(0, 0..rows * width)?.reshape(&[rows, width])
}
