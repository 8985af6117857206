//! What NumPy and DLPack both say of an array.

use flatmul::DType;

/// An array as its owner describes it. Strides count elements.
pub struct Described {
    pub address: usize,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    /// The ordinal of a CUDA device.
    pub gpu: Option<usize>,
    pub writable: bool,
}
