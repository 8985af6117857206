//! The host's side of top.wgsl.

use std::sync::Arc;

use flatmul_core::backend::Source;
use flatmul_core::problem::{ArgmaxOperands, TopKOperands};
use flatmul_core::{Operand, Result, declare};

use crate::Hardware;
use crate::gpu::{Dispatch, Gpu, Grid, Program};
use crate::shader::{NUMBERS, REDUCE, Settings};

static FILES: [&str; 3] = [NUMBERS, REDUCE, include_str!("top.wgsl")];

declare! {
    /// What is written beside each index.
    #[derive(Clone, Copy)]
    enum Softmax {
        OverAll,
        OverPicks,
        /// The logarithm of that over all.
        Logarithm,
    }

    struct Top {
        rows: u32,
        columns: u32,
        picks: u32,
        softmax: Softmax,
    }
}

pub fn source(hardware: &Hardware) -> Source {
    Settings::on(hardware).parameters::<Top>().over(&FILES)
}

fn dispatch(
    gpu: &Gpu,
    program: &Arc<Program>,
    softmax: Softmax,
    [x, indices, probabilities]: [&Operand; 3],
) -> Result<Dispatch> {
    let ([rows, columns], [_, picks]) = (x.shape(), indices.shape());
    let bindings = [
        gpu.array("x", x)?,
        gpu.array("the indices", indices)?,
        gpu.array("the probabilities", probabilities)?,
    ];
    let top = Top { rows: rows as u32, columns: columns as u32, picks: picks as u32, softmax };
    Dispatch::new(program, bindings, &top, Grid::folded(rows))
}

pub fn argmax(gpu: &Gpu, program: &Arc<Program>, operands: &ArgmaxOperands) -> Result<Dispatch> {
    let ArgmaxOperands { x, indices, log_probabilities } = operands;
    let column = |array: &Operand| {
        array.layout.reshape(&[array.layout.count(), 1]).map(|layout| Operand { layout, ..*array })
    };
    dispatch(gpu, program, Softmax::Logarithm, [x, &column(indices)?, &column(log_probabilities)?])
}

pub fn top_k(gpu: &Gpu, program: &Arc<Program>, operands: &TopKOperands) -> Result<Dispatch> {
    let TopKOperands { x, renormalize, indices, probabilities } = operands;
    let softmax = if *renormalize { Softmax::OverPicks } else { Softmax::OverAll };
    dispatch(gpu, program, softmax, [x, indices, probabilities])
}
