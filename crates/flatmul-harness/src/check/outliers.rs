//! The suite `matmul-outliers`: `high` keeps its ceiling, and each row its bits, when a few channels dwarf the rest.

use anyhow::Result;
use flatmul::{DType, Precision};
use flatmul_core::Encoding;
use flatmul_core::dtype::FLOATS;
use flatmul_core::format::Container;

use super::Depth;
use super::cases::Cases;
use super::matmul::add_planned;
use super::product::{Inputs, POOL, Setup, Variant, typical_encodings};

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    use DType::{BF16, F16};
    let affine = |bits, scales| Variant::affine(bits, 64, scales).encoding;
    // A GPU has to round these scales, since they are not of the activations' type.
    // The quantizer gives tiny weights a scale of at least 1e-7, so their codes of 8 bits lie far from the middle one.
    let along_n = Variant::affine(8, 32, BF16).encoding.transposed()?;
    let mut list = vec![(affine(4, F16), BF16), (along_n, F16)];
    if cases.depth > Depth::Light {
        list = Vec::from_iter(FLOATS.into_iter().flat_map(|scales| FLOATS.map(|x| (affine(4, scales), x))));
        let differs = |encoding: &Encoding| encoding.container != Container::ByColumns;
        for (index, encoding) in typical_encodings().filter(differs).enumerate() {
            let count = if cases.depth == Depth::Full { 2 } else { 1 };
            list.extend((index..index + count).map(|turn| (encoding, [F16, BF16][turn % 2])));
        }
    }
    // A batch adds one row of the pool at a time, so that each is judged alone.
    let rows = match cases.depth {
        Depth::Light => vec![3, POOL],
        _ => Vec::from_iter(1..=POOL),
    };
    for (encoding, dtype) in list {
        let variant =
            Variant { encoding, dtype, output: DType::F32, precision: Precision::High, ..Variant::usual() };
        let setup = Setup { inputs: Inputs::Channels, ..Setup::new(variant, 64, 1000) };
        add_planned(cases, "matmul-outliers", "outlier channels", setup, rows.clone())?;
    }
    Ok(())
}
