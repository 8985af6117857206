//! Formats, validated problems, the f64 reference, the planner and the back-end trait.
//!
//! This crate is internal to flatmul and may change in any release. Use the `flatmul` crate.
//! The types that `flatmul` re-exports from here have no inherent method that is not for users.
//! Each of them is under `#[deny(missing_docs)]`, since that lint does not follow a re-export.

pub mod backend;
pub mod declare;
#[deny(missing_docs)]
pub mod dtype;
#[deny(missing_docs)]
pub mod error;
pub mod format;
pub mod layout;
pub mod options;
pub mod packing;
pub mod planner;
pub mod problem;
pub mod random;
pub mod reference;
pub mod rowwise;

pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use format::{Encoding, Format, Matrix};
pub use layout::{Layout, Operand};
pub use options::{Activation, CacheLayout, Mask, Pairing, Precision};
pub use packing::Packing;

/// The largest row count, matrix side, batch or key count. Kernels hold these, padded, in 32 bits.
pub const MAX_EXTENT: usize = 1 << 30;
