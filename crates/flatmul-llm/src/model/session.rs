//! One sequence's state, and the forward step.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flatmul::{Attention, Buffer, DType, Layers, Lookup, Mask, Matmul, Plan, View, ViewMut};

use super::Model;
use super::linear::Product;

/// The most rows in one step. A longer prompt is fed in pieces, which changes no bit.
const MAX_STEP_ROWS: usize = 256;

/// What a [`Session`] has room for.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Tokens in the whole sequence.
    pub tokens: usize,
    /// Tokens in one feed. More are allowed, and take several steps.
    pub rows: usize,
    /// Rows of logits from one feed.
    pub logit_rows: usize,
}

/// The plans, KV cache and activations of one sequence. Once it is made, nothing allocates.
///
/// A token's logits have the same bits however the tokens up to it were cut into feeds.
pub struct Session<'m> {
    model: &'m Model,
    bounds: Bounds,
    lookup: Plan<Lookup>,
    layers: Plan<Layers>,
    attention: Plan<Attention>,
    products: Vec<[Product<'m>; 4]>,
    head: Product<'m>,
    /// `0, 1, 2, ..`, of which a step takes its part.
    positions: Buffer,
    angles: Buffer,
    /// For each block `[2 * KV heads, tokens, head size]`: the heads of keys, then those of values.
    caches: Vec<Buffer>,
    ids: Buffer,
    residual: Buffer,
    /// A block's normed input, and what it adds to the residual.
    branch: Buffer,
    /// Q, K and V side by side, and later gate and up.
    wide: Buffer,
    /// The attention's output, and later the gated activation.
    mixed: Buffer,
    logits: Buffer,
    host_logits: Vec<f32>,
    length: usize,
    /// Rows of `logits` that the last feed wrote.
    logit_rows: usize,
    /// Cached tokens whose steps are known to have ended.
    settled: usize,
}

impl<'m> Session<'m> {
    pub fn new(model: &'m Model, bounds: Bounds) -> Result<Self> {
        let Model { device, config, dtype, precision, .. } = model;
        let Bounds { tokens, logit_rows, .. } = bounds;
        ensure!(
            tokens <= config.context,
            "{tokens} tokens are more than the model's context of {}",
            config.context
        );
        let rows = bounds.rows.min(MAX_STEP_ROWS).max(logit_rows).max(1);
        let matmul = |weights: &_, rows| Matmul::new(weights, *dtype).precision(*precision).max_rows(rows);
        let products = model.blocks.iter().map(|block| {
            let [a, b, c, d] =
                block.products.each_ref().map(|linear| linear.plan(device, |w| matmul(w, rows)));
            Ok([a?, b?, c?, d?])
        });
        let attention = Attention::new(*dtype, config.heads, config.kv_heads, config.head_size)
            .mask(Mask::Causal)
            .precision(*precision)
            .max_queries(rows)
            .max_keys(tokens);
        let cache = |_| device.zeros(*dtype, &[2 * config.kv_heads, tokens, config.head_size]);
        let caches = (0..config.blocks).map(cache).collect::<Result<_, _>>();
        let caches = caches.with_context(|| format!("a KV cache for {tokens} tokens does not fit"))?;
        let activations = |width: usize| device.zeros(*dtype, &[rows * width]);
        let (positions, angles): (Vec<u32>, _) =
            ((0..tokens as u32).collect(), config.rope.table(tokens, config.head_size));
        Ok(Self {
            model,
            bounds: Bounds { rows, ..bounds },
            lookup: device.plan(Lookup::new(&model.embedding, *dtype))?,
            layers: device.plan(Layers::new(*dtype))?,
            attention: device.plan(attention)?,
            products: products.collect::<Result<_>>()?,
            head: model.head.plan(device, |weights| matmul(weights, logit_rows).output(DType::F32))?,
            positions: device.upload(View::from_slice(&positions, &[tokens])?)?,
            angles: device.upload(View::from_slice(&angles, &[tokens, config.head_size])?)?,
            caches,
            ids: device.zeros(DType::U32, &[rows])?,
            residual: activations(config.hidden)?,
            branch: activations(config.hidden)?,
            wide: activations(
                ((config.heads + 2 * config.kv_heads) * config.head_size).max(2 * config.intermediate),
            )?,
            mixed: activations((config.heads * config.head_size).max(config.intermediate))?,
            logits: device.zeros(DType::F32, &[logit_rows, config.vocabulary])?,
            host_logits: vec![0.0; config.vocabulary],
            length: 0,
            logit_rows: 0,
            settled: 0,
        })
    }

