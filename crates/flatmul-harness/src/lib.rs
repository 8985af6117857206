//! Checks and times every kernel of a device.
//!
//! This crate is internal to flatmul and may change in any release. Use the `flatmul` command.

pub mod check;
mod data;
mod judge;
pub mod time;

/// Whether a test that needs something, such as `cuda`, is to be reported as skipped. It is not if the comma list
/// `FLATMUL_REQUIRE` names that thing, so that its absence fails the test.
pub fn skips(need: &str, present: bool) -> bool {
    !present
        && !std::env::var("FLATMUL_REQUIRE").is_ok_and(|list| list.split(',').any(|name| name.trim() == need))
}
