//! A runner for Llama-architecture models, written once for every device on flatmul's public API.
//!
//! [`hub::locate`] finds a model's folder. A [`Checkpoint`] reads it, a [`Model`] holds its weights on a device,
//! and a [`Session`] holds one sequence's cache. A [`Generation`] decodes, with or without a [`Draft`].
//!
//! This crate is internal to the `flatmul` command and may change in any release.

pub mod checkpoint;
mod decode;
mod files;
pub mod hub;
mod model;
mod noise;
mod text;

pub use checkpoint::Checkpoint;
pub use decode::{Draft, Generation, MAX_DRAFT_TOKENS, Sampling, Settings};
pub use model::{Bounds, LoadOptions, Model, Session, cache_format};
pub use text::{TextStream, Tokenizer};
