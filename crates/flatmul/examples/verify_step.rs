//! One attention block of a speculative verify step, and the same five tokens decoded one by one.

use flatmul::{
    Attention, DType, Device, DeviceId, Format, Layers, Mask, Matmul, Result, View, bf16, quantize,
};

const HEADS: usize = 4;
const HEAD: usize = 64;
const WIDTH: usize = HEADS * HEAD;
const CAPACITY: usize = 128;

fn noise(count: usize, seed: f32) -> Vec<bf16> {
    (0..count).map(|i| bf16::from_f32((i as f32 * seed).sin() / 4.0)).collect()
}

fn main() -> Result<()> {
    let (device, dtype) = (Device::open(DeviceId::Auto)?, DType::BF16);
    let matrix = |seed| {
        quantize(View::from_slice(&noise(WIDTH * WIDTH, seed), &[WIDTH, WIDTH])?, Format::affine(4, 64)?)
    };
    let qkv = device.prepare_siblings(&[&matrix(1.1)?, &matrix(2.3)?, &matrix(3.7)?])?;
    let project = device.plan(Matmul::new(&qkv, dtype))?;
    let attend =
        device.plan(Attention::new(dtype, HEADS, HEADS, HEAD).mask(Mask::Causal).max_keys(CAPACITY))?;
    let layers = device.plan(Layers::new(dtype))?;

    let x = device.upload(View::from_slice(&noise(5 * WIDTH, 0.7), &[5, WIDTH])?)?;
    let mut cache = device.zeros(dtype, &[2, HEADS, CAPACITY, HEAD])?;
    let mut step = |tokens: std::ops::Range<usize>| {
        let m = tokens.len();
        let mut projected = device.zeros(dtype, &[m, 3 * WIDTH])?;
        project.run(x.view().narrow(0, tokens.clone())?, projected.view_mut())?;
        // Q, K and V, each [1, HEADS, m, HEAD], without a copy.
        let parts = projected.view().strided(0, &[3, HEADS, m, HEAD], &[WIDTH, HEAD, 3 * WIDTH, 1])?;
        layers.copy(parts.narrow(0, 1..3)?, cache.view_mut().narrow(2, tokens.clone())?).run()?;

        let seen = cache.view().narrow(2, 0..tokens.end)?;
        let mut out = device.zeros(dtype, &[1, m, HEADS, HEAD])?;
        let (q, k, v) = (parts.narrow(0, 0..1)?, seen.narrow(0, 0..1)?, seen.narrow(0, 1..2)?);
        attend.run(q, k, v, out.view_mut().transpose(1, 2)?)?;
        out.view().to_vec::<bf16>()
    };

    let together = step(0..5)?;
    let singly = (0..5).map(|token| step(token..token + 1)).collect::<Result<Vec<_>>>()?.concat();
    assert_eq!(together, singly);
    println!("On {}, five tokens at once give the bits of five steps.", device.name());
    Ok(())
}
