//! The suite `recurrent`: the short convolution and the gated delta rule.
//!
//! Some sequences are first taken whole, in one call, and held against the f64 reference. Then they are taken in random steps, with
//! drafts of NaN that are rejected, and each token must get the bits that it had.

use anyhow::{Result, ensure};
use flatmul::{DType, DeltaRule, Plan, ShortConvolution, StateSlots};
use flatmul_core::dtype::{FLOATS, bytes_of, round};
use flatmul_core::problem::{self, Convolution};
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Sum};

use super::Depth;
use super::cases::Cases;
use super::guarded::{Guarded, Operands, Spacing};
use crate::judge::{Tolerance, in_matrix, same_bits};

const SUITE: &str = "recurrent";
/// The most tokens that a sequence takes back.
const UNDO: usize = 19;
/// Enough for a replay, a certain token and a draft.
const LOG_ROWS: usize = 2 * UNDO + 1;
const SLOTS: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Subject {
    /// With its channels.
    Convolution(Convolution, usize),
    Delta(problem::DeltaRule),
}

impl Subject {
    fn dtype(self) -> DType {
        match self {
            Self::Convolution(problem, _) => problem.dtype,
            Self::Delta(problem) => problem.dtype,
        }
    }

    /// The elements in a token's row of inputs, and in its output.
    fn widths(self) -> [usize; 2] {
        match self {
            Self::Convolution(_, channels) => [channels; 2],
            Self::Delta(problem::DeltaRule { key_heads, value_heads, key_size, value_size, .. }) => {
                [2 * key_heads * key_size + value_heads * (value_size + 2), value_heads * value_size]
            }
        }
    }
}

fn convolution_of(Convolution { dtype, taps, silu }: Convolution) -> ShortConvolution {
    let plain = ShortConvolution::new(dtype, taps);
    if silu { plain.silu() } else { plain }
}

fn delta_of(problem: problem::DeltaRule) -> DeltaRule {
    let problem::DeltaRule { dtype, key_heads, value_heads, key_size, value_size, tiled } = problem;
    let plain = DeltaRule::new(dtype, key_heads, value_heads, key_size, value_size);
    if tiled { plain.tiled_heads() } else { plain }
}

/// A plan with its pools, which start as NaNs.
enum Planned {
    Convolution { plan: Plan<ShortConvolution>, history: Guarded },
    Delta { plan: Plan<DeltaRule>, problem: problem::DeltaRule, pools: Box<[Guarded; 2]> },
}

/// One sequence's part of a call.
#[derive(Clone, Default)]
struct Part {
    slot: i32,
    position: usize,
    /// The tokens in its state, before the call and after.
    counts: [usize; 2],
    rows: Vec<f32>,
}

struct Bench<'d> {
    operands: Operands<'d>,
    subject: Subject,
    planned: Planned,
    /// The convolution's weights, or the decay.
    weights: (Vec<f32>, Guarded),
}

impl<'d> Bench<'d> {
    fn new(operands: Operands<'d>, subject: Subject) -> Result<Self> {
        let (device, mut random) = (operands.device, Random::new(1));
        let (planned, shape, weights) = match subject {
            Subject::Convolution(problem @ Convolution { dtype, taps, .. }, channels) => {
                let history = operands.output(dtype, &[SLOTS, taps - 1 + UNDO, channels])?;
                let planned = Planned::Convolution { plan: device.plan(convolution_of(problem))?, history };
                (planned, [taps, channels], random.normals(taps * channels, 1.0))
            }
            Subject::Delta(problem @ problem::DeltaRule { value_heads, key_size, value_size, .. }) => {
                let dense = Operands { spacing: Spacing::Contiguous, ..operands };
                let pools = Box::new([
                    dense.output(DType::F32, &[SLOTS, value_heads, key_size, value_size])?,
                    operands.output(DType::F32, &[SLOTS, LOG_ROWS, value_heads, problem.entry_size()])?,
                ]);
                // Some heads remember for a hundred tokens, and some for one.
                let rates = (0..value_heads).map(|head| [-5.0, 0.0, -2.5][head % 3]);
                let decay = rates.chain(random.normals(value_heads, 1.0)).collect();
                (
                    Planned::Delta { plan: device.plan(delta_of(problem))?, problem, pools },
                    [2, value_heads],
                    decay,
                )
            }
        };
        let stored = operands.input(DType::F32, &shape, &weights)?;
        Ok(Self { operands, subject, planned, weights: (weights, stored) })
    }

    /// The rows of a sequence. One token is all zeros, and one is far larger than the others.
    fn sequence(&self, tokens: usize, random: &mut Random) -> Vec<f32> {
        let deviation = |token| match token {
            3 => 0.0,
            7 => 40.0,
            _ => 1.5,
        };
        let rows = (0..tokens).flat_map(|token| random.normals(self.subject.widths()[0], deviation(token)));
        rows.map(|value| round(self.subject.dtype(), value)).collect()
    }

    fn reference(&self, rows: &[f32]) -> Vec<Sum> {
        match self.subject {
            Subject::Convolution(own, channels) => {
                reference::convolution(rows, &self.weights.0, channels, own.silu)
            }
            Subject::Delta(problem) => reference::delta_rule(&problem, rows, &self.weights.0),
        }
    }

