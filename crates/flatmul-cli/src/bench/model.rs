//! `flatmul bench model`.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flatmul::{DType, Device};
use flatmul_core::random::Random;
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Bounds, Checkpoint, LoadOptions, Model, Session};
use indicatif::ProgressBar;
use serde_json::json;

use crate::common::{Common, List, ModelFormat, note};
use crate::download;

/// Every row keeps its logits, which for a large vocabulary take half a megabyte.
const MAX_ROWS: usize = 4096;
/// The row counts take turns, for at least this many rounds and this long for each.
const MIN_ROUNDS: usize = 7;
const MIN_TIME: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    /// A model as for `generate`, or random weights: random:tiny, random:small, random:1b or random:8b
    #[arg(long, default_value = download::DEFAULT_MODEL)]
    model: PathBuf,
    /// What a float checkpoint is quantized to, or auto
    #[arg(long, default_value = "affine4-g64")]
    format: ModelFormat,
    /// Quantize the KV cache to 4 or 8 bits
    #[arg(long, value_name = "BITS", value_parser = crate::common::kv_bits)]
    kv_bits: Option<u32>,
    /// Tokens in the cache before the step
    #[arg(long, value_name = "N", default_value_t = 400)]
    context: usize,
    /// Tokens in the step, like 1,8,16 or 1..128
    #[arg(long, value_name = "LIST", default_value = "1,2,4,8,16")]
    rows: List,
}

/// `dtype` is `--dtype`, where it was given.
pub fn run(arguments: &Arguments, device: &Device, dtype: Option<DType>, common: &Common) -> Result<()> {
    let (context, rows) = (arguments.context, arguments.rows.largest());
    ensure!(rows <= MAX_ROWS, "a step has at most {MAX_ROWS} rows, not {rows}");
    let checkpoint = open(&arguments.model)?;
    let (room, vocabulary) = (checkpoint.config().context, checkpoint.config().vocabulary);
    ensure!(
        context.saturating_add(rows) <= room,
        "{context} cached tokens and {rows} rows do not fit the model's context of {room}"
    );
    let threads = common.threads.map(usize::from);
    let options = LoadOptions {
        format: arguments.format.0,
        precision: common.precision,
        dtype,
        kv_bits: arguments.kv_bits,
        threads,
    };
    let model = Model::load(&checkpoint, device, options)?;
    if model.recipe().has_choices() {
        note(model.recipe());
    }

    let mut random = Random::new(0);
    let tokens: Vec<u32> = (0..context + rows).map(|_| random.below(vocabulary) as u32).collect();
    let bounds = Bounds { tokens: tokens.len(), rows: context, logit_rows: rows };
    let mut bench = Bench { session: Session::new(&model, bounds)?, device, tokens, context };
    let medians = bench.medians(arguments.rows.0.iter().copied().collect())?;
    for m in &arguments.rows.0 {
        let micros = medians[m].as_nanos() as f64 / 1e3;
        let object = json!({ "device": device.id().to_string(), "context": context, "m": m, "us": micros });
        let (first, base) = (arguments.rows.0[0], medians[&arguments.rows.0[0]]);
        let ratio = medians[m].div_duration_f64(base);
        common.print(
            &object,
            format!("context {context} M={m:<4} {micros:>12.1} us {ratio:>6.2}x M={first}"),
        )?;
    }
    Ok(())
}

fn open(model: &Path) -> Result<Checkpoint> {
    match model.to_str().and_then(|name| name.strip_prefix("random:")) {
        Some(size) => random::checkpoint(&random::preset(size)?, 0),
        None => Checkpoint::open(&download::locate(model)?),
    }
}

struct Bench<'a> {
    session: Session<'a>,
    device: &'a Device,
    /// The context, and then the rows of the largest step.
    tokens: Vec<u32>,
    context: usize,
}

impl Bench<'_> {
    /// The median time of a step for each row count. Each step's last row must have the bits that it has alone.
    fn medians(&mut self, counts: BTreeSet<usize>) -> Result<BTreeMap<usize, Duration>> {
        let mut cells = Vec::new();
        for rows in counts {
            let last = self.context + rows - 1;
            self.session.feed(&self.tokens[self.session.cached()..last], 0)?;
            self.session.feed(&self.tokens[last..=last], 1)?;
            cells.push((rows, self.fingerprint(0)?, Vec::new()));
        }
        let bar = ProgressBar::new((MIN_ROUNDS * cells.len()) as u64);
        let (clock, mut rounds) = (Instant::now(), 0);
        while rounds < MIN_ROUNDS || clock.elapsed() < MIN_TIME * cells.len() as u32 {
            for (rows, alone, times) in &mut cells {
                times.push(self.step(*rows)?);
                ensure!(self.fingerprint(*rows - 1)? == *alone, "a step of {rows} rows changed the logits");
                bar.inc(1);
            }
            rounds += 1;
        }
        bar.finish_and_clear();
        let median = |mut times: Vec<Duration>| *times.select_nth_unstable(rounds / 2).1;
        Ok(cells.into_iter().map(|(rows, _, times)| (rows, median(times))).collect())
    }

    /// From the token ids on the host to the logits in the device's memory.
    fn step(&mut self, rows: usize) -> Result<Duration> {
        self.session.truncate(self.context);
        let clock = Instant::now();
        self.session.feed(&self.tokens[self.context..][..rows], rows)?;
        self.device.synchronize()?;
        Ok(clock.elapsed())
    }

    fn fingerprint(&mut self, row: usize) -> Result<u64> {
        let (logits, mut hasher) = (self.session.logits(row)?, DefaultHasher::new());
        ensure!(
            logits.iter().all(|logit| logit.is_finite()),
            "the logits are not finite; if f16 activations overflowed, give `--dtype bf16`"
        );
        logits.iter().for_each(|logit| hasher.write_u32(logit.to_bits()));
        Ok(hasher.finish())
    }
}
