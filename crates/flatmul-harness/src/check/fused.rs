//! The suite `fused`: a fused product must give the bits of the separate calls, which other suites judge.

use anyhow::{Context, Result, ensure};
use flatmul::{
    Activation, Append, CacheLayout, Call, DType, Device, Format, Fused, Heads, Layers, Matmul, Pairing,
    Plan, Weights,
};
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::bytes_of;
use flatmul_core::problem::{self, CacheFormat};
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::{Cases, Named};
use super::guarded::{Guarded, Operands, Spacing, run_in};
use super::product::Variant;
use crate::data::{Recipe, normals};
use crate::judge::same_bits;

const EPSILON: f32 = 1e-30;
/// The rows of rope's table, and the slots in a page.
const POSITIONS: usize = 37;
const PAGE: usize = 4;
/// Those of the first FP8 cache, and of the second.
const FP8_SCALES: [f32; 2] = [0.03, 0.7];

#[derive(Clone, Copy, Debug)]
enum Epilogue {
    None,
    Residual,
    Gate(Activation),
    Heads(HeadWork),
}

#[derive(Clone, Copy, Debug)]
struct HeadWork {
    /// Of queries, keys and values.
    counts: [usize; 3],
    size: usize,
    norm: Option<DType>,
    rope: Option<(Pairing, usize)>,
    /// One for keys and values, one for each, or none.
    caches: usize,
    format: Option<CacheFormat>,
    /// Whether a position and a slot are out of range.
    bad: bool,
}

#[derive(Clone, Copy, Debug)]
struct Scene {
    dtype: DType,
    output: DType,
    n: usize,
    k: usize,
    /// The type of the norm's weight.
    norm: Option<DType>,
    bias: bool,
    epilogue: Epilogue,
}

impl HeadWork {
    fn append(&self, dtype: DType) -> Append {
        let append = Append::new(dtype).cache_layout(CacheLayout::Paged);
        match self.format {
            None => append,
            Some(CacheFormat::Affine(format)) => append.cache_format(format),
            Some(CacheFormat::Fp8) => append.fp8_cache(),
        }
    }

    /// The heads that each cache takes.
    fn cached(&self) -> Vec<std::ops::Range<usize>> {
        let [queries, keys, values] = self.counts;
        let ends =
            [queries, queries + if self.caches == 1 { keys + values } else { keys }, queries + keys + values];
        (0..self.caches).map(|index| ends[index]..ends[index + 1]).collect()
    }
}

/// What a call reads.
struct Inputs {
    x: Guarded,
    norm_weight: Guarded,
    bias: Guarded,
    head_weights: Guarded,
    positions: Guarded,
    table: Guarded,
    slots: Guarded,
}

/// What it writes: y, and for each cache its elements and then any scales and biases.
struct Outputs {
    y: Guarded,
    caches: Vec<Vec<Guarded>>,
}

impl Scene {
    fn heads(&self) -> Option<HeadWork> {
        if let Epilogue::Heads(work) = self.epilogue { Some(work) } else { None }
    }

    fn is_bad(&self) -> bool {
        self.heads().is_some_and(|work| work.bad)
    }

    fn weights(&self, device: &Device, segments: Option<usize>) -> Result<Weights> {
        let recipe = Recipe::normal(Variant::affine(4, 64, self.dtype).encoding, self.n, self.k);
        let weights = device.prepare(&inspect::stored(recipe.matrix()?))?;
        Ok(segments.map_or(weights.clone(), |segments| inspect::with_segments(&weights, segments)))
    }

    fn matmul(&self, weights: &Weights, rows: usize) -> Matmul {
        Matmul::new(weights, self.dtype).output(self.output).max_rows(rows)
    }

