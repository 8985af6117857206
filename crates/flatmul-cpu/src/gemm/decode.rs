//! A chunk of a panel's weights as f32, each `code * scale + bias`.

use flatmul_core::DType;
use flatmul_core::format::{CHUNK, Code, Small};

use super::Panel;
use super::integer::STREAM_DISTANCE;
use crate::layout::{BLOCK, STEPS, TILES, decode_step, float_step, levels_of_e2m1, with_bits};
use crate::memory::bytes;
use crate::simd::math::{load_floats, with_dtype};
use crate::simd::{Ahead, LANES, LINE, Line, Simd, unroll};

/// A chunk that starts at `column`, and the first of the tiles to decode.
pub struct Decoder<'a, S> {
    pub s: S,
    pub panel: &'a Panel<'a>,
    pub chunk: &'a [Line],
    pub column: usize,
    pub first: usize,
}

/// What becomes of the columns that are decoded, which come in order.
trait Use<S: Simd, const WIDTH: usize> {
    /// What stays in registers.
    type State: Copy;

    fn take(
        &mut self,
        s: S,
        state: Self::State,
        block: usize,
        column: usize,
        weights: [S::V; WIDTH],
    ) -> Self::State;
}

struct Store<'a, const WIDTH: usize>(&'a mut [[[Line; WIDTH]; BLOCK]]);

impl<S: Simd, const WIDTH: usize> Use<S, WIDTH> for Store<'_, WIDTH> {
    type State = ();

    #[inline(always)]
    fn take(&mut self, s: S, (): (), block: usize, column: usize, weights: [S::V; WIDTH]) {
        unroll!(v < WIDTH, of 2, { self.0[block][column][v] = s.store(weights[v]) });
    }
}

/// One row of activations.
struct Multiply<'a>(&'a [[u32; BLOCK]]);

impl<S: Simd, const WIDTH: usize> Use<S, WIDTH> for Multiply<'_> {
    type State = ([Line; WIDTH], Ahead);

    #[inline(always)]
    fn take(
        &mut self,
        s: S,
        state: Self::State,
        block: usize,
        column: usize,
        weights: [S::V; WIDTH],
    ) -> Self::State {
        let (mut sums, mut ahead) = state;
        ahead.request(s);
        unroll!(v < WIDTH, of 2, {
            sums[v] = s.store(s.mul_add(s.splat_bits(self.0[block][column]), weights[v], s.load(&sums[v])));
        });
        (sums, ahead)
    }
}

/// Evaluates `$body` with `$step` a function from a block and the number of a step to that step's four columns.
macro_rules! with_steps {
    ($step:ident = $decoder:expr, $body:expr) => {{
        let (s, panels) = ($decoder.s, $decoder.panel.panels);
        match panels.encoding.code {
            Code::Small(Small::E2M1) => with_steps!(@ $step, $body, 4, |block, step| {
                floats_of_bytes(s, levels_of_e2m1(s, decode_step(s, block, step)))
            }),
            Code::Small(Small::E4M3) if panels.finite => {
                with_steps!(@ $step, $body, 8, |block, step| float_step::<S, true>(s, Small::E4M3, &block[step]))
            }
            Code::Small(Small::E4M3) => {
                with_steps!(@ $step, $body, 8, |block, step| float_step::<S, false>(s, Small::E4M3, &block[step]))
            }
            Code::Small(Small::E5M2) => {
                with_steps!(@ $step, $body, 8, |block, step| float_step::<S, false>(s, Small::E5M2, &block[step]))
            }
            code => with_bits!(BITS = code.bits(), {
                with_steps!(@ $step, $body, BITS, |block, step| floats_of_bytes(s, decode_step(s, block, step)))
            }),
        }
    }};
    (@ $step:ident, $body:expr, $bits:expr, |$block:ident, $index:ident| $columns:expr) => {{
        let $step = std::convert::identity(
            #[inline(always)]
            |$block: &[Line; $bits], $index: usize| $columns,
        );
        $body
    }};
}

