//! The suite `faults`: small inputs for the kinds of fault that other kernel libraries have shipped.

use anyhow::{Result, ensure};
use flatmul::{Append, CacheLayout, DType, Device, Mask, Matmul, Precision, Sequences, View};
use flatmul_core::Encoding;
use flatmul_core::dtype::{to_bytes, to_floats};
use flatmul_core::format::Container;
use flatmul_core::options::{PRECISIONS, error_ceiling};
use flatmul_core::packing::Magnitudes;
use flatmul_core::planner::Choice;
use flatmul_core::problem::Attention;
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::attention::causal;
use super::attention::scene::Twists;
use super::cases::Cases;
use super::matmul::segment_counts;
use super::product::{Inputs, Setup, Variant};
use super::{Depth, attention, matmul};
use crate::data::{Recipe, normals};
use crate::judge::{Tolerance, in_matrix, same_bits};

const SUITE: &str = "faults";

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    add_products(cases)?;
    add_attention(cases);
    let (device, depth) = (cases.device, cases.depth);
    if depth > Depth::Light {
        let title = "an output of more than 2^31 elements";
        cases.add_alone(SUITE, None, title, Vec::new(), move || huge_output(device, depth == Depth::Full));
    }
    if depth == Depth::Full {
        cases.add_alone(SUITE, None, "a stride of more than 2^31 elements", Vec::new(), move || {
            huge_stride(device)
        });
    }
    Ok(())
}

fn add_products(cases: &mut Cases<'_>) -> Result<()> {
    use DType::{BF16, F16, F32};
    let (backend, large) = (cases.backend, cases.depth > Depth::Light);
    let mut add =
        |title, setup, rows: &[usize]| matmul::add_planned(cases, SUITE, title, setup, rows.to_vec());
    let both_ways = |variant: Variant| {
        [Container::Planes, Container::Transposed]
            .map(|container| variant.of(Encoding { container, ..variant.encoding }))
    };
    for (n, variant) in
        [32, 96].into_iter().flat_map(|n| both_ways(Variant::affine(4, 32, F32)).map(|v| (n, v)))
    {
        add("a tail of N", Setup::new(variant, n, 1024), &[1])?;
    }
    for (n, k) in (1..=7).flat_map(|n| [(n, 32), (n, 96)]) {
        add("a tiny N", Setup::new(Variant::affine(4, 32, F16), n, k), &[1])?;
    }
    if !large {
        return Ok(());
    }
    for (bits, k) in [2, 4, 8].into_iter().flat_map(|bits| [64, 128, 256].map(|k| (bits, k))) {
        for variant in both_ways(Variant::affine(bits, 32, F16)) {
            add("groups of 32 over several tiles", Setup::new(variant, 128, k), &[8, 33, 65])?;
        }
    }
    let nvfp4 = Variant::usual().of(Encoding::new("nvfp4".parse()?, BF16));
    for (segments, k) in segment_counts(backend).into_iter().flat_map(|count| [(count, 64), (count, 2560)]) {
        let setup = Setup::new(Variant { segments, ..nvfp4 }, 64, k);
        let offered =
            |m| Choice::cheapest(backend.matmul_kernels(), setup.problem(backend, m, Magnitudes::TYPICAL));
        if (1..=16).all(|m| offered(m).is_ok()) {
            add("segments that are not whole tiles", setup, &[16])?;
        }
    }
    add("K is 64 x 171", Setup::new(Variant::affine(4, 64, F16), 128, 10_944), &[1, 16])?;
    add("more rows than a grid's side", Setup::new(Variant::affine(4, 32, BF16), 32, 32), &[65_535, 65_536])?;
    add("more tiles of N than a grid's side", Setup::new(Variant::usual(), 65_537 * 16, 64), &[1])?;
    for variant in both_ways(Variant::affine(8, 64, BF16)) {
        let setup = Setup::new(variant, 64, 256);
        add("activations near the bottom of f32's range", Setup { inputs: Inputs::Tiny, ..setup }, &[3])?;
    }
    for precision in PRECISIONS {
        let setup = Setup::new(Variant { precision, ..Variant::affine(4, 64, F32) }, 64, 256);
        add("1e5 on both sides of a threshold", Setup { inputs: Inputs::Outlier, ..setup }, &[63, 64, 65])?;
    }
    add(
        "a row in batches of 1 to 65",
        Setup::new(Variant::affine(8, 64, BF16), 512, 512),
        &Vec::from_iter(1..=65),
    )
}

