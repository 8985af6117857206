//! Stored layouts that are spelled out here, the quantizers that have no golden vectors, and refusals.

use flatmul::*;
use flatmul_core::random::Random;
use flatmul_core::reference;
use flatmul_runtime::{inspect, unprepared};

fn cpu() -> Result<Device> {
    Device::open(DeviceId::Cpu)
}

fn floats(stored: &Stored<'_>) -> Result<Vec<f32>> {
    stored.dequantize_to(DType::F32)?.codes().to_vec()
}

/// The lowest `bits` bits of each code, as one string.
fn pack(bits: usize, codes: impl Iterator<Item = i32>) -> Vec<u32> {
    let string: Vec<_> = codes.flat_map(|code| (0..bits).map(move |bit| code as u32 >> bit & 1)).collect();
    string.chunks(32).map(|word| word.iter().rev().fold(0, |word, bit| word << 1 | bit)).collect()
}

fn refusal<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("a refusal");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
}

#[test]
fn signed_codes_are_twos_complement() -> Result<()> {
    for bits in [2, 3, 4, 5, 6, 8] {
        let codes = (0..64).map(|i| i * 37 % (1 << bits) - (1 << (bits - 1)));
        let words = pack(bits, codes.clone());
        let (words, scale) =
            (View::from_slice(&words, &[1, 2 * bits])?, View::from_slice(&[0.5f32], &[1, 1])?);
        let stored = Stored::scaled(format!("int{bits}").parse()?, words, scale)?;
        assert_eq!(floats(&stored)?, Vec::from_iter(codes.map(|code| code as f32 / 2.0)));
    }
    Ok(())
}

#[test]
fn weights_by_columns_are_packed_along_n_and_grouped_along_k() -> Result<()> {
    let (k, n) = (64, 8);
    let code = |row: usize, column: usize| (3 * row + 5 * column) % 16;
    let words = pack(4, (0..k * n).map(|i| code(i / n, i % n) as i32));
    let scales = Vec::from_iter((0..2 * n).map(|i| 1.0 + i as f32));
    let biases = Vec::from_iter(scales.iter().map(|scale| -2.0 * scale));
    let [scales_view, biases] = [&scales, &biases].map(|array| View::from_slice(array, &[2, n]).unwrap());
    let stored = Stored::affine_by_columns(
        Format::affine(4, 32)?,
        View::from_slice(&words, &[k, 1])?,
        scales_view,
        biases,
    )?;
    let weight = |row: usize, column: usize| (code(row, column) as f32 - 2.0) * scales[row / 32 * n + column];
    assert_eq!(floats(&stored)?, Vec::from_iter((0..k * n).map(|i| weight(i / n, i % n))));

    let x = Vec::from_iter((0..k).map(|i| (i % 5) as f32));
    let wanted =
        Vec::from_iter((0..n).map(|column| (0..k).map(|row| x[row] * weight(row, column)).sum::<f32>()));
    assert_eq!(cpu()?.prepare(&stored)?.matmul(&x)?, wanted);
    Ok(())
}

/// An array of `exported.txt`, which is written `type:rows:columns:bytes in hexadecimal`.
fn exported_array(text: &str) -> Result<(Vec<u8>, DType, [usize; 2])> {
    let fields = Vec::from_iter(text.split(':'));
    let byte = |at| u8::from_str_radix(&fields[3][at..at + 2], 16).unwrap();
    let bytes = (0..fields[3].len()).step_by(2).map(byte).collect();
    Ok((bytes, fields[0].parse()?, [1, 2].map(|axis| fields[axis].parse().unwrap())))
}

