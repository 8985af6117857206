//! The host's side of layers.cu.

mod append;
mod convert;
mod lookup;

use std::ptr;

use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{LayerOperands, Layers};
use flatmul_core::{Activation, Operand, Pairing, Result};

use self::convert::Conversion;
pub use self::lookup::Gather;
use crate::machine::{Function, Grid, Reporting};
use crate::settings::{NUMBERS, PTX, Settings, type_code};

static FILES: [&str; 4] = [PTX, NUMBERS, include_str!("layers.cu"), include_str!("mixture.cu")];

/// As in layers.cu.
const THREADS: usize = 256;
const NORM_THREADS: usize = 512;

/// The cost of a kernel that has no rival, for a problem that states no sizes.
const ONE_LAUNCH: Cost = Cost { bytes: 0.0, operations: 0.0, fill: 1.0, micros: 2.0 };

/// `values` at the end of an array.
fn padded<const RANK: usize>(values: &[usize], filler: usize) -> [usize; RANK] {
    let mut all = [filler; RANK];
    all[RANK - values.len()..].copy_from_slice(values);
    all
}

/// Mirrors `Array` in layers.cu.
#[repr(C)]
struct Array {
    address: usize,
    strides: [usize; 4],
    dtype: i32,
}

impl Array {
    fn of(operand: &Operand) -> Self {
        Self {
            address: operand.address,
            strides: padded(operand.layout.strides(), 0),
            dtype: type_code(operand.dtype),
        }
    }
}

/// Mirrors `Layer` in layers.cu.
#[repr(C)]
struct Layer {
    arrays: [Array; 3],
    status: usize,
    shape: [i32; 4],
    option: i32,
    table_rows: u32,
    rotated: i32,
    epsilon: f32,
}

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
        vec![
            Settings::default().set_type("TYPE", problem.dtype).over(&FILES),
            append::source(problem.dtype),
            convert::source(),
        ]
    }

    fn load(&self, problem: Accepted<'_, Layers>) -> Result<Box<dyn Launch<Layers>>> {
        let sources = self.sources(&problem);
        let function = |name| self.0.machine.function(&sources[0], name);
        Ok(Box::new(Ready {
            device: self.0.clone(),
            rms_norm: function(c"rms_norm")?,
            head_norm: function(c"head_norm")?,
            top_k: function(c"top_k")?,
            weighted_sum: function(c"weighted_sum")?,
            rope: function(c"rope")?,
            gate: function(c"gate")?,
            add: function(c"add")?,
            copy: self.0.machine.function(&sources[2], c"copy")?,
            requantize: self.0.machine.function(&sources[2], c"requantize")?,
            argmax: function(c"argmax")?,
            append: self.0.machine.function(&sources[1], c"append")?,
        }))
    }
}

struct Ready {
    device: Reporting,
    rms_norm: Box<dyn Function>,
    head_norm: Box<dyn Function>,
    top_k: Box<dyn Function>,
    weighted_sum: Box<dyn Function>,
    rope: Box<dyn Function>,
    gate: Box<dyn Function>,
    add: Box<dyn Function>,
    copy: Box<dyn Function>,
    requantize: Box<dyn Function>,
    argmax: Box<dyn Function>,
    append: Box<dyn Function>,
}

impl Launch<Layers> for Ready {
    unsafe fn run(&self, operands: &LayerOperands, context: Context) -> Result<()> {
        let layer = |a: &Operand, b: &Operand, y: &Operand| Layer {
            arrays: [a, b, y].map(Array::of),
            status: self.device.status.address(),
            shape: padded(y.layout.shape(), 1).map(|size| size as i32),
            option: 0,
            table_rows: 0,
            rotated: 0,
            epsilon: 0.0,
        };
        let covering = |indices| Grid::covering(indices, THREADS, self.device.machine.hardware());
        let in_fours = |y: &Operand| covering(y.shape::<2>()[0] * y.shape::<2>()[1].div_ceil(4));
        // SAFETY: as below.
        let convert = |function: &dyn Function, conversion: Conversion| unsafe {
            function.launch(covering(conversion.count), ptr::from_ref(&conversion).cast(), context.stream)
        };
        let (function, grid, layer) = match operands {
            LayerOperands::RmsNorm { x, weight, epsilon, y } => {
                let grid = Grid {
                    blocks: y.shape::<2>()[0],
                    threads: NORM_THREADS,
                    cluster: 1,
                    shared_bytes: NORM_THREADS / 32 * 4,
                };
                (&self.rms_norm, grid, Layer { epsilon: *epsilon, ..layer(x, weight, y) })
            }
            LayerOperands::HeadNorm { x, weight, epsilon } => {
                let [m, heads, _] = x.shape();
                (
                    &self.head_norm,
                    covering(32 * m * heads),
                    Layer { epsilon: *epsilon, ..layer(weight, x, x) },
                )
            }
            LayerOperands::Rope { x, positions, table, pairing } => {
                let ([m, heads, _], [rows, rotated]) = (x.shape(), table.shape());
                let option = (*pairing == Pairing::Adjacent).into();
                let layer = Layer {
                    option,
                    table_rows: rows as u32,
                    rotated: rotated as i32,
                    ..layer(positions, table, x)
                };
                (&self.rope, covering(m * heads * rotated / 2), layer)
            }
            LayerOperands::Gate { gate, up, activation, y } => {
                let option = (*activation == Activation::GeluTanh).into();
                (&self.gate, in_fours(y), Layer { option, ..layer(gate, up, y) })
            }
            LayerOperands::Add { x, y } => (&self.add, in_fours(y), layer(x, y, y)),
            LayerOperands::Copy { x, y } => return convert(&*self.copy, Conversion::copy(x, y)),
            LayerOperands::Requantize { x, format, global_scale, y } => {
                return convert(&*self.requantize, Conversion::requantize(x, *format, *global_scale, y));
            }
            LayerOperands::Argmax { x, indices, log_probabilities } => {
                let [blocks, columns] = x.shape();
                let grid = Grid { blocks, threads: 1024, cluster: 1, shared_bytes: 32 * 16 };
                (
                    &self.argmax,
                    grid,
                    Layer { shape: [1, 1, 1, columns as i32], ..layer(x, log_probabilities, indices) },
                )
            }
            LayerOperands::TopK { x, renormalize, indices, probabilities } => {
                let ([m, columns], top) = (x.shape(), indices.shape::<2>()[1] as i32);
                let (shape, option) =
                    ([1, 1, m as i32, columns as i32], if *renormalize { -top } else { top });
                (&self.top_k, covering(32 * m), Layer { shape, option, ..layer(x, probabilities, indices) })
            }
            LayerOperands::WeightedSum { x, weights, y } => {
                let option = weights.shape::<2>()[1] as i32;
                (&self.weighted_sum, in_fours(y), Layer { option, ..layer(x, weights, y) })
            }
            LayerOperands::Append(operands) => {
                let append = append::Append::new(operands, self.device.status.address());
                // SAFETY: as below.
                return unsafe {
                    self.append.launch(covering(append.pieces), ptr::from_ref(&append).cast(), context.stream)
                };
            }
        };
        // SAFETY: the parameter mirrors the kernel's, and describes the operands that the caller vouches for.
        unsafe { function.launch(grid, ptr::from_ref(&layer).cast(), context.stream) }
    }
}
