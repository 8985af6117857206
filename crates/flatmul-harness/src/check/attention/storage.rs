//! The ways in which a caller may hold a scene's keys. Every slot that holds none is NaN.

use std::ops::Range;

use anyhow::Result;
use flatmul::{CacheLayout, DType, Mask, Sequences, View};
use flatmul_core::dtype::bytes_of;
use flatmul_core::problem::Attention;
use flatmul_core::random::Random;

use super::scene::{Cached, Part, Scene};
use crate::check::guarded::{Guarded, Operands};
use crate::data::shuffle;

/// The most slots that a storage adds to a sequence's keys.
pub const SLACK: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// Just the keys, with no arrays about the sequences unless the scene needs them.
    Plain,
    Spare,
    /// With padding on the left, where the scene starts at position 0.
    Padded,
    /// This and those below leave out the keys before the window.
    Dropped,
    Ring,
    /// In shuffled pages of this many slots.
    Paged(usize),
}

impl Storage {
    pub const ALL: [Self; 8] = [
        Self::Plain,
        Self::Spare,
        Self::Padded,
        Self::Dropped,
        Self::Ring,
        Self::Paged(16),
        Self::Paged(1),
        Self::Paged(200),
    ];

    pub fn layout(self) -> CacheLayout {
        match self {
            Self::Ring => CacheLayout::Ring,
            Self::Paged(_) => CacheLayout::Paged,
            _ => CacheLayout::Contiguous,
        }
    }
}

/// What a call is told about its sequences.
#[derive(Clone, Debug, Default)]
pub struct Numbers {
    pub key_counts: Vec<i32>,
    pub query_counts: Vec<i32>,
    /// For packed rows, in place of the query counts.
    pub query_starts: Vec<i32>,
    pub first_positions: Vec<i32>,
    pub page_table: Vec<i32>,
}

/// A part of a scene in one storage.
pub struct Placement {
    storage: Storage,
    sequences: Range<usize>,
    /// For each sequence, the scene's keys that it holds, from its key 0 on. Negative ones are padding.
    pub held: Vec<Range<isize>>,
    numbers: Numbers,
    /// The same, unless a case spoils them.
    pub told: Numbers,
    /// Whether the call needs none of the numbers.
    pub plain: bool,
    /// The sequences or pages, and their slots.
    shape: [usize; 2],
    pub capacity: usize,
}

impl Placement {
    pub fn new(scene: &Scene, part: &Part, storage: Storage) -> Self {
        let (Attention { mask, window, .. }, origin) = (scene.problem, scene.twists.origin);
        let (mut held, mut numbers) = (Vec::new(), Numbers::default());
        for sequence in part.sequences.clone() {
            let [keys, queries] = scene.counts(sequence).map(|count| count as isize);
            let own = part.queries.start as isize..queries.min(part.queries.end as isize);
            let end = if matches!(mask, Mask::Causal | Mask::Tree) {
                (keys - queries + own.end).max(0)
            } else {
                keys
            };
            let start = match (storage, window) {
                (Storage::Padded, _) if origin == 0 => -((sequence as isize * 67 + 3) % 140),
                (Storage::Plain | Storage::Spare, _) | (_, None) => 0,
                (_, Some(window)) => (keys - queries + own.start + 1 - window as isize).clamp(0, end),
            };
            numbers.key_counts.push((end - start) as i32);
            numbers.query_counts.push(own.len() as i32);
            numbers.first_positions.push((origin as isize + start) as i32);
            held.push(start..end);
        }
        let (batch, longest) = (held.len(), held.iter().map(Range::len).max().unwrap_or(0));
        let plain =
            storage == Storage::Plain && origin == 0 && !scene.twists.ragged && scene.twists.mix.is_empty();
        let capacity = match storage {
            Storage::Plain | Storage::Ring => longest,
            Storage::Paged(slots) => (longest + 1).next_multiple_of(slots),
            _ => longest + 70,
        };
        let mut shape = [batch, capacity];
        if let Storage::Paged(slots) = storage {
            shape = [batch * capacity / slots + 2, slots];
            let mut pool: Vec<_> = (0..shape[0] as i32).collect();
            shuffle(&mut pool, &mut Random::new(6));
            let entries =
                held.iter().flat_map(|keys| (0..capacity / slots).map(move |page| page * slots < keys.len()));
            numbers.page_table =
                entries.zip(pool).map(|(used, page)| if used { page } else { i32::MAX }).collect();
        }
        Self {
            storage,
            sequences: part.sequences.clone(),
            held,
            told: numbers.clone(),
            numbers,
            plain,
            shape,
            capacity,
        }
    }

