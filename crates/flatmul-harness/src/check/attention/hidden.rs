//! The suite `attention-hidden`: what a query cannot see never changes its bits, and what it sees is never dropped.
//!
//! A case runs a scene as it is, and then again with each [`Harm`] done to it. In each KV head of each sequence one
//! row is *spared*: only keys that it cannot see are harmed. The other rows may or may not see them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use flatmul::{DType, Mask};
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::{to_bytes, to_floats};
use flatmul_core::format::Small;
use flatmul_core::problem::{Attention, AttentionEdges, Problem};
use flatmul_core::random::Random;

use super::runs::{RunConfig, bounded, launch};
use super::scene::{Cached, ORIGINS, Part, Scene, Scores, Twists, place};
use super::storage::{Placement, Storage};
use crate::check::cases::{Cases, sources_of, with_witness};
use crate::check::cover::{Cover, Pick};
use crate::check::guarded::{Operands, Spacing};

const NOT_FINITE: [f32; 3] = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN];

#[derive(Clone, Copy, Debug)]
enum Harm {
    /// This number in one value of each head, so that a kernel must find it without help from others.
    OneValue(f32),
    /// Infinities and NaNs in every value that the spared row cannot see.
    Values,
    /// The same in the keys, and in some other queries.
    KeysAndQueries,
    /// The type's largest numbers in keys and values.
    Huge,
    /// Subnormal keys and values.
    Tiny,
}

/// What an element of a harmed scene's result must be. Where several apply, the greatest holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    /// The bits that it has in the unharmed scene.
    Unchanged,
    /// Anything, as long as it is the same alone and in a block.
    Open,
    NotFinite,
}

/// The bytes of numbers in a plane. FP8, which is u8, has NaN for an infinity, and a subnormal for what would vanish.
fn stored(dtype: DType, numbers: &[f32]) -> Vec<u8> {
    let fp8 = |number: &f32| Small::E4M3.encode(*number) | if number.is_finite() { 2 } else { 0x7F };
    if dtype == DType::U8 { numbers.iter().map(fp8).collect() } else { to_bytes(dtype, numbers) }
}

/// Puts `number` into a key or a value, and returns the columns that it reaches. In an affine cache it becomes a
/// group's scale or bias. Only every third element or every second group is ever chosen, so the rest stay whole.
fn spoil(cached: &mut Cached, entry: usize, width: usize, number: f32, random: &mut Random) -> Range<usize> {
    let quantized = cached.planes.len() > 1;
    let (dtype, bytes, plane) = &mut cached.planes[if quantized { 1 + random.below(2) } else { 0 }];
    let (count, step) = (*bytes / dtype.size(), if quantized { 2 } else { 3 });
    let index = count - 1 - step * random.below(count.div_ceil(step));
    plane[entry * *bytes + index * dtype.size()..][..dtype.size()]
        .copy_from_slice(&stored(*dtype, &[number]));
    index * width / count..(index + 1) * width / count
}

/// Gives every element of a key or a value this size, or else every scale and bias.
fn fill(cached: &mut Cached, entry: usize, size: f32, random: &mut Random) {
    for (dtype, bytes, plane) in cached.planes.iter_mut().filter(|(dtype, ..)| *dtype != DType::U32) {
        let numbers: Vec<_> = (0..*bytes / dtype.size()).map(|_| [size, -size][random.below(2)]).collect();
        plane[entry * *bytes..][..*bytes].copy_from_slice(&stored(*dtype, &numbers));
    }
}

/// The largest finite number of a type, and a subnormal one.
fn extremes(dtype: DType) -> [f32; 2] {
    match dtype {
        DType::F16 => [65504.0, 3.0 / (1 << 24) as f32],
        _ => [f32::from_bits(0x7F7F_0000), f32::from_bits(0x0003_0000)],
    }
}

fn any_of(items: &[usize], random: &mut Random) -> Option<usize> {
    (!items.is_empty()).then(|| items[random.below(items.len())])
}

