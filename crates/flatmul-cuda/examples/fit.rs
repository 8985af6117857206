//! Fits the constants of Hopper's cost model to the output of `sweep`, which it reads from standard input.
//! It needs no GPU. docs/cuda.md has the method.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, anyhow};
use flatmul_core::packing::{Magnitudes, Part};
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Encoding, Format, Packing, Precision};
use flatmul_cuda::Hardware;
use flatmul_cuda::gemm::launch::Task;
use flatmul_cuda::gemm::warpgroups::{Constants, Fitted, Tile};

/// A pick that takes this much longer than the fastest tile is a miss.
const MISS: f64 = 1.05;

struct Sample {
    task: Task,
    tile: Tile,
    fitted: Fitted,
    micros: f64,
}

/// The samples of each K, N, M and count of segments.
type Cells = BTreeMap<[usize; 4], Vec<Sample>>;

fn read(line: &str, hardware: &Hardware) -> Result<([usize; 4], Sample)> {
    let words: HashMap<_, _> = line.split_whitespace().filter_map(|word| word.split_once('=')).collect();
    let word = |name| words.get(name).with_context(|| format!("`{name}` is missing from `{line}`"));
    let get = |name| anyhow::Ok(word(name)?.parse::<usize>()?);
    let key @ [columns, rows, m, segments] = [get("k")?, get("n")?, get("m")?, get("segments")?];
    let (encoding, dtype) = (Encoding::new(Format::affine(4, 64)?, DType::BF16), DType::BF16);
    let weights = Part::whole(Packing { encoding, rows, columns, magnitudes: Magnitudes::TYPICAL, segments });
    let task = Task::new(&Matmul { weights, rows: m, dtype, output: dtype, precision: Precision::High });
    let tile = Tile {
        tokens: get("tokens")?,
        groups: get("groups")?,
        ways: get("ways")?,
        walks: get("walks")? == 1,
    };
    let fitted = tile.fit_at(&task, hardware, get("resident")?).map_err(|why| anyhow!("`{line}`: {why}"))?;
    Ok((key, Sample { task, tile, fitted, micros: word("us")?.parse()? }))
}

/// The logarithms of each sample's predicted time, of its time, and of its time over the cell's least.
fn logarithms(cell: &[Sample], hardware: &Hardware, constants: &Constants) -> Vec<[f64; 3]> {
    let least = cell.iter().map(|sample| sample.micros).fold(f64::INFINITY, f64::min);
    let predict = |s: &Sample| s.tile.cost_as(&s.task, hardware, &s.fitted, constants).micros;
    cell.iter().map(|s| [predict(s), s.micros, s.micros / least].map(f64::ln)).collect()
}

/// The time lost by a pick that is slightly random, which makes it smooth, plus the fast tiles' squared error.
fn loss(cells: &Cells, hardware: &Hardware, constants: &Constants) -> f64 {
    let of_cell = |cell: &Vec<Sample>| {
        let logs = logarithms(cell, hardware, constants);
        let least = logs.iter().map(|log| log[0]).fold(f64::INFINITY, f64::min);
        let mean = |weight: &dyn Fn(&[f64; 3]) -> f64, value: &dyn Fn(&[f64; 3]) -> f64| {
            logs.iter().map(|log| weight(log) * value(log)).sum::<f64>()
                / logs.iter().map(weight).sum::<f64>()
        };
        let lost =
            mean(&|log| ((least - log[0]) / 0.008).exp(), &|log| log[2] + 3.0 * (log[2] - 0.035).max(0.0));
        lost + 3.0 * mean(&|log| (-6.0 * log[2]).exp(), &|log| (log[0] - log[1]).powi(2).min(0.02))
    };
    // A constant that the samples hardly bear on stays where it was.
    let (mut old, mut new) = (Constants::H100, constants.clone());
    let moves =
        old.values_mut().into_iter().zip(new.values_mut()).map(|(old, new)| (*new / *old).ln().powi(2));
    cells.values().map(of_cell).sum::<f64>() / cells.len() as f64 + 3e-4 * moves.sum::<f64>()
}

fn report(cells: &Cells, hardware: &Hardware, constants: &Constants) {
    let (mut lost, mut squares, mut misses) = (0.0, 0.0, 0);
    for (key, cell) in cells {
        let logs = logarithms(cell, hardware, constants).into_iter().zip(cell);
        let ([predicted, micros, over], pick) =
            logs.min_by(|a, b| a.0[0].total_cmp(&b.0[0])).expect("a sample");
        (lost, squares) = (lost + over, squares + (predicted - micros).powi(2));
        if over > MISS.ln() {
            misses += 1;
            eprintln!("{key:?}: {:?} takes {:.3}x the fastest", pick.tile, over.exp());
        }
    }
    let count = cells.len() as f64;
    let (lost, error) = (100.0 * lost / count, 100.0 * (squares / count).sqrt());
    eprintln!(
        "{misses} misses in {count} cells; picks lose {lost:.2}%, and their times are off by {error:.1}%"
    );
}

fn main() -> Result<()> {
    let (hardware, mut cells) = (Hardware::h100(), Cells::new());
    for line in std::io::read_to_string(std::io::stdin())?.lines().filter(|line| line.contains(" us=")) {
        let (key, sample) = read(line, &hardware)?;
        cells.entry(key).or_default().push(sample);
    }
    let mut best = Constants::H100;
    report(&cells, &hardware, &best);
    // Each constant in turn moves by its own step, which grows after a gain and turns back after a loss.
    let (mut least, mut steps) = (loss(&cells, &hardware, &best), vec![0.03f64; best.values_mut().len()]);
    for index in (0..steps.len()).cycle().take(150 * steps.len()) {
        let mut tried = best.clone();
        *tried.values_mut()[index] *= steps[index].exp();
        let loss = loss(&cells, &hardware, &tried);
        steps[index] *= if loss < least { 1.5 } else { -0.7 };
        steps[index] = steps[index].abs().clamp(0.002, 0.3).copysign(steps[index]);
        if loss < least {
            (best, least) = (tried, loss);
        }
    }
    report(&cells, &hardware, &best);
    for value in best.values_mut() {
        *value = format!("{value:.3e}").parse()?;
    }
    println!("{best:?}");
    Ok(())
}