#[test]
fn the_arrays_that_the_first_release_exported_open_whole() -> Result<()> {
    let (device, lines) = (cpu()?, include_str!("exported.txt").lines());
    let lines = Vec::from_iter(lines.filter(|line| !line.starts_with('#')));
    assert_eq!(lines.len(), 69);
    for line in lines {
        let fields = Vec::from_iter(line.split(' '));
        let (format, container) = (fields[0].parse()?, fields[1]);
        let arrays = fields[4..].iter().map(|text| exported_array(text)).collect::<Result<Vec<_>>>()?;
        let views = arrays.iter().map(|(bytes, dtype, shape)| View::from_bytes(bytes, *dtype, shape));
        let mut stored = match (container, &views.collect::<Result<Vec<_>>>()?[..]) {
            ("blocks", &[blocks]) => Stored::gguf(format, blocks)?,
            ("by-columns", &[codes, scales, biases]) => {
                Stored::affine_by_columns(format, codes, scales, biases)?
            }
            (_, &[codes, scales, biases]) => Stored::affine(format, codes, scales, biases)?,
            (_, &[codes, scales]) => Stored::scaled(format, codes, scales)?,
            (_, floats) => Stored::dense(floats[0])?,
        };
        if container == "transposed" {
            stored = stored.transposed()?;
        }
        if let Ok(largest) = fields[2].parse() {
            stored = stored.with_global_scale(largest)?;
        }
        let again = device.prepare(&stored)?.export()?;
        assert!(again == stored, "{format}, {container}: the arrays changed");
        let hash = floats(&again)?
            .iter()
            .fold(0u64, |hash, weight| hash.wrapping_mul(1_000_003).wrapping_add(weight.to_bits().into()));
        assert_eq!(format!("{hash:016x}"), fields[3], "{format}, {container}: the weights changed");
    }
    Ok(())
}

#[test]
fn a_global_factor_multiplies_and_a_global_scale_is_the_top() -> Result<()> {
    // Every code is 6, and the scale is 448.
    let (codes, scales) =
        (View::from_slice(&[0x7777_7777u32; 2], &[1, 2])?, View::from_slice(&[0x7Eu8], &[1, 1])?);
    let stored = Stored::scaled("nvfp4".parse()?, codes, scales)?;
    let (by_scale, by_factor) = (stored.clone().with_global_scale(21.0)?, stored.with_global_factor(0.5)?);
    assert_eq!((floats(&by_scale)?[0], floats(&by_factor)?[0]), (21.0, 1344.0));
    let weights = cpu()?.prepare_siblings(&[&by_scale, &by_factor])?;
    assert_eq!(weights.matmul(&[1f32; 16])?, [16.0 * 21.0, 16.0 * 1344.0]);
    assert_eq!(weights.sibling(0)?.export()?.global_scale(), Some(21.0));
    Ok(())
}

#[test]
fn symmetric_quantizers_put_the_largest_magnitude_at_the_top_code() -> Result<()> {
    let first = |name: &str, values: &[f32]| {
        let mut row = [0.0; 64];
        row[..values.len()].copy_from_slice(values);
        Ok::<_, Error>(
            floats(&quantize(View::from_slice(&row, &[1, 64])?, name.parse()?)?)?[..values.len()].to_vec(),
        )
    };
    // Integers round away from zero, and small floats to even.
    assert_eq!(first("int4", &[-14.0, 1.0, -5.0, 2.9])?, [-14.0, 2.0, -6.0, 2.0]);
    assert_eq!(first("q4", &[3.5, 0.25, -0.2])?, [3.5, 0.5, 0.0]);
    assert_eq!(first("fp4_f16", &[18.0, 7.5, -15.0])?, [18.0, 6.0, -12.0]);
    assert_eq!(first("fp8_e5m2", &[57344.0, 9.0, 11.0])?, [57344.0, 8.0, 12.0]);
    // A power of two is rounded up, so that nothing is clipped.
    assert_eq!(first("mxint4", &[7.5, 1.0])?, [8.0, 2.0]);
    // The least power of two is 2^-127. In MLX a smaller one wraps around, and the weights come back huge.
    let least = f32::MIN_POSITIVE / 2.0;
    assert_eq!(first("mxfp4", &[least, least / 8.0])?, [least, 0.0]);
    let zeros = quantize(View::from_slice(&[0f32; 32], &[1, 32])?, "q8".parse()?)?;
    assert_eq!(zeros.scales().unwrap().to_vec::<f32>()?, [1.0]);
    Ok(())
}

