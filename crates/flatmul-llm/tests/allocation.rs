//! Decoding allocates nothing, on any thread.
//!
//! The test runs on the main thread, since the threads of the usual harness would allocate meanwhile.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use common::{cpu, load, samplings, settings, tiny, tokens};
use flatmul::Precision;
use flatmul_llm::{Draft, Generation};
use libtest_mimic::{Arguments, Failed, Trial};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's conditions are those of the system's allocator.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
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
            for (sampling, draft_tokens) in samplings().into_iter().zip([Some(5), None]) {
                let start = ALLOCATIONS.load(Ordering::Relaxed);
                let mut generation =
                    Generation::new(&model, draft, &tokens(40), settings(sampling, draft_tokens))?;
                generation.step()?;
                let before = ALLOCATIONS.load(Ordering::Relaxed);
                while generation.step()?.is_some() {}
                let during = ALLOCATIONS.load(Ordering::Relaxed) - before;
                assert!(before > start, "allocations are not being counted");
                assert_eq!(
                    (generation.tokens().len(), during),
                    (120, 0),
                    "{precision}, {name} draft, {sampling:?}"
                );
            }
        }
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(
        &arguments,
        vec![Trial::test("decoding_allocates_nothing", decoding_allocates_nothing)],
    )
    .exit_code()
}
