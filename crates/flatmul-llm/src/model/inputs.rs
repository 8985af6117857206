//! What the host tells the device about a step. It is one array of integers, so one recording serves every step of a shape.

use std::iter::{once, repeat, repeat_n};

use flatmul::{Buffer, DType, Device, Sequences, StateSlots, View, ViewMut};

use super::setup::{PAGE_TOKENS, Room};

/// One sequence's part of a step.
#[derive(Clone, Copy)]
pub struct Feed<'a> {
    /// It names the sequence's slot of recurrent state.
    pub batch_index: usize,
    /// How many tokens that state holds, before the step and after it.
    pub held: [usize; 2],
    /// The position of the first of `tokens`. The cache holds those before it, or gets them in this step.
    pub start: usize,
    pub tokens: &'a [u32],
    /// If the draft head guesses for it: how many of the last tokens only hold the places of guesses. Such feeds come first in a step,
    /// are equally long, and get logits for every row.
    pub open: Option<usize>,
    /// How many of the last tokens get logits.
    pub logit_rows: usize,
    /// For each group of blocks, the sequence's pages in order, up to the one that its last token goes to.
    pub pages: &'a [Vec<u32>],
}

impl Feed<'_> {
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}

/// All that decides a step's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub sequences: usize,
    pub rows: usize,
    pub logit_rows: usize,
    /// Every sequence has at least this many tokens that earlier steps cached.
    pub settled: usize,
    /// Entries in a page table.
    pub table_width: usize,
    /// The feeds that the draft head guesses for, and the rows of each.
    pub guessed: [usize; 2],
}

impl Shape {
    pub fn guessed_rows(&self) -> usize {
        self.guessed[0] * self.guessed[1]
    }
}

/// The parts of the array, in order.
#[derive(Clone, Copy)]
enum Part {
    Tokens,
    Positions,
    /// The rows that get logits.
    Wanted,
    /// Each sequence's first row, and then the number of rows.
    Starts,
    /// Each sequence's length after the step.
    Lengths,
    /// For each sequence: its batch index, the position of its first row, and the tokens in its state before and after.
    BatchIndices,
    FirstPositions,
    HeldBefore,
    HeldAfter,
    /// For each group: every row's slot.
    Slots,
    /// For each group: every sequence's page table.
    Tables,
}

pub struct Inputs {
    shape: Shape,
    groups: usize,
    host: Vec<u32>,
    device: Buffer,
}

fn lengths(Shape { sequences, rows, logit_rows, table_width, .. }: Shape, groups: usize) -> [usize; 11] {
    let (each, slots, tables) = (sequences, groups * rows, groups * sequences * table_width);
    [rows, rows, logit_rows, each + 1, each, each, each, each, each, slots, tables]
}

impl Inputs {
    pub fn new(device: &Device, room: &Room) -> flatmul::Result<Self> {
        let (&Room { sequences, rows, logit_rows, .. }, groups) = (room, room.pages.len());
        let shape =
            Shape { sequences, rows, logit_rows, table_width: room.table_width(), ..Shape::default() };
        let length = lengths(shape, groups).iter().sum();
        Ok(Self {
            shape,
            groups,
            host: Vec::with_capacity(length),
            device: device.zeros(DType::U32, &[length])?,
        })
    }

    /// Sends a step of this shape to the device. That waits for the steps before, which settles their keys.
    pub fn write<'a>(
        &mut self,
        shape: Shape,
        feeds: impl Iterator<Item = Feed<'a>> + Clone,
    ) -> flatmul::Result<()> {
        let (host, feeds) = (&mut self.host, || feeds.clone());
        let ends = feeds().scan(0, |end, feed| {
            *end += feed.tokens.len() as u32;
            Some(*end)
        });
        host.clear();
        for (tokens, open) in feeds().map(|feed| (feed.tokens, feed.open.unwrap_or(0))) {
            host.extend(tokens[..tokens.len() - open].iter().chain(repeat_n(&u32::MAX, open)));
        }
        host.extend(feeds().flat_map(|feed| feed.start as u32..feed.end() as u32));
        host.extend(feeds().zip(ends.clone()).flat_map(|(feed, end)| end - feed.logit_rows as u32..end));
        host.extend(once(0).chain(ends));
        host.extend(feeds().map(|feed| feed.end() as u32));
        for field in 0..4 {
            host.extend(
                feeds().map(|feed| [feed.batch_index, feed.start, feed.held[0], feed.held[1]][field] as u32),
            );
        }
        for (group, feed) in (0..self.groups).flat_map(|group| repeat(group).zip(feeds())) {
            let slot =
                |at: usize| feed.pages[group][at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
            host.extend((feed.start..feed.end()).map(|position| slot(position) as u32));
        }
        for (group, feed) in (0..self.groups).flat_map(|group| repeat(group).zip(feeds())) {
            host.extend(feed.pages[group].iter().chain(repeat(&0)).take(shape.table_width));
        }
        self.shape = shape;
        self.device.view_mut().narrow(0, 0..host.len())?.write(host)
    }

    fn part(&self, part: Part) -> flatmul::Result<View<'_>> {
        let lengths = lengths(self.shape, self.groups);
        let start: usize = lengths[..part as usize].iter().sum();
        self.device.view().narrow(0, start..start + lengths[part as usize])
    }

    fn of_group(&self, part: Part, group: usize) -> flatmul::Result<View<'_>> {
        let all = self.part(part)?;
        let length = all.shape()[0] / self.groups;
        all.narrow(0, group * length..(group + 1) * length)
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn tokens(&self) -> flatmul::Result<View<'_>> {
        self.part(Part::Tokens)
    }

    /// For the device to fill in the places that are open, which hold -1.
    pub fn tokens_mut(&mut self) -> flatmul::Result<ViewMut<'_>> {
        self.device.view_mut().narrow(0, 0..self.shape.rows)
    }

    pub fn positions(&self) -> flatmul::Result<View<'_>> {
        self.part(Part::Positions)
    }

    /// The numbers of the rows that get logits.
    pub fn wanted(&self) -> flatmul::Result<View<'_>> {
        self.part(Part::Wanted)
    }

    /// Each sequence's first row, and then the number of rows.
    pub fn starts(&self) -> flatmul::Result<View<'_>> {
        self.part(Part::Starts)
    }

    /// The sequences, for a recurrent operation. [`Self::write`] waits for the steps before, so they are settled for a pool that the
    /// step has not yet written.
    pub fn state_slots(&self) -> flatmul::Result<StateSlots<'_>> {
        Ok(StateSlots::new(self.starts()?, self.part(Part::BatchIndices)?, self.part(Part::FirstPositions)?))
    }

    /// How many tokens each sequence's state holds, before the step and after it.
    pub fn state_lengths(&self) -> flatmul::Result<[View<'_>; 2]> {
        Ok([self.part(Part::HeldBefore)?, self.part(Part::HeldAfter)?])
    }

    /// Where each row's keys and values go.
    pub fn slots(&self, group: usize) -> flatmul::Result<View<'_>> {
        self.of_group(Part::Slots, group)
    }

    /// The sequences' lengths and pages.
    pub fn sequences(&self, group: usize) -> flatmul::Result<Sequences<'_>> {
        let tables =
            self.of_group(Part::Tables, group)?.reshape(&[self.shape.sequences, self.shape.table_width])?;
        Ok(Sequences::new().key_counts(self.part(Part::Lengths)?).page_table(tables))
    }
}
