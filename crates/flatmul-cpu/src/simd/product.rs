//! The register tile of float products, which matmul and attention share.

use super::{Line, MAX_ROWS, Simd, unroll};

/// The most vectors side by side in a register tile.
pub const MAX_WIDTH: usize = 4;

/// A way to multiply words and add the products to f32 sums.
pub trait Product: Copy + Send + Sync + 'static {
    type S: Simd;

    /// Whether a word holds two bf16 values, and not one f32.
    const PAIRS: bool;

    fn simd(self) -> Self::S;

    /// As [`Simd::enter`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn accumulate(self, sums: Vector<Self>, a: Vector<Self>, b: Vector<Self>) -> Vector<Self>;

    /// Rounds 32 floats to pairs, in order. Only for [`Self::PAIRS`].
    fn pair(self, _low: Vector<Self>, _high: Vector<Self>) -> Vector<Self> {
        unreachable!("these products take single floats")
    }
}

pub type Vector<P> = <<P as Product>::S as Simd>::V;

/// Products of f32.
#[derive(Clone, Copy)]
pub struct Singles<S>(pub S);

impl<S: Simd> Product for Singles<S> {
    type S = S;

    const PAIRS: bool = false;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    #[inline(always)]
    fn accumulate(self, sums: S::V, a: S::V, b: S::V) -> S::V {
        self.0.mul_add(a, b, sums)
    }
}

/// `sums[r][v]` is the sum over `k`, in order from zero, of `a[r * stride + k] * b[k][v]`.
///
/// `each` is called once for each `k`, for the caller to prefetch.
#[inline(always)]
pub fn tile<P: Product, const ROWS: usize, const WIDTH: usize>(
    p: P,
    a: &[u32],
    stride: usize,
    b: &[[Line; WIDTH]],
    mut each: impl FnMut(),
) -> [[Vector<P>; MAX_WIDTH]; MAX_ROWS] {
    let s = p.simd();
    let mut sums = [[s.zero(); MAX_WIDTH]; MAX_ROWS];
    let mut rows = [a; MAX_ROWS];
    unroll!(r < ROWS, of 12, {
        rows[r] = &a[r * stride..][..b.len()];
    });
    #[allow(clippy::needless_range_loop, reason = "`k` indexes each of the rows too")]
    for k in 0..b.len() {
        each();
        let mut columns = [s.zero(); MAX_WIDTH];
        unroll!(v < WIDTH, of 4, {
            columns[v] = s.load(&b[k][v]);
        });
        unroll!(r < ROWS, of 12, {
            let a = s.splat_bits(rows[r][k]);
            unroll!(v < WIDTH, of 4, {
                sums[r][v] = p.accumulate(sums[r][v], a, columns[v]);
            });
        });
    }
    sums
}
