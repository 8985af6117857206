//! Seeded covers: few cases in which every value of every factor, or every pair of values, still occurs.
//!
//! Factors are of two kinds. A *variant* holds those that may specialise a kernel's program, so each new one
//! costs a compilation. *Free* factors, such as sizes and layouts, cost only the run.

use std::collections::HashSet;

use flatmul_core::random::Random;
use rayon::prelude::*;

use super::Depth;
use crate::data::shuffle;

/// The picks that a pairwise cover shares out among the kernels. On a GPU each takes half a second to compile.
const PICKS: usize = 500;

/// The number of each factor's value.
pub type Levels = Vec<usize>;

/// The values, or the pairs of values, that have occurred.
struct Seen {
    pairs: bool,
    /// Where each factor's values start in one numbering of all values.
    starts: Vec<usize>,
    values: usize,
    marks: Vec<bool>,
}

impl Seen {
    fn new(counts: &[usize], pairs: bool) -> Self {
        let starts = (0..counts.len()).map(|factor| counts[..factor].iter().sum()).collect();
        let values = counts.iter().sum();
        Self { pairs, starts, values, marks: vec![false; values * values] }
    }

    fn places<'a>(&'a self, levels: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        let value = move |factor: usize| self.starts[factor] + levels[factor];
        (0..levels.len()).flat_map(move |a| {
            (if self.pairs { 0 } else { a }..a + 1).map(move |b| value(a) * self.values + value(b))
        })
    }

    fn gain(&self, levels: &[usize]) -> usize {
        self.places(levels).filter(|&place| !self.marks[place]).count()
    }

    fn mark(&mut self, levels: &[usize]) {
        for place in self.places(levels).collect::<Vec<_>>() {
            self.marks[place] = true;
        }
    }
}

/// The number of `value` among `known`, which it joins if it is new.
pub fn level<T: PartialEq>(known: &mut Vec<T>, value: T) -> usize {
    known.iter().position(|other| *other == value).unwrap_or_else(|| {
        known.push(value);
        known.len() - 1
    })
}

/// The first of the items with the highest score.
fn best<T, S: Ord>(items: impl DoubleEndedIterator<Item = T>, score: impl Fn(&T) -> S) -> Option<T> {
    items.rev().max_by_key(score)
}

/// A kernel and one of its variants, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pick {
    pub kernel: usize,
    pub variant: usize,
}

pub struct Cover<'a> {
    variants: &'a [Levels],
    /// How many values the kernel and each factor of a variant have.
    counts: Vec<usize>,
    depth: Depth,
    /// For each kernel that accepts anything, the variant most like the first of all, in which it is most used.
    pub homes: Vec<Pick>,
    pub picks: Vec<Pick>,
}

