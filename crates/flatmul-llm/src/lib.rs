//! A runner for Llama, Qwen, Gemma and gpt-oss, written once for every device on flatmul's public API.
//!
//! [`hub::locate`] finds a model's folder or GGUF file. A [`Checkpoint`] reads it, and a [`Model`] holds its weights on a
//! device. A [`Session`] joins that to a pool of pages, and an [`Engine`] schedules requests on a session.
//! A [`Conversion`] writes a quantized checkpoint, and [`eval`] measures what that costs.
//!
//! This crate is internal to the `flatmul` command and may change in any release.

#![deny(clippy::disallowed_methods)]

pub mod checkpoint;
mod convert;
mod engine;
pub mod eval;
mod files;
mod gguf;
pub mod hub;
mod model;
mod pages;
mod pool;
mod session;
mod staging;
pub mod text;

pub use checkpoint::Checkpoint;
pub use convert::{Conversion, Source};
pub use engine::{
    Draft, Engine, Finish, Limits, MAX_DRAFT_TOKENS, MAX_SEQUENCES, NotFinite, Request, Settings, Update,
};
pub use files::read_text;
pub use flatmul_numerics::Sampling;
pub use model::{DraftHead, KvBits, LoadOptions, Model, PAGE_TOKENS, Verdict, Work, cache_format};
pub use session::{Bounds, PROMPT_ROWS, Session};
pub use text::{TextStream, Tokenizer};
