//! A block: a mixer and an MLP, each of one of a few kinds. A new kind is a file of its own, and a variant here.

use anyhow::Result;
use flatmul::{Buffer, Kernel, Plan, View, ViewMut};

use super::attention::{AttentionState, PlannedAttention};
use super::calls::{Scratch, Sink, matrix};
use super::delta::PlannedDelta;
use super::experts::PlannedMixture;
use super::inputs::Inputs;
use super::linear::{FusedProduct, Joints, Linear};
use super::mlp::PlannedGated;
use super::setup::{Room, Setup};
use super::tensors::Tensors;
use crate::checkpoint::{MixerConfig, Product, Purpose};

#[flatmul::kernel]
fn add_normed(x: &Row, weight: &Row<AnyFloat>, epsilon: f32, factor: f32, y: &mut Row) {
    *y = (*y + x / ((x * x).mean() + epsilon).sqrt() * weight) * factor;
}

/// What the blocks of a model share.
pub struct Workspace {
    pub attention: AttentionState,
    pub scratch: Scratch,
    /// The outputs of the chosen experts, and of the MLP beside them.
    experts: [Buffer; 2],
}

impl Workspace {
    pub fn new(setup: &Setup, room: &Room) -> Result<Self> {
        let has_experts = setup.config.blocks.iter().any(|block| block.experts.is_some());
        let rows = || setup.activations(room.rows * setup.config.hidden * usize::from(has_experts));
        Ok(Self {
            attention: AttentionState::new(setup, room)?,
            scratch: Scratch::new(setup, room.rows)?,
            experts: [rows()?, rows()?],
        })
    }
}

/// The half of a block that carries state from token to token.
pub enum PlannedMixer<'m> {
    Attention(Box<PlannedAttention<'m>>),
    Delta(Box<PlannedDelta<'m>>),
}

pub enum PlannedMlp<'m> {
    Gated(Box<PlannedGated<'m>>),
    Experts(Box<PlannedMixture<'m>>),
}

/// A half of a block first takes in some rows, and then gives its output for them.
pub trait Half {
    fn open(
        &mut self,
        x: View<'_>,
        inputs: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()>;

    fn close(
        &mut self,
        y: ViewMut<'_>,
        inputs: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()>;
}

/// Opening it stores the rows in their sequences' state. A step that needs no output leaves it at that.
impl Half for PlannedMixer<'_> {
    fn open(
        &mut self,
        x: View<'_>,
        inputs: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Attention(mixer) => {
                mixer.remember(x, (&mut work.attention, inputs), &mut work.scratch, sink)
            }
            Self::Delta(mixer) => mixer.remember(x, inputs, &mut work.scratch, sink),
        }
    }

    fn close(
        &mut self,
        y: ViewMut<'_>,
        inputs: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Attention(mixer) => mixer.answer(y, (&work.attention, inputs), &mut work.scratch, sink),
            Self::Delta(mixer) => mixer.answer(y, &mut work.scratch, sink),
        }
    }
}

impl Half for PlannedMlp<'_> {
    fn open(
        &mut self,
        x: View<'_>,
        _: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Gated(mlp) => mlp.open(x, &mut work.scratch, sink),
            Self::Experts(mlp) => mlp.open(x, &mut work.scratch, &mut work.experts, sink),
        }
    }

    fn close(
        &mut self,
        y: ViewMut<'_>,
        _: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match self {
            Self::Gated(mlp) => mlp.close(y, &mut work.scratch, sink),
            Self::Experts(mlp) => mlp.close(y, &work.scratch, &mut work.experts, sink),
        }
    }
}

