//! The mixer that attends to a sequence's keys and values, which it keeps in pages.

use std::ops::Range;

use anyhow::{Context, Result};
use flatmul::{Attention, Buffer, Fused, Heads, Mask, Plan, View, ViewMut};

use super::cache::{Cache, Storage};
use super::calls::{Scratch, Sink, matrix};
use super::feeder::Feeder;
use super::heads::SeparateHeads;
use super::inputs::Inputs;
use super::linear::{FusedProduct, Joints};
use super::setup::{PAGE_TOKENS, Room, Setup};
use super::tensors::{Floats, Tensors};
use crate::checkpoint::{AttentionConfig, Keys, Product, Purpose};

#[flatmul::kernel]
fn open_by(gate: &Row, y: &mut Row) {
    *y = *y * gate.sigmoid();
}

/// What all blocks of this kind share.
pub struct AttentionState {
    /// For each kind of block.
    plans: Vec<(AttentionConfig, Plan<Attention>)>,
    /// With room for one sequence, the host knows where its rows lie, and the kernels need not look.
    is_packed: bool,
    /// For each rope: its cosines and sines, for each position.
    angles: Vec<Buffer>,
    /// For each block, if it has its own.
    caches: Vec<Option<Cache>>,
    /// -1 for each sequence. As the position of its first key, that hides the key.
    before_zero: Buffer,
}

impl AttentionState {
    pub fn new(setup: &Setup, room: &Room) -> Result<Self> {
        let (Setup { device, config, dtype, .. }, is_packed) = (setup, room.sequences > 1);
        let (mut plans, mut caches) = (Vec::<(AttentionConfig, _)>::new(), Vec::new());
        for own in config.blocks.iter().map(|block| block.attention()) {
            let cache = |own: &AttentionConfig| {
                let pages = room.pages[room.group(setup.window(own))];
                Cache::new(setup, own, pages)
                    .with_context(|| format!("a KV cache for {} tokens does not fit", pages * PAGE_TOKENS))
            };
            caches.push(own.filter(|own| !matches!(own.keys, Keys::Borrowed(_))).map(cache).transpose()?);
            let Some(own) = own.filter(|own| plans.iter().all(|known| known.0 != **own)) else { continue };
            let mut attend = Attention::new(*dtype, own.heads, own.kv_heads, own.head_size)
                .mask(if own.is_causal { Mask::Causal } else { Mask::None })
                .precision(setup.precision)
                .max_batch(room.sequences)
                .max_queries(room.rows)
                .max_keys(room.table_width() * PAGE_TOKENS);
            attend = Storage::new(setup.kv_bits, own.head_size)?.read_by(attend);
            if is_packed {
                attend = attend.packed(room.rows);
            }
            plans.push((*own, device.plan(setup.window(own).map_or(attend, |keys| attend.window(keys)))?));
        }
        let angles = config
            .ropes
            .iter()
            .map(|rope| setup.floats(&rope.table(room.tokens), &[room.tokens, rope.width]));
        let before_zero =
            device.upload(View::from_slice(&vec![-1i32; room.sequences], &[room.sequences])?)?;
        Ok(Self { plans, is_packed, angles: angles.collect::<Result<_, _>>()?, caches, before_zero })
    }
}

/// What norms, turns and stores the heads that the first product gives.
enum HeadWork {
    /// The product itself does. These are the weights of the norm, for each head of the queries and then of the keys.
    Fused(Option<Buffer>),
    Separate(Box<SeparateHeads>),
}

pub struct PlannedAttention<'m> {
    config: &'m AttentionConfig,
    qkv: FusedProduct<'m>,
    heads: HeadWork,
    sinks: Option<Buffer>,
    gate: Option<Feeder<open_by>>,
    output: FusedProduct<'m>,
    /// Its own number, and that of its group of pages.
    block: usize,
    group: usize,
}

/// The heads of the queries, of the keys and of the values that lie in some columns of Q, K and V, numbered through all three.
fn heads_in(config: &AttentionConfig, columns: &Range<usize>) -> [Range<usize>; 3] {
    let (first, end) = (columns.start / config.head_size, columns.end / config.head_size);
    let borders =
        [first, config.heads, config.heads + config.kv_heads, end].map(|head| head.clamp(first, end));
    [0, 1, 2].map(|kind| borders[kind]..borders[kind + 1])
}

