//! Requests that share steps and pages get the answers that they get alone.

use flatmul_llm::{Draft, Engine, Limits, Model, PAGE_TOKENS, Request, Sampling, Settings};

use super::answers::{Answer, answer_all, assert_same_answer, generate, settings};
use super::tokens;

/// Of mixed lengths. Every other one is sampled, and two in three start with one of two texts.
pub fn requests(count: usize, longest_prompt: usize, longest_answer: usize) -> Vec<Request> {
    let request = |index: usize| {
        let length = 1 + (index * 37 + longest_prompt / 2) % longest_prompt;
        let shared = if index % 3 == 2 { 0 } else { length - length / 5 };
        let shift = |at: usize| if at < shared { index % 3 } else { 3 + index } as u32;
        Request {
            prompt: tokens(length).into_iter().enumerate().map(|(at, token)| token + shift(at)).collect(),
            max_tokens: longest_answer - index * 11 % longest_answer,
            sampling: Sampling::new(0.9 * (index % 2) as f32, 0.95, index as u64).unwrap(),
        }
    };
    (0..count).map(request).collect()
}

/// Some requests, and the answer that each gets from an engine of its own.
pub struct Truth<'a> {
    model: &'a Model,
    stop_tokens: &'a [u32],
    requests: Vec<Request>,
    answers: Vec<Answer>,
}

/// What a batch made use of.
#[derive(Debug)]
pub struct Use {
    pub reused: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub recomputed: usize,
}

impl<'a> Truth<'a> {
    pub fn new(model: &'a Model, stop_tokens: &'a [u32], requests: Vec<Request>) -> Self {
        let mut truth = Self { model, stop_tokens, requests, answers: Vec::new() };
        let settings = Settings { limits: truth.limits(1, false), stop_tokens, ..settings(None, None) };
        truth.answers =
            truth.requests.iter().map(|request| generate(model, settings, request.clone())).collect();
        truth
    }

    fn limits(&self, sequences: usize, is_tight: bool) -> Limits {
        let lengths = self.requests.iter().map(|request| request.prompt.len() + request.max_tokens);
        let tokens = lengths.max().unwrap();
        Limits {
            sequences,
            tokens,
            prompt_tokens: tokens,
            cache_tokens: is_tight.then_some(tokens + PAGE_TOKENS),
        }
    }

    /// Runs all requests together, in an order that depends on `sequences`. A tight pool holds little more than the
    /// longest of them.
    pub fn check(&self, sequences: usize, draft: Option<(Draft, Option<usize>)>, is_tight: bool) -> Use {
        let (draft, draft_tokens) = draft.map_or((None, None), |(draft, length)| (Some(draft), length));
        let limits = self.limits(sequences, is_tight);
        let mut engine =
            Engine::new(self.model, Settings { limits, stop_tokens: self.stop_tokens, draft, draft_tokens })
                .unwrap();
        let mut order = Vec::from_iter(0..self.requests.len());
        order.sort_by_key(|index| (index + 1) * (sequences + 16) % 41);
        let answers =
            answer_all(&mut engine, &Vec::from_iter(order.iter().map(|&index| self.requests[index].clone())));
        for (answer, index) in answers.iter().zip(order) {
            assert_same_answer(answer, &self.answers[index], &format!("request {index} under {limits:?}"));
        }
        let sum = |count: fn(&Answer) -> usize| answers.iter().map(count).sum();
        Use {
            reused: sum(|answer| answer.reused),
            drafted: sum(|answer| answer.drafted),
            accepted: sum(|answer| answer.accepted),
            recomputed: engine.recomputed(),
        }
    }

    /// At 1, 7 and 40 sequences in a step; with each kind of draft; and with too few pages.
    pub fn check_every_way(&self, draft: &Model) {
        let drafts = [(Draft::Ngram, Some(3)), (Draft::Model(draft), Some(4)), (Draft::Model(draft), None)];
        let plain = [(1, false), (7, false), (40, false), (40, true)]
            .map(|(count, is_tight)| (count, None, is_tight));
        let drafted =
            [(40, Some(drafts[0]), false), (7, Some(drafts[1]), true), (40, Some(drafts[2]), false)];
        for (sequences, draft, is_tight) in plain.into_iter().chain(drafted) {
            let made = self.check(sequences, draft, is_tight);
            println!("{sequences} in a step: {made:?}");
            assert!(made.reused > 0 && (made.recomputed > 0) == is_tight, "{made:?}");
            match draft {
                Some((_, Some(_))) => assert!(0 < made.accepted && made.accepted < made.drafted, "{made:?}"),
                // What an adaptive draft tries depends on the clock.
                _ => assert_eq!(made.drafted > 0, draft.is_some()),
            }
        }
    }
}
