//! A function's arithmetic as source text, in the syntax that C++, WGSL and MSL share.
//!
//! Every operation is a call. A language supplies `select`, a function `op_NAME` for each other [`Op`], and
//! `float_of`, `integer_of` and `bool_of`, which make a value from its bits.

use super::{Kind, Op};
use crate::declare::snake_case;

/// The value whose bits the expression `bits` gives.
pub fn of_bits(kind: Kind, bits: &str) -> String {
    format!("{}_of({bits})", snake_case(&format!("{kind:?}")))
}

pub fn constant(kind: Kind, bits: u32) -> String {
    let text = match kind {
        Kind::Float => format!("{bits:#010x}u /* {:?} */", f32::from_bits(bits)),
        Kind::Integer | Kind::Bool => format!("{bits}u"),
    };
    of_bits(kind, &text)
}

pub fn call(op: Op, operands: impl Iterator<Item = String>) -> String {
    let prefix = if op == Op::Select { "" } else { "op_" };
    format!("{prefix}{}({})", snake_case(&format!("{op:?}")), Vec::from_iter(operands).join(", "))
}

/// Lines of source, which it indents by their braces.
#[derive(Default)]
pub struct Lines {
    pub text: String,
    depth: usize,
}

impl Lines {
    pub fn add(&mut self, line: impl AsRef<str>) {
        let line = line.as_ref();
        self.depth -= usize::from(line.starts_with('}'));
        self.text.extend([&"  ".repeat(self.depth), line, "\n"]);
        self.depth += usize::from(line.ends_with('{'));
    }
}
