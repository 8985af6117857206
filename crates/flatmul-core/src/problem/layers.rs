//! The row-wise operations between a transformer's products. Each works in f32 and rounds once.

use std::fmt;

use super::cache::index_shape;
use super::{AppendOperands, Problem, Sizes, check_float, expect, shape_of};
use crate::backend::{Backend, Kernel};
use crate::rowwise::{Function, FunctionOperands};
use crate::{DType, Encoding, Format, Operand, Result, ensure};

/// The most elements that `top_k` picks. Each takes a pass over the row.
const MAX_TOP: usize = 256;

/// Some layer operations, for activations of one type and any shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layers {
    pub dtype: DType,
    /// The operations that are written once, with `#[flatmul::kernel]`.
    pub functions: &'static [&'static Function],
    /// Whether it also has those that each back end writes by hand, because they follow its layout or its threads.
    pub by_hand: bool,
}

/// One layer operation. Arrays have the problem's type unless another is given.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "a call may not allocate, so nothing can be boxed")]
pub enum LayerOperands {
    Function(FunctionOperands),
    Requantize(RequantizeOperands),
    Argmax(ArgmaxOperands),
    TopK(TopKOperands),
    Append(AppendOperands),
}

/// `y` is `x` `[M, C]` quantized to `format` and dequantized.
#[derive(Clone, Copy, Debug)]
pub struct RequantizeOperands {
    pub x: Operand,
    pub format: Format,
    /// One f32.
    pub global_scale: Option<Operand>,
    pub y: Operand,
}

/// Finds the first of the largest elements in each row of `x` `[M, C]`, of any float type.
#[derive(Clone, Copy, Debug)]
pub struct ArgmaxOperands {
    pub x: Operand,
    /// u32 or i32 `[M]`.
    pub indices: Operand,
    /// f32 `[M]`: the element's natural-log softmax.
    pub log_probabilities: Operand,
}

/// Finds the T largest elements in each row of `x` `[M, C]`, of any float type, the largest first.
#[derive(Clone, Copy, Debug)]
pub struct TopKOperands {
    pub x: Operand,
    /// Whether the softmax is over those elements alone, or over the row.
    pub renormalize: bool,
    /// u32 or i32 `[M, T]`.
    pub indices: Operand,
    /// f32 `[M, T]`: their softmax.
    pub probabilities: Operand,
}

// SAFETY: `check` holds each operand's type and shape against the operation.
unsafe impl Problem for Layers {
    type Operands = LayerOperands;
    type Edges = ();

    fn kernels(backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        backend.layer_kernels()
    }

    fn validate(&self) -> Result<()> {
        check_float("layers", "activations", self.dtype)?;
        self.functions.iter().try_for_each(|function| function.validate())
    }

    fn check(&self, operands: &LayerOperands) -> Result<Option<Sizes>> {
        let dtype = self.dtype;
        let output = match operands {
            LayerOperands::Function(operands) => {
                let geometry = operands.check(self.functions[operands.function], dtype)?;
                return Ok((geometry.rows() * geometry.width > 0).then_some([1; 3]));
            }
            LayerOperands::Requantize(RequantizeOperands { x, format, global_scale, y }) => {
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
            LayerOperands::Argmax(ArgmaxOperands { x, indices, log_probabilities }) => {
                check_float("argmax", "x", x.dtype)?;
                let [m, columns] = shape_of("argmax", "x", x, x.dtype)?;
                ensure!(columns > 0, Shape, "argmax: a row cannot have 0 elements");
                index_shape::<1>("argmax", "the indices", indices)?;
                expect("argmax", "the indices", indices, indices.dtype, [m])?;
                expect("argmax", "the log-probabilities", log_probabilities, DType::F32, [m])?;
                indices
            }
            LayerOperands::TopK(TopKOperands { x, indices, probabilities, .. }) => {
                check_float("top_k", "x", x.dtype)?;
                let [m, columns] = shape_of("top_k", "x", x, x.dtype)?;
                let [_, top] = index_shape("top_k", "the indices", indices)?;
                ensure!(top <= columns, Shape, "top_k: a row of {columns} has no {top} largest elements");
                ensure!(top <= MAX_TOP, Shape, "top_k: {top} elements are more than the limit of {MAX_TOP}");
                expect("top_k", "the indices", indices, indices.dtype, [m, top])?;
                expect("top_k", "the probabilities", probabilities, DType::F32, [m, top])?;
                indices
            }
            LayerOperands::Append(operands) => {
                operands.check(dtype)?;
                &operands.x
            }
        };
        Ok((output.layout.count() > 0).then_some([1; 3]))
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.functions {
            [function] => write!(f, "the kernel {} in {}", function.name, self.dtype),
            _ => write!(f, "layer operations in {}", self.dtype),
        }
    }
}
