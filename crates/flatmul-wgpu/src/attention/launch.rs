//! The dispatches of one attention call.

use std::sync::Arc;

use flatmul_core::backend::{Context, Launch};
use flatmul_core::problem::{Attention, AttentionOperands};
use flatmul_core::{MAX_EXTENT, Mask, Result};

use super::{LANES, RUN, cache_bindings, cache_parameters, plane_bindings};
use crate::gpu::{Dispatch, Gpu, Grid, MAX_GRID, Program};

/// How a problem is cut, in the terms of lanes.wgsl.
pub struct Tiling {
    height: usize,
    /// For each KV head.
    pub tiles: usize,
    /// The most keys that a tile sees.
    pub span: usize,
    pub turns: usize,
    /// A tile's scratch.
    pub tile_bytes: usize,
}

impl Tiling {
    pub fn new(problem: &Attention, rows: usize) -> Self {
        let all = problem.queries.max(1) * problem.ratio();
        let (height, span) = (rows.min(all), problem.span(problem.queries.min(rows / problem.ratio() + 2)));
        let turns = (span.saturating_sub(1).div_ceil(RUN) + 1).min(LANES);
        let tile_bytes = height * turns * 16 * (1 + problem.value_size.div_ceil(4));
        Self { height, tiles: all.div_ceil(height), span, turns, tile_bytes }
    }
}

pub struct Ready {
    pub gpu: Arc<Gpu>,
    pub attend: Arc<Program>,
    pub fold: Arc<Program>,
    pub problem: Attention,
    pub rows: usize,
    pub has_matrices: bool,
    pub scratch_bytes: usize,
}

impl Launch<Attention> for Ready {
    unsafe fn run(&self, operands: &AttentionOperands, context: Context) -> Result<()> {
        let (gpu, problem, sequences) = (&self.gpu, self.problem.sized(operands), &operands.sequences);
        let Tiling { height, tiles, turns, tile_bytes, .. } = Tiling::new(&problem, self.rows);
        let lanes = gpu.region(context.scratch, self.scratch_bytes)?;
        let mut inputs = Vec::from(cache_bindings(gpu, sequences)?);
        inputs.extend([
            gpu.optional_input("attention: the mask", operands.mask)?,
            gpu.array("attention: q", &operands.q)?,
        ]);
        inputs.extend(plane_bindings(gpu, "attention: k", &operands.k, &gpu.zeros)?);
        inputs.extend(plane_bindings(gpu, "attention: v", &operands.v, &gpu.zeros)?);
        inputs.extend([lanes.clone()].into_iter().chain(self.has_matrices.then(|| gpu.zeros.clone())));
        let outputs = [
            lanes,
            gpu.optional_input("attention: the sinks", operands.sinks)?,
            gpu.array("attention: out", &operands.out)?,
            gpu.optional_output("attention: the log-sum-exp", operands.log_sum_exp)?,
        ];
        let mask = match problem.mask {
            Mask::Causal => 1,
            Mask::Boolean => 2,
            Mask::Additive => 3,
            Mask::Tree => 4,
            _ => 0,
        };
        let [scale, cap] =
            [operands.scale, if problem.capped { operands.cap } else { 0.0 }].map(|x| x.to_bits() as usize);

        let (all, step) =
            (problem.batch * problem.kv_heads * tiles, (self.scratch_bytes / tile_bytes).min(MAX_GRID));
        let mut dispatches = Vec::new();
        for (first, count) in (0..all).step_by(step).map(|first| (first, step.min(all - first))) {
            let parameters = [
                cache_parameters(problem.cache, sequences, &operands.k, problem.queries).as_slice(),
                &[
                    problem.head_size,
                    problem.value_size,
                    problem.kv_heads,
                    problem.ratio(),
                    height,
                    tiles,
                    first,
                    turns,
                ],
                &[mask, problem.window.unwrap_or(MAX_EXTENT), scale, cap],
            ]
            .concat();
            dispatches.extend([
                Dispatch::new(&self.attend, inputs.clone(), &parameters, Grid::Sized([turns, count, 1]))?,
                Dispatch::new(&self.fold, outputs.clone(), &parameters, Grid::Sized([height, count, 1]))?,
            ]);
        }
        gpu.enqueue(dispatches, context)
    }
}