    /// How many tokens the cache holds.
    pub fn cached(&self) -> usize {
        self.length
    }

    /// Forgets all but the first `length` tokens. The others leave no trace.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
        self.settled = self.settled.min(length);
    }

    /// Appends `tokens` to the sequence, and computes the logits after each of the last `logit_rows`. On a GPU
    /// it returns before the work has ended.
    pub fn feed(&mut self, tokens: &[u32], logit_rows: usize) -> Result<()> {
        let (bounds, total, vocabulary) = (self.bounds, self.length + tokens.len(), self.host_logits.len());
        ensure!(total <= bounds.tokens, "{total} tokens do not fit a cache for {}", bounds.tokens);
        let most = bounds.logit_rows.min(tokens.len());
        ensure!(logit_rows <= most, "this feed gives at most {most} rows of logits, not {logit_rows}");
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            anyhow::bail!("token {token} is outside the model's vocabulary of {vocabulary}");
        }
        // Cut from the end, so that the last piece holds every row that needs logits.
        for piece in tokens.rchunks(bounds.rows).rev() {
            self.step(piece, if self.length + piece.len() == total { logit_rows } else { 0 })?;
        }
        self.logit_rows = logit_rows;
        Ok(())
    }

    /// One of the last feed's rows of logits, once the device has it.
    pub fn logits(&mut self, row: usize) -> Result<&[f32]> {
        ensure!(row < self.logit_rows, "there is no row {row} among {} rows of logits", self.logit_rows);
        self.logits.view().narrow(0, row..row + 1)?.read(&mut self.host_logits)?;
        self.settled = self.length;
        Ok(&self.host_logits)
    }

    fn step(&mut self, tokens: &[u32], logit_rows: usize) -> flatmul::Result<()> {
        let Model { config, blocks, norm, .. } = self.model;
        let count = tokens.len();
        let mut ids = self.ids.view_mut().narrow(0, 0..count)?;
        ids.write(tokens)?;
        self.lookup.run(ids.view(), matrix(&mut self.residual, 0..count, config.hidden)?)?;

        // Past the last block's keys and values, only the rows that need logits matter.
        let wanted = count - logit_rows..count;
        for block in 0..blocks.len() {
            self.append_to_cache(block, count)?;
            let rows = if block + 1 == blocks.len() { wanted.clone() } else { 0..count };
            if !rows.is_empty() {
                self.attend(block, rows.clone())?;
                self.feed_forward(block, rows)?;
            }
        }
        if logit_rows > 0 {
            let residual = matrix(&mut self.residual, wanted.clone(), config.hidden)?;
            let mut normed = matrix(&mut self.branch, wanted, config.hidden)?;
            self.layers.rms_norm(residual.view(), norm.view(), config.epsilon, normed.view_mut()).run()?;
            self.head.run(normed.view(), self.logits.view_mut().narrow(0, 0..logit_rows)?)?;
        }
        self.length += count;
        Ok(())
    }

    /// Leaves the rotated queries of `count` new tokens in `wide`, and their keys and values in the cache.
    fn append_to_cache(&mut self, block: usize, count: usize) -> flatmul::Result<()> {
        let (config, norm) = (&self.model.config, self.model.blocks[block].norms[0].view());
        let (all_heads, new) = (config.heads + 2 * config.kv_heads, self.length..self.length + count);
        let residual = matrix(&mut self.residual, 0..count, config.hidden)?;
        let mut normed = matrix(&mut self.branch, 0..count, config.hidden)?;
        let mut qkv = matrix(&mut self.wide, 0..count, all_heads * config.head_size)?;
        self.layers.rms_norm(residual.view(), norm, config.epsilon, normed.view_mut()).run()?;
        self.products[block][0].run(normed.view(), qkv.view_mut())?;

        let mut heads = qkv.reshape(&[count, all_heads, config.head_size])?;
        let queries_and_keys = heads.view_mut().narrow(1, 0..config.heads + config.kv_heads)?;
        let positions = self.positions.view().narrow(0, new.clone())?;
        self.layers.rope(queries_and_keys, positions, self.angles.view(), config.pairing).run()?;
        let keys_and_values = heads.view().narrow(1, config.heads..all_heads)?.transpose(0, 1)?;
        self.layers.copy(keys_and_values, self.caches[block].view_mut().narrow(1, new)?).run()
    }

    /// Adds the attention's branch to the residual of `rows`, which are the step's last.
    fn attend(&mut self, block: usize, rows: Range<usize>) -> flatmul::Result<()> {
        let config = &self.model.config;
        let (heads, kv_heads, size) = (config.heads, config.kv_heads, config.head_size);
        let qkv = matrix(&mut self.wide, rows.clone(), (heads + 2 * kv_heads) * size)?;
        let mut mixed = matrix(&mut self.mixed, rows.clone(), heads * size)?;
        let by_head = [1, rows.len(), heads, size];
        let q = qkv.view().narrow(1, 0..heads * size)?.reshape(&by_head)?.transpose(1, 2)?;
        let cache = self.caches[block].view().reshape(&[2, kv_heads, self.bounds.tokens, size])?;
        let cache = cache.narrow(2, 0..self.length + rows.end)?;
        let out = mixed.view_mut().reshape(&by_head)?.transpose(1, 2)?;
        self.attention
            .call(q, cache.narrow(0, 0..1)?, cache.narrow(0, 1..2)?, out)
            .settled_keys(self.settled)
            .run()?;

        let mut branch = matrix(&mut self.branch, rows.clone(), config.hidden)?;
        self.products[block][1].run(mixed.view(), branch.view_mut())?;
        self.layers.add(branch.view(), matrix(&mut self.residual, rows, config.hidden)?).run()
    }

    /// Adds the MLP's branch to the residual of `rows`.
    fn feed_forward(&mut self, block: usize, rows: Range<usize>) -> flatmul::Result<()> {
        let (config, norm) = (&self.model.config, self.model.blocks[block].norms[1].view());
        let ([.., gate_and_up, down], width) = (&self.products[block], config.intermediate);
        let residual = matrix(&mut self.residual, rows.clone(), config.hidden)?;
        let mut branch = matrix(&mut self.branch, rows.clone(), config.hidden)?;
        let mut wide = matrix(&mut self.wide, rows.clone(), 2 * width)?;
        let mut gated = matrix(&mut self.mixed, rows, width)?;
        self.layers.rms_norm(residual.view(), norm, config.epsilon, branch.view_mut()).run()?;
        gate_and_up.run(branch.view(), wide.view_mut())?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        self.layers.gate(gate, up, config.activation, gated.view_mut()).run()?;
        down.run(gated.view(), branch.view_mut())?;
        self.layers.add(branch.view(), residual).run()
    }
}

/// Some rows of a flat buffer that is taken as rows of `width`.
fn matrix(buffer: &mut Buffer, rows: Range<usize>, width: usize) -> flatmul::Result<ViewMut<'_>> {
    buffer.view_mut().narrow(0, rows.start * width..rows.end * width)?.reshape(&[rows.len(), width])
}
