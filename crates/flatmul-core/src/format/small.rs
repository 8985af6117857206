//! Floats of 4 and 8 bits.

/// Named by the bits of the exponent and of the mantissa. The top bit is the sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Small {
    E2M1,
    /// It has no infinity, and one NaN of each sign.
    E4M3,
    /// The upper byte of an f16.
    E5M2,
}

pub fn power_of_two(exponent: i32) -> f32 {
    match exponent {
        ..-126 => f32::from_bits(1 << (exponent + 149)),
        _ => f32::from_bits(((exponent + 127) as u32) << 23),
    }
}

impl Small {
    pub fn bits(self) -> u32 {
        if self == Self::E2M1 { 4 } else { 8 }
    }

    /// The largest finite value.
    pub fn top(self) -> f32 {
        [6.0, 448.0, 57344.0][self as usize]
    }

    /// The bits of the mantissa, and the exponent of the smallest normal value.
    pub fn shape(self) -> (i32, i32) {
        [(1, 0), (3, -6), (2, -14)][self as usize]
    }

    /// Whether a string of codes has an infinity or a NaN.
    #[inline]
    pub fn any_is_not_finite(self, codes: &[u8]) -> bool {
        self != Self::E2M1 && codes.iter().fold(0, |most, code| most.max(code & 0x7F)) > self.encode(f32::MAX)
    }

    pub fn decode(self, code: u8) -> f32 {
        let ((mantissa, least), sign) = (self.shape(), 1 << (self.bits() - 1));
        let rest = i32::from(code & (sign - 1));
        let raised = (rest >> mantissa).max(1) - 1;
        let magnitude = match (self, rest) {
            (Self::E5M2, 0x7C) => f32::INFINITY,
            (Self::E5M2, 0x7D..) | (Self::E4M3, 0x7F) => f32::NAN,
            _ => (rest - (raised << mantissa)) as f32 * power_of_two(raised + least - mantissa),
        };
        if code & sign == 0 { magnitude } else { -magnitude }
    }

    /// The nearest finite code, and the even one on a tie. As in MLX, only E2M1 drops the sign of a zero. A NaN stays
    /// one, except in E2M1, which has none and gives its largest value.
    pub fn encode(self, value: f32) -> u8 {
        if value.is_nan() && self != Self::E2M1 {
            return 0x7F | u8::from(value.is_sign_negative()) << 7;
        }
        let ((mantissa, least), magnitude) = (self.shape(), value.abs().min(self.top()));
        let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(least);
        let steps = (magnitude * power_of_two(mantissa - exponent)).round_ties_even() as i32;
        let negative = if self == Self::E2M1 { value < 0.0 } else { value.is_sign_negative() };
        (((exponent - least) << mantissa) + steps) as u8 | u8::from(negative) << (self.bits() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::Small::*;

    #[test]
    fn codes_have_their_published_values() {
        assert_eq!(
            [0, 1, 2, 3, 4, 5, 6, 15].map(|code| E2M1.decode(code)),
            [0., 0.5, 1., 1.5, 2., 3., 4., -6.]
        );
        assert_eq!([1, 8, 0x38, 0xFE].map(|code| E4M3.decode(code)), [1. / 512., 1. / 64., 1., -448.]);
        assert!(E4M3.decode(0x7F).is_nan());
        for code in 0..=255 {
            let (ours, half) = (E5M2.decode(code), half::f16::from_bits(u16::from(code) << 8).to_f32());
            assert!(ours.to_bits() == half.to_bits() || ours.is_nan() && half.is_nan(), "{code}");
        }
    }

    #[test]
    fn encoding_is_to_nearest_even_and_saturates() {
        for small in [E2M1, E4M3, E5M2] {
            let last = small.encode(f32::MAX);
            assert_eq!(small.decode(last), small.top());
            for code in 0..last {
                let middle = (small.decode(code) + small.decode(code + 1)) / 2.0;
                let codes = [middle.next_down(), middle, middle.next_up()].map(|value| small.encode(value));
                assert_eq!(codes, [code, code + code % 2, code + 1], "{small:?}");
            }
        }
    }
}