    /// The bytes of each plane of the cache, without each sequence's last `missing` keys.
    pub fn images(
        &self,
        problem: &Attention,
        cached: &Cached,
        missing: impl Fn(usize) -> usize,
    ) -> Vec<Vec<u8>> {
        let (Attention { kv_heads, keys, .. }, [outers, slots]) = (*problem, self.shape);
        let image = |(_, bytes, rows): &(DType, usize, Vec<u8>)| {
            let mut image = vec![0xFF; outers * kv_heads * slots * bytes];
            for (own, (sequence, held)) in self.sequences.clone().zip(&self.held).enumerate() {
                for (index, key) in
                    (held.start..held.end - missing(own) as isize).enumerate().filter(|&(_, key)| key >= 0)
                {
                    let [outer, slot] = self.place(own, index);
                    for head in 0..kv_heads {
                        let from =
                            &rows[((sequence * kv_heads + head) * keys + key as usize) * bytes..][..*bytes];
                        image[((outer * kv_heads + head) * slots + slot) * bytes..][..*bytes]
                            .copy_from_slice(from);
                    }
                }
            }
            image
        };
        cached.planes.iter().map(image).collect()
    }

    /// Puts [`Self::images`] on the device.
    pub fn upload(
        &self,
        operands: Operands<'_>,
        problem: &Attention,
        cached: &Cached,
        images: &[Vec<u8>],
    ) -> Result<Vec<Guarded>> {
        let plane = |((dtype, bytes, _), image): (&(DType, usize, _), &Vec<u8>)| {
            let shape = [self.shape[0], problem.kv_heads, self.shape[1], bytes / dtype.size()];
            match dtype {
                DType::U8 => operands.bytes_in_words(shape, image),
                _ => operands.bytes(*dtype, &shape, image),
            }
        };
        cached.planes.iter().zip(images).map(plane).collect()
    }

    /// The sequence or page of key `index` of one of its sequences, and the slot there.
    fn place(&self, own: usize, index: usize) -> [usize; 2] {
        let slots = self.shape[1];
        match self.storage {
            Storage::Ring => [own, (self.numbers.first_positions[own] as usize + index) % slots],
            Storage::Paged(_) => {
                [self.numbers.page_table[(own * self.capacity + index) / slots] as usize, index % slots]
            }
            _ => [own, index],
        }
    }

    /// The slot in the whole cache of the key at which a query stands.
    pub fn slot(&self, own: usize, query: usize) -> i32 {
        let index = self.held[own].len() + query - self.numbers.query_counts[own] as usize;
        let [outer, slot] = self.place(own, index);
        (outer * self.shape[1] + slot) as i32
    }

    /// The slots in the whole cache.
    pub fn slots(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    /// Puts the numbers on the device.
    pub fn arrays(&self, operands: Operands<'_>) -> Result<Arrays> {
        let Numbers { key_counts, query_counts, query_starts, first_positions, page_table } = &self.told;
        let (mut arrays, batch) = (Vec::new(), key_counts.len());
        let lists: [(_, Setter); 4] = [
            (key_counts, |all, array| all.key_counts(array)),
            (query_counts, |all, array| all.query_counts(array)),
            (query_starts, |all, array| all.query_starts(array)),
            (first_positions, |all, array| all.first_positions(array)),
        ];
        for (values, set) in lists.into_iter().filter(|(values, _)| !self.plain && !values.is_empty()) {
            arrays.push((operands.bytes(DType::I32, &[values.len()], bytes_of(values))?, set));
        }
        if !page_table.is_empty() {
            let table =
                operands.bytes(DType::U32, &[batch, page_table.len() / batch], bytes_of(page_table))?;
            arrays.push((table, |all, array| all.page_table(array)));
        }
        Ok(Arrays(arrays))
    }
}

type Setter = for<'a> fn(Sequences<'a>, View<'a>) -> Sequences<'a>;

pub struct Arrays(Vec<(Guarded, Setter)>);

impl Arrays {
    pub fn sequences(&self) -> Result<Sequences<'_>> {
        self.0.iter().try_fold(Sequences::new(), |sequences, (array, set)| Ok(set(sequences, array.view()?)))
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Guarded> {
        self.0.iter_mut().map(|(array, _)| array)
    }
}
