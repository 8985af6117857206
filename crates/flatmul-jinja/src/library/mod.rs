//! What a template can call: Jinja's filters, tests and functions, those that transformers adds, and the methods of
//! Python that its sandbox allows. Parameters have the names that they have there, since a template may use them.

mod arguments;
mod characters;
mod collections;
mod filters;
mod format;
mod functions;
mod json;
mod methods;
mod numbers;
mod predicates;
mod pretty;
mod strings;
mod web;
mod wrap;

pub use arguments::Arguments;
pub use characters::is_printable;
pub use collections::join;
pub use filters::filter;
pub use format::printf;
pub use functions::{FUNCTIONS, function};
pub use methods::{method, method_named};
pub use predicates::test;

use super::budget::Budget;
use super::statement::Renderer;
use super::value::{Kind, Value};