impl<'a> Cover<'a> {
    /// Picks variants for `kernels` kernels. Kernels that accept the same variants mostly get the same ones.
    ///
    /// In a pairwise cover each kernel meets each value of each factor, as far as its share of [`PICKS`] goes.
    pub fn new(
        kernels: usize,
        variants: &'a [Levels],
        depth: Depth,
        accepts: impl Fn(Pick) -> bool + Sync,
    ) -> Self {
        let count = |factor: usize| variants.iter().map(|levels| levels[factor] + 1).max().unwrap_or(0);
        let counts: Vec<_> = (0..variants[0].len()).map(count).collect();
        let mut order: Vec<_> = (0..variants.len()).collect();
        shuffle(&mut order, &mut Random::new(1));
        let accepted = |kernel| {
            order.iter().map(|&variant| Pick { kernel, variant }).filter(|&pick| accepts(pick)).collect()
        };
        let accepted: Vec<Vec<Pick>> = (0..kernels).into_par_iter().map(accepted).collect();
        let levels = |pick: &Pick| &variants[pick.variant];
        let likeness = |pick: &&Pick| levels(pick).iter().zip(&variants[0]).filter(|(a, b)| a == b).count();
        let homes: Vec<Pick> =
            accepted.iter().filter_map(|own| best(own.iter(), likeness)).copied().collect();

        let (mut picks, mut seen) = (Vec::new(), Seen::new(&counts, depth > Depth::Light));
        for &home in &homes {
            let (own, mut met) = (&accepted[home.kernel], Seen::new(&counts, false));
            let mut next = match depth {
                Depth::Light => best(own.iter(), |pick| (seen.gain(levels(pick)), likeness(pick))).copied(),
                _ => Some(home),
            };
            for _ in 0..(PICKS / homes.len()).max(4) {
                let Some(pick) = next else { break };
                picks.push(pick);
                seen.mark(levels(&pick));
                met.mark(levels(&pick));
                let most = own.iter().map(|pick| met.gain(levels(pick))).max().unwrap_or(0);
                let richest = own.iter().filter(|pick| met.gain(levels(pick)) == most);
                next = (most > 0 && depth > Depth::Light)
                    .then(|| best(richest, |pick| seen.gain(levels(pick))).copied())
                    .flatten();
            }
        }
        let mut distinct = HashSet::new();
        let mut rest: Vec<_> =
            accepted.iter().flatten().filter(|pick| distinct.insert(pick.variant)).collect();
        while let Some(&&pick) = {
            rest.retain(|pick| seen.gain(levels(pick)) > 0);
            best(rest.iter(), |pick| seen.gain(levels(pick)))
        } {
            picks.push(pick);
            seen.mark(levels(&pick));
        }
        if depth == Depth::Full {
            picks = accepted.concat();
        }
        Self { variants, counts: [vec![kernels], counts].concat(), depth, homes, picks }
    }

    /// In a thorough cover, adds picks until each family of kernels has met every format that it accepts. A family is the
    /// kernels whose `names` agree up to the first digit, and they take turns. `format` tells that of a variant.
    pub fn with_every_format<F: PartialEq>(
        mut self,
        names: &[String],
        format: impl Fn(usize) -> F,
        accepts: impl Fn(Pick) -> bool,
    ) -> Self {
        if self.depth != Depth::Thorough {
            return self;
        }
        let (mut families, mut formats) = (Vec::new(), Vec::new());
        let family = |name: &String| name.chars().take_while(|letter| !letter.is_ascii_digit()).count();
        let family = Vec::from_iter(names.iter().map(|name| level(&mut families, &name[..family(name)])));
        let format =
            Vec::from_iter((0..self.variants.len()).map(|variant| level(&mut formats, format(variant))));
        let pair = |pick: &Pick| (family[pick.kernel], format[pick.variant]);
        let mut met: HashSet<_> = self.picks.iter().map(pair).collect();
        let mut order = Vec::from_iter(0..self.variants.len());
        shuffle(&mut order, &mut Random::new(4));
        for variant in order {
            let mut kernels = Vec::from_iter(0..names.len());
            shuffle(&mut kernels, &mut Random::new(variant as u64));
            for pick in kernels.into_iter().map(|kernel| Pick { kernel, variant }) {
                if !met.contains(&pair(&pick)) && accepts(pick) {
                    met.insert(pair(&pick));
                    self.picks.push(pick);
                }
            }
        }
        self
    }

