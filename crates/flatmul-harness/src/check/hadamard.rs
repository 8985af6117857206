//! The suite `hadamard`.

use anyhow::Result;
use flatmul::{DType, Hadamard, Kernel, KernelFunction, View, ViewMut};
use flatmul_core::dtype::{FLOATS, round};
use flatmul_core::problem;
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Sum};

use super::Depth;
use super::cases::Cases;
use super::guarded::{Operands, Spacing};
use crate::judge::{Tolerance, in_matrix, same_bits};

const ROWS: usize = 3;

fn check(
    operands: Operands<'_>,
    problem: problem::Hadamard,
    columns: usize,
    epsilon: Option<f32>,
) -> Result<()> {
    let (problem::Hadamard { dtype, block, inverse }, mut random) = (problem, Random::new(1));
    let plain = Hadamard::new(dtype, block);
    let plan = operands.device.plan(if inverse { plain.inverse() } else { plain })?;
    let x = Vec::from_iter(random.normals(ROWS * columns, 2.0).into_iter().map(|value| round(dtype, value)));
    let factors = random.normals(columns, 1.0);
    let run = |x: &[f32]| {
        let (shape, factors) =
            ([x.len() / columns, columns], operands.input(DType::F32, &[columns], &factors)?);
        let (x, mut y) = (operands.input(dtype, &shape, x)?, operands.output(dtype, &shape)?);
        let call = plan.call(x.view()?, factors.view()?, y.view_mut()?);
        epsilon.into_iter().fold(call, |call, epsilon| call.rms_norm(epsilon)).run()?;
        y.read()
    };

    let mut wanted = Vec::new();
    for row in x.chunks(columns) {
        let squares = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / columns as f64;
        let scale = epsilon.map_or(1.0, |epsilon| (squares + f64::from(epsilon)).sqrt().recip());
        let factor = |column: usize, applies: bool| if applies { f64::from(factors[column]) } else { 1.0 };
        let row = Vec::from_iter((0..columns).map(|i| f64::from(row[i]) * scale * factor(i, !inverse)));
        let sums = row.chunks(block).flat_map(reference::hadamard).zip((0..).map(|i| factor(i, inverse)));
        wanted.extend(
            sums.map(|(sum, factor)| Sum { value: sum.value * factor, norm: sum.norm * factor.abs() }),
        );
    }
    let got = run(&x)?;
    Tolerance::new(1e-6).judge(dtype, &got, &wanted, in_matrix(columns))?;
    let last = (ROWS - 1) * columns;
    same_bits(dtype, &run(&x[last..])?, &got[last * dtype.size()..], "in a batch", in_matrix(columns))
}

#[flatmul::kernel]
fn gate_in_place(gate: &Row, y: &mut Row) {
    *y = *y * gate.sigmoid();
}

#[flatmul::kernel]
fn normed_gate(gate: &Row, y: &mut Row) {
    *y = *y / ((*y * *y).mean() + 0.5).sqrt() * gate;
}

/// A rotated kernel over `heads` has the bits of the kernel and then the transform.
fn check_rotated<F>(operands: Operands<'_>, dtype: DType, block: usize, heads: [usize; 2]) -> Result<()>
where
    F: for<'a> KernelFunction<Arguments<'a> = (View<'a>, ViewMut<'a>)>,
{
    let (device, kernel, mut random) = (operands.device, Kernel::<F>::new(dtype), Random::new(2));
    let (shape, columns) = ([ROWS, heads[0], heads[1]], heads[0] * heads[1]);
    let [gate, x] = [(); 2].map(|()| random.normals(ROWS * columns, 2.0));
    let gate = operands.input(dtype, &shape, &gate)?;
    let factors = operands.input(DType::F32, &[columns], &random.normals(columns, 1.0))?;
    let run = |is_joined: bool| {
        let mut x = Operands { spacing: Spacing::Contiguous, ..operands }.in_place(dtype, &shape, &x)?;
        let (mut y, arguments) = (operands.output(dtype, &[ROWS, columns])?, (gate.view()?, x.view_mut()?));
        if is_joined {
            device.plan(kernel.rotated(block))?.call(arguments, factors.view()?, y.view_mut()?).run()?;
        } else {
            device.plan(kernel)?.run(arguments)?;
            let (plan, x) = (device.plan(Hadamard::new(dtype, block))?, x.view()?.reshape(&[ROWS, columns])?);
            plan.call(x, factors.view()?, y.view_mut()?).run()?;
        }
        x.read().and_then(|_| y.read())
    };
    same_bits(dtype, &run(true)?, &run(false)?, "in separate calls", in_matrix(columns))
}

fn add_rotated(cases: &mut Cases<'_>) {
    let shapes = [
        (256, [6, 128], Spacing::Padded),
        (1024, [16, 128], Spacing::Contiguous),
        (128, [32, 12], Spacing::Padded),
        (4096, [32, 128], Spacing::Contiguous),
        (256, [2, 128], Spacing::Odd),
        (32, [2, 256], Spacing::Contiguous),
    ];
    let count = if cases.depth == Depth::Light { 1 } else { shapes.len() };
    let count = count * cases.kernels::<problem::Hadamard>().len();
    for (index, (block, heads, spacing)) in shapes.into_iter().enumerate().take(count) {
        let (operands, dtype) = (Operands { device: cases.device, spacing }, FLOATS[(index + 2) % 3]);
        let description =
            format!("kernels over {heads:?} in {dtype}, {spacing:?}, rotated in blocks of {block}");
        cases.add("hadamard", None, description, Vec::new(), move || {
            check_rotated::<gate_in_place>(operands, dtype, block, heads)?;
            check_rotated::<normed_gate>(operands, dtype, block, heads)
        });
    }
}

pub fn add(cases: &mut Cases<'_>) {
    add_rotated(cases);
    let shapes = [(512, 2), (32, 3), (1024, 7), (128, 1), (4096, 1), (256, 2), (64, 2)];
    let count = if cases.depth == Depth::Light { 1 } else { shapes.len() };
    let count = count * cases.kernels::<problem::Hadamard>().len();
    for (index, (block, blocks)) in shapes.into_iter().enumerate().take(count) {
        let problem = problem::Hadamard { dtype: FLOATS[index % 3], block, inverse: index % 2 == 1 };
        let operands = Operands { device: cases.device, spacing: Spacing::ROWS[2 - index % 3] };
        for epsilon in [None, Some(0.5)] {
            let (description, sources) =
                (format!("{blocks} of {problem:?}, {epsilon:?}"), cases.planned_sources(problem));
            cases.add("hadamard", None, description, sources, move || {
                check(operands, problem, block * blocks, epsilon)
            });
        }
    }
}