/// Harms a scene, and returns each row's fates: those of its output, and then that of its log-sum-exp. `sights` says
/// for each row whether it sees each key of its sequence.
fn inflict(harm: Harm, scene: &mut Scene, sights: &[Vec<bool>], random: &mut Random) -> Vec<Vec<Fate>> {
    let Attention { queries, keys, head_size, value_size, dtype, .. } = scene.problem;
    let (rows, [huge, tiny]) = (scene.problem.ratio() * queries, extremes(dtype));
    let mut fates = vec![vec![Fate::Unchanged; value_size + 1]; sights.len()];
    for (head, (sights, fates)) in sights.chunks(rows).zip(fates.chunks_mut(rows)).enumerate() {
        let partial = |&row: &usize| sights[row].contains(&true) && sights[row].contains(&false);
        let spared = any_of(&Vec::from_iter((0..rows).filter(partial)), random).unwrap_or(0);
        let mut harmed = Vec::from_iter((0..sights[spared].len()).filter(|&key| !sights[spared][key]));
        if let Harm::OneValue(_) = harm {
            harmed.retain(|&key| sights.iter().any(|sight| sight[key]));
            harmed = Vec::from_iter(any_of(&harmed, random));
        }
        for key in harmed {
            let (entry, number) = (head * keys + key, NOT_FINITE[random.below(3)]);
            let (fate, columns) = match harm {
                Harm::OneValue(own) => (Fate::NotFinite, spoil(&mut scene.v, entry, value_size, own, random)),
                Harm::Values => (Fate::NotFinite, spoil(&mut scene.v, entry, value_size, number, random)),
                Harm::KeysAndQueries => {
                    spoil(&mut scene.k, entry, head_size, number, random);
                    // An infinite key may well have a weight of zero, or a capped score.
                    (if number.is_nan() { Fate::NotFinite } else { Fate::Open }, 0..value_size + 1)
                }
                Harm::Huge | Harm::Tiny => {
                    let size = if matches!(harm, Harm::Huge) { huge } else { tiny };
                    let sides = 1 + random.below(3);
                    for (side, cached) in [&mut scene.k, &mut scene.v].into_iter().enumerate() {
                        if sides >> side & 1 == 1 {
                            fill(cached, entry, size, random);
                        }
                    }
                    (Fate::Open, 0..value_size + 1)
                }
            };
            for (_, fates) in sights.iter().zip(&mut *fates).filter(|(sight, _)| sight[key]) {
                fates[columns.clone()].iter_mut().for_each(|own| *own = fate.max(*own));
                // A kernel may scale by the size of each value that the row sees, and this one has none left.
                if columns.len() == value_size {
                    fates[value_size] = Fate::Open.max(fates[value_size]);
                }
            }
        }
        if let Harm::KeysAndQueries = harm {
            for row in (0..rows).filter(|&row| row != spared && row % 3 == 1) {
                let element = (head * rows + row) * head_size + random.below(head_size);
                scene.q[element] = [f32::NAN, f32::INFINITY, huge][random.below(3)];
                if sights[row].contains(&true) {
                    fates[row].iter_mut().for_each(|own| *own = Fate::Open.max(*own));
                }
            }
        }
    }
    fates
}

/// For each row of a part, its output and then its log-sum-exp.
fn attend(scene: &Scene, config: RunConfig<'_>, part: &Part) -> Result<Vec<f32>> {
    let [out, logarithms] = launch(scene, config, part, &Placement::new(scene, part, config.storage))?;
    let (out, logarithms) = (to_floats(scene.problem.dtype, &out), to_floats(DType::F32, &logarithms));
    let rows = out.chunks(scene.problem.value_size).zip(&logarithms);
    Ok(rows.flat_map(|(out, logarithm)| out.iter().chain([logarithm])).copied().collect())
}

/// Names an element of what [`attend`] returns for `queries` queries.
fn name(problem: &Attention, queries: usize, index: usize) -> String {
    let (rows, width) = ([problem.heads, queries], problem.value_size + 1);
    match index % width {
        column if column < problem.value_size => place(rows, index / width, column),
        _ => format!("the log-sum-exp of {}", place(rows, index / width, 0)),
    }
}

