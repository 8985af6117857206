//! A chunk of a panel's weights as f32, each `code * scale + bias`.

use flatmul_core::DType;
use flatmul_core::format::{CHUNK, Code, Scale, Small};

use super::Panel;
use crate::layout::{BLOCK, Panels, STEPS, TILES, decode_step, float_step, levels_of_e2m1, with_bits};
use crate::memory::bytes;
use crate::simd::math::{load_floats, with_dtype};
use crate::simd::{LANES, Line, Simd, unroll};

/// Decodes `chunk`, which starts at `column`, for the tiles from `first` on.
pub fn decode<S: Simd, const WIDTH: usize>(
    s: S,
    panel: &Panel<'_>,
    chunk: &[Line],
    column: usize,
    first: usize,
    to: &mut [[Line; WIDTH]; CHUNK],
) {
    let decoder = Decoder { s, panel, chunk, column, first };
    match panel.panels.encoding.code {
        Code::Float(dtype) => widen(s, dtype, chunk, first, to),
        Code::Small(Small::E2M1) => decoder.run::<4, WIDTH>(
            to,
            #[inline(always)]
            |block, step| floats_of_bytes(s, levels_of_e2m1(s, decode_step(s, block, step))),
        ),
        Code::Small(Small::E4M3) => decoder.run::<8, WIDTH>(
            to,
            #[inline(always)]
            |block, step| float_step(s, Small::E4M3, &block[step]),
        ),
        Code::Small(Small::E5M2) => decoder.run::<8, WIDTH>(
            to,
            #[inline(always)]
            |block, step| float_step(s, Small::E5M2, &block[step]),
        ),
        Code::Unsigned(bits) => with_bits!(BITS = bits, {
            decoder.run::<BITS, WIDTH>(
                to,
                #[inline(always)]
                |block, step| floats_of_bytes(s, decode_step(s, block, step)),
            )
        }),
    }
}

fn widen<S: Simd, const WIDTH: usize>(
    s: S,
    dtype: DType,
    chunk: &[Line],
    first: usize,
    to: &mut [[Line; WIDTH]],
) {
    s.enter(
        #[inline(always)]
        || {
            with_dtype!(DTYPE = dtype, {
                for (to, column) in to.iter_mut().zip(bytes(chunk).chunks_exact(TILES * LANES * DTYPE.size()))
                {
                    unroll!(v < WIDTH, of 2, {
                        to[v] = s.store(load_floats(s, DTYPE, column, (first + v) % TILES * LANES));
                    });
                }
            })
        },
    );
}

#[inline(always)]
fn floats_of_bytes<S: Simd>(s: S, codes: S::V) -> [S::V; 4] {
    let mut floats = [codes; 4];
    unroll!(byte < 4, of 4, {
        floats[byte] = s.to_floats(s.and(s.shift_right(codes, 8 * byte as u32), s.splat_bits(0xFF)));
    });
    floats
}

struct Decoder<'a, S> {
    s: S,
    panel: &'a Panel<'a>,
    chunk: &'a [Line],
    column: usize,
    first: usize,
}

impl<S: Simd> Decoder<'_, S> {
    /// `step` gives the four columns of one step of a block.
    fn run<const BITS: usize, const WIDTH: usize>(
        &self,
        to: &mut [[Line; WIDTH]; CHUNK],
        step: impl Fn(&[Line; BITS], usize) -> [S::V; 4],
    ) {
        if self.panel.panels.encoding.across() { self.across(to, step) } else { self.along(to, step) }
    }

    fn along<const BITS: usize, const WIDTH: usize>(
        &self,
        to: &mut [[Line; WIDTH]; CHUNK],
        step: impl Fn(&[Line; BITS], usize) -> [S::V; 4],
    ) {
        let Self { s, chunk, first, .. } = *self;
        let panels = *self.panel.panels;
        let (halves, in_group) = (panels.encoding.group < BLOCK, panels.encoding.group.div_ceil(BLOCK));
        s.enter(
            #[inline(always)]
            || {
                for v in 0..WIDTH {
                    let mut places = to.as_chunks_mut::<BLOCK>().0.iter_mut();
                    for span in chunk.chunks_exact(panels.span_lines) {
                        for (index, blocks) in panels.blocks::<BITS>(span).chunks(in_group).enumerate() {
                            let group = index << usize::from(halves);
                            let early = panels.factors(s, span, group, first + v);
                            let late =
                                if halves { panels.factors(s, span, group + 1, first + v) } else { early };
                            for (blocks, to) in blocks.iter().zip(&mut places) {
                                unroll!(j < STEPS, of 8, {
                                    let [scale, bias] = if j < STEPS / 2 { early } else { late };
                                    let columns = step(&blocks[(first + v) % TILES], j);
                                    unroll!(i < 4, of 4, {
                                        to[4 * j + i][v] = s.store(s.mul_add(columns[i], scale, bias));
                                    });
                                });
                            }
                        }
                    }
                }
            },
        );
    }

    /// Where groups run along N.
    fn across<const BITS: usize, const WIDTH: usize>(
        &self,
        to: &mut [[Line; WIDTH]; CHUNK],
        step: impl Fn(&[Line; BITS], usize) -> [S::V; 4],
    ) {
        let (&Self { s, chunk, first, .. }, mut sides) = (self, [[[0; LANES]; CHUNK / LANES]; 2]);
        for v in 0..WIDTH {
            if v == 0 || self.panel.panels.encoding.group == LANES {
                self.fill(first + v, &mut sides);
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

    /// One tile's scale and bias for each column, as [`Panels::factors`] has them.
    fn fill(&self, tile: usize, sides: &mut [[Line; CHUNK / LANES]; 2]) {
        let (s, &Panel { panels, index, packed, .. }) = (self.s, self.panel);
        let (kind, count) =
            (panels.encoding.scale.expect("only groups run along N"), panels.encoding.side_planes());
        let planes = [0, count - 1].map(|side| &packed[panels.across((index * TILES + tile) * LANES, side)]);
        let factors = if count == 2 { [1.0; 2] } else { panels.grid };
        s.enter(
            #[inline(always)]
            || {
                for ((lines, plane), factor) in sides.iter_mut().zip(planes).zip(factors) {
                    s.prefetch(plane.as_ptr().addr() + (self.column + 4 * CHUNK) * kind.size());
                    for (line, column) in
                        lines.iter_mut().zip((self.column..plane.len() / kind.size()).step_by(LANES))
                    {
                        let values = match kind {
                            Scale::Float(dtype) => load_floats(s, dtype, plane, column),
                            _ => Panels::byte_scales(s, kind, &from_start(&plane[column..])),
                        };
                        *line = s.store(s.mul(values, s.splat(factor)));
                    }
                }
            },
        );
    }
}

/// The first bytes, padded with zeros.
#[inline(always)]
fn from_start(bytes: &[u8]) -> [u8; LANES] {
    bytes
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|i| bytes.get(i).copied().unwrap_or(0)))
}
