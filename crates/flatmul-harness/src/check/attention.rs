//! The suites `attention-edges` and `attention-queries`.

use std::ops::Range;

use flatmul::{DType, Mask, Precision};
use flatmul_core::dtype::FLOATS;
use flatmul_core::options::{PRECISIONS, default_precision};
use flatmul_core::problem::{Attention, AttentionEdges};

use super::Depth;
use super::cases::{Cases, sources_of, with_witness};
use super::cover::{Cover, Levels, Pick};
use super::guarded::{Operands, Spacing};
use super::scene::{Scene, Scores, bounded, run_planned};

// The factors that may specialise a program, each with its usual value first.
const SIZES: [[usize; 2]; 8] =
    [[128, 128], [64, 64], [80, 80], [96, 96], [256, 256], [192, 128], [64, 128], [33, 7]];
const RATIOS: [usize; 4] = [6, 1, 3, 8];
const MASKS: [Mask; 2] = [Mask::Causal, Mask::None];
const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const LEVELS: [Precision; 3] = [Precision::High, Precision::Exact, Precision::Fast];

/// Causal attention of one sequence at the default precision.
pub fn causal(
    dtype: DType,
    [heads, kv_heads]: [usize; 2],
    size: usize,
    queries: usize,
    keys: usize,
) -> Attention {
    let (mask, precision) = (Mask::Causal, default_precision(dtype));
    Attention {
        batch: 1,
        queries,
        keys,
        heads,
        kv_heads,
        head_size: size,
        value_size: size,
        mask,
        dtype,
        precision,
    }
}

fn variant(levels: &[usize], queries: usize, keys: usize) -> Attention {
    let [head_size, value_size] = SIZES[levels[0]];
    let base = causal(DTYPES[levels[3]], [RATIOS[levels[1]], 1], head_size, queries, keys);
    Attention { value_size, mask: MASKS[levels[2]], precision: LEVELS[levels[4]], ..base }
}

/// How many values the queries, the keys, the batch and KV heads, the layout, the scores and the settled keys have.
const FREE: [usize; 6] = [5, 12, 3, 4, 4, 3];

fn edge_case(
    base: Attention,
    edges: AttentionEdges,
    free: &[usize],
    light: bool,
) -> Option<(Attention, Scores)> {
    let AttentionEdges { rows, block, run, lanes } = edges;
    let (tile, deal) = ((rows / base.ratio()).max(1), run * lanes);
    let queries = [1, tile - 1, tile, tile + 1, 2 * tile + tile / 2 + 2][free[0]];
    let near = [0, 1, queries / 2, block - 1, block, block + 1, run - 1, run, run + 1, 2 * run + block + 3];
    let keys = near.get(free[1]).copied().unwrap_or([deal + 1, deal + run + block + 5][free[1] % 2]);
    let [batch, kv_heads] = [[1, 1], [1, 2], [3, 2]][free[2]];
    let (problem, scores) = (
        Attention { batch, queries, keys, kv_heads, heads: kv_heads * base.ratio(), ..base },
        Scores::ALL[free[4]],
    );
    let cheap = free[1] < near.len() || if light { batch * kv_heads * queries == 1 } else { batch == 1 };
    let sound = scores != Scores::Pointed || base.head_size >= Scores::POINTED_HEAD;
    (queries > 0 && cheap && sound).then_some((problem, scores))
}

pub fn add(cases: &mut Cases<'_>) {
    add_edges(cases);
    let light = cases.depth == Depth::Light;
    let (length, middle) = if light { (80, 50) } else { (2048, 1000) };
    let windows =
        [middle..middle + 1, middle - 7..middle + 9, 0..1, length - 17..length, length - 1..length, 3..67];
    for (index, (dtype, precision)) in FLOATS.into_iter().flat_map(|d| PRECISIONS.map(|p| (d, p))).enumerate()
    {
        let shapes = [([3, 1], 64), ([2, 2], 128)];
        for (shape, (heads, size)) in shapes.into_iter().enumerate() {
            let usual = (dtype, precision) == (DType::BF16, Precision::High);
            if usual || cases.depth == Depth::Full || (!light && shape == index % 2) {
                let problem = Attention { precision, ..causal(dtype, heads, size, length, length) };
                add_planned(
                    cases,
                    "attention-queries",
                    "alone, in a block and in a prompt",
                    problem,
                    &windows,
                );
            }
        }
    }
}

/// Adds a case that runs a whole scene, and then some of its queries, through the planner.
pub fn add_planned(
    cases: &mut Cases<'_>,
    suite: &str,
    title: &str,
    problem: Attention,
    windows: &[Range<usize>],
) {
    let (device, windows, sources) =
        (cases.device, windows.to_vec(), cases.planned_sources(bounded(problem)));
    cases.add(suite, None, format!("{title}: {problem}"), sources, move || {
        run_planned(device, &mut Scene::new(problem, Scores::Normal), &windows)
    });
}

/// Each kernel at sizes around its tile and its deal, against the reference and against another kernel's bits.
fn add_edges(cases: &mut Cases<'_>) {
    let (device, kernels, light) = (cases.device, cases.kernels::<Attention>(), cases.depth == Depth::Light);
    let counts = [SIZES.len(), RATIOS.len(), MASKS.len(), DTYPES.len(), LEVELS.len()];
    let digits = |index: usize| {
        (0..counts.len()).map(move |f| index / counts[..f].iter().product::<usize>() % counts[f])
    };
    let variants: Vec<Levels> = (0..counts.iter().product()).map(|index| digits(index).collect()).collect();
    let probe = |pick: Pick| {
        let problems =
            [(1, 1024), (512, 1024)].map(|(queries, keys)| variant(&variants[pick.variant], queries, keys));
        problems.into_iter().find(|problem| kernels[pick.kernel].cost(problem).is_ok())
    };
    let cover = Cover::new(kernels.len(), &variants, cases.depth, |pick| probe(pick).is_some());
    let list = cover.cases(&FREE, (60 * kernels.len()).clamp(300, 800), |pick, free| {
        let (kernel, base) = (kernels[pick.kernel], probe(pick)?);
        let (problem, scores) = edge_case(base, kernel.edges(&base), free, light)?;
        kernel.cost(&bounded(problem)).is_ok().then_some((problem, scores, Spacing::ALL[free[3]], free[5]))
    });
    for (pick, (problem, scores, spacing, settled)) in list {
        let used = with_witness(&kernels, pick.kernel, &bounded(problem));
        let (name, sources) = (used[0].name(), sources_of(&used, &bounded(problem)));
        cases.add(
            "attention-edges",
            Some(name),
            format!("{problem}, {scores:?} scores"),
            sources,
            move || {
                let (mut scene, operands) = (Scene::new(problem, scores), Operands { device, spacing });
                let plan = scene.plan(device, Some(used[0]))?;
                scene.run(operands, &plan, &scene.whole(), settled)?;
                let (middle, other) = (problem.queries / 2, Operands { device, spacing: spacing.next() });
                scene.run(other, &plan, &scene.last(middle..middle + 1), (settled + 1) % 3)?;
                (used[1..].iter()).try_for_each(|&kernel| {
                    scene.run(operands, &scene.plan(device, Some(kernel))?, &scene.whole(), 0)
                })
            },
        );
    }
}
