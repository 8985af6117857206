//! Checks and times every kernel. This crate is internal to flatmul and may change in any release.
