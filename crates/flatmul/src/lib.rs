//! Quantized matmul and attention kernels for language-model inference, built for 1 to 64 rows.
//!
//! Open a [`Device`], [`prepare`](Device::prepare) weights once, [`plan`](Device::plan) an operation, and run it:
//!
//! ```
//! use flatmul::{DType, Device, DeviceId, Matmul, View, quantize};
//!
//! let (n, k) = (48, 128);
//! let floats: Vec<f32> = (0..n * k).map(|i| (i as f32).sin()).collect();
//! let stored = quantize(View::from_slice(&floats, &[n, k])?, "affine4-g64".parse()?)?;
//!
//! let device = Device::open(DeviceId::Auto)?;
//! let weights = device.prepare(&stored)?;
//! let plan = device.plan(Matmul::new(&weights, DType::F32).max_rows(8))?;
//!
//! let x: Vec<f32> = (0..8 * k).map(|i| (i as f32).cos()).collect();
//! let input = device.upload(View::from_slice(&x, &[8, k])?)?;
//! let mut output = device.zeros(DType::F32, &[8, n])?;
//! plan.run(input.view(), output.view_mut())?;
//!
//! // A row has the same bits in a batch as alone, here through the one-call form.
//! assert_eq!(output.view().to_vec::<f32>()?[..n], weights.matmul(&x[..k])?);
//! # Ok::<(), flatmul::Error>(())
//! ```
//!
//! The operations are [`Matmul`], [`DenseMatmul`], [`Fused`], [`Attention`], [`Append`], [`DeltaRule`], [`ShortConvolution`],
//! [`Hadamard`], [`Lookup`] and [`Layers`], and [`kernel`] makes row-wise ones of your own, which may be [`Rotated`]. Their
//! operands are strided [`View`]s of slices, of [`Buffer`]s or, with `unsafe`, of memory that the caller allocated.
//!
//! A program that follows these docs keeps working, unless the changelog gives an upgrade step. Results keep their
//! bits for one release, format, dtype and precision: on all CPUs alike, and on a GPU for one device model.

#![deny(missing_docs)]

pub use flatmul_core::backend::ThreadPool;
#[doc(hidden)]
pub use flatmul_core::rowwise as __rowwise;
pub use flatmul_core::{
    Activation, CacheLayout, DType, Element, Error, ErrorKind, Format, Mask, Pairing, Precision, Result,
};
/// Makes a kernel for every device from a function over one row.
///
/// The body is written for one column. It has `f32` and `i32` arithmetic, `let`, `if`, `for` over a range, closures, and
/// sums and maxima over the row. The library supplies the addresses, the element types, the tails and the order of sums,
/// so a row has the same bits in any batch. `docs/kernels.md` lists all that a kernel can do.
///
/// The function then takes the type of the arrays, and returns a [`Kernel`] to plan.
///
/// ```
/// use flatmul::{DType, Device, DeviceId, View, ViewMut};
///
/// #[flatmul::kernel]
/// fn softmax(x: &Row, temperature: f32, y: &mut Row) {
///     let power = ((x - x.maximum()) / temperature).exp();
///     *y = power / power.sum();
/// }
///
/// let plan = Device::open(DeviceId::Cpu)?.plan(softmax(DType::F32))?;
/// let (x, mut y) = ([1f32, 1.0, 5.0, f32::NEG_INFINITY], [0f32; 4]);
/// plan.run((View::from_slice(&x, &[2, 2])?, 0.7, ViewMut::from_slice(&mut y, &[2, 2])?))?;
/// assert_eq!(y, [0.5, 0.5, 1.0, 0.0]);
/// # Ok::<(), flatmul::Error>(())
/// ```
///
/// What a kernel cannot express does not compile. Here, one thread would read what another writes:
///
/// ```compile_fail
/// #[flatmul::kernel]
/// fn shift(y: &mut Row) {
///     *y = y[column() + 1];
/// }
/// ```
pub use flatmul_runtime::kernel;
pub use flatmul_runtime::{
    Append, Attention, Buffer, Call, DeltaRule, DenseMatmul, Device, DeviceBuilder, DeviceId, Fused,
    Hadamard, Heads, Kernel, KernelFunction, Layers, Lookup, Matmul, Operation, Plan, Quantization,
    QuantizedLayer, RawTensor, Recorder, Recording, Rotated, Sequences, ShortConvolution, StateSlots, Status,
    Stored, View, ViewMut, Weights, quantize, quantize_ternary, quantize_with_global_scale,
    quantize_with_search,
};
pub use half::{bf16, f16};
