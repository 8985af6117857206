//! The suite `chain`: calls that each read the last one's output and reuse its buffers, with no wait between.
//!
//! They must give the bits of the same calls with a full wait after each, which a kernel that loads too early
//! or stores too soon does not. Without the waits, every other block is made of fused plans.

use anyhow::{Context, Result, ensure};
use flatmul::{
    Activation, Append, Buffer, Call, DType, Device, ErrorKind, Fused, Heads, Layers, Lookup, Matmul,
    Operation, Pairing, Plan, Recorder, View,
};
use flatmul_core::dtype::{bytes_of, to_bytes, to_floats};
use flatmul_core::packing::Magnitudes;
use flatmul_core::planner::Choice;
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::attention::causal;
use super::cases::Cases;
use super::product::{Setup, Variant};
use crate::data::Recipe;
use crate::judge::{in_matrix, same_bits};

const HEAD: usize = 128;

#[derive(Clone, Copy, Debug)]
struct Sizes {
    dtype: DType,
    heads: usize,
    kv_heads: usize,
    rows: usize,
    context: usize,
    blocks: usize,
}

/// A transformer block, which a step applies several times.
struct Block {
    sizes: Sizes,
    lookup: Plan<Lookup>,
    layers: Plan<Layers>,
    attention: Plan<flatmul::Attention>,
    /// To Q, K and V; from the heads; to gate and up; and down.
    products: [Plan<Matmul>; 4],
    /// The first three, with the operations around them.
    fused: [Plan<Fused>; 3],
    ids: Buffer,
    positions: Buffer,
    slots: Buffer,
    table: Buffer,
    norm: Buffer,
}

/// What a step writes. Each buffer serves several calls.
struct State {
    hidden: Buffer,
    narrow: Buffer,
    wide: Buffer,
    /// Keys, then values.
    cache: Buffer,
}

/// What becomes of each call.
enum Submission<'a> {
    Waiting(&'a Device),
    Eager,
    Recorded(&'a mut Recorder),
}

impl Submission<'_> {
    fn take<O: Operation>(&mut self, call: Call<'_, O>) -> flatmul::Result<()> {
        match self {
            Self::Waiting(device) => call.run().and_then(|()| device.synchronize()),
            Self::Eager => call.run(),
            Self::Recorded(recorder) => call.record(recorder),
        }
    }
}

fn upload(device: &Device, dtype: DType, shape: &[usize], deviation: f32) -> Result<Buffer> {
    let values = Random::new(8).normals(shape.iter().product(), deviation);
    Ok(device.upload(View::from_bytes(&to_bytes(dtype, &values), dtype, shape)?)?)
}

impl Block {
    fn new(device: &Device, sizes: Sizes) -> Result<Self> {
        let Sizes { dtype, heads, kv_heads, rows, context, .. } = sizes;
        let width = heads * HEAD;
        let weights = |n, seed| -> Result<_> {
            let recipe = Recipe { seed, ..Recipe::normal(Variant::affine(4, 64, dtype).encoding, n, width) };
            Ok(device.prepare(&inspect::stored(recipe.matrix()?))?)
        };
        let product = |n, seed| -> Result<_> { Ok(Matmul::new(&weights(n, seed)?, dtype).max_rows(rows)) };
        let products = [
            product(width + 2 * kv_heads * HEAD, 1)?,
            product(width, 2)?,
            product(2 * width, 3)?,
            product(width, 4)?,
        ];
        let (plain, fused) =
            (|i: usize| device.plan(products[i].clone()), |i: usize| Fused::new(products[i].clone()));
        let turning = Heads::new(heads, kv_heads, kv_heads, HEAD).rope(Pairing::Halves, HEAD);
        let numbers = |first: usize| {
            let numbers: Vec<_> = (first..first + rows).map(|number| number as u32).collect();
            device.upload(View::from_bytes(bytes_of(&numbers), DType::U32, &[rows])?)
        };
        Ok(Self {
            sizes,
            lookup: device.plan(Lookup::new(&weights(rows + 3, 0)?, dtype))?,
            layers: device.plan(Layers::new(dtype))?,
            attention: device.plan(inspect::attention(causal(
                dtype,
                [heads, kv_heads],
                HEAD,
                rows,
                context + rows,
            )))?,
            products: [plain(0)?, plain(1)?, plain(2)?, plain(3)?],
            fused: [
                device.plan(fused(0).rms_norm(1e-5).heads(turning.append(Append::new(dtype))))?,
                device.plan(fused(1).residual())?,
                device.plan(fused(2).rms_norm(1e-5).gate(Activation::Silu))?,
            ],
            ids: numbers(3)?,
            positions: numbers(0)?,
            slots: numbers(context)?,
            table: upload(device, DType::F32, &[rows, HEAD], 0.7)?,
            norm: upload(device, dtype, &[width], 1.0)?,
        })
    }

