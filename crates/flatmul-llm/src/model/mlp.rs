//! The MLP that multiplies one product by the activation of another.

use anyhow::Result;
use flatmul::ViewMut;

use super::calls::{Scratch, Sink, matrix};
use super::linear::{Linear, Product};
use super::setup::Setup;
use crate::checkpoint::Config;

pub struct Gated {
    pub gate_and_up: Linear,
    pub down: Linear,
}

/// A [`Gated`] that is ready to run.
pub struct PlannedGated<'m> {
    config: &'m Config,
    gate_and_up: Product<'m>,
    down: Product<'m>,
}

impl Gated {
    pub fn plan<'m>(&'m self, setup: &'m Setup, rows: usize) -> Result<PlannedGated<'m>> {
        let plan = |linear: &'m Linear| linear.plan(&setup.device, |weights| setup.matmul(weights, rows));
        Ok(PlannedGated {
            config: &setup.config,
            gate_and_up: plan(&self.gate_and_up)?,
            down: plan(&self.down)?,
        })
    }
}

impl PlannedGated<'_> {
    /// Replaces the rows of `x` with what the MLP makes of them.
    pub fn run(&self, x: ViewMut<'_>, scratch: &mut Scratch, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let (rows, width) = (x.shape()[0], self.config.intermediate);
        let mut wide = matrix(&mut scratch.wide, rows, 2 * width)?;
        let mut gated = matrix(&mut scratch.narrow, rows, width)?;
        self.gate_and_up.run(x.view(), wide.view_mut(), sink)?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        sink.take(scratch.layers.gate(gate, up, self.config.activation, gated.view_mut()))?;
        self.down.run(gated.view(), x, sink)
    }
}