    fn fused(&self, weights: &Weights, rows: usize) -> Fused {
        let product = Fused::new(self.matmul(weights, rows));
        let fused = if self.norm.is_some() { product.rms_norm(EPSILON) } else { product };
        match self.epilogue {
            Epilogue::None => fused,
            Epilogue::Residual => fused.residual(),
            Epilogue::Gate(activation) => fused.gate(activation),
            Epilogue::Heads(work @ HeadWork { counts: [queries, keys, values], .. }) => {
                let mut heads = Heads::new(queries, keys, values, work.size);
                heads = work.norm.map_or(heads, |_| heads.norm(EPSILON));
                heads = work.rope.map_or(heads, |(pairing, width)| heads.rope(pairing, width));
                fused.heads(if work.caches > 0 { heads.append(work.append(self.dtype)) } else { heads })
            }
        }
    }

    fn inputs(&self, operands: Operands<'_>, rows: usize) -> Result<Inputs> {
        let (mut random, work) = (Random::new(rows as u64), self.heads());
        // The squares of some rows overflow, and those of others vanish.
        let extreme = self.norm.is_some() && self.dtype != DType::F16;
        let sizes = if extreme { [1.0, 1e30, 1e-14, 3.0] } else { [1.0, 0.1, 2.0, 1.0] };
        let x = Vec::from_iter(
            (0..rows).flat_map(|row| normals(&mut random, self.dtype, self.k, sizes[row % 4])),
        );
        let mut positions = Vec::from_iter((0..rows).map(|_| random.below(POSITIONS) as u32));
        let mut slots =
            Vec::from_iter((0..rows as u32).rev().map(|row| if row % 5 == 3 { u32::MAX } else { row }));
        if self.is_bad() {
            (positions[0], slots[rows - 1]) = (POSITIONS as u32, rows.next_multiple_of(PAGE) as u32);
        }
        let mut floats = |dtype: Option<DType>, shape: &[usize]| {
            let dtype = dtype.unwrap_or(DType::F32);
            operands.input(dtype, shape, &normals(&mut random, dtype, shape.iter().product(), 0.7))
        };
        let turned = work.map_or([0; 2], |work| [work.counts[0] + work.counts[1], work.size]);
        Ok(Inputs {
            x: operands.input(self.dtype, &[rows, self.k], &x)?,
            norm_weight: floats(self.norm, &[self.k])?,
            bias: floats(Some(self.dtype), &[self.n])?,
            head_weights: floats(work.and_then(|work| work.norm), &turned)?,
            table: floats(None, &[POSITIONS, work.and_then(|work| work.rope).map_or(0, |rope| rope.1)])?,
            positions: operands.bytes(DType::U32, &[rows], bytes_of(&positions))?,
            slots: operands.bytes(DType::U32, &[rows], bytes_of(&slots))?,
        })
    }

    fn outputs(&self, operands: Operands<'_>, rows: usize) -> Result<Outputs> {
        let shape = [rows, self.n / if let Epilogue::Gate(_) = self.epilogue { 2 } else { 1 }];
        let y = match self.epilogue {
            Epilogue::Residual => operands.in_place(
                self.dtype,
                &shape,
                &normals(&mut Random::new(1), self.dtype, rows * self.n, 2.0),
            )?,
            _ => operands.output(self.output, &shape)?,
        };
        let mut caches = Vec::new();
        for (work, heads) in
            self.heads().iter().flat_map(|work| work.cached().into_iter().map(move |own| (work, own)))
        {
            // The rows of an FP8 cache must be aligned.
            let spacing =
                if work.format == Some(CacheFormat::Fp8) { Spacing::Contiguous } else { operands.spacing };
            let operands = Operands { spacing, ..operands };
            let array =
                |dtype, width| operands.output(dtype, &[rows.div_ceil(PAGE), heads.len(), PAGE, width]);
            caches.push(match work.format {
                None => vec![array(self.dtype, work.size)?],
                Some(CacheFormat::Fp8) => vec![array(DType::U8, work.size)?],
                Some(CacheFormat::Affine(format)) => {
                    let groups = work.size / format.group_size().context("a cache's format has groups")?;
                    let codes = array(DType::U32, work.size * format.bits() as usize / 32)?;
                    vec![codes, array(self.dtype, groups)?, array(self.dtype, groups)?]
                }
            });
        }
        Ok(Outputs { y, caches })
    }

