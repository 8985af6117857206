//! The calls of one forward step, with the plans and the buffers that they use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context, Result};
use flatmul::{Append, Attention, Buffer, DType, Layers, Lookup, Mask, Matmul, Plan, Sequences, View};

use super::Model;
use super::cache::Cache;
use super::calls::{Sink, matrix};
use super::experts::Mixture;
use super::linear::Product;

/// What a [`Session`](crate::Session) has room for.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Tokens in the whole sequence.
    pub tokens: usize,
    /// Tokens in one feed. More are allowed, and take several steps.
    pub rows: usize,
    /// Rows of logits from one feed.
    pub logit_rows: usize,
}

/// All that decides a step's calls. The rest is in [`Forward::inputs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub rows: usize,
    /// The last rows, which get logits.
    pub logit_rows: usize,
    /// The cached tokens are at least this many.
    pub settled: usize,
    /// With the step's own, they are at most this many.
    pub reach: usize,
}

pub struct Forward<'m> {
    model: &'m Model,
    lookup: Plan<Lookup>,
    layers: Plan<Layers>,
    append: Plan<Append>,
    /// For each window that a block has.
    attention: BTreeMap<Option<usize>, Plan<Attention>>,
    products: Vec<[Product<'m>; 4]>,
    routers: Vec<Option<Product<'m>>>,
    mixture: Option<Mixture<'m>>,
    head: Product<'m>,
    angles: Buffer,
    caches: Vec<Cache>,
    /// The length of the sequence after the step, then the step's tokens, then their positions.
    pub inputs: Buffer,
    residual: Buffer,
    /// A block's normed input, and what it adds to the residual.
    branch: Buffer,
    /// Q, K and V side by side, and later gate and up.
    wide: Buffer,
    /// The attention's output, and later the gated activation.
    mixed: Buffer,
    pub logits: Buffer,
    /// For each row of logits, the likeliest of the first `candidates` tokens, and its log-probability among them.
    pub likeliest: [Buffer; 2],
    candidates: usize,
}

impl<'m> Forward<'m> {
    pub fn new(
        model: &'m Model,
        Bounds { tokens, rows, logit_rows }: Bounds,
        candidates: usize,
    ) -> Result<Self> {
        let Model { device, config, dtype, precision, cache_format, .. } = model;
        let matmul = |weights: &_, rows| Matmul::new(weights, *dtype).precision(*precision).max_rows(rows);
        let products = model.blocks.iter().map(|block| {
            let [a, b, c, d] = block.products.each_ref().map(|linear| {
                let chosen = linear.experts.and(config.experts.as_ref()).map_or(1, |experts| experts.chosen);
                linear.plan(device, |weights| matmul(weights, rows * chosen))
            });
            Ok([a?, b?, c?, d?])
        });
        let routers = model.blocks.iter().map(|block| {
            let router = block.router.as_ref();
            router
                .map(|router| router.plan(device, |weights| matmul(weights, rows).output(DType::F32)))
                .transpose()
        });
        let mut append = Append::new(*dtype);
        let mut attention = Attention::new(*dtype, config.heads, config.kv_heads, config.head_size)
            .mask(Mask::Causal)
            .precision(*precision)
            .max_queries(rows)
            .max_keys(tokens);
        if let Some(format) = *cache_format {
            (append, attention) = (append.cache_format(format), attention.cache_format(format));
        }
        let windows = BTreeSet::from_iter(config.windows.iter().copied()).into_iter().map(|window| {
            Ok((
                window,
                device.plan(window.map_or(attention, |keys| attention.window(keys.min(config.context))))?,
            ))
        });
        let caches = (0..config.blocks).map(|_| Cache::new(model, tokens)).collect::<Result<_, _>>();
        let caches = caches.with_context(|| format!("a KV cache for {tokens} tokens does not fit"))?;
        let activations = |width: usize| device.zeros(*dtype, &[rows * width]);
        let angles = config.rope.table(tokens, config.head_size);
        Ok(Self {
            model,
            lookup: device.plan(Lookup::new(&model.embedding, *dtype))?,
            layers: device.plan(Layers::new(*dtype))?,
            append: device.plan(append)?,
            attention: windows.collect::<Result<_>>()?,
            routers: routers.collect::<Result<_>>()?,
            mixture: config.experts.as_ref().map(|experts| Mixture::new(model, experts, rows)).transpose()?,
            products: products.collect::<Result<_>>()?,
            head: model.head.plan(device, |weights| matmul(weights, logit_rows).output(DType::F32))?,
            angles: device.upload(View::from_slice(&angles, &[tokens, config.head_size])?)?,
            caches,
            inputs: device.zeros(DType::U32, &[1 + 2 * rows])?,
            residual: activations(config.hidden)?,
            branch: activations(config.hidden)?,
            wide: activations(
                ((config.heads + 2 * config.kv_heads) * config.head_size).max(2 * config.intermediate),
            )?,
            mixed: activations((config.heads * config.head_size).max(config.intermediate))?,
            logits: device.zeros(DType::F32, &[logit_rows, config.vocabulary])?,
            likeliest: [device.zeros(DType::U32, &[logit_rows])?, device.zeros(DType::F32, &[logit_rows])?],
            candidates,
        })
    }

