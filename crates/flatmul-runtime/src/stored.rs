//! Weights as checkpoints store them, and the quantizer.

use std::borrow::Cow;
use std::fmt;

use flatmul_core::format::{Code, Offset};
use flatmul_core::{DType, Encoding, Format, Matrix, Result, ensure, error};

use crate::View;

/// A matrix of N rows and K columns in its stored layout, which is MLX's. Groups run along K.
///
/// It borrows contiguous host views, whatever their alignment, and copies other views.
#[derive(Clone, PartialEq, Eq)]
pub struct Stored<'a>(pub(crate) Matrix<'a>);

fn matrix_shape(name: &str, view: &View<'_>) -> Result<[usize; 2]> {
    view.shape()
        .try_into()
        .map_err(|_| error!(Shape, "{name} must have 2 axes, not shape {:?}", view.shape()))
}

/// Quantizes `[N, K]` floats on the host. The codes, scales and biases are bit for bit those of MLX's CPU
/// back end, and the scales take the type of `weights`. A dense format converts the type.
pub fn quantize(weights: View<'_>, format: Format) -> Result<Stored<'static>> {
    let [rows, columns] = matrix_shape("weights", &weights)?;
    Encoding::new(format, weights.dtype()).check_shape(rows, columns)?;
    Stored::dense(weights)?.0.quantize(format).map(Stored)
}

impl<'a> Stored<'a> {
    /// `[N, K]` floats.
    pub fn dense(weights: View<'a>) -> Result<Self> {
        let [rows, columns] = matrix_shape("weights", &weights)?;
        let encoding = Encoding::new(Format::dense(weights.dtype())?, weights.dtype());
        encoding.check_shape(rows, columns)?;
        Matrix::new(encoding, rows, columns, [weights.bytes()?, Cow::default(), Cow::default()]).map(Self)
    }

    /// Affine weights: u32 `codes` `[N, K * bits / 32]`, and `scales` and `biases` `[N, K / group size]` of one
    /// float type.
    pub fn affine(format: Format, codes: View<'a>, scales: View<'a>, biases: View<'a>) -> Result<Self> {
        let (dtype, encoding) = (scales.dtype(), Encoding::new(format, scales.dtype()));
        ensure!(encoding.offset == Offset::Bias, Argument, "{format} is not an affine format");
        ensure!(codes.dtype() == DType::U32, DType, "{format}: codes must be u32, not {}", codes.dtype());
        ensure!(
            dtype.is_float() && biases.dtype() == dtype,
            DType,
            "{format}: scales and biases must have one float type, not {dtype} and {}",
            biases.dtype()
        );
        let ([rows, words], shape) = (matrix_shape("codes", &codes)?, matrix_shape("scales", &scales)?);
        ensure!(
            biases.shape() == shape,
            Shape,
            "{format}: scales are {shape:?} and biases are {:?}",
            biases.shape()
        );
        ensure!(rows == shape[0], Shape, "{format}: codes have {rows} rows and scales have {}", shape[0]);
        let columns = shape[1].saturating_mul(encoding.group);
        encoding.check_shape(rows, columns)?;
        let wanted = columns * encoding.bits() / 32;
        ensure!(
            words == wanted,
            Shape,
            "{format}: {} scales a row mean K = {columns} and {wanted} words of codes a row, not {words}",
            shape[1]
        );
        Matrix::new(encoding, rows, columns, [codes.bytes()?, scales.bytes()?, biases.bytes()?]).map(Self)
    }

    /// The format.
    pub fn format(&self) -> Format {
        self.0.encoding().format()
    }

    /// N, the number of outputs.
    pub fn rows(&self) -> usize {
        self.0.rows()
    }

    /// K, the number of inputs.
    pub fn columns(&self) -> usize {
        self.0.columns()
    }

    fn plane(&self, plane: usize, dtype: DType) -> Option<View<'_>> {
        let width = self.0.encoding().row_bytes(self.columns())[plane] / dtype.size();
        View::from_bytes(self.0.planes()[plane], dtype, &[self.rows(), width]).ok().filter(|_| width > 0)
    }

    /// The packed codes, or the floats of a dense format.
    pub fn codes(&self) -> View<'_> {
        let dtype = if let Code::Float(dtype) = self.0.encoding().code { dtype } else { DType::U32 };
        self.plane(0, dtype).expect("a matrix has at least one column of codes")
    }

    /// The scales, if the format has any.
    pub fn scales(&self) -> Option<View<'_>> {
        self.plane(1, self.0.encoding().dtype())
    }

    /// The groups' biases, if the format has any.
    pub fn biases(&self) -> Option<View<'_>> {
        self.plane(2, self.0.encoding().dtype())
    }

    /// The dense matrix, in the type of the scales, bit for bit as MLX's CPU back end computes it.
    pub fn dequantize(&self) -> Result<Stored<'static>> {
        self.0.dequantize().map(Stored)
    }
}

impl fmt::Debug for Stored<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} rows of {}, {})", self.rows(), self.columns(), self.0.encoding())
    }
}
