//! The pool of pages: which part of the KV cache belongs to which sequence. It keeps the books, and touches no device.
//!
//! Blocks with the same window are a group, with pages of their own. A sequence has a [`Table`] of pages in each group.
//! A full page can be given a name, which stands for all tokens up to its end. Another sequence that starts with those
//! tokens then takes it up and reads it, while it is in use or after, until the pool needs it for something else.
//! A named page is never written again, so none is ever copied.

mod group;
mod queue;
#[cfg(test)]
mod tests;

use ring::digest::{Context, SHA256};

use crate::model::PAGE_TOKENS;
use group::{Group, Name};

/// What decides the size of a [`Pool`].
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub sequences: usize,
    /// The most tokens that the pool holds.
    pub tokens: usize,
    /// The most tokens by which a table grows at once.
    pub rows: usize,
    /// A table may be cut back to this many tokens before its length when it last grew.
    pub undo: usize,
}

pub struct Pool {
    groups: Vec<Group>,
    /// For each group, how many keys a query sees, if not all.
    windows: Vec<Option<usize>>,
    demand: Demand,
}

/// One sequence's pages.
pub struct Table {
    /// How many tokens they hold.
    length: usize,
    /// For each group, the pages in order.
    pages: Vec<Vec<u32>>,
    /// For each group, how many of the first entries mean nothing, since the window has left them behind.
    passed: Vec<usize>,
    /// Of the first pages.
    names: Vec<Name>,
}

impl Table {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn pages(&self) -> &[Vec<u32>] {
        &self.pages
    }

    fn name_next_page(&mut self, sequence: &[u32]) -> Name {
        let mut digest = Context::new(&SHA256);
        digest.update(self.names.last().unwrap_or(&[0; 32]));
        let tokens = &sequence[self.names.len() * PAGE_TOKENS..][..PAGE_TOKENS];
        tokens.iter().for_each(|token| digest.update(&token.to_le_bytes()));
        let name = digest.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes");
        self.names.push(name);
        name
    }
}

/// The first page that the query at `position` reads.
fn first_seen(window: Option<usize>, position: usize) -> usize {
    window.map_or(0, |keys| (position + 1).saturating_sub(keys) / PAGE_TOKENS)
}

impl Demand {
    /// The most pages that one sequence holds under a window.
    fn span(&self, window: Option<usize>) -> usize {
        window.map_or(usize::MAX, |keys| (keys - 1 + self.undo + self.rows).div_ceil(PAGE_TOKENS) + 1)
    }

    /// The size of the group with this window.
    pub fn pages(&self, window: Option<usize>) -> usize {
        self.tokens.div_ceil(PAGE_TOKENS).min(self.span(window).saturating_mul(self.sequences))
    }
}

impl Pool {
    pub fn new(windows: Vec<Option<usize>>, demand: Demand) -> Self {
        Self {
            groups: windows.iter().map(|&window| Group::new(demand.pages(window))).collect(),
            windows,
            demand,
        }
    }

    /// An empty table, which grows to `tokens` tokens without allocating.
    pub fn table(&self, tokens: usize) -> Table {
        let width = tokens.div_ceil(PAGE_TOKENS);
        Table {
            length: 0,
            pages: self.groups.iter().map(|_| Vec::with_capacity(width)).collect(),
            passed: vec![0; self.groups.len()],
            names: Vec::with_capacity(width),
        }
    }

    /// Starts a table afresh, with the longest prefix of `sequence` for which the pool has every page that later
    /// tokens read.
    pub fn adopt(&mut self, table: &mut Table, sequence: &[u32]) {
        self.release(table);
        let mut count = 0;
        for index in 0..sequence.len() / PAGE_TOKENS {
            let (name, mut is_whole) = (table.name_next_page(sequence), true);
            for ((group, &window), passed) in self.groups.iter().zip(&self.windows).zip(&mut table.passed) {
                if group.find(&name).is_none() {
                    *passed = index + 1;
                }
                is_whole &= *passed <= first_seen(window, (index + 1) * PAGE_TOKENS);
            }
            count = if is_whole { index + 1 } else { count };
        }
        table.names.truncate(count);
        table.length = count * PAGE_TOKENS;
        for (index, (group, pages)) in self.groups.iter_mut().zip(&mut table.pages).enumerate() {
            table.passed[index] = first_seen(self.windows[index], table.length);
            pages.resize(table.passed[index], 0);
            for name in &table.names[pages.len()..] {
                let page = group.find(name).expect("the page was found above");
                group.hold(page);
                pages.push(page);
            }
        }
    }

    /// Whether the table could grow to `length` tokens, in as many steps as that takes, if no other did.
    pub fn has_room(&self, table: &Table, length: usize) -> bool {
        self.groups.iter().enumerate().all(|(index, group)| {
            let passed = table.passed[index];
            let most = (length.div_ceil(PAGE_TOKENS) - passed).min(self.demand.span(self.windows[index]));
            most <= table.pages[index].len() - passed + group.free_pages()
        })
    }

    /// Gives back the pages that the windows have left behind, and takes those for `rows` more tokens. If there are too
    /// few it takes none, and says so.
    #[must_use]
    pub fn grow(&mut self, table: &mut Table, rows: usize) -> bool {
        let (count, mut fits) = ((table.length + rows).div_ceil(PAGE_TOKENS), true);
        for (index, (group, pages)) in self.groups.iter_mut().zip(&table.pages).enumerate() {
            let first = first_seen(self.windows[index], table.length.saturating_sub(self.demand.undo));
            while table.passed[index] < first {
                group.release(pages[table.passed[index]]);
                table.passed[index] += 1;
            }
            fits &= count - pages.len() <= group.free_pages();
        }
        if fits {
            for (group, pages) in self.groups.iter_mut().zip(&mut table.pages) {
                pages.resize_with(count, || group.allocate().expect("the free pages were counted"));
            }
            table.length += rows;
        }
        fits
    }

    /// Names the table's full pages among those of `sequence`, which is what it starts with, and always will.
    pub fn share(&mut self, table: &mut Table, sequence: &[u32]) {
        for index in table.names.len()..table.length.min(sequence.len()) / PAGE_TOKENS {
            let name = table.name_next_page(sequence);
            for ((group, pages), &passed) in self.groups.iter_mut().zip(&table.pages).zip(&table.passed) {
                if index >= passed {
                    group.name(pages[index], name);
                }
            }
        }
    }

    /// Forgets all but the first `length` tokens. It refuses to go back into pages that are named, or to where the next
    /// token would read a page that was given back.
    #[must_use]
    pub fn truncate(&mut self, table: &mut Table, length: usize) -> bool {
        let length = length.min(table.length);
        let is_held = |(&window, &passed)| first_seen(window, length) >= passed;
        let may =
            length >= table.names.len() * PAGE_TOKENS && self.windows.iter().zip(&table.passed).all(is_held);
        if may {
            self.cut(table, length);
        }
        may
    }

    /// Empties the table.
    pub fn release(&mut self, table: &mut Table) {
        self.cut(table, 0);
        table.passed.fill(0);
        table.names.clear();
    }

    /// The last pages go back first, so a prefix outlasts what follows it.
    fn cut(&mut self, table: &mut Table, length: usize) {
        let count = length.div_ceil(PAGE_TOKENS);
        for ((group, pages), &passed) in self.groups.iter_mut().zip(&mut table.pages).zip(&table.passed) {
            pages[count.max(passed)..].iter().rev().for_each(|&page| group.release(page));
            pages.truncate(count);
        }
        table.length = length;
    }
}