    /// Each part's output. The call has a log only if a part needs one. `spoil` may change the starts.
    fn call(&mut self, parts: &[Part], spoil: impl Fn(&mut [i32])) -> Result<Vec<Vec<u8>>> {
        let (operands, dtype, [inputs, outputs]) =
            (self.operands, self.subject.dtype(), self.subject.widths());
        let tokens = |part: &Part| part.rows.len() / inputs;
        let mut starts = vec![0];
        parts.iter().for_each(|part| starts.push(starts[starts.len() - 1] + tokens(part) as i32));
        let rows = starts[parts.len()] as usize;
        spoil(&mut starts);
        let integers = |values: Vec<i32>| operands.bytes(DType::I32, &[values.len()], bytes_of(&values));
        let each = |number: fn(&Part) -> i32| integers(parts.iter().map(number).collect());
        let (starts, slots, positions) =
            (integers(starts)?, each(|own| own.slot)?, each(|own| own.position as i32)?);
        let (before, after) = (each(|own| own.counts[0] as i32)?, each(|own| own.counts[1] as i32)?);
        let sequences = StateSlots::new(starts.view()?, slots.view()?, positions.view()?);
        // Each call here ends with a read, so the declaration is always true.
        let sequences = if rows.is_multiple_of(2) { sequences.settled() } else { sequences };

        let x = Vec::from_iter(parts.iter().flat_map(|part| part.rows.iter().copied()));
        let (x, mut y) =
            (operands.input(dtype, &[rows, inputs], &x)?, operands.output(dtype, &[rows, outputs])?);
        let (x, weights) = (x.view()?, self.weights.1.view()?);
        match &mut self.planned {
            Planned::Convolution { plan, history } => {
                plan.call(x, weights, history.view_mut()?, sequences, y.view_mut()?).run()?
            }
            Planned::Delta { plan, problem, pools } => {
                let (keys, values) = (
                    [rows, problem.key_heads, problem.key_size],
                    [rows, problem.value_heads, problem.value_size],
                );
                let mut first = 0;
                let mut take = |shape: &[usize]| {
                    let columns = first..first + shape[1..].iter().product::<usize>();
                    first = columns.end;
                    x.narrow(1, columns)?.reshape(shape)
                };
                let (qkv, gates) = (
                    [take(&keys)?, take(&keys)?, take(&values)?],
                    [take(&values[..2])?, take(&values[..2])?],
                );
                let [state, log] = &mut **pools;
                let call = plan.call(
                    qkv,
                    gates,
                    weights,
                    state.view_mut()?,
                    sequences,
                    y.view_mut()?.reshape(&values)?,
                );
                match parts.iter().all(|part| part.counts == [part.position, part.position + tokens(part)]) {
                    true => call.run()?,
                    false => call.rollback(log.view_mut()?, before.view()?, after.view()?).run()?,
                }
            }
        }
        let mut all = y.read()?;
        Ok(parts.iter().map(|part| all.drain(..tokens(part) * outputs * dtype.size()).collect()).collect())
    }

    /// The first pool, once the guards of all are found whole.
    fn pool(&self) -> Result<Vec<u8>> {
        match &self.planned {
            Planned::Convolution { history, .. } => history.read(),
            Planned::Delta { pools, .. } => pools[1].read().and(pools[0].read()),
        }
    }
}

fn check(operands: Operands<'_>, subject: Subject, lengths: [usize; 3]) -> Result<()> {
    let (mut random, dtype, [inputs, outputs]) = (Random::new(2), subject.dtype(), subject.widths());
    let mut bench = Bench::new(operands, subject)?;
    let whole = [0, 1, 2].map(|index| Part {
        slot: [4, 0, 2][index],
        position: 0,
        counts: [0, lengths[index]],
        rows: bench.sequence(lengths[index], &mut random),
    });
    let truth = bench.call(&whole, |_| ())?;
    for (part, got) in whole.iter().zip(&truth) {
        Tolerance::RECURRENT.judge(dtype, got, &bench.reference(&part.rows), in_matrix(outputs))?;
    }
    let states = bench.pool()?;

    let mut bench = Bench::new(Operands { spacing: operands.spacing.next(), ..operands }, subject)?;
    // For each sequence: its position, and the tokens in its state.
    let mut progress = [[0; 2]; 3];
    while progress != lengths.map(|length| [length; 2]) {
        let (mut parts, mut kept) = (Vec::new(), Vec::new());
        for index in (0..3).rev() {
            let ([position, before], left) = (progress[index], lengths[index] - progress[index][0]);
            let good = [0, 1, 1 + random.below(UNDO), 2 * UNDO][random.below(4)].min(left);
            let bad = [0, random.below(UNDO + 1)][random.below(2)];
            let (reached, bad) =
                (position + good, if position + good + bad - before > LOG_ROWS { 0 } else { bad });
            let earliest =
                if reached - before > LOG_ROWS { reached } else { before.max(reached.saturating_sub(UNDO)) };
            let after = [earliest, earliest + random.below(reached - earliest + 1), reached][random.below(3)];
            let rows =
                [&whole[index].rows[position * inputs..reached * inputs], &vec![f32::NAN; bad * inputs]]
                    .concat();
            parts.push(Part { slot: whole[index].slot, position, counts: [before, after], rows });
            kept.push((index, position..reached));
            progress[index] = [reached, after];
        }
        parts.push(Part { slot: -1, counts: [0, 1], rows: vec![f32::NAN; inputs], ..Part::default() });
        let (got, bytes) = (bench.call(&parts, |_| ())?, outputs * dtype.size());
        ensure!(got[3].iter().all(|&byte| byte == 0), "padding does not give zeros");
        for (got, (index, tokens)) in got.iter().zip(kept) {
            let (wanted, other) = (&truth[index][tokens.start * bytes..tokens.end * bytes], "in one call");
            let place = |at| {
                format!(
                    "element {} of token {} of sequence {index}",
                    at % outputs,
                    tokens.start + at / outputs
                )
            };
            same_bits(dtype, &got[..wanted.len()], wanted, other, place)?;
        }
    }
    let stepped = bench.pool()?;
    match subject {
        Subject::Delta(_) => same_bits(DType::F32, &stepped, &states, "in one call", |at| {
            format!("element {at} of the states")
        }),
        // Rejected inputs stay in the ring.
        Subject::Convolution(..) => Ok(()),
    }
}

