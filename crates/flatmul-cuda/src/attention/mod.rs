//! The host's side of attend.cu and fold.cu. lanes.cuh fixes the order of their sums.

use std::ptr;
use std::sync::Arc;

use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Attention, AttentionEdges, AttentionOperands};
use flatmul_core::{DType, Mask, Operand, Precision, Result};

use crate::machine::{Function, Grid, Machine};
use crate::settings::{NUMBERS, PTX, Settings};

const ORDER: &str = include_str!("lanes.cuh");
static ATTEND: [&str; 4] = [PTX, NUMBERS, ORDER, include_str!("attend.cu")];
static FOLD: [&str; 4] = [PTX, NUMBERS, ORDER, include_str!("fold.cu")];

const LANES: usize = 32;
const RUN: usize = 256;
/// The most columns of V that one block takes, for which it has the registers.
const MAX_SLICE: usize = 128;
const MAX_SCRATCH_BYTES: usize = 128 << 20;

pub fn kernels(machine: &Arc<dyn Machine>) -> Vec<Box<dyn Kernel<Attention>>> {
    let tiles = [(16, false), (64, false), (16, true), (64, true), (128, true)];
    tiles.map(|(rows, walks)| Box::new(Attend { machine: machine.clone(), rows, walks }) as _).into()
}

/// Mirrors `Heads` in lanes.cuh.
#[repr(C)]
struct Heads {
    address: usize,
    strides: [usize; 3],
}

impl Heads {
    fn of(operand: &Operand) -> Self {
        let (shape, strides) = (operand.shape::<4>(), operand.strides::<4>());
        Self {
            address: operand.address,
            strides: [0, 1, 2].map(|axis| if shape[axis] > 1 { strides[axis] } else { 0 }),
        }
    }

    /// Whether rows of `width` elements of `size` bytes can be copied 16 bytes at a time.
    fn aligned(&self, width: usize, size: usize) -> bool {
        self.address.is_multiple_of(16)
            && self.strides.iter().chain([&width]).all(|count| (count * size).is_multiple_of(16))
    }
}

/// Mirrors `Attention` in lanes.cuh.
#[repr(C)]
struct Parameters {
    arrays: [Heads; 4],
    lane_sums: usize,
    lane_weights: usize,
    kv_heads: i32,
    ratio: i32,
    queries: i32,
    keys: i32,
    head_size: i32,
    value_size: i32,
    lanes: i32,
    settled_keys: i32,
    causal: i32,
    aligned: i32,
    scale_log2: f32,
}

/// The lanes that have keys; one if there are none.
fn lanes(keys: usize) -> usize {
    keys.div_ceil(RUN).clamp(1, LANES)
}

/// The settings of attend.cu that follow from the heads and the precision.
#[derive(Clone, Copy)]
struct Shape {
    head: usize,
    value: usize,
    slices: usize,
    block: usize,
    tensor: bool,
    size: usize,
}

impl Shape {
    fn of(problem: &Attention) -> Self {
        let (size, slices) = (problem.dtype.size(), problem.value_size.div_ceil(MAX_SLICE));
        let head = problem.head_size.next_multiple_of(16);
        let value = problem.value_size.div_ceil(slices).next_multiple_of(16);
        let tensor = problem.dtype != DType::F32 && problem.precision != Precision::Exact;
        // Two stages must fit in the 99 KB of the smallest GPU, beside the queries.
        let block = match (head + value) * size {
            ..=512 if tensor => 64,
            ..=1024 => 32,
            _ => 16,
        };
        Self { head, value, slices, block, tensor, size }
    }

    fn stage_bytes(&self) -> usize {
        self.block * ((self.head + self.value) * self.size + 32)
    }

    /// The shared memory of a tile's queries and, without tensor cores, of its softmax's weights.
    fn row_bytes(&self, rows: usize) -> usize {
        rows * (self.head * self.size + 16 + if self.tensor { 0 } else { self.block * 4 + 16 })
    }
}

#[derive(Clone)]
struct Attend {
    machine: Arc<dyn Machine>,
    rows: usize,
    /// Whether a block walks every lane. Otherwise each lane has its own, and a second launch folds them.
    walks: bool,
}

impl Attend {
    fn stages(&self, shape: &Shape) -> usize {
        let room = self.machine.hardware().shared_limit(1).saturating_sub(shape.row_bytes(self.rows));
        (room / shape.stage_bytes()).min(3)
    }

    fn grid(&self, problem: &Attention) -> Grid {
        let shape = Shape::of(problem);
        let tiles = (problem.ratio() * problem.queries).div_ceil(self.rows);
        let lanes = if self.walks { 1 } else { lanes(problem.keys) };
        Grid {
            blocks: problem.batch * problem.kv_heads * lanes * tiles * shape.slices,
            threads: (2 * self.rows).max(128),
            cluster: 1,
            shared_bytes: shape.row_bytes(self.rows) + self.stages(&shape) * shape.stage_bytes(),
        }
    }
}

/// The rows of all lanes that a split leaves for the fold.
fn slots(problem: &Attention) -> usize {
    problem.batch * problem.heads * problem.queries * lanes(problem.keys)
}

impl Kernel<Attention> for Attend {
    fn name(&self) -> String {
        format!("attend-q{}-{}", self.rows, if self.walks { "walk" } else { "split" })
    }

