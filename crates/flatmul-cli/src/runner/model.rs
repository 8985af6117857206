//! From the flags that name a model to an engine that runs it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flatmul::{Device, Format};
use flatmul_llm::{
    Checkpoint, Draft, DraftHead, Engine, KvBits, Limits, LoadOptions, MAX_DRAFT_TOKENS, Model, Settings,
    Tokenizer,
};

use crate::common::{Common, ModelFormat, budget, check_budget, note};
use crate::download;

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A model's folder, its GGUF or safetensors file, or its id on the Hugging Face hub, with :TAG to pick a GGUF file
    #[arg(long, value_name = "ID|DIR|FILE", default_value = download::DEFAULT_MODEL)]
    model: PathBuf,
    /// What a float checkpoint is quantized to, such as affine4-g64 or bf16; auto chooses by the model's size
    #[arg(long, default_value = "auto")]
    format: ModelFormat,
    /// The most bits a weight that auto may spend, scales included [default: by the model's size]
    #[arg(long, value_name = "B", value_parser = budget)]
    bits_per_weight: Option<f64>,
    /// Quantize the KV cache to 4 or 8 bits, or to FP8 (E4M3)
    #[arg(long, value_name = "4|8|fp8")]
    kv_bits: Option<KvBits>,
    /// The tokens that the KV cache holds, for all requests together [default: what they need, up to a cap on memory]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    cache_tokens: Option<u32>,
    /// Draft tokens with a smaller model or a DFlash drafter, with the model's own MTP head, or by lookup in the text so far.
    /// The output stays the same
    #[arg(long, value_name = "MODEL|mtp|ngram")]
    draft: Option<PathBuf>,
    /// Draft tokens in each step [default: adapts; for DFlash its whole block, and for MTP 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=MAX_DRAFT_TOKENS as i64))]
    draft_tokens: Option<u8>,
}

/// A model whose files have been found and checked. Whatever can be refused without its weights is refused before
/// they are loaded.
pub struct Files<'a> {
    flags: &'a ModelFlags,
    checkpoint: Checkpoint,
}

/// A model on its device, and what drafts for it.
pub struct Loaded<'a> {
    flags: &'a ModelFlags,
    model: Model,
    drafter: Option<Drafter>,
}

enum Drafter {
    Ngram,
    Model(Box<Model>),
    Head(Box<DraftHead>),
}

impl ModelFlags {
    /// Downloads the model if need be.
    pub fn open(&self) -> Result<(Files<'_>, Tokenizer)> {
        check_budget(self.format, self.bits_per_weight)?;
        let (checkpoint, tokenizer) = open(&self.model)?;
        Ok((Files { flags: self, checkpoint }, tokenizer))
    }

    fn cache_tokens(&self) -> Option<usize> {
        self.cache_tokens.map(|tokens| tokens as usize)
    }
}

/// Downloads a model if need be, and says what a user should know of it.
pub fn open(model: &Path) -> Result<(Checkpoint, Tokenizer)> {
    let path = download::locate(model)?;
    let checkpoint = Checkpoint::open(&path)?;
    ensure!(
        !checkpoint.config().is_draft_head(),
        "{} only drafts for another model; give it as --draft",
        model.display()
    );
    with_tokenizer(checkpoint, &path)
}

/// The checkpoint that `--draft` names, if it can draft for `target`.
fn open_draft(draft: &Path, target: &Checkpoint, tokenizer: &Tokenizer) -> Result<Checkpoint> {
    let path =
        (draft.as_os_str() != "mtp").then(|| download::locate(draft)).transpose().context("--draft")?;
    let checkpoint = path.as_deref().map_or_else(|| target.mtp(), Checkpoint::open).context("--draft")?;
    let Some(path) = path.filter(|_| !checkpoint.config().is_draft_head()) else {
        return DraftHead::check(checkpoint.config(), target.config())
            .context("--draft")
            .map(|()| checkpoint);
    };
    let (checkpoint, theirs) = with_tokenizer(checkpoint, &path).context("--draft")?;
    tokenizer.check_draft(&theirs).map(|()| checkpoint)
}

