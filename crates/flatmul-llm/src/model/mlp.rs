//! The MLP that multiplies one product by the activation of another.

use anyhow::Result;
use flatmul::{Activation, Fused, View, ViewMut};

use super::calls::{Scratch, Sink, matrix};
use super::linear::{FusedProduct, Joints};
use super::setup::Setup;
use super::tensors::Tensors;
use crate::checkpoint::Product;

pub struct PlannedGated<'m> {
    width: usize,
    activation: Activation,
    gate_and_up: FusedProduct<'m>,
    /// Whether that product ends with the gate. It cannot if its halves have different formats.
    gates: bool,
    down: FusedProduct<'m>,
}

impl<'m> PlannedGated<'m> {
    pub fn new(setup: &Setup, rows: usize, tensors: &'m Tensors, joints: Joints<'m>) -> Result<Self> {
        let (gate_and_up, down) = (tensors.linear(Product::GateAndUp)?, tensors.linear(Product::Down)?);
        let (gates, activation) = (gate_and_up.parts.len() == 1, setup.config.activation);
        Ok(Self {
            width: down.parts[0].weights.columns(),
            activation,
            gate_and_up: gate_and_up.plan_fused(setup, (joints.norm, down), |weights, _| {
                let product = Fused::new(setup.matmul(weights, rows));
                if gates { product.gate(activation) } else { product }
            })?,
            gates,
            down: down.plan_output(setup, rows, joints)?,
        })
    }

    /// Leaves the gated activation of the rows of `x` in the scratch.
    pub fn open(&self, x: View<'_>, scratch: &mut Scratch, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let (rows, width) = (x.shape()[0], self.width);
        let gated = matrix(&mut scratch.narrow, rows, width)?;
        if self.gates {
            return self.gate_and_up.run((x, &mut scratch.rotated), gated, sink);
        }
        let mut wide = matrix(&mut scratch.wide, rows, 2 * width)?;
        self.gate_and_up.run((x, &mut scratch.rotated), wide.view_mut(), sink)?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        sink.take(scratch.layers.gate(gate, up, self.activation, gated))
    }

    /// Gives `y` the output for those rows.
    pub fn close(&self, y: ViewMut<'_>, scratch: &mut Scratch, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let gated = matrix(&mut scratch.narrow, y.shape()[0], self.width)?;
        self.down.run((gated.view(), &mut scratch.rotated), y, sink)
    }
}
