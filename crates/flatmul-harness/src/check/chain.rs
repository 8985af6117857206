//! The suite `chain`: calls that each read the last one's output and reuse its buffers, with no wait between.
//!
//! They must give the bits of the same calls with a full wait after each, which a kernel that loads too early
//! or stores too soon does not.

use anyhow::{Context, Result, ensure};
use flatmul::{
    Activation, Buffer, Call, DType, Device, ErrorKind, Layers, Lookup, Matmul, Operation, Pairing, Plan,
    Recorder, View,
};
use flatmul_core::dtype::{bytes_of, to_bytes, to_floats};
use flatmul_core::packing::Magnitudes;
use flatmul_core::planner::Choice;
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::Depth;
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
    ids: Buffer,
    positions: Buffer,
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
        let product = |n, seed| -> Result<_> {
            Ok(device.plan(Matmul::new(&weights(n, seed)?, dtype).max_rows(rows))?)
        };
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
            products: [
                product(width + 2 * kv_heads * HEAD, 1)?,
                product(width, 2)?,
                product(2 * width, 3)?,
                product(width, 4)?,
            ],
            ids: numbers(3)?,
            positions: numbers(0)?,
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
        fn run<O: Operation>(call: Call<'_, O>, submission: &mut Submission<'_>) -> flatmul::Result<()> {
            match submission {
                Submission::Waiting(device) => call.run().and_then(|()| device.synchronize()),
                Submission::Eager => call.run(),
                Submission::Recorded(recorder) => call.record(recorder),
            }
        }
        let (Sizes { heads, kv_heads, rows, context, blocks, .. }, layers) = (self.sizes, &self.layers);
        let (State { hidden, narrow, wide, cache }, [qkv, merge, expand, down]) = (state, &self.products);
        let (width, turned, all) = (heads * HEAD, heads + kv_heads, heads + 2 * kv_heads);
        run(self.lookup.call(self.ids.view(), hidden.view_mut()), submission)?;
        for _ in 0..blocks {
            run(layers.rms_norm(hidden.view(), self.norm.view(), 1e-5, narrow.view_mut()), submission)?;
            run(qkv.call(narrow.view(), wide.view_mut().narrow(1, 0..all * HEAD)?), submission)?;
            let qk = wide.view_mut().narrow(1, 0..turned * HEAD)?.reshape(&[rows, turned, HEAD])?;
            run(layers.rope(qk, self.positions.view(), self.table.view(), Pairing::Halves), submission)?;
            let by_head =
                wide.view().narrow(1, 0..all * HEAD)?.reshape(&[1, rows, all, HEAD])?.transpose(1, 2)?;
            let kv = by_head.narrow(1, heads..all)?.reshape(&[2, kv_heads, rows, HEAD])?;
            run(layers.copy(kv, cache.view_mut().narrow(2, context..context + rows)?), submission)?;
            let (k, v) = (cache.view().narrow(0, 0..1)?, cache.view().narrow(0, 1..2)?);
            let out = narrow.view_mut().reshape(&[1, rows, heads, HEAD])?.transpose(1, 2)?;
            run(
                self.attention.call(by_head.narrow(1, 0..heads)?, k, v, out).settled_keys(context),
                submission,
            )?;
            run(merge.call(narrow.view(), wide.view_mut().narrow(1, 0..width)?), submission)?;
            run(layers.add(wide.view().narrow(1, 0..width)?, hidden.view_mut()), submission)?;
            run(layers.rms_norm(hidden.view(), self.norm.view(), 1e-5, narrow.view_mut()), submission)?;
            run(expand.call(narrow.view(), wide.view_mut()), submission)?;
            let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
            run(layers.gate(gate, up, Activation::Silu, narrow.view_mut()), submission)?;
            // Two products in a row, the second writing what the first read.
            run(down.call(narrow.view(), wide.view_mut().narrow(1, 0..width)?), submission)?;
            run(merge.call(wide.view().narrow(1, 0..width)?, narrow.view_mut()), submission)?;
            run(layers.add(narrow.view(), hidden.view_mut()), submission)?;
        }
        Ok(())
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
    let (device, small) = (cases.device, cases.depth == Depth::Light || cases.backend.is_host() || slow);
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
