//! Layers that share an input, with their outputs side by side.

use std::ops::Range;

use anyhow::{Result, ensure};
use flatmul::{Buffer, Call, Device, Fused, Hadamard, Matmul, Operation, Plan, View, ViewMut, Weights};

use super::calls::{Sink, matrix};
use super::setup::Setup;
use super::tensors::Floats;

/// Neighbouring layers of one format and one rotation are one part, and so one launch. Most checkpoints give a single part.
pub struct Linear {
    pub parts: Vec<Part>,
    /// How many matrices each part is a stack of, if it is one.
    pub experts: Option<usize>,
    /// Of all parts, as a checkpoint stores them.
    pub bytes: usize,
    /// Whether its rows are only looked up.
    pub is_table: bool,
}

pub struct Part {
    pub weights: Weights,
    /// For all its outputs, with zeros for a layer that has none.
    pub bias: Option<Buffer>,
    /// The block of the Hadamard transform that its input takes first, and the signs before that.
    pub rotation: Option<(usize, Vec<f32>)>,
}

/// How a half of a block is joined to what is around it.
#[derive(Clone, Copy)]
pub struct Joints<'m> {
    /// The weights of the norm that its input takes first.
    pub norm: Option<&'m Floats>,
    /// Whether its output is added to what is there.
    pub adds: bool,
    /// The first product after it.
    pub next: &'m Linear,
}

impl Linear {
    /// Plans what `describe` makes of each part, given its columns of the output.
    fn plan_parts<O: Operation>(
        &self,
        device: &Device,
        describe: impl Fn(&Part, &Range<usize>) -> O,
    ) -> Result<Vec<(Plan<O>, Range<usize>)>> {
        let mut end = 0;
        let plan = |part: &Part| {
            let columns = end..end + part.weights.rows() / self.experts.unwrap_or(1);
            end = columns.end;
            Ok((device.plan(describe(part, &columns))?, columns))
        };
        self.parts.iter().map(plan).collect()
    }

    /// The product alone.
    pub fn plan<'m>(
        &'m self,
        setup: &Setup,
        describe: impl Fn(&Weights) -> Matmul,
    ) -> Result<PlainProduct<'m>> {
        ensure!(
            self.parts.iter().all(|part| part.rotation.is_none()),
            "this layer cannot have rotated weights"
        );
        let parts = self.plan_parts(&setup.device, |part, _| match self.experts {
            Some(count) => describe(&part.weights).experts(count),
            None => describe(&part.weights),
        })?;
        Ok(PlainProduct { linear: self, parts })
    }

    /// What `describe` makes of each part, after any norm with these weights. `next` is what the step multiplies by next.
    pub fn plan_fused<'m>(
        &'m self,
        setup: &Setup,
        (norm, next): (Option<&Floats>, &'m Linear),
        describe: impl Fn(&Weights, &Range<usize>) -> Fused,
    ) -> Result<FusedProduct<'m>> {
        let epsilon = norm.map(|_| setup.config.epsilon);
        let parts = self.plan_parts(&setup.device, |part, columns| {
            match epsilon.filter(|_| part.rotation.is_none()) {
                Some(epsilon) => describe(&part.weights, columns).rms_norm(epsilon),
                None => describe(&part.weights, columns),
            }
        })?;
        let input = |(index, part): (usize, &Part)| {
            Ok(match &part.rotation {
                None => Input::Plain(norm.map(|norm| norm.upload(setup)).transpose()?),
                Some(_) if index > 0 && self.parts[index - 1].rotation == part.rotation => Input::AsBefore,
                Some((block, signs)) => {
                    let gain = |column: usize| norm.map_or(1.0, |norm| norm.values[column]);
                    let factors =
                        Vec::from_iter(signs.iter().enumerate().map(|(column, sign)| sign * gain(column)));
                    let plan = setup.device.plan(Hadamard::new(setup.dtype, *block))?;
                    Input::Rotated(plan, setup.floats(&factors, &[factors.len()])?, epsilon)
                }
            })
        };
        let inputs = self.parts.iter().enumerate().map(input).collect::<Result<_>>()?;
        Ok(FusedProduct { linear: self, parts, inputs, next })
    }

    /// The product of up to `rows` rows, with no epilogue.
    pub fn plan_input<'m>(
        &'m self,
        setup: &Setup,
        rows: usize,
        ends: (Option<&Floats>, &'m Linear),
    ) -> Result<FusedProduct<'m>> {
        self.plan_fused(setup, ends, |weights, _| Fused::new(setup.matmul(weights, rows)))
    }

    /// The product that ends a half of a block.
    pub fn plan_output<'m>(
        &'m self,
        setup: &Setup,
        rows: usize,
        joints: Joints<'m>,
    ) -> Result<FusedProduct<'m>> {
        self.plan_fused(setup, (None, joints.next), |weights, _| {
            let product = Fused::new(setup.matmul(weights, rows));
            if joints.adds { product.residual() } else { product }
        })
    }

    /// The same, where a [`Feeder`](super::feeder::Feeder) gives its input.
    pub fn plan_fed<'m>(
        &'m self,
        setup: &Setup,
        rows: usize,
        joints: Joints<'m>,
    ) -> Result<FusedProduct<'m>> {
        ensure!(self.parts.len() == 1, "a half of a block ends with one layer");
        let mut product = self.plan_output(setup, rows, joints)?;
        if self.parts[0].rotation.is_some() {
            product.inputs[0] = Input::AsBefore;
        }
        Ok(product)
    }
}

