//! Weights whose columns are not in the order of the inputs, as GPTQ's act-order leaves them.
//!
//! No product's kernel knows of this. Another launch first gathers x into the scratch, in the order of the columns.

use std::sync::Arc;

use flatmul_core::backend::{ALIGNMENT, ColumnGather, Context, Launch};
use flatmul_core::layout::MAX_RANK;
use flatmul_core::planner::Choice;
use flatmul_core::problem::{LayerOperands, Layers, Matmul, MatmulOperands};
use flatmul_core::rowwise::{Function, FunctionOperands, MAX_ARRAYS, MAX_SCALARS};
use flatmul_core::{Layout, Matrix, Operand, Result, ensure};

use crate::{Buffer, Device, KernelFunction, View};

/// The kernel reads places as f32, which holds the integers up to this.
const MAX_COLUMNS: usize = 1 << 24;

#[flatmul::kernel]
fn gather_columns(x: &Row, places: &Row<f32>, y: &mut Row) {
    *y = x[places as i32];
}

/// The product reports an id that is out of range, and only in the rows that it computes.
#[flatmul::kernel]
fn gather_for_experts(x: &Row, expert: Index, places: &Table<f32>, y: &mut Row) {
    *y = x[places[expert.clamp(0, places.len() - 1)] as i32];
}

const FUNCTIONS: &[&Function] = &[gather_columns::FUNCTION, gather_for_experts::FUNCTION];

/// Refuses what is not a permutation of `columns` columns. `None` is the order that changes nothing.
pub(crate) fn checked(order: &[u32], columns: usize) -> Result<Option<Arc<[u32]>>> {
    ensure!(order.len() == columns, Shape, "an order of {} columns is given for K = {columns}", order.len());
    ensure!(columns <= MAX_COLUMNS, Shape, "weights with an order have at most {MAX_COLUMNS} columns");
    let mut seen = vec![false; columns];
    for &input in order {
        let is_new = seen.get_mut(input as usize).is_some_and(|seen| !std::mem::replace(seen, true));
        ensure!(
            is_new,
            Argument,
            "an order has each of 0 to {} once, and this has one {input} too many",
            columns - 1
        );
    }
    Ok((!order.is_sorted()).then(|| order.into()))
}

/// Moves each column of a dense matrix to the place of its input.
pub(crate) fn undo(order: &[u32], dense: &mut Matrix<'_>) {
    let size = dense.encoding().dtype().size();
    for row in 0..dense.rows() {
        let [floats, ..] = dense.row_mut(row);
        let given = floats.to_vec();
        for (float, &input) in given.chunks(size).zip(order) {
            floats[input as usize * size..][..size].copy_from_slice(float);
        }
    }
}

/// One of the matrices that were prepared together.
#[derive(Clone)]
struct Sibling {
    rows: usize,
    inputs: Option<Arc<[u32]>>,
    /// The row of the places that has its order.
    in_places: usize,
}

/// For each column of prepared weights, the input that it meets. Experts may each have an order of their own.
pub(crate) struct Order {
    siblings: Vec<Sibling>,
    /// On the device: one row if the siblings agree, and otherwise a row for each.
    places: Arc<Buffer>,
}

impl Order {
    /// For siblings of these `rows`, with an order for each or one for all. `None` if no sibling has one.
    pub(crate) fn on(
        device: &Device,
        rows: impl Iterator<Item = usize>,
        orders: &[Option<Arc<[u32]>>],
    ) -> Result<Option<Arc<Self>>> {
        let Some(columns) = orders.iter().flatten().next().map(|order| order.len()) else { return Ok(None) };
        let count = if orders.iter().all(|order| *order == orders[0]) { 1 } else { orders.len() };
        let places = Vec::from_iter(orders[..count].iter().flat_map(|order| {
            (0..columns).map(move |column| order.as_ref().map_or(column as u32, |order| order[column]) as f32)
        }));
        let siblings = rows.zip((0..count).cycle()).map(|(rows, in_places)| Sibling {
            rows,
            inputs: orders[in_places].clone(),
            in_places,
        });
        let places = Arc::new(device.upload(View::from_slice(&places, &[count, columns])?)?);
        Ok(Some(Arc::new(Self { siblings: siblings.collect(), places })))
    }

    /// As [`Self::on`] takes them.
    pub(crate) fn orders(&self) -> Vec<Option<&[u32]>> {
        let count = if self.shared().is_some() { 1 } else { self.siblings.len() };
        self.siblings[..count].iter().map(|own| own.inputs.as_deref()).collect()
    }

    pub(crate) fn of_sibling(&self, index: usize) -> Option<Arc<Self>> {
        let own = &self.siblings[index];
        own.inputs
            .as_ref()
            .map(|_| Arc::new(Self { siblings: vec![own.clone()], places: self.places.clone() }))
    }

    /// The order of all the siblings, if they agree.
    pub(crate) fn shared(&self) -> Option<Arc<[u32]>> {
        let first = &self.siblings[0].inputs;
        first.clone().filter(|_| self.siblings.iter().all(|own| own.inputs == *first))
    }

