//! The suite `attention-packed`: packed rows have the bits of a padded call, which the reference judges.

use anyhow::{Context, Result, ensure};
use flatmul::{DType, Device, ErrorKind, Mask};
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::bytes_of;
use flatmul_core::problem::Attention;

use super::packing::{Margins, Packing};
use super::runs::{Outputs, RunConfig, Runs, Staged, bounded, upload_mask};
use super::scene::{ORIGINS, Scene, Twists};
use super::storage::{Numbers, Placement, Storage};
use super::{causal, indices};
use crate::check::Depth;
use crate::check::cases::Cases;
use crate::check::cover::Pick;
use crate::check::guarded::run_in;
use crate::judge::same_bits;

const SUITE: &str = "attention-packed";

/// The queries of each sequence: a prompt among single tokens, verify blocks, and single tokens alone.
const MIXES: [&[usize]; 3] = [&[1, 45, 0, 3, 1], &[5, 0, 17, 2, 8], &[1, 1, 1, 1, 1]];

/// For a kernel that takes few tiles, such as one that needs a cluster for each.
const FEW: &[usize] = &[1, 0, 3];

/// Many sequences that are a little too long for a tile of 8 rows. A persistent walk has fewer blocks than they have tiles.
const CROWD: &[usize] = &[3, 1, 3, 3, 4, 3, 3, 3, 45, 3, 3, 1, 3, 3, 5, 3, 3, 3, 3, 3, 3, 3, 3, 1];

/// The last has more sequences than a warp reads at once.
const MARGINS: [Margins; 3] = [
    Margins { unowned: [0, 0], idle: 0 },
    Margins { unowned: [2, 3], idle: 0 },
    Margins { unowned: [0, 1], idle: 30 },
];

/// A scene's packed call, before it is put on the device.
struct Packed<'s> {
    scene: &'s Scene,
    placement: Placement,
    packing: Packing,
}

impl<'s> Packed<'s> {
    fn new(scene: &'s Scene, storage: Storage, margins: Margins) -> Self {
        let mut placement = Placement::new(scene, &scene.whole(), storage);
        Self { scene, packing: Packing::new(scene, &mut placement, margins), placement }
    }

    fn problem(&self) -> Attention {
        let (tokens, batch) = (self.packing.tokens.len(), self.placement.told.key_counts.len());
        Attention { tokens: Some(tokens), batch, ..self.scene.problem }
    }

    fn stage(&self, config: RunConfig<'_>) -> Result<Staged> {
        let (Self { scene, placement, packing }, operands) = (self, config.operands);
        let Attention { heads, queries, head_size, value_size, dtype, mask, .. } = scene.problem;
        let tokens = packing.tokens.len();
        let q = packing.gather(&scene.q, [heads, queries], &vec![f32::NAN; head_size]);
        let mask = match mask {
            Mask::None | Mask::Causal => None,
            Mask::Tree => {
                let parents = packing.gather(&scene.parents, [1, queries], &[i32::MAX]);
                Some(operands.bytes(DType::I32, &[tokens], bytes_of(&parents))?)
            }
            _ => {
                let [_, all_heads, _, all_keys] = scene.twists.broadcast;
                let shape @ [_, _, keys] = [
                    if all_heads { 1 } else { heads },
                    tokens,
                    if all_keys { 1 } else { placement.capacity },
                ];
                let element = |index: usize| {
                    packing.tokens[index / keys % tokens].map_or(0.0, |[sequence, query]| {
                        let key = (placement.held[sequence].start + (index % keys) as isize).max(0) as usize;
                        scene.array([sequence, index / keys / tokens, query, key])
                    })
                };
                let values: Vec<_> = (0..shape.iter().product()).map(element).collect();
                Some(upload_mask(&scene.problem, operands, &shape, &values)?)
            }
        };
        let q = operands.input(dtype, &[tokens, heads, head_size], &q)?;
        Staged::new(scene, config, placement, (q, mask), [&[tokens, heads, value_size], &[heads, tokens]])
    }

    fn run(&self, config: RunConfig<'_>) -> Result<Outputs> {
        let (plan, mut staged) = (config.plan(self.problem())?, self.stage(config)?);
        run_in(staged.call(&plan)?, &mut config.operands.scratch(&plan)?)?;
        staged.read()
    }

    /// Owned rows must have the bits of the padded call, and others zeros and a log-sum-exp of minus infinity.
    fn compare(&self, got: &Outputs, padded: &Outputs) -> Result<()> {
        let (Attention { heads, queries, value_size, dtype, .. }, tokens) =
            (self.scene.problem, self.packing.tokens.len());
        let wanted = self.packing.gather(&padded[0], [heads, queries], &vec![0; value_size * dtype.size()]);
        same_bits(dtype, &got[0], &wanted, "when padded", |i| {
            format!("out[{}, {}, {}]", i / value_size / heads, i / value_size % heads, i % value_size)
        })?;
        let by_token = self.packing.gather(&padded[1], [heads, queries], &f32::NEG_INFINITY.to_le_bytes());
        let wanted =
            (0..heads * tokens).flat_map(|i| &by_token[4 * (i % tokens * heads + i / tokens)..][..4]);
        same_bits(DType::F32, &got[1], &Vec::from_iter(wanted.copied()), "when padded", |i| {
            format!("the log-sum-exp [{}, {}]", i / tokens, i % tokens)
        })
    }
}

