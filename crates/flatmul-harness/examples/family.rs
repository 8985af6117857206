//! Times every format, transposed weights, separate outputs and experts, each against a plain affine4-g64 product.
//!
//! ```sh
//! cargo run --release --example family -- DEVICE SIDE [NAME..]
//! ```
//!
//! Matrices are SIDE x SIDE. A ratio is the median of alternating rounds, and `*` marks one that is over its limit.

use anyhow::{Context, Result};
use flatmul::{DType, Device, Format};
use flatmul_core::Encoding;
use flatmul_harness::time::{MatmulBench, MatmulShape, planned};

const ROWS: [usize; 3] = [1, 16, 64];
const ROUNDS: usize = 7;

fn bench(device: &Device, shape: MatmulShape) -> Result<MatmulBench> {
    let mut bench = MatmulBench::new(device, shape, 64)?;
    bench.budget_micros = bench.budget_micros.min(10e3);
    Ok(bench)
}

/// Prints the time of the first bench over that of the second, each at its own rows, and the first time itself.
fn compare(device: &Device, mut both: [(&mut MatmulBench, usize); 2], limit: f64) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let time = |(bench, rows): &mut (&mut MatmulBench, usize)| {
            bench.time(&planned(device, bench.problem(*rows, None))?)
        };
        let [own, plain] = both.each_mut().map(time);
        let (own, plain) = (own?.micros, plain?.micros);
        rounds.push((own / plain, own));
    }
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (ratio, micros) = rounds[ROUNDS / 2];
    print!("  {ratio:5.2}{} {micros:8.1} us", if ratio > limit { "*" } else { " " });
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let ([device, side], names) =
        arguments.split_first_chunk().context("usage: family DEVICE SIDE [NAME..]")?;
    let (device, side) = (Device::open(device.parse()?)?, side.parse()?);
    let wanted = |name: &str| names.is_empty() || names.iter().any(|own| own == name);
    let usual = MatmulShape::new(Format::affine(4, 64)?, DType::BF16, side, side);
    let bytes = |format| Encoding::new(format, usual.dtype).stored_bytes(side, side) as f64;
    let formats = Format::all().into_iter().map(|format| {
        (
            format.to_string(),
            MatmulShape { format, ..usual },
            1.3 * (bytes(format) / bytes(usual.format)).max(1.0),
        )
    });
    let others = [
        ("transposed".into(), MatmulShape { transposed: true, ..usual }, 1.3),
        ("separate".into(), MatmulShape { outputs: 4, ..usual }, 1.05),
    ];
    println!("{}: the limit, then {ROWS:?} rows", device.name());
    let mut plain = bench(&device, usual)?;
    for (name, shape, limit) in formats.chain(others).filter(|case| wanted(&case.0)) {
        let mut own = bench(&device, shape)?;
        print!("{name:14} {limit:5.2}");
        ROWS.iter().try_for_each(|&rows| compare(&device, [(&mut own, rows), (&mut plain, rows)], limit))?;
        println!();
    }
    if wanted("experts") {
        let shape = MatmulShape { k: 2048, n: 768, experts: Some([128, 8]), ..usual };
        let mut own = bench(&device, shape)?;
        print!("{:14} {:5.2}", "experts", 1.5);
        for tokens in ROWS {
            // One row times as many matrices as the tokens are expected to meet.
            let met = (128.0 * (1.0 - (1.0 - 8.0 / 128f64).powi(tokens as i32))).round() as usize;
            let mut plain = bench(&device, MatmulShape { n: met * shape.n, experts: None, ..shape })?;
            compare(&device, [(&mut own, tokens), (&mut plain, 1)], 1.5)?;
        }
        println!();
    }
    Ok(())
}
