//! Times calls as replays of one graph, so that the host's speed does not show.

use std::sync::Arc;

use flatmul_core::Result;

use super::api::call;
use super::capture::Recorder;
use super::context::{Context, Owned};

pub fn time(
    context: &Arc<Context>,
    replays: usize,
    calls: &mut dyn FnMut() -> Result<()>,
) -> Result<Vec<f64>> {
    let (api, stream) = (context.api, context.stream);
    // SAFETY: the context keeps its stream alive.
    let recorder = unsafe { Recorder::begin(context, stream) }?;
    calls()?;
    let replay = recorder.finish()?;
    // SAFETY: an event is made with its own destructor.
    let event = |_| unsafe {
        Owned::new(context, api.cuEventDestroy_v2, |api, event| call!(api, cuEventCreate(event, 0)))
    };
    let events = (0..=replays).map(event).collect::<Result<Vec<_>>>()?;
    // SAFETY: the graph and the events are alive, and so is what `calls` used, which it still borrows.
    context.within(|api| unsafe {
        for event in &events {
            call!(api, cuGraphLaunch(replay.handle, stream))?;
            call!(api, cuEventRecord(event.handle, stream))?;
        }
        call!(api, cuStreamSynchronize(stream))?;
        let elapsed = |pair: &[Owned]| {
            let mut millis = 0.0;
            call!(api, cuEventElapsedTime(&mut millis, pair[0].handle, pair[1].handle))?;
            Ok(f64::from(millis) * 1e3)
        };
        events.windows(2).map(elapsed).collect()
    })
}
