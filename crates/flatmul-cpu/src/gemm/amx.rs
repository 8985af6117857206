//! The integer products of integer.rs, on Intel's matrix unit. The sums are exact and are scaled alike, so the bits are the same.
//!
//! One instruction multiplies up to 16 rows of activations by 64 columns of a tile of weights. Its operands and its sums go
//! through the first-level cache, since only vectors can decode codes and apply scales. A group thus takes four *stages*:
//! decode, multiply, store, scale. Each turn of the loop does a different stage of four groups, so that none waits for another.

use flatmul_core::DType;
use flatmul_core::dtype::bytes_of;
use flatmul_core::format::CHUNK;
use flatmul_core::planner::{Declined, require};
use flatmul_core::problem::Matmul;

use super::integer::Integers;
use super::quantize::{self, Order};
use super::walk::{Walk, add_group, decode_levels, requests_per_tile, weight_factors};
use super::{Aligned, Band, Finish, Method, Panel, Totals};
use crate::layout::{BLOCK, Panels, STEPS, TILES, with_bits};
use crate::memory::bytes;
use crate::simd::amx::{MatrixUnit, ROWS, Shapes};
use crate::simd::{Ahead, LANES, LINE, Line, Simd, unroll};

/// Up to this many planes of rows, vectors multiply the codes in less time than it takes to store them.
const VECTOR_ROWS: usize = 4;

#[derive(Clone, Copy)]
pub struct Matrices<U> {
    pub unit: U,
    pub planes: usize,
}

/// The columns that one instruction takes.
fn depth(panels: &Panels) -> usize {
    panels.encoding.group.min(LINE)
}

impl<U: MatrixUnit> Matrices<U> {
    fn vectors(self) -> Integers<U::S> {
        Integers { s: self.unit.simd(), planes: self.planes }
    }

    /// Rows are shared evenly, so such a pass is the only one of its batch.
    fn leaves_to_vectors(self, rows: usize) -> bool {
        rows * self.planes <= VECTOR_ROWS.min(U::S::INTEGER_ROWS)
    }
}

impl<U: MatrixUnit> Method for Matrices<U> {
    type S = U::S;

    /// Half of the second-level cache of the processors that have the unit.
    const BAND_BYTES: usize = 1 << 20;
    const SHARES_SCALES: bool = true;

    fn simd(self) -> U::S {
        self.unit.simd()
    }

    fn name(self) -> &'static str {
        if self.planes == 1 { "amx-int8" } else { "amx-int16" }
    }

    fn accepts(self, problem: &Matmul) -> Result<(), Declined> {
        self.vectors().accepts(problem)?;
        require(problem.weights.packing.encoding.group >= BLOCK, "groups of 16 spend their time on scaling")
    }

    fn rate(self) -> f64 {
        2.5 * self.vectors().rate()
    }

    fn pass_rows(self) -> usize {
        ROWS
    }

    fn depth(self, panels: &Panels) -> usize {
        self.vectors().depth(panels)
    }

    fn row_lines(self, panels: &Panels) -> usize {
        self.vectors().row_lines(panels)
    }

    fn stage(self, panels: &Panels, x: (DType, &[u8]), place: (usize, usize), pass: &mut [Line]) {
        match self.leaves_to_vectors(place.1) {
            true => self.vectors().stage(panels, x, place, pass),
            false => self.vectors().stage_in(Order::Bytes(depth(panels)), panels, x, place, pass),
        }
    }

    fn multiply(self, weights: &Panel<'_>, band: &Band<'_>, finish: impl Finish) {
        if self.leaves_to_vectors(band.rows.piece(band.passes.start).len()) {
            return self.vectors().multiply(weights, band, finish);
        }
        let (Self { unit, planes }, &Panel { panels, lines: panel, .. }) = (self, weights);
        let (bytes, depth) = (panels.lines * LINE, depth(panels));
        let requests =
            band.passes.len() * TILES * panels.padded / BLOCK * requests_per_tile(panels.encoding.bits());
        let mut ahead = Ahead::over(weights.ahead(bytes), bytes, requests);
        let (mut totals, mut configured) = (Aligned([[[0; LANES]; TILES]; ROWS]), 0);
        for pass in band.passes.clone() {
            let (rows, staged) = band.pass(pass);
            if configured != rows.len() {
                configured = rows.len();
                let (sums, x, codes) = ((rows.len(), LINE), (rows.len(), depth), (depth / 4, LINE));
                unit.configure(&Shapes::new([sums, sums, sums, sums, x, x, codes, codes]));
            }
            let (integers, factors) = quantize::split(panels, planes, rows.len(), staged);
            let (walk, totals) =
                (Walk { panels, panel, planes, integers, factors }, &mut totals.0[..rows.len()]);
            for tile in 0..TILES {
                match panels.table {
                    Some(_) => run::<U, 4, true>(unit, &walk, tile, &mut ahead, totals),
                    None => with_bits!(
                        BITS = panels.encoding.bits(),
                        run::<U, BITS, false>(unit, &walk, tile, &mut ahead, totals)
                    ),
                }
            }
            finish(0, rows.start, totals);
        }
        unit.release();
    }
}

/// What lies between the stages, for even and for odd groups.
#[repr(C, align(64))]
struct Between {
    codes: [[[Line; STEPS]; CHUNK / BLOCK]; 2],
    /// For each plane.
    sums: [[[Line; ROWS]; 2]; 2],
}

