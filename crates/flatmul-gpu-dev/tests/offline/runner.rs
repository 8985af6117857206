//! The runner's recorded steps.

use anyhow::{Result, ensure};
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Bounds, LoadOptions, Model, Session};
use flatmul_runtime::{Device, DeviceId};

/// The logits after each token and the last one's likeliest successor, from feeds of these sizes.
fn logits(device: &Device, feeds: &[usize]) -> Result<(Vec<f32>, (u32, f32))> {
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
    let options =
        LoadOptions { format: Some("affine4-g64".parse()?), kv_bits: Some(8), ..LoadOptions::default() };
    let model = Model::load(&random::checkpoint(&config, 1)?, device, options)?;
    let mut session = Session::new(&model, Bounds { rows: 6, ..Bounds::single(20, 6) })?;
    let (mut all, mut likeliest) = (Vec::new(), (0, 0.0));
    for &rows in feeds {
        let first = session.cached(0) as u32;
        session.feed(
            0,
            &(first..first + rows as u32).map(|position| 37 * position).collect::<Vec<_>>(),
            rows,
        )?;
        for row in 0..rows {
            all.extend(&*session.logits(row)?);
            likeliest = session.likeliest(row)?;
        }
    }
    Ok((all, likeliest))
}

/// A step is run call by call at first. When its shape comes again it is recorded, and then replayed.
pub fn recorded_steps_give_the_bits_of_a_prompt(device: &Device) -> Result<()> {
    let whole = logits(device, &[6])?;
    ensure!(logits(device, &[1, 1, 2, 1, 1])? == whole, "the bits differ");
    let (truth, _) = logits(&Device::open(DeviceId::Cpu)?, &[6])?;
    let gap: f32 = whole.0.iter().zip(&truth).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (gap / truth.iter().map(|b| b * b).sum::<f32>()).sqrt();
    ensure!(error < 2e-2, "the logits are off from the CPU's by {error}");
    Ok(())
}
