//! Recordings of the steps that recur. Replaying one spares a GPU's host hundreds of launches.

use std::collections::VecDeque;

use flatmul::{Device, DeviceId, Recording};

use super::calls::Sink;
use super::inputs::{Feed, Shape};
use super::setup::{PAGE_TOKENS, Room};

/// A recording serves a stretch of lengths: this many, or an eighth to a quarter of the length if that is more.
const STRETCH: usize = 256;
/// The keys that a batch may declare settled. With even one, a kernel can read counts and page tables early.
const SETTLED: [usize; 4] = [4096, 1024, 256, 1];
/// Shapes that are kept. There is room for every length of one sequence's draft.
const SHAPES: usize = 160;

pub struct Replay {
    device: Device,
    table_width: usize,
    /// The latest shapes. One is recorded when it comes again, since a batch passes through many that never do.
    known: VecDeque<(Shape, Option<Recording>)>,
}

impl Replay {
    pub fn new(device: &Device, room: &Room) -> Self {
        Self { device: device.clone(), table_width: room.table_width(), known: VecDeque::new() }
    }

    /// The shape of a step. For one that may recur, it is loose enough to serve the next steps too.
    pub fn shape<'a>(&self, feeds: impl Iterator<Item = Feed<'a>>) -> Shape {
        let (mut shape, mut earliest_start, mut latest_start, mut end) = (Shape::default(), usize::MAX, 0, 0);
        for feed in feeds {
            shape.sequences += 1;
            shape.rows += feed.tokens.len();
            shape.logit_rows += feed.logit_rows;
            if feed.open.is_some() {
                shape.guessed = [shape.guessed[0] + 1, feed.tokens.len()];
            }
            earliest_start = earliest_start.min(feed.start);
            (latest_start, end) = (latest_start.max(feed.start), end.max(feed.end()));
        }
        if self.may_recur(shape) && latest_start > 0 {
            let stretch = STRETCH.max(1 << latest_start.ilog2() >> 2);
            latest_start = latest_start / stretch * stretch;
            end = latest_start + stretch + shape.rows - shape.sequences;
        }
        // Among several sequences, one may read a page that another writes in the same step. That page has the same
        // positions in both, so nothing before the earliest start is written. Few values keep the shapes few.
        let settled = match shape.sequences {
            1 => latest_start,
            _ => SETTLED.into_iter().find(|&keys| keys <= earliest_start).unwrap_or(0),
        };
        Shape { settled, table_width: end.div_ceil(PAGE_TOKENS).min(self.table_width), ..shape }
    }

    fn may_recur(&self, shape: Shape) -> bool {
        self.device.id() != DeviceId::Cpu && shape.logit_rows > 0
    }

    /// Runs what `calls` sends to its sink, which must depend on the shape alone.
    pub fn run(
        &mut self,
        shape: Shape,
        calls: impl FnOnce(&mut Sink<'_>) -> flatmul::Result<()>,
    ) -> flatmul::Result<()> {
        match self.known.iter_mut().find(|(known, _)| *known == shape) {
            Some((_, Some(recording))) => recording.run(),
            Some((_, place)) => {
                let mut recorder = self.device.recorder()?;
                calls(&mut Sink(Some(&mut recorder)))?;
                place.insert(recorder.finish()?).run()
            }
            None => {
                if self.may_recur(shape) {
                    self.known.truncate(SHAPES - 1);
                    self.known.push_front((shape, None));
                }
                calls(&mut Sink(None))
            }
        }
    }
}