    fn run_fused(
        &self,
        operands: Operands<'_>,
        plan: &Plan<Fused>,
        next: &Weights,
        rows: usize,
    ) -> Result<Outputs> {
        let (inputs, mut outputs) = (self.inputs(operands, rows)?, self.outputs(operands, rows)?);
        let mut call = plan.call(inputs.x.view()?, outputs.y.view_mut()?).prefetch(next);
        if self.norm.is_some() {
            call = call.norm_weight(inputs.norm_weight.view()?);
        }
        if self.bias {
            call = call.bias(inputs.bias.view()?);
        }
        if self.heads().is_some_and(|work| work.norm.is_some()) {
            call = call.head_weights(inputs.head_weights.view()?);
        }
        if self.heads().is_some_and(|work| work.rope.is_some()) {
            call = call.rope(inputs.positions.view()?, inputs.table.view()?);
        }
        for (index, cache) in outputs.caches.iter_mut().enumerate() {
            let (elements, groups) = cache.split_first_mut().context("a cache has elements")?;
            let elements = elements.view_mut()?;
            call = if index == 0 {
                call.cache(elements, inputs.slots.view()?)
            } else {
                call.value_cache(elements)
            };
            if let [scales, biases] = groups {
                let (scales, biases) = (scales.view_mut()?, biases.view_mut()?);
                call =
                    if index == 0 { call.groups(scales, biases) } else { call.value_groups(scales, biases) };
            }
            if self.heads().is_some_and(|work| work.format == Some(CacheFormat::Fp8)) {
                call =
                    [Call::<Fused>::cache_scale, Call::<Fused>::value_scale][index](call, FP8_SCALES[index]);
            }
        }
        run_in(call, &mut operands.scratch(plan)?)?;
        Ok(outputs)
    }

    fn run_separately(&self, device: &Device, plan: &Plan<Matmul>, rows: usize) -> Result<Outputs> {
        let (operands, layers) =
            (Operands { device, spacing: Spacing::Contiguous }, device.plan(Layers::new(self.dtype))?);
        let (inputs, mut outputs, n) = (self.inputs(operands, rows)?, self.outputs(operands, rows)?, self.n);
        let (mut x, mut product) = (inputs.x, operands.output(self.output, &[rows, n])?);
        if self.norm.is_some() {
            let mut normed = operands.output(self.dtype, &[rows, self.k])?;
            layers.rms_norm(x.view()?, inputs.norm_weight.view()?, EPSILON, normed.view_mut()?).run()?;
            x = normed;
        }
        let call = plan.call(x.view()?, product.view_mut()?);
        if self.bias { call.bias(inputs.bias.view()?) } else { call }.run()?;
        let work = match self.epilogue {
            Epilogue::None => return Ok(Outputs { y: product, ..outputs }),
            Epilogue::Residual => {
                return Ok(layers.add(product.view()?, outputs.y.view_mut()?).run().map(|()| outputs)?);
            }
            Epilogue::Gate(activation) => {
                let (gate, up) = (product.view()?.narrow(1, 0..n / 2)?, product.view()?.narrow(1, n / 2..n)?);
                return Ok(layers
                    .gate(gate, up, activation, outputs.y.view_mut()?)
                    .run()
                    .map(|()| outputs)?);
            }
            Epilogue::Heads(work) => work,
        };
        let mut all = product.view_mut()?.reshape(&[rows, n / work.size, work.size])?;
        let mut turned = all.view_mut().narrow(1, 0..work.counts[0] + work.counts[1])?;
        if work.norm.is_some() {
            layers.head_norm(turned.view_mut(), inputs.head_weights.view()?, EPSILON).run()?;
        }
        if let Some((pairing, _)) = work.rope {
            layers.rope(turned, inputs.positions.view()?, inputs.table.view()?, pairing).run()?;
        }
        let append = device.plan(work.append(self.dtype))?;
        for ((cache, heads), scale) in outputs.caches.iter_mut().zip(work.cached()).zip(FP8_SCALES) {
            let (elements, groups) = cache.split_first_mut().context("a cache has elements")?;
            let call =
                append.call(all.view().narrow(1, heads)?, elements.view_mut()?).slots(inputs.slots.view()?);
            if let [scales, biases] = groups {
                call.groups(scales.view_mut()?, biases.view_mut()?)
            } else if work.format == Some(CacheFormat::Fp8) {
                call.cache_scale(scale)
            } else {
                call
            }
            .run()?;
        }
        Ok(Outputs { y: product, ..outputs })
    }

