//! The suite `matmul-decoders`: each way to decode the formats that other tools write, with each type of x.
//!
//! `matmul-formats` has every format with one type. A GPU's decoder has other arithmetic for each, and this is few enough
//! programs for an emulator.

use anyhow::Result;
use flatmul::DType::{BF16, F16, F32};
use flatmul_core::Encoding;

use super::Depth;
use super::cases::Cases;
use super::matmul::add_planned;
use super::product::{Inputs, Setup, Variant};

pub fn add(cases: &mut Cases<'_>) -> Result<()> {
    if cases.depth == Depth::Light {
        return Ok(());
    }
    // The second of each is the type of the scales, where the format leaves that open.
    for (format, scales, dtypes) in [
        ("uint4-g128", F16, &[BF16, F16, F32][..]),
        ("uint8-g32", F32, &[BF16, F16]),
        ("uint3-g64", BF16, &[BF16, F16]),
        ("uint2-g32", F16, &[F16]),
        ("int4-g128", BF16, &[BF16, F16]),
        ("fp8-g128", F32, &[BF16]),
        ("iq4_xs", F16, &[BF16, F16, F32]),
        ("iq4_nl", F16, &[BF16]),
        ("iq2_xs", F16, &[BF16]),
        ("iq1_s", F16, &[F16]),
        ("q1_0", F16, &[BF16, F16]),
        ("tq2_0", F16, &[BF16, F16]),
        ("q2_k", F16, &[BF16, F16]),
        ("q3_k", F16, &[BF16]),
        ("q4_k", F16, &[BF16, F16]),
    ] {
        for &dtype in dtypes {
            let variant = Variant {
                output: F32,
                ..Variant::affine(4, 64, dtype).of(Encoding::new(format.parse()?, scales))
            };
            for inputs in [Inputs::Exact, Inputs::Channels] {
                let setup = Setup { inputs, ..Setup::new(variant, 64, 512) };
                // On CUDA, tall tiles find these scales in another way.
                let rows = if (format, dtype) == ("iq4_xs", BF16) { vec![1, 33] } else { vec![1] };
                add_planned(cases, "matmul-decoders", "exact or with outliers", setup, rows)?;
            }
        }
    }
    Ok(())
}
