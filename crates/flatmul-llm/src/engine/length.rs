//! How long a draft should be.
//!
//! A guess adds a token to the step if it and all guesses before it are right. It costs the drafter's time and one
//! more row of the model. A draft grows while the chance of that token is worth more than the tokens that the
//! same time yields on average. The chances and the costs are learnt from the steps so far, for all sequences
//! together. In a batch a row delays every sequence, so it must be likelier to pay.

/// Guesses are sorted by confidence into this many classes, each with its own record.
const CLASSES: usize = 8;
/// What a step leaves of the weight of all earlier evidence.
const MEMORY: f64 = 0.98;
/// A class starts as if this many guesses had been right as often as their confidence says.
const PRIOR_GUESSES: f64 = 4.0;
/// Until steps of several sizes are timed, a row is taken to cost this share of a step.
const PRIOR_ROW_SHARE: f64 = 0.05;
/// A drafter that does not pay is tried again after pauses that double, up to this many steps.
const LONGEST_PAUSE: usize = 64;

/// A mean that forgets.
#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.sum += value;
        self.weight += 1.0;
    }

    fn age(&mut self) {
        self.sum *= MEMORY;
        self.weight *= MEMORY;
    }

    /// The mean with `weight` more values equal to `prior`.
    fn with(self, prior: f64, weight: f64) -> f64 {
        (self.sum + prior * weight) / (self.weight + weight)
    }
}

/// The latest timings, in a ring. They are summed up by medians, which a stall of the machine does not move.
struct Recent<T, const N: usize> {
    values: [T; N],
    count: usize,
}

impl<T: Copy + Default, const N: usize> Recent<T, N> {
    fn new() -> Self {
        Self { values: [T::default(); N], count: 0 }
    }

    fn add(&mut self, value: T) {
        self.values[self.count % N] = value;
        self.count += 1;
    }

    fn values(&self) -> &[T] {
        &self.values[..self.count.min(N)]
    }
}

/// The lower median of up to `N` values, or 0 of none.
fn median<const N: usize>(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted = [0.0; N];
    let count = sorted.iter_mut().zip(values).map(|(place, value)| *place = value).count();
    *sorted[..count.max(1)].select_nth_unstable_by(count.saturating_sub(1) / 2, f64::total_cmp).1
}

/// What the parts of a step take, in seconds.
struct Costs {
    /// The model's step with one row.
    step: f64,
    /// Each further row in it.
    row: f64,
    guess: f64,
    /// The further rows and the seconds of the model's steps.
    steps: Recent<(f64, f64), { Self::STEPS }>,
    guesses: Recent<f64, { Self::GUESSES }>,
}

impl Costs {
    const STEPS: usize = 24;
    const GUESSES: usize = 7;

    fn add_guess(&mut self, seconds: f64) {
        self.guesses.add(seconds);
        self.guess = median::<{ Self::GUESSES }>(self.guesses.values().iter().copied());
    }

    /// Fits a line to the recent steps: its slope is the median of the slopes between pairs, and of a few votes
    /// for the last estimate, which so outlives a pause in drafting.
    fn add_step(&mut self, rows: usize, seconds: f64) {
        self.steps.add((rows as f64, seconds));
        let steps = self.steps.values();
        let slopes = steps.iter().flat_map(|long| {
            let shorter = steps.iter().filter(|short| short.0 < long.0);
            shorter.map(|short| (long.1 - short.1) / (long.0 - short.0))
        });
        let fastest = steps.iter().map(|step| step.1).fold(seconds, f64::min);
        let share = if self.step > 0.0 { self.row / self.step } else { PRIOR_ROW_SHARE };
        let votes = [share * fastest; 4].into_iter().chain(slopes);
        self.row = median::<{ Self::STEPS * Self::STEPS / 2 }>(votes).max(0.0);
        let bare = steps.iter().map(|(rows, seconds)| seconds - rows * self.row);
        self.step = median::<{ Self::STEPS }>(bare).max(self.row);
    }
}

/// One sequence's draft in the step under way.
pub struct Odds {
    /// Of its tokens.
    classes: Vec<usize>,
    /// The chance that all of them are right.
    reach: f64,
}

impl Odds {
    /// For a draft of up to `longest` tokens.
    pub fn new(longest: usize) -> Self {
        Self { classes: Vec::with_capacity(longest), reach: 1.0 }
    }

    pub fn clear(&mut self) {
        self.classes.clear();
        self.reach = 1.0;
    }
}

