//! A candle model whose linear layers are flatmul's, on the CPU.

use candle_core::{CpuStorage, CustomOp1, Error, Layout, Module, Result, Shape, Tensor};
use flatmul::{DType, Device, DeviceId, Matmul, Plan, View, ViewMut, quantize};

/// `x · Wᵀ` for up to 64 rows, with `W` in 8 bits.
struct Linear {
    plan: Plan<Matmul>,
    outputs: usize,
}

impl Linear {
    fn new(device: &Device, weights: &Tensor) -> Result<Self> {
        let floats = weights.flatten_all()?.to_vec1::<f32>()?;
        let plan = || {
            let stored = quantize(View::from_slice(&floats, weights.dims())?, "affine8-g64".parse()?)?;
            device.plan(Matmul::new(&device.prepare(&stored)?, DType::F32).max_rows(64))
        };
        Ok(Self { plan: plan().map_err(Error::wrap)?, outputs: weights.dim(0)? })
    }
}

impl CustomOp1 for Linear {
    fn name(&self) -> &'static str {
        "flatmul-linear"
    }

    /// The kernel reads candle's memory where it lies.
    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (all, (rows, _)) = (storage.as_slice::<f32>()?, layout.shape().dims2()?);
        let mut y = vec![0f32; rows * self.outputs];
        let mut run = || {
            let x = View::from_slice(all, &[all.len()])?.strided(
                layout.start_offset(),
                layout.dims(),
                layout.stride(),
            )?;
            self.plan.run(x, ViewMut::from_slice(&mut y, &[rows, self.outputs])?)
        };
        run().map_err(Error::wrap)?;
        Ok((CpuStorage::F32(y), (rows, self.outputs).into()))
    }
}

struct Mlp([Linear; 2]);

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.apply_op1_no_bwd(&self.0[0])?.relu()?.apply_op1_no_bwd(&self.0[1])
    }
}

fn main() -> Result<()> {
    let normal = |shape| Tensor::randn(0f32, 1.0, shape, &candle_core::Device::Cpu);
    let (up, down, x) = (normal((512, 128))?, normal((128, 512))?, normal((5, 128))?);
    let device = Device::open(DeviceId::Cpu).map_err(Error::wrap)?;
    let model = Mlp([Linear::new(&device, &up)?, Linear::new(&device, &down)?]);

    let (y, floats) = (model.forward(&x)?, x.matmul(&up.t()?)?.relu()?.matmul(&down.t()?)?);
    let error = ((&y - &floats)?.norm()? / floats.norm()?)?.to_scalar::<f32>()?;
    println!("relative error against candle's float model: {error:.4}");
    assert!(error < 0.02);
    let alone = model.forward(&x.narrow(0, 3, 1)?)?;
    assert_eq!(alone.to_vec2::<f32>()?[0], y.to_vec2::<f32>()?[3], "a row has the same bits alone");
    Ok(())
}
