//! Checks that every kernel of a device is right and gives the same bits. `docs/testing.md` lists the suites.

mod argmax;
mod attention;
mod cases;
mod chain;
mod cover;
mod decoders;
mod experts;
mod faults;
mod filter;
mod functions;
mod fused;
mod guarded;
mod hadamard;
mod inputs;
mod layers;
mod matmul;
mod order;
mod outliers;
mod prepared;
mod product;
mod recurrent;
mod resident;
mod stress;
mod threads;
mod top;
mod vectors;

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use flatmul::Device;
use flatmul_core::backend::Source;
use flatmul_runtime::inspect;
use rayon::prelude::*;

use cases::{Case, Cases};

/// How much to check.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Each kernel and each value of each factor, at small sizes: for emulated devices.
    Light,
    /// Each pair of values of two factors, the kernel being one factor.
    #[default]
    Pairwise,
    /// Those pairs, each family of kernels in every format, and every suite, at sizes for emulated devices.
    Thorough,
    /// Each kernel with every format, type and precision, and the large cases.
    Full,
}

impl Depth {
    /// Whether its cases are small enough for an emulated device.
    fn is_small(self) -> bool {
        matches!(self, Self::Light | Self::Thorough)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Alternatives between commas, each of words that must all occur in the name of a case's suite or kernel.
    /// A word after `!` must not.
    pub filter: String,
    pub depth: Depth,
}

/// The outcome for one kernel, or for one suite whose kernels the planner picks.
#[derive(Clone, Debug)]
pub struct Line {
    pub kernel: String,
    pub cases: usize,
    /// For each failed case: its suite, its description and its first bad element.
    pub failures: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Report {
    pub lines: Vec<Line>,
    /// The distinct programs that were compiled ahead of the cases.
    pub sources: usize,
}

impl Report {
    pub fn cases(&self) -> usize {
        self.lines.iter().map(|line| line.cases).sum()
    }

    pub fn failures(&self) -> impl Iterator<Item = &String> {
        self.lines.iter().flat_map(|line| &line.failures)
    }

    fn record(&mut self, kernel: &str, failure: Option<String>) {
        let index = self.lines.iter().position(|line| line.kernel == kernel).unwrap_or_else(|| {
            self.lines.push(Line { kernel: kernel.into(), cases: 0, failures: Vec::new() });
            self.lines.len() - 1
        });
        self.lines[index].cases += 1;
        self.lines[index].failures.extend(failure);
    }
}

/// The kernels and the cases that pass the filter.
fn list<'d>(device: &'d Device, options: &'d Options) -> Result<(Vec<String>, Vec<Case<'d>>)> {
    let mut cases = Cases::new(device, options);
    let homes = matmul::add(&mut cases)?;
    experts::add(&mut cases)?;
    outliers::add(&mut cases)?;
    decoders::add(&mut cases)?;
    order::add(&mut cases);
    inputs::add(&mut cases)?;
    attention::add(&mut cases)?;
    argmax::add(&mut cases);
    top::add(&mut cases);
    layers::add(&mut cases);
    recurrent::add(&mut cases);
    hadamard::add(&mut cases);
    functions::add(&mut cases)?;
    fused::add(&mut cases)?;
    prepared::add(&mut cases);
    resident::add(&mut cases);
    faults::add(&mut cases)?;
    vectors::add(&mut cases)?;
    threads::add(&mut cases);
    stress::add(&mut cases, &homes)?;
    chain::add(&mut cases);
    let (listed, list) = (cases.kernel_names(), cases.into_list());
    ensure!(
        !(list.is_empty() && listed.is_empty()),
        "no kernel or suite of {} has `{}` in its name",
        device.id(),
        options.filter
    );
    Ok((listed, list))
}

fn distinct_sources(list: &[Case<'_>]) -> Vec<Source> {
    let mut seen = HashSet::new();
    list.iter().flat_map(|case| &case.sources).filter(|&source| seen.insert(source)).cloned().collect()
}

/// The programs that [`run`] compiles ahead of its cases. Finding them compiles and launches nothing.
pub fn sources(device: &Device, options: &Options) -> Result<Vec<Source>> {
    Ok(distinct_sources(&list(device, options)?.1))
}

/// Runs the checks on all the host's threads, and tells `progress` how many of how many cases are done.
///
/// Failed cases are in the report. The error is for a filter that matches nothing, or a device that is lost.
/// Nothing else may use the device meanwhile, since its status word is checked.
pub fn run(device: &Device, options: &Options, progress: &(dyn Fn(usize, usize) + Sync)) -> Result<Report> {
    let (listed, list) = list(device, options)?;
    let (total, done) = (list.len(), AtomicUsize::new(0));
    progress(0, total);
    let sources = distinct_sources(&list);
    let lines = listed.into_iter().map(|kernel| Line { kernel, cases: 0, failures: Vec::new() }).collect();
    let mut report = Report { lines, sources: sources.len() };
    if let Err(error) = inspect::backend(device).compile(&sources) {
        report.record("compile", Some(format!("compile: {error}")));
    }

    let run = |case: Case<'_>| {
        let outcome = (case.line.clone(), case.run());
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, total);
        outcome
    };
    let (alone, together): (Vec<_>, Vec<_>) = list.into_iter().partition(|case| case.alone);
    device.take_status()?;
    let mut outcomes: Vec<_> = together.into_par_iter().with_max_len(1).map(run).collect();
    if !device.take_status().is_ok_and(|status| status.is_ok()) {
        report
            .record("status", Some("status: the device failed, or good indices set its status word".into()));
    }
    outcomes.extend(alone.into_iter().map(run));
    for (line, failure) in outcomes {
        report.record(&line, failure);
    }
    for line in report.lines.iter_mut().filter(|line| line.cases == 0) {
        line.failures.push(format!("{}: it is listed, and accepts no problem that was tried", line.kernel));
    }
    Ok(report)
}