    /// The places of each of a product's experts, or of its one matrix: `[experts, K]`.
    fn places(&self, problem: &Matmul) -> Result<Operand> {
        let (experts, k) = (problem.experts.unwrap_or(1), problem.k());
        let in_expert = if self.shared().is_some() { 0 } else { self.siblings.len().div_ceil(experts) };
        let is_one_matrix = |own: &[Sibling]| {
            own.len() == in_expert
                && own.iter().map(|sibling| sibling.rows).sum::<usize>() == problem.n()
                && own.iter().all(|sibling| sibling.inputs == own[0].inputs)
        };
        ensure!(
            in_expert == 0 || self.siblings.chunks(in_expert).all(is_one_matrix),
            Unsupported,
            "matmul: siblings must share one order of their columns (act-order), unless they belong to different \
             experts, of equally many siblings each"
        );
        let all = self.places.operand;
        let address = all.address + self.siblings[0].in_places * k * all.dtype.size();
        Ok(Operand { address, layout: Layout::new(&[experts, k], &[in_expert * k, 1])?, ..all })
    }

    /// Loads what goes before each launch of `problem`.
    pub(crate) fn gather(&self, problem: &Matmul) -> Result<Gather> {
        let (backend, places) = (self.places.device.backend(), self.places(problem)?);
        let launch = match backend.column_gather(problem)? {
            Some(launch) => Gatherer::Tuned(launch),
            None => {
                let layers = Layers { dtype: problem.dtype, functions: FUNCTIONS, by_hand: false };
                Gatherer::RowWise(Choice::cheapest(backend.layer_kernels(), layers)?.load()?)
            }
        };
        Ok(Gather { _memory: self.places.clone(), places, launch: Arc::new(launch) })
    }
}

enum Gatherer {
    Tuned(Box<dyn ColumnGather>),
    RowWise(Box<dyn Launch<Layers>>),
}

#[derive(Clone)]
pub(crate) struct Gather {
    _memory: Arc<Buffer>,
    places: Operand,
    launch: Arc<Gatherer>,
}

impl Gather {
    /// The scratch of a product that itself takes `own` bytes. The gathered x follows those.
    pub(crate) fn scratch_bytes(problem: &Matmul, own: usize) -> usize {
        own.next_multiple_of(ALIGNMENT) + problem.rows * problem.k() * problem.dtype.size()
    }

    /// `product`, which takes `own` bytes of scratch, with its x gathered first.
    pub(crate) fn before(&self, product: Box<dyn Launch<Matmul>>, own: usize) -> Box<dyn Launch<Matmul>> {
        Box::new(Gathered { gather: self.clone(), product, at: own.next_multiple_of(ALIGNMENT) })
    }

    /// The row-wise call that writes `gathered`.
    fn call(&self, operands: &MatmulOperands, gathered: Operand) -> Result<LayerOperands> {
        let (x, mut arrays) = (operands.x, [None; MAX_ARRAYS]);
        match operands.routing.expert_ids {
            None => arrays[..3].copy_from_slice(&[x, self.places, gathered].map(Some)),
            Some(ids) => {
                // A product's ids line up with its last axes, and an index with the first.
                let (mut shape, mut strides) = ([1; MAX_RANK], [0; MAX_RANK]);
                let axes = gathered.layout.shape().len() - 1;
                let own = axes - ids.layout.shape().len()..axes;
                shape[own.clone()].copy_from_slice(ids.layout.shape());
                strides[own].copy_from_slice(ids.layout.strides());
                let ids = Operand { layout: Layout::new(&shape[..axes], &strides[..axes])?, ..ids };
                arrays[..4].copy_from_slice(&[x, ids, self.places, gathered].map(Some));
            }
        }
        let function = usize::from(operands.routing.expert_ids.is_some());
        Ok(LayerOperands::Function(FunctionOperands { function, arrays, scalars: [0; MAX_SCALARS] }))
    }
}

struct Gathered {
    gather: Gather,
    product: Box<dyn Launch<Matmul>>,
    /// The offset of the gathered x in the scratch.
    at: usize,
}

impl Launch<Matmul> for Gathered {
    unsafe fn run(&self, operands: &MatmulOperands, context: Context) -> Result<()> {
        let has_input_ids = operands.routing.input_ids.is_some();
        ensure!(!has_input_ids, Unsupported, "matmul: weights with an order (act-order) take no input ids");
        // Each row of y has an input of its own, since rows that share an x may have different experts.
        let (rank, mut shape) = (operands.y.layout.shape().len(), [0; MAX_RANK]);
        shape[..rank].copy_from_slice(operands.y.layout.shape());
        shape[rank - 1] = self.gather.places.layout.shape()[1];
        let layout = Layout::contiguous(&shape[..rank])?;
        let x = Operand { address: context.scratch + self.at, layout, ..operands.x };
        // SAFETY: x and the ids are checked to broadcast to the rows of y, which is not empty. There is a place for each
        // column, and the scratch has room for that many rows. The product takes those as it would the x that was checked.
        unsafe {
            match &*self.gather.launch {
                Gatherer::Tuned(launch) => launch.run(&operands.x, &self.gather.places, &x, context)?,
                Gatherer::RowWise(launch) => launch.run(&self.gather.call(operands, x)?, context)?,
            }
            self.product.run(&MatmulOperands { x, ..*operands }, context)
        }
    }
}
