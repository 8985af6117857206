//! The parameters and the launches of one call.

use std::f32::consts::LOG2_E;
use std::ptr;

use flatmul_core::backend::{Context, Launch};
use flatmul_core::problem::{self, AttentionOperands};
use flatmul_core::{MAX_EXTENT, Mask, Operand, Result, declare};

use super::cache::{Batch, Divisor, Heads, Planes, Starts};
use super::passes::Pass;
use super::shape::Shape;
use super::spread::{BAND, BAND_WEIGHT_BYTES, PATCH_BYTES, Positions, Spread, bands};
use crate::Hardware;
use crate::machine::{Function, Reporting};
use crate::settings::Type;

declare! {
    /// What only the kernels for packed queries read.
    pub struct Packed {
        starts: Starts,
        /// The launch takes the sequences that have from this many queries up to the batch's room.
        fewest_queries: i32,
        /// Of one KV head in the scratch, which holds those of all sequences in a row.
        bands: i32,
        tile_rows: Divisor,
        /// Of a call's two launches, the first admits the second only once all earlier launches have ended. So the
        /// second works beside the first, on other rows. Only its last block waits, so that it does not end first.
        is_overlapped: i32,
        overlaps: i32,
    }

    /// A row is one query of one head: query by query, the heads of one KV head together.
    pub struct Attention {
        batch: Batch,
        q: Heads,
        out: Heads,
        mask: Heads,
        log_sum_exp: Heads,
        k: Planes,
        v: Planes,
        sinks: usize,
        /// A split leaves these two for the fold. A seat is one of the partitions that can have keys, and seats go in
        /// their order. A band is 8 rows, and a patch 16 columns of a band.
        /// The sums are `[sequence][KV head][band][patch][seat][PATCH_BYTES]`.
        seat_sums: usize,
        /// f32 `[sequence][KV head][band][seat][row][2]`: the largest score, and the denominator.
        seat_weights: usize,
        /// The blocks that share out a tile's seats.
        takers: Divisor,
        slices: Divisor,
        tiles: Divisor,
        groups: Divisor,
        kv_heads: Divisor,
        ratio: Divisor,
        seats: i32,
        patches: i32,
        tile_rows: i32,
        stages: i32,
        /// Whether a tile's seats are a cluster, which folds them itself.
        merges: i32,
        /// Whether no other block reads a block's keys.
        read_once: i32,
        /// So many of the first blocks each ask the L2 for the keys of so many steps. See `prefetch_keys`.
        prefetching_blocks: i32,
        prefetched_steps: i32,
        head_size: i32,
        value_size: i32,
        causal: i32,
        window: i32,
        settled_keys: i32,
        /// 0 where the mask is the same for all keys.
        last_mask_key: i32,
        mask_type: Type,
        sink_type: Type,
        /// Whether q, k and v can be copied 16 bytes at a time.
        aligned: i32,
        /// Whether an even key's element of the mask can be loaded with the next.
        paired_mask: i32,
        /// Whether the output's rows are whole pairs, and whole pieces of 16 bytes, which are aligned.
        paired_out: i32,
        out_in_pieces: i32,
        /// The compiler does not know that it is 0; see `copy_async`.
        zero: i32,
        /// The factors before and after a soft cap's tanh. Scores are in units of ln 2.
        scale: f32,
        cap: f32,
        /// The factor of the output.
        value_scale: f32,
        packed: Packed,
    }
}

/// The bytes of the seats' sums, and of their weights.
pub fn seat_bytes(problem: &problem::Attention, shape: &Shape, seats: usize) -> [usize; 2] {
    [shape.patches() * PATCH_BYTES, BAND_WEIGHT_BYTES].map(|bytes| bands(problem) * seats * bytes)
}

/// Whether each row is whole pieces of `bytes` bytes, which are aligned.
fn in_pieces(array: &Operand, bytes: usize) -> bool {
    Heads::of(array).aligned(bytes) && (array.shape::<4>()[3] * array.dtype.size()).is_multiple_of(bytes)
}

/// The steps that a block on each multiprocessor may prefetch: two thirds of the L2 in all. On an H100, twice as much loses
/// a third of the gain.
fn prefetched_steps(problem: &problem::Attention, shape: &Shape, hardware: &Hardware) -> usize {
    let step = shape.block * problem.cache.row_bytes(problem.dtype, shape.head + shape.value);
    (hardware.l2_bytes * 2 / 3) / (hardware.multiprocessors * step)
}

pub struct CudaAttentionLaunch {
    pub device: Reporting,
    pub bounds: problem::Attention,
    pub passes: Vec<LoadedPass>,
}

/// An attention kernel that is loaded, with its fold if it has one.
pub struct LoadedPass {
    pub pass: Pass,
    pub attend: Box<dyn Function>,
    pub fold: Option<Box<dyn Function>>,
}

impl CudaAttentionLaunch {
    /// Those that can have sequences in a call of these sizes, in the order of their launches.
    fn passes_for(&self, whole: &problem::Attention) -> impl Iterator<Item = &LoadedPass> {
        let most = whole.queries.max(1);
        self.passes.iter().filter(move |loaded| loaded.pass.lengths.fewest <= most)
    }

