//! The suites `matmul-edges`, `matmul-kernels`, `matmul-rows` and `matmul-formats`.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use flatmul::{DType, Device};
use flatmul_core::Encoding;
use flatmul_core::backend::{Backend, Kernel};
use flatmul_core::dtype::FLOATS;
use flatmul_core::format::Container;
use flatmul_core::options::PRECISIONS;
use flatmul_core::packing::{Magnitudes, Part};
use flatmul_core::problem::{Matmul, MatmulEdges};
use flatmul_core::random::Random;
use rayon::prelude::*;

use super::Depth;
use super::cases::{Cases, sources_of, with_witness};
use super::cover::{Cover, Levels, Pick, level};
use super::guarded::Spacing;
use super::product::{Inputs, Product, Setup, Variant, typical_encodings};
use crate::data::Scales;

/// The counts of segments to try: only the back end's own, if it never cuts K.
pub fn segment_counts(backend: &dyn Backend) -> Vec<Option<usize>> {
    let shapes = [(64, 65_536), (1024, 16_384), (4096, 4096)];
    match shapes.iter().any(|&(n, k)| backend.segments(Variant::usual().encoding, n, k) > 1) {
        true => [4, 1, 2, 8].map(Some).to_vec(),
        false => vec![None],
    }
}

/// Every variant, or short of a full run a seeded sample to pick from. The first is the usual one with an f32 output, which shows every bit of a sum.
struct Variants {
    list: Vec<Variant>,
    levels: Vec<Levels>,
    /// The range of a sample of weights, by which kernels are asked before a case's own weights exist.
    magnitudes: HashMap<(Encoding, Scales), Magnitudes>,
}

impl Variants {
    fn new(backend: &dyn Backend, depth: Depth) -> Result<Self> {
        let (mut random, one_in) = (Random::new(3), [8, 3, 3, 1][depth as usize]);
        let (counts, mut magnitudes) = (segment_counts(backend), HashMap::new());
        let mut list = vec![Variant { segments: counts[0], output: DType::F32, ..Variant::usual() }];
        // Kernels cannot tell weights that were stored by columns from the usual ones.
        let encodings =
            Encoding::all().into_iter().filter(|encoding| encoding.container != Container::ByColumns);
        for (encoding, scales) in encodings.flat_map(|e| Scales::ALL.map(|s| (e, s))) {
            let base = Variant { encoding, scales, ..Variant::usual() };
            magnitudes.insert((encoding, scales), Setup::new(base, 9, 512).magnitudes()?);
            // In f16, the product of huge or tiny weights is all infinities or zeros.
            let outputs =
                FLOATS.into_iter().filter(|&output| output != DType::F16 || scales == Scales::Typical);
            for (output, dtype) in outputs.flat_map(|output| FLOATS.map(|dtype| (output, dtype))) {
                for (&segments, precision) in counts.iter().flat_map(|count| PRECISIONS.map(|p| (count, p))) {
                    let variant = Variant { dtype, output, precision, segments, ..base };
                    let kept = random.below(one_in) == 0 || base == Variant::usual();
                    list.extend((kept && variant != list[0]).then_some(variant));
                }
            }
        }
        let mut known = <(Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>)>::default();
        let levels = list.iter().map(|variant| {
            vec![
                level(&mut known.0, (variant.encoding.code, variant.encoding.offset)),
                level(&mut known.1, variant.encoding.group),
                level(&mut known.2, variant.encoding.scale),
                level(&mut known.3, variant.dtype),
                level(&mut known.4, variant.output),
                level(&mut known.5, variant.precision),
                level(&mut known.6, variant.scales),
                level(&mut known.7, variant.segments),
                level(&mut known.8, variant.encoding.container == Container::Transposed),
            ]
        });
        Ok(Self { levels: levels.collect(), list, magnitudes })
    }

    fn problem(&self, backend: &dyn Backend, setup: &Setup, rows: usize) -> Matmul {
        setup.problem(backend, rows, self.magnitudes[&(setup.variant.encoding, setup.variant.scales)])
    }

    /// A problem of this variant that the kernel accepts, if it accepts a small or a large one.
    fn probe(&self, backend: &dyn Backend, kernel: &dyn Kernel<Matmul>, variant: usize) -> Option<Matmul> {
        let problem = |(m, n)| self.problem(backend, &Setup::new(self.list[variant], n, 8192), m);
        [(1, 256), (256, 4096)].into_iter().map(problem).find(|problem| kernel.cost(problem).is_ok())
    }
}