/// Runs a harmed scene, and then one query of it in another configuration. `clean` is the unharmed result.
fn check(
    scene: &Scene,
    fates: &[Vec<Fate>],
    clean: &[f32],
    [config, other]: [RunConfig<'_>; 2],
) -> Result<()> {
    let (problem, got) = (&scene.problem, attend(scene, config, &scene.whole())?);
    for (index, ((&got, &clean), fate)) in got.iter().zip(clean).zip(fates.iter().flatten()).enumerate() {
        let name = || name(problem, problem.queries, index);
        match fate {
            Fate::Unchanged => ensure!(
                got.to_bits() == clean.to_bits(),
                "{} went from {clean:e} to {got:e}, though it depends on nothing that was changed",
                name()
            ),
            Fate::NotFinite => ensure!(!got.is_finite(), "{} is {got:e}, though it sees inf or NaN", name()),
            Fate::Open => {}
        }
    }
    // Of the last sequence's queries that the harm reaches, the first sees the least of it.
    let last = &fates[fates.len() - problem.heads * problem.queries..];
    let reached = (0..last.len()).filter(|&row| last[row].iter().any(|&fate| fate != Fate::Unchanged));
    let query = reached.map(|row| row % problem.queries).min().unwrap_or(0);
    let part = scene.last(query..query + 1);
    let (alone, together) = (attend(scene, other, &part)?, part.cut(&got, problem, problem.value_size + 1));
    for (index, (alone, together)) in alone.into_iter().zip(together).enumerate() {
        ensure!(
            alone.to_bits() == together.to_bits() || (alone.is_nan() && together.is_nan()),
            "bits differ: {} of {part:?} is {alone:e} under {} in {:?}, and was {together:e} in the whole",
            name(problem, part.queries.len(), index),
            other.kernel.map(|kernel| kernel.name()).unwrap_or_default(),
            other.storage
        );
    }
    Ok(())
}

/// `kernels` are the one of `config` and any witness, which take turns at the queries that run alone.
fn run(
    mut scene: Scene,
    config: RunConfig<'_>,
    kernels: &[&dyn Kernel<Attention>],
    lone: f32,
    number: usize,
) -> Result<()> {
    let rows = scene.q.len() / scene.problem.head_size;
    let sight = |row| scene.biases(row).into_iter().map(f32::is_finite).collect();
    let sights: Vec<Vec<bool>> = (0..rows).map(sight).collect();
    let clean = attend(&scene, config, &scene.whole())?;
    let whole = (scene.q.clone(), scene.k.planes.clone(), scene.v.planes.clone());
    let mut random = Random::new(number as u64);
    let harms = [Harm::OneValue(lone), Harm::Values, Harm::KeysAndQueries, Harm::Huge, Harm::Tiny];
    for (harm, turn) in harms.into_iter().zip(number..) {
        let fates = inflict(harm, &mut scene, &sights, &mut random);
        let other = RunConfig::number(config.operands.device, Some(kernels[turn % kernels.len()]), turn);
        check(&scene, &fates, &clean, [config, other]).with_context(|| format!("with {harm:?}"))?;
        (scene.q, scene.k.planes, scene.v.planes) = whole.clone();
    }
    Ok(())
}

/// How many values there are of the queries, the keys before them, the batch and KV heads, the head ratio, the window;
/// the scores, the origin, the spacing, the storage, and the number in [`Harm::OneValue`].
const FREE: [usize; 10] = [4, 4, 3, 3, 4, 4, 3, 4, 8, 3];

fn case(base: Attention, edges: AttentionEdges, free: &[usize], small: bool) -> Option<(Attention, Twists)> {
    let (AttentionEdges { rows, block, run, .. }, ratio) = (edges, [1, 3, 4][free[3]]);
    let queries = [2, 5, (rows / ratio).max(2) + 1, block + 7][free[0]];
    let keys = queries + [0, block - 1, run - 2, 2 * run + block / 2][free[1]];
    let [batch, kv_heads] = [[1, 1], [1, 2], [3, 1]][free[2]];
    let window = [None, None, Some(3), Some(block + 9)][free[4]];
    let problem = Attention { batch, queries, keys, kv_heads, heads: kv_heads * ratio, window, ..base };
    let (scores, origin) = (Scores::ALL[free[5]], ORIGINS[free[6]]);
    let twists = Twists { scores, origin, sinks: free[3] == 1, ragged: batch > 1, ..Twists::default() };
    let hides = base.mask != Mask::None || window.is_some_and(|window| window < keys);
    let work = batch * problem.heads * queries * keys * (base.head_size + base.value_size);
    let cheap = work < if small { 1 << 22 } else { 1 << 25 };
    (hides && cheap && bounded(problem).validate().is_ok()).then_some((problem, twists))
}

/// The variants are those of `attention-edges`, so that no further program is compiled. `base` gives a pick's problem.
pub fn add(cases: &mut Cases<'_>, cover: &Cover<'_>, base: impl Fn(Pick) -> Option<Attention>) {
    let (device, kernels, small) = (cases.device, cases.kernels::<Attention>(), cases.depth.is_small());
    let list = cover.cases(&FREE, [1, 1], |pick, free| {
        let (kernel, base) = (kernels[pick.kernel], base(pick)?);
        let (problem, twists) = case(base, kernel.edges(&base), free, small)?;
        let (operands, storage) =
            (Operands { device, spacing: Spacing::ALL[free[7]] }, Storage::ALL[free[8]]);
        let config = RunConfig { operands, kernel: Some(kernel), storage, settled: free[9] };
        kernel.cost(&bounded(problem)).is_ok().then_some((problem, twists, config, NOT_FINITE[free[9]]))
    });
    for (number, (pick, (problem, twists, config, lone))) in list.into_iter().enumerate() {
        let used = with_witness(&kernels, pick.kernel, &bounded(problem));
        let (name, sources) = (used[0].name(), sources_of(&used, &bounded(problem)));
        let description =
            format!("{problem}, {twists:?}, {:?}, {:?}", config.operands.spacing, config.storage);
        cases.add("attention-hidden", Some(name), description, sources, move || {
            run(Scene::new(problem, twists)?, config, &used, lone, number)
        });
    }
}
