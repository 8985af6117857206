//! The MLP that sends each token to a few of its experts. The choice never leaves the device.

use anyhow::{Context, Result};
use flatmul::{Activation, Buffer, DType, Kernel, Plan, View, ViewMut};

use super::calls::{Scratch, Sink, matrix};
use super::linear::{Joints, PlainProduct};
use super::mlp::PlannedGated;
use super::setup::Setup;
use super::tensors::Tensors;
use crate::checkpoint::{Experts, Product, Purpose};

#[flatmul::kernel]
fn clamped_gate(gate: &Row, up: &Row, slope: f32, limit: f32, y: &mut Row) {
    // `min` and `max` would pass over a NaN.
    let gate = if gate > limit { limit } else { gate };
    let up = if up > limit {
        limit
    } else if up < -limit {
        -limit
    } else {
        up
    };
    *y = (up + 1.0) * gate * (slope * gate).sigmoid();
}

#[flatmul::kernel]
fn scale_shares(id: Index, factors: &Row<f32>, share: &mut Row<f32>) {
    *share = *share * factors[id];
}

#[flatmul::kernel]
fn add_both(chosen: &Row, shared: &Row, logit: &Row<f32>, y: &mut Row) {
    *y += shared.mul_add(logit[0].sigmoid(), chosen);
}

#[flatmul::kernel]
fn sum_of_norms(
    chosen: &Row,
    shared: &Row,
    chosen_weight: &Row<AnyFloat>,
    shared_weight: &Row<AnyFloat>,
    epsilon: f32,
    y: &mut Row,
) {
    let first = chosen / ((chosen * chosen).mean() + epsilon).sqrt() * chosen_weight;
    *y = first + shared / ((shared * shared).mean() + epsilon).sqrt() * shared_weight;
}

/// The MLP that every token takes beside its experts, and how the two are joined.
#[allow(clippy::large_enum_variant, reason = "a block has one")]
enum Shared<'m> {
    None,
    /// It has the experts' input, and its share is the sigmoid of one more product. The sum is added to the output.
    Gated {
        mlp: PlannedGated<'m>,
        share: PlainProduct<'m>,
        logits: Buffer,
        join: Plan<Kernel<add_both>>,
    },
    /// It and the router have norms of their own, and each expert a factor. The output is the sum of two norms.
    Apart {
        mlp: PlannedGated<'m>,
        router_norm: Buffer,
        factors: (Plan<Kernel<scale_shares>>, Buffer),
        join: (Plan<Kernel<sum_of_norms>>, [Buffer; 2]),
    },
}

pub struct PlannedMixture<'m> {
    experts: &'m Experts,
    activation: Activation,
    clamped: Option<Plan<Kernel<clamped_gate>>>,
    /// Of the experts' input.
    norm: (Buffer, f32),
    router: PlainProduct<'m>,
    gate_and_up: PlainProduct<'m>,
    down: PlainProduct<'m>,
    shared: Shared<'m>,
    scores: Buffer,
    ids: Buffer,
    shares: Buffer,
}

impl<'m> PlannedMixture<'m> {
    pub fn new(
        setup: &Setup,
        rows: usize,
        (experts, tensors): (&'m Experts, &'m Tensors),
        joints: Joints<'m>,
    ) -> Result<Self> {
        let (Setup { device, config, dtype, .. }, choices) = (setup, rows * experts.chosen);
        let stacked =
            |product| tensors.linear(product)?.plan(setup, |weights| setup.matmul(weights, choices));
        let scoring = |product| {
            tensors.linear(product)?.plan(setup, |weights| setup.matmul(weights, rows).output(DType::F32))
        };
        let beside = Joints { adds: false, next: tensors.linear(Product::Router)?, ..joints };
        let shared = if experts.is_apart {
            let root = (config.hidden as f32).sqrt();
            let router_norm =
                Vec::from_iter(tensors.vector(Purpose::RouterNorm)?.values.iter().map(|gain| gain / root));
            let norms = [Purpose::ExpertOutputNorm, Purpose::SharedOutputNorm]
                .map(|own| tensors.vector(own)?.upload(setup));
            let [chosen, shared] = norms;
            Shared::Apart {
                mlp: PlannedGated::new(setup, rows, tensors, beside)?,
                router_norm: setup.floats(&router_norm, &[config.hidden])?,
                factors: (
                    device.plan(scale_shares(*dtype))?,
                    setup.floats(&tensors.vector(Purpose::ExpertFactors)?.values, &[experts.count])?,
                ),
                join: (device.plan(sum_of_norms(*dtype))?, [chosen?, shared?]),
            }
        } else if tensors.find(Product::SharedGate).is_some() {
            Shared::Gated {
                mlp: PlannedGated::new(setup, rows, tensors, Joints { norm: None, ..beside })?,
                share: scoring(Product::SharedGate)?,
                logits: device.zeros(DType::F32, &[rows])?,
                join: device.plan(add_both(*dtype))?,
            }
        } else {
            Shared::None
        };
        let norm = tensors
            .vectors
            .get(&Purpose::ExpertNorm)
            .or(joints.norm)
            .context("experts need a norm before them")?;
        Ok(Self {
            experts,
            activation: config.activation,
            clamped: experts.clamp.map(|_| device.plan(clamped_gate(*dtype))).transpose()?,
            norm: (norm.upload(setup)?, config.epsilon),
            router: scoring(Product::Router)?,
            gate_and_up: stacked(Product::ExpertGateAndUp)?,
            down: stacked(Product::ExpertDown)?,
            shared,
            scores: device.zeros(DType::F32, &[rows * experts.count])?,
            ids: device.zeros(DType::U32, &[choices])?,
            shares: device.zeros(DType::F32, &[choices])?,
        })
    }