/// The counts of the step under way.
#[derive(Default)]
struct Step {
    /// Those that may have a draft.
    sequences: usize,
    guesses: usize,
    draft_tokens: usize,
    /// Rows that the model has checked, and the tokens that they gave.
    rows: usize,
    tokens: usize,
}

/// Decides, guess by guess, whether a draft should grow.
pub struct LengthPolicy {
    costs: Costs,
    /// Of the guesses that followed only right ones, how many were right: in each class, and in all.
    classes: [Mean; CLASSES],
    overall: Mean,
    /// For each step: the tokens that it gave, its guesses, and its rows after the first.
    history: [Mean; 3],
    /// Steps since the last guess, and how many there may be.
    idle: usize,
    pause: usize,
    step: Step,
}

impl LengthPolicy {
    pub fn new() -> Self {
        Self {
            costs: Costs { step: 0.0, row: 0.0, guess: 0.0, steps: Recent::new(), guesses: Recent::new() },
            classes: Default::default(),
            overall: Mean::default(),
            history: Default::default(),
            idle: 0,
            pause: 0,
            step: Step::default(),
        }
    }

    /// Starts a step in which `sequences` decode.
    pub fn begin_step(&mut self, sequences: usize) {
        self.step = Step { sequences, ..Step::default() };
    }

    /// Whether to ask the drafter for one more token.
    pub fn wants_guess(&self, odds: &Odds) -> bool {
        let chance = odds.reach * self.overall.with(0.7, PRIOR_GUESSES);
        self.is_trial() || self.pays(chance, self.costs.guess + self.costs.row)
    }

    /// Notes some guesses, and the time that they took together.
    pub fn guessed(&mut self, guesses: usize, seconds: f64) {
        if guesses > 0 {
            self.step.guesses += guesses;
            self.costs.add_guess(seconds / guesses as f64);
        }
    }

    /// Whether a guess that is already made is worth its row.
    pub fn wants_row(&self, odds: &Odds, confidence: f64) -> bool {
        self.is_trial() || self.pays(odds.reach * self.chance(confidence), self.costs.row)
    }

    /// Notes that a guess joins a draft.
    pub fn add_row(&mut self, odds: &mut Odds, confidence: f64) {
        odds.reach *= self.chance(confidence);
        odds.classes.push(class(confidence));
        self.step.draft_tokens += 1;
    }

    /// Learns that the model checked the first `drafted` tokens of a draft, and agreed with `accepted`.
    pub fn verified(&mut self, odds: &Odds, drafted: usize, accepted: usize) {
        if self.step.rows == 0 {
            self.classes.iter_mut().chain(&mut self.history).chain([&mut self.overall]).for_each(Mean::age);
        }
        for (index, &class) in odds.classes[..drafted].iter().enumerate().take(accepted + 1) {
            let is_right = f64::from(index < accepted);
            self.classes[class].add(is_right);
            self.overall.add(is_right);
        }
        self.step.rows += drafted + 1;
        self.step.tokens += accepted + 1;
    }

    /// Ends the model's step, which took `seconds` if all its rows were verified.
    pub fn end_step(&mut self, seconds: Option<f64>) {
        let Step { sequences, guesses, rows, tokens, .. } = self.step;
        if sequences == 0 || rows == 0 {
            return;
        }
        if let Some(seconds) = seconds {
            self.costs.add_step(rows - 1, seconds);
        }
        for (mean, count) in self.history.iter_mut().zip([tokens, guesses, rows - 1]) {
            mean.add(count as f64);
        }
        (self.idle, self.pause) = match guesses {
            0 => (self.idle + 1, self.pause),
            _ if self.idle >= self.pause => (0, (2 * self.pause + 1).min(LONGEST_PAUSE)),
            _ => (0, 1),
        };
    }

    /// Whether one token is drafted whatever it seems to cost, so that no estimate stays wrong for good.
    fn is_trial(&self) -> bool {
        self.step.draft_tokens == 0 && self.idle >= self.pause
    }

    fn chance(&self, confidence: f64) -> f64 {
        self.classes[class(confidence)].with(confidence, PRIOR_GUESSES)
    }

    /// Whether this chance of a token beats what `seconds` yield at the recent rate, or at that of plain decoding.
    fn pays(&self, chance: f64, seconds: f64) -> bool {
        let (Costs { step, row, guess, .. }, sequences) = (&self.costs, self.step.sequences as f64);
        let [tokens, guesses, rows] = self.history;
        let spent = tokens.weight * step + guesses.sum * guess + rows.sum * row;
        let plain = (step + (sequences - 1.0) * row) / sequences;
        chance * plain.min(spent / tokens.sum) > seconds
    }
}

