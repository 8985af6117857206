//! The register tile of float products, which matmul and attention share.

use super::{Line, MAX_ROWS, Simd, unroll};

/// The most vectors side by side in a register tile.
pub const MAX_WIDTH: usize = 4;

/// `sums[r][v]` is the sum over `k`, in order from zero, of `a[r * stride + k] * b[k][v]`.
///
/// `each` is called once for each `k`, for the caller to prefetch.
#[inline(always)]
pub fn tile<S: Simd, const ROWS: usize, const WIDTH: usize>(
    s: S,
    a: &[u32],
    stride: usize,
    b: &[[Line; WIDTH]],
    mut each: impl FnMut(),
) -> [[S::V; MAX_WIDTH]; MAX_ROWS] {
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
                sums[r][v] = s.mul_add(a, columns[v], sums[r][v]);
            });
        });
    }
    sums
}
