//! What `flatmul bench model` times beside single steps: whole rounds of a draft head, and a prompt.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flatmul::Device;
use flatmul_llm::{Bounds, DraftHead, Model, PAGE_TOKENS, PROMPT_ROWS, Session};

/// A shape is run call by call, and then recorded. Those rounds are not timed.
const WARM_ROUNDS: usize = 2;
const ROUNDS: usize = WARM_ROUNDS + 9;
const PROMPT_RUNS: usize = 3;

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The median time of a round, for sequences that start with these texts: the head makes `guesses` guesses for each, the model
/// verifies them, and the host reads the verdicts. Every guess is then kept, so that a recurrent state has the most to replay.
pub fn round(model: &Model, head: &DraftHead, texts: &[&[u32]], guesses: usize) -> Result<Duration> {
    let (sequences, context, rows) = (texts.len(), texts[0].len(), 1 + guesses);
    let (tokens, logit_rows) = (context + ROUNDS * rows, sequences * rows);
    ensure!(context > 0, "a draft head needs a context");
    let cache_tokens = sequences * tokens.next_multiple_of(PAGE_TOKENS);
    let bounds = Bounds {
        sequences,
        tokens,
        cache_tokens,
        rows: context.min(PROMPT_ROWS).max(logit_rows),
        logit_rows,
        undo: guesses,
    };
    let mut session = Session::with_head(model, head, bounds)?;
    for (batch_index, text) in texts.iter().enumerate() {
        session.settle(batch_index, context);
        session.feed(batch_index, text, 0)?;
    }
    let (mut first_text, mut next) = (texts[0].to_vec(), Vec::from_iter(texts.iter().map(|text| text[0])));
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let clock = Instant::now();
        first_text.push(next[0]);
        for (batch_index, &token) in next.iter().enumerate().rev() {
            session.settle(batch_index, session.cached(batch_index) + 1);
            session.queue_guesses(batch_index, &[token], guesses)?.context("the KV cache is full")?;
        }
        session.run()?;
        for (place, next) in next.iter_mut().rev().enumerate() {
            *next = session.likeliest(place * rows + guesses)?.0;
        }
        times.push(clock.elapsed());
        first_text.extend(session.verdict(logit_rows - 1)?.context("the step had no guesses")?.guesses());
    }

    let last = session.logits(logit_rows - 1)?.to_vec();
    ensure!(last.iter().all(|logit| logit.is_finite()), "the logits are not finite");
    drop(session);
    let mut plain = Session::new(model, Bounds::single(tokens, 1))?;
    plain.feed(0, &first_text, 1)?;
    ensure!(plain.logits(0)? == last, "rounds of {guesses} guesses changed the logits");
    Ok(median(times.split_off(WARM_ROUNDS)))
}

/// The median time from a prompt's token ids on the host to the logits after its last.
pub fn prompt(model: &Model, device: &Device, text: &[u32]) -> Result<Duration> {
    let mut session = Session::new(model, Bounds::single(text.len(), 1))?;
    let mut run = || {
        session.release(0);
        let clock = Instant::now();
        session.feed(0, text, 1)?;
        device.synchronize()?;
        let time = clock.elapsed();
        ensure!(!session.likeliest(0)?.1.is_nan(), "the logits are not finite");
        Ok(time)
    };
    Ok(median((0..PROMPT_RUNS).map(|_| run()).collect::<Result<_>>()?))
}
