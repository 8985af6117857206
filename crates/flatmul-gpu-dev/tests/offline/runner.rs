//! The runner's recorded steps.

use anyhow::{Result, ensure};
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Bounds, DraftHead, KvBits, LoadOptions, Model, Session};
use flatmul_runtime::{Device, DeviceId};

const TOKENS: [u32; 6] = [0, 37, 74, 111, 148, 185];

/// The logits after a token, and its likeliest successor with that one's log-probability.
type Row = (Vec<f32>, (u32, f32));

pub fn with_experts(device: &Device) -> Result<Model> {
    let mut config = random::preset("tiny")?;
    // One block has an MLP, and the other has experts.
    config["model_type"] = "qwen3_moe".into();
    for (key, size) in [
        ("decoder_sparse_step", 2),
        ("num_experts", 4),
        ("num_experts_per_tok", 2),
        ("moe_intermediate_size", 64),
    ] {
        config[key] = size.into();
    }
    let options = LoadOptions {
        format: Some("affine4-g64".parse()?),
        kv_bits: Some(KvBits::Affine(8)),
        ..LoadOptions::default()
    };
    Model::load(&random::checkpoint(&config, 1)?, device, options)
}

/// Packed as Bonsai 2 is. One block has the gated delta rule, and the other has attention.
pub fn recurrent(device: &Device) -> Result<Model> {
    let mut config = random::preset("tiny")?;
    config["model_type"] = "qwen3_5".into();
    for (key, size) in
        [("full_attention_interval", 2), ("linear_num_key_heads", 1), ("linear_num_value_heads", 2)]
    {
        config[key] = size.into();
    }
    Model::load(&random::checkpoint(&random::rotated(config, 256)?, 1)?, device, LoadOptions::default())
}

/// The rows of `N` sequences of the same tokens. `steps` says how many tokens each step takes of each. In the first step
/// only a sequence's last token gets a row.
fn logits<const N: usize>(model: &Model, steps: &[[usize; N]]) -> Result<[Vec<Row>; N]> {
    let bounds = Bounds { sequences: N, cache_tokens: 32 * N, rows: 6, ..Bounds::single(20, 6) };
    let (mut session, mut all) = (Session::new(model, bounds)?, [const { Vec::new() }; N]);
    for counts in steps {
        let mut owners = Vec::new();
        for (sequence, &count) in counts.iter().enumerate() {
            let start = session.cached(sequence);
            let logit_rows = if start == 0 { 1 } else { count };
            ensure!(session.queue(sequence, &TOKENS[start..][..count], logit_rows)?.is_some(), "no pages");
            owners.extend(vec![sequence; logit_rows]);
        }
        session.run()?;
        for (row, sequence) in owners.into_iter().enumerate() {
            all[sequence].push((session.logits(row)?.to_vec(), session.likeliest(row)?));
        }
    }
    Ok(all)
}

/// A step is run call by call at first. When its shape comes again it is recorded, and then replayed.
pub fn recorded_steps_give_the_bits_of_a_prompt(
    model: fn(&Device) -> Result<Model>,
    device: &Device,
) -> Result<()> {
    let (ours, on_cpu) = (model(device)?, model(&Device::open(DeviceId::Cpu)?)?);
    let [whole] = logits(&ours, &[[1], [5]])?;
    ensure!(logits(&ours, &[[2], [1], [1], [1]])?[0] == whole[1..5], "the bits differ");
    let [first, second] = logits(&ours, &[[1, 2], [2, 1], [1, 2], [2, 1]])?;
    ensure!(first == whole && second == whole[1..], "the bits differ in a batch");

    let [truth] = logits(&on_cpu, &[[1], [5]])?;
    let pairs = whole.iter().zip(&truth).flat_map(|(ours, truth)| ours.0.iter().zip(&truth.0));
    let gap: f32 = pairs.clone().map(|(a, b)| (a - b).powi(2)).sum();
    let error = (gap / pairs.map(|(_, b)| b * b).sum::<f32>()).sqrt();
    ensure!(error < 2e-2, "the logits are off from the CPU's by {error}");
    Ok(())
}

/// The third round replays the recording of the second. Each has the guesses that the head makes by itself, and the logits of a prompt.
pub fn recorded_rounds_give_the_bits_of_a_prompt(device: &Device) -> Result<()> {
    const GUESSES: usize = 2;
    let model = recurrent(device)?;
    let options = LoadOptions { format: Some("affine4-g64".parse()?), ..LoadOptions::default() };
    let head = DraftHead::load(&random::checkpoint(&random::dflash(model.config()), 2)?, &model, options)?;
    let bounds = Bounds { rows: 6, undo: GUESSES, ..Bounds::single(20, 6) };
    let ([whole], mut session) = (logits(&model, &[[1], [5]])?, Session::with_head(&model, &head, bounds)?);
    session.feed(0, &TOKENS[..1], 0)?;
    for start in 1..4 {
        let (mut guessed, mut apart) = (Vec::new(), Vec::new());
        session.guess([(0, TOKENS[start])].into_iter(), GUESSES, [&mut guessed, &mut apart])?;
        session.settle(0, start + 1);
        ensure!(session.queue_guesses(0, &TOKENS[start..=start], GUESSES)?.is_some(), "no room");
        session.run()?;
        ensure!((session.logits(0)?.to_vec(), session.likeliest(0)?) == whole[start], "the bits differ");
        let agreeing = (0..GUESSES)
            .take_while(|&row| session.likeliest(row).is_ok_and(|own| own.0 == apart[row]))
            .count();
        let verdict = session.verdict(0)?.expect("the row has guesses");
        ensure!(verdict.guesses().eq(apart) && verdict.accepted() == agreeing, "the verdict is wrong");
        session.truncate(0, start + 1)?;
    }
    Ok(())
}
