//! A sample of the kernels, and what NVRTC makes of it.

use std::collections::HashSet;
use std::sync::Mutex;

use flatmul_core::backend::{Backend, Source};
use flatmul_core::dtype::FLOATS;
use flatmul_core::format::Container;
use flatmul_core::packing::{Magnitudes, Part};
use flatmul_core::planner::Choice;
use flatmul_core::problem::{
    Attention, Cache, CacheFormat, Convolution, DeltaRule, Epilogue, Fused, Fusion, Hadamard, Heads, Lookup,
    Matmul, Problem, Rope,
};
use flatmul_core::{DType, Encoding, Format, Mask, Packing, Result};
use flatmul_cuda::compiler::{Compiled, Compiler, in_parallel};
use flatmul_runtime::inspect;

const USUAL_STEP: usize = 768;

fn weights(encoding: Encoding, segments: usize) -> Part {
    Part::whole(Packing { encoding, rows: 4096, columns: 8192, magnitudes: Magnitudes::TYPICAL, segments })
}

fn matmul(encoding: Encoding, dtype: DType, segments: usize) -> Matmul {
    Matmul::plain(weights(encoding, segments), 64, dtype)
}

/// A block's fused products, at one row with their norms and at many without.
fn fused(product: Matmul) -> Vec<Fused> {
    let function = |name| inspect::layers(DType::BF16).functions.iter().copied().find(|own| own.name == name);
    let rope = function("rope_halves").map(|function| Rope { function, width: 128 });
    let (norm, cache) = (function("head_norm"), Some(Cache::default()));
    let heads = Epilogue::Heads(Heads { size: 128, queries: 16, keys: 8, values: 8, norm, rope, cache });
    let epilogues = [Some(heads), function("silu_gate").map(Epilogue::Gate), Some(Epilogue::Residual)];
    let at = |rows, norm| {
        epilogues
            .map(|epilogue| Fused { matmul: Matmul { rows, ..product }, fusion: Fusion { norm, epilogue } })
    };
    [at(1, function("rms_norm")), at(64, None)].concat()
}

/// Programs, each with the words that name it in a failure.
#[derive(Default)]
struct List {
    programs: Vec<(String, Source)>,
    seen: HashSet<Source>,
}

impl List {
    /// Adds the programs of every `step`th kernel that accepts a problem, from another start for each problem.
    fn add<P: Problem>(&mut self, backend: &dyn Backend, problems: impl IntoIterator<Item = P>, step: usize) {
        for (index, problem) in problems.into_iter().enumerate() {
            let accepting = P::kernels(backend).iter().filter(|kernel| kernel.cost(&problem).is_ok());
            for kernel in accepting.skip(index % step).step_by(step) {
                let new =
                    kernel.sources(&problem).into_iter().filter(|source| self.seen.insert(source.clone()));
                self.programs
                    .extend(new.map(|source| (format!("{} for {problem:?}", kernel.name()), source)));
            }
        }
    }
}

