//! Timing, and the rate at which the adapter reads its memory.

use std::sync::Arc;
use std::time::Instant;

use flatmul_core::backend::Context;
use flatmul_core::{Result, declare};
use wgpu::BufferUsages as Usages;

use super::stream::Bound;
use super::{Dispatch, Gpu, Grid};
use crate::shader::{NUMBERS, Settings};

static FILES: [&str; 2] = [NUMBERS, include_str!("read.wgsl")];

declare! {
    struct Reading {
        fills: u32,
    }
}

impl Gpu {
    pub(crate) fn time(&self, replays: usize, calls: &mut dyn FnMut() -> Result<()>) -> Result<Vec<f64>> {
        let batch = self.collect(calls)?;
        self.micros(&batch)?;
        (0..replays).map(|_| self.micros(&batch)).collect()
    }

    /// By the adapter's clock. If it has none, the host's also counts the submission.
    fn micros(&self, batch: &[Bound]) -> Result<f64> {
        let driver = &self.driver;
        if !driver.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let start = Instant::now();
            self.submit(batch, None)?;
            return driver.wait().map(|()| start.elapsed().as_secs_f64() * 1e6);
        }
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let clock = driver.attempt("make a clock", || driver.device.create_query_set(&descriptor))?;
        let (buffer, mut ticks) = (driver.buffer(16, Usages::QUERY_RESOLVE | Usages::COPY_SRC)?, [[0; 8]; 2]);
        self.submit(batch, Some(&clock))?;
        driver.wait()?;
        driver.submit(|encoder| encoder.resolve_query_set(&clock, 0..2, &buffer, 0))?;
        driver.download(&buffer, 0, ticks.as_flattened_mut())?;
        let [start, end] = ticks.map(u64::from_le_bytes);
        Ok(end.wrapping_sub(start) as f64 * f64::from(driver.queue.get_timestamp_period()) / 1e3)
    }

    /// Bytes in a microsecond: the best of five passes over 512 MiB, measured once.
    pub(crate) fn read_rate(self: &Arc<Self>) -> Option<f64> {
        const TOTAL: usize = 512 << 20;
        // What a thread reads, as in read.wgsl.
        const SHARE: usize = 8 * 16;
        let measure = || -> Result<f64> {
            let (memory, piece) =
                (self.allocate(TOTAL)?, 1 << self.hardware.binding_bytes.min(TOTAL).ilog2());
            let program = self.program(&Settings::default().parameters::<Reading>().over(&FILES))?;
            let pass = |fills: bool| {
                (0..TOTAL).step_by(piece).try_for_each(|start| {
                    let (data, grid) =
                        (self.region(memory.address() + start, piece)?, Grid::of_threads(piece / SHARE));
                    let dispatch = Dispatch::new(&program, [data], &Reading { fills: fills.into() }, grid)?;
                    self.enqueue([dispatch], Context { scratch: 0, stream: None })
                })
            };
            pass(true)?;
            Ok(TOTAL as f64 / self.time(5, &mut || pass(false))?.into_iter().fold(f64::MAX, f64::min))
        };
        *self.read_rate.get_or_init(|| measure().ok())
    }
}
