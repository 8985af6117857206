//! The operations between a transformer's products.

use flatmul_core::problem::{self, LayerOperands};
use flatmul_core::{Activation, DType, Format, Layout, Operand, Pairing, Result, ensure, error};

use crate::plan::sealed::Describe;
use crate::{Call, Device, Operation, Plan, View, ViewMut};

/// RMS norm, rope, gated activation, residual add, argmax, the choosing and mixing of experts, and conversions,
/// for any shape. One plan serves them all.
///
/// Each works row by row in f32 and rounds once, so a row's bits do not depend on the other rows. Except in a
/// copy, the last axis of an operand has stride 1.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Layers(problem::Layers);

impl Layers {
    /// The operations for activations of the float type `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self(problem::Layers { dtype })
    }
}

impl Operation for Layers {}

impl Describe for Layers {
    type Problem = problem::Layers;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.0)
    }
}

impl Plan<Layers> {
    /// `y = x / sqrt(mean(x²) + epsilon) * weight`, for `x` and `y` `[M, C]` and `weight` `[C]` of any float type.
    pub fn rms_norm<'a>(
        &'a self,
        x: View<'a>,
        weight: View<'a>,
        epsilon: f32,
        y: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::RmsNorm {
                x: binder.bind(x.0, "rms_norm: x")?,
                weight: binder.bind(weight.0, "rms_norm: weight")?,
                epsilon,
                y: binder.bind(y.0, "rms_norm: y")?,
            })
        })
    }

    /// [`Self::rms_norm`] of each head of `x` `[M, H, D]`, in place. `weight` is `[H, D]`, so that queries and keys can
    /// share a call; a stride of 0 gives all heads one weight.
    pub fn head_norm<'a>(&'a self, x: ViewMut<'a>, weight: View<'a>, epsilon: f32) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::HeadNorm {
                x: binder.bind(x.0, "head_norm: x")?,
                weight: binder.bind(weight.0, "head_norm: weight")?,
                epsilon,
            })
        })
    }

    /// Rotates the first `R` elements of each head of `x` `[M, H, D]`, in place, to the u32 `positions` `[M]`.
    ///
    /// `table` is f32 `[P, R]`: for each position, `R/2` cosines and then `R/2` sines. A position that is not
    /// below `P` makes those elements zero, and shows in [`Device::take_status`].
    pub fn rope<'a>(
        &'a self,
        x: ViewMut<'a>,
        positions: View<'a>,
        table: View<'a>,
        pairing: Pairing,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::Rope {
                x: binder.bind(x.0, "rope: x")?,
                positions: binder.bind(positions.0, "rope: positions")?,
                table: binder.bind(table.0, "rope: table")?,
                pairing,
            })
        })
    }

    /// `y = activation(gate) * up`, all `[M, C]`.
    pub fn gate<'a>(
        &'a self,
        gate: View<'a>,
        up: View<'a>,
        activation: Activation,
        y: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::Gate {
                gate: binder.bind(gate.0, "gate: gate")?,
                up: binder.bind(up.0, "gate: up")?,
                activation,
                y: binder.bind(y.0, "gate: y")?,
            })
        })
    }

    /// `y += x`, both `[M, C]`.
    pub fn add<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::Add { x: binder.bind(x.0, "add: x")?, y: binder.bind(y.0, "add: y")? })
        })
    }

    /// `y = x`, for equal shapes, with any strides and between any float types.
    pub fn copy<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::Copy { x: binder.bind(x.0, "copy: x")?, y: binder.bind(y.0, "copy: y")? })
        })
    }

    /// Cuts `image` `[C, H, W]` into patches of `[height, width]`, in row-major order, and writes each as a row of
    /// `y` `[patches, C * height * width]`. Pixels past the last whole patch are left out. Like a copy, it takes any
    /// strides and float types. A [`Matmul`](crate::Matmul) of `y`, with a bias, is a patch embedding.
    pub fn patches<'a>(
        &'a self,
        image: View<'a>,
        [height, width]: [usize; 2],
        y: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            let (x, y) = (binder.bind(image.0, "patches: the image")?, binder.bind(y.0, "patches: y")?);
            let &[channels, rows, columns] = x.layout.shape() else {
                return Err(error!(
                    Shape,
                    "patches: the image must have 3 axes, not shape {:?}",
                    x.layout.shape()
                ));
            };
            let fits = (1..=rows).contains(&height) && (1..=columns).contains(&width);
            ensure!(
                fits,
                Shape,
                "patches: a patch of {height} by {width} does not fit an image of {rows} by {columns}"
            );
            let shape = [rows / height, columns / width, channels, height, width];
            let wanted =
                [shape[0].saturating_mul(shape[1]), channels.saturating_mul(height).saturating_mul(width)];
            ensure!(
                y.layout.shape() == wanted,
                Shape,
                "patches: y must have shape {wanted:?}, not {:?}",
                y.layout.shape()
            );
            let ([channel, row, column], [patch, step]) = (x.strides(), y.strides());
            let times = usize::saturating_mul;
            let from =
                Layout::new(&shape, &[times(height, row), times(width, column), channel, row, column])?;
            let to =
                [times(shape[1], patch), patch, times(times(height, width), step), times(width, step), step];
            Ok(LayerOperands::Copy {
                x: Operand { layout: from, ..x },
                y: Operand { layout: Layout::new(&shape, &to)?, ..y },
            })
        })
    }

    /// Quantizes `x` `[M, C]` along its rows and dequantizes it into `y`, with the bits of [`quantize`](crate::quantize)
    /// and [`Stored::dequantize_to`](crate::Stored::dequantize_to). A [`Matmul`](crate::Matmul) of `y` is MLX's `qqmm`.
    ///
    /// `format` is `mxfp4`, `mxfp8`, `mxfp8_e5m2` or `nvfp4`. The last may have MLX's global scale, one f32.
    pub fn requantize<'a>(
        &'a self,
        x: View<'a>,
        format: Format,
        global_scale: Option<View<'a>>,
        y: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::Requantize {
                x: binder.bind(x.0, "requantize: x")?,
                format,
                global_scale: global_scale
                    .map(|scale| binder.bind(scale.0, "requantize: the global scale"))
                    .transpose()?,
                y: binder.bind(y.0, "requantize: y")?,
            })
        })
    }

    /// For each row of `x` `[M, C]`, of any float type, writes the index of the first of its largest elements to
    /// u32 or i32 `indices` `[M]`, and that element's natural-log softmax to f32 `log_probabilities` `[M]`.
    ///
    /// The latter is NaN if the row has a NaN or an infinite maximum. The index is always below C.
    pub fn argmax<'a>(
        &'a self,
        x: View<'a>,
        indices: ViewMut<'a>,
        log_probabilities: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::Argmax {
                x: binder.bind(x.0, "argmax: x")?,
                indices: binder.bind(indices.0, "argmax: the indices")?,
                log_probabilities: binder.bind(log_probabilities.0, "argmax: the log-probabilities")?,
            })
        })
    }

    /// For each row of `x` `[M, C]`, of any float type, writes the indices of its T largest elements to u32 or i32
    /// `indices` `[M, T]`, and their softmax to f32 `probabilities` `[M, T]`. The softmax is over the whole row, or with
    /// `renormalize` over those T. This is how a router picks experts, and T is at most 256.
    ///
    /// The largest comes first, and of equal elements the earlier. NaN counts as the largest, and it or an infinite
    /// maximum makes the probabilities NaN. The indices are always distinct and below C.
    pub fn top_k<'a>(
        &'a self,
        x: View<'a>,
        renormalize: bool,
        indices: ViewMut<'a>,
        probabilities: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::TopK {
                x: binder.bind(x.0, "top_k: x")?,
                renormalize,
                indices: binder.bind(indices.0, "top_k: the indices")?,
                probabilities: binder.bind(probabilities.0, "top_k: the probabilities")?,
            })
        })
    }

    /// `y[m] = Σ weights[m, t] * x[m, t]`, for `x` `[M, T, C]`, f32 `weights` `[M, T]` and `y` `[M, C]`. It joins the
    /// outputs of each token's experts.
    pub fn weighted_sum<'a>(&'a self, x: View<'a>, weights: View<'a>, y: ViewMut<'a>) -> Call<'a, Layers> {
        self.call_with(|binder| {
            Ok(LayerOperands::WeightedSum {
                x: binder.bind(x.0, "weighted_sum: x")?,
                weights: binder.bind(weights.0, "weighted_sum: the weights")?,
                y: binder.bind(y.0, "weighted_sum: y")?,
            })
        })
    }
}
