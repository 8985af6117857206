//! Weights in a device's own layout.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use flatmul_core::backend::ALIGNMENT;
use flatmul_core::format::{Arrays, Global};
use flatmul_core::packing::{Joined, Magnitudes, Part};
use flatmul_core::problem::Upcoming;
use flatmul_core::{DType, Format, Packing, Result, ensure, error};

use crate::binder::Binder;
use crate::order::Order;
use crate::{Buffer, Device, Stored};

/// A matrix of N rows and K columns, repacked without loss for one device. It never changes, and clones share it.
///
/// The layout is not stable between releases or devices: store what [`Self::export`] gives.
#[derive(Clone)]
pub struct Weights {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) part: Part,
    pub(crate) siblings: Arc<[Sibling]>,
    pub(crate) order: Option<Arc<Order>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Sibling {
    first: usize,
    pub(crate) rows: usize,
    pub(crate) global: Global,
}

/// The CPU's kernels need no more than a cache line, which is what most allocators of tensors give.
const HOST_ALIGNMENT: usize = 64;

impl Device {
    /// Repacks weights for this device. A GPU repacks those that are in its memory itself.
    pub fn prepare(&self, weights: &Stored<'_>) -> Result<Weights> {
        self.prepare_siblings(&[weights])
    }

    /// Repacks matrices of one format, scale type, orientation and K as one, such as Q, K and V. Its product is their
    /// products side by side, from one launch. [`Weights::sibling`] gives each alone, with the same bits.
    ///
    /// Siblings that differ in their [order](Stored::with_order) can be multiplied only alone, or as different experts.
    pub fn prepare_siblings(&self, siblings: &[&Stored<'_>]) -> Result<Weights> {
        self.prepare_in(siblings, self.zeros(DType::U8, &[self.prepared_bytes(siblings)?])?)
    }

    /// The size of the buffer that [`Self::prepare_in`] needs.
    pub fn prepared_bytes(&self, siblings: &[&Stored<'_>]) -> Result<usize> {
        Ok(self.backend().packed_bytes(&self.packing(siblings)?))
    }

    /// [`Self::prepare_siblings`], into the start of the caller's buffer. Its address must be a multiple of 256, or on the CPU of 64.
    pub fn prepare_in(&self, siblings: &[&Stored<'_>], mut buffer: Buffer) -> Result<Weights> {
        let (mut packing, backend) = (self.packing(siblings)?, self.backend());
        let address = self.room_for(&packing, &mut buffer)?;
        let resident = siblings.iter().map(|stored| stored.converter().filter(|(on, _)| on.device.is(self)));
        // SAFETY: we own the buffer, which is this device's memory and long enough. The siblings are borrowed.
        packing.magnitudes = unsafe {
            match resident.map(|on| Some(on?.0.placed)).collect::<Option<Vec<_>>>().zip(backend.converter()) {
                Some((placed, converter)) => converter.prepare(&packing, &placed, address)?,
                None => self.pack_on_host(&packing, siblings, address)?,
            }
        };
        let headers = siblings.iter().map(|stored| stored.header());
        self.weights_in(
            buffer,
            packing,
            headers.map(|(_, [rows, _], global)| (rows, global)),
            &Vec::from_iter(siblings.iter().map(|stored| stored.order.clone())),
        )
    }

    /// The address of `buffer`, if it can hold such weights.
    pub(crate) fn room_for(&self, packing: &Packing, buffer: &mut Buffer) -> Result<usize> {
        let (backend, operand) =
            (self.backend(), buffer.view_mut().0.for_device(self, "prepare: the buffer")?);
        let (bytes, room) = (backend.packed_bytes(packing), operand.layout.count() * operand.dtype.size());
        ensure!(room >= bytes, Shape, "prepare: the weights need {bytes} bytes, and the buffer has {room}");
        let alignment = if backend.is_host() { HOST_ALIGNMENT } else { ALIGNMENT };
        ensure!(
            operand.address.is_multiple_of(alignment),
            Placement,
            "prepare: the buffer is not aligned to {alignment}"
        );
        Ok(operand.address)
    }

    /// `buffer` has [room](Self::room_for) for them. Each sibling is its rows and its global scale. There is an order for
    /// each, or one for all.
    pub(crate) fn weights_in(
        &self,
        mut buffer: Buffer,
        packing: Packing,
        siblings: impl Iterator<Item = (usize, Global)>,
        orders: &[Option<Arc<[u32]>>],
    ) -> Result<Weights> {
        buffer.device = self.clone();
        let siblings = siblings.scan(0, |end, (rows, global)| {
            *end += rows;
            Some(Sibling { first: *end - rows, rows, global })
        });
        let siblings: Arc<[Sibling]> = siblings.collect();
        let order = Order::on(self, siblings.iter().map(|sibling| sibling.rows), orders)?;
        Ok(Weights { buffer: Arc::new(buffer), part: Part::whole(packing), siblings, order })
    }

    /// # Safety
    /// The layout's bytes at `address` are this device's, and the caller may write them.
    unsafe fn pack_on_host(
        &self,
        packing: &Packing,
        siblings: &[&Stored<'_>],
        address: usize,
    ) -> Result<Magnitudes> {
        let arrays = siblings.iter().map(|stored| stored.arrays()).collect::<Result<Vec<_>>>()?;
        let matrices = Vec::from_iter(arrays.iter().map(|arrays| arrays.matrix()));
        let (joined, backend) = (Joined::new(&matrices)?, self.backend());
        let bytes = backend.packed_bytes(packing);
        if backend.is_host() && bytes > 0 {
            // SAFETY: the caller's condition, and the memory is the host's.
            let packed = unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), bytes)
            };
            packed.fill(0);
            backend.pack(packing, &joined, packed);
        } else {
            let mut packed = vec![0; bytes];
            backend.pack(packing, &joined, &mut packed);
            // SAFETY: the caller's condition.
            unsafe { backend.write(address, &packed)? };
        }
        Ok(backend.magnitudes(&joined))
    }

    /// With typical magnitudes, on which no layout depends.
    pub(crate) fn packing(&self, siblings: &[&Stored<'_>]) -> Result<Packing> {
        let headers = siblings.iter().map(|stored| stored.header());
        let (encoding, [rows, columns]) =
            Joined::shape(headers.map(|(encoding, shape, _)| (encoding.once_read(), shape)))?;
        let segments = self.backend().segments(encoding, rows, columns);
        Ok(Packing { encoding, rows, columns, magnitudes: Magnitudes::TYPICAL, segments })
    }
}

impl Weights {
    /// The device that these weights are on.
    pub fn device(&self) -> &Device {
        &self.buffer.device
    }

    /// The format.
    pub fn format(&self) -> Format {
        self.part.packing.encoding.format
    }

    /// N, the number of outputs.
    pub fn rows(&self) -> usize {
        self.part.rows
    }

    /// K, the number of inputs.
    pub fn columns(&self) -> usize {
        self.part.packing.columns
    }

    /// One of the matrices that were prepared together. It shares their memory.
    pub fn sibling(&self, index: usize) -> Result<Self> {
        let Some(&sibling) = self.siblings.get(index) else {
            return Err(error!(Argument, "there is no sibling {index} among {}", self.siblings.len()));
        };
        let part = Part { first: sibling.first, rows: sibling.rows, ..self.part };
        let order = self.order.as_ref().and_then(|order| order.of_sibling(index));
        Ok(Self { part, siblings: [sibling].into(), order, ..self.clone() })
    }

    /// The very arrays that were prepared, on the host. Siblings come joined along N, unless their global scales or their orders
    /// differ: then each must be exported alone.
    pub fn export(&self) -> Result<Stored<'static>> {
        let (Part { packing, first, rows }, global) = (self.part, self.siblings[0].global);
        ensure!(
            self.siblings.iter().all(|sibling| sibling.global == global),
            Unsupported,
            "export: these siblings have different global scales, so export each alone"
        );
        let order = self.order.as_ref().and_then(|order| order.shared());
        ensure!(
            order.is_some() == self.order.is_some(),
            Unsupported,
            "export: these siblings have different orders (act-order), so export each alone"
        );
        let mut matrix = self.device().backend().unpack(&packing, &self.packed()?, first..first + rows);
        matrix.global = global;
        Ok(Stored { order, ..Stored::on_host(Arrays::of(matrix)) })
    }

    pub(crate) fn packed(&self) -> Result<Cow<'_, [u8]>> {
        let mut whole = self.buffer.view();
        whole.0.operand.dtype = DType::U8;
        whole.0.operand.layout =
            flatmul_core::Layout::contiguous(&[self.device().backend().packed_bytes(&self.part.packing)])?;
        whole.bytes()
    }

