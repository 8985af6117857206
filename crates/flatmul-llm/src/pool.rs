//! Threads for the work on a model's weights.

use anyhow::Result;

/// Runs `work` on a pool whose threads have ended when this returns, so that none competes with decoding. `None` means
/// one thread for each core.
pub fn run<T: Send>(threads: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let mut handles = Vec::new();
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).spawn_handler(|thread| {
        handles.push(std::thread::Builder::new().spawn(|| thread.run())?);
        Ok(())
    });
    let result = builder.build()?.install(work);
    for handle in handles {
        handle.join().expect("rayon hands a task's panic to `install`");
    }
    result
}
