//! The largest magnitude among little-endian floats, as its bits.
//!
//! Without their signs, floats are ordered as their bits are, with infinity and then NaN above all others.

/// Of f16 or bf16.
pub fn largest_16(bytes: &[u8]) -> u16 {
    bytes.as_chunks().0.iter().fold(0, |most, &x| most.max(u16::from_le_bytes(x) & 0x7FFF))
}

/// Of f32.
pub fn largest_32(bytes: &[u8]) -> u32 {
    bytes.as_chunks().0.iter().fold(0, |most, &x| most.max(u32::from_le_bytes(x) & 0x7FFF_FFFF))
}
