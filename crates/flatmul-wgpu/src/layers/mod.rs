//! The host's side of the row-wise operations. Their programs take any types.

mod lookup;

use std::sync::Arc;

use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::format::{Code, Scale};
use flatmul_core::layout::MAX_RANK;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{AppendOperands, LayerOperands, Layers};
use flatmul_core::{Activation, Encoding, Format, Operand, Pairing, Result, ensure};

pub use self::lookup::Gather;
use crate::attention::{CACHE, cache_bindings, cache_parameters, plane_bindings};
use crate::backend::Target;
use crate::gpu::{Binding, Dispatch, Gpu, Grid, Program};
use crate::shader::{EXACT, NUMBERS, REDUCE, Settings};

/// In the order of [`FILES`].
#[derive(Clone, Copy)]
enum Which {
    Norm,
    Top,
    Rope,
    Elementwise,
    Requantize,
    Append,
}

static FILES: [&[&str]; 6] = [
    &[NUMBERS, REDUCE, include_str!("norm.wgsl")],
    &[NUMBERS, REDUCE, include_str!("top.wgsl")],
    &[NUMBERS, include_str!("rope.wgsl")],
    &[NUMBERS, include_str!("elementwise.wgsl")],
    &[NUMBERS, EXACT, include_str!("requantize.wgsl")],
    &[NUMBERS, EXACT, CACHE, include_str!("append.wgsl")],
];

/// As in elementwise.wgsl.
enum Elementwise {
    Copy,
    Add,
    Silu,
    Gelu,
    WeightedSum,
}

/// As in top.wgsl.
enum Top {
    OverAll,
    OverPicks,
    Argmax,
}

/// The cost of a kernel that has no rival, for a problem that states no sizes.
fn one_dispatch(target: &Target) -> Cost {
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

    fn sources(&self, _problem: &Layers) -> Vec<Source> {
        FILES.iter().map(|files| Settings::on(&self.0.hardware).over(files)).collect()
    }

    fn load(&self, problem: Accepted<'_, Layers>) -> Result<Box<dyn Launch<Layers>>> {
        let gpu = self.0.gpu()?.clone();
        let programs =
            self.sources(&problem).iter().map(|source| gpu.program(source)).collect::<Result<_>>()?;
        Ok(Box::new(Ready { gpu, programs }))
    }
}

struct Ready {
    gpu: Arc<Gpu>,
    programs: Vec<Arc<Program>>,
}

impl Ready {
    fn dispatch(
        &self,
        which: Which,
        bindings: &[Binding],
        parameters: &[usize],
        grid: Grid,
    ) -> Result<Dispatch> {
        Dispatch::new(&self.programs[which as usize], bindings.iter().cloned(), parameters, grid)
    }

    /// `x` is `None` to work in place. `y` is `[M, H, D]`.
    fn norm(&self, x: Option<Operand>, weight: &Operand, epsilon: f32, y: &Operand) -> Result<Dispatch> {
        let (gpu, [m, heads, size]) = (&self.gpu, y.shape());
        let bindings =
            [gpu.optional_input("norm: x", x)?, gpu.array("norm: weight", weight)?, gpu.array("norm: y", y)?];
        self.dispatch(
            Which::Norm,
            &bindings,
            &[m, heads, size, epsilon.to_bits() as usize],
            Grid::folded(m * heads),
        )
    }

    fn elementwise(
        &self,
        operation: Elementwise,
        a: &Operand,
        b: Option<Operand>,
        y: &Operand,
    ) -> Result<Dispatch> {
        let (gpu, mut shape) = (&self.gpu, [1; MAX_RANK]);
        shape[MAX_RANK - y.layout.shape().len()..].copy_from_slice(y.layout.shape());
        let bindings =
            [gpu.array("an input", a)?, gpu.optional_input("an input", b)?, gpu.array("the output", y)?];
        let terms = b.map_or(0, |weights| weights.shape::<2>()[1]);
        let parameters = [&shape[2..], &shape[..2], &[operation as usize, terms]].concat();
        let grid = Grid::of_threads(y.layout.count() / shape[5] * shape[5].div_ceil(2));
        self.dispatch(Which::Elementwise, &bindings, &parameters, grid)
    }

    fn top(
        &self,
        operation: Top,
        x: &Operand,
        indices: &Operand,
        probabilities: &Operand,
    ) -> Result<Dispatch> {
        let (gpu, [m, columns], [_, picks]) = (&self.gpu, x.shape(), indices.shape());
        let bindings = [
            gpu.array("x", x)?,
            gpu.array("the indices", indices)?,
            gpu.array("the probabilities", probabilities)?,
        ];
        self.dispatch(Which::Top, &bindings, &[m, columns, picks, operation as usize], Grid::folded(m))
    }