/// `base` with room for each of [`MIXES`].
fn mixed(base: Attention, [heads, kv_heads]: [usize; 2], keys: usize) -> Attention {
    Attention { batch: 5, queries: 45, heads, kv_heads, keys, ..base }
}

fn few(base: Attention) -> (Attention, &'static [usize]) {
    (Attention { batch: 3, queries: 3, heads: 3, kv_heads: 1, keys: 135, ..base }, FEW)
}

/// What a packed run without idle sequences is planned for.
fn packed(problem: Attention, mix: &[usize], Margins { unowned, .. }: Margins) -> Attention {
    bounded(Attention { tokens: Some(mix.iter().chain(&unowned).sum()), ..problem })
}

/// The scene after a padded run under `kernel`.
fn judged(
    device: &Device,
    kernel: &dyn Kernel<Attention>,
    problem: Attention,
    twists: Twists,
) -> Result<Runs> {
    let mut runs = Runs::new(problem, twists)?;
    runs.run(RunConfig::number(device, Some(kernel), 0), &runs.scene.whole())?;
    Ok(runs)
}

fn agrees(runs: &Runs, config: RunConfig<'_>, margins: Margins) -> Result<()> {
    let packed = Packed::new(&runs.scene, config.storage, margins);
    let RunConfig { operands, storage, settled, .. } = config;
    (packed.run(config).and_then(|got| packed.compare(&got, runs.outputs())))
        .with_context(|| format!("{margins:?}, {:?}, {storage:?}, {settled}/2 settled", operands.spacing))
}

