//! What the machine is, and the most that it can do.

use std::hint::black_box;
use std::time::Instant;

use flatmul_core::Precision;
use flatmul_core::backend::Work;
use flatmul_core::planner::Cost;

use crate::simd::{LANES, LINE, Line, MAX_ROWS, Simd, unroll};
use crate::threads::Threads;

/// The processor's brand, or else its architecture.
pub fn processor() -> String {
    #[cfg(target_arch = "x86_64")]
    if let Some(brand) = raw_cpuid::CpuId::new().get_processor_brand_string() {
        return brand.as_str().trim().to_owned();
    }
    std::env::consts::ARCH.to_owned()
}

/// The size of the last cache, or else a size that few exceed.
pub fn cache_bytes() -> usize {
    #[cfg(target_arch = "x86_64")]
    if let Some(caches) = raw_cpuid::CpuId::new().get_cache_parameters() {
        let sizes = caches
            .map(|c| c.sets() * c.associativity() * c.physical_line_partitions() * c.coherency_line_size());
        if let Some(largest) = sizes.max() {
            return largest;
        }
    }
    64 << 20
}

/// The time on one thread. Planning is a pure function, so the rates are nominal: those of one Zen 4 core.
///
/// `per_float` is the kernel's rate of arithmetic over that of f32.
pub fn serial_micros(bytes: f64, operations: f64, per_float: f64) -> f64 {
    const BYTES_PER_MICRO: f64 = 18e3;
    const FLOATS_PER_MICRO: f64 = 100e3;
    (bytes / BYTES_PER_MICRO).max(operations / (per_float * FLOATS_PER_MICRO))
}

/// A kernel's estimate, where `tasks` is its count of equal tasks.
pub fn estimate(bytes: f64, operations: f64, per_float: f64, tasks: usize, threads: &Threads) -> Cost {
    let fill = tasks.max(1) as f64 / tasks.max(1).next_multiple_of(threads.count()) as f64;
    let serial = serial_micros(bytes, operations, per_float);
    Cost { bytes, operations, fill, micros: serial / (fill * threads.count() as f64) }
}

/// Rates for each microsecond, with all of a device's threads at work.
pub struct Ceilings {
    bytes: f64,
    floats: f64,
    integers: f64,
}

impl Ceilings {
    pub fn measure<S: Simd>(s: S, integers: &Probe, threads: &Threads) -> Self {
        const PIECE: usize = (1 << 20) / LINE;
        let pool: Vec<Line> = vec![[1; LANES]; (8 * cache_bytes()).clamp(256 << 20, 2 << 30) / LINE];
        let pieces = pool.len() / PIECE;
        let read = least_micros(threads, pieces, &|task, _| read(s, &pool[task * PIECE..][..PIECE]));
        Self {
            bytes: (pieces * PIECE * LINE) as f64 / read,
            floats: Probe::vectors::<S, false>(s).rate(threads),
            integers: integers.rate(threads),
        }
    }

    pub fn floor_micros(&self, work: Work) -> f64 {
        let rate = match work.precision {
            Precision::Fast => self.integers,
            Precision::High => self.integers / 2.0,
            _ => self.floats,
        };
        (work.bytes / self.bytes).max(work.operations / rate.max(self.floats))
    }
}

/// A loop that does nothing but multiply and add.
pub struct Probe {
    /// Takes a count of turns.
    run: Box<dyn Fn(usize) + Send + Sync>,
    products_in_turn: usize,
}

impl Probe {
    pub fn vectors<S: Simd, const INTEGERS: bool>(s: S) -> Self {
        let products_in_turn = S::FLOAT_ROWS * if INTEGERS { LINE } else { LANES };
        Self { run: Box::new(move |turns| multiply::<S, INTEGERS>(s, turns)), products_in_turn }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn matrices(unit: impl crate::simd::amx::MatrixUnit) -> Self {
        use crate::simd::amx::{ROWS, Shapes};
        let run = move |turns| {
            unit.configure(&Shapes::new([(ROWS, LINE); 8]));
            for _ in 0..turns {
                unit.dot::<0, 4, 6>();
                unit.dot::<1, 4, 7>();
                unit.dot::<2, 5, 6>();
                unit.dot::<3, 5, 7>();
            }
            unit.release();
        };
        Self { run: Box::new(run), products_in_turn: 4 * ROWS * LANES * LINE }
    }

    /// Operations in a microsecond.
    fn rate(&self, threads: &Threads) -> f64 {
        const TURNS: usize = 1 << 14;
        let tasks = 32 * threads.count();
        2.0 * (tasks * TURNS) as f64 * self.products_in_turn as f64
            / least_micros(threads, tasks, &|_, _| (self.run)(TURNS))
    }
}

fn least_micros(threads: &Threads, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) -> f64 {
    let times = [(); 9].map(|()| {
        let start = Instant::now();
        threads.run(tasks, true, work);
        start.elapsed().as_secs_f64() * 1e6
    });
    times.into_iter().fold(f64::INFINITY, f64::min)
}

fn read<S: Simd>(s: S, lines: &[Line]) {
    s.enter(
        #[inline(always)]
        || {
            let mut sum = s.zero();
            for line in lines {
                s.prefetch(line.as_ptr().addr() + 2048);
                sum = s.add_integers(sum, s.load(line));
            }
            black_box(s.store(sum));
        },
    );
}

/// Independent chains of multiply-adds, enough to hide their latency.
fn multiply<S: Simd, const INTEGERS: bool>(s: S, turns: usize) {
    s.enter(
        #[inline(always)]
        || {
            let (factor, mut sums) = (black_box(0.5f32.to_bits()), black_box([s.zero(); MAX_ROWS]));
            let v = s.splat_bits(factor);
            for _ in 0..turns {
                unroll!(r < S::FLOAT_ROWS, of 12, {
                    sums[r] = if INTEGERS { s.dot::<4>(sums[r], sums[r], factor) } else { s.mul_add(sums[r], v, v) };
                });
            }
            black_box(sums);
        },
    );
}
