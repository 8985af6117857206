//! One set of queries, keys, values and masks, with what attention over it must give.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use flatmul::{DType, Mask, View, quantize};
use flatmul_core::MAX_EXTENT;
use flatmul_core::dtype::{round, to_bytes, to_floats};
use flatmul_core::options::error_ceiling;
use flatmul_core::problem::{Attention, CacheFormat};
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Scoring, Sum};
use flatmul_runtime::inspect;

use crate::data::normals;
use crate::data::shuffle;
use crate::judge::{ELEMENT_MULTIPLE, Tolerance, exactly};

/// The multiply-adds that a scene's reference may take. Beyond them, only a sample of rows is judged.
const REFERENCE_WORK: usize = 1 << 25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scores {
    /// Standard normal, under the default scale.
    #[default]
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

/// What a problem leaves open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Twists {
    pub scores: Scores,
    pub sinks: bool,
    /// Whether stretches of keys and values are far smaller or larger than the rest, and later scores spread wider.
    pub uneven: bool,
    /// Whether the sequences before the last have fewer keys and queries.
    pub ragged: bool,
    /// The queries of each sequence, if they follow no rule.
    pub mix: &'static [usize],
    /// The position of each sequence's key 0.
    pub origin: usize,
    /// The axes of `[B, H, Lq, Lk]` along which a mask's array has one element.
    pub broadcast: [bool; 4],
    /// The first parents of a tree. The others are random.
    pub parents: &'static [i32],
}

/// Keys or values `[B, Hkv, Lk, ..]`.
pub struct Cached {
    /// What was appended.
    pub given: Vec<u8>,
    /// The elements, and then any scales and biases, with their types and the bytes of a row.
    pub planes: Vec<(DType, usize, Vec<u8>)>,
    /// Of an FP8 cache, and otherwise 1.
    pub scale: f32,
    /// What they stand for.
    floats: Vec<f32>,
}

/// The scales of an FP8 cache's keys and values. Some normal keys saturate, and some values are subnormal.
const FP8_SCALES: [f32; 2] = [0.0071, 1.7];

impl Cached {
    fn new(problem: &Attention, floats: Vec<f32>, width: usize, fp8_scale: f32) -> Result<Self> {
        let (dtype, given) = (problem.dtype, to_bytes(problem.dtype, &floats));
        let format = match problem.cache.format {
            Some(CacheFormat::Affine(format)) => format,
            Some(CacheFormat::Fp8) => {
                let code = |value| CacheFormat::fp8_code(value, fp8_scale);
                let codes = Vec::from_iter(to_floats(dtype, &given).into_iter().map(code));
                let floats = reference::fp8_values(&codes, fp8_scale);
                return Ok(Self { planes: vec![(DType::U8, width, codes)], scale: fp8_scale, given, floats });
            }
            None => {
                let planes = vec![(dtype, width * dtype.size(), given.clone())];
                return Ok(Self { planes, scale: 1.0, given, floats });
            }
        };
        let stored = quantize(View::from_bytes(&given, dtype, &[floats.len() / width, width])?, format)?;
        let matrix = inspect::matrix(&stored);
        let values = (0..matrix.rows()).flat_map(|row| reference::weight_row(&matrix, row));
        let planes = [DType::U32, dtype, dtype]
            .into_iter()
            .zip(matrix.encoding().row_bytes(width))
            .zip(matrix.planes());
        let planes = planes.map(|((dtype, bytes), plane)| (dtype, bytes, plane.to_vec())).collect();
        Ok(Self {
            floats: values.map(|value| round(dtype, value as f32)).collect(),
            planes,
            scale: 1.0,
            given,
        })
    }
}

pub struct Scene {
    pub problem: Attention,
    pub twists: Twists,
    pub scale: f32,
    pub q: Vec<f32>,
    pub k: Cached,
    pub v: Cached,
    /// Empty, or one for each head.
    pub sinks: Vec<f32>,
    /// `[B, Lq]`, under a tree mask.
    pub parents: Vec<i32>,
    /// For [`Scores::Pointed`], the row of `v` that each row of `q` picks.
    targets: Vec<Option<usize>>,
}

/// Positions that are worth trying: the first, one just before a deal starts over, and nearly the last.
pub const ORIGINS: [usize; 3] = [0, 4096 - 37, MAX_EXTENT - 20_001];

