//! Where a product's panels come from.

use std::sync::{Mutex, PoisonError};

use flatmul_core::backend::Memory;
use flatmul_core::packing::Joined;
use flatmul_core::{Result, ensure};

use crate::layout::{PANEL, Panels, pack_panel};
use crate::memory::{Allocation, bytes_mut, exclusive, shared};
use crate::simd::{LINE, Line, Simd};

/// One panel of weights, or the few of one task.
pub struct Panel<'a> {
    pub panels: &'a Panels,
    pub index: usize,
    pub lines: &'a [Line],
    /// The end of the whole layout.
    pub tail: &'a [u8],
    /// The stored codes of the next panel, if weights are not prepared.
    next: Option<usize>,
}

impl Panel<'_> {
    /// Where requests start that are to run `distance` bytes ahead of the reading.
    pub fn ahead(&self, distance: usize) -> usize {
        self.next.unwrap_or(self.lines.as_ptr().addr() + distance)
    }
}

pub enum Source<'a> {
    Prepared {
        body: &'a [Line],
        tail: &'a [u8],
    },
    /// A task packs its panel into its worker's room, which stays in the cache.
    Stored {
        weights: &'a Joined<'a>,
        rooms: Vec<Mutex<Allocation>>,
        tail: Vec<u8>,
    },
}

impl<'a> Source<'a> {
    /// # Safety
    /// Weights of this layout lie at `address`, and outlive the result.
    pub unsafe fn prepared(panels: &Panels, address: usize) -> Self {
        let (lines, tail) = (0..panels.count * panels.lines, panels.body()..panels.bytes());
        // SAFETY: the caller's condition, and prepared weights never change.
        unsafe { Self::Prepared { body: shared(address, lines), tail: shared(address, tail) } }
    }

    pub fn stored(panels: &Panels, weights: &'a Joined<'a>, workers: usize) -> Result<Self> {
        ensure!(!panels.encoding.across(), Unsupported, "weights with groups along N must be prepared");
        let rooms = (0..workers).map(|_| Allocation::new(panels.lines * LINE).map(Mutex::new));
        let mut tail = vec![0; panels.bytes() - panels.body()];
        panels.pack_tail(weights, &mut tail);
        Ok(Self::Stored { weights, rooms: rooms.collect::<Result<_>>()?, tail })
    }

    /// Lends `count` panels from number `index` on. Several are asked for only where groups run along N.
    pub fn lend<S: Simd>(
        &self,
        (s, worker): (S, usize),
        panels: &Panels,
        [index, count]: [usize; 2],
        to: &dyn Fn(&Panel<'_>),
    ) {
        match self {
            Self::Prepared { body, tail } => {
                let lines = &body[index * panels.lines..][..count * panels.lines];
                to(&Panel { panels, index, lines, tail, next: None });
            }
            Self::Stored { weights, rooms, tail } => {
                let room = rooms[worker].lock().unwrap_or_else(PoisonError::into_inner);
                // SAFETY: the room holds a panel, and is locked.
                let lines = unsafe { exclusive(room.address(), 0..panels.lines) };
                pack_panel(s, panels, weights, index, bytes_mut(lines));
                let next = weights.row((index + 1) * PANEL).map(|[codes, ..]| codes.as_ptr().addr());
                to(&Panel { panels, index, lines, tail, next });
            }
        }
    }
}