/// Each window runs in the next layout: with spare capacity that holds NaN, then at odd offsets.
fn add_attention(cases: &mut Cases<'_>) {
    use DType::{BF16, F16};
    let large = cases.depth > Depth::Light;
    // Under the window, some queries see only tiny values.
    for window in [None, Some(5)] {
        let (problem, twists) = (
            Attention { window, ..causal(BF16, [2, 2], 128, 16, 300) },
            Twists { uneven: true, ..Twists::default() },
        );
        attention::add_planned(cases, [SUITE, "values beyond f16's range"], problem, twists, &[5..6, 0..16]);
    }
    let mut add = |title, problem: Attention| {
        let all = 0..problem.queries;
        attention::add_planned(cases, [SUITE, title], problem, Twists::default(), &[all.clone(), all]);
    };
    add("one query sees every key", causal(F16, [4, 4], 64, 1, 16));
    add("queries that see no key", causal(F16, [1, 1], 64, 4, 2));
    add("61 keys in a larger cache", causal(BF16, [2, 2], 128, 1, 61));
    if large {
        add("queries that see no key", causal(F16, [1, 1], 2, 4, 2));
        for keys in [32, 64, 96, 48] {
            add("NaN in unused slots", Attention { batch: 4, ..causal(BF16, [8, 8], 64, 1, keys) });
        }
        add(
            "more sequences than a grid's side",
            Attention { batch: 65_536, ..causal(BF16, [1, 1], 64, 1, 2) },
        );
        // A scene's mask hides all of query 1.
        for size in [2, 64] {
            add("a fully masked row", Attention { mask: Mask::Boolean, ..causal(F16, [1, 1], size, 4, 4) });
        }
        let window = Some(8);
        let (block, steps) =
            (Attention { window, ..causal(BF16, [2, 1], 64, 4, 40) }, [0..1, 1..2, 2..3, 3..4]);
        attention::add_planned(
            cases,
            [SUITE, "each query has its own window"],
            block,
            Twists::default(),
            &steps,
        );
        let tree = Attention { batch: 2, mask: Mask::Tree, window, ..causal(BF16, [2, 1], 64, 5, 25) };
        let twists = Twists { ragged: true, parents: &[-1, 0, 0, 1, 2], ..Twists::default() };
        attention::add_planned(cases, [SUITE, "a tree under a window"], tree, twists, &[0..3, 0..5]);
        let (ragged, all) = (Attention { batch: 4, ..causal(BF16, [8, 8], 64, 1, 96) }, 0..1);
        attention::add_planned(
            cases,
            [SUITE, "NaN past ragged lengths"],
            ragged,
            Twists { parents: &[], ..twists },
            &[all],
        );
        let device = cases.device;
        cases.add(SUITE, None, "a rejected draft in a ring that has wrapped", Vec::new(), move || {
            rollback(device)
        });
    }
}

/// Plans 16,744 rows of a vocabulary of 128,256. With `run`, fills the 4.3 GB and checks both its ends.
fn huge_output(device: &Device, run: bool) -> Result<()> {
    let (m, n, k, dtype) = (16_744, 128_256, 64, DType::BF16);
    let recipe = Recipe::normal(Variant::usual().encoding, n, k);
    let distinct = recipe.distinct()?;
    let weights = device.prepare(&inspect::stored(recipe.repeat(&distinct)?))?;
    let operation = Matmul::new(&weights, dtype).max_rows(m);
    let kernels = inspect::backend(device).matmul_kernels();
    let cost = Choice::cheapest(kernels, inspect::problem(device, &operation)?)?.cost();
    ensure!(
        cost.operations >= 2.0 * (m * n * k) as f64 && cost.micros > 0.0,
        "the plan covers too little: {cost:?}"
    );
    let plan = device.plan(operation)?;
    if run {
        let x = normals(&mut Random::new(6), dtype, m * k, 1.0);
        let input = device.upload(View::from_bytes(&to_bytes(dtype, &x), dtype, &[m, k])?)?;
        let mut y = device.zeros(dtype, &[m, n])?;
        plan.run(input.view(), y.view_mut())?;
        for row in [0, m - 1] {
            let (got, wanted) =
                (y.view().narrow(0, row..row + 1)?.bytes()?, recipe.product(&distinct, &x[row * k..][..k]));
            let tolerance = Tolerance { ceiling: error_ceiling(Precision::High, dtype), samples: k / 8 };
            tolerance.judge(dtype, &got, &wanted, |column| format!("y[{row}, {column}]"))?;
        }
    }
    Ok(())
}

