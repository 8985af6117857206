//! Operations that are written with `#[flatmul::kernel]`.

use std::fmt;
use std::marker::PhantomData;

use flatmul_core::planner::Choice;
use flatmul_core::problem::{self, LayerOperands, Problem};
use flatmul_core::rowwise::{Function, FunctionOperands, MAX_ARRAYS, MAX_SCALARS};
use flatmul_core::{DType, Result};

use crate::binder::Binder;
use crate::plan::sealed::Describe;
use crate::view::Raw;
use crate::{Call, Device, DeviceId, Operation, Plan, View, ViewMut, portable};

/// A function with the attribute `#[flatmul::kernel]`, as a type. The attribute gives the type the function's name.
///
/// # Safety
/// Only the attribute may implement this. Kernels trust its analysis of the function for their accesses to memory.
pub unsafe trait KernelFunction: 'static {
    /// A tuple with an argument for each of the function's parameters.
    type Arguments<'a>: Arguments<'a>;

    #[doc(hidden)]
    const FUNCTION: &'static Function;
}

/// The arguments of a call, sorted into arrays and scalars. Each sort keeps its order.
#[derive(Default)]
pub struct Sorted<'a> {
    arrays: [Option<Raw<'a>>; MAX_ARRAYS],
    scalars: [u32; MAX_SCALARS],
    counts: [usize; 2],
}

/// An argument of a kernel, or a tuple of them.
pub trait Arguments<'a> {
    fn sort_into(self, sorted: &mut Sorted<'a>);
}

impl<'a> Arguments<'a> for View<'a> {
    fn sort_into(self, sorted: &mut Sorted<'a>) {
        sorted.arrays[sorted.counts[0]] = Some(self.0);
        sorted.counts[0] += 1;
    }
}

impl<'a> Arguments<'a> for ViewMut<'a> {
    fn sort_into(self, sorted: &mut Sorted<'a>) {
        View(self.0).sort_into(sorted);
    }
}

macro_rules! scalars {
    ($($type:ty: $bits:path),*) => {$(
        impl<'a> Arguments<'a> for $type {
            fn sort_into(self, sorted: &mut Sorted<'a>) {
                sorted.scalars[sorted.counts[1]] = $bits(self);
                sorted.counts[1] += 1;
            }
        }
    )*};
}

scalars!(f32: f32::to_bits, i32: i32::cast_unsigned, bool: u32::from);

/// Implements the trait for tuples of these types, and for all shorter ones.
macro_rules! tuples {
    () => {};
    ($($type:ident $value:ident),+) => {
        impl<'a, $($type: Arguments<'a>),+> Arguments<'a> for ($($type,)+) {
            fn sort_into(self, sorted: &mut Sorted<'a>) {
                let ($($value,)+) = self;
                $($value.sort_into(sorted);)+
            }
        }
        tuples!(@shorter $($type $value),+);
    };
    (@shorter $first_type:ident $first:ident $(, $type:ident $value:ident)*) => {
        tuples!($($type $value),*);
    };
}

tuples!(A a, B b, C c, D d, E e, F f, G g, H h, I i, J j, K k, L l, M m, N n, O o, P p);

impl<'a> Sorted<'a> {
    pub(super) fn of(arguments: impl Arguments<'a>) -> Self {
        let mut sorted = Self::default();
        arguments.sort_into(&mut sorted);
        sorted
    }

