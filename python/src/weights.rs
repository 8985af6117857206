//! Weights and their products.

use flatmul::{DType, Format, Fused, Lookup, Matmul, Precision, Quantization, Stored, View};
use flatmul_runtime::unprepared::{self, Ids};
use pyo3::prelude::*;

use crate::adapter::{Adapter, Inputs};
use crate::array::{Array, optional};
use crate::convert::{hand_over, stored, views};
use crate::device::{Device, Plans, bound, released};
use crate::planes::{Layer, read};
use crate::stream::{Stream, run};
use crate::{Failure, Outcome, fused};

/// The types of x and y, the precision, the experts and the most rows.
type Key = ([DType; 2], Option<Precision>, Option<usize>, usize);

/// The count of experts, their ids, those of the inputs, and the count of rows.
type Routing = (usize, Array, Option<Array>, Option<Array>);

#[pyclass(frozen, module = "flatmul._native")]
pub struct Weights {
    plans: Plans<Key, Matmul>,
    lookups: Plans<DType, Lookup>,
    pub fused: Plans<fused::Key, Fused>,
    pub inner: flatmul::Weights,
    /// That of the caller's arrays.
    pub device: Py<Device>,
    /// Where they are, if not on that device.
    adapter: Option<Py<Adapter>>,
    /// On CUDA, the caller's allocation that holds them, unless the caller keeps it alive.
    _memory: Option<Array>,
}

impl Weights {
    pub fn holding(inner: flatmul::Weights, device: Py<Device>) -> Self {
        let (plans, lookups, fused) = Default::default();
        Self { plans, lookups, fused, inner, device, adapter: None, _memory: None }
    }

    /// The device that holds them.
    fn holder(&self) -> Outcome<&flatmul::Device> {
        self.adapter.as_ref().map_or(Ok(&self.device.get().inner), |adapter| adapter.get().device())
    }

    fn of(
        py: Python<'_>,
        (device, adapter): (Py<Device>, Option<Py<Adapter>>),
        siblings: &[Stored<'_>],
        stream: Stream<'_>,
    ) -> Outcome<Self> {
        let (own, siblings) = (device.get(), Vec::from_iter(siblings));
        if let Some(holder) = adapter.as_ref().map(|adapter| adapter.get().device()).transpose()? {
            let inner = released(py, || holder.prepare_siblings(&siblings))?;
            return Ok(Self { adapter, ..Self::holding(inner, device) });
        }
        let bytes = own.inner.prepared_bytes(&siblings)?;
        let allocate = stream.filter(|_| bytes > 0).map(|(_, allocate)| allocate);
        let mut memory = allocate.map(|allocate| allocate.call1((bytes,))?.extract::<Array>()).transpose()?;
        let buffer = match &mut memory {
            None => own.inner.zeros(DType::U8, &[bytes])?,
            // SAFETY: the memory is kept beside the weights, for them alone.
            Some(memory) => unsafe { memory.buffer(own)? },
        };
        let inner = released(py, || own.inner.prepare_in(&siblings, buffer))?;
        Ok(Self { _memory: memory, ..Self::holding(inner, device) })
    }
}

/// One matrix of a stack.
fn matrix<'a>(stack: &View<'a>, index: usize) -> flatmul::Result<View<'a>> {
    stack.narrow(0, index..index + 1)?.reshape(&stack.shape()[1..])
}

/// Each of `arrays` is a stack, with a matrix for each of `global_scales`.
fn siblings<'a>(
    device: &'a Device,
    format: &str,
    arrays: &'a [Array],
    global_scales: &[Option<f32>],
    transposed: bool,
) -> Outcome<Vec<Stored<'a>>> {
    let (format, stacks): (Format, _) = (format.parse()?, views(device, arrays)?);
    let sibling = |(index, &global_scale)| {
        let matrices = stacks.iter().map(|stack| matrix(stack, index)).collect::<Result<Vec<_>, _>>()?;
        let stored = stored(format, &matrices, global_scale)?;
        Ok(if transposed { stored.transposed()? } else { stored })
    };
    global_scales.iter().enumerate().map(sibling).collect()
}

/// [`Weights::matmul`] on the CPU, with what [`siblings`] takes in place of prepared weights.
#[pyfunction]
pub fn multiply_unprepared(
    py: Python<'_>,
    device: &Device,
    weights: (String, Vec<Array>, Vec<Option<f32>>),
    x: Array,
    mut y: Array,
    precision: Option<&str>,
    ids: Option<(Array, Option<Array>)>,
) -> Outcome {
    let ((format, arrays, global_scales), precision) = (weights, precision.map(str::parse).transpose()?);
    let (experts, inputs) = ids.unzip();
    let (experts, inputs) = (experts.map(Array::unsigned), inputs.flatten().map(Array::unsigned));
    let y = y.view_mut(device, arrays.iter().chain([&x]).chain(&experts).chain(&inputs))?;
    let (x, inputs) = (x.view(device)?, optional(&inputs, device)?);
    let ids = optional(&experts, device)?.map(|experts| Ids { experts, inputs });
    device.run_on_host(py, ids.is_some(), || {
        let siblings = siblings(device, &format, &arrays, &global_scales, false)?;
        Ok(unprepared::multiply(&device.inner, &Vec::from_iter(&siblings), x, y, precision, ids)?)
    })
}