#[test]
fn every_quantizer_keeps_weights_as_well_as_its_bits_allow() -> Result<()> {
    let values = Vec::from_iter((0..1024).map(|i| (i as f32 * 2.4).sin()));
    let view = View::from_slice(&values, &[4, 256])?;
    for format in Format::all() {
        let Ok(stored) = quantize(view, format) else {
            refusal(quantize(view, format), ErrorKind::Unsupported, "GGUF");
            continue;
        };
        let worst = floats(&stored)?.iter().zip(&values).fold(0.0, |worst, (a, b)| (a - b).abs().max(worst));
        let is_float = format.to_string().contains("fp");
        let bound =
            if is_float { 0.26 } else { 1.01 / ((1 << (format.bits().min(9) - 1)) - 1).max(1) as f32 };
        assert!(worst <= bound, "{format}: {worst}");
    }
    Ok(())
}

/// The largest relative L2 error of a row of `y` as the product of `x` with `[N, K]` weights.
fn worst_error(x: &[f32], weights: &[f32], y: &[f32], k: usize) -> f64 {
    let error = |(x, y): (&[f32], &[f32])| {
        let dot = |row: &[f32]| x.iter().zip(row).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>();
        let pairs = weights.chunks(k).map(dot).zip(y);
        let (errors, norms) = pairs.fold((0.0, 0.0), |(errors, norms), (wanted, &got)| {
            (errors + (wanted - f64::from(got)).powi(2), norms + wanted * wanted)
        });
        f64::sqrt(errors / norms)
    };
    x.chunks(k).zip(y.chunks(weights.len() / k)).map(error).max_by(f64::total_cmp).unwrap()
}

/// `rows` rows of f32 times prepared weights, at `high`.
fn product_at_high(stored: &Stored<'_>, x: &[f32], rows: usize) -> Result<Vec<f32>> {
    let (device, mut y) = (cpu()?, vec![0.0; rows * stored.rows()]);
    let operation = Matmul::new(&device.prepare(stored)?, DType::F32).precision(Precision::High);
    let (x, shape) = (View::from_slice(x, &[rows, stored.columns()])?, [rows, stored.rows()]);
    device.plan(operation.max_rows(rows))?.run(x, ViewMut::from_slice(&mut y, &shape)?)?;
    Ok(y)
}

#[test]
fn unprepared_weights_keep_the_ceiling_and_the_bits_under_outliers() -> Result<()> {
    let (m, n, k, mut random) = (5, 70, 256, Random::new(1));
    let (mut weights, mut x) = (random.normals(n * k, 0.02), random.normals(m * k, 1.0));
    weights.iter_mut().step_by(k / 4).for_each(|weight| *weight /= 1e5);
    // The first row has none.
    x.iter_mut().skip(k).step_by(k / 4).for_each(|value| *value *= 1e5);
    let (stored, mut y) =
        (quantize(View::from_slice(&weights, &[n, k])?, Format::affine(4, 64)?)?, vec![0f32; m * n]);
    let (input, output) = (View::from_slice(&x, &[m, k])?, ViewMut::from_slice(&mut y, &[m, n])?);
    unprepared::multiply(&cpu()?, &[&stored], input, output, Some(Precision::High), None)?;
    // Dequantizing would round each step, and so lose the weights that are nearly zero.
    let matrix = inspect::matrix(&stored);
    let exact = Vec::from_iter((0..n).flat_map(|row| reference::weight_row(&matrix, row)).map(|w| w as f32));
    assert!(worst_error(&x, &exact, &y, k) < 4e-3);
    assert_eq!(y, product_at_high(&stored, &x, m)?);
    Ok(())
}

#[test]
fn a_pruned_channel_of_transposed_q8_costs_the_others_nothing() -> Result<()> {
    let (n, k, mut random) = (64, 128, Random::new(2));
    let (mut lying, x) = (random.normals(k * n, 0.002), random.normals(k, 1.0));
    // The quantizer gives these zeros the scale 1.
    lying[..n].fill(0.0);
    let stored = quantize(View::from_slice(&lying, &[k, n])?, "q8".parse()?)?;
    let lying = floats(&stored)?;
    let weights = Vec::from_iter((0..n * k).map(|i| lying[i % k * n + i / k]));
    assert!(worst_error(&x, &weights, &product_at_high(&stored.transposed()?, &x, 1)?, k) < 4e-3);
    Ok(())
}

