//! The parts of the public API that its record, `api.txt`, cannot hold: the names that parse, and a caller's thread pool.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use flatmul::*;

struct Inline;

impl ThreadPool for Inline {
    fn threads(&self) -> usize {
        1
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        job()
    }
}

#[test]
fn names_read_back() -> Result<()> {
    fn reads<T: FromStr<Err = Error> + Display>(names: &str) -> Result<()> {
        for name in names.split(' ') {
            assert_eq!(name.parse::<T>()?.to_string(), name);
        }
        Ok(())
    }
    reads::<DeviceId>("auto cpu cuda:0 cuda:3 wgpu")?;
    reads::<DType>("f32 f16 bf16 u32 u8")?;
    reads::<Format>("affine1-g32 affine4-g64 affine8-g128 f32 f16 bf16")?;
    reads::<Format>("mxfp4 mxfp8 mxfp8_e5m2 nvfp4 nvfp8 nvfp8_f16 fp4 fp4_f16 fp8_e4m3 fp8_e5m2_f16")?;
    reads::<Format>("int2 int8_f16 mxint3 q4 q8 q4_0 q4_1 q5_0 q8_0 q4_k q5_k q6_k")?;
    reads::<Precision>("exact high fast")?;
    reads::<DType>("i32")?;
    reads::<CacheLayout>("contiguous ring paged")?;
    reads::<Mask>("boolean additive tree")?;
    reads::<Mask>("none causal")
}

#[test]
fn a_callers_pool_gives_the_same_bits() -> Result<()> {
    let floats: Vec<f32> = (0..200 * 256).map(|i| (i as f32).sin()).collect();
    let stored = quantize(View::from_slice(&floats, &[200, 256])?, Format::affine(4, 64)?)?;
    let product = |builder: DeviceBuilder| builder.open()?.prepare(&stored)?.matmul(&floats[..5 * 256]);
    let ours = product(Device::builder(DeviceId::Cpu).threads(3))?;
    assert_eq!(product(Device::builder(DeviceId::Cpu).thread_pool(Arc::new(Inline)))?, ours);
    Ok(())
}
