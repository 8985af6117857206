//! A row-wise function, and then the Hadamard transform of its output.

use std::fmt;

use super::{Hadamard, HadamardOperands, LayerOperands, Layers, Problem, Sizes, shape_of};
use crate::backend::{Backend, Kernel};
use crate::rowwise::{Function, FunctionOperands};
use crate::{Operand, Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rotated {
    /// It has one function, which has one output.
    pub layers: Layers,
    pub block: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct RotatedOperands {
    pub function: FunctionOperands,
    /// f32 `[K]`.
    pub factors: Operand,
    /// `[M, K]`. The function's output has as many elements, and no gaps.
    pub y: Operand,
}

impl Rotated {
    pub fn function(&self) -> &'static Function {
        self.layers.functions[0]
    }

    pub fn hadamard(&self) -> Hadamard {
        Hadamard { dtype: self.layers.dtype, block: self.block, inverse: false }
    }

    /// The operands of the transform, where it is a launch of its own.
    pub fn rotation(
        &self,
        RotatedOperands { function, factors, y }: &RotatedOperands,
    ) -> Result<HadamardOperands> {
        let (index, array) = self.function().outputs().next().expect("a function has an output");
        let (output, shape) = (function.array(index), shape_of::<2>("hadamard", "y", y, self.layers.dtype)?);
        ensure!(
            output.layout.is_contiguous() && output.layout.count() == y.layout.count(),
            Shape,
            "{} must have no gaps, and as many elements as its rotation {shape:?}; it has shape {:?} and strides {:?}",
            array.label,
            output.layout.shape(),
            output.layout.strides()
        );
        let x = Operand { layout: crate::Layout::contiguous(&shape)?, ..*output };
        Ok(HadamardOperands { x, factors: *factors, epsilon: None, y: *y })
    }
}

// SAFETY: `check` holds the operands against both of the problems that this one joins.
unsafe impl Problem for Rotated {
    type Operands = RotatedOperands;
    type Edges = ();

    /// A plan joins the kernels of the two problems, and any [`Backend::rotating`] one.
    fn kernels(_backend: &dyn Backend) -> &[Box<dyn Kernel<Self>>] {
        &[]
    }

    fn validate(&self) -> Result<()> {
        let (name, outputs) = (self.function().name, self.function().outputs().count());
        ensure!(outputs == 1, Unsupported, "a rotated kernel has one output, and {name} has {outputs}");
        self.layers.validate().and_then(|()| self.hadamard().validate())
    }

    fn check(&self, operands: &RotatedOperands) -> Result<Option<Sizes>> {
        self.layers.check(&LayerOperands::Function(operands.function))?;
        self.hadamard().check(&self.rotation(operands)?)
    }
}

impl fmt::Display for Rotated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, rotated in blocks of {}", self.layers, self.block)
    }
}
