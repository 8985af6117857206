//! Weights as checkpoints store them.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use flatmul_core::backend::Converter;
use flatmul_core::dtype::to_floats;
use flatmul_core::format::{Arrays, Container, Global, Offset, Scale};
use flatmul_core::{DType, Encoding, Format, Matrix, Result, ensure, error};

use crate::resident::Resident;
use crate::{Device, View, order};

/// The weights of a product with K inputs and N outputs, in the arrays of a checkpoint.
///
/// It borrows contiguous views, on the host whatever their alignment, and copies other views. If the codes are in a
/// GPU's memory, the weights stay there, and that GPU dequantizes and prepares them.
#[derive(Clone)]
pub struct Stored<'a> {
    pub(crate) held: Held<'a>,
    pub(crate) order: Option<Arc<[u32]>>,
}

#[derive(Clone)]
pub(crate) enum Held<'a> {
    Host(Arrays<'a>),
    Device(Resident<'a>),
}

pub(crate) fn matrix_shape(name: &str, view: &View<'_>) -> Result<[usize; 2]> {
    view.shape()
        .try_into()
        .map_err(|_| error!(Shape, "{name} must have 2 axes, not shape {:?}", view.shape()))
}

pub(crate) fn check_global(format: Format, value: f32) -> Result<()> {
    ensure!(Encoding::new(format, DType::F32).has_global(), Argument, "{format} has no global scale");
    ensure!(
        value.is_finite() && value >= 0.0,
        Argument,
        "a global scale is finite and not negative, not {value}"
    );
    Ok(())
}

impl<'a> Stored<'a> {
    /// `[N, K]` floats.
    pub fn dense(weights: View<'a>) -> Result<Self> {
        let encoding = Encoding::new(Format::dense(weights.dtype())?, weights.dtype());
        Self::of_views(encoding, matrix_shape("weights", &weights)?, &[weights])
    }

    /// Affine weights: u32 `codes` `[N, K * bits / 32]`, and `scales` and `biases` `[N, K / group size]` of one
    /// float type.
    pub fn affine(format: Format, codes: View<'a>, scales: View<'a>, biases: View<'a>) -> Result<Self> {
        let (encoding, [rows, groups]) =
            (affine_encoding(format, &scales)?, matrix_shape("scales", &scales)?);
        Self::of_views(encoding, [rows, groups.saturating_mul(encoding.group)], &[codes, scales, biases])
    }

    /// Affine weights that are packed along N and grouped along K, as metaltile's `qvm` takes them: u32 `codes`
    /// `[K, N * bits / 32]`, and `scales` and `biases` `[K / group size, N]`.
    pub fn affine_by_columns(
        format: Format,
        codes: View<'a>,
        scales: View<'a>,
        biases: View<'a>,
    ) -> Result<Self> {
        let encoding = Encoding { container: Container::ByColumns, ..affine_encoding(format, &scales)? };
        let [groups, rows] = matrix_shape("scales", &scales)?;
        Self::of_views(encoding, [rows, groups.saturating_mul(encoding.group)], &[codes, scales, biases])
    }

    /// Weights without biases, such as `mxfp4`, `nvfp4` or `int4`: u32 `codes` `[N, K * bits / 32]`, and `scales`
    /// `[N, K / group size]`. Scales of eight bits are u8. Those of `intB-gG` and `fp8-gG` have any float type.
    pub fn scaled(format: Format, codes: View<'a>, scales: View<'a>) -> Result<Self> {
        let encoding = with_scales(format, &scales).within(Container::Planes);
        let encoding = encoding.filter(|encoding| encoding.side_planes() == 1);
        let encoding =
            encoding.ok_or_else(|| error!(Argument, "{format} is not stored as codes and scales"))?;
        let [rows, items] = matrix_shape("scales", &scales)?;
        let step = encoding.steps()[1];
        let steps = items / (encoding.row_bytes(step)[1] / encoding.scale.map_or(1, Scale::size));
        Self::of_views(encoding, [rows, steps.saturating_mul(step)], &[codes, scales])
    }

    /// Weights of a format `uintB-gG`, each `(code - zero point) * scale`. The arrays are those of [`Self::affine`], with
    /// `points` in the place of its biases. A zero point is an integer from 0 to `2^B`.
    pub fn with_zero_points(
        format: Format,
        codes: View<'a>,
        scales: View<'a>,
        points: View<'a>,
    ) -> Result<Self> {
        let (encoding, [rows, groups]) = (with_scales(format, &scales), matrix_shape("scales", &scales)?);
        ensure!(encoding.offset == Offset::Point, Argument, "{format} has no zero points");
        let stored = Self::of_views(
            encoding,
            [rows, groups.saturating_mul(encoding.group)],
            &[codes, scales, points],
        )?;
        let top = (1 << encoding.bits()) as f32;
        for point in to_floats(points.dtype(), &points.bytes()?) {
            let is_legal = point.fract() == 0.0 && (0.0..=top).contains(&point);
            ensure!(is_legal, Argument, "{format}: a zero point is an integer from 0 to {top}, not {point}");
        }
        Ok(stored)
    }

    /// A GGUF tensor: u8 `blocks` `[N, bytes in a row]`. `format` is one of GGUF's types, such as `q4_k` or `mxfp4`.
    ///
    /// `tq1_0`, `ptq1_0` and the types `iq1_*`, `iq2_*` and `iq3_*` are expanded to a code for each element when they are prepared. So they
    /// take more memory then, and they are exported as the arrays of [`Self::scaled`].
    pub fn gguf(format: Format, blocks: View<'a>) -> Result<Self> {
        let encoding = Encoding::new(format, DType::F32).within(Container::Blocks);
        let encoding = encoding.ok_or_else(|| error!(Argument, "{format} is not a type of GGUF's blocks"))?;
        let ([rows, bytes], [_, elements]) = (matrix_shape("blocks", &blocks)?, encoding.steps());
        let size = encoding.stored_bytes(1, elements);
        ensure!(
            bytes.is_multiple_of(size),
            Shape,
            "{format}: a row of {bytes} bytes is not whole blocks of {size}"
        );
        Self::of_views(encoding, [rows, (bytes / size).saturating_mul(elements)], &[blocks])
    }

    fn of_views(encoding: Encoding, [rows, columns]: [usize; 2], views: &[View<'a>]) -> Result<Self> {
        encoding.check_shape(rows, columns)?;
        let format = encoding.format;
        let wanted = encoding.arrays(rows, columns).into_iter().flatten().zip(["codes", "scales", "biases"]);
        for (view, ((dtype, shape), name)) in views.iter().zip(wanted) {
            ensure!(view.dtype() == dtype, DType, "{format}: {name} must be {dtype}, not {}", view.dtype());
            ensure!(
                view.shape() == shape,
                Shape,
                "{format}: scales of shape {:?} mean N = {rows} and K = {columns}, so {name} must be {shape:?}, not {:?}",
                views.get(1).unwrap_or(view).shape(),
                view.shape()
            );
        }
        match views[0].0.device {
            Some(device) => Resident::of_views(device, encoding, [rows, columns], views).map(Self::on_device),
            None => read_arrays(encoding, [rows, columns], views).map(Self::on_host),
        }
    }

    pub(crate) fn on_host(arrays: Arrays<'a>) -> Self {
        Self { held: Held::Host(arrays), order: None }
    }

    pub(crate) fn on_device(resident: Resident<'a>) -> Self {
        Self { held: Held::Device(resident), order: None }
    }

    /// The encoding, N and K, and the global scale.
    pub(crate) fn header(&self) -> (Encoding, [usize; 2], Global) {
        match &self.held {
            Held::Host(arrays) => (arrays.encoding(), arrays.shape(), arrays.global),
            Held::Device(Resident { placed, .. }) => (placed.encoding, placed.shape, placed.global),
        }
    }

    /// The arrays on the host, to which they are copied if need be.
    pub(crate) fn arrays(&self) -> Result<Cow<'_, Arrays<'_>>> {
        if let Held::Host(arrays) = &self.held {
            return Ok(Cow::Borrowed(arrays));
        }
        let (encoding, shape, global) = self.header();
        let mut arrays =
            read_arrays(encoding, shape, &Vec::from_iter((0..3).flat_map(|index| self.array(index))))?;
        arrays.global = global;
        Ok(Cow::Owned(arrays))
    }

    /// The device that these weights are on, if it can convert them.
    pub(crate) fn converter(&self) -> Option<(&Resident<'a>, &dyn Converter)> {
        let Held::Device(resident) = &self.held else { return None };
        let converter = resident.device.backend().converter().filter(|_| !resident.placed.encoding.expands());
        Some((resident, converter?))
    }

    /// What the host makes of these weights, in the memory that they are in.
    pub(crate) fn through_host(
        &self,
        convert: impl FnOnce(&Matrix<'_>) -> Result<Matrix<'static>>,
    ) -> Result<Stored<'static>> {
        let converted = Stored::on_host(Arrays::of(convert(&self.arrays()?.matrix())?));
        match &self.held {
            Held::Host(_) => Ok(converted),
            Held::Device(resident) => converted.upload(&resident.device),
        }
    }

    /// A copy in the memory of `device`, which is no host.
    pub(crate) fn upload(&self, device: &Device) -> Result<Stored<'static>> {
        let (encoding, shape, global) = self.header();
        let buffers = (0..3).flat_map(|index| self.array(index)).map(|view| device.upload(view));
        let resident = Resident::of_buffers(encoding, shape, global, buffers.collect::<Result<_>>()?);
        Ok(Stored { held: Held::Device(resident), order: self.order.clone() })
    }

    fn with_global(mut self, global: Global) -> Self {
        match &mut self.held {
            Held::Host(arrays) => arrays.global = global,
            Held::Device(resident) => resident.placed.global = global,
        }
        self
    }

    /// The same arrays, taken as `[K, N]`: the product is then `x · W`, which is MLX's `transpose=false`, and groups
    /// run along N. Doing it again undoes it. Formats without a quantizer, [`Self::affine_by_columns`] and weights
    /// with an order are refused.
    pub fn transposed(self) -> Result<Self> {
        ensure!(self.order.is_none(), Unsupported, "weights with an order cannot be transposed");
        match self.held {
            Held::Host(arrays) => arrays.transposed().map(Self::on_host),
            Held::Device(resident) => resident.transposed().map(Self::on_device),
        }
    }

    /// `nvfp4` weights with MLX's global scale, which is the magnitude that the largest code and scale stand for.
    pub fn with_global_scale(self, largest: f32) -> Result<Self> {
        check_global(self.format(), largest)?;
        Ok(self.with_global(Global::Largest(largest)))
    }

    /// `nvfp4` weights whose scales are all multiplied by `factor`. It replaces a global scale of 2688 times as much.
    pub fn with_global_factor(self, factor: f32) -> Result<Self> {
        check_global(self.format(), factor)?;
        Ok(self.with_global(Global::Factor(factor)))
    }

    /// Weights whose column `j` meets input `order[j]`, as GPTQ's act-order leaves them once its groups are sorted. A
    /// product gathers `x` in that order, with one more launch. It takes no input ids, and there is no [`Lookup`](crate::Lookup).
    pub fn with_order(self, order: &[u32]) -> Result<Self> {
        ensure!(!self.is_transposed(), Unsupported, "transposed weights cannot have an order");
        Ok(Self { order: order::checked(order, self.columns())?, ..self })
    }

    /// What [`Self::with_order`] was given, unless that changes nothing.
    pub fn order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    /// The format.
    pub fn format(&self) -> Format {
        self.header().0.format
    }

    /// N, the number of outputs.
    pub fn rows(&self) -> usize {
        self.header().1[0]
    }

    /// K, the number of inputs.
    pub fn columns(&self) -> usize {
        self.header().1[1]
    }

    /// Whether the first axis of its arrays runs along K.
    pub fn is_transposed(&self) -> bool {
        self.header().0.container.has_k_first()
    }

    fn array(&self, index: usize) -> Option<View<'_>> {
        let (dtype, shape) = self.header().0.arrays(self.rows(), self.columns())[index]?;
        let view = match &self.held {
            Held::Host(arrays) => View::from_bytes(arrays.bytes()[index], dtype, &shape),
            Held::Device(resident) => resident.view(index, dtype, &shape),
        };
        Some(view.expect("the bytes fit the shape"))
    }

    /// The packed codes, the floats of a dense format, or GGUF's blocks.
    pub fn codes(&self) -> View<'_> {
        self.array(0).expect("every container has a first array")
    }

    /// The scales, if they have an array of their own.
    pub fn scales(&self) -> Option<View<'_>> {
        self.array(1)
    }

    /// The groups' biases or zero points, if they have an array of their own.
    pub fn biases(&self) -> Option<View<'_>> {
        self.array(2)
    }

    /// What [`Self::with_global_scale`] was given.
    pub fn global_scale(&self) -> Option<f32> {
        if let Global::Largest(largest) = self.header().2 { Some(largest) } else { None }
    }

    /// What all scales are multiplied by: 1 unless there is a global scale or factor.
    pub fn global_factor(&self) -> f32 {
        self.header().2.factor()
    }

    /// [`Self::dequantize_to`] the type of affine scales or of dense weights, and otherwise to f32.
    pub fn dequantize(&self) -> Result<Stored<'static>> {
        self.dequantize_to(self.header().0.dtype())
    }

    /// The dense matrix, bit for bit as MLX's CPU back end or GGUF's reader computes it. It is transposed if this is,
    /// has its columns in the order of the inputs, and lies in the same memory.
    pub fn dequantize_to(&self, dtype: DType) -> Result<Stored<'static>> {
        let Some((from, converter)) = self.converter().filter(|_| self.order.is_none()) else {
            return self.through_host(|matrix| {
                let mut dense = matrix.dequantize(dtype)?;
                self.order().inspect(|order| order::undo(order, &mut dense));
                Ok(dense)
            });
        };
        let dense = from.room_for(from.placed.encoding.dequantized(dtype)?, Global::None)?;
        // SAFETY: both are whole arrays on the converter's device, and only we have the new ones.
        unsafe { converter.dequantize(&from.placed, &dense.placed)? };
        Ok(Stored::on_device(dense))
    }
}

