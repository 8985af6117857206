//! Running requests to their end.

use flatmul_llm::{Draft, Engine, Finish, Limits, Model, NotFinite, Request, Sampling, Settings};

use super::{bits, tokens};

/// All updates of one request, joined.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub drafted: usize,
    pub accepted: usize,
    pub reused: usize,
    pub end: Option<Result<Finish, NotFinite>>,
}

/// Greedy, and sampled.
pub fn samplings() -> [Sampling; 2] {
    [Sampling::GREEDY, Sampling::new(0.8, 0.95, 11).unwrap()]
}

pub fn request(sampling: Sampling) -> Request {
    Request { prompt: tokens(40), max_tokens: 120, sampling }
}

/// With room for one such request.
pub fn settings(draft: Option<Draft<'_>>, draft_tokens: Option<usize>) -> Settings<'_> {
    let limits = Limits { sequences: 1, tokens: 160, prompt_tokens: 40, cache_tokens: None };
    Settings { limits, stop_tokens: &[], draft, draft_tokens }
}

/// Submits all requests at once, and gives their answers in the same order.
pub fn answer_all(engine: &mut Engine, requests: &[Request]) -> Vec<Answer> {
    let ids = Vec::from_iter(requests.iter().map(|request| engine.submit(request.clone()).unwrap()));
    let mut answers = vec![Answer::default(); requests.len()];
    while engine.unfinished() > 0 {
        engine.step().unwrap();
        for update in engine.updates() {
            let answer = &mut answers[(update.id - ids[0]) as usize];
            assert_eq!(answer.end, None, "request {} goes on after its end", update.id);
            answer.tokens.extend(update.tokens);
            answer.logprobs.extend(update.logprobs);
            (answer.drafted, answer.accepted) = (update.drafted, update.accepted);
            (answer.reused, answer.end) = (update.reused, update.end);
        }
    }
    assert!(answers.iter().all(|answer| answer.end.is_some()), "a request was lost");
    answers
}

/// The answer of an engine that has seen no other request.
pub fn generate(model: &Model, settings: Settings, request: Request) -> Answer {
    answer_all(&mut Engine::new(model, settings).unwrap(), &[request]).remove(0)
}

pub fn assert_same_answer(ours: &Answer, plain: &Answer, case: &str) {
    assert_eq!((&ours.tokens, ours.end), (&plain.tokens, plain.end), "{case}");
    assert_eq!(bits(&ours.logprobs), bits(&plain.logprobs), "{case}");
}

/// Greedy and sampled, with drafts of each length: the answer is that of plain decoding, and draft tokens are
/// both accepted and rejected.
pub fn assert_draft_changes_no_bit(model: &Model, draft: Draft, lengths: &[Option<usize>]) {
    for sampling in samplings() {
        let plain = generate(model, settings(None, None), request(sampling));
        for &length in lengths {
            let ours = generate(model, settings(Some(draft), length), request(sampling));
            let (accepted, drafted) = (ours.accepted, ours.drafted);
            let case = format!("{sampling:?}, drafts of {length:?}: {accepted} of {drafted} accepted");
            println!("{case}");
            assert_same_answer(&ours, &plain, &case);
            // What an adaptive draft tries depends on the clock.
            assert!(
                if length.is_some() { 0 < accepted && accepted < drafted } else { 0 < drafted },
                "{case}"
            );
        }
    }
}