/// The two halves of block `index`. Each has the norm before it if `norms`, and adds to its output if `adds`. `next` is the first
/// product after the block.
pub fn plan_halves<'m>(
    (setup, room): (&'m Setup, &Room),
    (index, tensors): (usize, &'m Tensors),
    [norms, adds]: [bool; 2],
    next: &'m Linear,
) -> Result<(PlannedMixer<'m>, PlannedMlp<'m>)> {
    let config = &setup.config.blocks[index];
    let joints = |half, next| Joints {
        norm: tensors.vectors.get(&Purpose::Before(half)).filter(|_| norms),
        adds,
        next,
    };
    let first = joints(
        0,
        tensors.linear(if config.experts.is_some() { Product::Router } else { Product::GateAndUp })?,
    );
    let mixer = match &config.mixer {
        MixerConfig::Attention(own) => PlannedMixer::Attention(
            PlannedAttention::new((setup, room), (index, own, tensors), first)?.into(),
        ),
        MixerConfig::Delta(own) => {
            PlannedMixer::Delta(PlannedDelta::new((setup, room), (own, tensors), first)?.into())
        }
    };
    let mlp = match &config.experts {
        None => PlannedMlp::Gated(PlannedGated::new(setup, room.rows, tensors, joints(1, next))?.into()),
        Some(own) => PlannedMlp::Experts(
            PlannedMixture::new(setup, room.rows, (own, tensors), joints(1, next))?.into(),
        ),
    };
    Ok((mixer, mlp))
}

/// Norms an output, adds it to the residual, and multiplies that by a factor.
struct NormedSum {
    plan: Plan<Kernel<add_normed>>,
    weight: Buffer,
    numbers: [f32; 2],
}

impl NormedSum {
    fn run(&self, x: View<'_>, residual: ViewMut<'_>, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        sink.take(self.plan.call((x, self.weight.view(), self.numbers[0], self.numbers[1], residual)))
    }
}

pub struct PlannedBlock<'m> {
    setup: &'m Setup,
    pub mixer: PlannedMixer<'m>,
    mlp: PlannedMlp<'m>,
    /// For each half, if its output is not simply added.
    sums: [Option<NormedSum>; 2],
    /// What gates the block's part of the second embedding into the residual.
    input: Option<([FusedProduct<'m>; 2], NormedSum)>,
}

impl<'m> PlannedBlock<'m> {
    /// `next` is the first product after the block.
    pub fn new(
        (setup, room): (&'m Setup, &Room),
        (index, tensors): (usize, &'m Tensors),
        next: &'m Linear,
    ) -> Result<Self> {
        let gate = tensors.find(Product::InputGate);
        let adds = !setup.config.blocks[index].norms_outputs;
        let (mixer, mlp) = plan_halves((setup, room), (index, tensors), [true, adds], gate.unwrap_or(next))?;
        let last = if gate.is_some() { Purpose::InputNorm } else { Purpose::After(1) };
        let sum = |purpose| {
            let factor = tensors
                .vectors
                .get(&Purpose::BlockFactor)
                .filter(|_| purpose == last)
                .map_or(1.0, |own| own.values[0]);
            let Some(weight) = tensors.uploaded(setup, purpose)? else { return Ok(None) };
            anyhow::Ok(Some(NormedSum {
                plan: setup.device.plan(add_normed(setup.dtype))?,
                weight,
                numbers: [setup.config.epsilon, factor],
            }))
        };
        let products = gate.map(|gate| {
            let output = tensors.linear(Product::InputOutput)?;
            anyhow::Ok([
                gate.plan_input(setup, room.rows, (None, output))?,
                output.plan_input(setup, room.rows, (None, next))?,
            ])
        });
        let input = products.transpose()?.zip(sum(Purpose::InputNorm)?);
        Ok(Self { setup, mixer, mlp, sums: [sum(Purpose::After(0))?, sum(Purpose::After(1))?], input })
    }

    /// Adds to `residual` the output of the mixer, which has been opened. `branch` has room for as many rows.
    pub fn close_mixer(
        &mut self,
        (residual, branch): (ViewMut<'_>, &mut Buffer),
        inputs: &Inputs,
        work: &mut Workspace,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        close(&mut self.mixer, self.sums[0].as_ref(), (residual, branch), (inputs, work), sink)
    }

    /// The rest of the block. `own_input` is its part of the second embedding.
    pub fn finish(
        &mut self,
        (mut residual, branch): (ViewMut<'_>, &mut Buffer),
        own_input: Option<View<'_>>,
        (inputs, work): (&Inputs, &mut Workspace),
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        self.mlp.open(residual.view(), inputs, work, sink)?;
        close(&mut self.mlp, self.sums[1].as_ref(), (residual.view_mut(), branch), (inputs, work), sink)?;
        let Some((([gate, output], sum), own_input)) = self.input.as_ref().zip(own_input) else {
            return Ok(());
        };

        let (Scratch { layers, wide, narrow, rotated, .. }, [rows, width]) =
            (&mut work.scratch, [0, 1].map(|axis| own_input.shape()[axis]));
        let (mut gates, mut gated) = (matrix(wide, rows, width)?, matrix(narrow, rows, width)?);
        let mut branch = matrix(branch, rows, self.setup.config.hidden)?;
        gate.run((residual.view(), rotated), gates.view_mut(), sink)?;
        sink.take(layers.gate(gates.view(), own_input, self.setup.config.activation, gated.view_mut()))?;
        output.run((gated.view(), rotated), branch.view_mut(), sink)?;
        sum.run(branch.view(), residual, sink)
    }
}

fn close(
    half: &mut dyn Half,
    sum: Option<&NormedSum>,
    (residual, branch): (ViewMut<'_>, &mut Buffer),
    (inputs, work): (&Inputs, &mut Workspace),
    sink: &mut Sink<'_>,
) -> flatmul::Result<()> {
    let Some(sum) = sum else { return half.close(residual, inputs, work, sink) };
    let mut branch = matrix(branch, residual.shape()[0], residual.shape()[1])?;
    half.close(branch.view_mut(), inputs, work, sink)?;
    sum.run(branch.view(), residual, sink)
}