/// Each bad number sets the status word, changes no slot, and leaves the sequence before it alone.
fn check_bad_numbers(operands: Operands<'_>, subject: Subject) -> Result<()> {
    let (mut bench, device) = (Bench::new(operands, subject)?, operands.device);
    let good = Part { slot: 1, position: 0, counts: [0, 2], rows: bench.sequence(2, &mut Random::new(3)) };
    let (truth, pool) = (bench.call(std::slice::from_ref(&good), |_| ())?.remove(0), bench.pool()?);
    let placed = |slot, position, counts| Part { slot, position, counts, ..good.clone() };
    let mut bad = vec![
        (placed(SLOTS as i32, 0, [0, 2]), 4),
        (placed(-2, 0, [0, 2]), 4),
        (placed(0, 1 << 31, [0, 2]), 4),
    ];
    if let Subject::Delta(_) = subject {
        let counts = [
            (5, [6, 7]),
            (5, [5, 4]),
            (5, [5, 8]),
            (LOG_ROWS + 1, [0, LOG_ROWS + 3]),
            (LOG_ROWS - 1, [0, 0]),
        ];
        bad.extend(counts.map(|(position, counts)| (placed(0, position, counts), 4)));
    }
    bad.extend([1, 5, -1].map(|end| (placed(0, 0, [0, 2]), end)));
    for (part, end) in bad {
        let case =
            format!("slot {}, position {}, counts {:?} and end {end}", part.slot, part.position, part.counts);
        let got = bench.call(&[good.clone(), part], |starts| starts[2] = end)?;
        ensure!(!device.take_status()?.is_ok(), "{case} do not set the status word");
        ensure!(got[0] == truth && bench.pool()? == pool, "{case} change another sequence, or a slot");
        // Rows that no sequence has keep their NaNs.
        ensure!(got[1].iter().all(|&byte| byte == if end == 4 { 0 } else { 0xFF }), "{case} give wrong rows");
    }
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) {
    let convolutions = [(4, 150, true), (2, 1, false), (8, 515, true), (1, 33, false), (4, 1024, true)];
    let deltas = [[2, 4, 32, 64], [1, 3, 128, 128], [2, 6, 64, 32], [1, 1, 256, 96], [3, 3, 192, 32]];
    for index in 0..if cases.depth == Depth::Light { 1 } else { deltas.len() } {
        let (dtype, (taps, channels, silu)) = (FLOATS[2 - index % 3], convolutions[index]);
        let [key_heads, value_heads, key_size, value_size] = deltas[index];
        let convolution = Convolution { dtype, taps, silu };
        let delta =
            problem::DeltaRule { dtype, key_heads, value_heads, key_size, value_size, tiled: index == 2 };
        let operands = Operands { device: cases.device, spacing: Spacing::ROWS[index % 3] };
        let lengths = if cases.depth.is_small() { [50, 1, 17] } else { [300, 1, 49] };
        let subjects = [
            (
                Subject::Convolution(convolution, channels),
                "convolution",
                cases.planned_sources(convolution),
                cases.kernels::<Convolution>().len(),
            ),
            (
                Subject::Delta(delta),
                "delta",
                cases.planned_sources(delta),
                cases.kernels::<problem::DeltaRule>().len(),
            ),
        ];
        for (subject, name, sources, _) in subjects.into_iter().filter(|own| own.3 > 0) {
            cases.add(SUITE, Some(name.into()), format!("{subject:?}"), sources.clone(), move || {
                check(operands, subject, lengths)
            });
            if index == 0 {
                let body = move || check_bad_numbers(operands, subject);
                cases.add_alone(SUITE, Some(name.into()), "numbers out of range", sources, body);
            }
        }
    }
}
