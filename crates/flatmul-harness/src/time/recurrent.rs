//! Times a recurrent layer: the short convolution, and the delta rule on its output.

use anyhow::Result;
use flatmul::{DType, DeltaRule, Device, ShortConvolution, StateSlots, View};
use flatmul_core::backend::Work;
use flatmul_core::dtype::{to_bytes, to_floats};
use flatmul_core::problem::{self, Problem};
use flatmul_core::random::Random;
use flatmul_core::{Precision, reference};
use flatmul_runtime::inspect;

use super::{Rotation, Timing, check_size, copies_needed, default_budget};
use crate::judge::{Tolerance, in_matrix};

const TAPS: usize = 4;
/// The first tokens of the first sequence, which are held against the reference.
const CHECKED: usize = 20;

/// The time of both for `sequences` prompts of `tokens`, which start at position 0 and leave their states in memory.
pub fn recurrent_layer(
    device: &Device,
    problem: problem::DeltaRule,
    sequences: usize,
    tokens: usize,
) -> Result<Timing> {
    problem.validate()?;
    let problem::DeltaRule { dtype, key_heads, value_heads, key_size, value_size, .. } = problem;
    let (keys, values, rows) =
        (key_heads * key_size, value_heads * value_size, sequences.saturating_mul(tokens));
    let (channels, backend, mut random) = (2 * keys + values, inspect::backend(device), Random::new(1));
    check_size("the inputs", &[rows, channels, size_of::<f32>()])?;
    check_size("the states", &[sequences, key_size, values, size_of::<f32>()])?;
    let state_bytes = sequences * key_size * values * size_of::<f32>();
    let mut normals = |dtype, shape: [usize; 2], deviation| {
        let bytes = to_bytes(dtype, &random.normals(shape[0] * shape[1], deviation));
        anyhow::Ok((device.upload(View::from_bytes(&bytes, dtype, &shape)?)?, to_floats(dtype, &bytes)))
    };
    let (raw, taps) =
        (normals(dtype, [rows, channels], 1.0)?.0, normals(DType::F32, [TAPS, channels], 0.5)?.0);
    let (gates, decay) =
        (normals(dtype, [rows, 2 * value_heads], 1.0)?, normals(DType::F32, [2, value_heads], 1.0)?);
    let numbers = |count: usize, step: usize| {
        device.upload(View::from_slice(
            &Vec::from_iter((0..count).map(|index| (index * step) as u32)),
            &[count],
        )?)
    };
    let (starts, slots, positions) =
        (numbers(sequences + 1, tokens)?, numbers(sequences, 1)?, numbers(sequences, 0)?);
    let copies = copies_needed(backend, state_bytes);
    let pools =
        (0..copies).map(|_| device.zeros(DType::F32, &[sequences, value_heads, key_size, value_size]));
    let (mut states, mut history) =
        (pools.collect::<Result<Vec<_>, _>>()?, device.zeros(dtype, &[sequences, TAPS - 1, channels])?);
    let (mut mixed, mut y) =
        (device.zeros(dtype, &[rows, channels])?, device.zeros(dtype, &[rows, value_heads, value_size])?);
    let convolution = device.plan(ShortConvolution::new(dtype, TAPS).silu())?;
    let rule = device.plan(DeltaRule::new(dtype, key_heads, value_heads, key_size, value_size))?;

    let work = Work {
        bytes: state_bytes as f64,
        operations: (7 * rows * key_size * values) as f64,
        dtype,
        precision: Precision::Exact,
    };
    let floor_micros = backend.floor_micros(work);
    let micros = Rotation { copies, next: 0 }.median(
        backend,
        3.0 * floor_micros,
        default_budget(backend),
        |copy| {
            let sequences = StateSlots::new(starts.view(), slots.view(), positions.view());
            convolution
                .call(raw.view(), taps.view(), history.view_mut(), sequences, mixed.view_mut())
                .run()?;
            let part = |first: usize, heads: usize, size: usize| {
                mixed.view().narrow(1, first..first + heads * size)?.reshape(&[rows, heads, size])
            };
            let qkv = [
                part(0, key_heads, key_size)?,
                part(keys, key_heads, key_size)?,
                part(2 * keys, value_heads, value_size)?,
            ];
            let [a, b] = [0, value_heads].map(|first| gates.0.view().narrow(1, first..first + value_heads));
            rule.call(qkv, [a?, b?], decay.0.view(), states[copy].view_mut(), sequences, y.view_mut()).run()
        },
    )?;

    let checked = 0..tokens.min(CHECKED);
    let mixed = to_floats(dtype, &mixed.view().narrow(0, checked.clone())?.bytes()?);
    let inputs = mixed
        .chunks(channels)
        .zip(gates.1.chunks(2 * value_heads))
        .flat_map(|(qkv, gates)| [qkv, gates].concat());
    let wanted = reference::delta_rule(&problem, &Vec::from_iter(inputs), &decay.1);
    Tolerance::RECURRENT.judge(dtype, &y.view().narrow(0, checked)?.bytes()?, &wanted, in_matrix(values))?;
    Ok(Timing { kernel: "convolution+delta".into(), micros, floor_micros, predicted_micros: floor_micros })
}
