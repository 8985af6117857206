//! The device's stream. Dispatches are collected, and submitted once there are enough of them or a result is needed.

use std::collections::HashMap;
use std::sync::Arc;

use flatmul_core::backend::{ALIGNMENT, Capture, Context, Replay};
use flatmul_core::declare::Declared;
use flatmul_core::{Result, ensure, error};
use wgpu::BufferUsages as Usages;

use super::binding::MAX_BINDINGS;
use super::programs::Pipeline;
use super::twin::TwinCall;
use super::{Binding, Gpu, Program, lock};
use crate::shader::{Array, THREADS};

/// The most workgroups along one side of a grid, on any adapter.
pub const MAX_GRID: usize = 65_535;

/// A submission costs far more than a dispatch, and the GPU idles until it comes.
const BATCH: usize = 48;

/// The sizes of a dispatch's two uniform bindings.
const UNIFORM_BYTES: [usize; 2] = [size_of::<Array>() * MAX_BINDINGS, ALIGNMENT];

#[derive(Clone, Copy)]
pub enum Grid {
    Sized([usize; 3]),
    /// What route.wgsl wrote.
    Routed,
}

impl Grid {
    /// At least this many workgroups, on two sides if one is too short.
    pub fn folded(workgroups: usize) -> Self {
        let lines = workgroups.div_ceil(MAX_GRID).max(1);
        Self::Sized([workgroups.div_ceil(lines), lines, 1])
    }

    pub fn of_threads(threads: usize) -> Self {
        Self::folded(threads.div_ceil(THREADS))
    }
}

pub struct Dispatch {
    program: Arc<Program>,
    bindings: Vec<Binding>,
    parameters: Vec<u8>,
    grid: Grid,
}

impl Dispatch {
    /// `bindings` are in the order in which the program's files declare them, and `parameters` are its `Parameters`.
    pub fn new<P: Declared>(
        program: &Arc<Program>,
        bindings: impl IntoIterator<Item = Binding>,
        parameters: &P,
        grid: Grid,
    ) -> Result<Self> {
        let bindings = Vec::from_iter(bindings);
        let those = |written| bindings.iter().zip(&program.writable).filter(move |(_, own)| **own == written);
        let apart =
            those(true).all(|(output, _)| those(false).all(|(input, _)| input.buffer != output.buffer));
        ensure!(
            apart,
            Placement,
            "on wgpu, an input cannot lie in the same buffer as an output or the scratch"
        );
        const { assert!(size_of::<P>() <= UNIFORM_BYTES[1]) };
        let mut bytes = vec![0; size_of::<P>()];
        parameters.write_to(&mut bytes);
        Ok(Self { program: program.clone(), bindings, parameters: bytes, grid })
    }
}

/// A dispatch that is ready to be submitted, any number of times.
pub(super) struct Bound {
    program: Arc<Program>,
    group: wgpu::BindGroup,
    grid: Grid,
    /// If the program is a twin's.
    call: Option<Box<TwinCall>>,
}

#[derive(Default)]
pub(super) struct Streams {
    own: Vec<Dispatch>,
    /// Whether [`Gpu::time`] is collecting what goes on the device's own stream.
    held: bool,
    recordings: HashMap<usize, Vec<Dispatch>>,
    last_recording: usize,
}

impl Gpu {
    /// Takes all the dispatches of one call.
    pub(crate) fn enqueue(
        &self,
        dispatches: impl IntoIterator<Item = Dispatch>,
        context: Context,
    ) -> Result<()> {
        self.driver.check()?;
        let mut streams = lock(&self.streams);
        let list = match context.stream {
            None => &mut streams.own,
            Some(number) => (streams.recordings.get_mut(&number))
                .ok_or_else(|| error!(Argument, "a wgpu device cannot run on a stream of the caller's"))?,
        };
        list.extend(dispatches);
        if streams.own.len() >= BATCH && !streams.held { self.drain(&mut streams) } else { Ok(()) }
    }

    fn drain(&self, streams: &mut Streams) -> Result<()> {
        match std::mem::take(&mut streams.own) {
            none if none.is_empty() => Ok(()),
            dispatches => self.submit(&self.bind(dispatches)?, None),
        }
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.drain(&mut lock(&self.streams))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.flush()?;
        // Copies to the device also wait for a submission.
        self.driver.submit(|_| ())?;
        self.driver.wait()
    }