    /// Makes cases of the picks, with free factors that have `free` values each. `make` refuses the
    /// combinations that cannot run. Beyond what the cover needs, there are about `wanted` cases, or for each
    /// pick `light_rounds` in a light run and one in a thorough one.
    pub fn cases<T>(
        &self,
        free: &[usize],
        [light_rounds, wanted]: [usize; 2],
        make: impl Fn(Pick, &[usize]) -> Option<T>,
    ) -> Vec<(Pick, T)> {
        const TRIES: usize = 48;
        let mut seen = Seen::new(&[&self.counts, free].concat(), self.depth > Depth::Light);
        let (mut random, mut cases) = (Random::new(2), Vec::new());
        let rounds = match self.depth {
            Depth::Light => light_rounds,
            Depth::Thorough => 1,
            _ => wanted.div_ceil(self.picks.len().max(1)),
        };
        for round in 0.. {
            let before = cases.len();
            for &pick in &self.picks {
                let tries = (0..TRIES).map(|_| {
                    let fixed = [pick.kernel].into_iter().chain(self.variants[pick.variant].iter().copied());
                    let levels: Levels = fixed.chain(free.iter().map(|&count| random.below(count))).collect();
                    (seen.gain(&levels), levels)
                });
                let mut tries: Vec<_> = tries.filter(|(gain, _)| *gain > 0 || round < rounds).collect();
                tries.sort_by_key(|&(gain, _)| std::cmp::Reverse(gain));
                let made =
                    |(_, levels): (_, Levels)| Some((make(pick, &levels[self.counts.len()..])?, levels));
                if let Some((case, levels)) = tries.into_iter().find_map(made) {
                    seen.mark(&levels);
                    cases.push((pick, case));
                }
            }
            if cases.len() == before {
                break;
            }
        }
        cases
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cross() -> Vec<Levels> {
        (0..7 * 3 * 3).map(|i| vec![i % 7, i / 7 % 3, i / 21]).collect()
    }

    /// Kernel 1 takes one value of the second factor, and kernel 4 takes nothing.
    fn accepts(variants: &[Levels], pick: Pick) -> bool {
        pick.kernel != 4 && (pick.kernel != 1 || variants[pick.variant][1] == 2)
    }

    fn rows(depth: Depth) -> (usize, Vec<Levels>) {
        let variants = cross();
        let cover = Cover::new(5, &variants, depth, |pick| accepts(&variants, pick));
        assert!(cover.picks.iter().all(|&pick| accepts(&variants, pick)));
        let row =
            |pick: Pick, free: &[usize]| Some([&[pick.kernel], &*variants[pick.variant], free].concat());
        (cover.picks.len(), cover.cases(&[4, 2], [3, 1], row).into_iter().map(|case| case.1).collect())
    }

    #[test]
    fn a_pairwise_cover_has_every_possible_pair_in_few_picks() {
        let (picks, rows) = rows(Depth::Pairwise);
        assert!(picks <= 32, "{picks}");
        let counts = [4, 7, 3, 3, 4, 2];
        for (a, b) in (0..6).flat_map(|a| (a + 1..6).map(move |b| (a, b))) {
            let pairs: HashSet<_> = rows.iter().map(|row| (row[a], row[b])).collect();
            assert_eq!(pairs.len(), counts[a] * counts[b] - if (a, b) == (0, 2) { 2 } else { 0 }, "{a} {b}");
        }
    }

    #[test]
    fn a_thorough_cover_has_every_format_in_each_family() {
        let (variants, names) = (cross(), ["a-m1", "a-m2", "b-m1", "b-m2", "c-m1"].map(String::from));
        let (accepts, format) = (|pick| accepts(&variants, pick), |variant: usize| variant % 21);
        let pairs = |depth| {
            let cover = Cover::new(5, &variants, depth, accepts).with_every_format(&names, format, accepts);
            assert!(cover.picks.iter().all(|&pick| accepts(pick)));
            cover
                .picks
                .iter()
                .map(|pick| (pick.kernel / 2, format(pick.variant)))
                .collect::<HashSet<_>>()
                .len()
        };
        assert!(pairs(Depth::Pairwise) < 2 * 21 && pairs(Depth::Thorough) == 2 * 21);
    }

    #[test]
    fn a_light_cover_has_every_value_and_a_full_one_every_variant() {
        let (picks, light) = rows(Depth::Light);
        let values = |factor: usize| light.iter().map(|row| row[factor]).collect::<HashSet<_>>().len();
        assert_eq!((picks, [0, 1, 2, 3, 4, 5].map(values)), (7, [4, 7, 3, 3, 4, 2]));
        assert_eq!(rows(Depth::Full).0, 3 * 63 + 21);
    }
}