/// A share of the kernels with each problem. A `step` of 32 takes all with the usual ones, and one in 96 with other formats.
/// `whole_attention` adds every attention kernel, whatever the step.
fn programs(backend: &dyn Backend, step: usize, whole_attention: bool) -> Result<Vec<(String, Source)>> {
    let (mut list, usual) = (List::default(), Encoding::new(Format::affine(4, 64)?, DType::BF16));
    // Of what the usual sample has whole, a thinner one takes one in this many.
    let thinning = step.div_ceil(USUAL_STEP);
    // The many tiles of a matmul are one source.
    let tiles = step.div_ceil(if backend.matmul_kernels().len() > 64 { 32 } else { 256 }) | 1;
    list.add(backend, [matmul(usual, DType::BF16, 2)], tiles);
    list.add(backend, [matmul(usual, DType::F32, 2)], thinning);
    // The size of a matrix decides how many blocks share a multiprocessor, and so their registers.
    let sized = [(14336, 1), (28672, 1), (8192, 2), (3072, 4), (512, 8)].map(|(rows, segments)| {
        let weights = Part::whole(Packing { rows, columns: 4096, ..weights(usual, segments).packing });
        Matmul { weights, ..matmul(usual, DType::BF16, segments) }
    });
    list.add(backend, sized, step.div_ceil(8));
    let routed = [1, 2].map(|segments| Matmul { experts: Some(8), ..matmul(usual, DType::BF16, segments) });
    list.add(backend, routed, step.div_ceil(8));
    list.add(backend, [Matmul { separate: true, ..matmul(usual, DType::BF16, 2) }], step.div_ceil(8));
    list.add(backend, fused(matmul(usual, DType::BF16, 2)), step.div_ceil(32) | 1);
    // Bands take only narrow codes and few rows. On this small GPU they are as wide as they get.
    let narrow =
        Matmul { rows: 16, ..matmul(Encoding::new(Format::affine(2, 128)?, DType::F16), DType::F16, 2) };
    let bands = backend.matmul_kernels().iter().filter(|kernel| kernel.name().starts_with("band-m16"));
    for kernel in bands.step_by(thinning.min(3)) {
        list.programs.push((format!("{} for {narrow:?}", kernel.name()), kernel.sources(&narrow).remove(0)));
    }
    // Other containers decode as planes do.
    let decoded = Encoding::all().into_iter().filter(|encoding| encoding.container != Container::ByColumns);
    let others = decoded.flat_map(|encoding| FLOATS.map(|dtype| (encoding, dtype)));
    let others = others.enumerate().map(|(i, (encoding, dtype))| matmul(encoding, dtype, 1 << (i / 3 % 4)));
    list.add(backend, others, 3 * step);

    let base = |dtype, size| Attention {
        queries: 16,
        keys: 1024,
        mask: Mask::Causal,
        ..Attention::plain(dtype, 24, 4, size)
    };
    let usual = base(DType::BF16, 128);
    let quantized = |problem: Attention, bits, group| {
        Ok(Attention {
            cache: Cache { format: Some(CacheFormat::Affine(Format::affine(bits, group)?)), ..problem.cache },
            ..problem
        })
    };
    if whole_attention {
        list.add(backend, [usual, base(DType::F32, 128)], 1);
    }
    // A prompt beside single tokens has a persistent walk.
    let mixed = Attention { batch: 64, queries: 1087, tokens: Some(1087), ..usual };
    let planned = Choice::cheapest(backend.attention_kernels(), mixed)?.sources();
    list.programs.push((format!("the walk for {mixed:?}"), planned[0].clone()));
    let masks = [Mask::Causal, Mask::Boolean, Mask::Additive, Mask::Tree];
    let masked = masks.map(|mask| Attention { mask, tokens: (mask == Mask::Tree).then_some(16), ..usual });
    list.add(backend, masked, step.div_ceil(64).min(masks.len()));
    let mut attention = [64, 80, 256].map(|size| base(DType::F16, size)).to_vec();
    attention.extend([base(DType::F32, 128), Attention { capped: true, ..usual }]);
    let fp8 = Attention { cache: Cache { format: Some(CacheFormat::Fp8), ..usual.cache }, ..usual };
    attention.extend([quantized(usual, 8, 64)?, quantized(usual, 4, 32)?, fp8]);
    list.add(backend, attention, step.div_ceil(32));
    let mut others = Vec::new();
    for (dtype, size) in FLOATS.into_iter().flat_map(|dtype| [64, 128, 256, 576].map(|size| (dtype, size))) {
        for (mask, capped) in masks.into_iter().flat_map(|mask| [(mask, false), (mask, true)]) {
            let problem = Attention { mask, capped, ..base(dtype, size) };
            others.extend([problem, quantized(problem, 8, 32)?]);
        }
    }
    for problem in &others {
        Choice::cheapest(backend.attention_kernels(), *problem)?;
        Choice::cheapest(backend.attention_kernels(), Attention { tokens: Some(64), batch: 8, ..*problem })?;
    }
    list.add(backend, others, step);
    list.add(backend, FLOATS.map(inspect::layers).into_iter().rev().step_by(thinning), 1);
    let lookup = |encoding: Encoding| Lookup { weights: weights(encoding, 1), dtype: encoding.dtype() };
    list.add(backend, Encoding::all().into_iter().step_by(7 * thinning).map(lookup), 1);
    let dtype = DType::BF16;
    list.add(backend, [Convolution { dtype, taps: 4, silu: true }], 1);
    let delta =
        DeltaRule { dtype, key_heads: 16, value_heads: 48, key_size: 128, value_size: 128, tiled: false };
    list.add(backend, [delta], 1);
    list.add(backend, [Hadamard { dtype, block: 1024, inverse: false }], 1);
    list.programs.push(("the conversions of weights".into(), flatmul_cuda::weights::source()));
    list.programs.push(("the gather of act-order".into(), flatmul_cuda::gemm::gather::source()));
    Ok(list.programs)
}

/// The assembler's remarks that a kernel spills, uses local memory, or has had its `wgmma` serialized.
pub fn slowness(compiled: &Compiled) -> Vec<String> {
    let of_assembler = compiled.log.lines().filter(|line| line.starts_with("ptxas"));
    let remarks = of_assembler.filter(|line| line.contains("warning") || line.contains("Performance Loss"));
    remarks.map(String::from).collect()
}

/// What the compiler, or else `judge`, has to say against any program of the sample.
pub fn complaints(
    compiler: &Compiler,
    backend: &dyn Backend,
    whole_attention: bool,
    judge: impl Fn(&Compiled) -> anyhow::Result<Vec<String>> + Sync,
) -> anyhow::Result<Vec<String>> {
    let step = std::env::var("FLATMUL_COMPILE_STEP").map_or(Ok(USUAL_STEP), |step| step.parse())?;
    let complaints = Mutex::new(Vec::new());
    in_parallel(&programs(backend, step, whole_attention)?, |(name, source)| {
        let found = compiler.inspect(source).map_err(Into::into).and_then(|compiled| judge(&compiled));
        let found = found.unwrap_or_else(|error| vec![error.to_string()]);
        complaints.lock().unwrap().extend(found.iter().map(|complaint| format!("{name}: {complaint}")));
        Ok(())
    })?;
    Ok(complaints.into_inner().unwrap())
}