    /// `whole` has the sizes of the operands, which have a batch axis.
    fn parameters(
        &self,
        pass: &Pass,
        whole: &problem::Attention,
        operands: &AttentionOperands,
        spread: &Spread,
        scratch: usize,
    ) -> Attention {
        let AttentionOperands { q, k, v, out, cap, mask, sinks, log_sum_exp, sequences, .. } = operands;
        let scale = operands.score_scale();
        let problem = &pass.lengths.narrow(whole);
        // A packed sequence is found by its first token, so the first axis steps as the tokens do.
        let rows = |heads @ Heads { strides: [_, head, row], .. }| match whole.tokens {
            Some(_) => Heads { strides: [row, head, row], ..heads },
            None => heads,
        };
        let rows_of_mask = mask.as_ref().map_or(Heads::default(), |array| match problem.mask {
            Mask::Tree => Heads::new(array, [array.broadcast_strides::<2>()[0], 0, 1]),
            _ => Heads::of(array),
        });
        let fits_a_tile = |part: problem::Attention| part.ratio() * part.queries <= spread.tile_rows;
        let is_one_of_two = self.passes_for(whole).count() == 2;
        let overlaps = is_one_of_two && pass.lengths.fewest == 1;
        let read_once = pass.shape.slices == 1 && pass.lengths.expected(whole).all(fits_a_tile);
        let hardware = self.device.machine.hardware();
        let by_key = mask.is_some_and(|array| array.broadcast_strides::<4>()[3] > 0);
        Attention {
            batch: Batch::new(
                sequences,
                problem.cache.layout,
                k,
                problem.queries,
                self.device.status.address(),
            ),
            q: rows(Heads::of(q)),
            out: rows(Heads::of(out)),
            mask: rows(rows_of_mask),
            log_sum_exp: log_sum_exp
                .map_or(Heads::default(), |array| rows(Heads::new(&array, array.strides()))),
            k: Planes::of(k),
            v: Planes::of(v),
            sinks: sinks.map_or(0, |sinks| sinks.address),
            seat_sums: scratch,
            seat_weights: scratch + seat_bytes(problem, &pass.shape, spread.seats)[0],
            seats: spread.seats as i32,
            patches: pass.shape.patches() as i32,
            tile_rows: spread.tile_rows as i32,
            stages: spread.stages as i32,
            merges: spread.merges.into(),
            read_once: read_once.into(),
            prefetching_blocks: if read_once && hardware.is_hopper() {
                hardware.multiprocessors as i32
            } else {
                0
            },
            prefetched_steps: prefetched_steps(problem, &pass.shape, hardware) as i32,
            takers: Divisor::new(spread.takers),
            slices: Divisor::new(pass.shape.slices),
            tiles: Divisor::new(spread.tiles),
            groups: Divisor::new(problem.batch * problem.kv_heads),
            kv_heads: Divisor::new(problem.kv_heads),
            ratio: Divisor::new(problem.ratio()),
            head_size: problem.head_size as i32,
            value_size: problem.value_size as i32,
            causal: matches!(problem.mask, Mask::Causal | Mask::Tree).into(),
            window: problem.window.unwrap_or(MAX_EXTENT) as i32,
            settled_keys: if overlaps { MAX_EXTENT } else { operands.settled_keys } as i32,
            last_mask_key: if by_key { problem.keys as i32 - 1 } else { 0 },
            mask_type: mask.map_or(Type::F32, |mask| Type::of(mask.dtype)),
            sink_type: sinks.map_or(Type::F32, |sinks| Type::of(sinks.dtype)),
            aligned: [q, &k.elements, &v.elements].iter().all(|array| in_pieces(array, 16)).into(),
            paired_mask: rows_of_mask.aligned(4).into(),
            paired_out: in_pieces(out, 2 * out.dtype.size()).into(),
            out_in_pieces: in_pieces(out, 16).into(),
            zero: 0,
            scale: if problem.capped { scale / cap } else { scale * LOG2_E },
            cap: cap * LOG2_E,
            value_scale: v.scale,
            packed: Packed {
                starts: Starts::new(sequences, whole.tokens.unwrap_or(0), whole.queries),
                fewest_queries: pass.lengths.fewest as i32,
                bands: problem.most_tiles(BAND) as i32,
                tile_rows: Divisor::new(spread.tile_rows),
                is_overlapped: (is_one_of_two && !overlaps).into(),
                overlaps: overlaps.into(),
            },
        }
    }
}

impl Launch<problem::Attention> for CudaAttentionLaunch {
    unsafe fn run(&self, operands: &AttentionOperands, context: Context) -> Result<()> {
        let (whole, positions) = (self.bounds.sized(operands), Positions::of(&operands.sequences));
        let (hardware, operands) = (self.device.machine.hardware(), &operands.with_batch_axis());
        for LoadedPass { pass, attend, fold } in self.passes_for(&whole) {
            let spread = pass.spread(&whole, hardware, positions);
            let parameters = self.parameters(pass, &whole, operands, &spread, context.scratch);
            let parameters = ptr::from_ref(&parameters).cast();
            let rows = spread.fold_grid(&pass.lengths.narrow(&whole), hardware, &pass.shape);
            // SAFETY: the parameter is the kernels', the grids cover the operands that the caller vouches for,
            // and the scratch has room for the seats of the bounds, which these sizes do not exceed.
            unsafe {
                attend.launch(spread.grid, parameters, context.stream)?;
                let fold = fold.as_ref().filter(|_| !spread.merges && rows.blocks > 0);
                fold.map_or(Ok(()), |fold| fold.launch(rows, parameters, context.stream))?;
            }
        }
        Ok(())
    }
}