/// Adds the suites. Returns each kernel with the variant in which it is most used.
pub fn add<'d>(cases: &mut Cases<'d>) -> Result<Vec<(&'d dyn Kernel<Matmul>, Variant)>> {
    let (backend, kernels) = (cases.backend, cases.kernels::<Matmul>());
    let suites = ["matmul-edges", "matmul-kernels", "matmul-rows", "matmul-formats", "stress"];
    if !suites.iter().any(|suite| kernels.iter().any(|kernel| cases.wants(suite, &kernel.name()))) {
        return Ok(Vec::new());
    }
    let variants = Variants::new(backend, cases.depth)?;
    let accepts = |pick: Pick| variants.probe(backend, kernels[pick.kernel], pick.variant).is_some();
    let (names, format) = (Vec::from_iter(kernels.iter().map(|kernel| kernel.name())), |variant: usize| {
        variants.list[variant].encoding
    });
    let cover = Cover::new(kernels.len(), &variants.levels, cases.depth, accepts)
        .with_every_format(&names, format, accepts);
    add_edges(cases, &variants, &cover)?;
    add_kernels(cases, &variants, &cover)?;
    add_rows(cases, &variants)?;
    add_formats(cases)?;
    add_rows_under_each(cases, &variants, &cover)?;
    Ok(cover.homes.iter().map(|home| (kernels[home.kernel], variants.list[home.variant])).collect())
}

/// How many values M, N, K, the siblings, the bias, the layout and the inputs have.
const FREE: [usize; 7] = [6, 6, 7, 3, 4, 3, 3];

/// The case with these values of the free factors, around one kernel's tile.
fn edge_case(
    variant: Variant,
    edges: MatmulEdges,
    free: &[usize],
    depth: Depth,
) -> Option<(Setup, usize, Spacing)> {
    let MatmulEdges { m, n, k } = edges;
    let (step, light, small) = (variant.encoding.steps()[1], depth == Depth::Light, depth.is_small());
    let tile = k.next_multiple_of(step) * variant.segments.unwrap_or(1);
    // Enough tiles in each segment to go twice round a ring of eight stages, or once on an emulated device.
    let long = (tile * if small { 9 } else { 19 }).min(if small { 4096 } else { 20_480 }).max(2 * tile);
    let m = [1, m - 1, m, m + 1, 2 * m, 2 * m + m / 2 + 1][free[0]];
    let k = [step, tile - step, tile, tile + step, 3 * tile + step.max(8), long, long + step][free[2]];
    let around = [[0, 0], [n / 2 + 3, 5], [n, n + 1]][free[3]];
    let n = [1, n - 1, n, n + 1, 2 * n + n / 2 + 3, if small { 2 * n } else { 5 * n }][free[1]];
    let inputs = [Inputs::Normal, Inputs::Exact, Inputs::Extreme][free[6]];
    let sound = match inputs {
        Inputs::Exact => true,
        // A sum of few terms can be small beside the step of an integer scale, so no relative bound holds.
        _ if k < 32 => false,
        // A light run may have one such case only, and f16 could not show it a lost exponent range.
        Inputs::Extreme => variant.scales == Scales::Typical && !(light && variant.dtype == DType::F16),
        _ => true,
    };
    let setup =
        Setup { bias: FLOATS.get(free[4]).copied(), inputs, ..Setup::new(variant, n, k).between(around) };
    (sound && m * n * k > 0).then_some((setup, m, Spacing::ROWS[free[5]]))
}

