//! A few small calls of the kinds that a model makes, against the reference and against their own bits in a batch.

use flatmul_core::dtype::{round, to_bytes, to_floats};
use flatmul_core::options::{default_precision, error_ceiling};
use flatmul_core::random::Random;
use flatmul_core::reference::{self, Scoring, Sum};
use flatmul_core::{DType, Format, Mask, Result, ensure};

use crate::{Attention, Buffer, Device, Layers, Matmul, View, inspect, quantize};

struct Check<'d> {
    device: &'d Device,
    dtype: DType,
    random: Random,
}

impl Check<'_> {
    fn normals(&mut self, shape: &[usize]) -> Result<(Vec<f32>, Buffer)> {
        let mut values = self.random.normals(shape.iter().product(), 1.0);
        values.iter_mut().for_each(|value| *value = round(self.dtype, *value));
        let buffer =
            self.device.upload(View::from_bytes(&to_bytes(self.dtype, &values), self.dtype, shape)?)?;
        Ok((values, buffer))
    }

    /// `run` gives the last rows of a result, as many as it is asked for.
    fn judge(
        &self,
        what: &str,
        wanted: &[Sum],
        rows: usize,
        run: impl Fn(usize) -> Result<Buffer>,
    ) -> Result<()> {
        let (dtype, all, last) = (self.dtype, run(rows)?, run(1)?);
        let (all, last) = (all.view().bytes()?, last.view().bytes()?);
        let errors =
            to_floats(dtype, &all).into_iter().zip(wanted).map(|(got, sum)| f64::from(got) - sum.value);
        let error = (errors.map(|e| e * e).sum::<f64>()
            / wanted.iter().map(|sum| sum.norm * sum.norm).sum::<f64>())
        .sqrt();
        let ceiling = error_ceiling(default_precision(dtype), dtype);
        ensure!(
            error <= ceiling,
            Device,
            "{what} in {dtype} is off by {error:.1e}, and may be by {ceiling:.0e}"
        );
        ensure!(
            all.ends_with(&last),
            Device,
            "{what} in {dtype} gives a row other bits alone than in a batch"
        );
        Ok(())
    }

    fn product(&mut self) -> Result<()> {
        let ([m, n, k], device, dtype) = ([41, 150, 576], self.device, self.dtype);
        let floats = to_bytes(dtype, &self.random.normals(n * k, 0.02));
        let stored = quantize(View::from_bytes(&floats, dtype, &[n, k])?, Format::affine(4, 64)?)?;
        let (plan, (values, x)) =
            (device.plan(Matmul::new(&device.prepare(&stored)?, dtype))?, self.normals(&[m, k])?);
        self.judge("a product", &reference::matmul(&values, &inspect::matrix(&stored), None), m, |rows| {
            let mut y = device.zeros(dtype, &[rows, n])?;
            plan.run(x.view().narrow(0, m - rows..m)?, y.view_mut()).map(|()| y)
        })
    }

    fn attention(&mut self) -> Result<()> {
        let ([queries, keys, size], device, dtype) = ([20, 200, 64], self.device, self.dtype);
        let plan = device
            .plan(Attention::new(dtype, 1, 1, size).mask(Mask::Causal).max_queries(queries).max_keys(keys))?;
        let [q, k, v] = [queries, keys, keys].map(|rows| self.normals(&[1, 1, rows, size]));
        let ((q, q_there), (k, k_there), (v, v_there)) = (q?, k?, v?);
        let wanted = q.chunks(size).zip(keys - queries + 1..).flat_map(|(q, seen)| {
            let scoring = Scoring {
                scale: (size as f32).sqrt().recip(),
                cap: None,
                biases: &vec![0.0; seen],
                sink: None,
            };
            reference::attention(q, &k, (&v, size), scoring).0
        });
        self.judge("attention", &Vec::from_iter(wanted), queries, |rows| {
            let (q, mut out) = (
                q_there.view().narrow(2, queries - rows..queries)?,
                device.zeros(dtype, &[1, 1, rows, size])?,
            );
            plan.run(q, k_there.view(), v_there.view(), out.view_mut()).map(|()| out)
        })
    }

    fn norm(&mut self) -> Result<()> {
        let ([m, columns], device, dtype) = ([3, 700], self.device, self.dtype);
        let ((values, x), (weights, weight)) = (self.normals(&[m, columns])?, self.normals(&[columns])?);
        let plan = device.plan(Layers::new(dtype))?;
        self.judge("a norm", &reference::rms_norm(&values, &weights, 1e-5), m, |rows| {
            let mut y = device.zeros(dtype, &[rows, columns])?;
            plan.rms_norm(x.view().narrow(0, m - rows..m)?, weight.view(), 1e-5, y.view_mut())
                .run()
                .map(|()| y)
        })
    }
}

/// f32 takes the plain kernels, and bf16 the cooperative matrices if there are any.
pub fn run(device: &Device) -> Result<()> {
    for dtype in [DType::BF16, DType::F32] {
        let mut check = Check { device, dtype, random: Random::new(1) };
        check.product()?;
        check.attention()?;
        check.norm()?;
    }
    Ok(())
}
