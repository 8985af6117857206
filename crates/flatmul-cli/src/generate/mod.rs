//! `flatmul generate`.

mod prompt;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use flatmul::Format;
use flatmul_llm::{
    Checkpoint, Draft, Engine, Finish, Limits, LoadOptions, MAX_DRAFT_TOKENS, Model, Request, Sampling,
    Settings, TextStream, Tokenizer,
};
use serde::Serialize;

use crate::common::{Common, ModelFormat, note};
use crate::{download, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    prompt: prompt::Source,
    /// A system prompt, which comes before what the user says
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// A model's folder, its GGUF or safetensors file, or its id on the Hugging Face hub, with :TAG to pick a GGUF file
    #[arg(long, value_name = "ID|DIR|FILE", default_value = download::DEFAULT_MODEL)]
    model: PathBuf,
    /// What a float checkpoint is quantized to, such as affine4-g64 or bf16; auto chooses by the model's size
    #[arg(long, default_value = "auto")]
    format: ModelFormat,
    /// Quantize the KV cache to 4 or 8 bits
    #[arg(long, value_name = "BITS", value_parser = crate::common::kv_bits)]
    kv_bits: Option<u32>,
    /// Draft tokens with a smaller model, or by lookup in the text so far. The output stays the same
    #[arg(long, value_name = "MODEL|ngram")]
    draft: Option<PathBuf>,
    /// Draft tokens in each step [default: adapts]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=MAX_DRAFT_TOKENS as i64))]
    draft_tokens: Option<u8>,
    /// The most tokens in the answer
    #[arg(long, value_name = "N", default_value_t = 512)]
    max_tokens: usize,
    /// 0 is greedy; above 0, tokens are sampled
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Sample among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f32,
    /// The same seed samples the same answer
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Skip the chat template
    #[arg(long)]
    raw: bool,
}

/// The object that `--json` prints.
#[derive(Serialize)]
struct Report<'a> {
    text: &'a str,
    tokens: &'a [u32],
    logprobs: &'a [f32],
    prompt_tokens: &'a [u32],
    prefill_tokens_per_s: f64,
    decode_tokens_per_s: f64,
    drafted: usize,
    accepted: usize,
}

pub fn run(arguments: &Arguments, common: &Common) -> Result<()> {
    // Whatever can be refused without the weights is refused before they are loaded.
    let sampling = Sampling::new(arguments.temperature, arguments.top_p, arguments.seed)?;
    let (text, device) = (arguments.prompt.read()?, common.open()?);
    let (checkpoint, tokenizer) = open(&arguments.model)?;
    refuse_long_start(&text, &tokenizer, checkpoint.config().context)?;
    let prompt = encode(arguments, &text, &tokenizer)?;
    checkpoint.config().check_prompt(&prompt)?;
    let draft_model = arguments.draft.as_deref().filter(|draft| draft.as_os_str() != "ngram");
    let draft_checkpoint = draft_model.map(|model| open_draft(model, &tokenizer)).transpose()?;
    if arguments.format.0.is_some() && checkpoint.is_quantized() {
        note("the checkpoint is already quantized, so --format has no effect");
    }

    let clock = Instant::now();
    let threads = common.threads.map(usize::from);
    let load = |checkpoint: Checkpoint, format, kv_bits| {
        Model::load(
            &checkpoint,
            &device,
            LoadOptions { format, precision: common.precision, dtype: None, kv_bits, threads },
        )
    };
    let model = load(checkpoint, arguments.format.0, arguments.kv_bits)?;
    if model.recipe().has_choices() {
        note(model.recipe());
    }
    // A draft decides only the speed, so it does not follow the model into a wide format.
    let draft_format = arguments.format.0.and(Some(Format::affine(4, 64)?));
    let draft_model = draft_checkpoint
        .map(|checkpoint| load(checkpoint, draft_format, None))
        .transpose()
        .context("--draft")?;
    let draft = arguments.draft.as_ref().map(|_| draft_model.as_ref().map_or(Draft::Ngram, Draft::Model));
    let tokens = prompt.len().saturating_add(arguments.max_tokens).min(model.config().context);
    let settings = Settings {
        limits: Limits { sequences: 1, tokens, prompt_tokens: prompt.len(), cache_tokens: None },
        stop_tokens: tokenizer.stop_tokens(),
        draft,
        draft_tokens: arguments.draft_tokens.map(usize::from),
    };
    let mut engine = Engine::new(&model, settings)?;
    engine.submit(Request { prompt: prompt.clone(), max_tokens: arguments.max_tokens, sampling })?;
    let load_seconds = clock.elapsed().as_secs_f64();

    let Answer { text, tokens, logprobs, seconds: [prefill, decode], drafted, accepted, finish } =
        answer(&mut engine, TextStream::new(&tokenizer), !common.json)?;
    let rate = |count: usize, seconds: f64| if seconds > 0.0 { count as f64 / seconds } else { 0.0 };
    let report = Report {
        text: &text,
        tokens: &tokens,
        logprobs: &logprobs,
        prompt_tokens: &prompt,
        prefill_tokens_per_s: rate(prompt.len(), prefill),
        decode_tokens_per_s: rate(tokens.len().saturating_sub(1), decode),
        drafted,
        accepted,
    };
    // Without --json the text is already out, and only its line is left to end.
    common.print(&report, "")?;
    if !common.json {
        note(format_args!("{}: loaded in {load_seconds:.2} s; {}", device.id(), summary(&report)));
        if finish != Some(Finish::Stop) {
            let limit =
                if tokens.len() == arguments.max_tokens { "--max-tokens" } else { "the model's context" };
            note(format_args!("the answer was cut off by {limit}"));
        }
    }
    Ok(())
}

