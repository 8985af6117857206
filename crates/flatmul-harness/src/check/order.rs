//! The suite `matmul-order`: weights with an order give the bits of the same weights without it, on an x that is put in that order.

use anyhow::{Result, ensure};
use flatmul::{DType, Device, Fused, Matmul, Weights};
use flatmul_core::Encoding;
use flatmul_core::dtype::{FLOATS, bytes_of};
use flatmul_core::random::Random;
use flatmul_runtime::inspect;

use super::Depth;
use super::cases::Cases;
use super::guarded::{Operands, Spacing, run_in};
use crate::data::{Recipe, normals, shuffle};

const N: usize = 70;

/// Rows of `x` times `weights`, alone and then added to a residual.
fn products(weights: &Weights, dtype: DType, x: &[f32], counts: &[usize]) -> Result<Vec<Vec<u8>>> {
    let (device, k, most) = (weights.device(), weights.columns(), x.len() / weights.columns());
    let matmul = Matmul::new(weights, dtype).max_rows(most);
    let (plain, fused) = (device.plan(matmul.clone())?, device.plan(Fused::new(matmul).residual())?);
    let mut results = Vec::new();
    for (turn, &m) in counts.iter().enumerate() {
        let operands = Operands { device, spacing: Spacing::ROWS[turn % 3] };
        let x = operands.input(dtype, &[m, k], &x[..m * k])?;
        let mut y = operands.output(dtype, &[m, N])?;
        run_in(plain.call(x.view()?, y.view_mut()?), &mut operands.scratch(&plain)?)?;
        results.push(y.read()?);
        run_in(fused.call(x.view()?, y.view_mut()?), &mut operands.scratch(&fused)?)?;
        results.push(y.read()?);
    }
    Ok(results)
}

fn agrees(device: &Device, dtype: DType, k: usize, counts: &[usize]) -> Result<()> {
    let (mut random, mut order) = (Random::new(7), Vec::from_iter(0..k as u32));
    shuffle(&mut order, &mut random);
    let plain = inspect::stored(Recipe::normal(Encoding::new("uint4-g32".parse()?, dtype), N, k).matrix()?);
    let ordered = plain.clone().with_order(&order)?;
    let x = normals(&mut random, dtype, k * counts.iter().max().unwrap_or(&1), 1.0);
    let gathered = Vec::from_iter(x.chunks(k).flat_map(|row| order.iter().map(|&input| row[input as usize])));

    let weights = device.prepare(&ordered)?;
    ensure!(weights.export()? == ordered && ordered != plain, "the order did not come back");
    let wanted = products(&device.prepare(&plain)?, dtype, &gathered, counts)?;
    for (index, (ours, wanted)) in products(&weights, dtype, &x, counts)?.iter().zip(&wanted).enumerate() {
        ensure!(
            ours == wanted,
            "M={}{} has other bits",
            counts[index / 2],
            ["", " with a residual"][index % 2]
        );
    }
    Ok(())
}

/// Three experts of two siblings each, of which the first has no order. A row has the bits of its sibling's product alone.
fn experts_agree(device: &Device, dtype: DType, k: usize) -> Result<()> {
    const IDS: [u32; 6] = [2, 0, 1, 2, 1, 0];
    let (mut random, mut order) = (Random::new(8), Vec::from_iter(0..k as u32));
    let (recipe, mut siblings) =
        (Recipe::normal(Encoding::new("uint4-g32".parse()?, dtype), N, k), Vec::new());
    for seed in 0..6 {
        if seed > 0 && seed % 2 == 0 {
            shuffle(&mut order, &mut random);
        }
        siblings.push(inspect::stored(Recipe { seed, ..recipe }.matrix()?).with_order(&order)?);
    }
    let weights = device.prepare_siblings(&Vec::from_iter(&siblings))?;
    let operands = Operands { device, spacing: Spacing::Contiguous };
    let x = operands.input(dtype, &[2, k], &normals(&mut random, dtype, 2 * k, 1.0))?;
    let alone = (0..6).map(|index| {
        let plan = device.plan(Matmul::new(&weights.sibling(index)?, dtype).max_rows(2))?;
        let mut y = operands.output(dtype, &[2, N])?;
        run_in(plan.call(x.view()?, y.view_mut()?), &mut operands.scratch(&plan)?)?;
        y.read()
    });
    let (alone, bytes) = (alone.collect::<Result<Vec<_>>>()?, N * dtype.size());

    let plan = device.plan(Matmul::new(&weights, dtype).experts(3).max_rows(6))?;
    // An id for each row, ids that the two tokens share, and none.
    for (shape, ids) in [(&[2, 3][..], &IDS[..]), (&[3], &IDS[..3]), (&[], &[0, 1, 2])] {
        let given = operands.bytes(DType::U32, &[ids.len()], bytes_of(ids))?;
        let mut y = operands.output(dtype, &[2, 3, 2 * N])?;
        let call = plan.call(x.view()?.reshape(&[2, 1, k])?, y.view_mut()?);
        let call = if shape.is_empty() { call } else { call.expert_ids(given.view()?.reshape(shape)?) };
        run_in(call, &mut operands.scratch(&plan)?)?;
        for (index, ours) in y.read()?.chunks(bytes).enumerate() {
            let (row, expert) = (index / 2, ids[index / 2 % ids.len()] as usize);
            let wanted = &alone[2 * expert + index % 2][row / 3 * bytes..][..bytes];
            ensure!(
                ours == wanted,
                "row {row} has other bits than expert {expert} alone, with ids {shape:?}"
            );
        }
    }
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) {
    let device = cases.device;
    let (dtypes, k, counts): (_, _, &[usize]) = match cases.depth {
        Depth::Light => (&FLOATS[2..], 160, &[1, 2]),
        _ => (&FLOATS[..], 1184, &[1, 2, 7, 16, 33, 64]),
    };
    for &dtype in dtypes {
        let description = format!("K={k} N={N}, {dtype}");
        cases.add("matmul-order", None, description, Vec::new(), move || agrees(device, dtype, k, counts));
    }
    if cases.depth > Depth::Light {
        let description = format!("K={k}, experts with orders of their own");
        cases.add("matmul-order", None, description, Vec::new(), move || {
            experts_agree(device, DType::BF16, k)
        });
    }
}
