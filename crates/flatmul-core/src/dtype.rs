//! Element types, and conversion between the float ones.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use zerocopy::IntoBytes;

use crate::options::named;

/// The type of an operand's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    BF16,
    /// Packed codes, token ids and positions.
    U32,
    /// Raw bytes, and boolean masks.
    U8,
    /// Indices that may be negative.
    I32,
}

named!(DType, "dtype", F32 = "f32", F16 = "f16", BF16 = "bf16", U32 = "u32", U8 = "u8", I32 = "i32");

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 => 1,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

/// The types that activations, scales and dense weights can have.
pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

mod sealed {
    pub trait Sealed: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable {}
}

/// A Rust type that has a [`DType`]. Only flatmul implements this.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 = F32, f16 = F16, bf16 = BF16, u32 = U32, u8 = U8, i32 = I32);

/// The bytes of a slice of elements.
pub fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    values.as_bytes()
}

/// The bytes of a slice of elements, for writing.
pub fn bytes_of_mut<T: Element>(values: &mut [T]) -> &mut [u8] {
    values.as_mut_bytes()
}

/// Reads `out.len()` floats of type `dtype` from bytes of any alignment.
#[inline]
pub fn widen(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    let bytes = &bytes[..out.len() * dtype.size()];
    match dtype {
        DType::F32 => bytes_of_mut(out).copy_from_slice(bytes),
        DType::BF16 => {
            for (value, pair) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(*pair)) << 16);
            }
        }
        DType::F16 => {
            let mut aligned = [f16::ZERO; 64];
            for (values, bytes) in out.chunks_mut(64).zip(bytes.chunks(128)) {
                bytes_of_mut(&mut aligned[..values.len()]).copy_from_slice(bytes);
                aligned[..values.len()].convert_to_f32_slice(values);
            }
        }
        _ => unreachable!("{dtype} is not a float"),
    }
}

/// Rounds floats to `dtype`, to nearest and ties to even, into bytes of any alignment.
#[inline]
pub fn narrow(dtype: DType, values: &[f32], out: &mut [u8]) {
    let out = &mut out[..values.len() * dtype.size()];
    let pairs = |out: &mut [u8], round: fn(f32) -> [u8; 2]| {
        for (pair, &value) in out.as_chunks_mut().0.iter_mut().zip(values) {
            *pair = round(value);
        }
    };
    match dtype {
        DType::F32 => out.copy_from_slice(bytes_of(values)),
        DType::F16 => pairs(out, |value| f16::from_f32(value).to_le_bytes()),
        DType::BF16 => pairs(out, |value| bf16::from_f32(value).to_le_bytes()),
        _ => unreachable!("{dtype} is not a float"),
    }
}

/// The value of type `dtype` nearest to `value`.
#[inline]
pub fn round(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// [`widen`] into a new vector.
pub fn to_floats(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.size()];
    widen(dtype, bytes, &mut values);
    values
}

/// [`narrow`] into a new vector.
pub fn to_bytes(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    narrow(dtype, values, &mut bytes);
    bytes
}
