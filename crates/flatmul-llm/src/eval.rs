//! How well a model predicts a text, and how far its predictions are from another's.
//!
//! The text is cut into *windows*, each of which is one sequence. The first tokens of a window are only context, and the
//! model is scored on its prediction after each of the others but the last.

use anyhow::{Context, Result, ensure};
use flatmul_numerics::{divergence, log_softmax};

use crate::{Bounds, Model, Session};

/// Rows of logits from one step.
const ROWS: usize = 128;
/// The most bytes of a reference's predictions that are kept from one comparison for the next.
const KEPT_BYTES: usize = 1 << 30;

/// A text's tokens, in windows of equal length.
pub struct Windows {
    tokens: Vec<u32>,
    length: usize,
    skip: usize,
}

impl Windows {
    /// Tokens after the last whole window are left out, unless there is none: the text is then one shorter window. `skip`
    /// tokens of each are only context, where `None` is half of them. A `start` token replaces the first of each, as in
    /// llama.cpp.
    pub fn new(mut tokens: Vec<u32>, length: usize, skip: Option<usize>, start: Option<u32>) -> Result<Self> {
        let length = length.min(tokens.len());
        let skip = skip.unwrap_or(length / 2);
        ensure!(
            skip < length.saturating_sub(1),
            "there is nothing to predict: a window has {length} tokens, of which {skip} are only context; give a longer text"
        );
        tokens.truncate(tokens.len() / length * length);
        start.inspect(|&start| tokens.chunks_mut(length).for_each(|window| window[0] = start));
        Ok(Self { tokens, length, skip })
    }

    /// How many predictions are scored.
    pub fn scored(&self) -> usize {
        self.tokens.len() / self.length * (self.length - 1 - self.skip)
    }

    /// The steps that have logits, in order.
    fn steps(&self) -> impl Iterator<Item = Step<'_>> {
        self.tokens.chunks(self.length).flat_map(move |window| {
            let firsts = (self.skip..self.length - 1).step_by(ROWS);
            firsts.map(move |first| Step {
                window,
                first,
                rows: ROWS.min(self.length - 1 - first),
                starts: first == self.skip,
            })
        })
    }
}

/// The predictions after `rows` tokens of a window, from number `first` on.
#[derive(Clone, Copy)]
struct Step<'a> {
    window: &'a [u32],
    first: usize,
    rows: usize,
    /// Whether it is the window's first step.
    starts: bool,
}

/// The log-probabilities of the next token, and the likeliest.
type Prediction = (Vec<f32>, usize);

struct Predictor<'m>(Session<'m>);

impl<'m> Predictor<'m> {
    fn new(model: &'m Model, windows: &Windows) -> Result<Self> {
        Session::new(model, Bounds::single(windows.length, ROWS.min(windows.length))).map(Self)
    }

    /// A window's steps come in order, but its first ones may be left out.
    fn predict(&mut self, Step { window, first, rows, starts }: Step<'_>) -> Result<Vec<Prediction>> {
        let session = &mut self.0;
        if starts || session.cached(0) != first {
            session.release(0);
        }
        session.check_tokens(window)?;
        session.feed(0, &window[session.cached(0)..first + rows], rows)?;
        let prediction = |row| {
            let mut logits = session.logits(row)?.to_vec();
            let likeliest = log_softmax(&mut logits).context("the model's logits are not finite")?;
            Ok((logits, likeliest))
        };
        (0..rows).map(prediction).collect()
    }
}

/// The model that others are compared with, on one text.
pub struct Reference<'m> {
    predictor: Predictor<'m>,
    /// The predictions of the first steps.
    kept: Vec<Vec<Prediction>>,
}

impl<'m> Reference<'m> {
    pub fn new(model: &'m Model, windows: &Windows) -> Result<Self> {
        Ok(Self { predictor: Predictor::new(model, windows)?, kept: Vec::new() })
    }

    /// Lends the predictions of step number `index`.
    fn lend(&mut self, index: usize, step: Step<'_>, to: impl FnOnce(&[Prediction])) -> Result<()> {
        if let Some(kept) = self.kept.get(index) {
            to(kept);
            return Ok(());
        }
        let predictions = self.predictor.predict(step).context("the reference")?;
        to(&predictions);
        if (index + 1) * ROWS * size_of_val(&*predictions[0].0) <= KEPT_BYTES {
            self.kept.push(predictions);
        }
        Ok(())
    }
}

/// Means over the scored predictions.
#[derive(Clone, Copy, Debug)]
pub struct Score {
    pub perplexity: f64,
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// The KL divergence from the reference's prediction, in nats.
    pub kl: f64,
    /// How often both have the same likeliest token, from 0 to 1.
    pub top1: f64,
    pub reference_perplexity: f64,
}

/// Runs `model` on the windows. A `reference` must be for the same windows and vocabulary. `advance` is told of each step's
/// count of predictions.
pub fn score(
    model: &Model,
    windows: &Windows,
    mut reference: Option<&mut Reference<'_>>,
    advance: impl Fn(usize),
) -> Result<Score> {
    let mut predictor = Predictor::new(model, windows)?;
    let [mut surprise, mut their_surprise, mut kl, mut agreements] = [0.0; 4];
    for (index, step) in windows.steps().enumerate() {
        let (ours, next) = (predictor.predict(step)?, &step.window[step.first + 1..]);
        let surprise_of = |predictions: &[Prediction]| -> f64 {
            predictions.iter().zip(next).map(|((logs, _), &token)| -f64::from(logs[token as usize])).sum()
        };
        surprise += surprise_of(&ours);
        if let Some(reference) = &mut reference {
            reference.lend(index, step, |theirs| {
                their_surprise += surprise_of(theirs);
                for (ours, theirs) in ours.iter().zip(theirs) {
                    kl += divergence(&theirs.0, &ours.0);
                    agreements += f64::from(ours.1 == theirs.1);
                }
            })?;
        }
        advance(step.rows);
    }
    let count = windows.scored() as f64;
    let comparison = reference.map(|_| Comparison {
        // Rounding can leave a sum just below zero.
        kl: (kl / count).max(0.0),
        top1: agreements / count,
        reference_perplexity: libm::exp(their_surprise / count),
    });
    Ok(Score { perplexity: libm::exp(surprise / count), comparison })
}
