//! What the matmul kernels share on the host: their settings, their parameters, and the staging of x.

use std::ptr;

use flatmul_core::backend::{Context, Launch, Source};
use flatmul_core::problem::{
    Fused, FusedOperands, MAX_OUTPUTS, Matmul, MatmulEdges, MatmulOperands, Problem, Routes,
};
use flatmul_core::{Operand, Result, declare};

use super::arithmetic::Unit;
use super::fusion::{self, Fusing};
use super::layout::{SLAB_K, TILE_ROWS, tiles_of};
use super::placement::spread_evenly;
use super::route::{self, Router, Tables};
use super::task::{Grouping, STAGED_ROWS, Task};
use super::upcoming::Streams;
use crate::machine::{Function, Grid, Reporting, Slabs, TensorMap};
use crate::settings::{NUMBERS, PTX, Settings, Type};

pub const DECODE: &str = include_str!("decode.cuh");
pub const PRODUCT: &str = include_str!("product.cuh");
static STAGE: [&str; 3] = [PTX, NUMBERS, include_str!("stage.cu")];

declare! {
    /// When warpgroups.cu loads, and when it lets the next launch start. None of this changes a result.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct LoadSchedule {
        /// Stages whose weights are loaded before the wait for the previous launch: at least 1, and no more than the
        /// shortest segment has units.
        pub early_stages: i32,
        /// Units past those that are fetched into the L2.
        pub prefetch_units: i32,
        /// The next launch may start when this many stages remain to be loaded.
        pub admit_steps: i32,
    }

    /// Strides count elements.
    #[repr(align(64))]
    struct Product {
        x_map: TensorMap,
        x: usize,
        weights: usize,
        factors: usize,
        bias: usize,
        y: usize,
        x_stride: usize,
        y_stride: usize,
        /// These two are tables of route.rs.
        pieces: usize,
        targets: usize,
        m: i32,
        n: i32,
        k: i32,
        /// The row of the first tile at which the product starts.
        first: i32,
        tiles: i32,
        expert_tiles: i32,
        units: i32,
        bias_type: Type,
        /// Whether two neighbours in y can be stored as one.
        paired: i32,
        unit: Unit,
        schedule: LoadSchedule,
        later: [Output; MAX_OUTPUTS - 1],
        next: Streams,
        fusing: Fusing,
        /// For a scan.
        routes: Routes,
        status: usize,
    }

    #[derive(Clone, Copy)]
    struct Output {
        y: usize,
        stride: usize,
        /// The first that it takes.
        column: i32,
    }

    struct Staging {
        x: usize,
        x_stride: usize,
        /// If not 0, the table of route.rs, which replaces those two.
        sources: usize,
        staged: usize,
        m: i32,
        k: i32,
        padded_k: i32,
        from: Type,
        to: Type,
    }
}

impl Task {
    /// A kernel's own program, and then those that may run before it.
    pub fn sources(&self, own: Source) -> Vec<Source> {
        let sorting = (self.grouping == Grouping::Sorted).then(route::source);
        [own, staging_source()].into_iter().chain(sorting).collect()
    }

    /// Those of decode.cuh and product.cuh.
    pub(crate) fn settings(&self, tokens: usize) -> Settings {
        let by_quads = self.arithmetic.scales_by_quads(self.problem.weights.packing.encoding, tokens);
        let settings =
            self.layout.settings(by_quads).declare::<Product>().set_type("OPERAND", self.arithmetic.operand);
        let settings =
            settings.set_type("OUTPUT", self.problem.output).set_variant("FORM", self.arithmetic.form);
        fusion::settings(settings, &self.fusion, self.problem.rows)
            .set("SEGMENTS", self.segments)
            .set("TOKENS", tokens)
            .set_variant("GROUPING", self.grouping)
            .set("SEPARATE", self.problem.separate)
    }
}

/// The two problems that the kernels take.
pub trait AsTask: Problem<Edges = MatmulEdges> {
    fn task(&self) -> Task;

    fn launch(loaded: Box<CudaMatmulLaunch>) -> Box<dyn Launch<Self>>;
}

impl AsTask for Matmul {
    fn task(&self) -> Task {
        Task::new(self)
    }

    fn launch(loaded: Box<CudaMatmulLaunch>) -> Box<dyn Launch<Self>> {
        loaded
    }
}

impl AsTask for Fused {
    fn task(&self) -> Task {
        Task { fusion: self.fusion, ..Task::new(&self.matmul) }
    }

    fn launch(loaded: Box<CudaMatmulLaunch>) -> Box<dyn Launch<Self>> {
        loaded
    }
}

fn staging_source() -> Source {
    Settings::default().declare::<Staging>().over(&STAGE)
}