    /// At each count of `rows`, with the next spacing.
    fn check(
        &self,
        mut operands: Operands<'_>,
        segments: Option<usize>,
        kernel: Option<&dyn Kernel<problem::Fused>>,
        rows: &[usize],
    ) -> Result<()> {
        let (device, most) = (operands.device, rows.iter().copied().max().unwrap_or(0));
        let weights = self.weights(device, segments)?;
        let (fused, plain) =
            (Named::new(device, self.fused(&weights, most), kernel)?, self.matmul(&weights, most));
        // One kernel at every count compiles less, and all give the same bits.
        let witness = crate::time::planned(device, inspect::problem(device, &plain)?)?;
        let plain = inspect::plan_with(device, plain, witness.kernel())?;
        for &rows in rows {
            let got = self.run_fused(operands, &fused.plan, &weights, rows)?;
            let bad = self.is_bad();
            ensure!(!bad || !device.take_status()?.is_ok(), "an index out of range is not in the status");
            let wanted = self.run_separately(device, &plain, rows)?;
            ensure!(
                !bad || !device.take_status()?.is_ok(),
                "the separate calls report no index out of range"
            );
            let arrays = |all: Outputs| [all.y].into_iter().chain(all.caches.into_iter().flatten());
            for (index, (got, wanted)) in arrays(got).zip(arrays(wanted)).enumerate() {
                let place = |element| {
                    format!("element {element} of output {index}, of {rows} rows {:?}", operands.spacing)
                };
                same_bits(self.output, &got.read()?, &wanted.read()?, "from separate calls", place)?;
            }
            operands.spacing = operands.spacing.next();
        }
        Ok(())
    }
}

