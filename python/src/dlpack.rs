//! DLPack capsules. They are only looked into, so each still frees its tensor when it is dropped.

use std::ffi::{CStr, c_void};

use flatmul::DType;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::described::Described;
use crate::{Failure, Outcome};

/// `DLTensor` of dlpack.h, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned` of dlpack.h. Only this kind of capsule can say that its memory is read-only.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

const VERSIONED: &CStr = c"dltensor_versioned";

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

const UNSIGNED: u8 = 1;
const BFLOAT: u8 = 4;

fn tensor(capsule: &Bound<'_, PyCapsule>) -> PyResult<*mut Tensor> {
    Ok(capsule.pointer_checked(Some(c"dltensor"))?.as_ptr().cast())
}

pub fn describe(capsule: &Bound<'_, PyCapsule>) -> Outcome<Described> {
    // SAFETY: a capsule of that name holds a tensor that nobody has taken yet.
    let tensor = unsafe { &*tensor(capsule)? };
    let dtype = match (tensor.code, tensor.bits, tensor.lanes) {
        (2, 32, 1) => DType::F32,
        (2, 16, 1) => DType::F16,
        (BFLOAT, 16, 1) => DType::BF16,
        (0, 32, 1) => DType::I32,
        (UNSIGNED, 32, 1) => DType::U32,
        (UNSIGNED | 6, 8, 1) => DType::U8,
        (code, bits, _) => {
            return Err(Failure::value(format!("no kernel takes DLPack's type {code} of {bits} bits")));
        }
    };
    let gpu = match tensor.device_type {
        CPU | PINNED => None,
        CUDA => Some(tensor.device_id as usize),
        other => {
            return Err(Failure::value(format!(
                "arrays must be on the CPU or on CUDA, not on DLPack's device {other}"
            )));
        }
    };
    // SAFETY: each of the two lists has a number for every axis.
    let numbers = |list: *const i64| (0..tensor.rank as isize).map(move |axis| unsafe { *list.offset(axis) });
    let shape = Vec::from_iter(numbers(tensor.shape).map(|size| size as usize));
    let strides = match tensor.strides.is_null() {
        true => (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect(),
        false => numbers(tensor.strides).map(|stride| stride as isize).collect(),
    };
    let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
    Ok(Described { address, dtype, shape, strides, gpu, writable: true })
}

#[pyfunction]
pub fn is_versioned(capsule: &Bound<'_, PyCapsule>) -> bool {
    capsule.is_valid_checked(Some(VERSIONED))
}

fn versioned_tensor(capsule: &Bound<'_, PyCapsule>) -> PyResult<*mut Tensor> {
    let managed = capsule.pointer_checked(Some(VERSIONED))?.as_ptr().cast::<Versioned>();
    // SAFETY: a capsule of that name starts with its version, whichever that is.
    match unsafe { (*managed).major } {
        // SAFETY: version 1 has the layout of `Versioned`.
        1 => Ok(unsafe { &raw mut (*managed).tensor }),
        major => Err(PyBufferError::new_err(format!("a tensor has version {major} of DLPack, not 1"))),
    }
}

/// Relabels a tensor of uint16 as bf16 if `floats`, and otherwise the other way, since NumPy's DLPack knows no bf16.
/// Returns whether the tensor had that type.
#[pyfunction]
pub fn retag(capsule: &Bound<'_, PyCapsule>, floats: bool) -> PyResult<bool> {
    let tensor = if is_versioned(capsule) { versioned_tensor(capsule)? } else { tensor(capsule)? };
    // SAFETY: as in `describe`, and the structure belongs to the capsule alone.
    let tensor = unsafe { &mut *tensor };
    let (old, new) = if floats { (UNSIGNED, BFLOAT) } else { (BFLOAT, UNSIGNED) };
    let found = (tensor.code, tensor.bits) == (old, 16);
    if found {
        tensor.code = new;
    }
    Ok(found)
}
