//! Stored weights in the memory of a device that is not the host.

use std::marker::PhantomData;
use std::sync::Arc;

use flatmul_core::format::{Global, Placed};
use flatmul_core::{DType, Encoding, Layout, Operand, Result};

use crate::view::Raw;
use crate::{Buffer, Device, View};

/// Each array is contiguous and aligned, and is either borrowed for `'a` or one of the buffers.
#[derive(Clone)]
pub(crate) struct Resident<'a> {
    pub(crate) device: Device,
    pub(crate) placed: Placed,
    _buffers: Arc<[Buffer]>,
    _borrowed: PhantomData<View<'a>>,
}

impl<'a> Resident<'a> {
    /// `views` are the encoding's arrays. Those that `device` cannot read as they are get copied.
    pub(crate) fn of_views(
        device: &Device,
        encoding: Encoding,
        shape: [usize; 2],
        views: &[View<'a>],
    ) -> Result<Self> {
        let (mut addresses, mut buffers) = ([0; 3], Vec::new());
        for (address, &view) in addresses.iter_mut().zip(views) {
            *address = match view.0.for_device(device, "an array") {
                Ok(operand) if operand.layout.is_contiguous() => operand.address,
                _ => {
                    buffers.push(device.upload(view)?);
                    buffers[buffers.len() - 1].operand.address
                }
            };
        }
        let placed = Placed { encoding, shape, addresses, global: Global::None };
        Ok(Self { device: device.clone(), placed, _buffers: buffers.into(), _borrowed: PhantomData })
    }

    /// `buffers` are the encoding's arrays, on one device.
    pub(crate) fn of_buffers(
        encoding: Encoding,
        shape: [usize; 2],
        global: Global,
        buffers: Vec<Buffer>,
    ) -> Self {
        let addresses =
            std::array::from_fn(|index| buffers.get(index).map_or(0, |buffer| buffer.operand.address));
        let placed = Placed { encoding, shape, addresses, global };
        Self { device: buffers[0].device.clone(), placed, _buffers: buffers.into(), _borrowed: PhantomData }
    }

    /// New arrays for a matrix of this shape.
    pub(crate) fn room_for(&self, encoding: Encoding, global: Global) -> Result<Resident<'static>> {
        let shape @ [rows, columns] = self.placed.shape;
        let arrays = encoding.arrays(rows, columns).into_iter().flatten();
        let buffers = arrays.map(|(dtype, shape)| self.device.zeros(dtype, &shape));
        Ok(Resident::of_buffers(encoding, shape, global, buffers.collect::<Result<_>>()?))
    }

    pub(crate) fn transposed(mut self) -> Result<Self> {
        self.placed.encoding = self.placed.encoding.transposed()?;
        self.placed.shape.reverse();
        self.placed.encoding.check_shape(self.placed.shape[0], self.placed.shape[1]).map(|()| self)
    }

    /// `dtype` and `shape` are those of array number `index`.
    pub(crate) fn view(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<View<'_>> {
        let operand =
            Operand { address: self.placed.addresses[index], dtype, layout: Layout::contiguous(shape)? };
        Ok(View(Raw::on(&self.device, operand)))
    }
}
