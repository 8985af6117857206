//! Calls that are recorded once and run many times, as one CUDA graph.

use std::fmt;
use std::sync::Arc;

use flatmul_core::backend::{Capture, Memory, Replay};
use flatmul_core::{Result, ensure};

use crate::device::Arena;
use crate::{Call, Device, Operation};

/// All that recorded calls reach.
#[derive(Default)]
struct Kept {
    memories: Vec<Arc<dyn Memory>>,
    /// They hold the weights.
    operations: Vec<Box<dyn Send + Sync>>,
    arenas: Vec<Arc<Arena>>,
}

/// Collects calls, through [`Call::record`], and runs none of them.
pub struct Recorder {
    capture: Box<dyn Capture>,
    device: Device,
    kept: Kept,
}

/// Calls that run again and again for the cost of one launch. It keeps their buffers and weights alive.
///
/// Shapes and addresses are fixed. What changes from run to run, such as token ids and key counts, goes in buffers.
pub struct Recording {
    // This is dropped first, which waits for its last run.
    replay: Box<dyn Replay>,
    device: Device,
    kept: Kept,
}

impl Device {
    /// Starts a recording. The CPU runs each call at once, and refuses this as unsupported.
    pub fn recorder(&self) -> Result<Recorder> {
        Ok(Recorder { capture: self.backend().capture()?, device: self.clone(), kept: Kept::default() })
    }
}

impl<O: Operation> Call<'_, O> {
    /// Checks the operands, and adds the call to a recording. They must be views of the device's own buffers:
    /// for other memory, capture a graph of your own with [`Self::run_on`].
    pub fn record(self, recorder: &mut Recorder) -> Result<()> {
        let (plan, kept) = (self.plan, &mut recorder.kept);
        ensure!(plan.device.is(&recorder.device), Placement, "{plan:?} is not of the recorder's device");
        kept.memories.extend(self.binder.owners()?.cloned());
        kept.operations.push(Box::new(plan.operation.clone()));
        kept.arenas.extend(plan.arena.clone());
        // SAFETY: nothing runs now. The recording keeps all that the call reaches, and runs on the device's stream.
        unsafe { self.launch(Some(recorder.capture.stream())) }
    }
}

impl Recorder {
    /// Ends the recording.
    pub fn finish(self) -> Result<Recording> {
        let Self { capture, device, kept } = self;
        Ok(Recording { replay: capture.finish()?, device, kept })
    }
}

impl Recording {
    /// Puts the calls on the device's own stream, without allocating or waiting.
    pub fn run(&self) -> Result<()> {
        let _held = self.device.hold_stream();
        // SAFETY: the calls were checked, and their memory is kept. Every other use of it comes before or after on
        // this stream.
        unsafe { self.replay.run() }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recorder({} calls on {})", self.kept.operations.len(), self.device.id())
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording({} calls on {})", self.kept.operations.len(), self.device.id())
    }
}