    /// Leaves in `results` what the chosen experts make of the rows of `x`, and what the MLP beside them does.
    pub fn open(
        &mut self,
        x: View<'_>,
        scratch: &mut Scratch,
        results: &mut [Buffer; 2],
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (Experts { count, chosen, width, renormalize, clamp, .. }, (norm, epsilon)) =
            (*self.experts, &self.norm);
        let (rows, hidden, [normed, beside]) = (x.shape()[0], x.shape()[1], results);
        let (mut normed, beside) = (matrix(normed, rows, hidden)?, matrix(beside, rows, hidden)?);
        let mut scores = matrix(&mut self.scores, rows, count)?;
        let router_norm =
            if let Shared::Apart { router_norm, .. } = &self.shared { router_norm } else { norm };
        sink.take(scratch.layers.rms_norm(x, router_norm.view(), *epsilon, normed.view_mut()))?;
        self.router.run(normed.view(), None, scores.view_mut(), sink)?;
        let mut ids = matrix(&mut self.ids, rows, chosen)?;
        let mut shares = matrix(&mut self.shares, rows, chosen)?;
        sink.take(scratch.layers.top_k(scores.view(), renormalize, ids.view_mut(), shares.view_mut()))?;
        match &mut self.shared {
            Shared::None => {}
            Shared::Gated { mlp, share, logits, .. } => {
                share.run(normed.view(), None, matrix(logits, rows, 1)?, sink)?;
                mlp.open(normed.view(), scratch, sink)?;
                mlp.close(beside, scratch, sink)?;
            }
            Shared::Apart { mlp, factors: (plan, factors), .. } => {
                sink.take(plan.call((
                    ids.view(),
                    factors.view(),
                    shares.view_mut().reshape(&[rows, chosen, 1])?,
                )))?;
                sink.take(scratch.layers.rms_norm(x, norm.view(), *epsilon, normed.view_mut()))?;
                mlp.open(x, scratch, sink)?;
                mlp.close(beside, scratch, sink)?;
            }
        }

        let mut wide = matrix(&mut scratch.wide, rows * chosen, 2 * width)?;
        let mut gated = matrix(&mut scratch.narrow, rows * chosen, width)?;
        let by_token = wide.view_mut().reshape(&[rows, chosen, 2 * width])?;
        self.gate_and_up.run(normed.view().reshape(&[rows, 1, hidden])?, Some(ids.view()), by_token, sink)?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        match self.clamped.as_ref().zip(clamp) {
            Some((plan, [slope, limit])) => {
                sink.take(plan.call((gate, up, slope, limit, gated.view_mut())))?
            }
            None => sink.take(scratch.layers.gate(gate, up, self.activation, gated.view_mut()))?,
        }
        let mut each = matrix(&mut scratch.wide, rows * chosen, hidden)?.reshape(&[rows, chosen, hidden])?;
        self.down.run(
            gated.view().reshape(&[rows, chosen, width])?,
            Some(ids.view()),
            each.view_mut(),
            sink,
        )?;
        sink.take(scratch.layers.weighted_sum(each.view(), shares.view(), normed))
    }

    /// Adds those results to `y`. Experts that are apart write them there instead, since their block norms that.
    pub fn close(
        &mut self,
        y: ViewMut<'_>,
        scratch: &Scratch,
        results: &mut [Buffer; 2],
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (rows, hidden, [chosen, shared]) = (y.shape()[0], y.shape()[1], results);
        let (chosen, shared) = (matrix(chosen, rows, hidden)?, matrix(shared, rows, hidden)?);
        match &mut self.shared {
            Shared::None => sink.take(scratch.layers.add(chosen.view(), y)),
            Shared::Gated { logits, join, .. } => {
                sink.take(join.call((chosen.view(), shared.view(), matrix(logits, rows, 1)?.view(), y)))
            }
            Shared::Apart { join: (plan, [first, second]), .. } => sink.take(plan.call((
                chosen.view(),
                shared.view(),
                first.view(),
                second.view(),
                self.norm.1,
                y,
            ))),
        }
    }
}
