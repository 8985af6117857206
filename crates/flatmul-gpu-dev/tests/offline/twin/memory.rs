//! The twin's global memory.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use flatmul_core::backend::{ALIGNMENT, Memory};
use flatmul_core::declare;

declare! {
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    pub struct Span {
        start: usize,
        end: usize,
    }
}

/// The live allocations, outside which a kernel may touch nothing.
#[derive(Clone, Default)]
pub struct Allocations(Arc<Mutex<BTreeSet<Span>>>);

impl Allocations {
    pub fn allocate(&self, bytes: usize) -> Allocation {
        let mut storage = vec![0; bytes + 2 * ALIGNMENT];
        let start = (storage.as_mut_ptr() as usize).next_multiple_of(ALIGNMENT);
        let span = Span { start, end: start + bytes };
        self.0.lock().unwrap().insert(span);
        Allocation { _storage: storage, span, all: self.clone() }
    }

    pub fn spans(&self) -> Vec<Span> {
        self.0.lock().unwrap().iter().copied().collect()
    }
}

pub struct Allocation {
    _storage: Vec<u8>,
    span: Span,
    all: Allocations,
}

// SAFETY: the bytes do not move, and only the drop frees them.
unsafe impl Memory for Allocation {
    fn address(&self) -> usize {
        self.span.start
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.all.0.lock().unwrap().remove(&self.span);
    }
}
