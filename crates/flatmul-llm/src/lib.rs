//! A runner for Llama and its kin, written once for every device on flatmul's public API.
//!
//! [`hub::locate`] finds a model's folder or GGUF file. A [`Checkpoint`] reads it, a [`Model`] holds its weights on a device,
//! and a [`Session`] holds one sequence's cache. A [`Generation`] decodes, with or without a [`Draft`].
//! A [`Conversion`] writes a quantized checkpoint.
//!
//! This crate is internal to the `flatmul` command and may change in any release.

pub mod checkpoint;
mod convert;
mod decode;
mod files;
mod gguf;
pub mod hub;
mod model;
mod noise;
mod pool;
pub mod sampling;
mod staging;
pub mod text;

pub use checkpoint::Checkpoint;
pub use convert::{Conversion, Source};
pub use decode::{Draft, Generation, MAX_DRAFT_TOKENS, Settings};
pub use files::read_text;
pub use model::{Bounds, LoadOptions, Model, Session, cache_format};
pub use sampling::Sampling;
pub use text::{TextStream, Tokenizer};
