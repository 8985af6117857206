//! The suite `vectors`: results that MLX and GGUF's reader gave.

mod files;
mod products;

use anyhow::{Context, Result, ensure};
use flatmul::{Buffer, DType, Device, Mask, Stored, View, quantize, quantize_with_global_scale};
use flatmul_core::dtype::to_floats;
use flatmul_core::planner::Choice;
use flatmul_core::problem::Attention;
use flatmul_runtime::inspect;

use self::files::{Operation, Vector};
use super::Depth;
use super::attention::causal;
use super::cases::Cases;
use crate::judge::{in_matrix, same_numbers};

const SUITE: &str = "vectors";

/// The calls that a light run makes on the device.
const LIGHT: [&str; 5] = [
    "gather/both_nvfp4_n_bf16",
    "qmm/broadcast_affine4_g64_t_f32",
    "qqmm/nvfp4_global_m5",
    "qmm/sweep_affine4_g64_t_bf16",
    "attention/verify_q9_causal_bf16",
];

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    if !cases.wants(SUITE, SUITE) {
        return Ok(());
    }
    let device = cases.device;
    for vector in Vector::all()? {
        match vector.operation {
            Operation::Quantize | Operation::GgufDequantize => {
                let check = if vector.operation == Operation::Quantize { quantizer } else { blocks };
                cases.add(SUITE, None, vector.name.clone(), Vec::new(), move || check(device, &vector));
            }
            _ if cases.depth == Depth::Light && !LIGHT.contains(&&*vector.name) => {}
            Operation::QuantizedMatmul | Operation::GatherQmm | Operation::Qqmm => {
                products::add(cases, vector)?
            }
            Operation::Attention => add_attention(cases, vector)?,
        }
    }
    Ok(())
}

fn same_bytes(vector: &Vector, role: &str, got: View<'_>) -> Result<()> {
    let wanted = vector.view(role)?;
    let alike = (got.dtype(), got.shape()) == (wanted.dtype(), wanted.shape());
    ensure!(alike, "{role} is {got:?}, not {wanted:?}");
    let (bytes, row_bytes) = (got.bytes()?, got.shape()[1] * got.dtype().size());
    let first = bytes.iter().zip(&*wanted.bytes()?).take_while(|(a, b)| a == b).count();
    ensure!(
        first == bytes.len(),
        "{role} differs in row {}, at byte {}",
        first / row_bytes,
        first % row_bytes
    );
    Ok(())
}

/// Our quantizer and dequantizer give MLX's very bytes, on the device.
fn quantizer(device: &Device, vector: &Vector) -> Result<()> {
    let floats = upload(device, vector, "w")?;
    let ours = match vector.scalar("global_scale")? {
        Some(largest) => quantize_with_global_scale(floats.view(), vector.format()?, largest)?,
        None => quantize(floats.view(), vector.format()?)?,
    };
    let arrays = [("wq", Some(ours.codes())), ("scales", ours.scales()), ("biases", ours.biases())];
    for (role, got) in arrays.into_iter().filter(|(role, _)| vector.has(role)) {
        same_bytes(vector, role, got.with_context(|| format!("there is no {role}"))?)?;
    }
    let wanted = vector.view("dequantized")?;
    let (dtype, dense) = (wanted.dtype(), ours.dequantize_to(wanted.dtype())?);
    ensure!(dense.codes().shape() == wanted.shape(), "it is dequantized to {dense:?}, not {wanted:?}");
    same_numbers(dtype, &dense.codes().bytes()?, &wanted.bytes()?, "in MLX", in_matrix(wanted.shape()[1]))
}

fn blocks(device: &Device, vector: &Vector) -> Result<()> {
    let blocks = upload(device, vector, "blocks")?;
    same_bytes(vector, "dequantized", Stored::gguf(vector.format()?, blocks.view())?.dequantize()?.codes())
}

fn add_attention(cases: &mut Cases<'_>, vector: Vector) -> Result<()> {
    let (device, q, v) = (cases.device, vector.view("q")?, vector.view("v")?);
    let ([batch, heads, queries, size], [_, kv_heads, keys, value_size]) =
        (q.shape().try_into()?, v.shape().try_into()?);
    let mask = match vector.view("mask").map(|mask| mask.dtype()) {
        Ok(DType::U8) => Mask::Boolean,
        Ok(_) => Mask::Additive,
        Err(_) if vector.parameters.causal => Mask::Causal,
        Err(_) => Mask::None,
    };
    let window = usize::try_from(vector.parameters.window_size).ok();
    let problem = Attention {
        batch,
        value_size,
        mask,
        window,
        ..causal(q.dtype(), [heads, kv_heads], size, queries, keys)
    };
    let kernel = Choice::cheapest(cases.backend.attention_kernels(), problem)?.kernel();
    cases.add(SUITE, None, vector.name.clone(), kernel.sources(&problem), move || {
        let [q, k, v] = ["q", "k", "v"].map(|role| upload(device, &vector, role));
        let mut out = device.zeros(problem.dtype, &[batch, heads, queries, value_size])?;
        let plan = inspect::plan_with(device, inspect::attention(problem), kernel)?;
        let [mask, sinks] =
            ["mask", "sinks"].map(|role| vector.has(role).then(|| upload(device, &vector, role)).transpose());
        let (q, k, v, mask, sinks) = (q?, k?, v?, mask?, sinks?);
        let mut call = plan.call(q.view(), k.view(), v.view(), out.view_mut()).scale(vector.parameters.scale);
        if let Some(mask) = &mask {
            call = call.mask(mask.view());
        }
        if let Some(sinks) = &sinks {
            call = call.sinks(sinks.view());
        }
        call.run()?;
        judge(&vector, &out)
    });
    Ok(())
}

fn upload(device: &Device, vector: &Vector, role: &str) -> Result<Buffer> {
    Ok(device.upload(vector.view(role)?)?)
}

/// Compares with MLX's result on inputs widened to f32.
fn judge(vector: &Vector, output: &Buffer) -> Result<()> {
    let wanted = vector.view(if vector.has("y_f32") { "y_f32" } else { "y" })?;
    let [got, wanted] = [output.view(), wanted].map(|view| view.bytes().map(|b| to_floats(view.dtype(), &b)));
    let (got, mut wanted) = (got?, wanted?);
    if vector.backend_specific {
        // Its mask is `[Lq, 1]`. A query that sees no key gives zeros.
        let (mask, width) = (vector.view("mask")?.bytes()?, output.shape()[3]);
        wanted
            .chunks_mut(width)
            .zip(mask.iter().cycle())
            .filter(|(_, seen)| **seen == 0)
            .for_each(|(row, _)| row.fill(0.0));
    }
    ensure!(got.len() == wanted.len(), "there are {} elements, not {}", got.len(), wanted.len());
    let bound = vector.tolerance * wanted.iter().fold(0.0, |most, value| value.abs().max(most));
    for (index, (got, wanted)) in got.into_iter().zip(wanted).enumerate() {
        ensure!(
            (got - wanted).abs() <= bound,
            "element {index} is {got:e}, not {wanted:e}; the bound is {bound:.2e}"
        );
    }
    Ok(())
}
