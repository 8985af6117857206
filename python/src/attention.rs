//! Attention.

use flatmul::CacheLayout;
use pyo3::prelude::*;

use crate::array::{Array, optional};
use crate::attention_key::Key;
use crate::cache::{Cache, Numbers, sequences};
use crate::device::{Device, bound};
use crate::stream::{Stream, run};
use crate::{Failure, Outcome};

/// The scale, the kind of mask, the window, the soft cap, the precision, the settled keys, the cache's layout, and the most
/// queries of a sequence.
type Options = (f32, String, Option<usize>, Option<f32>, Option<String>, usize, String, usize);

/// `outputs` are the result and the log-sum-exp, and `scores` the mask and the sinks.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "the call's operands")]
pub fn attention(
    py: Python<'_>,
    device: &Device,
    qkv: (Array, Cache, Cache),
    outputs: (Array, Option<Array>),
    scores: [Option<Array>; 2],
    numbers: Numbers,
    options: Options,
    stream: Stream<'_>,
) -> Outcome {
    let (scale, mask, window, cap, precision, settled, layout, queries) = options;
    let ((q, k, v), (mut out, mut log_sum_exp), [_, _, starts, _, table]) = (&qkv, outputs, &numbers);
    let (layout, sizes): (CacheLayout, _) = (layout.parse()?, [q.columns(), out.columns()]);
    let cache = k.kind(layout, sizes[0])?;
    if v.kind(layout, sizes[1])? != cache {
        return Err(Failure::value("keys and values must be quantized alike"));
    }
    let keys = k.0.size(2).saturating_mul(table.as_ref().map_or(1, |table| table.size(1)));
    let batch = starts.as_ref().map_or(q.size(0), |starts| starts.size(0).saturating_sub(1));
    let key = Key {
        dtype: q.dtype(),
        heads: [q.size(1), k.0.size(1), sizes[0], sizes[1]],
        bounds: [bound(batch, 1), bound(queries, 1), bound(keys, 1024)],
        mask: mask.parse()?,
        tokens: starts.as_ref().map(|_| bound(q.size(0), 1)),
        cache,
        window,
        cap_bits: cap.map(f32::to_bits),
        precision: precision.map(|name| name.parse()).transpose()?,
    };
    let plan = device.attention.get(py, &device.inner, key, || key.operation())?;
    let inputs = || scores.iter().chain(&numbers).flatten().chain(k.arrays()).chain(v.arrays()).chain([q]);
    let others = Vec::from_iter(log_sum_exp.iter().flat_map(|_| inputs()));
    let log_sum_exp =
        log_sum_exp.as_mut().map(|own| own.view_mut(device, others.into_iter().chain([&out]))).transpose()?;
    let mut call =
        plan.call(q.view(device)?, k.0.view(device)?, v.0.view(device)?, out.view_mut(device, inputs())?);
    if let (Some([key_scales, key_biases]), Some([value_scales, value_biases])) = (&k.1, &v.1) {
        call = call.key_groups(key_scales.view(device)?, key_biases.view(device)?);
        call = call.value_groups(value_scales.view(device)?, value_biases.view(device)?);
    }
    let call = optional(&scores[0], device)?.into_iter().fold(call, |call, mask| call.mask(mask));
    let call = optional(&scores[1], device)?.into_iter().fold(call, |call, sinks| call.sinks(sinks));
    let call = log_sum_exp.into_iter().fold(call, |call, own| call.log_sum_exp(own));
    let indexed = numbers.iter().any(Option::is_some) || key.mask == flatmul::Mask::Tree;
    let call = call
        .scale(scale)
        .key_scale(k.2)
        .value_scale(v.2)
        .sequences(sequences(&numbers, device)?)
        .settled_keys(settled);
    run(py, device, &plan, call, stream, indexed)
}
