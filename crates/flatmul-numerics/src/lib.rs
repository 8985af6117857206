//! The runner's loops over long arrays on the host: sampling, its random numbers, and the scan of a checkpoint's weights.
//!
//! They must be vectorized, and the rest of the runner need not be. Apart from it, they alone pay for that in build time.
//!
//! This crate is internal to the `flatmul` command and may change in any release.

pub mod magnitude;
mod noise;
mod sampling;

pub use noise::Noise;
pub use sampling::{Choice, Sampling};
