//! `flatmul bench`.

mod attention;
mod matmul;
mod model;
mod plot;
mod recurrent;
mod rounds;

use anyhow::Result;
use flatmul::{DType, Device};
use flatmul_core::planner::Choice;
use flatmul_core::problem::Problem;
use flatmul_harness::time::{self, Timing};
use serde_json::{Value, json};

use crate::common::{Common, float_type};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    subject: Subject,
    /// The type of activations and scales: f32, f16 or bf16 [default: bf16]
    #[arg(long, global = true, value_parser = float_type)]
    dtype: Option<DType>,
    /// Start no CUDA kernel before the one ahead of it has ended
    #[arg(long, global = true)]
    no_dependent_launch: bool,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Time products of M rows with K x N weights
    Matmul(matmul::Arguments),
    /// Time attention over a batch of sequences
    Attention(attention::Arguments),
    /// Time the convolution and the gated delta rule of one layer
    Recurrent(recurrent::Arguments),
    /// Time one forward step of a model, with logits for every row
    Model(model::Arguments),
}

pub fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    let device = common.builder(common.device).dependent_launch(!arguments.no_dependent_launch).open()?;
    let dtype = arguments.dtype.unwrap_or(DType::BF16);
    match &arguments.subject {
        Subject::Matmul(subject) => matmul::run(subject, &device, dtype, common),
        Subject::Attention(subject) => attention::run(subject, &device, dtype, common),
        Subject::Recurrent(subject) => recurrent::run(subject, &device, dtype, common),
        Subject::Model(subject) => model::run(subject, &device, arguments.dtype, common),
    }
}

/// A kernel to time, and whether it is the planner's.
struct Entry<'d, P: Problem> {
    choice: Choice<'d, P>,
    picked: bool,
    /// Of its problem, among those that were asked for.
    index: usize,
}

/// The planner's kernel for each problem, or with `all` each kernel that accepts it, compiled in one batch.
fn entries<P: Problem>(
    device: &Device,
    problems: impl Iterator<Item = P>,
    all: bool,
) -> Result<Vec<Entry<'_, P>>> {
    let mut entries = Vec::new();
    for (index, problem) in problems.enumerate() {
        let planned = time::planned(device, problem)?;
        let name = planned.kernel().name();
        let choices = if all { time::choices(device, problem) } else { vec![planned] };
        entries.extend(choices.into_iter().map(|choice| Entry {
            picked: choice.kernel().name() == name,
            choice,
            index,
        }));
    }
    time::compile(device, entries.iter().map(|entry| &entry.choice))?;
    Ok(entries)
}

/// Prints a timed cell, which `object` and `text` name. `picked` is given where every kernel is timed.
fn print(
    common: &Common,
    mut object: Value,
    text: &str,
    timing: &Timing,
    picked: Option<bool>,
) -> Result<()> {
    let Timing { kernel, micros, floor_micros, predicted_micros } = timing;
    let nanoseconds = |micros: &f64| json!((micros * 1e3).round() / 1e3);
    object["kernel"] = json!(kernel);
    object["us"] = nanoseconds(micros);
    object["floor_us"] = nanoseconds(floor_micros);
    let ratio = micros / floor_micros;
    let mut line =
        format!("{text} {micros:>10.2} us {ratio:>6.2}x the floor of {floor_micros:<9.2} {kernel}");
    if let Some(picked) = picked {
        object["predicted_us"] = nanoseconds(predicted_micros);
        object["picked"] = json!(picked);
        line += &format!(" (predicted {predicted_micros:.2}{})", if picked { ", picked" } else { "" });
    }
    common.print(&object, line)
}
