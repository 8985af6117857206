//! The plain back end's loops, with the place of each fault.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::Ordering;

use flatmul::DType;
use flatmul_core::backend::{BAD_INDEX, Context};
use flatmul_core::dtype::{narrow, round, widen};
use flatmul_core::packing::Part;
use flatmul_core::problem::{
    LayerOperands, Layers, Lookup, LookupOperands, Matmul, MatmulEdges, MatmulOperands, Problem, Route,
    Routes,
};
use flatmul_core::{Layout, Matrix, Operand};

use crate::Fault::*;
use crate::borrowed::on_cpu;
use crate::device::{Loops, matrix, packed_bytes};

const TILE_N: usize = 8;
const TILE_K: usize = 64;

pub trait Compute: Problem {
    fn edges(kernel: &Loops) -> Self::Edges;

    /// # Safety
    /// As for `Launch::run`. Under a fault that strays, the operands lie within the harness's guards.
    unsafe fn compute(&self, kernel: &Loops, operands: &Self::Operands, context: Context);
}

/// Loads and stores by address, for the length of one `compute`.
pub struct Bus(());

impl Bus {
    /// # Safety
    /// Every address that it is given is valid for that use.
    pub unsafe fn new() -> Self {
        Self(())
    }

    fn bytes(&self, address: usize, length: usize) -> &[u8] {
        // SAFETY: see `new`.
        unsafe { std::slice::from_raw_parts(with_exposed_provenance(address), length) }
    }

    fn load(&self, address: usize, dtype: DType) -> f32 {
        let mut value = [0.0];
        widen(dtype, self.bytes(address, dtype.size()), &mut value);
        value[0]
    }

    fn store(&self, address: usize, dtype: DType, value: f32) {
        // SAFETY: see `new`.
        let place =
            unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(address), dtype.size()) };
        narrow(dtype, &[value], place);
    }

    /// All elements, in row-major order.
    pub fn read(&self, from: &Operand) -> Vec<f32> {
        (0..from.layout.count()).map(|i| self.load(at(from, from.layout.offset(i)), from.dtype)).collect()
    }

    /// Their bytes.
    fn gather(&self, from: &Operand) -> Vec<u8> {
        let element = |i| self.bytes(at(from, from.layout.offset(i)), from.dtype.size());
        (0..from.layout.count()).flat_map(element).copied().collect()
    }

    fn indices(&self, from: &Operand) -> Vec<usize> {
        let words = self.bytes(from.address, 4 * from.layout.count()).as_chunks().0;
        words.iter().map(|&word| u32::from_le_bytes(word) as usize).collect()
    }

    pub fn write(&self, to: &Operand, values: impl IntoIterator<Item = f32>) {
        (values.into_iter().enumerate())
            .for_each(|(i, value)| self.store(at(to, to.layout.offset(i)), to.dtype, value));
    }

    fn weights(&self, address: usize, Part { packing, .. }: Part) -> (Matrix<'_>, Vec<f32>) {
        matrix(&packing, self.bytes(address, packed_bytes(&packing)))
    }
}

fn at(operand: &Operand, offset: usize) -> usize {
    operand.address + offset * operand.dtype.size()
}

