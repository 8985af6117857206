//! The norm, the rope and the storing of heads that a product's epilogue does not take: where gates lie between the queries, where
//! values have a norm, or where a block lacks keys or values of its own.

use anyhow::{Result, ensure};
use flatmul::{Append, Buffer, Kernel, Pairing, Plan, View};

use super::cache::Cache;
use super::calls::{Sink, matrix};
use super::setup::Setup;
use super::tensors::Tensors;
use crate::checkpoint::{AttentionConfig, Keys, Purpose};

/// What is done to a head. Each step includes the one before.
const COPY: f32 = 0.0;
const NORM: f32 = 1.0;
const TURN: f32 = 2.0;

/// Rope pairs the halves of a head's first `2 * half` elements.
#[flatmul::kernel]
fn shape_heads(
    x: &Row,
    weight: &Row<f32>,
    steps: &Row<f32>,
    position: Index,
    angles: &Table<f32>,
    half: i32,
    epsilon: f32,
    y: &mut Row,
) {
    let step = steps[0];
    let norm = ((x * x).mean() + epsilon).sqrt().recip();
    let scale = if step >= NORM { norm } else { 1.0 };
    let (is_first, turns) = (column() < half, (step >= TURN) & (column() < 2 * half));
    // A column that is not turned looks outside the rows, which reads no memory.
    let pair = if !turns {
        -1 - half
    } else if is_first {
        column()
    } else {
        column() - half
    };
    let partner = if is_first { pair + half } else { pair };
    let (cos, sin, other, gain) =
        (angles[position][pair], angles[position][half + pair], x[partner], weight[partner]);
    let (own, other) = (x * scale * weight, other * scale * gain);
    let turned = own.mul_add(cos, if is_first { -(other * sin) } else { other * sin });
    *y = if turns { turned } else { own };
}

pub struct SeparateHeads {
    config: AttentionConfig,
    plan: Plan<Kernel<shape_heads>>,
    append: Plan<Append>,
    /// For each head of the result: the queries with their gates, and then any keys and values.
    weights: Buffer,
    steps: Buffer,
    epsilon: f32,
}

impl SeparateHeads {
    pub fn new(setup: &Setup, config: &AttentionConfig, tensors: &Tensors, append: Append) -> Result<Self> {
        ensure!(
            setup.config.pairing == Pairing::Halves,
            "`rope_traditional` is not supported in this architecture"
        );
        let ones = vec![1.0; config.head_size];
        let query = [(&tensors.vector(Purpose::QueryNorm)?.values, TURN), (&ones, COPY)];
        let mut heads = query[..=usize::from(config.is_gated)].repeat(config.heads);
        if !matches!(config.keys, Keys::Borrowed(_)) {
            heads.extend(vec![(&tensors.vector(Purpose::KeyNorm)?.values, TURN); config.kv_heads]);
            heads.extend(vec![(&ones, if config.value_norm { NORM } else { COPY }); config.kv_heads]);
        }
        let weights = Vec::from_iter(heads.iter().flat_map(|head| head.0.iter().copied()));
        Ok(Self {
            config: *config,
            plan: setup.device.plan(shape_heads(setup.dtype))?,
            append: setup.device.plan(append)?,
            weights: setup.floats(&weights, &[heads.len(), config.head_size])?,
            steps: setup.floats(&Vec::from_iter(heads.iter().map(|head| head.1)), &[heads.len(), 1])?,
            epsilon: setup.config.epsilon,
        })
    }

    /// The elements in a row of the result.
    pub fn width(&self) -> usize {
        self.weights.shape().iter().product()
    }

    /// Writes the heads of `qkv` to `shaped`, and the keys and values among them to their slots in a cache.
    pub fn run(
        &self,
        qkv: View<'_>,
        (positions, angles): (View<'_>, View<'_>),
        shaped: &mut Buffer,
        cache: Option<(&mut Cache, View<'_>)>,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (rows, size, [queries, keys, values]) =
            (qkv.shape()[0], self.config.head_size, self.config.projected());
        let (given, all) = (queries + keys + values, self.weights.shape()[0]);
        let qkv = qkv.reshape(&[rows, given, size])?;
        let mut shaped = matrix(shaped, rows, all * size)?.reshape(&[rows, all, size])?;
        // Values that the product lacks are made of the keys.
        for (from, to) in [(0..given, 0..given), (queries..queries + all - given, given..all)] {
            if !to.is_empty() {
                let (weights, steps) =
                    (self.weights.view().narrow(0, to.clone())?, self.steps.view().narrow(0, to.clone())?);
                let (x, y, half) =
                    (qkv.narrow(1, from)?, shaped.view_mut().narrow(1, to)?, angles.shape()[1] as i32 / 2);
                sink.take(self.plan.call((x, weights, steps, positions, angles, half, self.epsilon, y)))?;
            }
        }
        let Some((cache, slots)) = cache else { return Ok(()) };
        sink.take(cache.appended_by(&self.append, shaped.view().narrow(1, queries..all)?)?.slots(slots))
    }
}
