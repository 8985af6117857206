//! The suite `argmax`.

use anyhow::{Result, ensure};
use flatmul::{DType, Layers};
use flatmul_core::dtype::{FLOATS, to_floats};
use flatmul_core::random::Random;

use super::Depth;
use super::cases::Cases;
use super::guarded::{Operands, Spacing, run_in};
use crate::data::normals;

/// Rows: a plain one, one with a tie, one that ends at its largest, one that is hidden but for its last element,
/// and three without a softmax.
pub fn rows(dtype: DType, columns: usize) -> Vec<Vec<f32>> {
    let mut random = Random::new(columns as u64);
    let mut rows: Vec<_> = (0..7).map(|_| normals(&mut random, dtype, columns, 3.0)).collect();
    let (last, other) = (columns - 1, random.below(columns));
    (rows[1][other], rows[1][last], rows[2][last]) = (16.0, 16.0, 17.0);
    rows[3][..last].fill(f32::NEG_INFINITY);
    rows[4].fill(f32::NEG_INFINITY);
    (rows[5][other], rows[6][other]) = (f32::NAN, f32::INFINITY);
    rows
}

fn check(operands: Operands<'_>, dtype: DType, columns: usize) -> Result<()> {
    let (plan, rows) = (operands.device.plan(Layers::new(DType::BF16))?, rows(dtype, columns));
    let run = |rows: &[Vec<f32>]| -> Result<_> {
        let x = operands.input(dtype, &[rows.len(), columns], &rows.concat())?;
        let [indices, logarithms] =
            [DType::U32, DType::F32].map(|dtype| operands.output(dtype, &[rows.len()]));
        let (mut indices, mut logarithms) = (indices?, logarithms?);
        run_in(
            plan.argmax(x.view()?, indices.view_mut()?, logarithms.view_mut()?),
            &mut operands.scratch(&plan)?,
        )?;
        Ok((indices.read()?, logarithms.read()?))
    };
    let (indices, logarithms) = run(&rows)?;
    ensure!(run(&rows[1..2])?.1 == logarithms[4..8], "a row's bits differ when it is alone");
    let results = indices
        .as_chunks()
        .0
        .iter()
        .map(|&word| u32::from_le_bytes(word) as usize)
        .zip(to_floats(DType::F32, &logarithms));
    for (number, (row, (index, got))) in rows.iter().zip(results).enumerate() {
        let top = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let wanted = -row.iter().map(|&x| (f64::from(x) - f64::from(top)).exp()).sum::<f64>().ln();
        let right = match wanted.is_nan() {
            true => got.is_nan() && index < columns,
            false => {
                row.iter().position(|&x| x == top) == Some(index) && (f64::from(got) - wanted).abs() < 1e-5
            }
        };
        ensure!(right, "row {number} gives element {index} and {got}; its largest is {top}, with {wanted}");
    }
    Ok(())
}

pub fn add(cases: &mut Cases<'_>) {
    let widths: &[usize] =
        if cases.depth == Depth::Light { &[1, 33, 17_000] } else { &[1, 15, 16, 513, 1024, 16_385, 128_256] };
    for (index, &columns) in widths.iter().enumerate() {
        let (operands, dtype) =
            (Operands { device: cases.device, spacing: Spacing::ROWS[index / 2 % 3] }, FLOATS[index % 3]);
        cases.add("argmax", None, format!("{columns} of {dtype}"), Vec::new(), move || {
            check(operands, dtype, columns)
        });
    }
}
