//! The mixer that keeps a sequence in a state of fixed size: a short convolution, and then the gated delta rule.

use anyhow::{Context, Result};
use flatmul::{Buffer, DType, DeltaRule, Plan, ShortConvolution, View, ViewMut};

use super::calls::{Scratch, Sink, matrix};
use super::feeder::Feeder;
use super::inputs::Inputs;
use super::linear::{FusedProduct, Joints};
use super::setup::{Room, Setup};
use super::tensors::Tensors;
use crate::checkpoint::{DeltaConfig, Product, Purpose};

#[flatmul::kernel]
fn gated_norm(x: &Row, gate: &Row, weight: &Row<f32>, epsilon: f32, y: &mut Row) {
    *y = x * ((x * x).mean() + epsilon).sqrt().recip() * weight * (gate * gate.sigmoid());
}

pub struct PlannedDelta<'m> {
    config: &'m DeltaConfig,
    /// It gives the convolution's channels, the output's gates, and the two gates of each head.
    input: FusedProduct<'m>,
    convolution: (Plan<ShortConvolution>, Buffer),
    rule: (Plan<DeltaRule>, Buffer),
    norm: (Feeder<gated_norm>, Buffer, f32),
    output: FusedProduct<'m>,
    /// Whether that takes the tiled heads in the order of their key heads.
    regroups: bool,
    /// Each has a slot for each batch index. There is a log only if tokens can be taken back.
    history: Buffer,
    state: Buffer,
    log: Option<Buffer>,
}

impl<'m> PlannedDelta<'m> {
    pub fn new(
        (setup, room): (&'m Setup, &Room),
        (config, tensors): (&'m DeltaConfig, &'m Tensors),
        joints: Joints<'m>,
    ) -> Result<Self> {
        let (Setup { device, dtype, .. }, channels) = (setup, config.channels());
        let DeltaConfig { key_heads, value_heads, key_size, value_size, taps } = *config;
        let values = |purpose| tensors.vector(purpose).map(|own| &own.values[..]);
        let by_channel = values(Purpose::Taps)?;
        let by_tap =
            Vec::from_iter((0..taps).flat_map(|tap| by_channel[tap..].iter().step_by(taps).copied()));
        let decay = [values(Purpose::Rates)?, values(Purpose::StepBiases)?].concat();
        let rule = DeltaRule::new(*dtype, key_heads, value_heads, key_size, value_size);
        let pool = |dtype, slot: &[usize]| {
            let pool = device.zeros(dtype, &[&[room.sequences], slot].concat());
            pool.with_context(|| format!("the recurrent state of {} sequences does not fit", room.sequences))
        };
        let output = tensors.linear(Product::MixerOutput)?;
        Ok(Self {
            config,
            input: tensors.linear(Product::MixerInput)?.plan_input(
                setup,
                room.rows,
                (joints.norm, output),
            )?,
            convolution: (
                device.plan(ShortConvolution::new(*dtype, taps).silu())?,
                setup.floats(&by_tap, &[taps, channels])?,
            ),
            rule: (
                device.plan(if setup.config.has_tiled_heads() { rule.tiled_heads() } else { rule })?,
                setup.floats(&decay, &[2, value_heads])?,
            ),
            norm: (
                Feeder::new(setup, output)?,
                setup.floats(values(Purpose::DeltaNorm)?, &[value_size])?,
                setup.config.epsilon,
            ),
            output: output.plan_fed(setup, room.rows, joints)?,
            regroups: setup.config.has_grouped_outputs,
            history: pool(*dtype, &[(taps - 1 + room.undo).max(1), channels])?,
            state: pool(DType::F32, &[value_heads, key_size, value_size])?,
            log: (room.undo > 0)
                .then(|| pool(DType::F32, &[room.log_rows(), value_heads, key_size + value_size + 1]))
                .transpose()?,
        })
    }

    /// The elements in a row of its first product.
    pub fn width(config: &DeltaConfig) -> usize {
        config.channels() + config.values() + 2 * config.value_heads
    }

    /// Takes the rows of `x` into their sequences' states, and leaves in the scratch what those give for them.
    pub fn remember(
        &mut self,
        x: View<'_>,
        inputs: &Inputs,
        Scratch { wide, heads, narrow, rotated, .. }: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (config @ &DeltaConfig { key_heads, value_heads, key_size, value_size, .. }, rows) =
            (self.config, x.shape()[0]);
        let (channels, keys, sequences) =
            (config.channels(), key_heads * key_size, inputs.state_slots()?.settled());
        let (mut projected, mut mixed) =
            (matrix(wide, rows, Self::width(config))?, matrix(heads, rows, channels)?);
        self.input.run((x, rotated), projected.view_mut(), sink)?;
        let ((plan, taps), raw) = (&self.convolution, projected.view().narrow(1, 0..channels)?);
        sink.take(plan.call(raw, taps.view(), self.history.view_mut(), sequences, mixed.view_mut()))?;

        let part = |first: usize, [heads, size]: [usize; 2]| {
            mixed.view().narrow(1, first..first + heads * size)?.reshape(&[rows, heads, size])
        };
        let qkv = [
            part(0, [key_heads, key_size])?,
            part(keys, [key_heads, key_size])?,
            part(2 * keys, [value_heads, value_size])?,
        ];
        let gate = |first: usize| projected.view().narrow(1, first..first + value_heads);
        let gates = [gate(channels + config.values())?, gate(channels + config.values() + value_heads)?];
        let y = matrix(narrow, rows, config.values())?.reshape(&[rows, value_heads, value_size])?;
        let call = self.rule.0.call(qkv, gates, self.rule.1.view(), self.state.view_mut(), sequences, y);
        let [before, after] = inputs.state_lengths()?;
        sink.take(self.log.iter_mut().fold(call, |call, log| call.rollback(log.view_mut(), before, after)))
    }

    /// Gives `y` the output for those rows.
    pub fn answer(
        &self,
        y: ViewMut<'_>,
        Scratch { wide, heads, narrow, rotated, .. }: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (config, rows, (norm, weight, epsilon)) = (self.config, y.shape()[0], &self.norm);
        let (projected, found, mut normed) = (
            matrix(wide, rows, Self::width(config))?,
            matrix(narrow, rows, config.values())?,
            matrix(heads, rows, config.values())?,
        );
        let DeltaConfig { key_heads, value_heads, value_size, .. } = *config;
        // Tiled heads are read as `[shared, key heads]`, and transposed.
        let groups = if self.regroups { value_heads / key_heads } else { 1 };
        let (shape, gate) = (
            [rows, groups, value_heads / groups, value_size],
            projected.view().narrow(1, config.channels()..config.channels() + config.values())?,
        );
        let (x, gate) =
            (found.view().reshape(&shape)?.transpose(1, 2)?, gate.reshape(&shape)?.transpose(1, 2)?);
        let target = normed.view_mut().reshape(x.shape())?;
        norm.run((x, gate, weight.view(), *epsilon, target), (rows, rotated), sink)?;
        self.output.run((normed.view(), rotated), y, sink)
    }
}
