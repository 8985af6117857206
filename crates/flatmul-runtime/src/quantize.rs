//! The quantizers, which run on the host.

use flatmul_core::format::{Arrays, Global};
use flatmul_core::{Encoding, Format, Matrix, Result};

use crate::stored::{check_global, matrix_shape};
use crate::{Stored, View};

fn run(
    weights: View<'_>,
    format: Format,
    quantizer: impl FnOnce(&Matrix<'_>) -> Result<Matrix<'static>>,
) -> Result<Stored<'static>> {
    let [rows, columns] = matrix_shape("weights", &weights)?;
    Encoding::new(format, weights.dtype()).check_shape(rows, columns)?;
    Ok(Stored(Arrays::of(quantizer(&Stored::dense(weights)?.0.matrix())?)))
}

/// Quantizes `[N, K]` floats on the host. In MLX's formats the result is bit for bit that of its CPU back end, and
/// affine scales take the type of `weights`. A dense format converts the type. GGUF's own types are refused.
pub fn quantize(weights: View<'_>, format: Format) -> Result<Stored<'static>> {
    run(weights, format, |matrix| matrix.quantize(format, Global::None))
}

/// [`quantize`] to `nvfp4`, with MLX's global scale: the largest magnitude in `weights`, or a bound on it.
pub fn quantize_with_global_scale(
    weights: View<'_>,
    format: Format,
    largest: f32,
) -> Result<Stored<'static>> {
    check_global(format, largest)?;
    run(weights, format, |matrix| matrix.quantize(format, Global::Largest(largest)))
}

/// Quantizes each group of `[N, K]` floats to `-d`, 0 and `d`, with the least squared error. The result is 2-bit
/// affine, with codes 0, 1 and 2 and a bias of `-d`. Weights that are ternary already are kept exactly.
pub fn quantize_ternary(weights: View<'_>, group_size: usize) -> Result<Stored<'static>> {
    run(weights, Format::affine(2, group_size)?, |matrix| matrix.quantize_ternary(group_size))
}
