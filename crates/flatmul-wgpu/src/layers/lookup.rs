//! The host's side of lookup.wgsl.

use std::sync::Arc;

use flatmul_core::backend::{Context, Kernel, Launch, Source};
use flatmul_core::packing::Part;
use flatmul_core::planner::{Accepted, Cost, Declined, require};
use flatmul_core::problem::{Lookup, LookupOperands};
use flatmul_core::{Result, declare};

use crate::backend::Target;
use crate::gemm::{DECODE, Layout};
use crate::gpu::{Dispatch, Gpu, Grid, Program};
use crate::shader::{EXACT, NUMBERS, Settings};

static FILES: [&str; 4] = [NUMBERS, EXACT, DECODE, include_str!("lookup.wgsl")];

declare! {
    struct Rows {
        units: u32,
        runs: u32,
        tokens: u32,
        columns: u32,
        first: u32,
        rows: u32,
        has_factors: u32,
        /// The rows of the weights that the binding holds.
        window_start: u32,
        window_end: u32,
    }
}

pub struct Gather(pub Target);

// SAFETY: the shader checks every id, and needs no scratch.
unsafe impl Kernel<Lookup> for Gather {
    fn name(&self) -> String {
        "lookup".into()
    }

    fn edges(&self, _problem: &Lookup) {}

    fn cost(&self, problem: &Lookup) -> Result<Cost, Declined> {
        let fits = Layout::of(&problem.weights.packing).fits(self.0.hardware.binding_bytes);
        require(fits, "256 rows of the weights exceed one binding").map(|()| super::one_dispatch(&self.0))
    }

    fn sources(&self, problem: &Lookup) -> Vec<Source> {
        vec![
            Layout::of(&problem.weights.packing)
                .describe(Settings::default().parameters::<Rows>())
                .over(&FILES),
        ]
    }

    fn load(&self, problem: Accepted<'_, Lookup>) -> Result<Box<dyn Launch<Lookup>>> {
        let gpu = self.0.gpu()?.clone();
        Ok(Box::new(LoadedLookup {
            program: gpu.program(&self.sources(&problem)[0])?,
            gpu,
            part: problem.weights,
        }))
    }
}

struct LoadedLookup {
    gpu: Arc<Gpu>,
    program: Arc<Program>,
    part: Part,
}

impl Launch<Lookup> for LoadedLookup {
    unsafe fn run(
        &self,
        LookupOperands { weights, ids, y }: &LookupOperands,
        context: Context,
    ) -> Result<()> {
        let (gpu, Part { packing, first, rows }, [tokens, columns]) = (&self.gpu, self.part, y.shape());
        let layout = Layout::of(&packing);
        let (factors, grid) = (layout.factors(gpu, *weights)?, Grid::of_threads(tokens * layout.runs()));
        let has_factors = factors.is_some().into();
        let table = factors.unwrap_or(gpu.zeros.clone());
        let others = [table, gpu.array("lookup: ids", ids)?, gpu.array("lookup: y", y)?, gpu.status.clone()];
        let dispatches = layout.windows(gpu, *weights, first..first + rows)?.into_iter().map(|window| {
            let bindings = [window.binding.clone(), window.binding].into_iter().chain(others.clone());
            let parameters = Rows {
                units: layout.units() as u32,
                runs: layout.runs() as u32,
                tokens: tokens as u32,
                columns: columns as u32,
                first: first as u32,
                rows: rows as u32,
                has_factors,
                window_start: window.rows.start as u32,
                window_end: window.rows.end as u32,
            };
            Dispatch::new(&self.program, bindings, &parameters, grid)
        });
        gpu.enqueue(dispatches.collect::<Result<Vec<_>>>()?, context)
    }
}
