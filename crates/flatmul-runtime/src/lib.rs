//! Devices, buffers and operations. This is the only crate that knows every back end.
//!
//! It is internal to flatmul and may change in any release. Use the `flatmul` crate, which re-exports the
//! types at this crate's root: their inherent methods are all for users, and the rest is in its public modules.

#![deny(missing_docs)]

// Our own kernels are written as a user's are, and the attribute names its types through `flatmul`.
extern crate self as flatmul;

mod binder;
mod buffer;
mod description;
mod device;
mod device_id;
pub mod inspect;
mod ops;
mod order;
mod plan;
#[cfg_attr(not(feature = "wgpu"), path = "portable/absent.rs")]
mod portable;
mod quantization;
mod quantize;
mod recording;
mod resident;
mod schedule;
mod stored;
pub mod unprepared;
mod view;
mod weights;

pub use buffer::Buffer;
pub use device::{Device, DeviceBuilder, Status};
pub use device_id::DeviceId;
use flatmul_core::{DType, rowwise as __rowwise};
pub use flatmul_macros::kernel;
pub use ops::{
    Append, Attention, DeltaRule, DenseMatmul, Fused, Hadamard, Heads, Kernel, KernelFunction, Layers,
    Lookup, Matmul, Rotated, Sequences, ShortConvolution, StateSlots,
};
pub use plan::{Call, Operation, Plan};
pub use quantization::{Quantization, QuantizedLayer, RawTensor};
pub use quantize::{quantize, quantize_ternary, quantize_with_global_scale, quantize_with_search};
pub use recording::{Recorder, Recording};
pub use stored::Stored;
pub use view::{View, ViewMut};
pub use weights::Weights;
