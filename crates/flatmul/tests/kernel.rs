//! `#[flatmul::kernel]` means what the same Rust means. The harness checks each device against the reference, and
//! these tests check the reference, and the CPU with it, against results that are worked out apart from both.

// The attribute's own `unsafe impl` must not trouble a crate that has none.
#![forbid(unsafe_code)]

use flatmul::{DType, Device, DeviceId, ErrorKind, Result, View, ViewMut, f16};

fn cpu() -> Device {
    Device::open(DeviceId::Cpu).unwrap()
}

fn view<'a>(values: &'a [f32], shape: &[usize]) -> View<'a> {
    View::from_slice(values, shape).unwrap()
}

/// Runs a kernel whose last parameter is its one output. It and its reference must give `wanted`, but for rounding.
macro_rules! gives {
    ($kernel:ident($($argument:expr),*), $shape:expr, $wanted:expr) => {{
        let (device, kernel, wanted) = (cpu(), $kernel(DType::F32), Vec::<f32>::from($wanted));
        let mut y = vec![-7f32; wanted.len()];
        let reference = kernel.reference(($($argument,)* ViewMut::from_slice(&mut y, &$shape)?,))?.remove(0);
        device.plan(kernel)?.run(($($argument,)* ViewMut::from_slice(&mut y, &$shape)?,))?;
        for got in [reference.iter().map(|&value| value as f32).collect(), y] {
            let close = got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= 2e-6 * wanted.abs());
            assert!(close && got.len() == wanted.len(), "{got:?} is not {wanted:?}");
        }
        device.take_status()?
    }};
}

/// Makes each expression a kernel, and compares it with itself as plain Rust.
macro_rules! as_in_rust {
    ($x:ident: $($expression:expr;)*) => {$({
        #[flatmul::kernel]
        fn expression($x: &Row, y: &mut Row) {
            *y = $expression;
        }
        let values = [-3.5f32, -2.5, -1.0, -0.25, 0.125, 0.5, 1.5, 2.0, 7.75];
        gives!(expression(view(&values, &[9])), [9], values.map(|$x: f32| $expression));
    })*};
}

const STEPS: usize = 3;

#[test]
fn expressions_mean_what_they_mean_in_rust() -> Result<()> {
    as_in_rust! { x:
        -x * (x - 9.0) / std::f32::consts::PI + STEPS as f32;
        x.exp() + x.abs().ln().abs() + (x * x).ln_1p() + x.tanh().abs() + x.abs().sqrt();
        x.floor() * 100.0 + x.ceil() * 10.0 + x.round_ties_even();
        x.powi(5) * x.powi(-2).recip() * x.powi(0);
        x.min(1.0).mul_add(100.0, x.max(-2.0)) + x.clamp(-0.5, 0.25) * 1000.0;
        if x >= 2.0 { 1.0 } else if x <= -2.5 || (x > 0.0 && x != 0.5) { 2.0 } else if !x.is_finite() { 3.0 } else { 4.0 };
        ((x * 4.0) as i32 / 3 * 100 + (x * 4.0) as i32 % 3 * 10 + (x == 0.5) as i32) as f32;
        (((x as i32 ^ 5) & 6) + (x as i32).clamp(-1, 1) * 10 + (-(x as i32)).max(1) * 100 + (x as i32).min(2) * 1000) as f32;
        {
            let (mut a, mut b, mut count) = (x, 1.0, 0);
            for step in 0..STEPS as i32 {
                let old = a;
                a = b;
                b = old * 2.0 + step as f32;
                if b < 0.0 {
                    count += 1;
                }
            }
            let mix = |first: f32, second: f32| first * 64.0 + second;
            mix(mix(a, b), count as f32)
        };
    }
    Ok(())
}

#[test]
fn reductions_are_over_the_last_axis_and_so_over_a_head_of_a_view_in_heads() -> Result<()> {
    #[flatmul::kernel]
    fn statistics(x: &Row, y: &mut Row) {
        *y = x.sum() * 1000.0 + (x - x.mean()).maximum() * 100.0 + x.minimum();
    }
    let x = [1.0, 3.0, 2.0, 6.0];
    gives!(statistics(view(&x, &[1, 4])), [1, 4], [12301.0; 4]);
    gives!(statistics(view(&x, &[1, 2, 2])), [1, 2, 2], [4101.0, 4101.0, 8202.0, 8202.0]);
    Ok(())
}