impl<'m> PlannedAttention<'m> {
    pub fn new(
        (setup, room): (&'m Setup, &Room),
        (block, config, tensors): (usize, &'m AttentionConfig, &'m Tensors),
        joints: Joints<'m>,
    ) -> Result<Self> {
        let (qkv, output) = (tensors.linear(Product::MixerInput)?, tensors.linear(Product::MixerOutput)?);
        let append = Storage::new(setup.kv_bits, config.head_size)?.append(setup.dtype);
        let (qkv, heads) = if config.has_separate_heads() {
            let heads = SeparateHeads::new(setup, config, tensors, append)?;
            (qkv.plan_input(setup, room.rows, (joints.norm, output))?, HeadWork::Separate(Box::new(heads)))
        } else {
            let qkv = qkv.plan_fused(setup, (joints.norm, output), |weights, columns| {
                let [queries, keys, values] = heads_in(config, columns).map(|heads| heads.len());
                let heads = Heads::new(queries, keys, values, config.head_size);
                let heads = if config.head_norms { heads.norm(setup.config.epsilon) } else { heads };
                let heads = heads.rope(setup.config.pairing, setup.config.ropes[config.rope].width);
                Fused::new(setup.matmul(weights, room.rows)).heads(heads.append(append))
            })?;
            let norms =
                config.head_norms.then(|| {
                    let queries = tensors.vector(Purpose::QueryNorm)?.values.repeat(config.heads);
                    let keys = tensors.vector(Purpose::KeyNorm)?.values.repeat(config.kv_heads);
                    anyhow::Ok(setup.floats(
                        &[queries, keys].concat(),
                        &[config.heads + config.kv_heads, config.head_size],
                    )?)
                });
            (qkv, HeadWork::Fused(norms.transpose()?))
        };
        let sinks = tensors.vectors.get(&Purpose::Sinks);
        let sinks = sinks.map(|own| Floats { dtype: setup.dtype, values: own.values.clone() }.upload(setup));
        Ok(Self {
            config,
            qkv,
            heads,
            sinks: sinks.transpose()?,
            gate: config.is_gated.then(|| Feeder::new(setup, output)).transpose()?,
            output: match config.is_gated {
                true => output.plan_fed(setup, room.rows, joints)?,
                false => output.plan_output(setup, room.rows, joints)?,
            },
            block,
            group: room.group(setup.window(config)),
        })
    }

    /// Caches the keys and values of the rows of `x`, and leaves their rotated queries in the scratch.
    pub fn remember(
        &self,
        x: View<'_>,
        (state, inputs): (&mut AttentionState, &Inputs),
        Scratch { wide, heads: shaped, rotated, .. }: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let &AttentionConfig { heads, kv_heads, head_size, rope, .. } = self.config;
        let mut qkv = matrix(wide, x.shape()[0], self.config.projected().iter().sum::<usize>() * head_size)?;
        let (angles, cache, slots) =
            (state.angles[rope].view(), state.caches[self.block].as_mut(), inputs.slots(self.group)?);
        let head_norms = match &self.heads {
            HeadWork::Fused(head_norms) => head_norms,
            HeadWork::Separate(separate) => {
                self.qkv.run((x, rotated), qkv.view_mut(), sink)?;
                return separate.run(
                    qkv.view(),
                    (inputs.positions()?, angles),
                    shaped,
                    cache.map(|cache| (cache, slots)),
                    sink,
                );
            }
        };
        let cache = cache.expect("a block that borrows its keys has separate heads");
        for (part, columns) in self.qkv.parts().enumerate() {
            let [queries, keys, values] = heads_in(self.config, &columns);
            let mut call =
                self.qkv.call(part, (x, rotated), qkv.view_mut(), sink)?.rope(inputs.positions()?, angles);
            if let Some(weights) = head_norms {
                let [first, end] = [queries.start, keys.end].map(|head| head.min(heads + kv_heads));
                call = call.head_weights(weights.view().narrow(0, first..end)?);
            }
            let [first, end] = [keys.start, values.end].map(|head| head.saturating_sub(heads));
            sink.take(cache.written_by(call, first..end, slots)?)?;
        }
        Ok(())
    }

    /// Gives `y` what those queries find.
    pub fn answer(
        &self,
        y: ViewMut<'_>,
        (state, inputs): (&AttentionState, &Inputs),
        Scratch { wide, heads: shaped, narrow, rotated, .. }: &mut Scratch,
        sink: &mut Sink<'_>,
    ) -> flatmul::Result<()> {
        let (config @ &AttentionConfig { heads, head_size, .. }, rows) = (self.config, y.shape()[0]);
        let projected = config.projected();
        let qkv = matrix(wide, rows, projected.iter().sum::<usize>() * head_size)?;
        // Of the queries, or of the gates that follow each head of them.
        fn side<'a>(
            all: View<'a>,
            [heads, sides, size]: [usize; 3],
            side: usize,
        ) -> flatmul::Result<View<'a>> {
            let own =
                all.narrow(1, 0..heads * sides * size)?.reshape(&[all.shape()[0], heads, sides * size])?;
            own.narrow(2, side * size..(side + 1) * size)
        }
        let (layout, shape) = ([heads, projected[0] / heads, head_size], [rows, heads, head_size]);
        let shaped =
            matrix(shaped, rows, if let HeadWork::Separate(own) = &self.heads { own.width() } else { 0 })?;
        let q =
            side(if let HeadWork::Separate(_) = self.heads { shaped.view() } else { qkv.view() }, layout, 0)?;

        let mut mixed = matrix(narrow, rows, heads * head_size)?;
        let (out, mut sequences) = (mixed.view_mut().reshape(&shape)?, inputs.sequences(self.group)?);
        if config.skips_first {
            sequences =
                sequences.first_positions(state.before_zero.view().narrow(0, 0..inputs.shape().sequences)?);
        }
        let (q, out, sequences) = if state.is_packed {
            (q, out, sequences.query_starts(inputs.starts()?))
        } else {
            let shape = [1, rows, heads, head_size];
            (q.reshape(&shape)?.transpose(1, 2)?, out.reshape(&shape)?.transpose(1, 2)?, sequences)
        };
        let (_, plan) =
            state.plans.iter().find(|known| known.0 == *config).expect("each kind of block is planned");
        let lender = if let Keys::Borrowed(block) = config.keys { block } else { self.block };
        let call = state.caches[lender].as_ref().expect("a lender has a cache").attend(plan, q, out)?;
        let call = config.scale.into_iter().fold(call, |call, scale| call.scale(scale));
        let call = self.sinks.iter().fold(call, |call, sinks| call.sinks(sinks.view()));
        sink.take(call.sequences(sequences).settled_keys(inputs.shape().settled))?;
        if let Some(gate) = &self.gate {
            let arguments = (side(qkv.view(), layout, 1)?, mixed.view_mut().reshape(&shape)?);
            gate.run(arguments, (rows, rotated), sink)?;
        }
        self.output.run((mixed.view(), rotated), y, sink)
    }
}