/// How one kernel covers a product.
#[derive(Clone, Copy, Debug)]
pub struct Cover {
    /// Rows of x in a place.
    pub tokens: usize,
    /// Tiles of weights in a place.
    pub tiles: usize,
    /// The grid for one place.
    pub place: Grid,
    /// The most places that are launched. Their blocks go on to the others.
    pub most_places: usize,
    /// For the kernels that load x through a tensor map.
    pub schedule: Option<LoadSchedule>,
    /// Whether the kernel's registers keep two of its blocks from sharing a multiprocessor.
    pub is_held_apart: bool,
    /// The most of the next product's weights that all blocks together fetch into the L2.
    pub prefetched_bytes: usize,
}

impl Cover {
    pub fn expected_places(&self, task: &Task) -> usize {
        let pieces = if task.grouping == Grouping::Scanned { 1 } else { task.rows.div_ceil(self.tokens) };
        task.tiles.div_ceil(self.tiles) * task.matrices * pieces
    }

    /// The most that a launch of `rows` rows can have.
    fn places(&self, task: &Task, rows: usize) -> usize {
        let experts = task.problem.experts.unwrap_or(1).min(rows);
        let further = if task.grouping == Grouping::Scanned { 0 } else { (rows - experts) / self.tokens };
        task.tiles.div_ceil(self.tiles) * (experts + further)
    }
}

/// A matmul kernel that is loaded, with those that stage and route its rows.
pub struct CudaMatmulLaunch {
    device: Reporting,
    task: Task,
    cover: Cover,
    matmul: Box<dyn Function>,
    stage: Box<dyn Function>,
    router: Option<Router>,
}

impl CudaMatmulLaunch {
    pub fn load(device: &Reporting, task: Task, cover: Cover, source: &Source) -> Result<Box<Self>> {
        let machine = &device.machine;
        let (matmul, stage) =
            (machine.function(source, c"matmul")?, machine.function(&staging_source(), c"stage")?);
        let router =
            (task.grouping == Grouping::Sorted).then(|| Router::load(device, task.problem, cover.tokens));
        let router = router.transpose()?;
        Ok(Box::new(Self { device: device.clone(), task, cover, matmul, stage, router }))
    }

    /// The parameters for `m` rows of y from `first_row`, whose x is at `x`, whole slabs of the operands' type.
    fn product(
        &self,
        operands: &MatmulOperands,
        first_row: usize,
        m: usize,
        x: usize,
        x_stride: usize,
        tables: Tables,
    ) -> Result<Product> {
        let Task { problem, layout, arithmetic, tiles, .. } = &self.task;
        let has_map = self.cover.schedule.is_some() && self.task.fusion.norm.is_none();
        let k = if self.task.fusion.norm.is_some() { problem.k() } else { self.task.padded_k() };
        let slabs = Slabs {
            address: x,
            row_bytes: 2 * x_stride,
            rows: m,
            slabs: k / SLAB_K,
            box_rows: m.min(self.cover.tokens),
        };
        let mut outputs = [Output { y: 0, stride: 0, column: i32::MAX }; MAX_OUTPUTS];
        let mut pairs_align = problem.weights.first.is_multiple_of(2);
        for (output, (y, columns)) in outputs.iter_mut().zip(operands.outputs()) {
            let (stride, size) = (row_stride(y), y.dtype.size());
            *output =
                Output { y: y.address + first_row * stride * size, stride, column: columns.start as i32 };
            let mut strides = y.layout.strides().iter().zip(y.layout.shape()).rev().skip(1);
            pairs_align &= y.address.is_multiple_of(2 * size)
                && columns.end.is_multiple_of(2)
                && strides.all(|(stride, &size)| size == 1 || stride.is_multiple_of(2));
        }
        let [first, later @ ..] = outputs;
        Ok(Product {
            x_map: if has_map { self.device.machine.tensor_map(slabs)? } else { [0; 16] },
            x,
            weights: operands.weights + tiles_of(&problem.weights).start * layout.tile_bytes(),
            factors: operands.weights + layout.factor_at(problem.weights.first),
            bias: operands.bias.map_or(0, |bias| bias.address),
            y: first.y,
            x_stride,
            y_stride: first.stride,
            m: m as i32,
            n: problem.n() as i32,
            k: k as i32,
            first: (problem.weights.first % TILE_ROWS) as i32,
            pieces: tables.pieces,
            targets: tables.targets,
            tiles: tiles_of(&problem.weights).len() as i32,
            expert_tiles: *tiles as i32,
            units: layout.units as i32,
            bias_type: operands.bias.map_or(Type::F32, |bias| Type::of(bias.dtype)),
            paired: pairs_align.into(),
            unit: Unit::new(arithmetic.unit),
            schedule: self.cover.schedule.unwrap_or_default(),
            later,
            next: operands.next.as_ref().map_or_else(Streams::default, Streams::of),
            fusing: Fusing::default(),
            routes: Routes::default(),
            status: self.device.status.address(),
        })
    }