impl Scene {
    pub fn new(problem: Attention, twists: Twists) -> Result<Self> {
        let Attention { batch, queries, keys, heads, kv_heads, head_size, value_size, dtype, .. } = problem;
        let mut random = Random::new((keys as u64) << 32 ^ (queries * heads + head_size) as u64);
        let mut draw = |count| normals(&mut random, dtype, count, 1.0);
        let (rows, entries) = (batch * heads * queries, batch * kv_heads * keys);
        let (q, mut k, mut v) =
            (draw(rows * head_size), draw(entries * head_size), draw(entries * value_size));
        let sinks = draw(heads * usize::from(twists.sinks)).iter().map(|sink| 2.0 * sink).collect();
        for entry in (0..entries).filter(|_| twists.uneven) {
            let own =
                if entry % 70 == 3 { 2f32.powi(-12) } else { 2f32.powi((3 * (entry % keys) / keys) as i32) };
            k[entry * head_size..][..head_size].iter_mut().for_each(|element| *element *= own);
            let own =
                2f32.powi([0, -60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 40][(keys - 1 - entry % keys) / 7 % 13]);
            v[entry * value_size..][..value_size].iter_mut().for_each(|element| *element *= own);
        }
        let pointed = twists.scores == Scores::Pointed;
        k.iter_mut().filter(|_| pointed).for_each(|value| *value = value.signum());
        let parent = |node: usize| {
            let (node, near) = (node % queries, random.below(3));
            twists
                .parents
                .get(node)
                .copied()
                .unwrap_or([random.below(node + 1), node][near.min(1)] as i32 - 1)
        };
        let parents = (0..batch * queries * usize::from(problem.mask == Mask::Tree)).map(parent).collect();
        let unit = (head_size as f64).sqrt().recip() as f32;
        let k = Cached::new(&problem, k, head_size, FP8_SCALES[0])?;
        let v = Cached::new(&problem, v, value_size, FP8_SCALES[1])?;
        let scale = [unit, -unit, 0.0, 8.0][twists.scores as usize];
        let mut scene = Self { problem, twists, scale, q, k, v, sinks, parents, targets: Vec::new() };
        for row in (0..rows).filter(|_| pointed) {
            let biases = scene.biases(row);
            let seen: Vec<_> = (0..biases.len()).filter(|&key| biases[key].is_finite()).collect();
            let pick = |last| [0, last, random.below(last + 1)][random.below(5).min(2)];
            let target =
                seen.len().checked_sub(1).map(pick).map(|i| row / queries / problem.ratio() * keys + seen[i]);
            if let Some(target) = target {
                scene.q[row * head_size..][..head_size]
                    .copy_from_slice(&scene.k.floats[target * head_size..][..head_size]);
            }
            scene.targets.push(target);
        }
        Ok(scene)
    }

    /// A sequence's keys and queries.
    pub fn counts(&self, sequence: usize) -> [usize; 2] {
        let Attention { batch, queries, keys, .. } = self.problem;
        let shorter = if self.twists.ragged { (batch - 1 - sequence) % 3 } else { 0 };
        let own = self.twists.mix.get(sequence).copied().unwrap_or([queries, queries, queries / 2][shorter]);
        [[keys, keys * 2 / 3, keys / 7][shorter], own]
    }

    /// The element of the mask's array at `[sequence, head, query, key]`, as what it adds to the score.
    pub fn array(&self, index: [usize; 4]) -> f32 {
        let [sequence, head, query, key] =
            std::array::from_fn(|axis| if self.twists.broadcast[axis] { 0 } else { index[axis] as u64 });
        let mut row = Random::new(sequence << 40 | head << 20 | query);
        let mut random = Random::new(row.below(1 << 30) as u64 ^ key << 32);
        // Some rows see nothing, and some miss long stretches.
        let hidden = (query + 2 * head + sequence) % 7 == 1 || (row.below(2) == 0 && key / 150 % 2 == 1);
        match self.problem.mask {
            _ if hidden || random.below(4) == 0 => f32::NEG_INFINITY,
            // bf16 and f16 both hold these.
            Mask::Additive => (random.below(65) as f32 - 32.0) / 16.0,
            _ => 0.0,
        }
    }

    /// What is added to one row's score of each of its sequence's keys.
    pub fn biases(&self, row: usize) -> Vec<f32> {
        let Attention { queries, heads, mask, window, .. } = self.problem;
        let (sequence, head, query) = (row / queries / heads, row / queries % heads, row % queries);
        let [keys, own_queries] = self.counts(sequence).map(|count| count as isize);
        let (root, window) = (keys - own_queries, window.unwrap_or(usize::MAX));
        let parent = |&node: &isize| {
            self.parents.get(sequence * queries + node as usize).filter(|&&p| p >= 0).map(|&p| p as isize)
        };
        let mut path: Vec<_> = std::iter::successors(Some(query as isize), parent).collect();
        path.reverse();
        let position = root + if mask == Mask::Tree { path.len() - 1 } else { query } as isize;
        let bias = |key: isize| {
            let stands_at = match mask {
                Mask::Causal => Some(key).filter(|&key| key <= position),
                Mask::Tree if key >= root => {
                    path.iter().position(|&node| root + node == key).map(|depth| root + depth as isize)
                }
                _ => Some(key),
            };
            match mask {
                _ if query as isize >= own_queries => f32::NEG_INFINITY,
                _ if stands_at.is_none_or(|at| at.abs_diff(position) >= window) => f32::NEG_INFINITY,
                Mask::Boolean | Mask::Additive => self.array([sequence, head, query, key as usize]),
                _ => 0.0,
            }
        };
        (0..keys).map(bias).collect()
    }

