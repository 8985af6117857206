//! The suite `top-k`.

use anyhow::{Result, ensure};
use flatmul::{DType, Layers};
use flatmul_core::dtype::{FLOATS, to_floats};

use super::argmax::rows;
use super::cases::Cases;
use super::guarded::{Operands, Spacing, run_in};

/// The indices of the `top` largest elements, and their softmax.
fn reference(row: &[f32], top: usize, renormalize: bool) -> (Vec<u32>, Vec<f64>) {
    let mut order = Vec::from_iter(0..row.len());
    order.sort_by(|&a, &b| row[b].partial_cmp(&row[a]).unwrap_or(row[b].is_nan().cmp(&row[a].is_nan())));
    let powers =
        Vec::from_iter(order.iter().map(|&index| (f64::from(row[index]) - f64::from(row[order[0]])).exp()));
    let sum: f64 = powers[..if renormalize { top } else { row.len() }].iter().sum();
    order.iter().zip(&powers).take(top).map(|(&index, power)| (index as u32, power / sum)).unzip()
}

fn check(operands: Operands<'_>, dtype: DType, [columns, top]: [usize; 2], renormalize: bool) -> Result<()> {
    let (plan, mut rows) = (operands.device.plan(Layers::new(DType::BF16))?, rows(dtype, columns));
    rows.push((0..columns).map(|index| [-0.0, 0.0, -1.0][index % 3]).collect());
    let run = |rows: &[Vec<f32>]| -> Result<_> {
        let x = operands.input(dtype, &[rows.len(), columns], &rows.concat())?;
        let mut indices = operands.output(DType::U32, &[rows.len(), top])?;
        let mut shares = operands.output(DType::F32, &[rows.len(), top])?;
        let call = plan.top_k(x.view()?, renormalize, indices.view_mut()?, shares.view_mut()?);
        run_in(call, &mut operands.scratch(&plan)?)?;
        Ok((indices.read()?, shares.read()?))
    };
    let (indices, shares) = run(&rows)?;
    ensure!(run(&rows[1..2])?.1 == shares[4 * top..8 * top], "a row's bits differ when it is alone");
    let indices = Vec::from_iter(indices.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
    let shares = to_floats(DType::F32, &shares);
    for (number, (row, got)) in rows.iter().zip(indices.chunks(top).zip(shares.chunks(top))).enumerate() {
        let wanted = reference(row, top, renormalize);
        let close = |(&got, &wanted): (&f32, &f64)| match wanted.is_nan() {
            true => got.is_nan(),
            false => (f64::from(got) - wanted).abs() <= 1e-5 * wanted,
        };
        let right = got.0 == wanted.0 && got.1.iter().zip(&wanted.1).all(close);
        ensure!(right, "row {number} gives {got:?}, and should give {wanted:?}");
    }
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) {
    for (index, shape @ [columns, top]) in
        [[1, 1], [5, 5], [128, 8], [33, 2], [300, 40]].into_iter().enumerate()
    {
        for renormalize in [false, true] {
            let operands = Operands {
                device: cases.device,
                spacing: Spacing::ROWS[(index + usize::from(renormalize)) % 3],
            };
            let dtype = FLOATS[index % 3];
            let description = format!("{top} of {columns} of {dtype}, renormalized: {renormalize}");
            cases.add("top-k", None, description, Vec::new(), move || {
                check(operands, dtype, shape, renormalize)
            });
        }
    }
}