fn with_tokenizer(checkpoint: Checkpoint, path: &Path) -> Result<(Checkpoint, Tokenizer)> {
    let tokenizer = Tokenizer::open(path)?;
    tokenizer.warnings().iter().for_each(note);
    checkpoint.remark().inspect(|remark| note(remark));
    Ok((checkpoint, tokenizer))
}

/// The most tokens in one sequence, prompt and answer together.
#[derive(Clone, Copy)]
pub struct Room {
    pub tokens: usize,
    /// What sets that limit, as a message names it.
    pub name: &'static str,
}

impl Room {
    fn new(context: usize, cache_tokens: Option<usize>) -> Self {
        match cache_tokens {
            Some(tokens) if tokens < context => Self { tokens, name: "the cache (--cache-tokens)" },
            _ => Self { tokens: context, name: "the model's context" },
        }
    }
}

impl<'a> Files<'a> {
    pub fn room(&self) -> Room {
        Room::new(self.checkpoint.config().context, self.flags.cache_tokens())
    }

    pub fn vocabulary(&self) -> usize {
        self.checkpoint.config().vocabulary
    }

    pub fn load(self, tokenizer: &Tokenizer, device: &Device, common: &Common) -> Result<Loaded<'a>> {
        let Self { flags, checkpoint } = self;
        let draft = flags.draft.as_deref().filter(|draft| draft.as_os_str() != "ngram");
        let draft = draft.map(|draft| open_draft(draft, &checkpoint, tokenizer)).transpose()?;
        if flags.format.0.is_some() && checkpoint.is_quantized() {
            note("the checkpoint is already quantized, so --format has no effect");
        }
        if flags.bits_per_weight.is_some() && checkpoint.is_quantized() {
            note("the checkpoint is already quantized, so --bits-per-weight has no effect");
        }

        let (precision, threads) = (common.precision, common.threads.map(usize::from));
        let options = LoadOptions { precision, threads, ..LoadOptions::default() };
        let (format, bits_per_weight, kv_bits) = (flags.format.0, flags.bits_per_weight, flags.kv_bits);
        let model =
            Model::load(&checkpoint, device, LoadOptions { format, bits_per_weight, kv_bits, ..options })?;
        drop(checkpoint);
        if model.recipe().has_choices() {
            note(model.recipe());
        }
        // A draft decides only the speed, so it does not follow the model into a wide format.
        let options = LoadOptions { format: format.and(Some(Format::affine(4, 64)?)), ..options };
        let drafter = match draft {
            Some(head) if head.config().is_draft_head() => {
                DraftHead::load(&head, &model, options).map(|own| Some(Drafter::Head(own.into())))
            }
            Some(draft) => Model::load(&draft, device, options).map(|own| Some(Drafter::Model(own.into()))),
            None => Ok(flags.draft.is_some().then_some(Drafter::Ngram)),
        };
        Ok(Loaded { flags, drafter: drafter.context("--draft")?, model })
    }
}

impl Loaded<'_> {
    /// The room for a sequence whose length is not known ahead. Without `--cache-tokens`, the cap on memory applies.
    pub fn open_ended_room(&self) -> Room {
        let cache_tokens = self.flags.cache_tokens().unwrap_or_else(|| self.model.tokens_within_cache_cap());
        Room::new(self.model.config().context, Some(cache_tokens))
    }

    /// The arguments are those of [`Limits`].
    pub fn engine<'a>(
        &'a self,
        tokenizer: &'a Tokenizer,
        sequences: usize,
        tokens: usize,
        prompt_tokens: usize,
    ) -> Result<Engine<'a>> {
        let settings = Settings {
            limits: Limits { sequences, tokens, prompt_tokens, cache_tokens: self.flags.cache_tokens() },
            stop_tokens: tokenizer.stop_tokens(),
            draft: self.drafter.as_ref().map(|drafter| match drafter {
                Drafter::Ngram => Draft::Ngram,
                Drafter::Model(model) => Draft::Model(model),
                Drafter::Head(head) => Draft::Head(head),
            }),
            draft_tokens: self.flags.draft_tokens.map(usize::from),
        };
        Engine::new(&self.model, settings)
    }
}
