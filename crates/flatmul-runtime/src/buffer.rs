//! Arrays in a device's memory.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use flatmul_core::backend::Memory;
use flatmul_core::{DType, Layout, Operand, Result};

use crate::view::Raw;
use crate::{Device, View, ViewMut};

/// A contiguous array in a device's memory. Dropping it waits for the work on the device's own stream.
pub struct Buffer {
    /// `None` where the memory is the caller's.
    memory: Option<Arc<dyn Memory>>,
    pub(crate) operand: Operand,
    pub(crate) device: Device,
}

impl Device {
    /// A new buffer of zeros.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let layout = Layout::contiguous(shape)?;
        let memory = self.backend().allocate(layout.count() * dtype.size())?;
        let operand = Operand { address: memory.address(), dtype, layout };
        Ok(Buffer { memory: Some(memory.into()), operand, device: self.clone() })
    }

    /// A new buffer with the type, shape and values of `source`, which may be anywhere.
    pub fn upload(&self, source: View<'_>) -> Result<Buffer> {
        let mut buffer = self.zeros(source.dtype(), source.shape())?;
        buffer.view_mut().write_bytes(&source.bytes()?)?;
        Ok(buffer)
    }
}

impl Buffer {
    /// A buffer over the caller's memory, which it never frees.
    ///
    /// # Safety
    /// `address` is the start of that many initialized elements in `device`'s memory. They outlive the buffer,
    /// any weights prepared in it and all work on them, and in that time are used only through these.
    pub unsafe fn from_raw(
        device: &Device,
        address: *mut c_void,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let operand =
            Operand { address: address.expose_provenance(), dtype, layout: Layout::contiguous(shape)? };
        Ok(Self { memory: None, operand, device: device.clone() })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.operand.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.operand.layout.shape()
    }

    /// The whole buffer, as an input.
    pub fn view(&self) -> View<'_> {
        View(self.raw())
    }

    /// The whole buffer, as an output.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.raw())
    }

    fn raw(&self) -> Raw<'_> {
        let mut raw = Raw::on(&self.device, self.operand);
        raw.owner = self.memory.as_ref();
        raw
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} {:?} on {})", self.dtype(), self.shape(), self.device.id())
    }
}
