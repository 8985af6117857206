//! The pages of one group of blocks: who holds each, and which tokens it is known to hold.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::queue::Queue;

/// The SHA-256 of a full page's tokens and of the name of the page before it. It stands for the whole prefix.
pub type Name = [u8; 32];

pub struct Group {
    /// For each page: how many sequences hold it, and its name if others may take it up.
    pages: Vec<(u32, Option<Name>)>,
    named: HashMap<Name, u32>,
    /// Pages without a name come first. The others keep their keys and values until their turn comes.
    free: Queue,
}

impl Group {
    pub fn new(pages: usize) -> Self {
        // A map that stays half empty never has to grow, however often its entries change.
        Self {
            pages: vec![(0, None); pages],
            named: HashMap::with_capacity(2 * pages + 2),
            free: Queue::full(pages),
        }
    }

    pub fn free_pages(&self) -> usize {
        self.free.len()
    }

    /// A page to write to.
    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.free.front()?;
        if let Some(name) = self.pages[page as usize].1.take() {
            self.named.remove(&name);
        }
        self.hold(page);
        Some(page)
    }

    pub fn find(&self, name: &Name) -> Option<u32> {
        self.named.get(name).copied()
    }

    /// Offers a page to other sequences, unless one of that name is already there.
    pub fn name(&mut self, page: u32, name: Name) {
        if let Entry::Vacant(entry) = self.named.entry(name) {
            entry.insert(page);
            self.pages[page as usize].1 = Some(name);
        }
    }

    pub fn hold(&mut self, page: u32) {
        let holders = &mut self.pages[page as usize].0;
        if *holders == 0 {
            self.free.remove(page);
        }
        *holders += 1;
    }

    pub fn release(&mut self, page: u32) {
        let (holders, name) = &mut self.pages[page as usize];
        *holders -= 1;
        match (*holders, name) {
            (0, Some(_)) => self.free.push_back(page),
            (0, None) => self.free.push_front(page),
            _ => {}
        }
    }
}
