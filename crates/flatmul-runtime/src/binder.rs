//! The one gate through which views become a call's operands.

use std::sync::Arc;

use flatmul_core::backend::Memory;
use flatmul_core::{Operand, Result, ensure};

use crate::Device;
use crate::view::Raw;

/// More than the operands of any call.
const MAX_OWNERS: usize = 20;

/// Checks that views suit a device, and notes whose memory they are.
pub(crate) struct Binder<'a> {
    pub(crate) device: &'a Device,
    owners: [Option<&'a Arc<dyn Memory>>; MAX_OWNERS],
    /// The views so far. Options that are set again and again can make this exceed the owners.
    count: usize,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(device: &'a Device) -> Self {
        Self { device, owners: [None; MAX_OWNERS], count: 0 }
    }

    pub(crate) fn bind(&mut self, view: Raw<'a>, name: &str) -> Result<Operand> {
        let operand = view.for_device(self.device, name)?;
        if let Some(owner) = self.owners.get_mut(self.count) {
            *owner = view.owner;
        }
        self.count += 1;
        Ok(operand)
    }

    pub(crate) fn bind_groups(&mut self, scales: Raw<'a>, biases: Raw<'a>) -> Result<Option<[Operand; 2]>> {
        Ok(Some([self.bind(scales, "the scales")?, self.bind(biases, "the biases")?]))
    }

    /// The allocations of all the views, if each has one.
    pub(crate) fn owners(&self) -> Result<impl Iterator<Item = &'a Arc<dyn Memory>>> {
        let owners = self.owners.into_iter().flatten();
        ensure!(self.count <= MAX_OWNERS, Argument, "a recorded call takes at most {MAX_OWNERS} views");
        ensure!(
            owners.clone().count() == self.count,
            Placement,
            "a recording cannot keep the caller's own memory alive"
        );
        Ok(owners)
    }
}
