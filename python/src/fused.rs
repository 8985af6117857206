//! Products with the operations around them.

use flatmul::{CacheLayout, DType, Fused, Heads, Matmul, Precision};
use pyo3::prelude::*;

use crate::Outcome;
use crate::array::{Array, optional};
use crate::cache::{Cache, Kind};
use crate::device::bound;
use crate::layers::{activation, pairing};
use crate::stream::{Stream, run};
use crate::weights::Weights;

/// A norm's weight and its epsilon.
type Norm = Option<(Array, f32)>;

/// The counts of the heads of Q, K and V and their size; their norm; the positions, the table and whether pairs are adjacent;
/// and the caches of keys and values with the slots.
#[derive(FromPyObject)]
pub struct HeadOperands([usize; 4], Norm, Option<(Array, Array, bool)>, Option<(Cache, Cache, Array)>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Epilogue {
    None,
    Residual,
    Gate { gelu: bool },
    Heads { counts: [usize; 4], epsilon_bits: Option<u32>, rope: Option<(bool, usize)>, cache: Option<Kind> },
}

/// All that a plan depends on, beside its weights.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    dtype: DType,
    precision: Option<Precision>,
    rows: usize,
    epsilon_bits: Option<u32>,
    epilogue: Epilogue,
}

impl Key {
    fn operation(self, weights: &flatmul::Weights) -> Fused {
        let product = Matmul::new(weights, self.dtype).max_rows(self.rows);
        let fused = Fused::new(self.precision.into_iter().fold(product, Matmul::precision));
        let fused = self.epsilon_bits.map(f32::from_bits).into_iter().fold(fused, Fused::rms_norm);
        match self.epilogue {
            Epilogue::None => fused,
            Epilogue::Residual => fused.residual(),
            Epilogue::Gate { gelu } => fused.gate(activation(gelu)),
            Epilogue::Heads { counts: [queries, keys, values, size], epsilon_bits, rope, cache } => {
                let heads = Heads::new(queries, keys, values, size);
                let heads = epsilon_bits.map(f32::from_bits).into_iter().fold(heads, Heads::norm);
                let heads =
                    rope.iter().fold(heads, |heads, &(adjacent, width)| heads.rope(pairing(adjacent), width));
                fused.heads(cache.iter().fold(heads, |heads, kind| heads.append(kind.append(self.dtype))))
            }
        }
    }
}

fn epsilon_bits(norm: &Norm) -> Option<u32> {
    norm.as_ref().map(|(_, epsilon)| epsilon.to_bits())
}

/// Without `heads`, `epilogue` is "residual", "silu", "gelu" or anything else for none. `next` are the weights to prefetch.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "the call's operands")]
pub fn multiply_fused(
    py: Python<'_>,
    weights: &Weights,
    x: Array,
    mut y: Array,
    bias: Option<Array>,
    norm: Norm,
    epilogue: &str,
    mut heads: Option<HeadOperands>,
    precision: Option<&str>,
    next: Option<&Weights>,
    stream: Stream<'_>,
) -> Outcome {
    let epilogue = match (&heads, epilogue) {
        (Some(HeadOperands(counts, norm, rope, caches)), _) => Epilogue::Heads {
            counts: *counts,
            epsilon_bits: epsilon_bits(norm),
            rope: rope.as_ref().map(|(_, table, adjacent)| (*adjacent, table.columns())),
            cache: caches.as_ref().map(|(keys, ..)| keys.kind(CacheLayout::Paged, counts[3])).transpose()?,
        },
        (_, "residual") => Epilogue::Residual,
        (_, "silu" | "gelu") => Epilogue::Gate { gelu: epilogue == "gelu" },
        _ => Epilogue::None,
    };
    let (device, precision) = (weights.device.get(), precision.map(str::parse).transpose()?);
    let key = Key {
        dtype: x.dtype(),
        precision,
        rows: bound(x.rows(), 64),
        epsilon_bits: epsilon_bits(&norm),
        epilogue,
    };
    let plan = weights.fused.get(py, &device.inner, key, || key.operation(&weights.inner))?;

    let (indexed, gains) = (heads.is_some(), norm.map(|(weight, _)| weight));
    let y = y.matrix_mut(device, bias.iter().chain(&gains).chain([&x]))?;
    let call = optional(&bias, device)?
        .into_iter()
        .fold(plan.call(x.matrix(device)?, y), |call, bias| call.bias(bias));
    let call = next.into_iter().fold(call, |call, next| call.prefetch(&next.inner));
    let mut call = optional(&gains, device)?.into_iter().fold(call, |call, gains| call.norm_weight(gains));
    if let Some(HeadOperands(_, norm, rope, caches)) = &mut heads {
        if let Some((gains, _)) = norm {
            call = call.head_weights(gains.view(device)?);
        }
        if let Some((positions, table, _)) = rope {
            call = call.rope(positions.view(device)?, table.view(device)?);
        }
        // Keys and values may interleave in one array, so their extents may overlap.
        if let Some((keys, values, slots)) = caches {
            let inputs = [&x, &*slots];
            call = call.cache(keys.0.view_mut(device, inputs)?, slots.view(device)?).cache_scale(keys.2);
            call = call.value_cache(values.0.view_mut(device, inputs)?).value_scale(values.2);
            if let Some([scales, biases]) = &mut keys.1 {
                call = call.groups(scales.view_mut(device, inputs)?, biases.view_mut(device, inputs)?);
            }
            if let Some([scales, biases]) = &mut values.1 {
                call = call.value_groups(scales.view_mut(device, inputs)?, biases.view_mut(device, inputs)?);
            }
        }
    }
    run(py, device, &plan, call, stream, indexed)
}