/// Each kernel at sizes around its tile, against the reference and against another kernel's bits.
fn add_edges(cases: &mut Cases<'_>, variants: &Variants, cover: &Cover<'_>) -> Result<()> {
    const SUITE: &str = "matmul-edges";
    let (device, backend, depth, kernels) =
        (cases.device, cases.backend, cases.depth, cases.kernels::<Matmul>());
    let mut list = cover.cases(&FREE, [3, (100 * kernels.len()).clamp(2000, 4000)], |pick, free| {
        let kernel = kernels[pick.kernel];
        let edges = kernel.edges(&variants.probe(backend, kernel, pick.variant)?);
        edge_case(variants.list[pick.variant], edges, free, depth)
            .filter(|(setup, m, _)| kernel.cost(&variants.problem(backend, setup, *m)).is_ok())
    });
    list.retain(|(pick, _)| cases.wants(SUITE, &kernels[pick.kernel].name()));
    let magnitudes =
        list.par_iter().map(|(_, (setup, ..))| setup.magnitudes()).collect::<Result<Vec<_>>>()?;
    let mut apart = HashMap::new();
    for ((pick, (setup, m, spacing)), magnitudes) in list.into_iter().zip(magnitudes) {
        let (kernel, problem) = (kernels[pick.kernel], setup.problem(backend, m, magnitudes));
        if kernel.cost(&problem).is_err() {
            continue;
        }
        // Separate outputs take a program of their own, so each kernel has them in one variant.
        let separate =
            setup.around[0] % 2 == 1 && *apart.entry(pick.kernel).or_insert(pick.variant) == pick.variant;
        let fused = Matmul { weights: Part::whole(problem.weights.packing), separate, ..problem };
        let fused = (fused != problem && kernel.cost(&fused).is_ok()).then_some(fused);
        let used = with_witness(&kernels, pick.kernel, &problem);
        let sources =
            [sources_of(&used, &problem), fused.map_or(Vec::new(), |p| kernel.sources(&p))].concat();
        cases.add(SUITE, Some(kernel.name()), format!("M={m} {setup}"), sources, move || {
            let mut product = Product::new(device, setup)?;
            let plan = product.plan(m, Some(kernel))?;
            product.run(&plan, m, spacing)?;
            if m > 1 {
                product.run(&plan, m / 3 + 1, spacing.next())?;
            }
            if fused.is_some() {
                product.run(&product.plan_fused(m, separate, Some(kernel))?, m, spacing)?;
            }
            used[1..].iter().try_for_each(|&other| product.run(&product.plan(m, Some(other))?, m, spacing))
        });
    }
    Ok(())
}

/// A product that several cases share. The first to run makes it, and the last frees it.
#[derive(Clone)]
pub struct Shared(Setup, Arc<Mutex<Option<Product>>>);

impl Shared {
    pub fn new(setup: Setup) -> Self {
        Self(setup, Arc::default())
    }

    pub fn with(self, device: &Device, body: impl FnOnce(&mut Product) -> Result<()>) -> Result<()> {
        match &mut *self.1.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(product) => body(product),
            empty => body(empty.insert(Product::new(device, self.0)?)),
        }
    }
}

/// One problem for each variant, under all the kernels that are compiled for that variant anyway.
fn add_kernels(cases: &mut Cases<'_>, variants: &Variants, cover: &Cover<'_>) -> Result<()> {
    let (device, backend, kernels) = (cases.device, cases.backend, cases.kernels::<Matmul>());
    let small = cases.depth.is_small();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    cover.picks.iter().for_each(|pick| groups.entry(pick.variant).or_default().push(pick.kernel));
    let setup = |variant: usize| {
        let variant = variants.list[variant];
        Setup::new(variant, if small { 40 } else { 139 }, 128 * (1 + 4 * variant.segments.unwrap_or(1)))
    };
    let magnitudes = groups.par_iter().map(|(&v, _)| setup(v).magnitudes()).collect::<Result<Vec<_>>>()?;
    for ((variant, picked), magnitudes) in groups.into_iter().zip(magnitudes) {
        let (setup, shared) = (setup(variant), Shared::new(setup(variant)));
        for (index, &kernel) in kernels.iter().enumerate() {
            let rows = if small { &[5, 1][..] } else { &[70, 33, 13, 5, 1] };
            let mut problems = rows.iter().map(|&m| setup.problem(backend, m, magnitudes));
            let Some(problem) = problems.find(|problem| kernel.cost(problem).is_ok()) else { continue };
            let (sources, shared, m) = (kernel.sources(&problem), shared.clone(), problem.rows);
            if picked.contains(&index) || sources.is_empty() {
                cases.add("matmul-kernels", Some(kernel.name()), setup, sources, move || {
                    shared.with(device, |product| {
                        product.run(&product.plan(m, Some(kernel))?, m, Spacing::Padded)
                    })
                });
            }
        }
    }
    Ok(())
}

