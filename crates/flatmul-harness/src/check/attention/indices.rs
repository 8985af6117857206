//! The suite `attention-indices`: a bad number on the device gives zeros and sets the status word, and spares the
//! other sequences.

use anyhow::{Result, ensure};
use flatmul::{DType, Device, Mask};
use flatmul_core::backend::Kernel;
use flatmul_core::problem::Attention;

use super::append::Rows;
use super::packing::{Margins, Packing};
use super::runs::{RunConfig, bounded, launch};
use super::scene::{Scene, Twists};
use super::storage::{Numbers, Placement, Storage};
use super::{append, causal};
use crate::check::Depth;
use crate::check::cases::Cases;

const SUITE: &str = "attention-indices";

/// Pages of 16 slots in a sequence's row of the table.
const PAGES: usize = 9;

/// Each spoils sequence 1 of 3, in its numbers or in its parents.
type Spoil = fn(&mut Numbers, &mut [i32]);

const SPOILS: [(&str, Spoil); 8] = [
    ("too many keys", |told, _| told.key_counts[1] = 16 * PAGES as i32 + 1),
    ("too many queries", |told, _| told.query_counts[1] += 1),
    ("a first position out of range", |told, _| told.first_positions[1] = i32::MIN),
    ("a negative page", |told, _| told.page_table[2 * PAGES - 1] = -1),
    ("the page just past the pool", |told, _| told.page_table[PAGES] = 3 * PAGES as i32 + 2),
    ("a negative key count", |told, _| told.key_counts[1] = -1),
    ("a root that is its own parent", |_, parents| parents[4] = 0),
    ("a parent below -1", |_, parents| parents[4] = -2),
];

fn scene(problem: Attention) -> Result<(Scene, Placement)> {
    let scene = Scene::new(problem, Twists { parents: &[-1, 0, 0, 1], ..Twists::default() })?;
    let placement = Placement::new(&scene, &scene.whole(), Storage::Paged(16));
    Ok((scene, placement))
}

fn attend(device: &Device, kernel: &dyn Kernel<Attention>, problem: Attention) -> Result<()> {
    let config = RunConfig { storage: Storage::Paged(16), ..RunConfig::number(device, Some(kernel), 0) };
    let (whole, placement) = scene(problem)?;
    let [mut wanted, _] = launch(&whole, config, &whole.whole(), &placement)?;
    ensure!(device.take_status()?.is_ok(), "good numbers set the status word");
    let length = wanted.len() / 3;
    wanted[length..2 * length].fill(0);
    for (name, spoil) in SPOILS {
        let (mut scene, mut placement) = scene(problem)?;
        spoil(&mut placement.told, &mut scene.parents);
        let [got, _] = launch(&scene, config, &scene.whole(), &placement)?;
        ensure!(device.take_status()?.bad_index(), "{name} does not set the status word");
        ensure!(got == wanted, "{name} must give zeros for its sequence, and change no other");
    }
    Ok(())
}

fn store(device: &Device, problem: Attention) -> Result<()> {
    let config = RunConfig { storage: Storage::Paged(16), ..RunConfig::number(device, None, 0) };
    let (scene, placement) = scene(problem)?;
    let before = placement.images(&problem, &scene.k, |_| problem.queries);
    let leaves_out = |name: &str, lost: &[usize], placement: &Placement, rows: Rows| {
        let got = append::run(&scene, config, placement, &before, rows)?;
        let wanted =
            placement.images(&problem, &scene.k, |own| if lost.contains(&own) { problem.queries } else { 0 });
        ensure!(device.take_status()?.bad_index(), "{name} does not set the status word");
        ensure!(got == wanted, "{name} must leave out the rows of sequences {lost:?}, and no others");
        Ok(())
    };
    let fresh = || Placement::new(&scene, &scene.whole(), config.storage);
    for (name, spoil) in &SPOILS[..4] {
        let mut placement = fresh();
        spoil(&mut placement.told, &mut []);
        leaves_out(name, &[1], &placement, Rows::Padded)?;
    }
    for (name, start) in [("a start before the one ahead of it", 3), ("a start past the last row", 13)] {
        let mut placement = fresh();
        let packing = Packing::new(&scene, &mut placement, Margins::default());
        placement.told.query_starts[2] = start;
        leaves_out(name, &[1, 2], &placement, Rows::ByStarts(&packing))?;
    }
    let packing = Packing::new(&scene, &mut fresh(), Margins::default());
    for (name, slot) in [("the slot just past the pool", placement.slots() as i32), ("a slot below -1", -2)] {
        let mut slots = append::slots(&placement, &packing);
        slots[4..8].copy_from_slice(&[-1, slot, -1, -1]);
        leaves_out(name, &[1], &placement, Rows::BySlots(&packing, &slots))?;
    }
    Ok(())
}

/// The kinds of queries with which a kernel meets bad numbers.
pub struct Kinds {
    pub padded: bool,
    pub packed: bool,
}

/// Each kind takes a program of its own, so in a light run the kernels take one, two by two.
pub fn kinds(depth: Depth, kernel: usize) -> Kinds {
    let (both, packed) = (depth != Depth::Light, (kernel / 2).is_multiple_of(2));
    Kinds { padded: both || !packed, packed: both || packed }
}

/// A kernel accepts one of these. The four queries' own keys lie in the ninth page, of which each also sees an
/// earlier key.
pub fn problems() -> [Attention; 2] {
    [DType::BF16, DType::F32].map(|dtype| Attention {
        batch: 3,
        mask: Mask::Tree,
        ..causal(dtype, [2, 1], 32, 4, 135)
    })
}

pub fn add(cases: &mut Cases<'_>) {
    let (device, depth) = (cases.device, cases.depth);
    for (index, kernel) in cases.kernels::<Attention>().into_iter().enumerate() {
        let problem = problems().into_iter().find(|problem| kernel.cost(&bounded(*problem)).is_ok());
        if let Some(problem) = problem.filter(|_| kinds(depth, index).padded) {
            let sources = kernel.sources(&bounded(problem));
            cases.add_alone(SUITE, Some(kernel.name()), problem, sources, move || {
                attend(device, kernel, problem)
            });
        }
    }
    cases.add_alone(SUITE, None, "append", Vec::new(), move || store(device, problems()[0]));
}