#[test]
fn inputs_broadcast_and_any_strides_serve() -> Result<()> {
    #[flatmul::kernel]
    fn plus(a: &Row, b: &Row, y: &mut Row) {
        *y = a + b;
    }
    let (a, b) = ([1.0, 2.0, 3.0, 4.0], [10.0, 20.0]);
    gives!(plus(view(&a, &[2, 2]), view(&b, &[2])), [2, 2], [11.0, 22.0, 13.0, 24.0]);
    gives!(plus(view(&a, &[2, 2]).transpose(0, 1)?, view(&b, &[2, 1])), [2, 2], [11.0, 13.0, 22.0, 24.0]);
    gives!(plus(view(&a[..1], &[]), view(&b[..1], &[])), [], [11.0]);
    gives!(plus(view(&[], &[0, 2]), view(&b, &[2])), [0, 2], []);
    Ok(())
}

#[test]
fn columns_pairs_and_halves_lie_where_the_docs_say() -> Result<()> {
    #[flatmul::kernel]
    fn unzip(x: &Row, y: &mut Row) {
        let (even, odd) = x.pairs();
        y.set_halves(even, odd);
    }
    #[flatmul::kernel]
    fn zip(x: &Row, y: &mut Row) {
        let (first, second) = x.halves();
        y.set_pairs(first, second);
    }
    #[flatmul::kernel]
    fn window(x: &Row, shift: i32, y: &mut Row) {
        if column() != 3 {
            *y = x[column() + shift];
        }
    }
    let x = view(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[6]);
    gives!(unzip(x), [6], [1.0, 3.0, 5.0, 2.0, 4.0, 6.0]);
    gives!(zip(x), [6], [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert!(gives!(window(x, -1), [8], [0.0, 1.0, 2.0, -7.0, 4.0, 5.0, 6.0, 0.0]).is_ok());
    Ok(())
}

#[test]
fn a_missing_row_of_a_table_is_zeros_and_sets_the_status_unless_its_branch_is_not_taken() -> Result<()> {
    #[flatmul::kernel]
    fn rows(table: &Table, at: Index, guarded: bool, y: &mut Row) {
        *y = if guarded && at >= table.len() { 9.0 } else { table[at] };
    }
    let (table, at) = (view(&[1.0, 2.0], &[2, 1]), View::from_slice(&[1u32, 2], &[2])?);
    assert!(gives!(rows(table, at, false), [2, 2, 1], [2.0, 2.0, 0.0, 0.0]).bad_index());
    assert!(gives!(rows(table, at, true), [2, 2, 1], [2.0, 2.0, 9.0, 9.0]).is_ok());
    Ok(())
}

#[test]
fn operands_that_do_not_fit_are_refused_by_name() -> Result<()> {
    #[flatmul::kernel]
    fn turn(x: &Row, table: &Table, at: Index, y: &mut Row) {
        y.set_pairs(x, table[at]);
    }
    let (plan, zeros, halves, ids) = (cpu().plan(turn(DType::F32))?, [0f32; 12], [f16::ZERO; 6], [0u32; 3]);
    let floats = |shape: &[usize]| view(&zeros[..shape.iter().product()], shape);
    let (x, table, at) = (floats(&[2, 3]), floats(&[4, 3]), View::from_slice(&ids[..2], &[2])?);
    for (x, table, at, length, kind, words) in [
        (View::from_slice(&halves, &[2, 3])?, table, at, 6, ErrorKind::DType, "turn: x must be f32, not f16"),
        (x, table, floats(&[2]), 6, ErrorKind::DType, "turn: at must be u32 or i32"),
        (x, table, at, 5, ErrorKind::Shape, "turn: y must have rows of even length"),
        (floats(&[2, 2]), table, at, 6, ErrorKind::Shape, "turn: x must have rows of 3 elements"),
        (floats(&[3, 3]), table, at, 6, ErrorKind::Shape, "turn: x has shape [3, 3]"),
        (floats(&[2, 2, 3]), table, at, 6, ErrorKind::Shape, "turn: x has shape [2, 2, 3]"),
        (x, floats(&[3]), at, 6, ErrorKind::Shape, "turn: table must have 2 axes"),
        (x, table, View::from_slice(&ids, &[3])?, 6, ErrorKind::Shape, "turn: at has shape [3]"),
    ] {
        let mut y = vec![1f32; 2 * length];
        let error = plan.run((x, table, at, ViewMut::from_slice(&mut y, &[2, length])?)).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
        assert!(y.iter().all(|&value| value == 1.0));
    }
    assert_eq!(cpu().plan(turn(DType::U8)).unwrap_err().kind(), ErrorKind::DType);
    Ok(())
}
