//! Records launches as a graph.

use std::sync::{Arc, Mutex, PoisonError};

use flatmul_core::Result;
use flatmul_core::backend::{Capture, Replay};

use super::api::{CAPTURE_RELAXED, STREAM_NON_BLOCKING, call};
use super::context::{Context, Owned};

/// A stream that records its launches until this is finished or dropped.
pub struct Recorder {
    context: Arc<Context>,
    stream: usize,
    ended: bool,
}

impl Recorder {
    /// # Safety
    /// The stream belongs to the context, and outlives the recorder.
    pub unsafe fn begin(context: &Arc<Context>, stream: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        context.within(|api| unsafe { call!(api, cuStreamBeginCapture_v2(stream, CAPTURE_RELAXED)) })?;
        Ok(Self { context: context.clone(), stream, ended: false })
    }

    fn end(&mut self) -> Result<Owned> {
        self.ended = true;
        // SAFETY: the stream is alive, and a relaxed capture may end on any thread.
        unsafe {
            Owned::new(&self.context, self.context.api.cuGraphDestroy, |api, graph| {
                call!(api, cuStreamEndCapture(self.stream, graph))
            })
        }
    }

    /// The graph, ready to launch.
    pub fn finish(mut self) -> Result<Owned> {
        let graph = self.end()?;
        // SAFETY: the graph is alive, and what is made from it does not need it afterwards.
        unsafe {
            Owned::new(&self.context, self.context.api.cuGraphExecDestroy, |api, ready| {
                call!(api, cuGraphInstantiateWithFlags(ready, graph.handle, 0))
            })
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if !self.ended {
            let _ = self.end();
        }
    }
}

/// A recorder on a stream of its own. It comes first, so that it is dropped first.
pub struct Capturing {
    recorder: Recorder,
    stream: Owned,
}

impl Capturing {
    pub fn begin(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the stream is made with its own destructor, and is kept beside the recorder.
        unsafe {
            let stream = Owned::new(context, context.api.cuStreamDestroy_v2, |api, stream| {
                call!(api, cuStreamCreate(stream, STREAM_NON_BLOCKING))
            })?;
            Ok(Self { recorder: Recorder::begin(context, stream.handle)?, stream })
        }
    }
}

// SAFETY: the stream is kept here, and the driver's graph holds what was launched on it.
unsafe impl Capture for Capturing {
    fn stream(&self) -> usize {
        self.stream.handle
    }

    fn finish(self: Box<Self>) -> Result<Box<dyn Replay>> {
        Ok(Box::new(Graph(Mutex::new(self.recorder.finish()?))))
    }
}

/// The driver does not guard a graph against two threads.
struct Graph(Mutex<Owned>);

impl Replay for Graph {
    unsafe fn run(&self) -> Result<()> {
        let Owned { context, handle, .. } = &*self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the graph is alive, and the caller answers for its launches.
        context.within(|api| unsafe { call!(api, cuGraphLaunch(*handle, context.stream)) })
    }
}
