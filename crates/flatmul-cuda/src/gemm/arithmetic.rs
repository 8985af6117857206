//! How a product is computed. This follows from the weights, the type of x and the precision, never from the rows.

use flatmul_core::dtype::narrow;
use flatmul_core::format::{Code, Offset, Scale, Small};
use flatmul_core::packing::Magnitudes;
use flatmul_core::problem::Matmul;
use flatmul_core::{DType, Encoding, Precision, declare};

declare! {
    /// How a pair of weights becomes a pair of 16-bit operands.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Form {
        /// Dense weights of the operands' type.
        StoredAsIs,
        /// A masked code is read as a subnormal, and one multiply-add makes the weight.
        Subnormal,
        /// The same in bf16 for integers and small floats, with a scale that is rounded unless it is a byte.
        Unbiased,
        /// One multiply-add takes a code from a central code, and another has a rounded scale and that code's weight.
        /// A zero point is such a code, whose weight is zero.
        Centred,
        /// The same for zero points and scales of 16 bits, with no step through f32 if they have the operands' type.
        Pointed,
        /// A code is set into the mantissa of 1024, which one more multiply-add removes.
        Offset,
        /// Any weights: computed in f32, then rounded.
        ThroughF32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// The type in which x and the weights are multiplied.
    pub operand: DType,
    pub form: Form,
    /// Weights are decoded in units of two to this power, and sums are multiplied by it at the end.
    pub unit: i32,
}

declare! {
    /// Weights are decoded in units of a power of two.
    pub struct Unit {
        size: f32,
        inverse: f32,
        /// In f16: 512 times the inverse, and the inverse.
        halves: u32,
    }
}

impl Unit {
    pub fn new(power: i32) -> Self {
        let (inverse, mut halves) = (2f32.powi(-power), [0; 4]);
        narrow(DType::F16, &[512.0 * inverse, inverse], &mut halves);
        Self { size: 2f32.powi(power), inverse, halves: u32::from_le_bytes(halves) }
    }
}

/// The least unit in which f16 holds the scales of codes that are read as subnormals, if every scale is still a
/// normal number of it. A unit of 1 loses nothing, whatever the scales.
fn f16_subnormal_unit(bits: usize, magnitudes: Magnitudes) -> Option<i32> {
    // As `RAISE` in decode.cuh.
    let raise = match bits as i32 {
        8.. => 0,
        bits @ 5.. => 11 - bits,
        bits => 11 - 2 * bits,
    };
    let unit = (magnitudes.largest_scale + 8 - raise).max(0);
    (unit == 0 || magnitudes.smallest_scale - unit >= -14).then_some(unit)
}

/// A code in the lowest fields of a bf16 is its value over two to this power.
fn bf16_drop(code: Code) -> i32 {
    match code {
        Code::Small(Small::E2M1) => 126,
        Code::Small(Small::E4M3) => 120,
        Code::Small(Small::E5M2) => 112,
        _ => 133,
    }
}

/// Weights this far inside f32's range can be scaled without underflow or overflow.
const SAFE_EXPONENT: i32 = 100;

/// If the largest weight is scaled to the top of f16's range, a group whose scale is this many powers of two
/// below it still has normal values.
const F16_SPREAD: i32 = 26;

impl Arithmetic {
    pub fn of(problem: &Matmul) -> Self {
        let encoding = problem.weights.packing.encoding;
        let magnitudes @ Magnitudes { weights, largest_scale, smallest_scale } =
            problem.weights.packing.magnitudes;
        let ordinary = weights <= SAFE_EXPONENT && smallest_scale >= -SAFE_EXPONENT;
        let operand = if problem.dtype == DType::F16 { DType::F16 } else { DType::BF16 };
        let affine = encoding.scale.filter(|_| encoding.offset == Offset::Bias);
        let (unbiased, has_points) = (encoding.side_planes() == 1, encoding.offset == Offset::Point);
        let scales_have_16_bits = encoding.scale.is_some_and(|scale| scale.size() == 2);
        // Rounding may raise a scale to the next power of two.
        let largest_rounded =
            largest_scale + i32::from(!matches!(encoding.scale, Some(Scale::E8M0 | Scale::E4M3)));
        // With fewer bits, the central code's weight is too large for its rounding to cost little.
        // Where groups run along N, each weight of a pair would need a centre of its own.
        let centres = ordinary
            && (unbiased || has_points || affine.is_some() && encoding.bits() >= 4 && !encoding.across());
        let (operand, form, unit) = match (operand, affine) {
            _ if problem.precision == Precision::Exact => (DType::F32, Form::ThroughF32, 0),
            _ if encoding.code == Code::Float(operand) => (operand, Form::StoredAsIs, 0),
            (DType::BF16, Some(Scale::Float(DType::BF16))) if ordinary && largest_scale <= 1 => {
                (operand, Form::Subnormal, 6)
            }
            (DType::BF16, _)
                if unbiased && ordinary && largest_rounded + bf16_drop(encoding.code) - 8 <= 128 =>
            {
                (operand, Form::Unbiased, 8)
            }
            (DType::BF16, _) if has_points && ordinary && scales_have_16_bits => (operand, Form::Pointed, 6),
            (DType::BF16, _) if centres && !unbiased => (operand, Form::Centred, 0),
            (DType::BF16, _) => (operand, Form::ThroughF32, 0),
            (_, Some(Scale::Float(DType::F16))) if weights <= 15 => {
                match f16_subnormal_unit(encoding.bits(), magnitudes) {
                    Some(unit) => (operand, Form::Subnormal, unit),
                    None => (operand, Form::Offset, 0),
                }
            }
            _ if has_points && encoding.scale == Some(Scale::Float(DType::F16)) && weights <= 15 => {
                (operand, Form::Pointed, 0)
            }
            _ if ordinary && weights - smallest_scale <= F16_SPREAD => {
                (operand, if centres { Form::Centred } else { Form::ThroughF32 }, weights - 15)
            }
            _ => (DType::F32, Form::ThroughF32, 0),
        };
        Self { operand, form, unit }
    }

    /// Whether four lanes share out the work on a slab's scales, in a tile of this many rows of x. It changes no bit.
    ///
    /// With a bias that is much work. Without one, the shuffles cost an H100 3% more than they save at 16 rows, and save 4% at 64.
    pub fn scales_by_quads(&self, encoding: Encoding, tokens: usize) -> bool {
        let pays = match self.form {
            Form::Centred => encoding.offset == Offset::Bias,
            Form::Unbiased => matches!(encoding.code, Code::Table(_)) && tokens > 32,
            _ => false,
        };
        pays && encoding.group == 32 && matches!(encoding.scale, Some(Scale::Nested | Scale::Eighths))
    }
}