/// `format`, with scales of this array's type if it leaves that open.
fn with_scales(format: Format, scales: &View<'_>) -> Encoding {
    Encoding::new(format, if scales.dtype().is_float() { scales.dtype() } else { DType::F32 })
}

fn affine_encoding(format: Format, scales: &View<'_>) -> Result<Encoding> {
    ensure!(format.is_affine(), Argument, "{format} is not an affine format");
    ensure!(scales.dtype().is_float(), DType, "{format}: scales must be floats, not {}", scales.dtype());
    Ok(Encoding::new(format, scales.dtype()))
}

fn read_arrays<'a>(
    encoding: Encoding,
    [rows, columns]: [usize; 2],
    views: &[View<'a>],
) -> Result<Arrays<'a>> {
    let mut bytes = <[Cow<'a, [u8]>; 3]>::default();
    for (bytes, view) in bytes.iter_mut().zip(views) {
        *bytes = view.bytes()?;
    }
    Arrays::new(encoding, rows, columns, bytes)
}

/// It compares bytes, wherever they are. Weights on a device that has failed equal none.
impl PartialEq for Stored<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
            && matches!((self.arrays(), other.arrays()), (Ok(ours), Ok(theirs)) if ours == theirs)
    }
}

impl fmt::Debug for Stored<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} rows of {}, {})", self.rows(), self.columns(), self.header().0)
    }
}