fn open(model: &Path) -> Result<(Checkpoint, Tokenizer)> {
    let path = download::locate(model)?;
    let (checkpoint, tokenizer) = (Checkpoint::open(&path)?, Tokenizer::open(&path)?);
    tokenizer.warnings().iter().for_each(note);
    Ok((checkpoint, tokenizer))
}

fn open_draft(model: &Path, target: &Tokenizer) -> Result<Checkpoint> {
    let (checkpoint, tokenizer) = open(model).context("--draft")?;
    target.check_draft(&tokenizer)?;
    Ok(checkpoint)
}

/// Tokenizing takes seconds for megabytes, so the start of a long text is tried first.
fn refuse_long_start(text: &str, tokenizer: &Tokenizer, context: usize) -> Result<()> {
    /// The word at the cut may take more tokens than it does whole.
    const SLACK: usize = 256;
    let start = &text[..text.floor_char_boundary(8 * (context + SLACK))];
    let fits = start.len() == text.len() || tokenizer.encode_raw(start)?.len() < context + SLACK;
    ensure!(
        fits,
        "the prompt is too long: its first {} bytes overfill the model's context of {context} tokens",
        start.len()
    );
    Ok(())
}

fn encode(arguments: &Arguments, text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
    if !arguments.raw {
        if tokenizer.has_chat_template() {
            return tokenizer.encode_chat(arguments.system.as_deref(), text);
        }
        ensure!(arguments.system.is_none(), "the model has no chat template, so it takes no --system prompt");
        note("the model has no chat template, so it continues the prompt, as with --raw");
    }
    tokenizer.encode_raw(text)
}

#[derive(Default)]
struct Answer {
    text: String,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
    /// Up to the first token, and after it.
    seconds: [f64; 2],
    drafted: usize,
    accepted: usize,
    finish: Option<Finish>,
}

/// Runs the engine's one request to its end.
fn answer(engine: &mut Engine, mut stream: TextStream, shows: bool) -> Result<Answer> {
    let mut answer = Answer::default();
    let mut out = shows.then(|| terminal::Pieces::new(std::io::stdout()));
    let mut emit = |piece: String| {
        answer.text += &piece;
        out.as_mut().map_or(Ok(()), |out| out.push(&piece))
    };
    while engine.unfinished() > 0 {
        let (phase, clock) = (usize::from(!answer.tokens.is_empty()), Instant::now());
        engine.step()?;
        answer.seconds[phase] += clock.elapsed().as_secs_f64();
        for update in engine.updates() {
            update.tokens.iter().try_for_each(|&token| anyhow::Ok(emit(stream.push(token)?)?))?;
            answer.tokens.extend(update.tokens);
            answer.logprobs.extend(update.logprobs);
            (answer.drafted, answer.accepted, answer.finish) =
                (update.drafted, update.accepted, update.end.transpose()?);
        }
    }
    emit(stream.finish()?)?;
    out.map(terminal::Pieces::finish).transpose()?;
    Ok(answer)
}

fn summary(report: &Report) -> String {
    let Report { prefill_tokens_per_s: prefill, decode_tokens_per_s: decode, drafted, accepted, .. } = report;
    let (prompt, answer) = (report.prompt_tokens.len(), report.tokens.len());
    let rates = format!(
        "prompt {prompt} tokens, {prefill:.0} a second; answer {answer} tokens, {decode:.1} a second"
    );
    if *drafted == 0 { rates } else { format!("{rates}; {accepted} of {drafted} draft tokens accepted") }
}
