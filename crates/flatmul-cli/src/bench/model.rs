//! `flatmul bench model`.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use flatmul::{DType, Device, Format};
use flatmul_core::backend::Work;
use flatmul_core::random::Random;
use flatmul_llm::checkpoint::random;
use flatmul_llm::{
    Bounds, Checkpoint, DraftHead, KvBits, LoadOptions, MAX_SEQUENCES, Model, PAGE_TOKENS, PROMPT_ROWS,
    Session,
};
use flatmul_runtime::inspect;
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::rounds;
use crate::common::{Common, List, ModelFormat, note};
use crate::download;

/// Every row keeps its logits, which for a large vocabulary take half a megabyte.
const MAX_ROWS: usize = 4096;
/// The cells take turns, for at least this many rounds and this long for each.
const MIN_ROUNDS: usize = 7;
const MIN_TIME: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    /// A model as for `generate`, or random weights: random:tiny, random:small, random:1b, random:8b, random:27b or random:30b-a3b
    #[arg(long, default_value = download::DEFAULT_MODEL)]
    model: PathBuf,
    /// What a float checkpoint is quantized to, or auto
    #[arg(long, default_value = "affine4-g64")]
    format: ModelFormat,
    /// Quantize the KV cache to 4 or 8 bits, or to FP8 (E4M3)
    #[arg(long, value_name = "4|8|fp8")]
    kv_bits: Option<KvBits>,
    /// Tokens that each sequence has in the cache before the step
    #[arg(long, value_name = "N", default_value_t = 400)]
    context: usize,
    /// Each sequence's tokens in the step, like 1,8,16 or 1..128
    #[arg(long, value_name = "LIST", default_value = "1,2,4,8,16")]
    rows: List,
    /// Sequences in the step, like 1,16,64
    #[arg(long, value_name = "LIST", default_value = "1")]
    sequences: List,
    /// Also time a whole round of a draft head and its verify step: a DFlash checkpoint, dflash for a random one, or mtp
    #[arg(long, value_name = "dflash|mtp|MODEL")]
    draft: Option<PathBuf>,
    /// Also time a prompt of this many tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    prompt: Option<u32>,
}

/// How many sequences a step has, and how many rows each.
type Cell = (usize, usize);

/// `dtype` is `--dtype`, where it was given.
pub fn run(arguments: &Arguments, device: &Device, dtype: Option<DType>, common: &Common) -> Result<()> {
    let (context, rows, sequences) =
        (arguments.context, arguments.rows.largest(), arguments.sequences.largest());
    let logit_rows = rows.saturating_mul(sequences);
    ensure!(sequences <= MAX_SEQUENCES, "a step has at most {MAX_SEQUENCES} sequences, not {sequences}");
    ensure!(logit_rows <= MAX_ROWS, "a step has at most {MAX_ROWS} rows, not {logit_rows}");
    let checkpoint = open(&arguments.model)?;
    let (room, vocabulary) = (checkpoint.config().context, checkpoint.config().vocabulary);
    ensure!(
        context.saturating_add(rows) <= room,
        "{context} cached tokens and {rows} rows do not fit the model's context of {room}"
    );
    let prompt = arguments.prompt.map(|tokens| tokens as usize);
    ensure!(prompt <= Some(room), "the prompt does not fit the model's context of {room}");
    let head = arguments
        .draft
        .as_deref()
        .map(|draft| open_head(draft, &checkpoint))
        .transpose()
        .context("--draft")?;
    let threads = common.threads.map(usize::from);
    let options = LoadOptions {
        format: arguments.format.0,
        bits_per_weight: None,
        precision: common.precision,
        dtype,
        kv_bits: arguments.kv_bits,
        threads,
    };
    let model = Model::load(&checkpoint, device, options)?;
    if model.recipe().has_choices() {
        note(model.recipe());
    }

    let (mut random, tokens) = (Random::new(0), context + rows);
    let bounds = Bounds {
        sequences,
        tokens,
        cache_tokens: sequences * tokens.next_multiple_of(PAGE_TOKENS),
        rows: context.min(PROMPT_ROWS).max(logit_rows),
        logit_rows,
        undo: rows,
    };
    let session = Session::new(&model, bounds)?;
    let texts: Vec<Vec<u32>> =
        (0..sequences).map(|_| (0..tokens).map(|_| random.below(vocabulary) as u32).collect()).collect();
    let of_count = |&count: &usize| arguments.rows.0.iter().map(move |&rows| (count, rows));
    let cells = Vec::from_iter(arguments.sequences.0.iter().flat_map(of_count));
    let medians =
        Bench { session, device, texts: &texts, context }.medians(cells.iter().copied().collect())?;
    for cell @ &(sequences, m) in &cells {
        let flatmul_llm::Work { bytes, operations, precision } = model.work(sequences, context, m)?;
        let floor = inspect::backend(device).floor_micros(Work {
            bytes,
            operations,
            dtype: model.dtype(),
            precision,
        });
        let micros = medians[cell].as_nanos() as f64 / 1e3;
        let object = json!({
            "device": device.id().to_string(), "context": context, "sequences": sequences, "m": m, "us": micros,
            "floor_us": (floor * 1e3).round() / 1e3,
        });
        let (over_first, over_floor) = (medians[cell].div_duration_f64(medians[&cells[0]]), micros / floor);
        let times = format!(
            "{micros:>12.1} us {over_first:>6.2}x the first {over_floor:>6.2}x the floor of {floor:.1}"
        );
        common.print(&object, format!("context {context} sequences {sequences:<4} M={m:<4} {times}"))?;
    }

    let print = |mut object: Value, text: String, time: Duration| {
        let (micros, over_first) = (time.as_nanos() as f64 / 1e3, time.div_duration_f64(medians[&cells[0]]));
        (object["device"], object["us"]) = (device.id().to_string().into(), micros.into());
        common.print(&object, format!("{text} {micros:>12.1} us {over_first:>6.2}x the first"))
    };
    if let Some(head) = head {
        let head =
            DraftHead::load(&head, &model, LoadOptions { format: Some(Format::affine(4, 64)?), ..options })?;
        let guesses = head.guesses()[0];
        for &sequences in &arguments.sequences.0 {
            let texts = Vec::from_iter(texts[..sequences].iter().map(|text| &text[..context]));
            let object = json!({ "context": context, "sequences": sequences, "guesses": guesses });
            let text = format!("context {context} sequences {sequences:<4} a round of {guesses} guesses");
            print(object, text, rounds::round(&model, &head, &texts, guesses)?)?;
        }
    }
    let Some(tokens) = prompt else { return Ok(()) };
    let text = Vec::from_iter((0..tokens).map(|_| random.below(vocabulary) as u32));
    print(
        json!({ "prompt": tokens }),
        format!("a prompt of {tokens} tokens"),
        rounds::prompt(&model, device, &text)?,
    )
}

