//! The row-wise operations between a transformer's products. Each works in f32 and rounds once.

use std::fmt;

use super::cache::index_shape;
use super::{Cache, Planes, Problem, Sequences, Sizes, check_bound, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel};
use crate::{Activation, DType, Encoding, Format, Operand, Pairing, Result, ensure};

/// The most elements that `top_k` picks. Each takes a pass over the row.
const MAX_TOP: usize = 256;

/// All the layer operations, for activations of one type and any shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layers {
    pub dtype: DType,
}

/// One layer operation. Arrays have the problem's type unless another is given.
#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call does not allocate")]
pub enum LayerOperands {
    /// `y = x / sqrt(mean(x²) + epsilon) * weight`, over `[M, C]`. `weight` is `[C]`, of any float type.
    RmsNorm {
        x: Operand,
        weight: Operand,
        epsilon: f32,
        y: Operand,
    },
    /// The same norm in place, over each head of `x` `[M, H, D]`. `weight` is `[H, D]`, of any float type.
    HeadNorm {
        x: Operand,
        weight: Operand,
        epsilon: f32,
    },
    /// Rotates the first `R` elements of each head of `x` `[M, H, D]` in place: `(a, b)` becomes
    /// `(a cos - b sin, b cos + a sin)`. `table` is f32 `[P, R]`, a row being `R/2` cosines and then `R/2` sines.
    /// A value of u32 `positions` `[M]` that is not below `P` makes those `R` elements zero and sets
    /// [`crate::backend::BAD_INDEX`].
    Rope {
        x: Operand,
        positions: Operand,
        table: Operand,
        pairing: Pairing,
    },
    /// `y = activation(gate) * up`, over `[M, C]`.
    Gate {
        gate: Operand,
        up: Operand,
        activation: Activation,
        y: Operand,
    },
    /// `y += x`, over `[M, C]`.
    Add {
        x: Operand,
        y: Operand,
    },
    /// `y = x`, for equal shapes, with any strides and any two float types.
    Copy {
        x: Operand,
        y: Operand,
    },
    /// `y` is `x` `[M, C]` quantized to `format` and dequantized. `global_scale` is one f32.
    Requantize {
        x: Operand,
        format: Format,
        global_scale: Option<Operand>,
        y: Operand,
    },
    /// For each row of `x` `[M, C]`, of any float type: the first of its largest elements to u32 or i32
    /// `indices` `[M]`, and that element's natural-log softmax to f32 `log_probabilities` `[M]`.
    Argmax {
        x: Operand,
        indices: Operand,
        log_probabilities: Operand,
    },
    /// For each row of `x` `[M, C]`, of any float type: its T largest elements, largest first, to u32 or i32
    /// `indices` `[M, T]`, and their softmax, over the row or over themselves, to f32 `probabilities` `[M, T]`.
    TopK {
        x: Operand,
        renormalize: bool,
        indices: Operand,
        probabilities: Operand,
    },
    /// `y` `[M, C]` is the sum over T, in order, of `x` `[M, T, C]` times f32 `weights` `[M, T]`.
    WeightedSum {
        x: Operand,
        weights: Operand,
        y: Operand,
    },
    Append(AppendOperands),
}

/// Stores each sequence's rows of `x` `[B, H, T, D]` as its last keys.
#[derive(Clone, Copy, Debug)]
pub struct AppendOperands {
    pub x: Operand,
    pub cache: Cache,
    pub planes: Planes,
    pub sequences: Sequences,
}