    /// The views that are there.
    fn views(&self) -> impl Iterator<Item = &Raw<'a>> {
        self.arrays.iter().map_while(Option::as_ref)
    }

    /// [`Self::operands`], as those of a layer.
    pub(super) fn bind(
        &self,
        problem: &problem::Layers,
        function: usize,
        binder: &mut Binder<'a>,
    ) -> Result<LayerOperands> {
        self.operands(problem, function, binder).map(LayerOperands::Function)
    }

    /// The operands of the problem's function number `function`.
    pub(super) fn operands(
        &self,
        problem: &problem::Layers,
        function: usize,
        binder: &mut Binder<'a>,
    ) -> Result<FunctionOperands> {
        let mut arrays = [None; MAX_ARRAYS];
        for ((array, view), parameter) in
            arrays.iter_mut().zip(self.views()).zip(problem.functions[function].arrays)
        {
            *array = Some(binder.bind(*view, parameter.label)?);
        }
        Ok(FunctionOperands { function, arrays, scalars: self.scalars })
    }

    fn reference(&self, problem: problem::Layers) -> Result<Vec<Vec<f64>>> {
        problem.validate()?;
        let arrays = self.arrays.map(|view| view.map(|view| view.operand));
        let operands = FunctionOperands { function: 0, arrays, scalars: self.scalars };
        operands.check(problem.functions[0], problem.dtype)?;
        let bytes = self.views().map(|&view| View(view).bytes()).collect::<Result<Vec<_>>>()?;
        let bytes = Vec::from_iter(bytes.iter().map(|bytes| &**bytes));
        Ok(problem.functions[0].evaluate(&operands, &bytes)?.outputs)
    }
}

/// The operation that a function with the attribute `#[flatmul::kernel]` describes. One plan serves any shape.
///
/// A row's bits depend only on that row's operands, and never on the other rows.
#[must_use]
pub struct Kernel<F> {
    dtype: DType,
    function: PhantomData<fn() -> F>,
}

impl<F: KernelFunction> Kernel<F> {
    /// For arrays of the float type `dtype`, wherever a parameter names no other. Calling the function does this.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, function: PhantomData }
    }

    fn layers(&self) -> problem::Layers {
        problem::Layers { dtype: self.dtype, functions: const { &[F::FUNCTION] }, by_hand: false }
    }

    /// What a run with these arguments should give, computed slowly in f64 on the host: for each output, its elements
    /// in row-major order, not rounded. The views may be on any device. Nothing is written to them.
    pub fn reference(&self, arguments: F::Arguments<'_>) -> Result<Vec<Vec<f64>>> {
        Sorted::of(arguments).reference(self.layers())
    }
}

impl<F> Clone for Kernel<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F> Copy for Kernel<F> {}

impl<F: KernelFunction> fmt::Debug for Kernel<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} in {})", F::FUNCTION.name, self.dtype)
    }
}

impl<F: KernelFunction> Operation for Kernel<F> {}

impl<F: KernelFunction> Describe for Kernel<F> {
    type Problem = problem::Layers;

    fn problem(&self, _device: &Device) -> Result<Self::Problem> {
        Ok(self.layers())
    }
}

impl<F: KernelFunction> Plan<Kernel<F>> {
    /// Runs the function on every row. The tuple has a [`View`] for each input, a [`ViewMut`] for each output, and
    /// the scalars, in the order of the function's parameters.
    pub fn run<'a>(&'a self, arguments: F::Arguments<'a>) -> Result<()> {
        self.call(arguments).run()
    }

    /// [`Self::run`], as a call that can also be recorded, or put on a stream.
    pub fn call<'a>(&'a self, arguments: F::Arguments<'a>) -> Call<'a, Kernel<F>> {
        self.call_with(|binder| Sorted::of(arguments).bind(&self.schedule.problem, 0, binder))
    }

    /// The CUDA C++ or the WGSL that the plan's device runs, as `flatmul explain --emit` prints it. It is for reading,
    /// and may change in any release. The CPU has none.
    pub fn source(&self) -> Option<String> {
        source(&self.device, self.schedule.problem)
    }
}

fn source(device: &Device, problem: problem::Layers) -> Option<String> {
    let source =
        Choice::cheapest(device.backend().layer_kernels(), problem).ok()?.kernel().sources(&problem).pop()?;
    Some(if device.id() == DeviceId::Wgpu { portable::wgsl(&source) } else { source.text() })
}