    /// Fresh buffers, in which all that a step must write before reading it is NaN.
    fn state(&self, device: &Device) -> Result<State> {
        let Sizes { dtype, heads, kv_heads, rows, context, .. } = self.sizes;
        let nans = |columns| upload(device, dtype, &[rows, columns], f32::NAN);
        let mut cache = upload(device, dtype, &[2, kv_heads, context + rows, HEAD], 1.0)?;
        let newest = vec![0xFF; 2 * kv_heads * rows * HEAD * dtype.size()];
        cache.view_mut().narrow(2, context..context + rows)?.write_bytes(&newest)?;
        Ok(State {
            hidden: nans(heads * HEAD)?,
            narrow: nans(heads * HEAD)?,
            wide: nans(2 * heads * HEAD)?,
            cache,
        })
    }

    fn step(&self, state: &mut State, submission: &mut Submission<'_>) -> flatmul::Result<()> {
        submission.take(self.lookup.call(self.ids.view(), state.hidden.view_mut()))?;
        (0..self.sizes.blocks).try_for_each(|block| match submission {
            Submission::Eager | Submission::Recorded(_) if block % 2 == 1 => self.fused(state, submission),
            _ => self.separate(state, submission),
        })
    }

    /// From the queries in `wide` to `narrow`.
    fn attend(&self, state: &mut State, submission: &mut Submission<'_>) -> flatmul::Result<()> {
        let (Sizes { heads, rows, context, .. }, State { narrow, wide, cache, .. }) = (self.sizes, state);
        let q = wide.view().narrow(1, 0..heads * HEAD)?.reshape(&[1, rows, heads, HEAD])?.transpose(1, 2)?;
        let (k, v) = (cache.view().narrow(0, 0..1)?, cache.view().narrow(0, 1..2)?);
        let out = narrow.view_mut().reshape(&[1, rows, heads, HEAD])?.transpose(1, 2)?;
        submission.take(self.attention.call(q, k, v, out).settled_keys(context))
    }

    fn separate(&self, state: &mut State, submission: &mut Submission<'_>) -> flatmul::Result<()> {
        let (Sizes { heads, kv_heads, rows, context, .. }, layers) = (self.sizes, &self.layers);
        let (State { hidden, narrow, wide, cache }, [qkv, merge, expand, down]) =
            (&mut *state, &self.products);
        let (width, turned, all) = (heads * HEAD, heads + kv_heads, heads + 2 * kv_heads);
        submission.take(layers.rms_norm(hidden.view(), self.norm.view(), 1e-5, narrow.view_mut()))?;
        submission.take(qkv.call(narrow.view(), wide.view_mut().narrow(1, 0..all * HEAD)?))?;
        let qk = wide.view_mut().narrow(1, 0..turned * HEAD)?.reshape(&[rows, turned, HEAD])?;
        submission.take(layers.rope(qk, self.positions.view(), self.table.view(), Pairing::Halves))?;
        let kv = wide.view().narrow(1, width..all * HEAD)?.reshape(&[1, rows, 2 * kv_heads, HEAD])?;
        let kv = kv.transpose(1, 2)?.reshape(&[2, kv_heads, rows, HEAD])?;
        submission.take(layers.copy(kv, cache.view_mut().narrow(2, context..context + rows)?))?;
        self.attend(state, submission)?;

        let State { hidden, narrow, wide, .. } = state;
        submission.take(merge.call(narrow.view(), wide.view_mut().narrow(1, 0..width)?))?;
        submission.take(layers.add(wide.view().narrow(1, 0..width)?, hidden.view_mut()))?;
        submission.take(layers.rms_norm(hidden.view(), self.norm.view(), 1e-5, narrow.view_mut()))?;
        submission.take(expand.call(narrow.view(), wide.view_mut()))?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        submission.take(layers.gate(gate, up, Activation::Silu, narrow.view_mut()))?;
        // Two products in a row, the second writing what the first read.
        submission.take(down.call(narrow.view(), wide.view_mut().narrow(1, 0..width)?))?;
        submission.take(merge.call(wide.view().narrow(1, 0..width)?, narrow.view_mut()))?;
        submission.take(layers.add(narrow.view(), hidden.view_mut()))
    }