fn open_head(draft: &Path, target: &Checkpoint) -> Result<Checkpoint> {
    let head = match draft.to_str() {
        Some("dflash") => random::checkpoint(&random::dflash(target.config()), 1)?,
        Some("mtp") => target.mtp()?,
        _ => Checkpoint::open(&download::locate(draft)?)?,
    };
    DraftHead::check(head.config(), target.config()).map(|()| head)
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
    /// For each sequence: its context, and then its rows in the largest step. No two share a page.
    texts: &'a [Vec<u32>],
    context: usize,
}

impl Bench<'_> {
    /// The median time of each cell's step. Its last row must have the bits that it has alone.
    fn medians(&mut self, cells: BTreeSet<Cell>) -> Result<BTreeMap<Cell, Duration>> {
        let bar = ProgressBar::new((self.texts.len() + MIN_ROUNDS * cells.len()) as u64);
        for (batch_index, text) in self.texts.iter().enumerate() {
            self.session.settle(batch_index, self.context);
            self.session.feed(batch_index, &text[..self.context], 0)?;
            bar.inc(1);
        }
        let alone = |cell| Ok((cell, self.last_row_alone(cell)?, Vec::new()));
        let mut cells = cells.into_iter().map(alone).collect::<Result<Vec<_>>>()?;
        let (clock, mut rounds) = (Instant::now(), 0);
        while rounds < MIN_ROUNDS || clock.elapsed() < MIN_TIME * cells.len() as u32 {
            for &mut (cell @ (sequences, rows), alone, ref mut times) in &mut cells {
                times.push(self.step(cell)?);
                let is_same = self.fingerprint(sequences * rows - 1)? == alone;
                ensure!(is_same, "a step of {sequences} sequences with {rows} rows changed the logits");
                bar.inc(1);
            }
            rounds += 1;
        }
        bar.finish_and_clear();
        let median = |mut times: Vec<Duration>| *times.select_nth_unstable(rounds / 2).1;
        Ok(cells.into_iter().map(|(cell, _, times)| (cell, median(times))).collect())
    }

    /// Cells come in order, so this goes on from the cell before, or takes another sequence.
    fn last_row_alone(&mut self, (sequences, rows): Cell) -> Result<u64> {
        let (batch_index, last) = (sequences - 1, self.context + rows - 1);
        self.session.feed(
            batch_index,
            &self.texts[batch_index][self.session.cached(batch_index)..last],
            0,
        )?;
        self.session.feed(batch_index, &self.texts[batch_index][last..=last], 1)?;
        self.fingerprint(0)
    }

    /// From the token ids on the host to the logits in the device's memory.
    fn step(&mut self, (sequences, rows): Cell) -> Result<Duration> {
        (0..sequences).try_for_each(|batch_index| self.session.truncate(batch_index, self.context))?;
        let clock = Instant::now();
        for (batch_index, text) in self.texts[..sequences].iter().enumerate() {
            self.session
                .queue(batch_index, &text[self.context..][..rows], rows)?
                .context("the KV cache is full")?;
        }
        self.session.run()?;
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
