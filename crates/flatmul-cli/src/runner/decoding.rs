//! How a request is decoded. Each setting is the request's own, or else a flag's, or else the model's.

use anyhow::Result;
use flatmul_llm::Request;
use flatmul_llm::text::Options;
use serde::{Deserialize, Serialize};

use crate::common::note;

#[derive(clap::Args)]
#[command(next_help_heading = "Decoding")]
pub struct DecodingFlags {
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 512)]
    max_tokens: usize,
    /// 0 is greedy; above 0, tokens are sampled
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Sample among this many likeliest tokens; 0 is all [default: the model's, or 0]
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1..))]
    top_k: Option<i32>,
    /// Sample among the likeliest tokens that together have this probability [default: the model's, or 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Sample among the tokens that are at least P times as likely as the likeliest [default: the model's, or 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Above 1, tokens of the prompt and of the answer so far become less likely [default: the model's, or 1]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// End the answer before this text. It may be given several times; '' is none [default: the model's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Option<Vec<String>>,
    /// The same seed samples the same answer
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
}

/// The settings that one request has of its own.
#[derive(Default, Serialize, Deserialize)]
pub struct Overrides {
    pub max_tokens: Option<usize>,
    pub temperature: Option<f32>,
    pub seed: Option<u64>,
    pub options: Options,
}

/// A request whose prompt is tokenized, and whose settings are all decided.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    temperature: f32,
    seed: u64,
    pub options: Options,
}

impl DecodingFlags {
    fn options(&self) -> Options {
        Options {
            top_k: self.top_k.map(|count| count.max(0) as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            stop: self.stop.clone(),
        }
    }

    /// Refuses a value that is out of range.
    pub fn check(&self) -> Result<()> {
        self.options().sampling(self.temperature, self.seed).map(drop)
    }

    pub fn job(&self, prompt: Vec<u32>, own: &Overrides, model: &mut Suggestions) -> Job {
        let temperature = own.temperature.unwrap_or(self.temperature);
        Job {
            prompt,
            max_tokens: own.max_tokens.unwrap_or(self.max_tokens),
            temperature,
            seed: own.seed.unwrap_or(self.seed),
            options: model.complete(&own.options.or(&self.options()), temperature),
        }
    }
}

impl Job {
    /// The most tokens that its sequence can reach.
    pub fn tokens(&self) -> usize {
        self.prompt.len().saturating_add(self.max_tokens)
    }

    pub fn request(&self) -> Result<Request> {
        let sampling = self.options.sampling(self.temperature, self.seed)?;
        Ok(Request { prompt: self.prompt.clone(), max_tokens: self.max_tokens, sampling })
    }
}

/// The model's own settings, with a record of those that have had a say in some request.
pub struct Suggestions<'a> {
    defaults: &'a Options,
    followed: Options,
}

impl<'a> Suggestions<'a> {
    pub fn new(defaults: &'a Options) -> Self {
        Self { defaults, followed: Options::default() }
    }

    fn complete(&mut self, given: &Options, temperature: f32) -> Options {
        let (model, samples) = (self.defaults, temperature > 0.0);
        let stops = |stop: &Vec<String>| stop.iter().any(|string| !string.is_empty());
        let followed = Options {
            top_k: model.top_k.filter(|&count| given.top_k.is_none() && samples && count != 0),
            top_p: model.top_p.filter(|&share| given.top_p.is_none() && samples && share != 1.0),
            min_p: model.min_p.filter(|&share| given.min_p.is_none() && samples && share != 0.0),
            repetition_penalty: (model.repetition_penalty)
                .filter(|&penalty| given.repetition_penalty.is_none() && penalty != 1.0),
            stop: model.stop.clone().filter(|stop| given.stop.is_none() && stops(stop)),
        };
        self.followed = self.followed.or(&followed);
        given.or(&followed)
    }

    /// Tells the user of those that have had a say, as the flags that would override them.
    pub fn announce(&self) {
        let Options { top_k, top_p, min_p, repetition_penalty, stop } = &self.followed;
        let numbers = [
            top_k.map(|count| format!("--top-k {count}")),
            top_p.map(|share| format!("--top-p {share}")),
            min_p.map(|share| format!("--min-p {share}")),
            repetition_penalty.map(|penalty| format!("--repetition-penalty {penalty}")),
        ];
        let stops = stop.iter().flatten().map(|string| format!("--stop {string:?}"));
        let flags = Vec::from_iter(numbers.into_iter().flatten().chain(stops));
        if !flags.is_empty() {
            note(format_args!("using the model's own settings: {}", flags.join(" ")));
        }
    }
}
