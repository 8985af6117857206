//! Between stored arrays in any of our formats, and prepared weights in a tensor of the caller's.

use std::collections::HashMap;

use flatmul::{Format, Quantization, RawTensor, Stored};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;

use crate::array::Array;
use crate::convert::{stored, views};
use crate::device::{Device, released};
use crate::weights::Weights;
use crate::{Failure, Outcome};

/// The type, the shape and the bytes of each of a layer's tensors.
pub type Layer = HashMap<String, (String, Vec<usize>, PyBackedBytes)>;

/// Some rows: their format, the type, shape and bytes of each array, the factor of their global scale, and their order.
type Piece<'py> = (String, Vec<(String, Vec<usize>, Bound<'py, PyByteArray>)>, f32, Option<Vec<u32>>);

/// A count of rows, with their global factor and their order.
type Run = (usize, Option<f32>, Option<Vec<u32>>);

fn piece<'py>(py: Python<'py>, stored: &Stored<'_>) -> Outcome<Piece<'py>> {
    let arrays = [Some(stored.codes()), stored.scales(), stored.biases()].into_iter().flatten();
    let arrays = arrays.map(|view| {
        Ok((view.dtype().to_string(), view.shape().to_vec(), PyByteArray::new(py, &view.bytes()?)))
    });
    let order = stored.order().map(<[u32]>::to_vec);
    Ok((stored.format().to_string(), arrays.collect::<Outcome<_>>()?, stored.global_factor(), order))
}

pub fn read<'a>(quantization: &Quantization, layer: &'a Layer) -> Outcome<Stored<'a>> {
    let tensor =
        |name: &str| layer.get(name).map(|(dtype, shape, bytes)| RawTensor::new(dtype, shape, bytes));
    let found = quantization.layer(tensor)?.ok_or_else(|| {
        Failure::value("the layer is not quantized, or its tensors' names have more than their last part")
    })?;
    Ok(found.read()?)
}

/// A layer of another tool's checkpoint, in one of our formats.
#[pyfunction]
pub fn read_layer<'py>(py: Python<'py>, config: &str, layer: Layer) -> Outcome<Piece<'py>> {
    let quantization = Quantization::from_json(config)?;
    piece(py, &released(py, || read(&quantization, &layer))?)
}

/// One piece, or one for each sibling if their global scales or orders differ.
#[pyfunction]
pub fn export_planes<'py>(py: Python<'py>, weights: &Weights) -> Outcome<Vec<Piece<'py>>> {
    let pieces = released(py, || match weights.inner.export() {
        Ok(whole) => Ok(vec![whole]),
        Err(_) => {
            (0..).map_while(|index| weights.inner.sibling(index).ok()).map(|own| own.export()).collect()
        }
    })?;
    pieces.iter().map(|stored| piece(py, stored)).collect()
}

/// Prepares matrices `arrays` of `format`, or floats that are quantized to it, and returns the description. `runs` cut the rows
/// into siblings. `allocate` gives the memory, given the bytes that it needs.
#[pyfunction]
pub fn prepare_planes(
    py: Python<'_>,
    device: &Device,
    format: &str,
    arrays: Vec<Array>,
    runs: Vec<Run>,
    allocate: Bound<'_, PyAny>,
) -> Outcome<String> {
    let (format, whole): (Format, _) = (format.parse()?, views(device, &arrays)?);
    let mut end = 0usize;
    let sibling = |(rows, factor, order): Run| {
        let range = end..end.saturating_add(rows);
        end = range.end;
        let own = whole.iter().map(|view| view.narrow(0, range.clone())).collect::<Result<Vec<_>, _>>()?;
        let own = match own[..] {
            [floats] if format.group_size().is_some() => flatmul::quantize(floats, format)?,
            _ => stored(format, &own, None)?,
        };
        let own = factor.into_iter().try_fold(own, Stored::with_global_factor)?;
        Ok(order.as_deref().into_iter().try_fold(own, Stored::with_order)?)
    };
    let siblings = released(py, || runs.into_iter().map(sibling).collect::<Outcome<Vec<_>>>())?;
    let siblings = Vec::from_iter(&siblings);
    let mut memory = allocate.call1((device.inner.prepared_bytes(&siblings)?,))?.extract::<Array>()?;
    // SAFETY: the memory is new, and outlives the weights, which are dropped here once their work has ended.
    let buffer = unsafe { memory.buffer(device)? };
    Ok(released(py, || device.inner.prepare_in(&siblings, buffer)?.description())?)
}

/// The weights in `memory`. They do not keep it alive, so that its owner can keep them: use them only while it lives.
#[pyfunction]
pub fn reopen(py: Python<'_>, device: Py<Device>, description: &str, mut memory: Array) -> Outcome<Weights> {
    let own = device.get();
    // SAFETY: the package reaches these weights only through a live tensor at this address.
    let buffer = unsafe { memory.buffer(own)? };
    Ok(Weights::holding(released(py, || own.inner.reopen(description, buffer))?, device))
}
