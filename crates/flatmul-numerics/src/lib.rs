//! The runner's loops over long arrays on the host: sampling, its random numbers, and the scan of a checkpoint's weights.
//!
//! They are a crate of their own so that they are vectorized, while the rest of the runner is optimized for size, which
//! builds faster.
//!
//! This crate is internal to the `flatmul` command and may change in any release.

#![deny(clippy::disallowed_methods)]

pub mod magnitude;
mod noise;
mod sampling;

pub use noise::Noise;
pub use sampling::softmax::{divergence, log_softmax};
pub use sampling::{Choice, Sampling};
