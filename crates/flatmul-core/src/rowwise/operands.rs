//! The arguments of one call of a function, and where its rows lie.

use super::{Array, Elements, Function, MAX_ARRAYS, MAX_SCALARS, Role, Split};
use crate::layout::MAX_RANK;
use crate::{DType, MAX_EXTENT, Operand, Result, ensure};

/// The most axes that count rows: all of an output's but the last.
pub const MAX_AXES: usize = MAX_RANK - 1;

#[derive(Clone, Copy, Debug)]
pub struct FunctionOperands {
    /// The function's place in its problem's list.
    pub function: usize,
    /// One for each of the function's arrays, and then `None`.
    pub arrays: [Option<Operand>; MAX_ARRAYS],
    /// The bits of each scalar.
    pub scalars: [u32; MAX_SCALARS],
}

/// Where the rows of one array lie. Strides count elements, and are 0 along an axis that is broadcast.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// Along [`Geometry::sizes`].
    pub strides: [usize; MAX_AXES],
    /// The count of a table's rows, and their stride.
    pub rows: usize,
    pub row_stride: usize,
    /// The count of elements in a row, and their stride.
    pub length: usize,
    pub step: usize,
}

/// The rows and columns of a call.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The axes that count rows, the innermost first. Those of size 1 come last.
    pub sizes: [usize; MAX_AXES],
    pub width: usize,
    pub arrays: [Placement; MAX_ARRAYS],
}

impl Geometry {
    pub fn rows(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The place of a row along each axis.
    #[inline]
    pub fn position(&self, mut row: usize) -> [usize; MAX_AXES] {
        let mut position = [0; MAX_AXES];
        for (place, size) in position.iter_mut().zip(self.sizes) {
            (*place, row) = if row < size { (row, 0) } else { (row % size, row / size) };
        }
        position
    }
}

impl Placement {
    /// The offset of the row at a [`Geometry::position`].
    #[inline]
    pub fn offset(&self, position: &[usize; MAX_AXES]) -> usize {
        self.strides.iter().zip(position).map(|(stride, place)| stride * place).sum()
    }
}

/// The size and the stride of the axis that is `back` places before the last. One that is lacking has size 1.
fn axis(operand: &Operand, back: usize) -> (usize, usize) {
    let (shape, strides) = (operand.layout.shape(), operand.layout.strides());
    let own = shape.len().checked_sub(back + 1);
    own.map_or((1, 0), |own| (shape[own], if shape[own] == 1 { 0 } else { strides[own] }))
}

fn check_type(array: &Array, found: DType, planned: DType) -> Result<()> {
    let (fits, wanted): (bool, &dyn std::fmt::Display) = match array.elements {
        Elements::Planned => (found == planned, &planned),
        Elements::F32 => (found == DType::F32, &DType::F32),
        Elements::AnyFloat => (found.is_float(), &"f32, f16 or bf16"),
        Elements::Integers => (matches!(found, DType::U32 | DType::I32), &"u32 or i32"),
    };
    ensure!(fits, DType, "{} must be {wanted}, not {found}", array.label);
    Ok(())
}

impl FunctionOperands {
    #[inline]
    pub fn array(&self, index: usize) -> &Operand {
        self.arrays[index].as_ref().expect("a call has an operand for each array")
    }

    /// Refuses operands that do not fit the function, when it is planned for activations of type `dtype`.
    pub fn check(&self, function: &Function, dtype: DType) -> Result<Geometry> {
        for (index, array) in function.arrays.iter().enumerate() {
            check_type(array, self.array(index).dtype, dtype)?;
        }
        self.geometry(function)
    }

    /// Refuses shapes that do not fit the function. The first output gives the rows and the width.
    pub fn geometry(&self, function: &Function) -> Result<Geometry> {
        let (first, output) = function.outputs().next().expect("a function has an output");
        let model = self.array(first);
        let (whole, parts) = (model.layout.shape(), output.split.map_or(1, Split::parts));
        let (leading, length) = (&whole[..whole.len().saturating_sub(1)], axis(model, 0).0);
        ensure!(
            length.is_multiple_of(parts),
            Shape,
            "{} must have rows of even length, not {length}",
            output.label
        );
        // The axes of `leading` that are not of size 1, the innermost first.
        let counting = || (0..leading.len()).rev().filter(|&own| leading[own] != 1);
        let mut geometry =
            Geometry { sizes: [1; MAX_AXES], width: length / parts, arrays: Default::default() };
        geometry.sizes.iter_mut().zip(counting()).for_each(|(size, own)| *size = leading[own]);

        for (index, (array, placement)) in function.arrays.iter().zip(&mut geometry.arrays).enumerate() {
            let (operand, label) = (self.array(index), array.label);
            let (shape, strides) = (operand.layout.shape(), operand.layout.strides());
            let bounded = shape.iter().all(|&size| size <= MAX_EXTENT);
            ensure!(
                bounded,
                Shape,
                "{label} has shape {shape:?}, and an axis has at most {MAX_EXTENT} elements"
            );
            // An index lines up with the output's first axes, and every other array with its last.
            let outer = match array.role {
                Role::Index => shape,
                Role::Input | Role::Output => &shape[..shape.len().saturating_sub(1)],
                Role::Table => {
                    ensure!(shape.len() >= 2, Shape, "{label} must have 2 axes or more, not shape {shape:?}");
                    (placement.rows, placement.row_stride) = axis(operand, 1);
                    &shape[..shape.len() - 2]
                }
            };
            let skipped =
                if array.role == Role::Index { 0 } else { leading.len().saturating_sub(outer.len()) };
            let fits = match array.role {
                Role::Output => outer == leading,
                Role::Input | Role::Table | Role::Index => {
                    outer.len() <= leading.len()
                        && outer.iter().zip(&leading[skipped..]).all(|(&own, &size)| own == size || own == 1)
                }
            };
            ensure!(
                fits,
                Shape,
                "{label} has shape {shape:?}, which does not fit the rows of an output {whole:?}"
            );
            for (stride, place) in placement.strides.iter_mut().zip(counting()) {
                let own =
                    place.checked_sub(skipped).filter(|&own| outer.get(own).is_some_and(|&size| size > 1));
                *stride = own.map_or(0, |own| strides[own]);
            }

            (placement.length, placement.step) =
                if array.role == Role::Index { (1, 0) } else { axis(operand, 0) };
            if let Some(split) = array.split {
                let (found, wanted) = (placement.length, geometry.width * split.parts());
                let broadcasts = found == 1 && split == Split::Whole && array.role != Role::Output;
                ensure!(
                    found == wanted || broadcasts,
                    Shape,
                    "{label} must have rows of {wanted} elements, not shape {shape:?}"
                );
                placement.length = wanted;
            }
        }
        Ok(geometry)
    }
}
