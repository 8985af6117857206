//! Every operation in plain f64, on contiguous row-major arrays. This is what "right" means.

use crate::format::Small;
use crate::problem::{DELTA_EPSILON, DeltaRule};
use crate::{Activation, Matrix, Pairing};

/// An exact result, with the size of what was summed to get it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub value: f64,
    /// The root of the summed squared terms. Rounding errors grow with this, not with `value`.
    pub norm: f64,
}

fn sum(terms: impl Iterator<Item = f64>) -> Sum {
    let (value, squares) =
        terms.fold((0.0, 0.0), |(value, squares), term| (value + term, squares + term * term));
    Sum { value, norm: f64::sqrt(squares) }
}

fn products<'a>(a: &'a [f32], b: &'a [f32]) -> impl Iterator<Item = f64> + 'a {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b))
}

/// One row of weights, dequantized without rounding.
pub fn weight_row(weights: &Matrix<'_>, row: usize) -> Vec<f64> {
    let mut values = vec![0.0; weights.columns()];
    weights.decode_row(row, &mut values, |code, scale, bias| {
        f64::from(code) * f64::from(scale) + f64::from(bias)
    });
    values
}

/// `x · Wᵀ + bias` as `[M, N]`, for `x` `[M, K]`.
pub fn matmul(x: &[f32], weights: &Matrix<'_>, bias: Option<&[f32]>) -> Vec<Sum> {
    let (n, k) = (weights.rows(), weights.columns());
    let mut y = vec![Sum::default(); x.len() / k * n];
    for column in 0..n {
        let w = weight_row(weights, column);
        for (row, x) in x.chunks(k).enumerate() {
            let terms = x.iter().zip(&w).map(|(&x, w)| f64::from(x) * w);
            y[row * n + column] = sum(terms.chain(bias.map(|bias| f64::from(bias[column]))));
        }
    }
    y
}

/// What the bytes of an FP8 cache stand for, to f32's precision.
pub fn fp8_values(codes: &[u8], scale: f32) -> Vec<f32> {
    let values: Vec<f32> = (0..=u8::MAX).map(|code| Small::E4M3.decode(code) * scale).collect();
    codes.iter().map(|&code| values[usize::from(code)]).collect()
}

/// What shapes one query's scores, beside the keys.
#[derive(Clone, Copy, Debug)]
pub struct Scoring<'a> {
    pub scale: f32,
    pub cap: Option<f32>,
    /// What is added to each key's score. Minus infinity hides the key.
    pub biases: &'a [f32],
    pub sink: Option<f32>,
}

/// One query's attention over as many rows of `k` and `v` as there are biases, and the log-sum-exp of its scores.
pub fn attention(
    q: &[f32],
    k: &[f32],
    (v, value_size): (&[f32], usize),
    scoring: Scoring<'_>,
) -> (Vec<Sum>, f64) {
    let Scoring { scale, cap, biases, sink } = scoring;
    let score = |key: usize| {
        let score = f64::from(scale) * products(q, &k[key * q.len()..]).sum::<f64>();
        cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()) + f64::from(biases[key])
    };
    let seen: Vec<_> = (0..biases.len()).filter(|&key| biases[key] > f32::NEG_INFINITY).collect();
    let scores: Vec<f64> = seen.iter().map(|&key| score(key)).chain(sink.map(f64::from)).collect();
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total: f64 = weights.iter().sum();
    let mut columns = vec![[0.0; 2]; value_size];
    for (key, weight) in seen.iter().zip(&weights) {
        for ([value, squares], &element) in columns.iter_mut().zip(&v[key * value_size..]) {
            let term = weight / total * f64::from(element);
            (*value, *squares) = (*value + term, *squares + term * term);
        }
    }
    let sums = columns.into_iter().map(|[value, squares]| Sum { value, norm: f64::sqrt(squares) });
    (sums.collect(), largest + total.ln())
}

/// RMS norm of each row of `x`, a row being as long as `weight`.
pub fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32) -> Vec<Sum> {
    let row = |x| {
        let root = (products(x, x).sum::<f64>() / weight.len() as f64 + f64::from(epsilon)).sqrt();
        products(x, weight).map(move |product| sum([product / root].into_iter()))
    };
    x.chunks(weight.len()).flat_map(row).collect()
}

/// The sum of the rows of `x`, each times its weight.
pub fn weighted_sum(x: &[f32], weights: &[f32]) -> Vec<Sum> {
    let columns = x.len() / weights.len();
    let column = |first| {
        sum(x[first..].iter().step_by(columns).zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w)))
    };
    (0..columns).map(column).collect()
}

