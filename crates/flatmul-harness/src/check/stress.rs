//! The suite `stress`: thousands of products that fill the device, compared by bits. Rare races show only there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use flatmul_core::backend::Kernel;
use flatmul_core::problem::Matmul;
use flatmul_core::random::Random;

use super::Depth;
use super::cases::Cases;
use super::guarded::Spacing;
use super::matmul::{Shared, segment_counts};
use super::product::{Setup, Variant};

const SUITE: &str = "stress";

/// The runs that are shared out among the kernels. Most of their time goes to copying outputs.
const RUNS: usize = 8000;

/// N, K and the most rows.
type Shape = [usize; 3];

pub fn add<'d>(cases: &mut Cases<'d>, homes: &[(&'d dyn Kernel<Matmul>, Variant)]) -> Result<()> {
    if !(cases.depth >= Depth::Thorough || cases.filter.names(SUITE)) {
        return Ok(());
    }
    let (device, backend, small) = (cases.device, cases.backend, cases.depth.is_small());
    let shapes: &[Shape] = match (small, backend.is_host()) {
        (true, _) => &[[200, 1024, 24]],
        (false, true) => &[[1000, 1024, 128], [200, 256, 4096]],
        (false, false) => &[[4096, 4096, 256], [14_336, 4096, 128], [1152, 2048, 4096]],
    };
    let (mut products, mut random, mut list) = (HashMap::new(), Random::new(3), Vec::new());
    for &(kernel, home) in homes {
        for (&[n, k, most], segments) in
            shapes.iter().flat_map(|shape| segment_counts(backend).into_iter().map(move |s| (shape, s)))
        {
            // These are the very programs that a model runs.
            let setup = Setup::new(Variant { segments, output: home.dtype, ..home }, n, k);
            let (shared, magnitudes) = match products.entry((setup.variant, n)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => place.insert((Shared::new(setup), setup.magnitudes()?)),
            };
            let problem = |m| setup.problem(backend, m, *magnitudes);
            let Some(bound) = (1..=most).rfind(|&m| kernel.cost(&problem(m)).is_ok()) else { continue };
            let tile = kernel.edges(&problem(bound)).m.min(bound);
            let last = if most > 512 { bound } else { 1 + random.below(bound) };
            list.push((
                kernel,
                setup,
                shared.clone(),
                problem(bound),
                [1, tile, 1 + random.below(tile), last],
            ));
        }
    }
    let repeats = if small { 2 } else { (RUNS / (4 * list.len()).max(1)).clamp(4, 32) };
    for (kernel, setup, shared, problem, rows) in list {
        cases.add(SUITE, Some(kernel.name()), setup, kernel.sources(&problem), move || {
            shared.with(device, |product| {
                let plan = product.plan(problem.rows, Some(kernel))?;
                let repeats = |m| if m > 512 { 1 } else { repeats };
                rows.iter()
                    .try_for_each(|&m| product.run_repeatedly(&plan, m, Spacing::Contiguous, repeats(m)))
            })
        });
    }
    Ok(())
}
