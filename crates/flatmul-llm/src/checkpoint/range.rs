//! Whether weights are finite, and whether a format's scales reach their magnitudes.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use flatmul::{DType, Format, Stored, View, bf16, f16};
use flatmul_numerics::magnitude::{largest_16, largest_32};
use rayon::prelude::*;

use super::recipe::arrays;
use super::target::Target;
use super::widened;

/// The share of a row's sum of squares that the limits of a format's scales may cost, on average over a matrix.
/// Rounding to 4 bits costs about a third of this. Real embeddings have a few untrained rows that are all but zero,
/// and the average lets those pass.
const TOLERATED_LOSS: f64 = 1.0 / 32.0;
/// Every format holds magnitudes up to this. The first to clip is nvfp4, at 2688.
const NEVER_CLIPPED: f32 = 2048.0;
/// The fewest rows that one thread takes at a time.
const MIN_ROWS: usize = 64;

/// The largest magnitude in each row of a matrix of floats. One that is not finite is an error, which names `name`.
pub fn largest_by_row(name: &str, floats: View<'_>) -> Result<Vec<f32>> {
    let rows = (0..floats.shape()[0]).into_par_iter().with_min_len(MIN_ROWS);
    let largest = rows.map(|row| Ok(largest(floats.dtype(), &floats.narrow(0, row..row + 1)?.bytes()?)));
    let largest = largest.collect::<Result<Vec<_>>>()?;
    ensure!(
        largest.iter().all(|value| value.is_finite()),
        "{name} has weights that are NaN or infinite; the checkpoint is damaged, so download or save it again"
    );
    Ok(largest)
}

/// Refuses quantized weights whose scales or biases are floats that are not all finite.
pub fn check_finite(name: &str, stored: &Stored<'_>) -> Result<()> {
    arrays(stored)
        .filter(|array| array.dtype().is_float())
        .try_for_each(|floats| largest_by_row(name, floats).map(drop))
}

fn largest(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F16 => f16::from_bits(largest_16(bytes)).into(),
        DType::BF16 => bf16::from_bits(largest_16(bytes)).into(),
        _ => f32::from_bits(largest_32(bytes)),
    }
}

/// Whether `target` keeps a matrix about as well as it keeps weights of ordinary size. `largest` is that of each row.
pub fn holds(target: Target, floats: View<'_>, largest: &[f32]) -> Result<bool> {
    let safe = safe_magnitudes(target.format);
    let rows = largest.iter().copied().enumerate().filter(|&(_, largest)| largest > 0.0);
    let doubtful = Vec::from_iter(rows.clone().filter(|(_, largest)| !safe.contains(largest)));
    let losses = doubtful.into_par_iter().with_min_len(MIN_ROWS).map(|(row, largest)| {
        let loss = loss_to_range(target, floats.narrow(0, row..row + 1)?, largest)?;
        // A clipped row outweighs all the others, so it is not averaged with them.
        Ok(if largest > NEVER_CLIPPED && loss > TOLERATED_LOSS { f64::INFINITY } else { loss })
    });
    // The sum is taken in order, so that the answer does not depend on the threads.
    let total: f64 = losses.collect::<Result<Vec<_>>>()?.into_iter().sum();
    Ok(total <= TOLERATED_LOSS * rows.count() as f64)
}

/// A row whose largest magnitude is among these needs no trial.
fn safe_magnitudes(format: Option<Format>) -> RangeInclusive<f32> {
    // Affine scales, and the powers of two of the MX formats, reach far below 2^-8 even for f16 weights. nvfp4's
    // scale is zero for a group below 0.006, and any row may consist mostly of such groups.
    let reaches_far = format.is_none_or(|format| format.is_affine() || format.to_string().starts_with("mx"));
    (if reaches_far { 1.0 / 256.0 } else { f32::INFINITY })..=NEVER_CLIPPED
}

/// How much more of a row is lost than if it were first scaled to magnitudes near 1.
fn loss_to_range(target: Target, row: View<'_>, largest: f32) -> Result<f64> {
    let own = loss(target, row)?;
    if own <= TOLERATED_LOSS {
        return Ok(0.0);
    }
    // A power of two changes no weight's digits.
    let factor = libm::scalbn(1.0, -libm::ilogbf(largest));
    let scaled = Vec::from_iter(widened(row)?.into_iter().map(|value| (f64::from(value) * factor) as f32));
    Ok(own - loss(Target { dtype: DType::F32, ..target }, View::from_slice(&scaled, row.shape())?)?)
}

fn loss(target: Target, row: View<'_>) -> Result<f64> {
    let [change, size] = squares(row, &target.encode(row)?)?;
    Ok(if change.is_finite() { change / size } else { f64::INFINITY })
}

/// The sums of squares of the change from `floats` to `stored`, and of `floats`.
pub fn squares(floats: View<'_>, stored: &Stored<'_>) -> Result<[f64; 2]> {
    let after: Vec<f32> = stored.dequantize_to(DType::F32)?.codes().to_vec()?;
    Ok(widened(floats)?.into_iter().zip(after).fold([0.0; 2], |[change, size], (old, new)| {
        let (error, old) = (f64::from(new - old), f64::from(old));
        [change + error * error, size + old * old]
    }))
}