fn class(confidence: f64) -> usize {
    ((confidence * CLASSES as f64) as usize).min(CLASSES - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use flatmul_numerics::Noise;

    /// A drafter and a machine, with costs in plain steps.
    #[derive(Clone, Copy, Debug)]
    struct World {
        /// The chance that a guess is right.
        right: f64,
        guess: f64,
        row: f64,
        sequences: usize,
    }

    impl World {
        /// The cost of a step in which each sequence has a draft of `length`.
        fn cost(self, length: f64) -> f64 {
            1.0 + self.sequences as f64 * (self.row + length * (self.guess + self.row)) - self.row
        }

        /// A sequence's tokens in the time of one row's step, with a fixed draft of the best length.
        fn best(self) -> f64 {
            let tokens =
                |length: i32| (0..=length).map(|right| libm::pow(self.right, right.into())).sum::<f64>();
            (0..16).map(|length| tokens(length) / self.cost(length.into())).fold(0.0, f64::max)
        }

        /// The speed that `policy` reaches. Its clock is off by up to 10%, and one reading in 20 includes a stall.
        fn run(self, policy: &mut LengthPolicy, confidence: impl Fn(bool) -> f64) -> f64 {
            let mut draws = (0..).map(|index| Noise::new(3).uniform(index));
            let mut draw = || draws.next().unwrap();
            let clock = |cost: f64, draw: f64| cost * if draw < 0.05 { 8.0 } else { 0.9 + 0.2 * draw };
            let (mut tokens, mut time) = (0, 0.0);
            for _ in 0..4000 {
                policy.begin_step(self.sequences);
                let mut cost = 1.0 - self.row;
                for _ in 0..self.sequences {
                    let (mut odds, mut rows, mut accepted) = (Odds::new(15), 0, 0);
                    while rows < 15 && policy.wants_guess(&odds) {
                        let is_right = draw() < self.right;
                        policy.guessed(1, clock(self.guess, draw()));
                        time += self.guess;
                        if !policy.wants_row(&odds, confidence(is_right)) {
                            break;
                        }
                        policy.add_row(&mut odds, confidence(is_right));
                        accepted += usize::from(is_right && accepted == rows);
                        rows += 1;
                    }
                    policy.verified(&odds, rows, accepted);
                    (tokens, cost) = (tokens + accepted + 1, cost + (rows + 1) as f64 * self.row);
                }
                policy.end_step(Some(clock(cost, draw())));
                time += cost;
            }
            tokens as f64 / time / self.sequences as f64
        }
    }

    /// One policy meets the worlds in turn, so it must also unlearn each.
    #[test]
    fn the_policy_comes_near_the_best_fixed_length() {
        let mut policy = LengthPolicy::new();
        for [right, guess, row] in [
            [0.6, 0.1, 0.02],
            [0.05, 0.3, 0.05],
            [0.95, 0.02, 0.01],
            [0.9, 1.2, 0.1],
            [0.8, 0.0, 0.3],
            [0.3, 0.0, 0.9],
        ] {
            let world = World { right, guess, row, sequences: 1 };
            let (speed, best) = (world.run(&mut policy, |_| 0.5), world.best());
            assert!(speed > 0.95 * best, "{world:?}: {speed} against {best}");
        }
    }

    /// The first drafter would pay for one sequence, and costs a batch a quarter of its speed.
    #[test]
    fn a_batch_drafts_only_what_pays_for_the_batch() {
        for [right, guess, row] in [[0.4, 0.05, 0.2], [0.8, 0.002, 0.01]] {
            let world = World { right, guess, row, sequences: 16 };
            let (speed, best) = (world.run(&mut LengthPolicy::new(), |_| 0.5), world.best());
            assert!(speed > 0.95 * best, "{world:?}: {speed} against {best}");
        }
    }

    #[test]
    fn a_confidence_that_tells_beats_every_fixed_length() {
        let world = World { right: 0.7, guess: 0.1, row: 0.05, sequences: 1 };
        let speed = world.run(&mut LengthPolicy::new(), |is_right| if is_right { 0.6 } else { 0.4 });
        assert!(speed > 1.15 * world.best(), "{speed} against {}", world.best());
    }
}
