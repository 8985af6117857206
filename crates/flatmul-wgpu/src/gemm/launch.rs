//! The dispatches of one product.

use std::ops::Range;
use std::sync::Arc;

use flatmul_core::backend::{ALIGNMENT, Context, Launch};
use flatmul_core::format::CHUNK;
use flatmul_core::problem::{Along, Matmul, MatmulOperands, Routes};
use flatmul_core::{Operand, Result};

use super::{Layout, TILE_ROWS};
use crate::Hardware;
use crate::gpu::{Binding, Dispatch, Gpu, Grid, MAX_GRID, Program, ROUTED_ROWS};
use crate::shader::THREADS;

/// How many rows go through the scratch at a time.
#[derive(Clone, Copy)]
pub struct Passes {
    rows: usize,
    height: usize,
    experts: Option<usize>,
    /// What one slot takes of the staged rows, the sums and the shifts.
    slot_bytes: [usize; 3],
}

impl Passes {
    pub fn new(hardware: &Hardware, problem: &Matmul, height: usize, halves: bool) -> Self {
        let staged = problem.k().next_multiple_of(CHUNK) * if halves { 2 } else { 4 };
        let sums = 4 * problem.weights.packing.segments * problem.n().next_multiple_of(TILE_ROWS);
        let most = if problem.experts.is_some() { ROUTED_ROWS } else { MAX_GRID.div_ceil(2) };
        let rows = problem.rows.clamp(1, most);
        let mut passes = Self { rows, height, experts: problem.experts, slot_bytes: [staged, sums, 4] };
        let fewest = if problem.experts.is_some() { 1 } else { height };
        while passes.rows > fewest && passes.scratch_bytes() > hardware.pass_bytes() {
            passes.rows = (passes.rows / 2).next_multiple_of(fewest);
        }
        passes
    }

    /// Each expert's last tile may be nearly empty.
    fn slots(&self, rows: usize) -> usize {
        (rows.div_ceil(self.height) + self.experts.map_or(0, |experts| experts - 1)).min(rows) * self.height
    }

    fn regions(&self) -> [usize; 3] {
        self.slot_bytes.map(|bytes| (bytes * self.slots(self.rows)).next_multiple_of(ALIGNMENT))
    }

    pub fn largest_region(&self) -> usize {
        self.regions().into_iter().fold(0, usize::max)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.regions().iter().sum()
    }
}

pub struct Ready {
    pub gpu: Arc<Gpu>,
    /// In the order of the kernel's sources.
    pub programs: Vec<Arc<Program>>,
    pub problem: Matmul,
    pub passes: Passes,
    /// The power of two by which weights are multiplied, if they become f16.
    pub shift: Option<i32>,
}

fn rows_of(matrix: &Operand, rows: &Range<usize>) -> Result<Operand> {
    let (layout, offset) = matrix.layout.narrow(0, rows.clone())?;
    Ok(Operand { address: matrix.address + offset * matrix.dtype.size(), layout, ..*matrix })
}

impl Ready {
    fn route(&self, operands: &MatmulOperands, routes: &Routes, rows: &Range<usize>) -> Result<Dispatch> {
        let (gpu, routing, size) = (&self.gpu, operands.routing, operands.x.dtype.size());
        let along = |name, array: Option<Operand>, along: Along| -> Result<Binding> {
            let [a, b, c, d, e] =
                along.strides.map(|stride| stride / array.map_or(1, |array| array.dtype.size()));
            Ok(gpu.optional_input(name, array)?.with_strides([a, b, c, d, e, 1]))
        };
        let bindings = [
            along("matmul: x", Some(operands.x), routes.x)?,
            along("matmul: y", Some(operands.y), routes.y)?,
            along("matmul: the expert ids", routing.expert_ids, routes.expert_ids)?,
            along("matmul: the input ids", routing.input_ids, routes.input_ids)?,
            gpu.optional_input("matmul: the row count", routing.row_count)?,
            gpu.routes.clone(),
            gpu.status.clone(),
        ];
        let [a, b, c, d, e] = routes.shape.map(|size| size as usize);
        let [inputs, experts, tokens, in_token] =
            [routes.inputs, routes.experts, routes.tokens, routes.in_token].map(|count| count as usize);
        let (blocks, segments) =
            (self.problem.n().div_ceil(TILE_ROWS), self.problem.weights.packing.segments);
        let parameters = [
            [c, d, e, rows.start, a, b, rows.len(), self.passes.height].as_slice(),
            &[inputs, routes.input_stride / size, experts, tokens, in_token, blocks, segments],
        ]
        .concat();
        Dispatch::new(&self.programs[3], bindings, &parameters, Grid::Sized([1; 3]))
    }

