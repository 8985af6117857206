//! The suite `faults`: small inputs for the kinds of fault that other kernel libraries have shipped.

use anyhow::{Result, ensure};
use flatmul::{DType, Device, Matmul, Precision, View};
use flatmul_core::dtype::{to_bytes, to_floats};
use flatmul_core::options::{PRECISIONS, error_ceiling};
use flatmul_core::packing::Magnitudes;
use flatmul_core::planner::Choice;
use flatmul_core::problem::Attention;
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::attention::causal;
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
    for n in [32, 96] {
        add("a tail of N", Setup::new(Variant::affine(4, 32, F32), n, 1024), &[1])?;
    }
    for (n, k) in (1..=7).flat_map(|n| [(n, 32), (n, 96)]) {
        add("a tiny N", Setup::new(Variant::affine(4, 32, F16), n, k), &[1])?;
    }
    if !large {
        return Ok(());
    }
    for (bits, k) in [2, 4, 8].into_iter().flat_map(|bits| [64, 128, 256].map(|k| (bits, k))) {
        add(
            "groups of 32 over several tiles",
            Setup::new(Variant::affine(bits, 32, F16), 128, k),
            &[8, 33, 65],
        )?;
    }
    for (segments, k) in segment_counts(backend).into_iter().flat_map(|count| [(count, 64), (count, 2560)]) {
        let setup = Setup::new(Variant { segments, ..Variant::usual() }, 64, k);
        let offered =
            |m| Choice::cheapest(backend.matmul_kernels(), setup.problem(backend, m, Magnitudes::TYPICAL));
        if (1..=16).all(|m| offered(m).is_ok()) {
            add("segments that are not whole tiles", setup, &[16])?;
        }
    }
    add("K is 64 x 171", Setup::new(Variant::affine(4, 64, F16), 128, 10_944), &[1, 16])?;
    add("more rows than a grid's side", Setup::new(Variant::affine(4, 32, BF16), 32, 32), &[65_535, 65_536])?;
    add("more tiles of N than a grid's side", Setup::new(Variant::usual(), 65_537 * 16, 64), &[1])?;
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
    let mut add = |title, problem: Attention| {
        let all = 0..problem.queries;
        attention::add_planned(cases, SUITE, title, problem, &[all.clone(), all]);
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
    let out = out.view().bytes()?;
    let (near, far) = out.split_at(out.len() / 2);
    ensure!(
        to_floats(dtype, near).iter().all(|value| value.is_normal()),
        "the first sequence's output is not written"
    );
    same_bits(dtype, far, near, "for the first sequence", in_matrix(size))
}
