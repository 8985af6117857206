//! Random numbers by address: each is a function of a key and an index, so none depends on which were drawn.

/// One sequence of random numbers. Number `i` is SplitMix64's output `i` from the key.
#[derive(Clone, Copy, Debug)]
pub struct Noise(u64);

impl Noise {
    pub fn new(seed: u64) -> Self {
        Self(seed).branch(0)
    }

    /// An unrelated sequence for each `index`.
    pub fn branch(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    #[inline]
    pub fn bits(self, index: u64) -> u64 {
        let state = self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        state ^ state >> 31
    }

    /// Uniform, strictly between 0 and 1.
    #[inline]
    pub fn uniform(self, index: u64) -> f64 {
        ((self.bits(index) >> 12) as i64 as f64 + 0.5) / (1u64 << 52) as f64
    }
}