    /// Stages `rows`, multiplies them and finishes them. With experts, the routes say where they lie.
    fn pass(&self, operands: &MatmulOperands, rows: &Range<usize>, scratch: usize) -> Result<Vec<Dispatch>> {
        let Self { gpu, programs, problem, passes, shift } = self;
        let (part, n, routed, m) = (problem.weights, problem.n(), problem.experts.is_some(), rows.len());
        let (layout, segments) = (Layout::of(&part.packing), part.packing.segments);
        let (slots, pitch, [a, b, c]) = (passes.slots(m), n.next_multiple_of(TILE_ROWS), passes.regions());
        let (staged, sums, shifts) =
            (gpu.region(scratch, a)?, gpu.region(scratch + a, b)?, gpu.region(scratch + a + b, c)?);
        let own =
            |name, array: &Operand| gpu.array(name, &if routed { *array } else { rows_of(array, rows)? });

        let bindings = [own("matmul: x", &operands.x)?, gpu.routes.clone(), staged.clone(), shifts.clone()];
        let parameters = [problem.k(), slots, shift.is_some().into(), routed.into()];
        // Each workgroup reads all of its row for the largest element, so only few rows are shared.
        let grid = Grid::Sized([m, problem.k().div_ceil(8 * THREADS).min(128 / m).max(1), 1]);
        let mut dispatches = vec![Dispatch::new(&programs[1], bindings, &parameters, grid)?];

        let boost = 2f32.powi(shift.unwrap_or(0)).to_bits() as usize;
        for window in layout.windows(gpu, operands.weights, part.first..part.first + part.rows)? {
            let (Range { start, end }, weights) = (window.rows, window.binding);
            // The blocks whose first row is in the window. With experts, each block finds that out for itself.
            let [first, last] =
                [start, end].map(|row| row.saturating_sub(part.first).min(n).div_ceil(TILE_ROWS));
            let (first, grid) = match routed {
                true => (0, Grid::Routed),
                false => (first, Grid::Sized([m.div_ceil(passes.height), last - first, segments])),
            };
            let bindings = [weights.clone(), weights, gpu.routes.clone(), sums.clone(), staged.clone()];
            let bindings = bindings.into_iter().chain(shift.map(|_| gpu.zeros.clone()));
            let parameters =
                [layout.units(), m, slots, pitch, routed.into(), boost, part.first, n, first, start, end];
            dispatches.push(Dispatch::new(&programs[0], bindings, &parameters, grid)?);
        }

        let (factors, bias) =
            (layout.factors(gpu, operands.weights)?, gpu.optional_input("matmul: bias", operands.bias)?);
        let inputs = [gpu.routes.clone(), sums, shifts, factors.clone().unwrap_or(gpu.zeros.clone()), bias];
        for (y, columns) in operands.outputs().filter(|(_, columns)| !columns.is_empty()) {
            let parameters = [
                [m, slots, pitch, segments, routed.into(), shift.unwrap_or(0) as usize].as_slice(),
                &[factors.is_some().into(), part.first, n, columns.start, columns.len()],
            ]
            .concat();
            let (bindings, grid) =
                (inputs.clone().into_iter(), Grid::of_threads(m * columns.len().div_ceil(2)));
            dispatches.push(Dispatch::new(
                &programs[2],
                bindings.chain([own("matmul: y", y)?]),
                &parameters,
                grid,
            )?);
        }
        Ok(dispatches)
    }

    /// The most neighbouring rows of a matrix that one binding reaches.
    fn reach(&self, matrix: &Operand) -> usize {
        let (room, [stride, _]) = (self.gpu.array_limit() / matrix.dtype.size(), matrix.broadcast_strides());
        room.saturating_sub(matrix.shape::<2>()[1])
            .checked_div(stride)
            .map_or(usize::MAX, |others| others + 1)
    }
}

impl Launch<Matmul> for Ready {
    unsafe fn run(&self, operands: &MatmulOperands, context: Context) -> Result<()> {
        let routes = self.problem.experts.map(|_| Routes::new(&self.problem, operands)).transpose()?;
        let (count, step) = match &routes {
            Some(routes) => (routes.rows(), self.passes.rows),
            None => {
                let reaches =
                    operands.outputs().map(|(y, _)| y).chain([&operands.x]).map(|array| self.reach(array));
                (operands.x.shape::<2>()[0], reaches.fold(self.passes.rows, usize::min))
            }
        };
        let mut dispatches = Vec::new();
        for rows in (0..count).step_by(step).map(|first| first..count.min(first + step)) {
            dispatches.extend(routes.map(|routes| self.route(operands, &routes, &rows)).transpose()?);
            dispatches.extend(self.pass(operands, &rows, context.scratch)?);
        }
        self.gpu.enqueue(dispatches, context)
    }
}
