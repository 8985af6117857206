//! The instruction-set layer. Every loop is written once, over vectors of sixteen 32-bit lanes.
//!
//! A value of a [`Simd`] type exists only on a machine that has its instructions, so its methods are safe. They
//! become single instructions only inside [`Simd::enter`], so all that lies between is `#[inline(always)]`.
//!
//! Every set gives the same bits for every operation, so a result does not depend on the processor. Only the sign and
//! the payload of a NaN may differ.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod fma;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
pub mod product;

use flatmul_core::DType;

/// Lanes in a vector.
pub const LANES: usize = 16;

/// A vector in memory. Floats are kept as their bits.
pub type Line = [u32; LANES];

/// Bytes in a [`Line`].
pub const LINE: usize = size_of::<Line>();

/// Keeps lines from straddling those of the cache.
#[repr(align(64))]
pub struct Aligned<T>(pub T);

/// The most rows in any register tile.
pub const MAX_ROWS: usize = 12;

/// An instruction set.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Sixteen lanes, which each operation takes as f32 or as 32-bit integers.
    type V: Copy;

    /// As `FLATMUL_CPU_ISA` spells it.
    const NAME: &str;
    /// Vectors side by side in a matmul's register tile: 1 or 2. Attention takes the square of this.
    const WIDTH: usize;
    /// The most rows in a register tile of floats that is [`Self::WIDTH`] vectors wide.
    const FLOAT_ROWS: usize;
    /// The same for integers. It is even.
    const INTEGER_ROWS: usize;
    /// The most rows in a register tile of [`Self::dot_words`], or 0 where that is no faster than two of [`Self::dot`].
    const WORD_ROWS: usize = 0;
    /// For codes of up to this many bits, [`Self::dot`] keeps sums that need [`Self::widen_sums`].
    const NARROW_BITS: usize = 0;
    /// Whether [`Self::dot`] takes codes of eight bits. If not, [`Self::WORD_ROWS`] is at least [`Self::INTEGER_ROWS`].
    const DOTS_WHOLE_BYTES: bool = true;
    /// Whether some machines with this set have [`Self::dot_pairs`]. Its [`Self::WIDTH`] is then 1.
    const MAY_PAIR: bool = false;
    /// Whether [`each_step`] unrolls.
    const UNROLLS_STEPS: bool = true;

    /// Runs `work` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat_bits(self, bits: u32) -> Self::V;
    fn load(self, line: &Line) -> Self::V;
    fn store(self, v: Self::V) -> Line;
    /// Zero-extends 16-bit values.
    fn load_halves(self, bytes: &[u8; 32]) -> Self::V;
    /// Lanes that are below 2^16, as 16-bit values.
    fn store_halves(self, v: Self::V) -> [u8; 32];
    fn load_f16(self, bytes: &[u8; 32]) -> Self::V;
    fn store_f16(self, v: Self::V) -> [u8; 32];
    /// The lowest byte of each lane, four to a word.
    fn store_bytes(self, v: Self::V) -> [u32; 4];

    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `a` where it is larger, and otherwise `b`. So a NaN in `b` is passed on.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The sum of the lanes. Each is joined with the one 8 further on, then 4, 2 and 1.
    fn sum(self, v: Self::V) -> f32;
    /// The largest lane, by [`Self::max`] in the order of [`Self::sum`].
    fn largest(self, v: Self::V) -> f32;
    /// Floats to the nearest integers, ties to even. Unspecified out of range.
    fn to_integers(self, v: Self::V) -> Self::V;
    fn to_floats(self, v: Self::V) -> Self::V;

    fn add_integers(self, a: Self::V, b: Self::V) -> Self::V;
    fn max_integers(self, a: Self::V, b: Self::V) -> Self::V;
    fn sum_integers(self, v: Self::V) -> i32;
    fn largest_integer(self, v: Self::V) -> i32;
    /// `yes` where the signed integer `a` is less than `b`, and `no` elsewhere.
    fn select_less(self, a: Self::V, b: Self::V, yes: Self::V, no: Self::V) -> Self::V;
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor(self, a: Self::V, b: Self::V) -> Self::V;
    fn shift_left(self, v: Self::V, bits: u32) -> Self::V;
    /// Shifts zeros in.
    fn shift_right(self, v: Self::V, bits: u32) -> Self::V;
    /// `a0 b0 a1 b1 .. a15 b15`.
    fn zip(self, a: Self::V, b: Self::V) -> [Self::V; 2];
    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn look_up(self, table: [u8; 16], v: Self::V) -> Self::V;

    /// Adds to each lane the products of its four unsigned bytes of `codes`, each below `2^BITS`, with the four
    /// signed bytes of `x`.
    fn dot<const BITS: usize>(self, sums: Self::V, codes: Self::V, x: u32) -> Self::V;

    /// [`Self::dot`] in place, for the [`Self::WIDTH`] vectors of one row of a register tile.
    #[inline(always)]
    fn dot_row<const BITS: usize>(self, sums: &mut [Self::V; 2], codes: &[Self::V; 2], x: u32) {
        unroll!(v < Self::WIDTH, of 2, { sums[v] = self.dot::<BITS>(sums[v], codes[v], x) });
    }

    /// Makes 32-bit sums of the narrow ones of up to eight calls of [`Self::dot`].
    #[inline(always)]
    fn widen_sums(self, sums: Self::V) -> Self::V {
        sums
    }

    /// Zero-extends bytes. Compilers find the instruction, but a set that names it compiles faster.
    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::V {
        let mut line = [0; LANES];
        for (lane, &byte) in line.iter_mut().zip(bytes) {
            *lane = byte.into();
        }
        self.load(&line)
    }

    /// Zero-extends sixteen codes of four bits, each byte's lower one first.
    #[inline(always)]
    fn load_nibbles(self, bytes: &[u8; LANES / 2]) -> Self::V {
        self.load_bytes(&std::array::from_fn(|i| bytes[i / 2] >> (i % 2 * 4) & 15))
    }

    /// The lowest byte of each lane, which is below `2^BITS`, as a float.
    #[inline(always)]
    fn float_of_byte<const BITS: usize>(self, v: Self::V) -> Self::V {
        self.to_floats(self.and(v, self.splat_bits(0xFF)))
    }

    /// The larger of `magnitude` and that of `v`. A NaN may be passed over.
    #[inline(always)]
    fn max_magnitude(self, magnitude: Self::V, v: Self::V) -> Self::V {
        self.max_integers(magnitude, math::abs(self, v))
    }

    /// The lowest byte of each of 32 lanes, and then the second byte of each.
    #[inline(always)]
    fn byte_planes(self, a: Self::V, b: Self::V) -> Self::V {
        let (c, d) = (self.shift_right(a, 8), self.shift_right(b, 8));
        let mut line = [0; LANES];
        line.copy_from_slice(
            [self.store_bytes(a), self.store_bytes(b), self.store_bytes(c), self.store_bytes(d)]
                .as_flattened(),
        );
        self.load(&line)
    }

    /// Gives line `i` of `to` word `i` of every row.
    #[inline(always)]
    fn transpose_rows(self, rows: &[&[u8; LINE]; LANES], to: &mut [Line; LANES]) {
        let mut square = [self.zero(); LANES];
        unroll!(pair < 8, of 8, {
            unroll!(i < 2, of 2, {
                square[2 * pair + i] = math::load_floats(self, DType::F32, rows[2 * pair + i], 0);
            });
        });
        for (to, v) in to.iter_mut().zip(math::transpose(self, square)) {
            *to = self.store(v);
        }
    }

    /// Adds to each lane of a register tile's row the products of its two signed halves with those of `x`.
    fn dot_words(self, _sums: &mut [Self::V; 2], _codes: &[Self::V; 2], _x: u32) {
        unreachable!("{} has no products of words", Self::NAME)
    }

    /// The lower half of each even one of 32 lanes, and then of each odd one. Only with [`Self::WORD_ROWS`].
    fn word_planes(self, _a: Self::V, _b: Self::V) -> Self::V {
        unreachable!("{} has no products of words", Self::NAME)
    }

    /// Whether this machine has [`Self::dot_pairs`].
    #[inline(always)]
    fn pairs_rows(self) -> bool {
        false
    }

    /// [`Self::dot`] for two steps and two rows at once. `codes` is the [`Self::zip`] of the steps, `sums` that of the
    /// rows' sums, and `x` has both steps of each row.
    fn dot_pairs(self, _sums: [Self::V; 2], _codes: [Self::V; 2], _x: [&[u32; 2]; 2]) -> [Self::V; 2] {
        unreachable!("{} has no products of pairs of rows", Self::NAME)
    }

    /// Undoes [`Self::zip`], which returns 32 lanes to their places when it is applied five times.
    #[inline(always)]
    fn unzip(self, mut pair: [Self::V; 2]) -> [Self::V; 2] {
        for _ in 0..4 {
            pair = self.zip(pair[0], pair[1]);
        }
        pair
    }

    /// Asks for a cache line. The address need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    /// The same for a line that is needed much later, so that it stays out of the first-level cache.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_far(self, address: usize) {
        self.prefetch(address);
    }

    /// The same for a line that will be written, so that other cores give up their copies.
    #[inline(always)]
    fn prefetch_to_write(self, address: usize) {
        self.prefetch(address);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::V {
        self.splat_bits(value.to_bits())
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat_bits(0)
    }
}