#[test]
fn ternary_weights_are_kept_and_others_get_the_least_error() -> Result<()> {
    let mut values = Vec::from_iter((0..64).map(|i| [0.3, 0.0, -0.3, 0.0, 0.0][i % 5]));
    values.extend([0.0; 64].iter().chain(&[[4.0, -2.0, 3.0, 0.5]; 16].concat()));
    let stored = quantize_ternary(View::from_slice(&values, &[1, 192])?, 64)?;
    let back = floats(&stored)?;
    assert_eq!((stored.format(), &back[..128]), (Format::affine(2, 64)?, &values[..128]));
    assert_eq!(back[128..132], [3.0, -3.0, 3.0, 0.0]);
    Ok(())
}

#[test]
fn arrays_that_do_not_fit_are_refused_with_their_numbers() -> Result<()> {
    let (words, bytes) = (View::from_slice(&[0u32; 16], &[2, 8])?, [0u8; 288]);
    let (mxfp4, q4_k) = ("mxfp4".parse()?, "Q4_K".parse()?);
    let u8s = |shape: [usize; 2]| View::from_slice(&bytes[..shape[0] * shape[1]], &shape);
    refusal(
        Stored::scaled(mxfp4, words, u8s([2, 3])?),
        ErrorKind::Shape,
        "K = 96, so codes must be [2, 12], not [2, 8]",
    );
    refusal(
        Stored::scaled("fp4".parse()?, words, u8s([2, 2])?),
        ErrorKind::DType,
        "scales must be f32, not u8",
    );
    refusal(Stored::scaled(q4_k, words, u8s([2, 2])?), ErrorKind::Argument, "q4_k");
    refusal(Stored::gguf(q4_k, u8s([2, 140])?), ErrorKind::Shape, "140 bytes is not whole blocks of 144");
    refusal(Stored::gguf(q4_k, u8s([2, 144])?)?.transposed(), ErrorKind::Unsupported, "q4_k");
    refusal(Stored::scaled(mxfp4, words, u8s([2, 2])?)?.with_global_scale(1.0), ErrorKind::Argument, "mxfp4");
    refusal(
        Stored::scaled("nvfp4".parse()?, words, u8s([2, 4])?)?.with_global_scale(f32::NAN),
        ErrorKind::Argument,
        "NaN",
    );
    refusal(
        cpu()?.plan(Attention::new(DType::F16, 1, 1, 64).cache_format(mxfp4)),
        ErrorKind::Unsupported,
        "mxfp4",
    );
    Ok(())
}

#[test]
fn calls_that_do_not_fit_their_experts_are_refused() -> Result<()> {
    let (device, ones, mut out) = (cpu()?, [1f32; 48], [7f32; 16]);
    let operation =
        Matmul::new(&device.prepare(&Stored::dense(View::from_slice(&ones, &[6, 8])?)?)?, DType::F32);
    refusal(
        device.plan(operation.clone().experts(4)),
        ErrorKind::Shape,
        "6 rows of weights are not 4 equal experts",
    );
    refusal(device.plan(operation.clone().experts(0)), ErrorKind::Shape, "0 equal experts");
    let (plain, routed) = (device.plan(operation.clone())?, device.plan(operation.experts(3).max_rows(4))?);
    let mut run = |plan: &Plan<Matmul>, x: &[usize], ids: &[usize], y: &[usize]| {
        let (x, y) = (
            View::from_slice(&ones[..x.iter().product()], x)?,
            ViewMut::from_slice(&mut out[..y.iter().product()], y)?,
        );
        let call = plan.call(x, y);
        if ids.is_empty() {
            call
        } else {
            call.expert_ids(View::from_slice(&[0u32; 8][..ids.iter().product()], ids)?)
        }
        .run()
    };
    refusal(run(&plain, &[1, 8], &[1], &[1, 6]), ErrorKind::Argument, "experts");
    refusal(
        run(&routed, &[2, 1, 8], &[2, 3], &[2, 3, 2]),
        ErrorKind::Shape,
        "6 rows, [2, 3], and the plan covers at most 4",
    );
    refusal(
        run(&routed, &[2, 1, 8], &[3], &[2, 2, 2]),
        ErrorKind::Shape,
        "[3], which does not broadcast to those of y, [2, 2]",
    );
    refusal(run(&routed, &[2, 8], &[], &[2, 2]), ErrorKind::Shape, "the 3 experts, and it is 2 long");
    refusal(run(&routed, &[2, 8], &[2], &[2, 6]), ErrorKind::Shape, "the last is 2 long");
    run(&routed, &[0, 1, 8], &[0, 2], &[0, 2, 2])?;
    assert_eq!(out, [7.0; 16]);
    Ok(())
}

