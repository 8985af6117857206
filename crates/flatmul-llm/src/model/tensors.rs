//! The loaded tensors of a block, or those outside the blocks.

use std::collections::HashMap;

use anyhow::{Context, Result};
use flatmul::{Buffer, DType, Format, View, quantize};

use super::linear::Linear;
use super::setup::Setup;
use crate::checkpoint::{Product, Purpose};

/// Floats on the host, with a type that holds them. Plans upload them in the form that their kernels take.
pub struct Floats {
    pub dtype: DType,
    pub values: Vec<f32>,
}

impl Floats {
    pub fn upload(&self, setup: &Setup) -> Result<Buffer> {
        let row =
            quantize(View::from_slice(&self.values, &[1, self.values.len()])?, Format::dense(self.dtype)?)?;
        Ok(setup.device.upload(row.codes().reshape(&[self.values.len()])?)?)
    }
}

pub struct Tensors {
    /// In the order in which the config lists them.
    pub linears: Vec<(Product, Linear)>,
    pub vectors: HashMap<Purpose, Floats>,
}

impl Tensors {
    pub fn find(&self, product: Product) -> Option<&Linear> {
        self.linears.iter().find(|own| own.0 == product).map(|own| &own.1)
    }

    pub fn linear(&self, product: Product) -> Result<&Linear> {
        self.find(product).with_context(|| format!("the model lacks the product {product:?}"))
    }

    pub fn vector(&self, purpose: Purpose) -> Result<&Floats> {
        self.vectors.get(&purpose).with_context(|| format!("the model lacks the vector {purpose:?}"))
    }

    /// A vector on the device, if there is one.
    pub fn uploaded(&self, setup: &Setup, purpose: Purpose) -> Result<Option<Buffer>> {
        self.vectors.get(&purpose).map(|own| own.upload(setup)).transpose()
    }
}