// SAFETY: `check` holds each operand's type and shape against the operation.
unsafe impl Problem for Layers {
    type Operands = LayerOperands;
    type Edges = ();

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.layer_kernels()
    }

    fn validate(&self) -> Result<()> {
        check_float("layers", "activations", self.dtype)
    }

    fn check(&self, operands: &LayerOperands) -> Result<Option<Sizes>> {
        let dtype = self.dtype;
        let output = match operands {
            LayerOperands::RmsNorm { x, weight, epsilon, y } => {
                let [m, columns] = shape_of("rms_norm", "x", x, dtype)?;
                check_float("rms_norm", "weight", weight.dtype)?;
                expect("rms_norm", "weight", weight, weight.dtype, [columns])?;
                expect("rms_norm", "y", y, dtype, [m, columns])?;
                ensure!(*epsilon >= 0.0 && epsilon.is_finite(), Argument, "rms_norm: epsilon is {epsilon}");
                y
            }
            LayerOperands::HeadNorm { x, weight, epsilon } => {
                let [_, heads, size] = shape_of("head_norm", "x", x, dtype)?;
                check_bound("head_norm", "elements in a row", heads * size)?;
                check_float("head_norm", "weight", weight.dtype)?;
                expect("head_norm", "weight", weight, weight.dtype, [heads, size])?;
                ensure!(*epsilon >= 0.0 && epsilon.is_finite(), Argument, "head_norm: epsilon is {epsilon}");
                x
            }
            LayerOperands::Rope { x, positions, table, .. } => {
                let [m, heads, size] = shape_of("rope", "x", x, dtype)?;
                check_bound("rope", "elements in a row", heads * size)?;
                expect("rope", "positions", positions, DType::U32, [m])?;
                let [_, rotated] = shape_of("rope", "table", table, DType::F32)?;
                ensure!(
                    rotated > 0 && rotated.is_multiple_of(2) && rotated <= size,
                    Shape,
                    "rope: a table row must have an even length from 2 to the head size {size}, not {rotated}"
                );
                x
            }
            LayerOperands::Gate { gate, up, y, .. } => {
                let shape = shape_of::<2>("gate", "gate", gate, dtype)?;
                expect("gate", "up", up, dtype, shape)?;
                expect("gate", "y", y, dtype, shape)?;
                y
            }
            LayerOperands::Add { x, y } => {
                expect("add", "y", y, dtype, shape_of::<2>("add", "x", x, dtype)?)?;
                y
            }
            LayerOperands::Copy { x, y } => {
                check_float("copy", "x", x.dtype)?;
                check_float("copy", "y", y.dtype)?;
                let (from, to) = (x.layout.shape(), y.layout.shape());
                ensure!(from == to, Shape, "copy: x is {from:?} and y is {to:?}");
                from.iter().try_for_each(|&size| check_bound("copy", "elements along an axis", size))?;
                y
            }
            LayerOperands::Requantize { x, format, global_scale, y } => {
                let (shape @ [_, columns], encoding) =
                    (shape_of("requantize", "x", x, dtype)?, Encoding::new(*format, dtype));
                ensure!(
                    encoding.can_requantize(),
                    Unsupported,
                    "requantize: it takes mxfp4, mxfp8, mxfp8_e5m2 and nvfp4, not {format}"
                );
                let group = encoding.group;
                ensure!(
                    columns.is_multiple_of(group),
                    Shape,
                    "requantize: a row of {columns} is not whole groups of {group}"
                );
                if let Some(scale) = global_scale {
                    ensure!(encoding.has_global(), Argument, "requantize: {format} has no global scale");
                    ensure!(
                        scale.dtype == DType::F32,
                        DType,
                        "requantize: the global scale must be f32, not {}",
                        scale.dtype
                    );
                    let count = scale.layout.count();
                    ensure!(count == 1, Shape, "requantize: the global scale is one number, not {count}");
                }
                expect("requantize", "y", y, dtype, shape)?;
                y
            }
            LayerOperands::Argmax { x, indices, log_probabilities } => {
                check_float("argmax", "x", x.dtype)?;
                let [m, columns] = shape_of("argmax", "x", x, x.dtype)?;
                ensure!(columns > 0, Shape, "argmax: a row cannot have 0 elements");
                index_shape::<1>("argmax", "the indices", indices)?;
                expect("argmax", "the indices", indices, indices.dtype, [m])?;
                expect("argmax", "the log-probabilities", log_probabilities, DType::F32, [m])?;
                indices
            }
            LayerOperands::TopK { x, indices, probabilities, .. } => {
                check_float("top_k", "x", x.dtype)?;
                let [m, columns] = shape_of("top_k", "x", x, x.dtype)?;
                let [_, top] = index_shape("top_k", "the indices", indices)?;
                ensure!(top <= columns, Shape, "top_k: a row of {columns} has no {top} largest elements");
                ensure!(top <= MAX_TOP, Shape, "top_k: {top} elements are more than the limit of {MAX_TOP}");
                expect("top_k", "the indices", indices, indices.dtype, [m, top])?;
                expect("top_k", "the probabilities", probabilities, DType::F32, [m, top])?;
                indices
            }
            LayerOperands::WeightedSum { x, weights, y } => {
                let [m, terms, columns] = shape_of("weighted_sum", "x", x, dtype)?;
                ensure!(terms > 0, Shape, "weighted_sum: a sum cannot have 0 terms");
                expect("weighted_sum", "the weights", weights, DType::F32, [m, terms])?;
                expect("weighted_sum", "y", y, dtype, [m, columns])?;
                y
            }
            LayerOperands::Append(AppendOperands { x, cache, planes, sequences }) => {
                let [batch, heads, rows, width] = shape_of("append", "x", x, dtype)?;
                cache.validate("append", width)?;
                sequences.check("append", cache.layout, batch)?;
                cache.check(("append", "the cache"), planes, sequences, dtype, [batch, heads, width])?;
                let capacity = sequences.capacity(planes);
                ensure!(
                    rows <= capacity || sequences.query_counts.is_some(),
                    Shape,
                    "append: {rows} rows do not fit a cache for {capacity}"
                );
                x
            }
        };
        Ok((output.layout.count() > 0).then_some([1; 3]))
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer operations in {}", self.dtype)
    }
}
