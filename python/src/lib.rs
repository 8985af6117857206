//! `flatmul._native`. The Python package gives it arrays that are ready for the kernels, and allocates every result.
//!
//! It still checks all that safety needs, so a mistake there is an exception.

mod adapter;
mod array;
mod attention;
mod attention_key;
mod cache;
mod convert;
mod dense;
mod described;
mod device;
mod dlpack;
mod fused;
mod hadamard;
mod kernels;
mod layers;
mod planes;
mod recurrent;
mod stream;
mod weights;

use flatmul::ErrorKind;
use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// An error of the library or of Python.
pub struct Failure(PyErr);

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn value(message: impl Into<String>) -> Self {
        Self(PyValueError::new_err(message.into()))
    }
}

impl From<flatmul::Error> for Failure {
    fn from(error: flatmul::Error) -> Self {
        let message = error.to_string();
        Self(match error.kind() {
            ErrorKind::Unsupported => PyNotImplementedError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
            ErrorKind::Unavailable | ErrorKind::Device => PyRuntimeError::new_err(message),
            _ => PyValueError::new_err(message),
        })
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::adapter::Adapter;
    #[pymodule_export]
    use crate::attention::attention;
    #[pymodule_export]
    use crate::cache::append;
    #[pymodule_export]
    use crate::convert::{dequantize, fingerprint, quantize};
    #[pymodule_export]
    use crate::dense::multiply_dense;
    #[pymodule_export]
    use crate::device::{Device, finish_calls, resume_calls};
    #[pymodule_export]
    use crate::dlpack::{is_versioned, retag};
    #[pymodule_export]
    use crate::fused::multiply_fused;
    #[pymodule_export]
    use crate::hadamard::hadamard;
    #[pymodule_export]
    use crate::layers::{requantize, rowwise};
    #[pymodule_export]
    use crate::planes::{export_planes, prepare_planes, read_layer, reopen};
    #[pymodule_export]
    use crate::recurrent::{delta_rule, short_convolution};
    #[pymodule_export]
    use crate::weights::{Weights, multiply_unprepared};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