    pub fn step(&mut self, step: Step, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let (Model { config, blocks, norm, .. }, Step { rows: count, logit_rows, .. }) = (self.model, step);
        let tokens = self.inputs.view().narrow(0, 1..1 + count)?;
        sink.take(self.lookup.call(tokens, matrix(&mut self.residual, 0..count, config.hidden)?))?;

        // Past the last block's keys and values, only the rows that need logits matter.
        let wanted = count - logit_rows..count;
        for block in 0..blocks.len() {
            self.append_to_cache(block, count, sink)?;
            let rows = if block + 1 == blocks.len() { wanted.clone() } else { 0..count };
            if !rows.is_empty() {
                self.attend(block, rows.clone(), step, sink)?;
                self.feed_forward(block, rows, sink)?;
            }
        }
        if logit_rows == 0 {
            return Ok(());
        }
        let residual = matrix(&mut self.residual, wanted.clone(), config.hidden)?;
        let mut normed = matrix(&mut self.branch, wanted, config.hidden)?;
        let mut logits = self.logits.view_mut().narrow(0, 0..logit_rows)?;
        let [tokens, logprobs] =
            self.likeliest.each_mut().map(|buffer| buffer.view_mut().narrow(0, 0..logit_rows));
        sink.take(self.layers.rms_norm(residual.view(), norm.view(), config.epsilon, normed.view_mut()))?;
        self.head.run(normed.view(), logits.view_mut(), sink)?;
        sink.take(self.layers.argmax(logits.view().narrow(1, 0..self.candidates)?, tokens?, logprobs?))
    }

    /// Leaves the rotated queries of `count` new tokens in `wide`, and their keys and values in the cache.
    fn append_to_cache(&mut self, block: usize, count: usize, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let (config, norm) = (&self.model.config, self.model.blocks[block].norms[0].view());
        let all_heads = config.heads + 2 * config.kv_heads;
        let residual = matrix(&mut self.residual, 0..count, config.hidden)?;
        let mut normed = matrix(&mut self.branch, 0..count, config.hidden)?;
        let mut qkv = matrix(&mut self.wide, 0..count, all_heads * config.head_size)?;
        sink.take(self.layers.rms_norm(residual.view(), norm, config.epsilon, normed.view_mut()))?;
        self.products[block][0].run(normed.view(), qkv.view_mut(), sink)?;

        let mut heads = qkv.reshape(&[count, all_heads, config.head_size])?;
        let mut queries_and_keys = heads.view_mut().narrow(1, 0..config.heads + config.kv_heads)?;
        if let Some(weights) = &self.model.blocks[block].head_norms {
            sink.take(self.layers.head_norm(queries_and_keys.view_mut(), weights.view(), config.epsilon))?;
        }
        let positions = self.inputs.view().narrow(0, 1 + count..1 + 2 * count)?;
        sink.take(self.layers.rope(queries_and_keys, positions, self.angles.view(), config.pairing))?;
        let heads = heads.view().reshape(&[1, count, all_heads, config.head_size])?.transpose(1, 2)?;
        let append = self.caches[block].append(&self.append, heads.narrow(1, config.heads..all_heads)?);
        sink.take(append.sequences(sequence(&self.inputs)?))
    }

    /// Adds the attention's branch to the residual of `rows`, which are the step's last.
    fn attend(
        &mut self,
        block: usize,
        rows: Range<usize>,
        step: Step,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let config = &self.model.config;
        let (heads, kv_heads, size) = (config.heads, config.kv_heads, config.head_size);
        let qkv = matrix(&mut self.wide, rows.clone(), (heads + 2 * kv_heads) * size)?;
        let mut mixed = matrix(&mut self.mixed, rows.clone(), heads * size)?;
        let by_head = [1, rows.len(), heads, size];
        let q = qkv.view().narrow(1, 0..heads * size)?.reshape(&by_head)?.transpose(1, 2)?;
        let out = mixed.view_mut().reshape(&by_head)?.transpose(1, 2)?;
        let call = self.caches[block].attend(&self.attention[&config.windows[block]], q, out, step.reach)?;
        sink.take(call.sequences(sequence(&self.inputs)?).settled_keys(step.settled))?;

        let mut branch = matrix(&mut self.branch, rows.clone(), config.hidden)?;
        self.products[block][1].run(mixed.view(), branch.view_mut(), sink)?;
        sink.take(self.layers.add(branch.view(), matrix(&mut self.residual, rows, config.hidden)?))
    }

    /// Adds the MLP's branch to the residual of `rows`.
    fn feed_forward(&mut self, block: usize, rows: Range<usize>, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let (config, norm) = (&self.model.config, self.model.blocks[block].norms[1].view());
        let ([.., gate_and_up, down], width) = (&self.products[block], config.intermediate);
        let residual = matrix(&mut self.residual, rows.clone(), config.hidden)?;
        let mut branch = matrix(&mut self.branch, rows.clone(), config.hidden)?;
        sink.take(self.layers.rms_norm(residual.view(), norm, config.epsilon, branch.view_mut()))?;
        if let (Some(router), Some(mixture)) = (&self.routers[block], &mut self.mixture) {
            mixture.run(&self.layers, [router, gate_and_up, down], branch.view_mut(), sink)?;
        } else {
            let mut wide = matrix(&mut self.wide, rows.clone(), 2 * width)?;
            let mut gated = matrix(&mut self.mixed, rows, width)?;
            gate_and_up.run(branch.view(), wide.view_mut(), sink)?;
            let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
            sink.take(self.layers.gate(gate, up, config.activation, gated.view_mut()))?;
            down.run(gated.view(), branch.view_mut(), sink)?;
        }
        sink.take(self.layers.add(branch.view(), residual))
    }
}

fn sequence(inputs: &Buffer) -> flatmul::Result<Sequences<'_>> {
    Ok(Sequences::new().key_counts(inputs.view().narrow(0, 0..1)?))
}
