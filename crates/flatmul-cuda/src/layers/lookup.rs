//! The host's side of lookup.cu.

use std::ptr;

use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::packing::Part;
use flatmul_core::planner::{Accepted, Cost, Declined};
use flatmul_core::problem::{Lookup, LookupOperands};
use flatmul_core::{Result, declare};

use crate::gemm::Layout;
use crate::gemm::launch::DECODE;
use crate::gemm::layout::SLAB_K;
use crate::machine::{Function, Grid, Reporting};
use crate::settings::{NUMBERS, PTX};

static FILES: [&str; 4] = [PTX, NUMBERS, DECODE, include_str!("lookup.cu")];

const THREADS: usize = 128;

declare! {
    struct Rows {
        weights: usize,
        factors: usize,
        ids: usize,
        y: usize,
        y_stride: usize,
        status: usize,
        m: i32,
        k: i32,
        first: i32,
        rows: i32,
        units: i32,
    }
}

pub struct Gather(pub Reporting);

// SAFETY: the kernel checks every id, and needs no scratch.
unsafe impl Kernel<Lookup> for Gather {
    fn name(&self) -> String {
        "lookup".into()
    }

    fn edges(&self, _problem: &Lookup) {}

    fn cost(&self, _problem: &Lookup) -> Result<Cost, Declined> {
        Ok(super::ONE_LAUNCH)
    }

    fn sources(&self, problem: &Lookup) -> Vec<Source> {
        let settings = Layout::of(&problem.weights.packing).settings(false).declare::<Rows>();
        vec![settings.set_type("OUTPUT", problem.dtype).set("THREADS", THREADS).over(&FILES)]
    }

    fn load(&self, problem: Accepted<'_, Lookup>) -> Result<Box<dyn Launch<Lookup>>> {
        let function = self.0.machine.function(&self.sources(&problem)[0], c"lookup")?;
        Ok(Box::new(LoadedLookup { device: self.0.clone(), part: problem.weights, function }))
    }
}

struct LoadedLookup {
    device: Reporting,
    part: Part,
    function: Box<dyn Function>,
}

impl Launch<Lookup> for LoadedLookup {
    unsafe fn run(&self, operands: &LookupOperands, context: Context) -> Result<()> {
        let ([m, k], layout) = (operands.y.shape(), Layout::of(&self.part.packing));
        let rows = Rows {
            weights: operands.weights,
            factors: operands.weights + layout.factor_at(self.part.first),
            ids: operands.ids.address,
            y: operands.y.address,
            y_stride: operands.y.strides::<2>()[0],
            status: self.device.status.address(),
            m: m as i32,
            k: k as i32,
            first: self.part.first as i32,
            rows: self.part.rows as i32,
            units: layout.units as i32,
        };
        let grid = Grid::covering(m * k.div_ceil(SLAB_K) * 4, THREADS, self.device.machine.hardware());
        // SAFETY: the parameter is the kernel's, and describes the operands that the caller vouches for.
        unsafe { self.function.launch(grid, ptr::from_ref(&rows).cast(), context.stream) }
    }
}
