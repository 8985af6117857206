//! What every part of a step needs for its calls: a place to send them, and operands in the step's buffers.

use std::ops::Range;

use flatmul::{Buffer, Call, Operation, Recorder, ViewMut};

/// Where a step's calls go: into a recording, or else to the device.
pub struct Sink<'a>(pub Option<&'a mut Recorder>);

impl Sink<'_> {
    pub fn take<O: Operation>(&mut self, call: Call<'_, O>) -> flatmul::Result<()> {
        match &mut self.0 {
            Some(recorder) => call.record(recorder),
            None => call.run(),
        }
    }
}

/// Some rows of a flat buffer that is taken as rows of `width`.
pub fn matrix(buffer: &mut Buffer, rows: Range<usize>, width: usize) -> flatmul::Result<ViewMut<'_>> {
    buffer.view_mut().narrow(0, rows.start * width..rows.end * width)?.reshape(&[rows.len(), width])
}