/// What a part multiplies.
enum Input {
    /// The rows as they are, or their norm with these weights.
    Plain(Option<Buffer>),
    /// Their rotation with these factors, which with an epsilon also norms them.
    Rotated(Plan<Hadamard>, Buffer, Option<f32>),
    /// The rotation that the part before it had, or that its feeder made.
    AsBefore,
}

/// A [`Linear`] that is ready to run, with the operations around it.
pub struct FusedProduct<'m> {
    linear: &'m Linear,
    /// Each part's plan, and its columns of the product.
    parts: Vec<(Plan<Fused>, Range<usize>)>,
    inputs: Vec<Input>,
    next: &'m Linear,
}

impl FusedProduct<'_> {
    /// Each part's columns of the product.
    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        self.parts.iter().map(|(_, columns)| columns.clone())
    }

    /// The call of one part, which comes after those of the parts before it. If it needs the rotation of `x`, that is first
    /// written to `rotated`. A single part takes all of `y`, which a gate makes narrower than the product.
    pub fn call<'a>(
        &'a self,
        part: usize,
        (x, rotated): (View<'a>, &'a mut Buffer),
        y: ViewMut<'a>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<Call<'a, Fused>> {
        let ((plan, columns), [rows, width]) = (&self.parts[part], [0, 1].map(|axis| x.shape()[axis]));
        let y = if self.parts.len() == 1 { y } else { y.narrow(1, columns.clone())? };
        if let Input::Rotated(plan, factors, epsilon) = &self.inputs[part] {
            let call = plan.call(x, factors.view(), matrix(rotated, rows, width)?);
            sink.take(epsilon.iter().fold(call, |call, &epsilon| call.rms_norm(epsilon)))?;
        }
        let call = match &self.inputs[part] {
            Input::Plain(None) => plan.call(x, y),
            Input::Plain(Some(weight)) => plan.call(x, y).norm_weight(weight.view()),
            _ => plan.call(rotated.view().narrow(0, 0..rows * width)?.reshape(&[rows, width])?, y),
        };
        // A part that is far smaller than this one has little to fetch, so the product after it is named.
        let (own, next) = (self.linear.parts[part].weights.rows(), self.linear.parts.get(part + 1));
        let next = next.filter(|next| next.weights.rows() >= own / 64).unwrap_or(&self.next.parts[0]);
        let bias = self.linear.parts[part].bias.iter();
        Ok(bias.fold(call.prefetch(&next.weights), |call, bias| call.bias(bias.view())))
    }

    pub fn run(
        &self,
        (x, rotated): (View<'_>, &mut Buffer),
        mut y: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        for part in 0..self.parts.len() {
            let call = self.call(part, (x, rotated), y.view_mut(), sink)?;
            sink.take(call)?;
        }
        Ok(())
    }
}

/// A [`Linear`] that is ready to run by itself.
pub struct PlainProduct<'m> {
    linear: &'m Linear,
    /// Each part's plan, and its columns of the output.
    parts: Vec<(Plan<Matmul>, Range<usize>)>,
}

impl PlainProduct<'_> {
    /// With experts, `ids` `[tokens, top]` name them, and `y` is `[tokens, top, outputs]`.
    pub fn run(
        &self,
        x: View<'_>,
        ids: Option<View<'_>>,
        mut y: ViewMut<'_>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let last_axis = y.shape().len() - 1;
        for ((plan, columns), part) in self.parts.iter().zip(&self.linear.parts) {
            let call = plan.call(x, y.view_mut().narrow(last_axis, columns.clone())?);
            let call = ids.into_iter().fold(call, |call, ids| call.expert_ids(ids));
            sink.take(part.bias.iter().fold(call, |call, bias| call.bias(bias.view())))?;
        }
        Ok(())
    }
}