    /// `count` copies, each in memory of its own.
    pub(crate) fn copies(&self, count: usize) -> Result<Vec<Self>> {
        let packed = self.packed()?;
        let source = crate::View::from_slice(&packed, &[packed.len()])?;
        (0..count)
            .map(|_| Ok(Self { buffer: Arc::new(self.device().upload(source)?), ..self.clone() }))
            .collect()
    }

    /// These weights as those of the product after a call. A recording of that call keeps them alive.
    pub(crate) fn upcoming<'a>(&'a self, binder: &mut Binder<'a>) -> Result<Upcoming> {
        let (weights, memory) = (self.part_on(binder.device)?, self.buffer.view().0);
        // Whoever made weights in memory of their own keeps that alive for them.
        if memory.owner.is_some() {
            binder.bind(memory, "the next weights")?;
        }
        Ok(Upcoming { address: memory.operand.address, weights })
    }

    /// These weights' part, for an operation of `device`.
    pub(crate) fn part_on(&self, device: &Device) -> Result<Part> {
        let own = self.device();
        ensure!(
            own.is(device),
            Placement,
            "the weights were prepared by another device ({}) than this {}",
            own.id(),
            device.id()
        );
        Ok(self.part)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let encoding = self.part.packing.encoding;
        write!(
            f,
            "Weights({} rows of {}, {encoding}, on {})",
            self.rows(),
            self.columns(),
            self.device().id()
        )
    }
}
