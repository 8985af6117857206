//! A new row-wise operation, written once, and checked on each device that is present.

use flatmul::{DType, Device, DeviceId, Result, View};

/// Adds a branch to the residual stream in place, and writes the layer norm of the sum.
#[flatmul::kernel]
fn add_and_normalize(residual: &mut Row, branch: &Row, weight: &Row, epsilon: f32, y: &mut Row) {
    *residual += branch;
    let centred = residual - residual.sum() / width() as f32;
    let variance = (centred * centred).mean();
    *y = centred / (variance + epsilon).sqrt() * weight;
}

const ROWS: usize = 16;
const COLUMNS: usize = 1000;

fn main() -> Result<()> {
    for id in DeviceId::candidates() {
        let device = match Device::open(id) {
            Ok(device) => device,
            Err(reason) => {
                println!("{id}: skipped, since {reason}");
                continue;
            }
        };
        let kernel = add_and_normalize(DType::F32);
        let plan = device.plan(kernel)?;

        let waves = |frequency: f32, shape: &[usize]| {
            let values: Vec<f32> =
                (0..shape.iter().product()).map(|i: usize| (i as f32 * frequency).sin()).collect();
            device.upload(View::from_slice(&values, shape)?)
        };
        let (branch, weight) = (waves(0.37, &[ROWS, COLUMNS])?, waves(1.3, &[COLUMNS])?);

        // Runs the last `rows` rows. Returns `y`, and its largest difference from the reference.
        let run = |rows: usize| -> Result<(Vec<f32>, f64)> {
            let (mut residual, mut y) =
                (waves(0.11, &[ROWS, COLUMNS])?, device.zeros(DType::F32, &[rows, COLUMNS])?);
            let mut residual = residual.view_mut().narrow(0, ROWS - rows..ROWS)?;
            let branch = branch.view().narrow(0, ROWS - rows..ROWS)?;
            let wanted =
                kernel.reference((residual.view_mut(), branch, weight.view(), 1e-5, y.view_mut()))?;
            plan.run((residual, branch, weight.view(), 1e-5, y.view_mut()))?;
            let got = y.view().to_vec::<f32>()?;
            let errors = got.iter().zip(&wanted[1]).map(|(&got, wanted)| (f64::from(got) - wanted).abs());
            let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
            Ok((got, error))
        };

        let (batch, error) = run(ROWS)?;
        assert!(error < 1e-5, "{id} is off by {error:e}");
        for rows in 1..ROWS {
            let (got, in_batch) = (run(rows)?.0, &batch[(ROWS - rows) * COLUMNS..]);
            let same = got.iter().zip(in_batch).all(|(a, b)| a.to_bits() == b.to_bits());
            assert!(same, "{id} gives other bits for {rows} rows");
        }
        println!(
            "{id}: within {error:.1e} of the f64 reference, and the same bits in batches of 1 to {ROWS} rows"
        );

        if let Some(source) = plan.source().filter(|_| std::env::args().any(|argument| argument == "--emit"))
        {
            println!("{source}");
        }
    }
    Ok(())
}