#[pymethods]
impl Weights {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "the arrays, and where they go")]
    fn new(
        py: Python<'_>,
        device: Py<Device>,
        format: &str,
        arrays: Vec<Array>,
        global_scales: Vec<Option<f32>>,
        transposed: bool,
        stream: Stream<'_>,
        adapter: Option<Py<Adapter>>,
    ) -> Outcome<Self> {
        let siblings = released(py, || siblings(device.get(), format, &arrays, &global_scales, transposed))?;
        Self::of(py, (device.clone_ref(py), adapter), &siblings, stream)
    }

    /// From layers of another tool's checkpoint, of which several are experts.
    #[staticmethod]
    fn of_checkpoint(
        py: Python<'_>,
        device: Py<Device>,
        config: &str,
        layers: Vec<Layer>,
        stream: Stream<'_>,
        adapter: Option<Py<Adapter>>,
    ) -> Outcome<Self> {
        let quantization = Quantization::from_json(config)?;
        let siblings = released(py, || {
            layers.iter().map(|layer| read(&quantization, layer)).collect::<Outcome<Vec<_>>>()
        })?;
        if siblings.iter().any(|expert| expert.rows() != siblings[0].rows()) {
            return Err(Failure::value("the experts of a stack must have one shape"));
        }
        Self::of(py, (device, adapter), &siblings, stream)
    }

    /// The format, N over all siblings, and K.
    fn describe(&self) -> (String, usize, usize) {
        (self.inner.format().to_string(), self.inner.rows(), self.inner.columns())
    }

    /// Each of `parts` must be one matrix.
    #[staticmethod]
    fn fuse(py: Python<'_>, parts: Vec<Py<Self>>, stream: Stream<'_>) -> Outcome<Self> {
        let first = parts.first().ok_or_else(|| Failure::value("there are no weights to fuse"))?.get();
        parts.iter().try_for_each(|part| part.get().holder().map(drop))?;
        let siblings = released(py, || {
            parts.iter().map(|part| part.get().inner.export()).collect::<Result<Vec<_>, _>>()
        })?;
        let adapter = first.adapter.as_ref().map(|adapter| adapter.clone_ref(py));
        Self::of(py, (first.device.clone_ref(py), adapter), &siblings, stream)
    }

    fn export(&self, py: Python<'_>, sibling: usize, mut outputs: Vec<Array>) -> Outcome {
        self.holder()?;
        released(py, || hand_over(self.device.get(), &self.inner.sibling(sibling)?.export()?, &mut outputs))
    }

    /// Whether a captured product with these weights stays right when the bytes of `new` replace theirs.
    fn can_refill(&self, new: &Self, dtype: &str, precision: Option<&str>) -> Outcome<bool> {
        let (product, precision) =
            (Matmul::new(&self.inner, dtype.parse()?), precision.map(str::parse).transpose()?);
        Ok(precision.into_iter().fold(product, Matmul::precision).can_refill(&new.inner))
    }

    fn lookup(&self, py: Python<'_>, ids: Array, mut y: Array, stream: Stream<'_>) -> Outcome {
        let (device, ids, dtype) = (self.device.get(), ids.unsigned(), y.dtype());
        let plan = self.lookups.get(py, &device.inner, dtype, || Lookup::new(&self.inner, dtype))?;
        run(py, device, &plan, plan.call(ids.view(device)?, y.matrix_mut(device, [&ids])?), stream, true)
    }

    /// Without `routing`, all axes of `x` and `y` but the last count rows.
    #[expect(clippy::too_many_arguments, reason = "the call's operands")]
    fn matmul(
        &self,
        py: Python<'_>,
        x: Array,
        mut y: Array,
        bias: Option<Array>,
        precision: Option<&str>,
        routing: Option<Routing>,
        stream: Stream<'_>,
    ) -> Outcome {
        let (device, precision) = (self.device.get(), precision.map(str::parse).transpose()?);
        let (experts, numbers) = match routing {
            Some((count, ids, inputs, rows)) => (Some(count), [Some(ids), inputs, rows]),
            None => (None, [None, None, None]),
        };
        let [expert_ids, input_ids, row_count] = numbers.map(|own| own.map(Array::unsigned));
        let rows = bound(y.rows(), 64);
        let plan =
            self.plans.get(py, self.holder()?, ([x.dtype(), y.dtype()], precision, experts, rows), || {
                let operation = Matmul::new(&self.inner, x.dtype()).output(y.dtype()).max_rows(rows);
                experts
                    .into_iter()
                    .fold(precision.into_iter().fold(operation, Matmul::precision), Matmul::experts)
            })?;
        let inputs = [&bias, &expert_ids, &input_ids, &row_count].into_iter().flatten().chain([&x]);
        let (x, y) = match experts {
            Some(_) => (x.view(device)?, y.view_mut(device, inputs)?),
            None => (x.matrix(device)?, y.matrix_mut(device, inputs)?),
        };
        let inputs = Inputs {
            x,
            bias: optional(&bias, device)?,
            expert_ids: optional(&expert_ids, device)?,
            input_ids: optional(&input_ids, device)?,
        };
        match (self.adapter.as_ref().map(Py::get), optional(&row_count, device)?) {
            (Some(adapter), None) => released(py, || adapter.multiply(&plan, inputs, y)),
            (Some(_), Some(_)) => Err(Failure::value("weights on wgpu take no count of rows")),
            (None, count) => {
                let call = count.into_iter().fold(inputs.call(&plan, y), |call, count| call.row_count(count));
                run(py, device, &plan, call, stream, experts.is_some())
            }
        }
    }
}
