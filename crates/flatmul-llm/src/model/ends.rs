//! The ends of a model: from tokens to rows, and from rows to logits.

use anyhow::Result;
use flatmul::{Buffer, DType, Fused, Hadamard, Kernel, Lookup, Plan, View, ViewMut};

use super::calls::{Scratch, Sink, matrix};
use super::linear::{FusedProduct, Linear};
use super::setup::Setup;
use super::tensors::{Floats, Tensors};
use crate::checkpoint::{Product, Purpose};

#[flatmul::kernel]
fn scale(factor: f32, y: &mut Row) {
    *y = *y * factor;
}

#[flatmul::kernel]
fn soft_cap(cap: f32, y: &mut Row<f32>) {
    *y = cap * (*y / cap).tanh();
}

const HALF_ROOT: f32 = std::f32::consts::FRAC_1_SQRT_2;

/// Mixes the second embedding, which is in `y`, with the norm of what the first gives.
#[flatmul::kernel]
fn mix_inputs(projected: &Row, weight: &Row<AnyFloat>, epsilon: f32, shrink: f32, factor: f32, y: &mut Row) {
    let x = projected * shrink;
    *y = (x / ((x * x).mean() + epsilon).sqrt() * weight + *y * factor) * HALF_ROOT;
}

/// The rows of a table, in the model's basis and times a factor.
pub struct Embedding {
    lookup: Plan<Lookup>,
    rotation: Option<(Plan<Hadamard>, Buffer)>,
    scale: Option<(Plan<Kernel<scale>>, f32)>,
}

impl Embedding {
    pub fn new(setup: &Setup, table: &Linear, factor: Option<f32>) -> Result<Self> {
        let (Setup { device, dtype, .. }, part) = (setup, &table.parts[0]);
        let rotation = part.rotation.as_ref().map(|(block, signs)| {
            anyhow::Ok((
                device.plan(Hadamard::new(*dtype, *block).inverse())?,
                setup.floats(signs, &[signs.len()])?,
            ))
        });
        let scale = factor.map(|factor| device.plan(scale(*dtype)).map(|plan| (plan, setup.rounded(factor))));
        Ok(Self {
            lookup: device.plan(Lookup::new(&part.weights, *dtype))?,
            rotation: rotation.transpose()?,
            scale: scale.transpose()?,
        })
    }

    pub fn run(
        &self,
        tokens: View<'_>,
        mut y: ViewMut<'_>,
        scratch: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        match &self.rotation {
            None => sink.take(self.lookup.call(tokens, y.view_mut()))?,
            Some((plan, signs)) => {
                let mut rotated = matrix(&mut scratch.rotated, y.shape()[0], y.shape()[1])?;
                sink.take(self.lookup.call(tokens, rotated.view_mut()))?;
                sink.take(plan.call(rotated.view(), signs.view(), y.view_mut()))?;
            }
        }
        self.scale.as_ref().map_or(Ok(()), |(plan, factor)| sink.take(plan.call((*factor, y))))
    }
}

/// A second embedding, of which each block takes a part.
pub struct BlockInputs<'m> {
    table: Embedding,
    projection: FusedProduct<'m>,
    mix: (Plan<Kernel<mix_inputs>>, Buffer, [f32; 3]),
    /// The blocks, and the elements for each.
    shape: [usize; 2],
    projected: Buffer,
    mixed: Buffer,
}

impl<'m> BlockInputs<'m> {
    pub fn new(setup: &Setup, rows: usize, tensors: &'m Tensors, next: &'m Linear) -> Result<Option<Self>> {
        let (config, Some(width)) = (&setup.config, setup.config.block_inputs) else { return Ok(None) };
        let numbers =
            [config.epsilon, (config.hidden as f32).sqrt().recip(), setup.rounded((width as f32).sqrt())];
        let all = || setup.activations(rows * config.blocks.len() * width);
        Ok(Some(Self {
            table: Embedding::new(setup, tensors.linear(Product::InputTable)?, None)?,
            projection: tensors.linear(Product::InputProjection)?.plan_input(setup, rows, (None, next))?,
            mix: (
                setup.device.plan(mix_inputs(setup.dtype))?,
                tensors.vector(Purpose::InputNorm)?.upload(setup)?,
                numbers,
            ),
            shape: [config.blocks.len(), width],
            projected: all()?,
            mixed: all()?,
        }))
    }

    /// `embedded` are the rows that the first embedding gave these tokens.
    pub fn run(
        &mut self,
        tokens: View<'_>,
        embedded: View<'_>,
        scratch: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (rows, [blocks, width], (plan, weight, [epsilon, shrink, factor])) =
            (embedded.shape()[0], self.shape, &self.mix);
        let mut projected = matrix(&mut self.projected, rows, blocks * width)?;
        let mut mixed = matrix(&mut self.mixed, rows, blocks * width)?;
        self.table.run(tokens, mixed.view_mut(), scratch, sink)?;
        self.projection.run((embedded, &mut scratch.rotated), projected.view_mut(), sink)?;
        let (projected, mixed) =
            (projected.view().reshape(&[rows * blocks, width])?, mixed.reshape(&[rows * blocks, width])?);
        sink.take(plan.call((projected, weight.view(), *epsilon, *shrink, *factor, mixed)))
    }

    pub fn of_block(&self, block: usize, rows: usize) -> flatmul::Result<View<'_>> {
        let [blocks, width] = self.shape;
        let all = self.mixed.view().narrow(0, 0..rows * blocks * width)?.reshape(&[rows, blocks * width])?;
        all.narrow(1, block * width..(block + 1) * width)
    }
}

/// The output layer.
pub struct Head<'m> {
    product: FusedProduct<'m>,
    cap: Option<(Plan<Kernel<soft_cap>>, f32)>,
}

impl<'m> Head<'m> {
    /// For up to `rows` rows, after any norm with these weights. `next` is the first product of the step after.
    pub fn new(
        setup: &Setup,
        rows: usize,
        linear: &'m Linear,
        ends: (Option<&Floats>, &'m Linear),
        cap: Option<f32>,
    ) -> Result<Self> {
        Ok(Self {
            product: linear.plan_fused(setup, ends, |weights, _| {
                Fused::new(setup.matmul(weights, rows).output(DType::F32))
            })?,
            cap: cap
                .map(|cap| setup.device.plan(soft_cap(setup.dtype)).map(|plan| (plan, cap)))
                .transpose()?,
        })
    }

    pub fn run(
        &self,
        x: View<'_>,
        mut logits: ViewMut<'_>,
        scratch: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        self.product.run((x, &mut scratch.rotated), logits.view_mut(), sink)?;
        self.cap.as_ref().map_or(Ok(()), |(plan, cap)| sink.take(plan.call((*cap, logits))))
    }
}
