//! Times kernels on random data that no cache holds, and checks each timed result.
//!
//! A bench holds the operands of one shape, and times any row count with any kernel:
//!
//! ```
//! use flatmul::{DType, Device, DeviceId};
//! use flatmul_harness::time::{MatmulBench, MatmulShape, choices};
//!
//! let device = Device::open(DeviceId::Cpu)?;
//! let shape = MatmulShape::new("affine4-g64".parse()?, DType::BF16, 1024, 256);
//! let mut bench = MatmulBench::new(&device, shape, 8)?;
//! bench.budget_micros = 1e3;
//! for choice in choices(&device, bench.problem(8, None)) {
//!     println!("{} takes {:.1} us", choice.kernel().name(), bench.time(&choice)?.micros);
//! }
//! # anyhow::Ok(())
//! ```

mod attention;
mod matmul;
mod recurrent;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use flatmul::Device;
use flatmul_core::MAX_EXTENT;
use flatmul_core::backend::Backend;
use flatmul_core::planner::{Choice, ladders};
use flatmul_core::problem::Problem;
use flatmul_runtime::inspect;

pub use attention::{AttentionBench, Staging};
pub use matmul::{MatmulBench, MatmulShape};
pub use recurrent::recurrent_layer;

/// The most bytes in one operand of a benchmark.
pub const MAX_OPERAND_BYTES: usize = 4 << 30;

/// Operands so small that they need more copies than this stay partly in the cache.
const MAX_COPIES: usize = 4096;

/// One timed cell.
#[derive(Clone, Debug)]
pub struct Timing {
    pub kernel: String,
    /// The median time of a call.
    pub micros: f64,
    /// The serial floor of the problem.
    pub floor_micros: f64,
    /// What the kernel told the planner.
    pub predicted_micros: f64,
}

/// The problem at which a plan with larger bounds asks the planner, for calls of this problem's sizes.
pub fn as_planned<P: Problem>(problem: P) -> P {
    let (sizes, ladders) = (problem.bounds(), ladders(&problem, [MAX_EXTENT; 3]));
    let step = |axis: usize| ladders[axis].iter().copied().find(|&step| step >= sizes[axis]);
    problem.with_bounds(std::array::from_fn(|axis| step(axis).unwrap_or(sizes[axis])))
}

/// The kernel that a plan runs for this problem's sizes.
pub fn planned<P: Problem>(device: &Device, problem: P) -> Result<Choice<'_, P>> {
    problem.validate()?;
    let kernel = Choice::cheapest(P::kernels(inspect::backend(device)), as_planned(problem))?.kernel();
    named(device, problem, &kernel.name())
}

/// The kernel of this name, if it accepts the problem.
pub fn named<'d, P: Problem>(device: &'d Device, problem: P, name: &str) -> Result<Choice<'d, P>> {
    let kernel = P::kernels(inspect::backend(device)).iter().find(|kernel| kernel.name() == name);
    let kernel = kernel.ok_or_else(|| anyhow::anyhow!("{} has no kernel `{name}`", device.id()))?;
    Choice::ask(&**kernel, problem).map_err(|why| anyhow::anyhow!("{name} declines {problem}: {why}"))
}

/// Every kernel that accepts the problem.
pub fn choices<P: Problem>(device: &Device, problem: P) -> Vec<Choice<'_, P>> {
    let kernels = P::kernels(inspect::backend(device)).iter();
    kernels.filter_map(|kernel| Choice::ask(&**kernel, problem).ok()).collect()
}

/// Compiles the programs of all these choices side by side, so that timing them does not compile one by one.
pub fn compile<'a, P: Problem>(
    device: &Device,
    choices: impl IntoIterator<Item = &'a Choice<'a, P>>,
) -> Result<()> {
    let mut seen = HashSet::new();
    let sources = choices.into_iter().flat_map(|choice| choice.kernel().sources(choice.problem()));
    let sources: Vec<_> = sources.filter(|source| seen.insert(source.clone())).collect();
    Ok(inspect::backend(device).compile(&sources)?)
}

fn check_size(what: &str, sizes: &[usize]) -> Result<()> {
    let bytes = sizes.iter().fold(1usize, |bytes, &size| bytes.saturating_mul(size));
    let limit = MAX_OPERAND_BYTES >> 30;
    ensure!(bytes <= MAX_OPERAND_BYTES, "{what} would take more than a benchmark's limit of {limit} GiB");
    Ok(())
}

/// Enough copies of `bytes` that each has left the last cache by its next turn.
fn copies_needed(backend: &dyn Backend, bytes: usize) -> usize {
    (4 * backend.cache_bytes()).max(192 << 20).div_ceil(bytes.max(1)).clamp(2, MAX_COPIES)
}

/// The time to spend on a cell. A CPU's timings are noisier.
fn default_budget(backend: &dyn Backend) -> f64 {
    if backend.is_host() { 150e3 } else { 5e3 }
}

/// Which copy of the operands comes next. It goes on from cell to cell, so that no cell starts warm.
struct Rotation {
    copies: usize,
    next: usize,
}

impl Rotation {
    /// The median time of `call`, which takes the number of a copy and lasts about `estimate` microseconds.
    fn median(
        &mut self,
        backend: &dyn Backend,
        estimate: f64,
        budget: f64,
        mut call: impl FnMut(usize) -> flatmul::Result<()>,
    ) -> Result<f64> {
        let (calls, replays) = if backend.is_host() {
            // The clock is read around 100 microseconds of calls or more.
            ((100.0 / estimate).ceil().clamp(1.0, 1e3) as usize, 5.0..=500.0)
        } else {
            // A recording holds whole turns. Short calls get a long one, which hides the gap between replays.
            (if estimate < 400.0 { 96usize } else { 1 }.next_multiple_of(self.copies), 3.0..=15.0)
        };
        let replays = (budget / (estimate * calls as f64)).clamp(*replays.start(), *replays.end()) as usize;
        let mut times = backend.time(replays, &mut || {
            (0..calls).try_for_each(|_| {
                self.next = (self.next + 1) % self.copies;
                call(self.next)
            })
        })?;
        if !backend.is_host() {
            // Without a rest, a sweep reaches a GPU's power limit, and the clock moves from cell to cell.
            std::thread::sleep(Duration::from_secs_f64(3e-6 * times.iter().sum::<f64>()));
        }
        times.sort_by(f64::total_cmp);
        Ok((times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2.0 / calls as f64)
    }
}
