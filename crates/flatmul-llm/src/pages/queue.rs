//! The pages that no sequence holds, in the order in which they are handed out.

/// A ring of links, so that a page also leaves from the middle at once.
pub struct Queue {
    /// For each page in the queue, the one before it and the one after. The last entry is no page, and closes the ring.
    links: Vec<(u32, u32)>,
    length: usize,
}

impl Queue {
    /// All of `pages` pages, in order.
    pub fn full(pages: usize) -> Self {
        let entries = pages as u32 + 1;
        let links = (0..entries).map(|page| ((page + entries - 1) % entries, (page + 1) % entries));
        Self { links: links.collect(), length: pages }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    fn end(&self) -> u32 {
        self.links.len() as u32 - 1
    }

    pub fn front(&self) -> Option<u32> {
        (self.length > 0).then(|| self.links[self.end() as usize].1)
    }

    pub fn push_front(&mut self, page: u32) {
        self.insert_after(self.end(), page);
    }

    pub fn push_back(&mut self, page: u32) {
        self.insert_after(self.links[self.end() as usize].0, page);
    }

    fn insert_after(&mut self, before: u32, page: u32) {
        let after = self.links[before as usize].1;
        self.links[page as usize] = (before, after);
        (self.links[before as usize].1, self.links[after as usize].0) = (page, page);
        self.length += 1;
    }

    /// The page must be in the queue.
    pub fn remove(&mut self, page: u32) {
        let (before, after) = self.links[page as usize];
        (self.links[before as usize].1, self.links[after as usize].0) = (after, before);
        self.length -= 1;
    }
}