    /// Judges the whole scene's output and log-sum-exp.
    pub fn judge(&self, out: &[u8], log_sum_exp: &[u8]) -> Result<()> {
        let Attention { queries, keys, heads, head_size, value_size, dtype, precision, .. } = self.problem;
        let (count, width) = (self.q.len() / head_size, value_size * dtype.size());
        let affordable = (REFERENCE_WORK / (keys * (head_size + value_size)).max(1)).max(8);
        let mut rows: Vec<_> = (0..count).collect();
        if count > affordable && self.targets.is_empty() {
            shuffle(&mut rows[1..count - 1], &mut Random::new(4));
            rows.drain(affordable - 1..count - 1);
            rows.sort_unstable();
            let values = to_floats(dtype, out);
            if let Some(i) = values.iter().position(|value| !value.is_finite()) {
                bail!("{} is {}", place([heads, queries], i / value_size, i % value_size), values[i]);
            }
        }
        let got = rows.iter().map(|row| &out[row * width..][..width]).collect::<Vec<_>>().concat();
        let (wanted, logarithms): (Vec<_>, Vec<_>) = rows.iter().map(|&row| self.reference(row)).unzip();
        // The error of a score shows in a whole row, and the rounding of a value in a whole column.
        let samples = rows.len().min(value_size) * self.problem.span(1).min(value_size) / 2;
        let ceiling = error_ceiling(precision, dtype);
        Tolerance { ceiling, samples }.judge(dtype, &got, &wanted.concat(), |i| {
            place([heads, queries], rows[i / value_size], i % value_size)
        })?;
        let found = to_floats(DType::F32, log_sum_exp);
        for (row, wanted) in rows.into_iter().zip(logarithms).filter_map(|(row, wanted)| Some((row, wanted?)))
        {
            let got = f64::from(found[row]);
            let near = got == wanted || (got - wanted).abs() <= ELEMENT_MULTIPLE * ceiling;
            ensure!(near, "the log-sum-exp of {} is {got}, not {wanted}", place([heads, queries], row, 0));
        }
        Ok(())
    }

    /// A row's output and, unless its scores are huge, their log-sum-exp.
    fn reference(&self, row: usize) -> (Vec<Sum>, Option<f64>) {
        let Attention { queries, keys, heads, head_size, value_size, capped, .. } = self.problem;
        if let Some(Some(target)) = self.targets.get(row) {
            // The other keys leave a trace far below the smallest value that is drawn.
            let sum = |&value: &f32| Sum { norm: f64::from(value.abs()).max(1e-6), ..exactly(value) };
            return (self.v.floats[target * value_size..][..value_size].iter().map(sum).collect(), None);
        }
        let first = row / queries / self.problem.ratio() * keys;
        let (k, v) = (&self.k.floats[first * head_size..], &self.v.floats[first * value_size..]);
        let (cap, sink) =
            (capped.then_some(inspect::SOFT_CAP), self.sinks.get(row / queries % heads).copied());
        let scoring = Scoring { scale: self.scale, cap, biases: &self.biases(row), sink };
        let (sums, log_sum_exp) =
            reference::attention(&self.q[row * head_size..][..head_size], k, (v, value_size), scoring);
        (sums, Some(log_sum_exp))
    }

    pub fn whole(&self) -> Part {
        Part { sequences: 0..self.problem.batch, queries: 0..self.problem.queries }
    }

    /// The last sequence's queries in `queries`, and any more without which their positions would change.
    pub fn last(&self, mut queries: Range<usize>) -> Part {
        match self.problem.mask {
            Mask::Causal => {}
            Mask::Tree => queries.start = 0,
            _ if self.problem.window.is_some() => queries.end = self.problem.queries,
            _ => {}
        }
        Part { sequences: self.problem.batch - 1..self.problem.batch, queries }
    }
}

/// Some queries of some sequences.
#[derive(Clone, Debug)]
pub struct Part {
    pub sequences: Range<usize>,
    pub queries: Range<usize>,
}

impl Part {
    /// Its rows of an array `[B, H, Lq, width]`.
    pub fn cut<T: Copy>(&self, array: &[T], problem: &Attention, width: usize) -> Vec<T> {
        let planes = self.sequences.start * problem.heads..self.sequences.end * problem.heads;
        let rows = |plane| {
            &array[(plane * problem.queries + self.queries.start) * width..][..self.queries.len() * width]
        };
        planes.map(rows).collect::<Vec<_>>().concat()
    }
}

pub fn place([heads, queries]: [usize; 2], row: usize, element: usize) -> String {
    format!("out[{}, {}, {}, {element}]", row / queries / heads, row / queries % heads, row % queries)
}
