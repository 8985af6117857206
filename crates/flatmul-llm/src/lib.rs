//! A small model runner on the public API. This crate is internal to flatmul and may change in any release.
