//! The suites `attention-edges`, `attention-queries` and `attention-masks`.

mod append;
mod hidden;
mod indices;
mod packed;
mod packing;
pub mod runs;
pub mod scene;
mod storage;

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::Result;
use flatmul::{DType, Format, Mask, Precision};
use flatmul_core::dtype::FLOATS;
use flatmul_core::options::PRECISIONS;
use flatmul_core::problem::{Attention, AttentionEdges, Cache, CacheFormat, Problem};

use self::runs::{RunConfig, Runs, bounded};
use self::scene::{ORIGINS, Scores, Twists};
use self::storage::Storage;
use super::Depth;
use super::cases::{Cases, sources_of, with_witness};
use super::cover::{Cover, Levels, Pick};
use super::guarded::{Operands, Spacing};

// The factors that may specialise a program, each with its usual value first.
const SIZES: [[usize; 2]; 9] =
    [[128, 128], [64, 64], [80, 80], [96, 96], [256, 256], [192, 128], [64, 160], [33, 7], [576, 512]];
const MASKS: [Mask; 5] = [Mask::Causal, Mask::None, Mask::Boolean, Mask::Additive, Mask::Tree];
const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const LEVELS: [Precision; 3] = [Precision::High, Precision::Exact, Precision::Fast];
static FORMATS: LazyLock<[Option<CacheFormat>; 5]> =
    LazyLock::new(|| [None, affine(8, 64), affine(4, 32), affine(4, 128), Some(CacheFormat::Fp8)]);

/// There is no format of 0 bits, so that gives a cache of floats.
fn affine(bits: u32, group: usize) -> Option<CacheFormat> {
    Format::affine(bits, group).ok().map(CacheFormat::Affine)
}

/// Causal attention of one sequence at the default precision.
pub fn causal(
    dtype: DType,
    [heads, kv_heads]: [usize; 2],
    size: usize,
    queries: usize,
    keys: usize,
) -> Attention {
    Attention { queries, keys, mask: Mask::Causal, ..Attention::plain(dtype, heads, kv_heads, size) }
}

fn variant(levels: &[usize]) -> Attention {
    let [head_size, value_size] = SIZES[levels[0]];
    let cache = Cache { format: FORMATS[levels[4]], ..Cache::default() };
    let base = causal(DTYPES[levels[2]], [1, 1], head_size, 1, 1024);
    Attention {
        value_size,
        mask: MASKS[levels[1]],
        precision: LEVELS[levels[3]],
        cache,
        capped: levels[5] == 1,
        ..base
    }
}

/// How many values there are of the queries, the keys, the batch and KV heads, the head ratio, the window; the
/// scores, the sinks, raggedness, the origin, the mask's shape; the spacing, the storage and the settled keys.
const FREE: [usize; 13] = [5, 13, 3, 4, 5, 4, 2, 2, 3, 6, 4, 8, 3];

fn edge_case(
    base: Attention,
    edges: AttentionEdges,
    free: &[usize],
    small: bool,
) -> Option<(Attention, Twists)> {
    let (AttentionEdges { rows, block, run, partitions }, ratio) = (edges, [6, 1, 3, 8][free[3]]);
    let (tile, deal) = ((rows / ratio).max(1), run * partitions);
    let queries = [1, tile - 1, tile, tile + 1, 2 * tile + tile / 2 + 2][free[0]];
    let near = [0, 1, queries / 2, block - 1, block, block + 1, run - 1, run, run + 1, 2 * run + block + 3];
    let far = [deal / 2 - 3, deal + 1, 2 * deal + run + block + 5];
    let keys = near.get(free[1]).copied().unwrap_or(far[free[1] % far.len()]);
    let [batch, kv_heads] = [[1, 1], [1, 2], [3, 2]][free[2]];
    let window = [None, None, Some(1), Some(3), Some(run + 9)][free[4]];
    let problem = Attention { batch, queries, keys, kv_heads, heads: kv_heads * ratio, window, ..base };
    let twists = Twists {
        scores: Scores::ALL[free[5]],
        sinks: free[6] == 1,
        uneven: false,
        ragged: free[7] == 1,
        mix: &[],
        origin: ORIGINS[free[8]],
        broadcast: [0b0000, 0b0011, 0b0110, 0b0101, 0b0111, 0b1000]
            .map(|axes| [0, 1, 2, 3].map(|axis| axes >> axis & 1 == 1))[free[9]],
        parents: &[],
    };
    // An emulated device gets the long cases with little else, and no large ones.
    let work = batch * problem.heads * queries * keys * (base.head_size + base.value_size);
    let cheap = match free[1] < near.len() {
        true => !small || work < 1 << 24,
        false => batch == 1 && (!small || (kv_heads * queries == 1 && base.head_size <= 128)),
    };
    let sound = twists.scores != Scores::Pointed || (base.head_size >= Scores::POINTED_HEAD && !base.capped);
    (queries > 0 && cheap && sound && bounded(problem).validate().is_ok()).then_some((problem, twists))
}

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    add_edges(cases);
    add_queries(cases);
    add_masks(cases);
    indices::add(cases);
    append::add(cases)
}