fn scenes() -> Result<Vec<Scene>> {
    use DType::{BF16, F16, F32};
    let scene = |dtype, [n, k]: [usize; 2], norm, epilogue| Scene {
        dtype,
        output: dtype,
        n,
        k,
        norm,
        bias: false,
        epilogue,
    };
    let heads = |dtype, k, norm, work: HeadWork| {
        scene(dtype, [work.counts.iter().sum::<usize>() * work.size, k], norm, Epilogue::Heads(work))
    };
    let rope = Some((Pairing::Halves, 128));
    let usual =
        HeadWork { counts: [2, 1, 1], size: 128, norm: None, rope, caches: 1, format: None, bad: false };
    let narrow =
        HeadWork { counts: [3, 1, 1], size: 64, norm: Some(F32), rope: Some((Pairing::Halves, 48)), ..usual };
    let adjacent = HeadWork { norm: Some(BF16), rope: Some((Pairing::Adjacent, 64)), caches: 2, ..usual };
    let affine = CacheFormat::Affine(Format::affine(8, 64)?);
    let (silu, gelu) = (Epilogue::Gate(Activation::Silu), Epilogue::Gate(Activation::GeluTanh));
    Ok(vec![
        heads(BF16, 576, Some(BF16), HeadWork { caches: 2, bad: true, ..narrow }),
        scene(BF16, [384, 512], Some(F32), silu),
        scene(BF16, [200, 512], None, Epilogue::Residual),
        heads(BF16, 512, None, HeadWork { norm: Some(F32), ..usual }),
        Scene { output: F32, bias: true, ..scene(BF16, [70, 2368], Some(BF16), Epilogue::None) },
        Scene { bias: true, ..scene(F16, [256, 576], None, gelu) },
        Scene { bias: true, ..heads(F16, 512, None, adjacent) },
        scene(F16, [131, 640], Some(F16), Epilogue::Residual),
        heads(BF16, 512, None, HeadWork { rope: Some((Pairing::Halves, 64)), norm: None, ..narrow }),
        heads(BF16, 512, Some(BF16), HeadWork { caches: 0, ..usual }),
        heads(BF16, 512, None, HeadWork { counts: [0, 0, 3], size: 32, rope: None, ..usual }),
        // No kernel takes these whole.
        heads(BF16, 512, None, HeadWork { format: Some(affine), caches: 2, ..usual }),
        heads(BF16, 512, None, HeadWork { format: Some(CacheFormat::Fp8), caches: 2, ..usual }),
        heads(F32, 64, Some(F32), HeadWork { size: 24, rope: Some((Pairing::Adjacent, 6)), ..narrow }),
        scene(BF16, [38, 128], Some(BF16), gelu),
    ])
}

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    let (device, scenes, light) = (cases.device, scenes()?, cases.depth == Depth::Light);
    let operands = |index: usize| Operands { device, spacing: Spacing::ROWS[index % 3] };
    for (index, &scene) in scenes.iter().enumerate().filter(|&(index, _)| !light || index < 3 || index == 11)
    {
        let rows: &[usize] = if light { &[3] } else { &[1, 2, 3, 8, 9, 33] };
        let body = move || scene.check(operands(index), None, None, rows);
        if let Some(case) = cases.add("fused", None, format!("{scene:?}"), Vec::new(), body) {
            case.alone = scene.is_bad();
        }
    }
    let kernels = cases.kernels::<problem::Fused>();
    if !kernels.iter().any(|kernel| cases.wants("fused", &kernel.name())) {
        return Ok(());
    }
    let weights = scenes.iter().map(|scene| scene.weights(device, None)).collect::<Result<Vec<_>>>()?;
    for (number, kernel) in kernels.into_iter().enumerate() {
        let mut accepted = Vec::new();
        for index in (0..scenes.len()).map(|index| (index + number) % scenes.len()) {
            let (scene, segments) = (scenes[index], [2, 4, 1][(number / 2 + index) % 3]);
            let operation = |rows| scene.fused(&inspect::with_segments(&weights[index], segments), rows);
            let height = kernel.edges(&inspect::problem(device, &operation(1))?).m;
            // A norm is for a few rows. Others get a tile's and one more, which makes the last tile move back.
            let few = [1, 2, 3, 8][(number + index) % 4];
            let rows = if scene.norm.is_some() { vec![few, 1] } else { vec![height + 1, height.max(4) - 3] };
            let problem = inspect::problem(device, &operation(rows[0]))?;
            accepted.extend(kernel.cost(&problem).map(|_| (index, segments, rows, problem, height)));
        }
        for (place, (index, segments, rows, problem, height)) in accepted.into_iter().enumerate() {
            let wanted = match cases.depth {
                Depth::Light => place < if height == 8 { 2 } else { 1 },
                Depth::Pairwise => place < 2 || height == 8,
                Depth::Thorough | Depth::Full => true,
            };
            let (scene, description) = (scenes[index], format!("{segments} segments, {:?}", scenes[index]));
            let body = move || scene.check(operands(number + index), Some(segments), Some(kernel), &rows);
            if wanted
                && let Some(case) =
                    cases.add("fused", Some(kernel.name()), description, kernel.sources(&problem), body)
            {
                case.alone = scene.is_bad();
            }
        }
    }
    Ok(())
}
