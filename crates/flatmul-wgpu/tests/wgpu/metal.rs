//! The kernels in the Metal Shading Language, as naga writes them for a description of an Apple GPU.

use std::collections::HashSet;
use std::path::Path;

use flatmul_core::backend::{Backend, Source};
use flatmul_core::dtype::FLOATS;
use flatmul_core::options::PRECISIONS;
use flatmul_core::planner::Choice;
use flatmul_core::problem::{Attention, Cache, Layers, Lookup, Matmul, Problem};
use flatmul_core::{DType, Encoding, Format};
use flatmul_wgpu::{Hardware, Matrices, described, msl};

use crate::Outcome;
use crate::planner::{nvidia, product, usual};

/// Set `FLATMUL_UPDATE_SNAPSHOTS` to write them anew.
pub fn sources_match_their_snapshots() -> Outcome {
    fn first<P: Problem>(backend: &dyn Backend, problem: P) -> flatmul::Result<String> {
        msl(&Choice::cheapest(P::kernels(backend), problem)?.kernel().sources(&problem)[0])
    }
    let backend = &*described(Hardware::apple());
    for (name, text) in [
        ("product", first(backend, product(backend, usual(), [1, 4096, 4096]))?),
        ("attend", first(backend, Attention::plain(DType::BF16, 24, 4, 128))?),
        ("norm", first(backend, Layers { dtype: DType::BF16 })?),
    ] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/snapshots/{name}.metal"));
        if std::env::var_os("FLATMUL_UPDATE_SNAPSHOTS").is_some() {
            std::fs::write(&path, &text)?;
        }
        let same = std::fs::read_to_string(&path)?.lines().eq(text.lines());
        assert!(same, "{} is out of date; FLATMUL_UPDATE_SNAPSHOTS=1 writes it anew", path.display());
    }
    Ok(())
}

/// Of every kernel that accepts the problem.
fn all<P: Problem>(backend: &dyn Backend, problem: P) -> Vec<Source> {
    let kernels = P::kernels(backend).iter().filter(|kernel| kernel.cost(&problem).is_ok());
    kernels.flat_map(|kernel| kernel.sources(&problem)).collect()
}

/// Metal has no such matrices, but translating a program validates it.
pub fn programs_for_matrices_of_16_are_valid() -> Outcome {
    let scalars = Some(Matrices { vectors: false, ..nvidia().matrices.unwrap() });
    let backend = &*described(Hardware { matrices: scalars, ..nvidia() });
    let attention = all(backend, Attention::plain(DType::BF16, 24, 4, 128));
    let sources = [all(backend, product(backend, usual(), [1, 512, 512])), attention].concat();
    let texts = sources.iter().map(msl).collect::<Result<Vec<_>, _>>()?;
    assert_eq!(texts.iter().filter(|text| text.contains("half16x16")).count(), 11);
    Ok(())
}

/// Every kernel, with and without optional features. Formats take the precisions in turn, and each value of each of
/// their properties occurs.
pub fn every_kernel_translates() -> Outcome {
    let (mut sources, [apple, plain]) =
        (HashSet::new(), [Hardware::apple(), Hardware::apple().plain()].map(described));
    let (apple, mut seen) = (&*apple, HashSet::new());
    for backend in [apple, &*plain] {
        sources.extend(all(backend, Matmul { experts: Some(4), ..product(backend, usual(), [1, 512, 512]) }));
        sources.extend(all(backend, Layers { dtype: DType::BF16 }));
        for (dtype, bits) in FLOATS.into_iter().zip([8, 4, 0]) {
            let cache = Cache { format: Format::affine(bits, 32).ok(), ..Cache::default() };
            sources.extend(all(backend, Attention { cache, ..Attention::plain(dtype, 4, 1, 64) }));
        }
    }
    let novel = Encoding::all().into_iter().filter(|own| {
        let properties = [
            format!("{:?}", (own.code, own.offset)),
            format!("{:?}", (own.scale, own.across())),
            own.group.to_string(),
        ];
        properties.map(|property| seen.insert(property)).contains(&true)
    });
    for (encoding, &precision) in novel.zip(PRECISIONS.iter().cycle()) {
        let problem = Matmul { precision, ..product(apple, encoding, [1, 512, 512]) };
        sources.extend(Choice::cheapest(apple.matmul_kernels(), problem)?.kernel().sources(&problem));
        sources.extend(all(apple, Lookup { weights: problem.weights, dtype: DType::F32 }));
    }
    let texts = sources.iter().map(msl).collect::<Result<Vec<_>, _>>()?;
    assert!(texts.iter().all(|text| text.contains("kernel void")));
    assert!(texts.iter().filter(|text| text.contains("simdgroup_multiply_accumulate")).count() > 20);
    Ok(())
}
