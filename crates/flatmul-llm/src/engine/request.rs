//! What an engine is asked, and what it answers.

use std::fmt;

use flatmul::DType;
use flatmul_numerics::Sampling;

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub sampling: Sampling,
}

/// What a step gave one request.
#[derive(Clone, Copy, Debug)]
pub struct Update<'a> {
    pub id: u64,
    /// The new tokens, a stop token included.
    pub tokens: &'a [u32],
    /// The natural log of each one's probability, before any setting of the sampling.
    pub logprobs: &'a [f32],
    /// How many draft tokens the model has checked so far.
    pub drafted: usize,
    /// How many of them it agreed with.
    pub accepted: usize,
    /// How many of the prompt's tokens were found in the cache.
    pub reused: usize,
    /// This is the request's last update if it is there.
    pub end: Option<Result<Finish, NotFinite>>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model gave a stop token.
    Stop,
    /// The answer has `max_tokens` tokens.
    Length,
    /// The sequence is as long as the engine allows.
    Context,
}

/// A request's logits had no softmax. Other requests go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotFinite {
    pub(super) position: usize,
    /// Of the model's activations.
    pub(super) dtype: DType,
}

impl fmt::Display for NotFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.dtype {
            DType::F16 => {
                "an activation overflowed f16, which ends at 65504; `--precision exact` makes activations f32"
            }
            // These reach 3e38, which no sound model comes near.
            _ => "the checkpoint's weights are damaged, so download or save it again",
        };
        write!(f, "the logits at position {} are not finite: {cause}", self.position)
    }
}

impl std::error::Error for NotFinite {}
