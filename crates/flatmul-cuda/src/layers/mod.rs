//! The operations between products, and the lookup of weight rows.

mod append;
mod lookup;
mod requantize;
mod rowwise;
mod top;

use std::ptr;

use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::declare::Declared;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{LayerOperands, Layers};
use flatmul_core::{DType, Result};

use self::append::Append;
pub use self::lookup::Gather;
use self::requantize::Requantize;
use self::rowwise::LoadedFunction;
pub(crate) use self::rowwise::{inline, rotating};
use crate::Hardware;
use crate::machine::{Function, Grid, Machine, Reporting};

/// In a block of a kernel that does not say otherwise.
const THREADS: usize = 256;

/// The cost of a kernel that has no rival, for a problem that states no sizes.
pub(crate) const ONE_LAUNCH: Cost = Cost { bytes: 0.0, operations: 0.0, fill: 1.0, micros: 2.0 };

pub struct Rowwise(pub Reporting);

// SAFETY: the kernels stay within the shapes of their operands, and check every index.
unsafe impl Kernel<Layers> for Rowwise {
    fn name(&self) -> String {
        "layers".into()
    }

    fn edges(&self, _problem: &Layers) {}

    fn cost(&self, _problem: &Layers) -> Result<Cost, Declined> {
        Ok(ONE_LAUNCH)
    }

    fn sources(&self, problem: &Layers) -> Vec<Source> {
        let functions = (!problem.functions.is_empty()).then(|| rowwise::source(problem));
        let by_hand = problem.by_hand.then(|| ByHand::sources(problem.dtype, self.0.machine.hardware()));
        functions.into_iter().chain(by_hand.into_iter().flatten()).collect()
    }

    fn load(&self, problem: Accepted<'_, Layers>) -> Result<Box<dyn Launch<Layers>>> {
        let machine = &*self.0.machine;
        Ok(Box::new(LoadedLayers {
            device: self.0.clone(),
            functions: rowwise::load(machine, &problem)?,
            by_hand: problem.by_hand.then(|| ByHand::load(machine, problem.dtype)).transpose()?,
        }))
    }
}

struct ByHand {
    argmax: Box<dyn Function>,
    top_k: Box<dyn Function>,
    append: Box<dyn Function>,
    append_packed: Box<dyn Function>,
    requantize: Box<dyn Function>,
}

impl ByHand {
    fn sources(dtype: DType, hardware: &Hardware) -> [Source; 3] {
        [top::source(hardware), append::source(dtype), requantize::source()]
    }

    fn load(machine: &dyn Machine, dtype: DType) -> Result<Self> {
        let [top, append, requantize] = &Self::sources(dtype, machine.hardware());
        Ok(Self {
            argmax: machine.function(top, c"argmax")?,
            top_k: machine.function(top, c"top_k")?,
            append: machine.function(append, c"append")?,
            append_packed: machine.function(append, c"append_packed")?,
            requantize: machine.function(requantize, c"requantize")?,
        })
    }
}

struct LoadedLayers {
    device: Reporting,
    functions: Vec<LoadedFunction>,
    by_hand: Option<ByHand>,
}

/// # Safety
/// As for [`Function::launch`].
unsafe fn launch(
    kernel: &dyn Function,
    (grid, parameter): (Grid, impl Declared),
    context: Context,
) -> Result<()> {
    // SAFETY: the caller's conditions are the same.
    unsafe { kernel.launch(grid, ptr::from_ref(&parameter).cast(), context.stream) }
}

impl Launch<Layers> for LoadedLayers {
    unsafe fn run(&self, operands: &LayerOperands, context: Context) -> Result<()> {
        let (hardware, status) = (self.device.machine.hardware(), self.device.status.address());
        let by_hand = || self.by_hand.as_ref().expect("only a plan that has an operation calls it");
        let covering = |indices| Grid::covering(indices, THREADS, hardware);
        // SAFETY: each kernel gets its own parameter, which describes the operands that the caller vouches for.
        unsafe {
            match operands {
                LayerOperands::Function(operands) => {
                    let (kernel, grid, rows) =
                        self.functions[operands.function].prepare(operands, hardware, status)?;
                    launch(kernel, (grid, rows), context)
                }
                LayerOperands::Requantize(operands) => {
                    let parameter = Requantize::new(operands);
                    launch(&*by_hand().requantize, (covering(parameter.count), parameter), context)
                }
                LayerOperands::Argmax(operands) => {
                    launch(&*by_hand().argmax, top::argmax(operands, hardware), context)
                }
                LayerOperands::TopK(operands) => {
                    launch(&*by_hand().top_k, top::top_k(operands, hardware), context)
                }
                LayerOperands::Append(operands) => {
                    let parameter = Append::new(operands, status);
                    let packed = operands.slots.or(operands.sequences.query_starts).is_some();
                    let kernel = if packed { &by_hand().append_packed } else { &by_hand().append };
                    launch(&**kernel, (covering(parameter.pieces), parameter), context)
                }
            }
        }
    }
}