/// One row of weights in f32.
fn decode(kernel: &Loops, (weights, factors): &(Matrix<'_>, Vec<f32>), row: usize) -> Vec<f32> {
    let (mut parts, group) = (vec![[0.0; 3]; weights.columns()], weights.encoding().group);
    weights.decode_row(row, &mut parts, |code, scale, bias| [code, scale * factors[row], bias]);
    if kernel.has(TransposedWeightsAreAddressedByRows) && weights.encoding().across() {
        // Element `row * K + k` of `[K, N]`.
        let (rows, columns) = (weights.rows(), weights.columns());
        let mut other = vec![0.0; columns];
        return Vec::from_iter((row * columns..(row + 1) * columns).map(|index| {
            weights.decode_row(index % rows, &mut other, |code, scale, bias| code * scale + bias);
            other[index / rows]
        }));
    }
    let last = parts.len().saturating_sub(group);
    let scale_place = |i: usize| match kernel.state.fault {
        Some(ScaleStrideIsDoubled) if group == 32 => (i + i / TILE_K * TILE_K).min(last),
        Some(OneScaleIsWrong) if row == 1 && i >= last => 0,
        _ => i,
    };
    let shift = f32::from(kernel.has(CodesAreOffByOne));
    (0..parts.len()).map(|i| (parts[i][0] + shift) * parts[scale_place(i)][1] + parts[i][2]).collect()
}

/// A product with several outputs.
///
/// # Safety
/// As for [`Compute::compute`].
unsafe fn one_by_one(problem: &Matmul, kernel: &Loops, operands: &MatmulOperands, context: Context) {
    for (&y, columns) in operands.outputs() {
        let first =
            problem.weights.first + if kernel.has(OutputsShareTheirColumns) { 0 } else { columns.start };
        let own = Matmul { weights: Part { first, rows: columns.len(), ..problem.weights }, ..*problem };
        let layout = Layout::contiguous(&[columns.len()]).unwrap();
        let bias = operands.bias.map(|bias| Operand { address: at(&bias, columns.start), layout, ..bias });
        // SAFETY: these are parts of the caller's operands.
        unsafe {
            own.compute(kernel, &MatmulOperands { y, bias, later: Default::default(), ..*operands }, context)
        }
    }
}

/// A product with experts.
///
/// # Safety
/// As for [`Compute::compute`].
unsafe fn row_by_row(problem: &Matmul, kernel: &Loops, operands: &MatmulOperands, context: Context) {
    // SAFETY: only the operands are reached.
    let (bus, routes, n) = (unsafe { Bus::new() }, Routes::new(problem, operands).unwrap(), problem.n());
    let array = |like: Operand, address, shape: &[usize]| Operand {
        address,
        layout: Layout::contiguous(shape).unwrap(),
        ..like
    };
    for row in 0..routes.rows() {
        match routes.route(row, |address| bus.load(address, DType::F32).to_bits()) {
            Route::Product { expert, x, y } => {
                let expert = if kernel.has(ExpertIsTheFirst) { 0 } else { expert as usize };
                let bias = operands.bias.map(|bias| array(bias, at(&bias, expert * n), &[n]));
                let (x, y) = (array(operands.x, x, &[1, problem.k()]), array(operands.y, y, &[1, n]));
                let own = Matmul { weights: problem.expert(expert), experts: None, ..*problem };
                // SAFETY: these are rows of the caller's operands.
                unsafe { own.compute(kernel, &MatmulOperands { x, y, bias, ..*operands }, context) }
            }
            Route::Bad { y } => bus.write(&array(operands.y, y, &[n]), bad_index(kernel, vec![0.0; n])),
            Route::Past => {}
        }
    }
}

impl Compute for Matmul {
    fn edges(kernel: &Loops) -> MatmulEdges {
        MatmulEdges { m: kernel.rows, n: TILE_N, k: TILE_K }
    }

    unsafe fn compute(&self, kernel: &Loops, operands: &MatmulOperands, context: Context) {
        // SAFETY: only the operands, the scratch and the guards around them are reached.
        let bus = unsafe { Bus::new() };
        if self.experts.is_some() {
            // SAFETY: the caller's conditions are the same.
            return unsafe { row_by_row(self, kernel, operands, context) };
        }
        if operands.later[0].is_some() {
            // SAFETY: the caller's conditions.
            return unsafe { one_by_one(self, kernel, operands, context) };
        }
        let (MatmulOperands { x, y, bias, .. }, packing) = (operands, self.weights.packing);
        let ([m, k], weights) = (x.shape(), bus.weights(operands.weights, self.weights));
        let (mut inputs, bias) = (bus.read(x), bias.map(|bias| bus.read(&bias)));
        let (mut rows, mut n, mut first, mut used, mut start) = (m, self.n(), self.weights.first, k, 0.0);
        let (mut segments, mut stride) = (packing.segments, y.strides::<2>()[0]);
        match kernel.state.fault {
            Some(TailOfNIsDropped) => n -= n % TILE_N,
            Some(RowsHaveNoBound) => rows += usize::from(m % kernel.rows > 0),
            Some(LastGroupIsMissed) if k > 1024 => used -= 32,
            Some(SiblingStartsOnATile) => first -= first % TILE_N,
            Some(OutputStrideIsIgnored) => stride = n,
            Some(SplitFollowsRows) if m > 8 => segments *= 2,
            Some(KernelsSplitDifferently) if kernel.rows == 16 => segments *= 2,
            Some(ReadsPastK) => start = 0.0 * bus.load(at(x, x.layout.span()), x.dtype),
            Some(ScratchIsTakenForZero) => start = bus.load(context.scratch, DType::F32),
            Some(ScratchIsOverrun) => bus.store(context.scratch + 4, DType::F32, 0.0),
            Some(InputsPassThroughF16) => inputs.iter_mut().for_each(|x| *x = round(DType::F16, *x)),
            Some(ExactIsNot) => inputs.iter_mut().for_each(|x| *x = round(DType::BF16, *x)),
            Some(LoadsBeforeTheWait) if kernel.state.busy.load(Ordering::Relaxed) => inputs[0] = 0.0,
            _ => {}
        }
        let length = used.div_ceil(TILE_K * segments) * TILE_K;
        for column in 0..n {
            let w = decode(kernel, &weights, first + column);
            for row in 0..rows {
                let pieces = inputs[row % m * k..][..used].chunks(length).zip(w.chunks(length));
                let sums = pieces.map(|(x, w)| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>());
                let bias =
                    bias.as_ref().filter(|_| !kernel.has(BiasIsDropped)).map_or(0.0, |bias| bias[column]);
                bus.store(at(y, row * stride + column), y.dtype, sums.fold(start, |a, b| a + b) + bias);
            }
        }
    }
}

impl Compute for Layers {
    fn edges(_kernel: &Loops) {}

    unsafe fn compute(&self, kernel: &Loops, operands: &LayerOperands, _context: Context) {
        let LayerOperands::Function(mut call) = *operands else {
            // SAFETY: the caller's conditions are the same.
            return unsafe { on_cpu(kernel, *self, operands) };
        };
        // SAFETY: only the operands are reached.
        let (bus, mut function) = (unsafe { Bus::new() }, self.functions[call.function]);
        match (kernel.state.fault, function.name) {
            (Some(EpsilonIsDropped), "rms_norm") => call.scalars[0] = f32::MIN_POSITIVE.to_bits(),
            (Some(RopePairsHalves), "rope_adjacent") => {
                function = self.functions.iter().find(|other| other.name == "rope_halves").unwrap();
            }
            (Some(BranchIsNeverTaken), "reductions") => call.scalars[0] = 0,
            _ => {}
        }
        let bytes = Vec::from_iter(call.arrays.iter().flatten().map(|array| bus.gather(array)));
        let evaluation = function.evaluate(&call, &Vec::from_iter(bytes.iter().map(Vec::as_slice))).unwrap();
        for ((index, _), output) in function.outputs().zip(evaluation.outputs) {
            bus.write(call.array(index), output.into_iter().map(|value| value as f32));
        }
        if evaluation.bad_index {
            bad_index(kernel, ());
        }
    }
}

/// Sets the status word, and gives back `zeros`.
fn bad_index<T>(kernel: &Loops, zeros: T) -> T {
    if !kernel.has(BadIndexIsSilent) {
        kernel.state.status.fetch_or(BAD_INDEX, Ordering::Relaxed);
    }
    zeros
}

impl Compute for Lookup {
    fn edges(_kernel: &Loops) {}

    unsafe fn compute(&self, kernel: &Loops, operands: &LookupOperands, _context: Context) {
        // SAFETY: only the operands are reached.
        let bus = unsafe { Bus::new() };
        let (weights, Part { first, rows, packing }) =
            (bus.weights(operands.weights, self.weights), self.weights);
        let bound = if kernel.has(LookupReachesASibling) { packing.rows - first } else { rows };
        let row = |id: usize| match id < bound {
            true => decode(kernel, &weights, first + id),
            false => bad_index(kernel, vec![0.0; packing.columns]),
        };
        bus.write(&operands.y, bus.indices(&operands.ids).into_iter().flat_map(row));
    }
}
