//! The suite `threads`: the CPU's bits do not depend on how many threads work, or whose they are.

use std::sync::Arc;

use anyhow::{Context, Result};
use flatmul::{DType, Device, DeviceId, Precision, ThreadPool};
use flatmul_core::options::PRECISIONS;
use flatmul_core::problem::Attention;

use super::attention::causal;
use super::attention::runs::Runs;
use super::attention::scene::Twists;
use super::cases::Cases;
use super::guarded::Spacing;
use super::product::{Inputs, Product, Setup, Variant};

/// A pool that claims five threads, and makes this many calls.
struct Lent(usize);

impl ThreadPool for Lent {
    fn threads(&self) -> usize {
        5
    }

    fn broadcast(&self, job: &(dyn Fn() + Sync)) {
        std::thread::scope(|scope| (0..self.0).for_each(|_| drop(scope.spawn(job))));
    }
}

/// Runs `body` on CPU devices with several thread counts and with lent pools.
fn on_each(mut body: impl FnMut(&Device) -> Result<()>) -> Result<()> {
    let cpu = || Device::builder(DeviceId::Cpu);
    let own = [1, 2, 3, 7].map(|count| (format!("with {count} threads"), cpu().threads(count)));
    let lent =
        [1, 5].map(|count| (format!("with {count} lent threads"), cpu().thread_pool(Arc::new(Lent(count)))));
    own.into_iter().chain(lent).try_for_each(|(name, builder)| body(&builder.open()?).context(name))
}

pub fn add(cases: &mut Cases<'_>) {
    let device = cases.device;
    if device.id() != DeviceId::Cpu {
        return;
    }
    for precision in PRECISIONS {
        let variant = Variant { precision, ..Variant::affine(4, 64, DType::F32) };
        // Threads share out the columns of a few rows, with their outliers. Here the last share ends inside a chunk.
        let shared = Setup { inputs: Inputs::Channels, ..Setup::new(variant, 100, 8256) };
        for setup in [Setup::new(variant, 1001, 2048)]
            .into_iter()
            .chain((precision != Precision::Fast).then_some(shared))
        {
            cases.add("threads", None, setup, Vec::new(), move || {
                let mut product = Product::new(device, setup)?;
                on_each(|device| {
                    product.move_to(device)?;
                    let plan = product.plan(70, None)?;
                    [70, 9, 1].into_iter().try_for_each(|m| product.run(&plan, m, Spacing::Contiguous))
                })
            });
        }
        let problem = Attention { precision, ..causal(DType::F32, [6, 2], 64, 20, 3000) };
        cases.add("threads", None, problem, Vec::new(), move || {
            let mut runs = Runs::new(problem, Twists::default())?;
            on_each(|device| runs.run_planned(device, &[19..20, 2..11]))
        });
    }
}