/// Prefetches a range of memory at an even rate, so that it arrives while arithmetic goes on.
#[derive(Clone, Copy)]
pub struct Ahead {
    address: usize,
    stride: usize,
}

impl Ahead {
    /// Covers `bytes` bytes at `address`, which need not be valid, in `requests` calls of [`Self::request`].
    #[inline(always)]
    pub fn over(address: usize, bytes: usize, requests: usize) -> Self {
        Self { address, stride: bytes.div_ceil(requests) }
    }

    #[inline(always)]
    pub fn request(&mut self, s: impl Simd) {
        s.prefetch(self.address);
        self.address = self.address.wrapping_add(self.stride);
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn request_far(&mut self, s: impl Simd) {
        s.prefetch_far(self.address);
        self.address = self.address.wrapping_add(self.stride);
    }
}

/// A loop that is unrolled for certain, so that the arrays that it indexes stay in registers. The count is a
/// constant, at most the number after `of`.
macro_rules! unroll {
    ($i:ident < $count:expr, of 2, $body:block) => { unroll!(@ $i, $count, $body, 0 1) };
    ($i:ident < $count:expr, of 4, $body:block) => { unroll!(@ $i, $count, $body, 0 1 2 3) };
    ($i:ident < $count:expr, of 8, $body:block) => { unroll!(@ $i, $count, $body, 0 1 2 3 4 5 6 7) };
    ($i:ident < $count:expr, of 12, $body:block) => { unroll!(@ $i, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11) };
    ($i:ident < $count:expr, of 16, $body:block) => {
        unroll!(@ $i, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $i:ident, $count:expr, $body:block, $($n:literal)*) => {{$(
        if const { $n < $count } {
            let $i: usize = $n;
            $body
        }
    )*}};
}
pub(crate) use unroll;

/// A loop that decodes up to eight steps of a block to floats. It is unrolled where the set `$set` gains by that.
macro_rules! each_step {
    ($i:ident < $count:expr, on $set:ty, $body:block) => {
        if const { <$set>::UNROLLS_STEPS } {
            $crate::simd::unroll!($i < $count, of 8, $body)
        } else {
            for $i in 0..$count {
                $body
            }
        }
    };
}
pub(crate) use each_step;

/// Evaluates `$body` with the constant `$name` equal to `$rows`, which is from 1 to the constant `$most`.
macro_rules! with_rows {
    ($name:ident = $rows:expr, up to $most:expr, $body:expr) => {
        with_rows!(@ $name, $rows, $most, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@ $name:ident, $rows:expr, $most:expr, $body:expr, $($n:literal)*) => {
        match $rows {
            $($n if const { $n <= $most } => {
                const $name: usize = $n;
                $body
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(crate) use with_rows;

/// Defines methods that are each one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the machine has the instructions. A transmute is between plain data
            // of one size, and a load reads exactly the array that it is given.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use intrinsics;
