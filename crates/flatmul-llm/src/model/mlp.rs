//! The MLP that multiplies one product by the activation of another.

use anyhow::Result;
use flatmul::{Activation, Fused, View, ViewMut};

use super::calls::{Scratch, Sink, matrix};
use super::feeder::Feeder;
use super::linear::{FusedProduct, Joints};
use super::setup::Setup;
use super::tensors::Tensors;
use crate::checkpoint::Product;

#[flatmul::kernel]
fn silu_gate(gate: &Row, up: &Row, y: &mut Row) {
    *y = gate * gate.sigmoid() * up;
}

/// What applies the gate.
enum Gate {
    /// The epilogue of the first product.
    Epilogue,
    /// The launch that rotates the second product's input.
    Rotation(Feeder<silu_gate>),
    /// A launch of its own, since the halves of the first product have different formats.
    Separate,
}

pub struct PlannedGated<'m> {
    width: usize,
    activation: Activation,
    gate_and_up: FusedProduct<'m>,
    gate: Gate,
    down: FusedProduct<'m>,
}

impl<'m> PlannedGated<'m> {
    pub fn new(setup: &Setup, rows: usize, tensors: &'m Tensors, joints: Joints<'m>) -> Result<Self> {
        let (gate_and_up, down) = (tensors.linear(Product::GateAndUp)?, tensors.linear(Product::Down)?);
        let activation = setup.config.activation;
        let gate = match gate_and_up.parts.len() {
            _ if down.parts[0].rotation.is_some() && activation == Activation::Silu => {
                Gate::Rotation(Feeder::new(setup, down)?)
            }
            1 => Gate::Epilogue,
            _ => Gate::Separate,
        };
        Ok(Self {
            width: down.parts[0].weights.columns(),
            activation,
            gate_and_up: gate_and_up.plan_fused(setup, (joints.norm, down), |weights, _| {
                let product = Fused::new(setup.matmul(weights, rows));
                if let Gate::Epilogue = gate { product.gate(activation) } else { product }
            })?,
            down: match gate {
                Gate::Rotation(_) => down.plan_fed(setup, rows, joints)?,
                _ => down.plan_output(setup, rows, joints)?,
            },
            gate,
        })
    }

    /// Leaves the gated activation of the rows of `x` in the scratch.
    pub fn open(&self, x: View<'_>, scratch: &mut Scratch, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let (rows, width) = (x.shape()[0], self.width);
        let gated = matrix(&mut scratch.narrow, rows, width)?;
        if let Gate::Epilogue = self.gate {
            return self.gate_and_up.run((x, &mut scratch.rotated), gated, sink);
        }
        let mut wide = matrix(&mut scratch.wide, rows, 2 * width)?;
        self.gate_and_up.run((x, &mut scratch.rotated), wide.view_mut(), sink)?;
        let (gate, up) = (wide.view().narrow(1, 0..width)?, wide.view().narrow(1, width..2 * width)?);
        match &self.gate {
            Gate::Rotation(feeder) => feeder.run((gate, up, gated), (rows, &mut scratch.rotated), sink),
            _ => sink.take(scratch.layers.gate(gate, up, self.activation, gated)),
        }
    }

    /// Gives `y` the output for those rows.
    pub fn close(&self, y: ViewMut<'_>, scratch: &mut Scratch, sink: &mut Sink<'_>) -> flatmul::Result<()> {
        let gated = matrix(&mut scratch.narrow, y.shape()[0], self.width)?;
        self.down.run((gated.view(), &mut scratch.rotated), y, sink)
    }
}
