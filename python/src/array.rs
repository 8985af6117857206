//! The caller's arrays as views.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use flatmul::{Buffer, DType, View, ViewMut};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods, npyffi};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::described::Described;
use crate::device::Device;
use crate::{Failure, Outcome, dlpack};

fn describe(array: &Bound<'_, PyUntypedArray>) -> Outcome<Described> {
    let own = array.dtype();
    let dtype = match (own.kind(), own.itemsize()) {
        _ if own.is_native_byteorder() == Some(false) => None,
        (b'f', 4) => Some(DType::F32),
        (b'f', 2) => Some(DType::F16),
        (b'i', 4) => Some(DType::I32),
        (b'u', 4) => Some(DType::U32),
        (b'u' | b'b', 1) => Some(DType::U8),
        (_, 2) if own.typeobj().name()? == "bfloat16" => Some(DType::BF16),
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| Failure::value(format!("no kernel takes arrays of {own}")))?;
    // SAFETY: the pointer is that of a live array, and we hold the GIL.
    let npyffi::PyArrayObject_fields { data, flags, .. } =
        unsafe { &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr()) };
    let size = dtype.size() as isize;
    // One that is not whole elements is refused with the negative ones.
    let strides =
        array.strides().iter().map(|stride| if stride % size == 0 { stride / size } else { -1 }).collect();
    let (address, writable) = (data.expose_provenance(), flags & npyffi::NPY_ARRAY_WRITEABLE != 0);
    Ok(Described { address, dtype, shape: array.shape().to_vec(), strides, gpu: None, writable })
}

/// A NumPy array or a DLPack capsule, which it keeps alive.
pub struct Array {
    own: Described,
    strides: Vec<usize>,
    _owner: Py<PyAny>,
}

impl FromPyObject<'_, '_> for Array {
    type Error = Failure;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Outcome<Self> {
        let mut own = match object.cast::<PyCapsule>() {
            Ok(capsule) => dlpack::describe(&capsule)?,
            Err(_) => describe(&*object.cast::<PyUntypedArray>().map_err(PyErr::from)?)?,
        };
        let is_empty = own.shape.contains(&0);
        let stride = |(&size, &stride): (&usize, &isize)| match size {
            _ if size == 1 || is_empty => Some(1),
            _ => usize::try_from(stride).ok(),
        };
        let strides = own.shape.iter().zip(&own.strides).map(stride).collect::<Option<_>>();
        let strides = strides
            .ok_or_else(|| Failure::value("an array's strides are negative, or not whole elements"))?;
        if is_empty {
            own.address = own.dtype.size();
        } else if own.address == 0 {
            return Err(Failure::value("an array has no memory"));
        }
        Ok(Self { own, strides, _owner: object.to_owned().unbind() })
    }
}

impl Array {
    pub fn dtype(&self) -> DType {
        self.own.dtype
    }

    /// The size of an axis, or 0 if there is none.
    pub fn size(&self, axis: usize) -> usize {
        self.own.shape.get(axis).copied().unwrap_or(0)
    }

    /// The product of the sizes of all axes but the last.
    pub fn rows(&self) -> usize {
        self.own.shape.iter().rev().skip(1).fold(1, |rows, &size| rows.saturating_mul(size))
    }

    /// The size of the last axis, or 0 if there is none.
    pub fn columns(&self) -> usize {
        self.own.shape.last().copied().unwrap_or(0)
    }

    /// [`Self::view`], with all axes but the last as one. That is quicker here than in Python.
    pub fn matrix<'a>(&'a self, device: &'a Device) -> Outcome<View<'a>> {
        let view = self.view(device)?;
        Ok(if self.own.shape.len() == 2 { view } else { view.reshape(&[self.rows(), self.columns()])? })
    }

    /// The same of [`Self::view_mut`].
    pub fn matrix_mut<'a, 'b>(
        &'a mut self,
        device: &'a Device,
        inputs: impl IntoIterator<Item = &'b Self>,
    ) -> Outcome<ViewMut<'a>> {
        let shape = [self.rows(), self.columns()];
        let view = self.view_mut(device, inputs)?;
        Ok(if view.shape().len() == 2 { view } else { view.reshape(&shape)? })
    }

    /// All its bytes, which must be contiguous.
    ///
    /// # Safety
    /// As for [`Buffer::from_raw`].
    pub unsafe fn buffer(&mut self, device: &Device) -> Outcome<Buffer> {
        let bytes = self.size(0);
        let address = self.view_mut(device, [])?.reshape(&[bytes])?.strided(0, &[bytes], &[1])?.address();
        // SAFETY: those are at least `bytes` contiguous bytes, and the caller answers for their use.
        Ok(unsafe { Buffer::from_raw(&device.inner, address, DType::U8, &[bytes])? })
    }

    /// An i32 that is negative is as far out of range as a u32.
    pub fn unsigned(mut self) -> Self {
        if self.own.dtype == DType::I32 {
            self.own.dtype = DType::U32;
        }
        self
    }

    /// From the first element to the end of the last.
    fn extent(&self) -> Range<usize> {
        let Described { address, dtype, shape, .. } = &self.own;
        let reach = |end: usize, (size, &stride): (&usize, &usize)| {
            end.saturating_add((size - 1).saturating_mul(stride).saturating_mul(dtype.size()))
        };
        match shape.contains(&0) {
            true => 0..0,
            false => *address..shape.iter().zip(&self.strides).fold(address + dtype.size(), reach),
        }
    }

    fn check_place(&self, device: &Device) -> Outcome {
        let name = |gpu: Option<usize>| gpu.map_or("the CPU".into(), |ordinal| format!("cuda:{ordinal}"));
        match self.own.gpu == device.gpu {
            true => Ok(()),
            false => Err(Failure::value(format!(
                "an array is on {}, and the call on {}",
                name(self.own.gpu),
                name(device.gpu)
            ))),
        }
    }

    pub fn view<'a>(&'a self, device: &'a Device) -> Outcome<View<'a>> {
        self.check_place(device)?;
        let Described { address, dtype, shape, .. } = &self.own;
        // SAFETY: the owner vouches for the elements, and is kept. As with NumPy's own functions, the caller must not
        // write them from another thread meanwhile.
        Ok(unsafe {
            View::from_raw(
                &device.inner,
                with_exposed_provenance_mut(*address),
                *dtype,
                shape,
                &self.strides,
            )?
        })
    }

    /// `inputs` are all the other arrays of the call.
    pub fn view_mut<'a, 'b>(
        &'a mut self,
        device: &'a Device,
        inputs: impl IntoIterator<Item = &'b Self>,
    ) -> Outcome<ViewMut<'a>> {
        self.check_place(device)?;
        let (Described { address, dtype, shape, writable, .. }, own) = (&self.own, self.extent());
        if !writable {
            return Err(Failure::value("the output is read-only"));
        } else if inputs
            .into_iter()
            .map(Self::extent)
            .any(|other| other.start < own.end && own.start < other.end)
        {
            return Err(Failure::value("the output overlaps an input"));
        }
        // SAFETY: as in `view`, and no other array of the call reaches these elements.
        Ok(unsafe {
            ViewMut::from_raw(
                &device.inner,
                with_exposed_provenance_mut(*address),
                *dtype,
                shape,
                &self.strides,
            )?
        })
    }
}

/// [`Array::view`], for one that a call may lack.
pub fn optional<'a>(array: &'a Option<Array>, device: &'a Device) -> Outcome<Option<View<'a>>> {
    array.as_ref().map(|array| array.view(device)).transpose()
}
