//! Stored weights: reading them from arrays, making them and undoing them.

use flatmul::{Format, Stored, View};
use pyo3::prelude::*;
use twox_hash::XxHash3_128;

use crate::array::Array;
use crate::device::{Device, released};
use crate::{Failure, Outcome};

/// `arrays` are the floats; the codes and the scales; or those and the biases.
pub fn stored<'a>(format: Format, arrays: &[View<'a>], global_scale: Option<f32>) -> Outcome<Stored<'a>> {
    let stored = match *arrays {
        [floats] => Stored::dense(floats)?,
        [codes, scales] => Stored::scaled(format, codes, scales)?,
        [codes, scales, biases] if format.is_affine() => Stored::affine(format, codes, scales, biases)?,
        [codes, scales, points] => Stored::with_zero_points(format, codes, scales, points)?,
        _ => return Err(Failure::value("weights are one to three arrays")),
    };
    Ok(match global_scale {
        Some(largest) => stored.with_global_scale(largest)?,
        None => stored,
    })
}

pub fn views<'a>(device: &'a Device, arrays: &'a [Array]) -> Outcome<Vec<View<'a>>> {
    arrays.iter().map(|array| array.view(device)).collect()
}

/// Copies the arrays of `stored` to `outputs`.
pub fn hand_over(device: &Device, stored: &Stored<'_>, outputs: &mut [Array]) -> Outcome {
    let arrays = [Some(stored.codes()), stored.scales(), stored.biases()].into_iter().flatten();
    arrays
        .zip(outputs)
        .try_for_each(|(array, output)| Ok(output.view_mut(device, [])?.write_bytes(&array.bytes()?)?))
}

#[pyfunction]
pub fn quantize(
    py: Python<'_>,
    device: &Device,
    format: &str,
    floats: Array,
    global_scale: Option<f32>,
    mut outputs: Vec<Array>,
) -> Outcome {
    released(py, || {
        let stored = match global_scale {
            Some(largest) => {
                flatmul::quantize_with_global_scale(floats.view(device)?, format.parse()?, largest)?
            }
            None => flatmul::quantize(floats.view(device)?, format.parse()?)?,
        };
        hand_over(device, &stored, &mut outputs)
    })
}

#[pyfunction]
pub fn dequantize(
    py: Python<'_>,
    device: &Device,
    format: &str,
    arrays: Vec<Array>,
    global_scale: Option<f32>,
    mut output: Array,
) -> Outcome {
    released(py, || {
        let dense =
            stored(format.parse()?, &views(device, &arrays)?, global_scale)?.dequantize_to(output.dtype())?;
        hand_over(device, &dense, std::slice::from_mut(&mut output))
    })
}

/// A hash of each array's elements.
#[pyfunction]
pub fn fingerprint(py: Python<'_>, device: &Device, arrays: Vec<Array>) -> Outcome<Vec<u128>> {
    released(py, || {
        views(device, &arrays)?.iter().map(|view| Ok(XxHash3_128::oneshot(&view.bytes()?))).collect()
    })
}
