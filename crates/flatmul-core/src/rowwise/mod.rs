//! Functions over one row, as `#[flatmul::kernel]` hands them to the back ends.
//!
//! A function is a list of values, each made from earlier ones, and it is evaluated for every *column* of every row.
//! It names no address, type or thread. Its reads and its reductions are nodes that the surrounding kernel supplies:
//! the kernel of a back end loads them from memory, and a product's epilogue could take them from its accumulators.
//!
//! | module | job |
//! |---|---|
//! | `operands` | checks a call, and finds where its rows lie |
//! | `passes` | orders the values into passes over the row |
//! | `text` | writes the arithmetic, in the syntax that C++, WGSL and MSL share |
//! | `reference` | evaluates a function in f64 |

mod operands;
mod passes;
mod reference;
pub mod text;

use std::fmt;

pub use self::operands::{FunctionOperands, Geometry, MAX_AXES, Placement};
pub use self::passes::{Pass, Step};
pub use self::reference::Evaluation;
use crate::{Result, ensure};

pub const MAX_ARRAYS: usize = 8;
pub const MAX_SCALARS: usize = 8;
pub const MAX_VALUES: usize = 256;

/// The place of a value in [`Function::values`].
pub type Id = usize;

#[derive(PartialEq, Eq, Hash)]
pub struct Function {
    pub name: &'static str,
    /// At least one is an output.
    pub arrays: &'static [Array],
    pub scalars: usize,
    pub values: &'static [Value],
}

impl Function {
    pub fn validate(&self) -> Result<()> {
        let fits =
            self.arrays.len() <= MAX_ARRAYS && self.scalars <= MAX_SCALARS && self.values.len() <= MAX_VALUES;
        ensure!(fits, Unsupported, "the kernel {} has too many parameters or values", self.name);
        Ok(())
    }

    /// Each output, with its place among the arrays.
    pub fn outputs(&self) -> impl Iterator<Item = (usize, &'static Array)> + use<> {
        self.arrays.iter().enumerate().filter(|(_, array)| array.role == Role::Output)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// A parameter that lies in memory.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Array {
    /// The function's name and the parameter's, for messages.
    pub label: &'static str,
    pub role: Role,
    pub elements: Elements,
    /// `None` if it is read only at computed columns, and so may have any length.
    pub split: Option<Split>,
    /// For an output, the value of each part of its split. They are stored after all reads.
    pub written: &'static [Id],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A row for each row of the call.
    Input,
    /// The same, and no [`Node::Gather`] reads it.
    Output,
    /// Several rows for each row of the call, of which a [`Node::Pick`] chooses one.
    Table,
    /// One integer for each row of the call.
    Index,
}

/// Which element types an array may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Elements {
    /// The plan's.
    Planned,
    F32,
    AnyFloat,
    /// u32 or i32.
    Integers,
}

/// Which elements of a row belong to column `c` of `W`. They are the column's *parts*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Split {
    /// Element `c`.
    Whole,
    /// Elements `c` and `W + c`.
    Halves,
    /// Elements `2c` and `2c + 1`.
    Pairs,
}

impl Split {
    pub fn parts(self) -> usize {
        match self {
            Self::Whole => 1,
            Self::Halves | Self::Pairs => 2,
        }
    }

    pub fn element(self, column: usize, part: usize, width: usize) -> usize {
        match self {
            Self::Whole | Self::Halves => part * width + column,
            Self::Pairs => 2 * column + part,
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub node: Node,
    pub kind: Kind,
    pub scope: Scope,
    /// Whether it varies with the turn of a loop. Loops do not nest, and hold no reduction.
    pub looped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Float,
    /// An i32, whose arithmetic wraps.
    Integer,
    /// Its bits are 0 or 1.
    Bool,
}

/// What a value varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Call,
    Row,
    Column,
}

/// How a value is made. Both sides of an `if` are evaluated, so a node with an effect or a high cost carries the
/// condition under which it is `live`. That is the same for all the columns of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// Its bits.
    Constant(u32),
    /// A scalar parameter.
    Scalar(usize),
    /// The number of the column.
    Column,
    /// The count of columns.
    Width,
    /// The count of elements in a row of an array.
    Length(usize),
    /// The count of a table's rows.
    Rows(usize),
    /// The row's integer in an array of [`Role::Index`].
    Index(usize),
    /// `index` if the table has such a row. Otherwise -1, and if it is live it sets [`crate::backend::BAD_INDEX`].
    Pick {
        array: usize,
        index: Id,
        live: Option<Id>,
    },
    /// A part of the column. `row` is the [`Node::Pick`] of a table, whose row -1 holds zeros.
    Read {
        array: usize,
        row: Option<Id>,
        part: usize,
    },
    /// An element at a computed place in the row, or zero if that is outside it.
    Gather {
        array: usize,
        row: Option<Id>,
        column: Id,
    },
    Apply(Op, &'static [Id]),
    /// The sum of products over the columns, in an order that follows from the device and the width alone.
    /// It has any value where it is not live.
    Sum {
        factors: [Id; 2],
        live: Option<Id>,
    },
    /// The largest over the columns, apart from NaNs, or minus infinity.
    Maximum {
        value: Id,
        live: Option<Id>,
    },
    /// The turn of a loop. The bounds are the same for the whole call.
    Counter {
        start: Id,
        end: Id,
    },
    /// A variable of a loop: `initial` in the first turn, and then the `next` of the turn before. That comes later
    /// in the list, and is no other such variable.
    Carried {
        counter: Id,
        initial: Id,
        next: Id,
    },
    /// A copy of a loop's variable, within a turn or after the last.
    Snapshot(Id),
}

impl Node {
    /// The values that it is made from.
    pub fn operands(self) -> Vec<Id> {
        match self {
            Self::Constant(_) | Self::Scalar(_) | Self::Column | Self::Width => Vec::new(),
            Self::Length(_) | Self::Rows(_) | Self::Index(_) => Vec::new(),
            Self::Pick { index: first, live: second, .. }
            | Self::Gather { column: first, row: second, .. }
            | Self::Maximum { value: first, live: second } => [first].into_iter().chain(second).collect(),
            Self::Read { row, .. } => Vec::from_iter(row),
            Self::Apply(_, operands) => operands.to_vec(),
            Self::Sum { factors, live } => factors.into_iter().chain(live).collect(),
            Self::Counter { start, end } => vec![start, end],
            Self::Carried { counter, initial, next } => vec![counter, initial, next],
            Self::Snapshot(variable) => vec![variable],
        }
    }
}

/// The arithmetic that a back end implements. Each means what Rust's operator or method of that name does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Neg,
    Abs,
    Sqrt,
    /// To the nearest integer, and to the even one on a tie.
    Round,
    Exp,
    Ln,
    Ln1p,
    Tanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    MulAdd,
    Less,
    Equal,
    IntegerAdd,
    IntegerSub,
    IntegerMul,
    /// Division by zero gives zero.
    IntegerDiv,
    IntegerAnd,
    IntegerXor,
    IntegerLess,
    IntegerEqual,
    ToFloat,
    ToInteger,
    And,
    Or,
    Not,
    /// Of `no`, `yes` and a condition, which is the order of WGSL and MSL.
    Select,
}