#[test]
fn separate_outputs_share_the_columns_and_must_cover_them() -> Result<()> {
    let (device, rows) = (cpu()?, Vec::from_iter((0..48).map(|i| (i / 8) as f32)));
    let operation =
        Matmul::new(&device.prepare(&Stored::dense(View::from_slice(&rows, &[6, 8])?)?)?, DType::F32);
    refusal(device.plan(operation.clone().separate_outputs().experts(2)), ErrorKind::Unsupported, "experts");
    let (joined, separate) = (device.plan(operation.clone())?, device.plan(operation.separate_outputs())?);
    let mut outputs = [[7f32; 6]; 5];
    let mut run = |plan: &Plan<Matmul>, shapes: &[[usize; 2]]| {
        let views = outputs.iter_mut().zip(shapes);
        let views =
            views.map(|(y, shape)| ViewMut::from_slice(&mut y[..shape[0] * shape[1]], shape).unwrap());
        plan.call_separate(View::from_slice(&[1f32; 8], &[1, 8])?, views).run()
    };
    refusal(run(&separate, &[]), ErrorKind::Argument, "no output");
    refusal(run(&separate, &[[1, 1], [1, 1], [1, 1], [1, 1], [1, 2]]), ErrorKind::Argument, "more than 4");
    refusal(run(&separate, &[[1, 2], [1, 3]]), ErrorKind::Shape, "6");
    refusal(run(&separate, &[[1, 3], [2, 3]]), ErrorKind::Shape, "[2, 3]");
    refusal(run(&joined, &[[1, 3], [1, 3]]), ErrorKind::Argument, "separate_outputs");
    run(&separate, &[[1, 1], [1, 3], [1, 2]])?;
    let expected = [&[0.0, 7.0][..], &[8.0, 16.0, 24.0, 7.0], &[32.0, 40.0, 7.0], &[7.0], &[7.0]];
    assert!(outputs.iter().zip(expected).all(|(y, expected)| y.starts_with(expected)), "{outputs:?}");
    Ok(())
}

/// tools/gguf_hashes.py wrote the checksums.
#[test]
fn every_gguf_type_has_the_bits_of_the_gguf_package_on_random_bytes() -> Result<()> {
    for line in include_str!("gguf.txt").lines() {
        let [name, size, wanted] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        let (format, size) = (name.parse()?, size.parse::<usize>().unwrap());
        let states = (1..=1024 * size as u64).map(|index| index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let bytes =
            states.map(|state| ((state ^ state >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93) >> 56) as u8);
        let bytes = Vec::from_iter(bytes);
        let checksum = |stored: &Stored<'_>| -> Result<String> {
            let bits =
                floats(stored)?.into_iter().map(|value| if value.is_nan() { 1 } else { value.to_bits() });
            let terms = bits.zip((1..).step_by(2)).map(|(bits, weight)| u64::from(bits) * weight);
            Ok(format!("{:x}", terms.fold(0, u64::wrapping_add)))
        };
        let stored = Stored::gguf(format, View::from_slice(&bytes, &[128, 8 * size])?)?;
        assert_eq!(checksum(&stored)?, wanted, "{name}");
        // A type that is expanded comes back as codes and scales, which open again.
        let back = cpu()?.prepare(&stored)?.export()?;
        match back.scales() {
            Some(scales) => {
                assert_eq!(checksum(&Stored::scaled(format, back.codes(), scales)?)?, wanted, "{name}")
            }
            None => assert_eq!(back, stored, "{name}"),
        }
    }
    Ok(())
}