    fn requantize(
        &self,
        x: &Operand,
        format: Format,
        global: Option<Operand>,
        y: &Operand,
    ) -> Result<Dispatch> {
        let (gpu, [m, columns], encoding) = (&self.gpu, x.shape(), Encoding::new(format, x.dtype));
        let Code::Small(small) = encoding.code else { unreachable!("{format} has no small floats") };
        let ((mantissa, least), e4m3) = (small.shape(), encoding.scale == Some(Scale::E4M3));
        let bindings = [
            gpu.array("requantize: x", x)?,
            gpu.optional_input("the global scale", global)?,
            gpu.array("requantize: y", y)?,
        ];
        let parameters = [
            m,
            columns,
            encoding.group,
            e4m3.into(),
            mantissa as usize,
            least as usize,
            small.top().to_bits() as usize,
        ];
        self.dispatch(Which::Requantize, &bindings, &parameters, Grid::of_threads(m * columns / 2))
    }

    fn append(&self, AppendOperands { x, cache, planes, sequences }: &AppendOperands) -> Result<Dispatch> {
        let (gpu, [batch, heads, rows, width]) = (&self.gpu, x.shape());
        let (threads, (bits, _)) =
            (batch * heads * rows * width.div_ceil(8), cache.bits_and_group().unwrap_or_default());
        // Only an x that is broadcast can have so many.
        ensure!(
            threads < 1 << 31,
            Unsupported,
            "append: x has {} elements, which is too many",
            x.layout.count()
        );
        let own = plane_bindings(gpu, "append: the cache", planes, &gpu.nowhere)?;
        let bindings = [&cache_bindings(gpu, sequences)?[..], &[gpu.array("append: x", x)?], &own].concat();
        let parameters =
            [&cache_parameters(*cache, sequences, planes, rows)[..], &[batch, heads, width, bits]].concat();
        self.dispatch(Which::Append, &bindings, &parameters, Grid::of_threads(threads))
    }
}

/// The same elements with an axis of 1 put in.
fn with_axis(operand: &Operand, axis: usize) -> Result<Operand> {
    let (before, after) = operand.layout.shape().split_at(axis);
    Ok(Operand { layout: operand.layout.reshape(&[before, &[1], after].concat())?, ..*operand })
}

impl Launch<Layers> for Ready {
    unsafe fn run(&self, operands: &LayerOperands, context: Context) -> Result<()> {
        let gpu = &self.gpu;
        let dispatch = match operands {
            LayerOperands::RmsNorm { x, weight, epsilon, y } => {
                self.norm(Some(with_axis(x, 1)?), weight, *epsilon, &with_axis(y, 1)?)
            }
            LayerOperands::HeadNorm { x, weight, epsilon } => self.norm(None, weight, *epsilon, x),
            LayerOperands::Rope { x, positions, table, pairing } => {
                let ([m, heads, _], [rows, rotated]) = (x.shape(), table.shape());
                let (positions, table) =
                    (gpu.array("rope: positions", positions)?, gpu.array("rope: table", table)?);
                let bindings = [positions, table, gpu.array("rope: x", x)?, gpu.status.clone()];
                let parameters = [m, heads, rotated / 2, rows, (*pairing == Pairing::Adjacent).into()];
                self.dispatch(Which::Rope, &bindings, &parameters, Grid::of_threads(m * heads * rotated / 2))
            }
            LayerOperands::Gate { gate, up, activation, y } => {
                let operation =
                    if *activation == Activation::Silu { Elementwise::Silu } else { Elementwise::Gelu };
                self.elementwise(operation, gate, Some(*up), y)
            }
            LayerOperands::Add { x, y } => self.elementwise(Elementwise::Add, x, None, y),
            LayerOperands::Copy { x, y } => self.elementwise(Elementwise::Copy, x, None, y),
            LayerOperands::WeightedSum { x, weights, y } => {
                self.elementwise(Elementwise::WeightedSum, x, Some(*weights), y)
            }
            LayerOperands::Requantize { x, format, global_scale, y } => {
                self.requantize(x, *format, *global_scale, y)
            }
            LayerOperands::Argmax { x, indices, log_probabilities } => {
                self.top(Top::Argmax, x, &with_axis(indices, 1)?, &with_axis(log_probabilities, 1)?)
            }
            LayerOperands::TopK { x, renormalize, indices, probabilities } => {
                self.top(if *renormalize { Top::OverPicks } else { Top::OverAll }, x, indices, probabilities)
            }
            LayerOperands::Append(operands) => self.append(operands),
        };
        gpu.enqueue([dispatch?], context)
    }
}
