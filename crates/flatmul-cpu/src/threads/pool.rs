//! Our own thread pool.
//!
//! The caller opens a job, runs it too, closes it, and waits only for the threads that entered it meanwhile. So a
//! thread that is asleep, or that has no core, holds nobody up. Between jobs a thread spins for a moment, then
//! offers its core to others, then sleeps.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flatmul_core::backend::ThreadPool;
use flatmul_core::{Result, error};

use super::Padded;

/// Polls between two offers of the core: a few microseconds.
const SPINS: usize = 128;

/// How long a thread stays awake without work. It spans the serial work between the steps of a decoding loop.
const AWAKE: Duration = Duration::from_micros(500);

// The state word: the job's number, whether threads may enter it, and how many are inside.
const NUMBER: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// Valid while the job is open or a thread is inside.
    job: AtomicPtr<Job<'static>>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
}

pub struct Pool {
    shared: Arc<Padded<Shared>>,
    helpers: Vec<JoinHandle<()>>,
    /// Held by the caller whose job the helpers serve.
    turn: Mutex<()>,
}

/// Polls `ready` for a few microseconds.
fn spin(ready: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        ready() || {
            std::hint::spin_loop();
            false
        }
    })
}

impl Shared {
    fn serve(&self) {
        let mut served = 0;
        while !self.stop.load(SeqCst) {
            let is_new = move |state| state & OPEN != 0 && state / NUMBER != served;
            if !is_new(self.state.load(Relaxed)) {
                self.wait(|| is_new(self.state.load(SeqCst)) || self.stop.load(SeqCst));
                continue;
            }
            // All threads come at once. With a compare-and-swap, each would make the others try again.
            let state = self.state.fetch_add(1, Acquire);
            if is_new(state) {
                served = state / NUMBER;
                // SAFETY: we entered while the job was open, and `broadcast` keeps it alive until we have left.
                let job = unsafe { *self.job.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(job)).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            self.state.fetch_sub(1, Release);
        }
    }

    /// Returns when `ready`, or after being woken.
    fn wait(&self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !spin(&ready) {
            if start.elapsed() > AWAKE {
                // Either `broadcast` sees this count, or we see its job.
                self.sleepers.fetch_add(1, SeqCst);
                if !ready() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                return;
            }
            thread::yield_now();
        }
    }
}

impl Pool {
    /// A pool of `threads` threads, the caller's among them.
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new(), turn: Mutex::new(()) };
        for number in 1..threads {
            let shared = pool.shared.clone();
            let helper =
                thread::Builder::new().name(format!("flatmul-{number}")).spawn(move || shared.0.serve());
            pool.helpers.push(
                helper.map_err(|cause| error!(Unavailable, "cannot start {threads} threads: {cause}"))?,
            );
        }
        Ok(pool)
    }

    fn wake(&self) {
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl ThreadPool for Pool {
    fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    fn broadcast(&self, job: Job<'_>) {
        let Ok(turn) = self.turn.try_lock() else { return job() };
        let shared = &self.shared.0;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(NUMBER + OPEN, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        let outcome = catch_unwind(AssertUnwindSafe(job));
        shared.state.fetch_sub(OPEN, AcqRel);
        while !spin(|| shared.state.load(Acquire) & INSIDE == 0) {
            thread::yield_now();
        }
        let panicked = shared.panicked.load(Relaxed) && shared.panicked.swap(false, Relaxed);
        drop(turn);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!panicked, "a job panicked on another thread of the pool");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.0.stop.store(true, SeqCst);
        self.wake();
        for helper in self.helpers.drain(..) {
            // A helper catches its jobs' panics, so it has none of its own to report.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn idle_threads_sleep_and_wake_for_the_next_job() {
        let (pool, all, calls) = (Pool::new(3).unwrap(), Barrier::new(3), AtomicUsize::new(0));
        for _ in 0..5 {
            while pool.shared.0.sleepers.load(SeqCst) < 2 {
                thread::yield_now();
            }
            pool.broadcast(&|| {
                calls.fetch_add(1, Relaxed);
                all.wait();
            });
        }
        assert_eq!(calls.into_inner(), 15);
    }

    #[test]
    fn a_panic_on_a_helper_reaches_the_caller_and_the_pool_goes_on() {
        let (pool, both, caller) = (Pool::new(2).unwrap(), Barrier::new(2), thread::current().id());
        let job = || {
            both.wait();
            assert_eq!(thread::current().id(), caller);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| pool.broadcast(&job))).is_err());
        pool.broadcast(&|| {
            both.wait();
        });
    }
}
