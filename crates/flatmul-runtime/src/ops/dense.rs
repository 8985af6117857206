//! A product with floats that change from call to call.

use std::sync::Arc;

use flatmul_core::backend::{ALIGNMENT, Context, Launch};
use flatmul_core::format::{Global, Placed};
use flatmul_core::options::default_precision;
use flatmul_core::packing::{Joined, Magnitudes, Part};
use flatmul_core::problem::{self, MatmulOperands, expect};
use flatmul_core::{DType, Encoding, Format, Matrix, Packing, Precision, Result, ensure};

use crate::plan::sealed::Describe;
use crate::schedule::Schedule;
use crate::{Call, Device, Operation, Plan, View, ViewMut};

/// A [`Matmul`](crate::Matmul) with plain floats `[N, K]` in the place of prepared weights, such as an adapter that is being
/// trained. A row has the same bits in any batch.
///
/// Each call repacks the weights into its scratch, so it is for small matrices. It runs on the CPU, where it allocates, and on CUDA.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DenseMatmul {
    shape: [usize; 2],
    weights: DType,
    dtype: DType,
    precision: Precision,
    rows: usize,
}

impl DenseMatmul {
    /// For weights of shape `[N, K]` and of the float type `weights`, with `x` and `y` of the float type `dtype`.
    pub fn new(shape: [usize; 2], weights: DType, dtype: DType) -> Self {
        Self { shape, weights, dtype, precision: default_precision(dtype), rows: super::DEFAULT_ROWS }
    }

    /// The most rows of `y` in a call. The default is 64.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    /// The ceiling on error. The default is `Exact` for f32 activations and `High` for 16-bit ones.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

impl Operation for DenseMatmul {}

impl Describe for DenseMatmul {
    type Problem = problem::Matmul;

    fn problem(&self, device: &Device) -> Result<Self::Problem> {
        let (backend, [rows, columns]) = (device.backend(), self.shape);
        let can_repack = backend.is_host() || backend.converter().is_some();
        ensure!(can_repack, Unsupported, "{} multiplies only by prepared weights", device.id());
        let encoding = Encoding::new(Format::dense(self.weights)?, self.weights);
        encoding.check_shape(rows, columns)?;
        let segments = backend.segments(encoding, rows, columns);
        // The weights are not known yet, so the arithmetic must suit any.
        let packing = Packing { encoding, rows, columns, magnitudes: Magnitudes::WIDEST, segments };
        let plain = problem::Matmul::plain(Part::whole(packing), self.rows, self.dtype);
        Ok(problem::Matmul { precision: self.precision, ..plain })
    }

    fn schedule(&self, device: &Device) -> Result<Arc<Schedule<Self::Problem>>> {
        let schedule = Schedule::cheapest(device.backend(), self.problem(device)?)?;
        let packing = schedule.problem.weights.packing;
        let at = schedule.scratch_bytes.next_multiple_of(ALIGNMENT);
        let scratch_bytes = at + device.backend().packed_bytes(&packing);
        let repacking = |product| Box::new(Repacking { device: device.clone(), packing, product, at }) as _;
        Ok(Arc::new(schedule.wrapped(scratch_bytes, repacking)))
    }
}

/// A product whose operands name plain floats.
struct Repacking {
    device: Device,
    packing: Packing,
    product: Box<dyn Launch<problem::Matmul>>,
    /// The offset of the prepared weights in the scratch. What lies before is the product's own.
    at: usize,
}

impl Repacking {
    /// # Safety
    /// `floats` and `packed` are the host's addresses of the weights and of room for their layout, which is this call's alone.
    unsafe fn pack_on_host(&self, floats: usize, packed: usize) -> Result<()> {
        let (backend, Packing { encoding, rows, columns, .. }) = (self.device.backend(), self.packing);
        let (given, bytes) = (encoding.stored_bytes(rows, columns), backend.packed_bytes(&self.packing));
        // SAFETY: the caller's conditions.
        let (floats, packed) = unsafe {
            (
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance::<u8>(floats), given),
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut::<u8>(packed), bytes),
            )
        };
        let matrix = [Matrix::new(encoding, rows, columns, [floats, &[], &[]].map(Into::into))?];
        packed.fill(0);
        backend.pack(&self.packing, &Joined::new(&matrix)?, packed);
        Ok(())
    }
}

impl Launch<problem::Matmul> for Repacking {
    unsafe fn run(&self, operands: &MatmulOperands, context: Context) -> Result<()> {
        let (Packing { encoding, rows, columns, .. }, packed) = (self.packing, context.scratch + self.at);
        let addresses = [operands.weights, 0, 0];
        let floats = Placed { encoding, shape: [rows, columns], addresses, global: Global::None };
        // SAFETY: the call has checked the floats, and the scratch has room for their layout. A device without a converter
        // is the host, since the plan was made.
        unsafe {
            match self.device.backend().converter() {
                Some(converter) => converter.enqueue_prepare(&self.packing, &floats, packed, context)?,
                None => self.pack_on_host(operands.weights, packed)?,
            }
            self.product.run(&MatmulOperands { weights: packed, ..*operands }, context)
        }
    }
}

impl Plan<DenseMatmul> {
    /// Writes the product of `x` `[M, K]` and the contiguous `weights` `[N, K]` to `y` `[M, N]`.
    pub fn call<'a>(&'a self, x: View<'a>, weights: View<'a>, y: ViewMut<'a>) -> Call<'a, DenseMatmul> {
        self.call_with(|binder| {
            let weights = binder.bind(weights.0, "matmul: the weights")?;
            expect("matmul", "the weights", &weights, self.operation.weights, self.operation.shape)?;
            ensure!(weights.layout.is_contiguous(), Shape, "matmul: the weights must be contiguous");
            let (x, y) = (binder.bind(x.0, "matmul: x")?, binder.bind(y.0, "matmul: y")?);
            Ok(MatmulOperands::new(weights.address, x, y))
        })
    }
}

impl<'a> Call<'a, DenseMatmul> {
    /// Adds `bias` `[N]`, of any float type, to each row before it is rounded.
    pub fn bias(self, bias: View<'a>) -> Self {
        self.amend(|operands, binder| {
            binder.bind(bias.0, "matmul: bias").map(|bias| operands.bias = Some(bias))
        })
    }
}