    /// What `calls` puts on the device's own stream, which then does not run it.
    pub(super) fn collect(&self, calls: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Bound>> {
        self.flush()?;
        lock(&self.streams).held = true;
        let outcome = calls();
        let mut streams = lock(&self.streams);
        streams.held = false;
        let dispatches = std::mem::take(&mut streams.own);
        outcome.and_then(|()| self.bind(dispatches))
    }

    fn bind(&self, dispatches: Vec<Dispatch>) -> Result<Vec<Bound>> {
        let ([first, second], device) = (UNIFORM_BYTES, &self.driver.device);
        let mut bytes = vec![0; dispatches.len() * (first + second)];
        for (bytes, dispatch) in bytes.chunks_mut(first + second).zip(&dispatches) {
            let arrays = bytes.chunks_mut(size_of::<Array>()).zip(&dispatch.bindings);
            arrays.for_each(|(bytes, binding)| binding.array.write_to(bytes));
            bytes[first..][..dispatch.parameters.len()].copy_from_slice(&dispatch.parameters);
        }
        let buffer = &self.driver.buffer(bytes.len(), Usages::UNIFORM | Usages::COPY_DST)?;
        let bind = |(index, Dispatch { program, bindings, grid, .. }): (usize, Dispatch)| {
            let uniforms = [(0, first), (first, second)].map(|(start, size)| {
                let (offset, size) = ((index * (first + second) + start) as u64, size as u64);
                wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: wgpu::BufferSize::new(size),
                })
            });
            let resources = uniforms.into_iter().chain(bindings.iter().map(Binding::resource)).zip(0..);
            let entries = &Vec::from_iter(
                resources.map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource }),
            );
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &program.layout,
                entries,
            });
            let call = match (&program.pipeline, grid) {
                (Pipeline::Twin(_), Grid::Sized(grid)) => {
                    let (arrays, parameters) =
                        bytes[index * (first + second)..][..first + second].split_at(first);
                    Some(Box::new(TwinCall { uniforms: [arrays, parameters].map(Vec::from), bindings, grid }))
                }
                _ => None,
            };
            Bound { program, group, grid, call }
        };
        self.driver.attempt("bind operands", || {
            self.driver.queue.write_buffer(buffer, 0, &bytes);
            dispatches.into_iter().enumerate().map(bind).collect()
        })
    }

    /// `clock` takes the times of the start and the end.
    pub(super) fn submit(&self, batch: &[Bound], clock: Option<&wgpu::QuerySet>) -> Result<()> {
        let mut start = 0;
        for (index, Bound { program, call, .. }) in batch.iter().enumerate() {
            if let (Pipeline::Twin(kernel), Some(call)) = (&program.pipeline, call) {
                self.submit_pass(&batch[start..index], None)?;
                self.run_on_twin(&**kernel, &program.writable, call)?;
                start = index + 1;
            }
        }
        self.submit_pass(&batch[start..], clock)
    }

    fn submit_pass(&self, dispatches: &[Bound], clock: Option<&wgpu::QuerySet>) -> Result<()> {
        let timestamp_writes = clock.map(|query_set| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        });
        self.driver.submit(|encoder| {
            let mut pass =
                encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
            for Bound { program, group, grid, .. } in dispatches {
                let Pipeline::Device(pipeline) = &program.pipeline else { continue };
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[]);
                match *grid {
                    Grid::Sized([x, y, z]) => pass.dispatch_workgroups(x as u32, y as u32, z as u32),
                    Grid::Routed => pass.dispatch_workgroups_indirect(&self.routes.buffer, 0),
                }
            }
        })
    }

    pub(crate) fn capture(self: &Arc<Self>) -> Box<dyn Capture> {
        let mut streams = lock(&self.streams);
        streams.last_recording += 1;
        let number = streams.last_recording;
        streams.recordings.insert(number, Vec::new());
        Box::new(Recorder { gpu: self.clone(), number })
    }
}

struct Recorder {
    gpu: Arc<Gpu>,
    number: usize,
}

impl Recorder {
    fn take(&self) -> Vec<Dispatch> {
        lock(&self.gpu.streams).recordings.remove(&self.number).unwrap_or_default()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.take();
    }
}

// SAFETY: the stream names this recorder, which keeps its dispatches in order.
unsafe impl Capture for Recorder {
    fn stream(&self) -> usize {
        self.number
    }

    fn finish(self: Box<Self>) -> Result<Box<dyn Replay>> {
        Ok(Box::new(Recording { dispatches: self.gpu.bind(self.take())?, gpu: self.gpu.clone() }))
    }
}

struct Recording {
    gpu: Arc<Gpu>,
    dispatches: Vec<Bound>,
}

impl Replay for Recording {
    unsafe fn run(&self) -> Result<()> {
        // The lock keeps other threads' work from coming between the submissions.
        let mut streams = lock(&self.gpu.streams);
        self.gpu.drain(&mut streams)?;
        // wgpu cannot keep encoded commands. In batches, the GPU works on one while the host encodes the next.
        self.dispatches.chunks(BATCH).try_for_each(|batch| self.gpu.submit(batch, None))
    }
}
