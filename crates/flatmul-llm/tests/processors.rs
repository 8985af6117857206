//! Every instruction set must meet the same checksums. CI runs this on x86, and on Arm under emulation.
//!
//! A change of the arithmetic changes them. If all sets then agree, record the new ones here.

mod common;

use common::answers::{generate, settings};
use common::{architectures, load, logits, tokens};
use flatmul::{
    Attention, Buffer, DType, Device, DeviceId, Format, Mask, Matmul, Precision, Stored, View, quantize,
};
use flatmul_llm::{Request, Sampling};
use flatmul_numerics::Noise;
use libtest_mimic::{Arguments, Trial};

const PRECISIONS: [Precision; 3] = [Precision::Fast, Precision::High, Precision::Exact];
const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// FNV-1a, a word at a time.
struct Checksum(u64);

impl Checksum {
    fn add(&mut self, values: &[f32]) {
        for value in values {
            assert!(value.is_finite());
            self.0 = (self.0 ^ u64::from(value.to_bits())).wrapping_mul(0x100_0000_01B3);
        }
    }

    fn add_buffer(&mut self, buffer: &Buffer) {
        let size = buffer.shape().iter().product();
        self.add(
            &converted(buffer.view().reshape(&[1, size]).unwrap(), DType::F32).codes().to_vec().unwrap(),
        );
    }
}

fn converted(matrix: View<'_>, dtype: DType) -> Stored<'static> {
    Stored::dense(matrix).unwrap().dequantize_to(dtype).unwrap()
}

/// A matrix of numbers from -1 to 1.
fn noise(seed: u64, dtype: DType, shape: [usize; 2]) -> Stored<'static> {
    let uniform = |index| 2.0 * Noise::new(seed).uniform(index as u64) as f32 - 1.0;
    converted(
        View::from_slice(&Vec::from_iter((0..shape[0] * shape[1]).map(uniform)), &shape).unwrap(),
        dtype,
    )
}

/// The logits of a prompt, and a sampled answer with its log-probabilities. The architectures take turns at the precisions.
fn models(device: &Device, sum: &mut Checksum) {
    let names = [
        "qwen2, yarn and a later window",
        "qwen3_5_moe",
        "gemma4, experts and keys as values",
        "gpt_oss",
        "Bonsai 2",
    ];
    for (name, precision) in names.into_iter().zip(PRECISIONS.into_iter().cycle()) {
        let model = load(&architectures::checkpoint(name), device, "affine4-g64", precision);
        sum.add(&logits(&model, &tokens(19), 19).concat());
        let sampling = Sampling::new(0.8, 0.95, 11).unwrap().with_min_p(0.01).unwrap();
        let answer =
            generate(&model, settings(None, None), Request { prompt: tokens(2), max_tokens: 3, sampling });
        sum.add(&Vec::from_iter(answer.tokens.iter().map(|&token| token as f32)));
        sum.add(&answer.logprobs);
    }
}

/// Each format that has a quantizer, with groups along K and along N. Instruction sets cut these rows differently.
fn products(device: &Device, sum: &mut Checksum) {
    let (rows, mut count) = (15, 0);
    for (format, dtype) in Format::all().into_iter().zip(FLOATS.into_iter().cycle()) {
        let Ok(stored) = quantize(noise(1, dtype, [40, 256]).codes(), format) else { continue };
        for stored in [Ok(stored.clone()), stored.transposed()].into_iter().flatten() {
            let weights = device.prepare(&stored).unwrap();
            let x = device.upload(noise(2, dtype, [rows, weights.columns()]).codes()).unwrap();
            let mut y = device.zeros(DType::F32, &[rows, weights.rows()]).unwrap();
            for precision in PRECISIONS {
                let product =
                    Matmul::new(&weights, dtype).output(DType::F32).precision(precision).max_rows(rows);
                device.plan(product).unwrap().run(x.view(), y.view_mut()).unwrap();
                sum.add_buffer(&y);
                count += 1;
            }
        }
    }
    assert!(count > 100, "{count}");
}

