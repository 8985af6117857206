//! What a device's attention plans are looked up by.

use flatmul::{Attention, DType, Mask, Precision};

use crate::cache::{Codes, Kind};

/// All that a plan depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub dtype: DType,
    /// The heads of queries and of keys, and the sizes of keys and of values.
    pub heads: [usize; 4],
    /// Of the batch, the queries and the keys.
    pub bounds: [usize; 3],
    pub mask: Mask,
    /// The bound of packed queries.
    pub tokens: Option<usize>,
    pub cache: Kind,
    pub window: Option<usize>,
    pub cap_bits: Option<u32>,
    pub precision: Option<Precision>,
}

impl Key {
    pub fn operation(self) -> Attention {
        let ([heads, kv_heads, size, value_size], [batch, queries, keys]) = (self.heads, self.bounds);
        let plain = Attention::new(self.dtype, heads, kv_heads, size).value_size(value_size).mask(self.mask);
        let operation =
            plain.cache_layout(self.cache.layout).max_batch(batch).max_queries(queries).max_keys(keys);
        let operation = match self.cache.codes {
            Codes::Floats => operation,
            Codes::Affine(format) => operation.cache_format(format),
            Codes::Fp8 => operation.fp8_cache(),
        };
        let operation = self.tokens.into_iter().fold(operation, Attention::packed);
        let operation = self.window.into_iter().fold(operation, Attention::window);
        let operation = self.cap_bits.map(f32::from_bits).into_iter().fold(operation, Attention::soft_cap);
        self.precision.into_iter().fold(operation, Attention::precision)
    }
}