/// Two sequences with the same data, 7,768 pages of 276,480 elements apart, must give the same bits.
fn huge_stride(device: &Device) -> Result<()> {
    let (stride, keys, size, dtype) = (7768 * 276_480, 16, 64, DType::BF16);
    let plan =
        device.plan(inspect::attention(Attention { batch: 2, ..causal(dtype, [1, 1], size, 1, keys) }))?;
    let mut cache = device.zeros(dtype, &[stride + keys * size])?;
    let (shape, strides) = ([2, 1, keys, size], [stride, 0, size, 1]);
    let data = to_bytes(dtype, &Random::new(7).normals(keys * size, 1.0));
    cache.view_mut().strided(0, &shape, &strides)?.write_bytes(&data.repeat(2))?;
    let (kv, mut out) = (cache.view().strided(0, &shape, &strides)?, device.zeros(dtype, &[2, 1, 1, size])?);
    plan.run(kv.narrow(2, 3..4)?, kv, kv, out.view_mut())?;
    let out = out.view().bytes()?.into_owned();
    let (near, far) = out.split_at(out.len() / 2);
    ensure!(
        to_floats(dtype, near).iter().all(|value| value.is_normal()),
        "the first sequence's output is not written"
    );
    same_bits(dtype, far, near, "for the first sequence", in_matrix(size))?;

    let paged = device.plan(
        flatmul::Attention::new(dtype, 1, 1, size)
            .mask(Mask::Causal)
            .max_queries(1)
            .max_keys(keys)
            .cache_layout(CacheLayout::Paged),
    )?;
    let pool = cache.view().strided(0, &[7769, 1, keys, size], &[276_480, 0, size, 1])?;
    let (table, mut out) =
        (device.upload(View::from_slice(&[7768u32], &[1, 1])?)?, device.zeros(dtype, &[1, 1, 1, size])?);
    let call = paged.call(kv.narrow(0, 0..1)?.narrow(2, 3..4)?, pool, pool, out.view_mut());
    call.sequences(Sequences::new().page_table(table.view())).run()?;
    same_bits(dtype, &out.view().bytes()?, near, "at page 0", in_matrix(size))
}

/// Decodes through a ring with room for a window of 8 and a draft of 4, once plainly and once with a draft of
/// which one token is accepted.
fn rollback(device: &Device) -> Result<()> {
    let (dtype, size, window, slots) = (DType::BF16, 64, 8, 11);
    let operation = flatmul::Attention::new(dtype, 1, 1, size)
        .mask(Mask::Causal)
        .window(window)
        .max_queries(4)
        .max_keys(slots);
    let attention = device.plan(operation.cache_layout(CacheLayout::Ring))?;
    let append = device.plan(Append::new(dtype).cache_layout(CacheLayout::Ring))?;
    // A token is its own query, key and value. Each step gives its first row.
    let decode = |steps: &[(usize, &[u64])]| -> Result<Vec<u8>> {
        let (mut ring, mut rows) = (device.zeros(dtype, &[1, 1, slots, size])?, Vec::new());
        for &(position, tokens) in steps {
            let values: Vec<_> =
                tokens.iter().flat_map(|&token| Random::new(token).normals(size, 0.3)).collect();
            let (shape, end) = ([1, 1, tokens.len(), size], position + tokens.len());
            let x = device.upload(View::from_bytes(&to_bytes(dtype, &values), dtype, &shape)?)?;
            let numbers = device.upload(View::from_slice(
                &[end.min(slots) as u32, end.saturating_sub(slots) as u32],
                &[2],
            )?)?;
            let sequences = Sequences::new()
                .key_counts(numbers.view().narrow(0, 0..1)?)
                .first_positions(numbers.view().narrow(0, 1..2)?);
            let mut out = device.zeros(dtype, &shape)?;
            append.call(x.view(), ring.view_mut()).sequences(sequences).run()?;
            attention.call(x.view(), ring.view(), ring.view(), out.view_mut()).sequences(sequences).run()?;
            rows.extend(&out.view().bytes()?[..size * dtype.size()]);
        }
        Ok(rows)
    };
    let steps = |draft| {
        [
            (0, &[0, 1, 2, 3][..]),
            (4, &[4, 5, 6, 7]),
            (8, &[8, 9, 10, 11]),
            (12, draft),
            (13, &[13]),
            (14, &[14]),
        ]
    };
    same_bits(
        dtype,
        &decode(&steps(&[12, 97, 98, 99]))?,
        &decode(&steps(&[12]))?,
        "in plain decoding",
        in_matrix(size),
    )
}
