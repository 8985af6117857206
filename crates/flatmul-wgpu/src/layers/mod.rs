//! The operations between products, and the lookup of weight rows. Their programs take any types.

mod append;
mod lookup;
mod requantize;
mod rowwise;
mod top;

use std::sync::Arc;

use flatmul_core::Result;
use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{LayerOperands, Layers};

pub use self::lookup::Gather;
pub use self::rowwise::{ARITHMETIC, LoadedFunction};
use crate::Hardware;
use crate::backend::Target;
use crate::gpu::{Gpu, Program};

/// The cost of a kernel that has no rival, for a problem that states no sizes.
pub fn one_dispatch(target: &Target) -> Cost {
    Cost { bytes: 0.0, operations: 0.0, fill: 1.0, micros: target.hardware.rates().dispatch_micros }
}

pub struct Rowwise(pub Target);

// SAFETY: the shaders stay within the shapes of their operands, and check every index.
unsafe impl Kernel<Layers> for Rowwise {
    fn name(&self) -> String {
        "layers".into()
    }

    fn edges(&self, _problem: &Layers) {}

    fn cost(&self, _problem: &Layers) -> Result<Cost, Declined> {
        Ok(one_dispatch(&self.0))
    }

    fn sources(&self, problem: &Layers) -> Vec<Source> {
        let hardware = &self.0.hardware;
        let by_hand = problem.by_hand.then(|| ByHand::sources(hardware)).into_iter().flatten();
        problem.functions.iter().map(|function| rowwise::source(function, hardware)).chain(by_hand).collect()
    }

    fn load(&self, problem: Accepted<'_, Layers>) -> Result<Box<dyn Launch<Layers>>> {
        let (gpu, hardware) = (self.0.gpu()?, &self.0.hardware);
        let functions = problem.functions.iter().map(|function| LoadedFunction::new(gpu, function, hardware));
        Ok(Box::new(LoadedLayers {
            gpu: gpu.clone(),
            functions: functions.collect::<Result<_>>()?,
            by_hand: problem.by_hand.then(|| ByHand::load(gpu, hardware)).transpose()?,
        }))
    }
}

struct ByHand {
    top: Arc<Program>,
    requantize: Arc<Program>,
    append: Arc<Program>,
}

impl ByHand {
    fn sources(hardware: &Hardware) -> [Source; 3] {
        [top::source(hardware), requantize::source(hardware), append::source(hardware)]
    }

    fn load(gpu: &Gpu, hardware: &Hardware) -> Result<Self> {
        let [top, requantize, append] = Self::sources(hardware).map(|source| gpu.program(&source));
        Ok(Self { top: top?, requantize: requantize?, append: append? })
    }
}

struct LoadedLayers {
    gpu: Arc<Gpu>,
    functions: Vec<LoadedFunction>,
    by_hand: Option<ByHand>,
}

impl Launch<Layers> for LoadedLayers {
    unsafe fn run(&self, operands: &LayerOperands, context: Context) -> Result<()> {
        let gpu = &self.gpu;
        let by_hand = || self.by_hand.as_ref().expect("only a plan that has an operation calls it");
        let dispatch = match operands {
            LayerOperands::Function(operands) => self.functions[operands.function].dispatch(gpu, operands),
            LayerOperands::Requantize(operands) => requantize::dispatch(gpu, &by_hand().requantize, operands),
            LayerOperands::Argmax(operands) => top::argmax(gpu, &by_hand().top, operands),
            LayerOperands::TopK(operands) => top::top_k(gpu, &by_hand().top, operands),
            LayerOperands::Append(operands) => append::dispatch(gpu, &by_hand().append, operands),
        };
        gpu.enqueue([dispatch?], context)
    }
}