impl<S: Simd> Decoder<'_, S> {
    pub fn store<const WIDTH: usize>(&self, to: &mut [[Line; WIDTH]; CHUNK]) {
        let encoding = self.panel.panels.encoding;
        match encoding.code {
            Code::Float(dtype) => self.widen(dtype, to),
            _ if encoding.across() => with_steps!(step = self, self.across(to, step)),
            _ => with_steps!(step = self, self.along(Store(to.as_chunks_mut().0), (), step)),
        }
    }

    /// The sums that stored columns would give with `x`, without the stores. Groups run along K. It makes a
    /// request for each column.
    pub fn multiply<const WIDTH: usize>(&self, x: &[u32], ahead: Ahead) -> ([Line; WIDTH], Ahead) {
        if let Code::Float(dtype) = self.panel.panels.encoding.code {
            return (self.multiply_dense(dtype, x), ahead);
        }
        with_steps!(step = self, self.along(Multiply(x.as_chunks().0), ([[0; LANES]; WIDTH], ahead), step))
    }

    /// A column is one or two whole lines, so it makes requests of its own.
    fn multiply_dense<const WIDTH: usize>(&self, dtype: DType, x: &[u32]) -> [Line; WIDTH] {
        let Self { s, chunk, first, .. } = *self;
        s.enter(
            #[inline(always)]
            || {
                with_dtype!(DTYPE = dtype, {
                    let mut sums = [s.zero(); WIDTH];
                    for (&x, column) in x.iter().zip(bytes(chunk).chunks_exact(TILES * LANES * DTYPE.size()))
                    {
                        for line in (0..column.len()).step_by(LINE) {
                            s.prefetch(column.as_ptr().addr() + STREAM_DISTANCE + line);
                        }
                        unroll!(v < WIDTH, of 2, {
                            let weights = load_floats(s, DTYPE, column, (first + v) % TILES * LANES);
                            sums[v] = s.mul_add(s.splat_bits(x), weights, sums[v]);
                        });
                    }
                    let mut lines = [[0; LANES]; WIDTH];
                    unroll!(v < WIDTH, of 2, { lines[v] = s.store(sums[v]) });
                    lines
                })
            },
        )
    }

    fn widen<const WIDTH: usize>(&self, dtype: DType, to: &mut [[Line; WIDTH]]) {
        let Self { s, chunk, first, .. } = *self;
        s.enter(
            #[inline(always)]
            || {
                with_dtype!(DTYPE = dtype, {
                    for (to, column) in
                        to.iter_mut().zip(bytes(chunk).chunks_exact(TILES * LANES * DTYPE.size()))
                    {
                        unroll!(v < WIDTH, of 2, {
                            to[v] = s.store(load_floats(s, DTYPE, column, (first + v) % TILES * LANES));
                        });
                    }
                })
            },
        );
    }

    fn along<const BITS: usize, const WIDTH: usize, U: Use<S, WIDTH>>(
        &self,
        user: U,
        state: U::State,
        step: impl Fn(&[Line; BITS], usize) -> [S::V; 4],
    ) -> U::State {
        let Self { s, chunk, first, .. } = *self;
        let first = if WIDTH == TILES { 0 } else { first % TILES };
        s.enter(
            #[inline(always)]
            || {
                let (panels, mut user, mut state) = (*self.panel.panels, user, state);
                let (mut factors, mut block) = ([[s.zero(); 2]; WIDTH], 0);
                for span in chunk.chunks_exact(panels.span_lines) {
                    let (mut group, mut left) = (0, 0);
                    for blocks in panels.blocks::<BITS>(span) {
                        unroll!(j < STEPS, of 8, {
                            if j.is_multiple_of(STEPS / 2) {
                                if left == 0 {
                                    unroll!(v < WIDTH, of 2, { factors[v] = panels.factors(s, span, group, first + v) });
                                    (group, left) = (group + 1, panels.encoding.group);
                                }
                                left -= BLOCK / 2;
                            }
                            let mut columns = [[s.zero(); 4]; WIDTH];
                            unroll!(v < WIDTH, of 2, { columns[v] = step(&blocks[first + v], j) });
                            unroll!(i < 4, of 4, {
                                let mut weights = [s.zero(); WIDTH];
                                unroll!(v < WIDTH, of 2, { weights[v] = s.mul_add(columns[v][i], factors[v][0], factors[v][1]) });
                                state = user.take(s, state, block, 4 * j + i, weights);
                            });
                        });
                        block += 1;
                    }
                }
                state
            },
        )
    }

    /// Where groups run along N.
    fn across<const BITS: usize, const WIDTH: usize>(
        &self,
        to: &mut [[Line; WIDTH]; CHUNK],
        step: impl Fn(&[Line; BITS], usize) -> [S::V; 4],
    ) {
        let (&Self { s, chunk, first, .. }, mut sides) = (self, [[[0; LANES]; CHUNK / LANES]; 2]);
        for v in 0..WIDTH {
            let Panel { panels, index, packed, .. } = *self.panel;
            if v == 0 || panels.encoding.group == LANES {
                panels.column_factors(
                    s,
                    packed,
                    (index * TILES + first + v) * LANES,
                    self.column,
                    &mut sides,
                );
            }
            let [scales, biases] = sides.each_ref().map(|side| side.as_flattened().as_chunks::<BLOCK>().0);
            let blocks = chunk.as_chunks::<BITS>().0.as_chunks::<TILES>().0;
            s.enter(
                #[inline(always)]
                || {
                    for ((blocks, to), (scales, biases)) in blocks.iter().zip(to.as_chunks_mut::<BLOCK>().0).zip(scales.iter().zip(biases)) {
                        unroll!(j < STEPS, of 8, {
                            let columns = step(&blocks[(first + v) % TILES], j);
                            unroll!(i < 4, of 4, {
                                let (scale, bias) = (s.splat_bits(scales[4 * j + i]), s.splat_bits(biases[4 * j + i]));
                                to[4 * j + i][v] = s.store(s.mul_add(columns[i], scale, bias));
                            });
                        });
                    }
                },
            );
        }
    }
}

#[inline(always)]
fn floats_of_bytes<S: Simd>(s: S, codes: S::V) -> [S::V; 4] {
    let mut floats = [codes; 4];
    unroll!(byte < 4, of 4, {
        floats[byte] = s.to_floats(s.and(s.shift_right(codes, 8 * byte as u32), s.splat_bits(0xFF)));
    });
    floats
}