/// A query's bits alone, in a block and in a prompt, in each storage.
fn add_queries(cases: &mut Cases<'_>) {
    let light = cases.depth == Depth::Light;
    let (length, middle) = match cases.depth {
        Depth::Light => (80, 50),
        Depth::Thorough => (420, 250),
        _ => (2048, 1000),
    };
    let parts = [
        middle..middle + 1,
        middle - 7..middle + 9,
        0..1,
        length - 17..length,
        length - 1..length,
        3..67,
        9..18,
    ];
    let mut list = Vec::new();
    for (index, (dtype, precision)) in FLOATS.into_iter().flat_map(|d| PRECISIONS.map(|p| (d, p))).enumerate()
    {
        for (shape, (heads, size)) in [([3, 1], 64), ([2, 2], 128)].into_iter().enumerate() {
            let usual = (dtype, precision) == (DType::BF16, Precision::High);
            if usual || cases.depth == Depth::Full || (!light && shape == index % 2) {
                list.push((Attention { precision, ..causal(dtype, heads, size, length, length) }, false));
            }
        }
    }
    let base = causal(DType::BF16, [2, 1], 64, length, length);
    for (mask, bits) in
        MASKS[..4].iter().flat_map(|&mask| [(mask, 0), (mask, 8), (mask, 4)]).filter(|_| !light)
    {
        let cache = Cache { format: affine(bits, 64), ..base.cache };
        let window = Some(300).filter(|_| mask == Mask::Causal);
        list.push((
            Attention { mask, cache, window, keys: if window.is_some() { length } else { 300 }, ..base },
            bits != 4,
        ));
    }
    for (problem, sinks) in list {
        let title = ["attention-queries", "alone, in a block and in a prompt"];
        add_planned(cases, title, problem, Twists { sinks, ..Twists::default() }, &parts);
    }
}

/// The shapes of a verify step, crossed.
fn add_masks(cases: &mut Cases<'_>) {
    let kinds = [
        (Mask::None, false),
        (Mask::Causal, false),
        (Mask::Additive, false),
        (Mask::Boolean, false),
        (Mask::Causal, true),
    ];
    let light = cases.depth == Depth::Light;
    for (size, dtype) in
        [128, 256].into_iter().flat_map(|size| FLOATS.map(|dtype| (size, dtype))).filter(|_| !light)
    {
        for (keys, (mask, sinks)) in
            [128, 1000, 4096].into_iter().flat_map(|keys| kinds.map(|kind| (keys, kind)))
        {
            let problem = Attention { mask, ..causal(dtype, [2, 1], size, 64, keys) };
            let twists = Twists { sinks, ..Twists::default() };
            add_planned(
                cases,
                ["attention-masks", "1 to 64 queries"],
                problem,
                twists,
                &[63..64, 55..64, 48..64, 47..64],
            );
        }
    }
}

/// Adds a case that runs a whole scene, and then some of its queries, through the planner.
pub fn add_planned(
    cases: &mut Cases<'_>,
    [suite, title]: [&str; 2],
    problem: Attention,
    twists: Twists,
    parts: &[Range<usize>],
) {
    if cases.wants(suite, suite) {
        let (device, parts, sources) =
            (cases.device, parts.to_vec(), cases.planned_sources(bounded(problem)));
        let run = move || Runs::new(problem, twists)?.run_planned(device, &parts);
        cases.add(suite, None, format!("{title}: {problem}"), sources, run);
    }
}

/// Each kernel at sizes around its tile and its deal, against the reference and against another kernel's bits.
fn add_edges(cases: &mut Cases<'_>) {
    let (device, kernels, small) = (cases.device, cases.kernels::<Attention>(), cases.depth.is_small());
    let counts = [SIZES.len(), MASKS.len(), DTYPES.len(), LEVELS.len(), FORMATS.len(), 2];
    let digits = |index: usize| {
        (0..counts.len()).map(move |f| index / counts[..f].iter().product::<usize>() % counts[f])
    };
    let variants: Vec<Levels> = (0..counts.iter().product()).map(|index| digits(index).collect()).collect();
    let probe = |pick: Pick| {
        Some(variant(&variants[pick.variant]))
            .filter(|p| p.validate().is_ok() && kernels[pick.kernel].cost(p).is_ok())
    };
    let (names, accepts) =
        (Vec::from_iter(kernels.iter().map(|kernel| kernel.name())), |pick| probe(pick).is_some());
    // A cache's format, at each pair of head sizes.
    let format = |variant: usize| (variants[variant][0], variants[variant][4]);
    let cover =
        Cover::new(kernels.len(), &variants, cases.depth, accepts).with_every_format(&names, format, accepts);
    hidden::add(cases, &cover, probe);
    packed::add(cases, &cover.picks, probe);
    let list = cover.cases(&FREE, [8, (100 * kernels.len()).clamp(450, 950)], |pick, free| {
        let (kernel, base) = (kernels[pick.kernel], probe(pick)?);
        let (problem, twists) = edge_case(base, kernel.edges(&base), free, small)?;
        let (operands, storage) =
            (Operands { device, spacing: Spacing::ALL[free[10]] }, Storage::ALL[free[11]]);
        let config = RunConfig { operands, kernel: Some(kernel), storage, settled: free[12] };
        kernel.cost(&bounded(problem)).is_ok().then_some((problem, twists, config))
    });
    for (number, (pick, (problem, twists, config))) in list.into_iter().enumerate() {
        let used = with_witness(&kernels, pick.kernel, &bounded(problem));
        let (name, sources) = (used[0].name(), sources_of(&used, &bounded(problem)));
        cases.add("attention-edges", Some(name), format!("{problem}, {twists:?}"), sources, move || {
            let (mut runs, middle) = (Runs::new(problem, twists)?, problem.queries / 2);
            runs.run(config, &runs.scene.whole())?;
            runs.run(RunConfig::number(device, config.kernel, number), &runs.scene.last(middle..middle + 1))?;
            let mut witnesses = used[1..].iter();
            witnesses.try_for_each(|&kernel| {
                runs.run(RunConfig::number(device, Some(kernel), number / 2), &runs.scene.whole())
            })
        });
    }
}