    /// # Safety
    /// As for [`Launch::run`], of the operands that `product` names.
    unsafe fn multiply(&self, mut product: Product, context: Context) -> Result<()> {
        let places = self.cover.places(&self.task, product.m as usize).min(self.cover.most_places);
        let mut grid = Grid { blocks: places * self.cover.place.blocks, ..self.cover.place };
        if self.cover.schedule.is_some() && !self.cover.is_held_apart {
            grid = spread_evenly(grid, self.matmul.last_grid(), self.device.machine.hardware());
        }
        product.next.share_among(grid.blocks, self.cover.prefetched_bytes);
        // SAFETY: the parameter is the kernel's, and the grid is the one that its settings were made for.
        unsafe { self.matmul.launch(grid, ptr::from_ref(&product).cast(), context.stream) }
    }
}

/// The stride between a matrix's rows. That of a single row may be anything, so it is taken as the row's length.
/// Arrays of more axes have routes instead.
fn row_stride(matrix: &Operand) -> usize {
    match *matrix.layout.shape() {
        [1, columns] => columns,
        [_, _] => matrix.layout.strides()[0],
        _ => 0,
    }
}

impl Launch<Matmul> for CudaMatmulLaunch {
    unsafe fn run(&self, operands: &MatmulOperands, context: Context) -> Result<()> {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.run_with(operands, Fusing::default(), context) }
    }
}

impl Launch<Fused> for CudaMatmulLaunch {
    unsafe fn run(&self, operands: &FusedOperands, context: Context) -> Result<()> {
        let fusing = Fusing::new(&self.task.fusion, operands);
        // SAFETY: the caller's conditions are the same.
        unsafe { self.run_with(&operands.product, fusing, context) }
    }
}

impl CudaMatmulLaunch {
    /// # Safety
    /// As for [`Launch::run`], of the operands and of those that `fusing` names.
    unsafe fn run_with(&self, operands: &MatmulOperands, fusing: Fusing, context: Context) -> Result<()> {
        let (problem, operand, padded_k) =
            (&self.task.problem, self.task.arithmetic.operand, self.task.padded_k());
        let routes = problem.experts.map(|_| Routes::new(problem, operands)).transpose()?;
        let (x, k, stride) = (&operands.x, problem.k(), row_stride(&operands.x));
        let m = routes.map_or(x.layout.shape()[0], |routes| routes.rows());
        if let Some(routes) = routes.filter(|_| self.task.grouping == Grouping::Scanned) {
            let product = self.product(operands, 0, m, 0, 0, Tables::default())?;
            // SAFETY: the kernel checks every id, and the caller vouches for the arrays that the routes name.
            return unsafe { self.multiply(Product { routes, ..product }, context) };
        }
        let aligned = x.address.is_multiple_of(16) && (stride * x.dtype.size()).is_multiple_of(16);
        let loadable = routes.is_none() && x.dtype == operand && k == padded_k && aligned && stride >= k;
        if loadable || self.task.fusion.norm.is_some() {
            let product = self.product(operands, 0, m, x.address, stride, Tables::default())?;
            // SAFETY: x has the form that the kernel loads, and the caller vouches for the rest.
            return unsafe { self.multiply(Product { fusing, ..product }, context) };
        }
        for first_row in (0..m).step_by(STAGED_ROWS) {
            let rows = STAGED_ROWS.min(m - first_row);
            let tables = routes
                .map_or(Tables::default(), |_| Tables::at(context.scratch + self.task.staged_bytes(), rows));
            let staging = Staging {
                x: x.address + if routes.is_some() { 0 } else { first_row * stride * x.dtype.size() },
                x_stride: stride,
                sources: tables.sources,
                staged: context.scratch,
                m: rows as i32,
                k: k as i32,
                padded_k: padded_k as i32,
                from: Type::of(x.dtype),
                to: Type::of(operand),
            };
            let grid = Grid::covering(rows * padded_k / 4, 256, self.device.machine.hardware());
            // SAFETY: the scratch holds this many staged rows and their tables, which the product then reads.
            unsafe {
                if let Some((router, routes)) = self.router.as_ref().zip(routes) {
                    router.run(routes, [first_row, rows], tables, context)?;
                }
                self.stage.launch(grid, ptr::from_ref(&staging).cast(), context.stream)?;
                let product = self.product(operands, first_row, rows, context.scratch, padded_k, tables)?;
                self.multiply(Product { fusing: fusing.starting_at(first_row), ..product }, context)?;
            }
        }
        Ok(())
    }
}