/// Adds a case that runs each of `rows` through one plan of the planner's, and last through a fused one.
pub fn add_planned(
    cases: &mut Cases<'_>,
    suite: &str,
    title: &str,
    setup: Setup,
    rows: Vec<usize>,
) -> Result<()> {
    if !cases.wants(suite, suite) {
        return Ok(());
    }
    let (device, bound) = (cases.device, rows.iter().copied().max().unwrap_or(1));
    let sources = cases.planned_sources(setup.problem(cases.backend, bound, setup.magnitudes()?));
    cases.add(suite, None, format!("{title}: {setup}"), sources, move || {
        let mut product = Product::new(device, setup)?;
        let plan = product.plan(bound, None)?;
        rows.iter().try_for_each(|&m| product.run(&plan, m, Spacing::ROWS[m % 3]))?;
        match setup.around {
            [0, 0] => Ok(()),
            _ => {
                let plan = product.plan_fused(bound, bound < 20, None)?;
                product.run(&plan, bound.min(20), Spacing::Contiguous)
            }
        }
    });
    Ok(())
}

/// Every row count through the planner.
fn add_rows(cases: &mut Cases<'_>, variants: &Variants) -> Result<()> {
    let (rows, n, k): (Vec<_>, _, _) = match cases.depth {
        Depth::Light => (vec![1, 2, 8, 9, 17], 40, 256),
        Depth::Pairwise => ((1..=70).chain([512]).collect(), 328, 1408),
        Depth::Thorough => ((1..=70).chain([130]).collect(), 40, 1024),
        Depth::Full => ((1..=130).chain([255, 256, 257, 512, 1000, 4096]).collect(), 328, 1408),
    };
    // Only an f32 output shows every bit of a sum.
    let mut list = vec![Variant { output: DType::F32, ..Variant::usual() }];
    if cases.depth > Depth::Light {
        list.extend(FLOATS.map(|dtype| Variant::affine(4, 64, dtype)));
        let revealing = |pick: Pick| {
            let variant = variants.list[pick.variant];
            (variant.output, variant.scales) == (DType::F32, Scales::Typical)
                && variant.segments == variants.list[0].segments
        };
        let depth = if cases.depth == Depth::Full { Depth::Pairwise } else { Depth::Light };
        let picks = Cover::new(1, &variants.levels, depth, revealing).picks;
        list.extend(picks.iter().map(|pick| Variant { segments: None, ..variants.list[pick.variant] }));
    }
    for (index, variant) in list.into_iter().enumerate() {
        let setup = Setup::new(variant, n, k).between([[21, 64], [0, 0]][index % 2]);
        add_planned(cases, "matmul-rows", "every M", setup, rows.clone())?;
    }
    Ok(())
}

/// Every format in every container, through the planner. The types of x take turns.
fn add_formats(cases: &mut Cases<'_>) -> Result<()> {
    if cases.depth == Depth::Light {
        return Ok(());
    }
    for (index, encoding) in typical_encodings().enumerate() {
        let dtype = [DType::BF16, DType::F16, DType::BF16, DType::F32, DType::BF16][index % 5];
        let setup = Setup::new(Variant::affine(4, 64, dtype).of(encoding), 150, 300).between([3, 0]);
        add_planned(cases, "matmul-formats", "a sibling, alone and fused", setup, vec![1, 7])?;
    }
    Ok(())
}

/// Every row count under each kernel. Kernels with one home share a product, and so must agree.
fn add_rows_under_each(cases: &mut Cases<'_>, variants: &Variants, cover: &Cover<'_>) -> Result<()> {
    if cases.depth == Depth::Light {
        return Ok(());
    }
    let (device, backend, kernels) = (cases.device, cases.backend, cases.kernels::<Matmul>());
    let (mut products, [n, k]) =
        (HashMap::new(), if cases.depth.is_small() { [40, 1152] } else { [200, 2176] });
    for home in &cover.homes {
        let (kernel, setup) = (kernels[home.kernel], Setup::new(variants.list[home.variant], n, k));
        let (shared, magnitudes) = match products.entry(home.variant) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert((Shared::new(setup), setup.magnitudes()?)),
        };
        let problem = |m| setup.problem(backend, m, *magnitudes);
        let Some(bound) = (1..=70).chain([512]).rfind(|&m| kernel.cost(&problem(m)).is_ok()) else {
            continue;
        };
        let (shared, sources) = (shared.clone(), kernel.sources(&problem(bound)));
        cases.add("matmul-rows", Some(kernel.name()), format!("every M: {setup}"), sources, move || {
            shared.with(device, |product| {
                let plan = product.plan(bound, Some(kernel))?;
                let mut rows = (1..bound.min(71)).chain([bound]);
                rows.try_for_each(|m| product.run(&plan, m, Spacing::ROWS[m % 3]))
            })
        });
    }
    Ok(())
}