/// One head, rotated by one row of the table.
pub fn rope(head: &[f32], angles: &[f32], pairing: Pairing) -> Vec<Sum> {
    let mut out: Vec<Sum> = head.iter().map(|&value| sum([f64::from(value)].into_iter())).collect();
    let pairs = angles.len() / 2;
    for pair in 0..pairs {
        let (i, j) = match pairing {
            Pairing::Halves => (pair, pair + pairs),
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
        };
        let (cos, sin) = (angles[pair], angles[pair + pairs]);
        out[i] = sum(products(&[head[i], head[j]], &[cos, -sin]));
        out[j] = sum(products(&[head[j], head[i]], &[cos, sin]));
    }
    out
}

/// `activation(gate) * up`.
pub fn gate(gate: f32, up: f32, activation: Activation) -> f64 {
    let x = f64::from(gate);
    // (1 + tanh(u)) / 2 is the logistic function of 2u.
    let logit = match activation {
        Activation::Silu => x,
        Activation::GeluTanh => 2.0 * std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x),
    };
    x / (1.0 + (-logit).exp()) * f64::from(up)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The causal convolution of one sequence `x` `[T, channels]` with `weights` `[taps, channels]`, and then perhaps SiLU.
pub fn convolution(x: &[f32], weights: &[f32], channels: usize, silu: bool) -> Vec<Sum> {
    let element = |index: usize| {
        let inputs = x[..=index].iter().rev().step_by(channels);
        let taps = weights[index % channels..].iter().step_by(channels).rev();
        let Sum { value, norm } = sum(inputs.zip(taps).map(|(&x, &w)| f64::from(x) * f64::from(w)));
        Sum { value: if silu { value * sigmoid(value) } else { value }, norm }
    };
    (0..x.len()).map(element).collect()
}

/// The gated delta rule over one sequence, from a state of zeros. A row of `x` is a token's q, k, v, a and b, side by side.
pub fn delta_rule(problem: &DeltaRule, x: &[f32], decay: &[f32]) -> Vec<Sum> {
    let DeltaRule { key_heads, value_heads, key_size, value_size, .. } = *problem;
    let (keys, values) = (key_heads * key_size, value_heads * value_size);
    // For each column, its state. Beside each element lie the squares of all that was added to it, faded alike.
    let (mut columns, mut y) = (vec![vec![[0.0; 2]; key_size]; values], Vec::new());
    for row in x.chunks(2 * keys + values + 2 * value_heads) {
        for (head, columns) in columns.chunks_mut(value_size).enumerate() {
            let [q, k] = [(0, key_size as f64), (keys, 1.0)].map(|(first, divisor)| {
                let own = &row[first + problem.key_head(head) * key_size..][..key_size];
                let length = ((products(own, own).sum::<f64>() + f64::from(DELTA_EPSILON)) * divisor).sqrt();
                Vec::from_iter(own.iter().map(|&value| f64::from(value) / length))
            });
            let [a, b] = [0, value_heads].map(|first| f64::from(row[2 * keys + values + first + head]));
            let step = a + f64::from(decay[value_heads + head]);
            let fading =
                (-f64::from(decay[head]).exp() * ((-step.abs()).exp().ln_1p() + step.max(0.0))).exp();
            for (state, &v) in columns.iter_mut().zip(&row[2 * keys + head * value_size..]) {
                state.iter_mut().for_each(|own| *own = [own[0] * fading, own[1] * fading * fading]);
                let missed = sum(state.iter().zip(&k).map(|(own, k)| -own[0] * k).chain([v.into()]));
                for (own, k) in state.iter_mut().zip(&k) {
                    let share = k * sigmoid(b);
                    *own = [own[0] + share * missed.value, own[1] + (share * missed.norm).powi(2)];
                }
                let norm = state.iter().zip(&q).map(|(own, q)| own[1] * q * q).sum::<f64>().sqrt();
                y.push(Sum { value: state.iter().zip(&q).map(|(own, q)| own[0] * q).sum(), norm });
            }
        }
    }
    y
}

/// The orthonormal Walsh-Hadamard transform of one block.
pub fn hadamard(x: &[f64]) -> Vec<Sum> {
    let scale = (x.len() as f64).sqrt().recip();
    let entry = |i: usize, j: usize| if (i & j).count_ones().is_multiple_of(2) { scale } else { -scale };
    (0..x.len()).map(|i| sum(x.iter().enumerate().map(|(j, x)| entry(i, j) * x))).collect()
}