    fn fused(&self, state: &mut State, submission: &mut Submission<'_>) -> flatmul::Result<()> {
        let (Sizes { heads, kv_heads, rows, context, .. }, norm) = (self.sizes, self.norm.view());
        let (State { hidden, wide, cache, .. }, [qkv, merge, expand]) = (&mut *state, &self.fused);
        let call = qkv.call(hidden.view(), wide.view_mut().narrow(1, 0..(heads + 2 * kv_heads) * HEAD)?);
        let cache = cache.view_mut().reshape(&[1, 2 * kv_heads, context + rows, HEAD])?;
        let call = call.norm_weight(norm).rope(self.positions.view(), self.table.view());
        submission.take(call.cache(cache, self.slots.view()))?;
        self.attend(state, submission)?;

        let (State { hidden, narrow, wide, .. }, down) = (state, &self.products[3]);
        submission.take(merge.call(narrow.view(), hidden.view_mut()))?;
        submission.take(expand.call(hidden.view(), narrow.view_mut()).norm_weight(norm))?;
        submission.take(down.call(narrow.view(), wide.view_mut().narrow(1, 0..heads * HEAD)?))?;
        submission.take(merge.call(wide.view().narrow(1, 0..heads * HEAD)?, hidden.view_mut()))
    }
}

fn check(device: &Device, sizes: Sizes, repeats: usize) -> Result<()> {
    let block = Block::new(device, sizes)?;
    let mut state = block.state(device)?;
    block.step(&mut state, &mut Submission::Waiting(device))?;
    let wanted = state.hidden.view().bytes()?.into_owned();
    ensure!(
        to_floats(sizes.dtype, &wanted).iter().all(|value| value.is_finite()),
        "the result is not finite"
    );
    let compare = |hidden: &Buffer| {
        let place = in_matrix(sizes.heads * HEAD);
        same_bits(sizes.dtype, &hidden.view().bytes()?, &wanted, "with a wait after every call", place)
    };
    let mut state = block.state(device)?;
    for repeat in 0..repeats {
        block.step(&mut state, &mut Submission::Eager)?;
        compare(&state.hidden).with_context(|| format!("eager run {repeat}"))?;
    }
    let (mut state, mut recorder) = match device.recorder() {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
        recorder => (block.state(device)?, recorder?),
    };
    block.step(&mut state, &mut Submission::Recorded(&mut recorder))?;
    // The recording must keep all else that it uses.
    let (recording, hidden) = (recorder.finish()?, state.hidden);
    drop((block, state.narrow, state.wide, state.cache));
    for repeat in 0..repeats {
        recording.run()?;
        compare(&hidden).with_context(|| format!("recorded run {repeat}"))?;
    }
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) {
    // A software adapter would take hours over the large ones.
    let problem = Setup::new(Variant::usual(), 3072, 3072).problem(cases.backend, 200, Magnitudes::TYPICAL);
    let slow = Choice::cheapest(cases.backend.matmul_kernels(), problem)
        .is_ok_and(|choice| choice.cost().micros > 1e5);
    let (device, small) = (cases.device, cases.depth.is_small() || cases.backend.is_host() || slow);
    let base = Sizes { dtype: DType::BF16, heads: 2, kv_heads: 1, rows: 3, context: 40, blocks: 2 };
    let large = |(dtype, heads, rows)| Sizes { dtype, heads, kv_heads: 4, rows, context: 1100, blocks: 4 };
    let list = match small {
        true => vec![base],
        false => ([1, 8, 17, 64, 200].map(|rows| (DType::BF16, 24, rows)).into_iter())
            .chain([(DType::BF16, 8, 16), (DType::F16, 24, 16), (DType::F32, 8, 5)])
            .map(large)
            .collect(),
    };
    for sizes in list {
        let repeats = if small { 1 } else { 25 };
        cases.add_alone("chain", None, format!("{sizes:?}"), Vec::new(), move || {
            check(device, sizes, repeats)
        });
    }
}
