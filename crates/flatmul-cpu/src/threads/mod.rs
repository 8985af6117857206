//! Shares tasks out among threads, ours or the caller's.

mod pool;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use flatmul_core::backend::ThreadPool;

pub use pool::Pool;

/// The most runs of neighbouring tasks that one call is cut into.
const MAX_SHARES: usize = 32;

/// The most tasks that a worker claims at once. A claim waits for the worker's earlier stores, which costs a tenth of a
/// small product's task.
const MAX_CLAIM: usize = 4;

/// The most threads of a lent pool that get work.
const MAX_THREADS: usize = 1024;

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// A range from zero, cut into pieces whose lengths differ by at most one.
#[derive(Clone, Copy)]
pub struct Cut {
    count: usize,
    length: usize,
    /// How many pieces, the first ones, are one longer.
    longer: usize,
}

impl Cut {
    #[inline]
    pub fn new(total: usize, count: usize) -> Self {
        Self { count, length: total / count.max(1), longer: total % count.max(1) }
    }

    /// The fewest pieces of at most `length`.
    #[inline]
    pub fn at_most(total: usize, length: usize) -> Self {
        Self::new(total, total.div_ceil(length))
    }

    #[inline]
    pub fn count(self) -> usize {
        self.count
    }

    #[inline]
    pub fn piece(self, index: usize) -> Range<usize> {
        let start = index * self.length + index.min(self.longer);
        start..start + self.length + usize::from(index < self.longer)
    }

    #[inline]
    pub fn pieces(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.piece(index))
    }
}

#[derive(Clone)]
pub struct Threads {
    pool: Arc<dyn ThreadPool>,
    count: usize,
}

impl Threads {
    pub fn new(pool: Arc<dyn ThreadPool>) -> Self {
        Self { count: pool.threads().clamp(1, MAX_THREADS), pool }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Calls `work(task, worker)` once for each task in `0..tasks`; on this thread alone unless `parallel`.
    ///
    /// `worker` is below [`Self::count`], and calls that overlap in time have different workers. This holds
    /// however often the pool calls its job. A worker takes neighbouring tasks in order, so that it reads
    /// memory as one stream, and then helps the others.
    pub fn run(&self, tasks: usize, parallel: bool, work: &(dyn Fn(usize, usize) + Sync)) {
        let workers = self.count.min(tasks);
        if workers <= 1 || !parallel {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let shares = Cut::new(tasks, workers.min(MAX_SHARES));
        let taken: [Padded<AtomicUsize>; MAX_SHARES] = Default::default();
        let drain = |worker: usize| {
            for share in (worker..worker + shares.count()).map(|share| share % shares.count()) {
                let (range, taken) = (shares.piece(share), &taken[share].0);
                while let left @ 1.. = range.len().saturating_sub(taken.load(Relaxed)) {
                    // The last tasks go one by one, so that the workers end together.
                    let count = (left / 4).clamp(1, MAX_CLAIM);
                    let first = range.start + taken.fetch_add(count, Relaxed);
                    (first..range.end.min(first + count)).for_each(|task| work(task, worker));
                }
            }
        };
        let arrived = Padded(AtomicUsize::new(0));
        self.pool.broadcast(&|| {
            let worker = arrived.0.fetch_add(1, Relaxed);
            if worker < workers {
                drain(worker);
            }
        });
        // The job's borrow has ended, so every call of it has returned. One call does all the tasks.
        if arrived.0.into_inner() == 0 {
            drain(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// Claims to have `threads` threads, and calls the job on `calls`.
    struct Lent {
        threads: usize,
        calls: usize,
    }

    impl ThreadPool for Lent {
        fn threads(&self) -> usize {
            self.threads
        }

        fn broadcast(&self, job: &(dyn Fn() + Sync)) {
            std::thread::scope(|scope| (0..self.calls).for_each(|_| drop(scope.spawn(job))));
        }
    }

    fn check(threads: &Threads, tasks: usize) {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        let workers: Vec<_> = (0..threads.count()).map(|_| Mutex::new(())).collect();
        threads.run(tasks, true, &|task, worker| {
            let _alone = workers[worker].try_lock().expect("two calls share a worker");
            runs[task].fetch_add(1, Relaxed);
            std::thread::yield_now();
        });
        assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
    }

    #[test]
    fn each_task_runs_once_whatever_a_lent_pool_does() {
        for (threads, calls) in [(4, 4), (4, 0), (4, 1), (2, 9), (0, 3), (usize::MAX, 40)] {
            for tasks in [0, 1, 2, 5, 100] {
                check(&Threads::new(Arc::new(Lent { threads, calls })), tasks);
            }
        }
    }

    #[test]
    fn several_callers_share_our_pool() {
        let threads = Threads::new(Arc::new(Pool::new(5).unwrap()));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..60).for_each(|tasks| check(&threads, tasks % 12)));
            }
        });
    }
}
