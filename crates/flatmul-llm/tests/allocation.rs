//! Decoding allocates nothing, on any thread, and a request that has ended leaves nothing behind.
//!
//! The tests run on the main thread, since the threads of the usual harness would allocate meanwhile.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use common::answers::{request, samplings, settings};
use common::{SEED, config, cpu, load, tiny};
use flatmul::Precision;
use flatmul_llm::checkpoint::random;
use flatmul_llm::{Draft, Engine, Request, Sampling};
use libtest_mimic::{Arguments, Failed, Trial};
use serde_json::json;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static HELD_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        HELD_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's conditions are those of the system's allocator.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        HELD_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: `alloc` took this block from the system's allocator.
        unsafe { System.dealloc(address, layout) }
    }
}

fn decoding_allocates_nothing() -> Result<(), Failed> {
    let device = cpu(2);
    for precision in [Precision::Exact, Precision::High, Precision::Fast] {
        let [model, draft] =
            ["affine4-g64", "affine8-g64"].map(|format| load(&tiny(), &device, format, precision));
        for (name, draft) in
            [("no", None), ("an n-gram", Some(Draft::Ngram)), ("a model", Some(Draft::Model(&draft)))]
        {
            for (sampling, (draft_tokens, sequences)) in
                samplings().into_iter().zip([(Some(5), 1), (None, 2)])
            {
                let (start, mut settings) =
                    (ALLOCATIONS.load(Ordering::Relaxed), settings(draft, draft_tokens));
                settings.limits.sequences = sequences;
                let mut engine = Engine::new(&model, settings)?;
                (0..sequences).try_for_each(|_| engine.submit(request(sampling)).map(drop))?;
                let (mut before, mut tokens) = (0, 0);
                while engine.unfinished() > 0 {
                    engine.step()?;
                    // A request allocates when it starts, and the second starts in the first step too.
                    before = if tokens == 0 { ALLOCATIONS.load(Ordering::Relaxed) } else { before };
                    tokens += engine.updates().map(|update| update.tokens.len()).sum::<usize>();
                }
                let during = ALLOCATIONS.load(Ordering::Relaxed) - before;
                assert!(before > start, "allocations are not being counted");
                assert_eq!((tokens, during), (120 * sequences, 0), "{precision}, {name} draft, {sampling:?}");
            }
        }
    }
    Ok(())
}

/// The pool fills with named pages early on, and then each new page evicts one.
fn memory_does_not_grow_with_the_requests() -> Result<(), Failed> {
    let changes = json!({ "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1 });
    let model = load(&random::checkpoint(&config(changes), SEED)?, &cpu(1), "affine4-g64", Precision::High);
    let mut settings = settings(Some(Draft::Ngram), Some(2));
    settings.limits.sequences = 8;
    let (mut engine, mut held) = (Engine::new(&model, settings)?, Vec::with_capacity(2));
    for index in 0..2000 {
        let prompt = (0..17 + index % 3).map(|at| (index >> (at % 2 * 8)) % 256).collect();
        engine.submit(Request { prompt, max_tokens: 3, sampling: Sampling::GREEDY })?;
        let is_noted = index % 1000 == 999;
        while engine.unfinished() > if is_noted { 0 } else { 16 } {
            engine.step()?;
        }
        if is_noted {
            engine.step()?;
            held.push(HELD_BYTES.load(Ordering::Relaxed));
        }
    }
    assert_eq!(held[0], held[1]);
    Ok(())
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(
        &arguments,
        vec![
            Trial::test("decoding_allocates_nothing", decoding_allocates_nothing),
            Trial::test("memory_does_not_grow_with_the_requests", memory_does_not_grow_with_the_requests),
        ],
    )
    .exit_code()
}
