//! One set of queries, keys and values, any part of which must come out right and with the same bits.

use std::ops::Range;

use anyhow::{Context, Result};
use flatmul::{Device, Mask};
use flatmul_core::backend::Kernel;
use flatmul_core::dtype::to_bytes;
use flatmul_core::options::error_ceiling;
use flatmul_core::problem::{Attention, visible_keys};
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Sum};
use flatmul_runtime::inspect;

use super::cases::Named;
use super::guarded::{Operands, Spacing, run_in};
use crate::data::normals;
use crate::judge::{Tolerance, exactly, same_bits};

/// The multiply-adds that a scene's reference may take. Beyond them, only a sample of rows is judged.
const REFERENCE_WORK: usize = 1 << 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scores {
    /// Standard normal, under the default scale.
    Normal,
    /// The same under a negative scale.
    Negated,
    /// A scale of zero, so that each query averages what it sees.
    Level,
    /// Each query has a huge score for one key, whose value it must return. One missed key fails at any length.
    Pointed,
}

impl Scores {
    pub const ALL: [Self; 4] = [Self::Normal, Self::Negated, Self::Level, Self::Pointed];

    /// Shorter heads of random signs do not tell thousands of keys apart.
    pub const POINTED_HEAD: usize = 64;
}

/// A part of a scene: some queries of some sequences, with just the keys that they need.
#[derive(Clone, Debug)]
pub struct Window {
    pub sequences: Range<usize>,
    pub queries: Range<usize>,
}

pub struct Scene {
    problem: Attention,
    scale: f32,
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    /// For [`Scores::Pointed`], the row of `v` that each row of `q` picks.
    targets: Vec<Option<usize>>,
    /// The result of the whole scene, and which run gave it.
    seen: Option<(Vec<u8>, String)>,
}

/// The problem that a scene is planned for: a plan's bounds are positive.
pub fn bounded(problem: Attention) -> Attention {
    Attention { keys: problem.keys.max(1), ..problem }
}

impl Scene {
    pub fn new(problem: Attention, scores: Scores) -> Self {
        let Attention { batch, queries, keys, heads, kv_heads, head_size, value_size, dtype, mask, .. } =
            problem;
        let mut random = Random::new((keys as u64) << 32 ^ (queries * heads + head_size) as u64);
        let mut draw = |count| normals(&mut random, dtype, count, 1.0);
        let (rows, entries) = (batch * heads * queries, batch * kv_heads * keys);
        let (mut q, mut k, v) =
            (draw(rows * head_size), draw(entries * head_size), draw(entries * value_size));
        let (unit, mut targets) = ((head_size as f64).sqrt().recip() as f32, Vec::new());
        if scores == Scores::Pointed {
            k.iter_mut().for_each(|value| *value = value.signum());
            for (row, q) in q.chunks_mut(head_size).enumerate() {
                let visible = visible_keys(mask, row % queries, queries, keys);
                let key = (visible > 0).then(|| [visible - 1, random.below(visible)][random.below(4).min(1)]);
                let target = key.map(|key| row / queries / problem.ratio() * keys + key);
                target.inspect(|target| q.copy_from_slice(&k[target * head_size..][..head_size]));
                targets.push(target);
            }
        }
        let scale = [unit, -unit, 0.0, 8.0][scores as usize];
        Self { problem, scale, q, k, v, targets, seen: None }
    }

    pub fn plan(
        &self,
        device: &Device,
        kernel: Option<&dyn Kernel<Attention>>,
    ) -> Result<Named<flatmul::Attention>> {
        Named::new(device, inspect::attention(bounded(self.problem)), kernel)
    }

    pub fn whole(&self) -> Window {
        Window { sequences: 0..self.problem.batch, queries: 0..self.problem.queries }
    }

    /// The last sequence's queries in `queries`.
    pub fn last(&self, queries: Range<usize>) -> Window {
        Window { sequences: self.problem.batch - 1..self.problem.batch, queries }
    }

    /// Runs a window, of whose keys `settled` halves are declared settled. The first run must be of the whole
    /// scene, and is judged; later ones must give its bits.
    pub fn run(
        &mut self,
        operands: Operands<'_>,
        plan: &Named<flatmul::Attention>,
        window: &Window,
        settled: usize,
    ) -> Result<()> {
        let Attention { queries, heads, value_size, dtype, .. } = self.problem;
        let origin =
            format!("under {} for {window:?}, {:?}, {settled}/2 settled", plan.name, operands.spacing);
        let out = self.launch(operands, plan, window, settled).context(origin.clone())?;
        let Some((seen, other)) = &self.seen else {
            self.judge(&out).context(origin.clone())?;
            self.seen = Some((out, origin));
            return Ok(());
        };
        let wanted = cut(seen, window, heads, queries, window.queries.clone(), value_size * dtype.size());
        let rows = [heads, window.queries.len()];
        same_bits(dtype, &out, &wanted, other, |i| place(rows, i / value_size, i % value_size))
            .context(origin)
    }