/// Sets one tile's totals. The registers are configured for so many rows.
#[inline(never)]
fn run<U: MatrixUnit, const BITS: usize, const HAS_TABLE: bool>(
    unit: U,
    walk: &Walk<'_>,
    tile: usize,
    next: &mut Ahead,
    totals: &mut [Totals],
) {
    let s = unit.simd();
    s.enter(
        #[inline(always)]
        || {
            let (panels, mut ahead, tile, rows) = (*walk.panels, *next, tile % TILES, totals.len());
            let (size, table) = (panels.encoding.group, panels.table.unwrap_or_default());
            let (groups, in_span, blocks) = (panels.padded / size, (panels.span / size).ilog2(), size / BLOCK);
            // A group's span, and its number there.
            let find = |group: usize| (&walk.panel[(group >> in_span) * panels.span_lines..][..panels.span_lines], group % (1 << in_span));
            let (x, x_bytes) = (bytes_of(walk.integers.as_flattened()), rows * walk.planes * size);
            let mut between = Between { codes: [[[[0; _]; _]; _]; _], sums: [[[[0; _]; _]; _]; _] };
            let mut held = [s.zero(); ROWS];
            for turn in 0..groups + 3 {
                let behind = |stages: usize| turn.checked_sub(stages).filter(|&group| group < groups);
                if let Some(group) = behind(3) {
                    let ((span, own), [low, high]) = (find(group), &between.sums[group % 2]);
                    let weights = weight_factors(s, &panels, (BITS, HAS_TABLE), span, own, tile);
                    let factors = &walk.factors[group * rows..][..rows];
                    macro_rules! scale {
                        (|$row:ident| $sum:expr) => {
                            unroll!($row < ROWS, of 16, {
                                if let Some(own) = factors.get($row) {
                                    let factors = [s.splat_bits(own[0]), s.splat_bits(own[1])];
                                    let sum = if HAS_TABLE { s.add_integers($sum, factors[1]) } else { $sum };
                                    held[$row] = add_group(s, HAS_TABLE, sum, weights, factors, held[$row]);
                                }
                            })
                        };
                    }
                    match walk.planes {
                        1 => scale!(|row| s.load(&low[row])),
                        _ => scale!(|row| s.add_integers(s.load(&low[row]), s.shift_left(s.load(&high[row]), 8))),
                    }
                }
                if let Some(group) = behind(2) {
                    store(unit, group % 2, &mut between.sums[group % 2][..walk.planes]);
                }
                if let Some(group) = behind(1) {
                    let (x, codes) = (&x[group * x_bytes..][..x_bytes], between.codes[group % 2][..blocks].as_flattened());
                    // SAFETY: the registers are configured for these rows and this depth.
                    unsafe { multiply(unit, group % 2, [rows, walk.planes, depth(&panels)], x, codes) };
                }
                if let Some(group) = behind(0) {
                    let (span, own) = find(group);
                    let stored = &panels.blocks::<BITS>(span)[own * blocks..][..blocks];
                    for (stored, to) in stored.iter().zip(&mut between.codes[group % 2]) {
                        (0..requests_per_tile(BITS)).for_each(|_| ahead.request(s));
                        unroll!(step < STEPS, of 8, {
                            to[step] = s.store(decode_levels(s, &stored[tile], HAS_TABLE.then_some(table), step));
                        });
                    }
                }
            }
            unroll!(row < ROWS, of 16, {
                if let Some(totals) = totals.get_mut(row) {
                    totals[tile] = s.store(held[row]);
                }
            });
            *next = ahead;
        },
    );
}

/// Leaves a group's sums in registers 0 and 1 if it is even, and in 2 and 3 if it is odd. The processor does not rename these
/// registers, so groups take turns at as many as there are.
///
/// # Safety
/// The registers are configured for `rows` and `depth`.
#[inline(always)]
unsafe fn multiply<U: MatrixUnit>(
    unit: U,
    parity: usize,
    [rows, planes, depth]: [usize; 3],
    x: &[u8],
    codes: &[Line],
) {
    macro_rules! with_registers {
        (codes in $codes:literal; $(plane $plane:literal from $x:literal to $sums:literal),*) => {{
            $(unit.zero::<$sums>();)*
            let (mut x, mut codes) = (x, codes);
            while let Some(steps) = codes.split_off(..depth / 4) {
                let own = x.split_off(..rows * planes * depth).expect("activations for all of the group");
                // SAFETY: `steps` has a line for each row of its register, and `own` each plane of each row.
                unsafe {
                    unit.load::<$codes>(bytes(steps), LINE);
                    $(unit.load::<$x>(&own[$plane * depth..], planes * depth);)*
                }
                $(unit.dot::<$sums, $x, $codes>();)*
            }
        }};
    }
    match (planes, parity) {
        (1, 0) => with_registers!(codes in 6; plane 0 from 4 to 0),
        (1, _) => with_registers!(codes in 7; plane 0 from 5 to 2),
        (_, 0) => with_registers!(codes in 6; plane 0 from 4 to 0, plane 1 from 5 to 1),
        (_, _) => with_registers!(codes in 7; plane 0 from 4 to 2, plane 1 from 5 to 3),
    }
}

/// Stores the sums that [`multiply`] has left, for each plane.
#[inline(always)]
fn store<U: MatrixUnit>(unit: U, parity: usize, planes: &mut [[Line; ROWS]]) {
    for (plane, to) in planes.iter_mut().enumerate() {
        match (parity, plane) {
            (0, 0) => unit.store::<0>(to),
            (0, _) => unit.store::<1>(to),
            (_, 0) => unit.store::<2>(to),
            (_, _) => unit.store::<3>(to),
        }
    }
}
