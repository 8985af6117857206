//! Checks and times every kernel of a device.
//!
//! This crate is internal to flatmul and may change in any release. Use the `flatmul` command.

pub mod check;
mod data;
mod judge;
pub mod time;