    fn launch(
        &self,
        operands: Operands<'_>,
        plan: &Named<flatmul::Attention>,
        window: &Window,
        settled: usize,
    ) -> Result<Vec<u8>> {
        let Attention { queries, keys, heads, kv_heads, head_size, value_size, dtype, mask, .. } =
            self.problem;
        let (batch, visible) =
            (window.sequences.len(), visible_keys(mask, window.queries.end - 1, queries, keys));
        let input = |values: &[f32], heads, length, part: Range<usize>, width| {
            let shape = [batch, heads, part.len(), width];
            operands.bytes(dtype, &shape, &to_bytes(dtype, &cut(values, window, heads, length, part, width)))
        };
        let q = input(&self.q, heads, queries, window.queries.clone(), head_size)?;
        let k = input(&self.k, kv_heads, keys, 0..visible, head_size)?;
        let v = input(&self.v, kv_heads, keys, 0..visible, value_size)?;
        let mut out = operands.output(dtype, &[batch, heads, window.queries.len(), value_size])?;
        let call = plan.plan.call(q.view()?, k.view()?, v.view()?, out.view_mut()?);
        run_in(
            call.scale(self.scale).settled_keys(visible * settled / 2),
            &mut operands.scratch(&plan.plan)?,
        )?;
        out.read()
    }

    fn judge(&self, out: &[u8]) -> Result<()> {
        let Attention { queries, keys, heads, head_size, value_size, dtype, precision, .. } = self.problem;
        let (count, width) = (self.q.len() / head_size, value_size * dtype.size());
        let affordable = (REFERENCE_WORK / (keys * (head_size + value_size)).max(1)).max(8);
        let mut rows: Vec<_> = (0..count).collect();
        if count > affordable && self.targets.is_empty() {
            super::cover::shuffle(&mut rows[1..count - 1], &mut Random::new(4));
            rows.drain(affordable - 1..count - 1);
            rows.sort_unstable();
            let values = flatmul_core::dtype::to_floats(dtype, out);
            if let Some(i) = values.iter().position(|value| !value.is_finite()) {
                anyhow::bail!("{} is {}", place([heads, queries], i / value_size, i % value_size), values[i]);
            }
        }
        let got = rows.iter().map(|row| &out[row * width..][..width]).collect::<Vec<_>>().concat();
        let wanted: Vec<_> = rows.iter().flat_map(|&row| self.reference(row)).collect();
        // The error of a score shows in a whole row, and the rounding of a value in a whole column.
        let samples = rows.len().min(value_size) * keys.min(value_size) / 2;
        Tolerance { ceiling: error_ceiling(precision, dtype), samples }
            .judge(dtype, &got, &wanted, |i| place([heads, queries], rows[i / value_size], i % value_size))
    }

    fn reference(&self, row: usize) -> Vec<Sum> {
        let Attention { queries, keys, head_size, value_size, mask, .. } = self.problem;
        if let Some(Some(target)) = self.targets.get(row) {
            // The other keys leave a trace far below the smallest value that is drawn.
            let sum = |&value: &f32| Sum { norm: f64::from(value.abs()).max(1e-6), ..exactly(value) };
            return self.v[target * value_size..][..value_size].iter().map(sum).collect();
        }
        let first = row / queries / self.problem.ratio() * keys;
        let keys = visible_keys(mask, row % queries, queries, keys);
        let single = Attention { queries: 1, keys, mask: Mask::None, ..self.problem };
        let (k, v) = (&self.k[first * head_size..], &self.v[first * value_size..]);
        reference::attention(&single, &self.q[row * head_size..][..head_size], k, v, self.scale)
    }
}

/// `array[window.sequences, .., part, ..]` of an array `[B, heads, length, width]`.
fn cut<T: Copy>(
    array: &[T],
    window: &Window,
    heads: usize,
    length: usize,
    part: Range<usize>,
    width: usize,
) -> Vec<T> {
    let planes = window.sequences.start * heads..window.sequences.end * heads;
    let pieces = planes.map(|plane| &array[(plane * length + part.start) * width..][..part.len() * width]);
    pieces.collect::<Vec<_>>().concat()
}

fn place([heads, queries]: [usize; 2], row: usize, element: usize) -> String {
    format!("out[{}, {}, {}, {element}]", row / queries / heads, row / queries % heads, row % queries)
}

/// Runs the whole scene and then `windows` of its last sequence, through the planner and in changing layouts.
pub fn run_planned(device: &Device, scene: &mut Scene, windows: &[Range<usize>]) -> Result<()> {
    let plan = scene.plan(device, None)?;
    scene.run(Operands { device, spacing: Spacing::Contiguous }, &plan, &scene.whole(), 0)?;
    windows.iter().enumerate().try_for_each(|(index, queries)| {
        let operands = Operands { device, spacing: Spacing::ALL[(index + 1) % Spacing::ALL.len()] };
        scene.run(operands, &plan, &scene.last(queries.clone()), index % 3)
    })
}
