//! DFlash and DFlash 2: a few of Qwen3's blocks, which guess a block of another model's tokens at once.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{common, llama};
use crate::checkpoint::config::{BlockDrafting, Config, Drafting, MixerConfig};
use crate::checkpoint::settings::{optional, required, size};

const MAX_BLOCK_TOKENS: usize = 128;
const MAX_FILTER_TAPS: usize = 16;
/// Each candidate costs a pass over the logits.
const MAX_CANDIDATES: usize = 64;

pub fn is_one(json: &Value) -> bool {
    json["dflash_config"].is_object()
        || json["architectures"][0].as_str().is_some_and(|name| name.starts_with("DFlash"))
}

pub fn describe(whole: &Value) -> Result<Config> {
    // A setting of the drafter's may stand at either level.
    let mut json = common::text_settings(&whole["dflash_config"], whole.clone());
    let is_causal = optional::<bool>(&json, "is_causal")?;
    (json["model_type"], json["is_causal"]) = ("qwen3".into(), Value::Null);
    let (json, mut config) = (&json, llama::describe(&json)?);
    for block in &mut config.blocks {
        if let MixerConfig::Attention(attention) = &mut block.mixer {
            attention.is_causal = is_causal.unwrap_or(attention.window.is_some());
        }
    }

    let pair = |keys: [&str; 2]| match json[keys[0]].is_null() {
        true => Ok(None),
        false => anyhow::Ok(Some([size(json, keys[0], None)?, size(json, keys[1], None)?])),
    };
    let drafting = BlockDrafting {
        taps: optional(json, "target_layer_ids")?.map_or_else(|| spread(json, config.blocks.len()), Ok)?,
        mask_token: required(json, "mask_token_id")?,
        tokens: size(json, "block_size", Some(16))?,
        logit_scale: common::positive(json, "output_multiplier")?.unwrap_or(1.0),
        filters: pair(["conv_kernel_size", "conv_group_size"])?,
        selector: pair(["selector_top_k", "selector_rank"])?,
    };
    let BlockDrafting { mask_token, tokens, .. } = drafting;
    ensure!(!drafting.taps.is_empty(), "`target_layer_ids` is empty");
    ensure!(
        (mask_token as usize) < config.vocabulary,
        "`mask_token_id` is {mask_token}, which is outside the vocabulary"
    );
    ensure!(
        (2..=MAX_BLOCK_TOKENS).contains(&tokens),
        "`block_size` must be 2 to {MAX_BLOCK_TOKENS}, not {tokens}"
    );
    if let Some([taps, group]) = drafting.filters {
        ensure!(taps <= MAX_FILTER_TAPS, "`conv_kernel_size` is {taps}, and the limit is {MAX_FILTER_TAPS}");
        ensure!(
            config.hidden.is_multiple_of(group),
            "`conv_group_size` is {group}, which does not divide `hidden_size`"
        );
    }
    if let Some([candidates, _]) = drafting.selector {
        let most = MAX_CANDIDATES.min(config.vocabulary);
        ensure!(candidates <= most, "`selector_top_k` is {candidates}, and the most is {most}");
    }
    config.embedding_scale = common::positive(json, "input_embedding_scale")?;
    config.logit_cap = optional::<f32>(json, "final_logit_softcapping")?.filter(|&cap| cap > 0.0);
    config.names.body = "";
    Ok(Config { drafting: Some(Drafting::Block(drafting)), ..config })
}

/// The target's blocks that are read where the config names none: evenly from the second to the third from last.
fn spread(json: &Value, count: usize) -> Result<Vec<usize>> {
    let blocks = size(json, "num_target_layers", None)?;
    let at = |index: usize| {
        (1.0 + index as f64 * (blocks as f64 - 4.0) / (count as f64 - 1.0)).round_ties_even() as usize
    };
    Ok(if count == 1 { vec![blocks / 2] } else { (0..count).map(at).collect() })
}
