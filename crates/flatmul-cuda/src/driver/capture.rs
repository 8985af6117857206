//! Records launches as a graph, on a stream of their own.

use std::sync::{Arc, Mutex, PoisonError};

use flatmul_core::Result;
use flatmul_core::backend::{Capture, Replay};

use super::api::{CAPTURE_RELAXED, STREAM_NON_BLOCKING, call};
use super::context::{Context, Owned};

pub struct Capturing {
    stream: Owned,
    ended: bool,
}

impl Capturing {
    pub fn begin(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the stream is made with its own destructor, and is ours alone.
        let stream = unsafe {
            let stream = Owned::new(context, context.api.cuStreamDestroy_v2, |api, stream| {
                call!(api, cuStreamCreate(stream, STREAM_NON_BLOCKING))
            })?;
            context.within(|api| call!(api, cuStreamBeginCapture_v2(stream.handle, CAPTURE_RELAXED)))?;
            stream
        };
        Ok(Self { stream, ended: false })
    }

    fn end(&mut self) -> Result<Owned> {
        let Owned { context, handle, .. } = &self.stream;
        self.ended = true;
        // SAFETY: the stream is alive, and a relaxed capture may end on any thread.
        unsafe {
            Owned::new(context, context.api.cuGraphDestroy, |api, graph| {
                call!(api, cuStreamEndCapture(*handle, graph))
            })
        }
    }
}

impl Drop for Capturing {
    fn drop(&mut self) {
        if !self.ended {
            let _ = self.end();
        }
    }
}

impl Capture for Capturing {
    fn stream(&self) -> usize {
        self.stream.handle
    }

    fn finish(mut self: Box<Self>) -> Result<Box<dyn Replay>> {
        let graph = self.end()?;
        // SAFETY: the graph is alive, and what is made from it does not need it afterwards.
        let ready = unsafe {
            Owned::new(&graph.context, graph.context.api.cuGraphExecDestroy, |api, ready| {
                call!(api, cuGraphInstantiateWithFlags(ready, graph.handle, 0))
            })?
        };
        Ok(Box::new(Graph(Mutex::new(ready))))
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
