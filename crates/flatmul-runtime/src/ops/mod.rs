//! Each operation's description, and the methods that its plan and its call gain.

mod append;
mod attention;
mod dense;
mod fused;
mod hadamard;
mod kernel;
mod layers;
mod lookup;
mod matmul;
mod recurrent;
mod rotated;
mod sequences;

pub use append::Append;
pub use attention::Attention;
pub(crate) use attention::Extras;
pub use dense::DenseMatmul;
pub use fused::{Fused, Heads};
pub use hadamard::Hadamard;
pub use kernel::{Kernel, KernelFunction};
pub use layers::Layers;
pub use lookup::Lookup;
pub use matmul::Matmul;
pub use recurrent::{DeltaRule, ShortConvolution, StateSlots};
pub use rotated::Rotated;
pub use sequences::Sequences;

/// The most rows or queries in a call, unless the description says otherwise.
const DEFAULT_ROWS: usize = 64;
