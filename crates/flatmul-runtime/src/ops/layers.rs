//! The operations between a transformer's products.

use flatmul_core::problem::{self, LayerOperands};
use flatmul_core::{Activation, DType, Pairing, Result};

use crate::plan::sealed::Describe;
use crate::{Call, Device, Operation, Plan, View, ViewMut};

/// RMS norm, rope, gated activation, residual add and copy, for any shape. One plan serves them all.
///
/// Each works row by row in f32 and rounds once, so a row's bits do not depend on the other rows. Except in a
/// copy, the last axis of an operand has stride 1.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Layers(problem::Layers);

impl Layers {
    /// The operations for activations of the float type `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self(problem::Layers { dtype })
    }
}

impl Operation for Layers {}

impl Describe for Layers {
    type Problem = problem::Layers;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.0)
    }
}

impl Plan<Layers> {
    /// `y = x / sqrt(mean(x²) + epsilon) * weight`, for `x` and `y` `[M, C]` and `weight` `[C]` of any float type.
    pub fn rms_norm<'a>(
        &'a self,
        x: View<'a>,
        weight: View<'a>,
        epsilon: f32,
        y: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|device| {
            Ok(LayerOperands::RmsNorm {
                x: x.0.for_device(device, "rms_norm: x")?,
                weight: weight.0.for_device(device, "rms_norm: weight")?,
                epsilon,
                y: y.0.for_device(device, "rms_norm: y")?,
            })
        })
    }

    /// Rotates the first `R` elements of each head of `x` `[M, H, D]`, in place, to the u32 `positions` `[M]`.
    ///
    /// `table` is f32 `[P, R]`: for each position, `R/2` cosines and then `R/2` sines. A position that is not
    /// below `P` makes those elements zero, and shows in [`Device::take_status`].
    pub fn rope<'a>(
        &'a self,
        x: ViewMut<'a>,
        positions: View<'a>,
        table: View<'a>,
        pairing: Pairing,
    ) -> Call<'a, Layers> {
        self.call_with(|device| {
            Ok(LayerOperands::Rope {
                x: x.0.for_device(device, "rope: x")?,
                positions: positions.0.for_device(device, "rope: positions")?,
                table: table.0.for_device(device, "rope: table")?,
                pairing,
            })
        })
    }

    /// `y = activation(gate) * up`, all `[M, C]`.
    pub fn gate<'a>(
        &'a self,
        gate: View<'a>,
        up: View<'a>,
        activation: Activation,
        y: ViewMut<'a>,
    ) -> Call<'a, Layers> {
        self.call_with(|device| {
            Ok(LayerOperands::Gate {
                gate: gate.0.for_device(device, "gate: gate")?,
                up: up.0.for_device(device, "gate: up")?,
                activation,
                y: y.0.for_device(device, "gate: y")?,
            })
        })
    }

    /// `y += x`, both `[M, C]`.
    pub fn add<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a, Layers> {
        self.call_with(|device| {
            Ok(LayerOperands::Add {
                x: x.0.for_device(device, "add: x")?,
                y: y.0.for_device(device, "add: y")?,
            })
        })
    }

    /// `y = x`, for equal shapes of up to 4 axes, with any strides and between any float types. This appends
    /// keys and values to a cache.
    pub fn copy<'a>(&'a self, x: View<'a>, y: ViewMut<'a>) -> Call<'a, Layers> {
        self.call_with(|device| {
            Ok(LayerOperands::Copy {
                x: x.0.for_device(device, "copy: x")?,
                y: y.0.for_device(device, "copy: y")?,
            })
        })
    }
}