    fn edges(&self, problem: &Attention) -> AttentionEdges {
        AttentionEdges { rows: self.rows, block: Shape::of(problem).block, run: RUN, lanes: LANES }
    }

    fn cost(&self, problem: &Attention) -> Result<Cost, Declined> {
        let (shape, hardware, grid) = (Shape::of(problem), self.machine.hardware(), self.grid(problem));
        require(self.stages(&shape) >= 2, "too little shared memory")?;
        let scratch = self.scratch_bytes(problem);
        require(scratch <= MAX_SCRATCH_BYTES, "its lanes' sums would take over 128 MiB")?;

        let keys = match self.walks {
            true => problem.keys,
            false => problem.keys.min(problem.keys.div_ceil(RUN * LANES) * RUN),
        };
        let steps = keys.div_ceil(shape.block) as f64;
        let waves = grid.blocks.div_ceil(hardware.multiprocessors).max(1);
        let warps = self.rows.min(problem.ratio() * problem.queries).div_ceil(16).max(1);
        // Clocks for one stage: those of one warp's products, or of the copy into shared memory.
        let products = (2 * 16 * shape.block * (shape.head + shape.value)) as f64;
        let warp_clocks = products / if shape.tensor { hardware.tensor_width() / 12.0 } else { 24.0 };
        let resident = waves.min(hardware.shared_bytes / (grid.shared_bytes + hardware.reserved_bytes));
        let busy =
            warp_clocks * (0.4 / resident as f64 + 0.6 * (warps as f64 / 4.0).max(1.0 / resident as f64));
        let clocks = busy.max(shape.stage_bytes() as f64 / 40.0);
        let work = problem.work();
        let fold = if self.walks { 0.0 } else { 1.5 + 2.0 * scratch as f64 / hardware.bandwidth() };
        Ok(Cost {
            bytes: grid.blocks as f64 * steps * shape.stage_bytes() as f64 + 2.0 * scratch as f64,
            operations: grid.blocks as f64 * steps * products * warps as f64,
            fill: grid.blocks as f64 / (waves * hardware.multiprocessors) as f64,
            micros: hardware
                .read_micros(work.bytes)
                .hypot(waves as f64 * steps * clocks / hardware.megahertz)
                + fold,
        })
    }

    fn scratch_bytes(&self, problem: &Attention) -> usize {
        if self.walks { 0 } else { slots(problem) * (problem.value_size + 2) * 4 }
    }

    fn sources(&self, problem: &Attention) -> Vec<Source> {
        let shape = Shape::of(problem);
        let order =
            || Settings::default().set_type("TYPE", problem.dtype).set("LANES", LANES).set("RUN", RUN);
        let attend = order()
            .set("ROWS", self.rows)
            .set("STAGES", self.stages(&shape))
            .set("BLOCK", shape.block)
            .set("HEAD", shape.head)
            .set("VALUE", shape.value)
            .set("TENSOR", shape.tensor)
            .set("WALK", self.walks);
        std::iter::once(attend.over(&ATTEND)).chain((!self.walks).then(|| order().over(&FOLD))).collect()
    }

    fn load(&self, problem: Accepted<'_, Attention>) -> Result<Box<dyn Launch<Attention>>> {
        let sources = self.sources(&problem);
        let attend = self.machine.function(&sources[0], c"attend")?;
        let fold = sources.get(1).map(|source| self.machine.function(source, c"fold")).transpose()?;
        Ok(Box::new(Ready { kernel: self.clone(), problem: *problem, attend, fold }))
    }
}

struct Ready {
    kernel: Attend,
    problem: Attention,
    attend: Box<dyn Function>,
    fold: Option<Box<dyn Function>>,
}

impl Launch<Attention> for Ready {
    unsafe fn run(&self, operands: &AttentionOperands, context: Context) -> Result<()> {
        let ([batch, _, queries, _], [_, _, keys, _]) = (operands.q.shape(), operands.k.shape());
        let problem = Attention { batch, queries, keys, ..self.problem };
        let arrays = [&operands.q, &operands.k, &operands.v, &operands.out].map(Heads::of);
        let widths = [problem.head_size, problem.head_size, problem.value_size];
        let aligned =
            arrays.iter().zip(widths).all(|(array, width)| array.aligned(width, problem.dtype.size()));
        let parameters = Parameters {
            arrays,
            lane_weights: context.scratch,
            lane_sums: context.scratch + slots(&problem) * 8,
            kv_heads: problem.kv_heads as i32,
            ratio: problem.ratio() as i32,
            queries: queries as i32,
            keys: keys as i32,
            head_size: problem.head_size as i32,
            value_size: problem.value_size as i32,
            lanes: lanes(keys) as i32,
            settled_keys: operands.settled_keys as i32,
            causal: (problem.mask == Mask::Causal).into(),
            aligned: aligned.into(),
            scale_log2: operands.scale * std::f32::consts::LOG2_E,
        };
        let parameters = ptr::from_ref(&parameters).cast();
        let rows =
            Grid { blocks: batch * problem.heads * queries, threads: 128, cluster: 1, shared_bytes: 0 };
        // SAFETY: the parameter mirrors the kernels', the grids cover the operands that the caller vouches for,
        // and the scratch has room for the lanes of the bounds, which these sizes do not exceed.
        unsafe {
            self.attend.launch(self.kernel.grid(&problem), parameters, context.stream)?;
            self.fold.as_ref().map_or(Ok(()), |fold| fold.launch(rows, parameters, context.stream))
        }
    }
}