/// Each type and each kind of cache, over three partitions, with a soft cap, sinks and the log-sum-exp.
fn attention(device: &Device, sum: &mut Checksum) {
    let (heads, queries, keys, size) = (3, 3, 270, 96);
    let upload = |view: View<'_>, heads, rows| {
        device.upload(view.reshape(&[1, heads, rows, view.shape()[1]]).unwrap()).unwrap()
    };
    for (dtype, cache) in FLOATS
        .into_iter()
        .flat_map(|dtype| ["", "fp8", "affine4-g32", "affine8-g32"].map(|cache| (dtype, cache)))
    {
        let q = upload(noise(1, dtype, [heads * queries, size]).codes(), heads, queries);
        let sinks = device.upload(noise(4, dtype, [1, heads]).codes().reshape(&[heads]).unwrap()).unwrap();
        let plain = Attention::new(dtype, heads, 1, size)
            .mask(Mask::Causal)
            .soft_cap(3.0)
            .max_queries(queries)
            .max_keys(keys);
        let floats = noise(2, dtype, [keys, size]);
        let (operation, planes) = match cache {
            "" => (plain, vec![upload(floats.codes(), 1, keys)]),
            "fp8" => {
                let codes =
                    Vec::from_iter((0..keys * size).map(|i| Noise::new(3).bits(i as u64) as u8 & 0xBF));
                (plain.fp8_cache(), vec![upload(View::from_slice(&codes, &[keys, size]).unwrap(), 1, keys)])
            }
            name => {
                let stored = quantize(floats.codes(), name.parse().unwrap()).unwrap();
                let planes = [stored.codes(), stored.scales().unwrap(), stored.biases().unwrap()];
                (plain.cache_format(stored.format()), planes.map(|plane| upload(plane, 1, keys)).into())
            }
        };
        let (mut out, mut log_sum_exp) =
            (device.zeros(dtype, q.shape()).unwrap(), device.zeros(DType::F32, &q.shape()[..3]).unwrap());
        let plan = device.plan(operation).unwrap();
        let mut call = plan.call(q.view(), planes[0].view(), planes[0].view(), out.view_mut());
        if let [_, scales, biases] = &planes[..] {
            call = call.key_groups(scales.view(), biases.view()).value_groups(scales.view(), biases.view());
        }
        call.sinks(sinks.view()).log_sum_exp(log_sum_exp.view_mut()).run().unwrap();
        sum.add_buffer(&out);
        sum.add_buffer(&log_sum_exp);
    }
}

fn main() -> std::process::ExitCode {
    type Work = fn(&Device, &mut Checksum);
    let works: [(&str, Work, u64); 3] = [
        ("models", models, 0x8F25_986B_00B0_2994),
        ("products", products, 0x05C5_E75C_4D3C_794A),
        ("attention", attention, 0x522A_29F3_7806_1F66),
    ];
    let (required, mut trials) = (std::env::var("FLATMUL_REQUIRE").unwrap_or_default(), Vec::new());
    for &set in flatmul_cpu::INSTRUCTION_SETS {
        let options = flatmul_cpu::Options { threads: Some(1), pool: None };
        let device = flatmul_runtime::inspect::device(
            DeviceId::Cpu,
            flatmul_cpu::open_capped(options, Some(set)).unwrap(),
        );
        let is_present = device.name().contains(&format!("({set},"));
        for (name, work, expected) in works {
            let device = device.clone();
            let trial = Trial::test(format!("cpu_{set}::{name}"), move || {
                assert!(is_present, "{} lacks {set}", device.name());
                let mut sum = Checksum(0xCBF2_9CE4_8422_2325);
                work(&device, &mut sum);
                assert!(sum.0 == expected, "the checksum is {:#018X}", sum.0);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!is_present && !required.split(',').any(|name| name == set)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