/// Each spoils the numbers of `MIXES[0]`, which starts at 2, 3, 48, 48, 51 and 52 of 55. The scene's sequences in
/// the range then give zeros.
type Spoil = (&'static str, fn(&mut Numbers), std::ops::Range<usize>);

const SPOILS: [Spoil; 6] = [
    ("a start before the one ahead of it", |told| told.query_starts[3] = 3, 2..5),
    ("a start past the last row", |told| told.query_starts[5] = 56, 4..5),
    ("a negative first start", |told| told.query_starts[0] = -1, 0..5),
    ("too many queries", |told| told.query_starts[2..4].fill(49), 1..5),
    ("too many keys", |told| told.key_counts[3] = i32::MAX, 3..4),
    ("a negative page", |told| told.page_table[0] = -1, 0..1),
];

fn survives_bad_numbers(runs: &Runs, config: RunConfig<'_>) -> Result<()> {
    let device = config.operands.device;
    ensure!(device.take_status()?.is_ok(), "good numbers set the status word");
    for (name, spoil, lost) in SPOILS {
        let mut packed = Packed::new(&runs.scene, config.storage, MARGINS[1]);
        spoil(&mut packed.placement.told);
        let got = packed.run(config).context(name)?;
        ensure!(device.take_status()?.bad_index(), "{name} does not set the status word");
        packed.packing.disown(lost);
        packed.compare(&got, runs.outputs()).context(name)?;
    }
    Ok(())
}

/// Records a call with one mix, and replays it with each. The CPU records nothing, and runs its one plan again.
fn replays(config: RunConfig<'_>, witness: &dyn Kernel<Attention>, problem: Attention) -> Result<()> {
    const TOKENS: usize = 55;
    let device = config.operands.device;
    let scenes =
        MIXES.map(|mix| judged(device, witness, problem, Twists { mix, ragged: true, ..Twists::default() }));
    let scenes = scenes.into_iter().collect::<Result<Vec<_>>>()?;
    let calls = Vec::from_iter(scenes.iter().zip(MIXES).map(|(runs, mix)| {
        let margins = Margins { unowned: [0, TOKENS - mix.iter().sum::<usize>()], idle: 0 };
        (Packed::new(&runs.scene, config.storage, margins), runs.outputs())
    }));
    let (plan, mut staged) = (config.plan(calls[0].0.problem())?, calls[2].0.stage(config)?);
    let recording = match device.recorder() {
        Err(error) if error.kind() == ErrorKind::Unsupported => None,
        recorder => {
            let mut recorder = recorder?;
            staged.call(&plan)?.record(&mut recorder)?;
            Some(recorder.finish()?)
        }
    };
    for (packed, padded) in calls {
        staged.overwrite(packed.stage(config)?)?;
        match &recording {
            Some(recording) => recording.run()?,
            None => staged.call(&plan)?.run()?,
        }
        packed
            .compare(&staged.read()?, padded)
            .with_context(|| format!("replayed for {:?}", packed.scene.twists.mix))?;
    }
    Ok(())
}

/// Every kernel with good and bad numbers, and the first in a recording.
fn add_kernels(cases: &mut Cases<'_>) {
    let (device, kernels, depth) = (cases.device, cases.kernels::<Attention>(), cases.depth);
    let mut first = true;
    for (index, &kernel) in
        kernels.iter().enumerate().filter(|(index, _)| indices::kinds(depth, *index).packed)
    {
        let accepted =
            |&(problem, mix): &(Attention, &[usize])| kernel.cost(&packed(problem, mix, MARGINS[1])).is_ok();
        let mixes = indices::problems().map(|base| (mixed(base, [6, 2], 135), MIXES[0]));
        let Some((problem, mix)) = mixes.into_iter().chain(indices::problems().map(few)).find(accepted)
        else {
            continue;
        };
        // The padded run takes a program that the other suite compiles anyway, if there is one.
        let compiled = (0..kernels.len()).filter(|&other| indices::kinds(depth, other).padded);
        let mut witnesses = compiled.chain([index]).map(|other| kernels[other]);
        let Some(witness) = witnesses.find(|other| other.cost(&bounded(problem)).is_ok()) else { continue };
        let sources =
            [witness.sources(&bounded(problem)), kernel.sources(&packed(problem, mix, MARGINS[1]))].concat();
        let config = move |number| RunConfig {
            storage: Storage::Paged(16),
            ..RunConfig::number(device, Some(kernel), number)
        };
        if mix != FEW && std::mem::take(&mut first) {
            let run = move || replays(config(0), witness, problem);
            cases.add_alone(
                SUITE,
                Some(kernel.name()),
                format!("one recording: {problem}"),
                sources.clone(),
                run,
            );
        }
        cases.add_alone(SUITE, Some(kernel.name()), problem, sources, move || {
            let runs = judged(device, witness, problem, Twists { mix, ..Twists::default() })?;
            let crowded = Packed::new(&runs.scene, Storage::Paged(16), MARGINS[2]).problem();
            agrees(
                &runs,
                config(index + 1),
                MARGINS[if kernel.cost(&bounded(crowded)).is_ok() { 2 } else { 1 }],
            )?;
            if mix == FEW { Ok(()) } else { survives_bad_numbers(&runs, config(index)) }
        });
    }
}

/// Beyond a light run, also a share of the kernels' variants in `picks`, whose problems `probe` gives.
pub fn add(cases: &mut Cases<'_>, picks: &[Pick], probe: impl Fn(Pick) -> Option<Attention>) {
    add_kernels(cases);
    if cases.depth == Depth::Light {
        return;
    }
    let (device, kernels) = (cases.device, cases.kernels::<Attention>());
    let variants = picks.iter().step_by(picks.len().div_ceil(60).max(3) | 1).enumerate().filter_map(
        |(number, &pick)| {
            let base = Attention { window: [None, Some(137), None, Some(3)][number % 4], ..probe(pick)? };
            let problem = mixed(base, [[3, 1], [2, 2], [8, 2]][pick.variant % 3], 290);
            Some((kernels[pick.kernel], vec![(problem, MIXES[number % 5 % 3]), few(base)]))
        },
    );
    // Over so many keys, one call splits some sequences and walks others.
    let long = mixed(causal(DType::BF16, [1, 1], 128, 1, 1), [4, 1], 4500);
    let crowded = Attention { batch: CROWD.len(), heads: 32, kv_heads: 8, keys: 600, ..long };
    let adds_a_walk = |kernel: &&dyn Kernel<Attention>| {
        let both = [bounded(crowded), packed(crowded, CROWD, MARGINS[0])];
        both.iter().all(|problem| kernel.cost(problem).is_ok())
            && kernel.sources(&both[1]).len() > kernel.sources(&both[0]).len()
    };
    let crowds = kernels.iter().copied().filter(adds_a_walk).take(2);
    let all = (variants.chain(kernels.iter().map(|&kernel| (kernel, vec![(long, MIXES[0])]))))
        .chain(crowds.map(|kernel| (kernel, vec![(crowded, CROWD)])));
    for (number, (kernel, scenes)) in all.enumerate() {
        let margins = MARGINS[number / 3 % 2];
        let both = |(problem, mix)| [bounded(problem), packed(problem, mix, margins)];
        let accepted = |scene: &_| both(*scene).iter().all(|problem| kernel.cost(problem).is_ok());
        let Some(scene @ (problem, mix)) = scenes.into_iter().find(accepted) else { continue };
        let twists = Twists {
            mix,
            ragged: true,
            sinks: number / 2 % 2 == 1,
            origin: ORIGINS[number % 7 % 3],
            broadcast: [false, number % 3 == 1, false, number % 5 == 2],
            ..Twists::default()
        };
        let sources = both(scene).iter().flat_map(|problem| kernel.sources(problem)).collect();
        cases.add(SUITE, Some(kernel.name()), format!("{problem}, {twists:?}"), sources, move || {
            agrees(
                &judged(device, kernel, problem, twists)?,
                RunConfig::number(device, Some(kernel), number),
                margins,
            )
        });
    }
}
