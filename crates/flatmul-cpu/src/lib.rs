//! The CPU back end. This crate is internal to flatmul and may change in any release.

use std::sync::Arc;

use flatmul_core::backend::{Backend, ThreadPool};
use flatmul_core::{Result, error};

/// Whose threads do the work.
#[derive(Clone, Default)]
pub struct Options {
    /// The size of our own pool; by default, the available cores.
    pub threads: Option<usize>,
    /// The caller's pool, in place of ours.
    pub pool: Option<Arc<dyn ThreadPool>>,
}

pub fn open(_options: Options) -> Result<Arc<dyn Backend>> {
    Err(error!(Unavailable, "this build has no CPU kernels"))
}