#[test]
fn zero_points_and_an_order_mean_what_the_docs_say() -> Result<()> {
    let (format, codes) = ("uint4-g32".parse()?, pack(4, (0..64).map(|i| i % 16)));
    let (codes, scales) = (View::from_slice(&codes, &[1, 8])?, View::from_slice(&[0.5f32, -3.0], &[1, 2])?);
    let with = |points| Stored::with_zero_points(format, codes, scales, View::from_slice(points, &[1, 2])?);
    let weight = |column: usize| ((column % 16) as f32 - [3.0, 16.0][column / 32]) * [0.5, -3.0][column / 32];
    let plain = with(&[3f32, 16.0])?;
    assert_eq!(floats(&plain)?, Vec::from_iter((0..64).map(weight)));
    for bad in [&[3.5, 0.0], &[17.0, 0.0], &[-1.0, 0.0], &[f32::NAN, 0.0]] {
        refusal(with(bad), ErrorKind::Argument, "an integer from 0 to 16");
    }

    let order = Vec::from_iter((0..64).map(|column| (column + 5) % 64));
    let (ordered, device) = (plain.clone().with_order(&order)?, cpu()?);
    let (wanted, weights) =
        (Vec::from_iter((0..64).map(|input| weight((input + 59) % 64))), device.prepare(&ordered)?);
    assert_eq!(floats(&ordered)?, wanted);
    assert_eq!(weights.matmul(&Vec::from_iter((0..64 * 64).map(|i| f32::from(i % 65 == 0))))?, wanted);
    assert_eq!(plain.clone().with_order(&Vec::from_iter(0..64))?.order(), None);
    refusal(plain.clone().with_order(&order[1..]), ErrorKind::Shape, "63 columns");
    refusal(plain.clone().with_order(&[7; 64]), ErrorKind::Argument, "7 too many");
    let mixed = device.prepare_siblings(&[&plain, &ordered, &ordered, &ordered])?;
    assert!(mixed.sibling(0)?.export()? == plain && mixed.sibling(2)?.export()? == ordered);
    refusal(mixed.export(), ErrorKind::Unsupported, "different orders");
    refusal(device.plan(Matmul::new(&mixed, DType::F32)), ErrorKind::Unsupported, "one order");
    refusal(device.plan(Matmul::new(&mixed, DType::F32).experts(2)), ErrorKind::Unsupported, "one order");
    refusal(device.plan(Lookup::new(&weights, DType::F32)), ErrorKind::Unsupported, "order");
    Ok(())
}

#[test]
fn the_search_beats_mlxs_rule_and_spares_the_columns_that_matter() -> Result<()> {
    let mut values = Random::new(4).normals(64 * 256, 0.02);
    values[..64].fill(0.25);
    let (view, ones) = (View::from_slice(&values, &[64, 256])?, [1.0; 256]);
    // The squared errors of every column, and of one in each group.
    let errors = |stored: Stored<'_>| -> Result<[f32; 2]> {
        let after = floats(&stored)?;
        assert!(after[..64].iter().all(|value| (value - 0.25).abs() < 1e-6));
        let squares = after.iter().zip(&values).map(|(after, before)| (after - before).powi(2));
        Ok([squares.clone().sum(), squares.step_by(64).sum()])
    };
    for bits in [1, 2, 3, 4, 6, 8] {
        let format = Format::affine(bits, 64)?;
        let (plain, searched) =
            (errors(quantize(view, format)?)?, errors(quantize_with_search(view, format, &ones)?)?);
        assert!(searched[0] < 0.9 * plain[0], "{format}: {searched:?} against {plain:?}");
        let importance: [f32; 256] =
            std::array::from_fn(|column| if column % 64 == 0 { 1000.0 } else { 1.0 });
        let weighted = errors(quantize_with_search(view, format, &importance)?)?;
        assert!(weighted[1] < 0.02 * searched[1], "{format}: {weighted:?} against {searched:?}");
    }
    refusal(quantize_with_search(view, "mxfp4".parse()?, &ones), ErrorKind::Argument, "affine");
    refusal(quantize_with_search(view, Format::affine(4, 64)?, &ones[1..]), ErrorKind::Shape, "255 numbers");
    refusal(quantize_with_search(view, Format::affine(4, 64)?, &[0.0; 256]), ErrorKind::Argument, "positive");
    Ok(())
}
