//! A function as instructions.

use flatmul_core::rowwise::{Function, Id, Op, Split};

/// The number of a register.
pub type Register = usize;

/// Arithmetic from memory to memory, either all on registers or all on values in lanes.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub op: Op,
    /// Those that `op` does not take repeat the last that it does.
    pub from: [u16; 3],
    pub to: u16,
}

/// An array, and for a table the value that is the number of its row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    pub array: usize,
    pub row: Option<Id>,
}

/// One part of the columns of an array's row.
///
/// For [`Split::Pairs`], part 0 is the first vector of each two and part 1 the second, with the pairs still side by side.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub pick: Pick,
    pub split: Split,
    pub part: usize,
}

/// Computes values that do not vary with the column, and so are kept in lanes.
#[derive(Debug)]
pub enum RowInstruction {
    Apply(Vec<Operation>),
    Scalar { index: usize, to: Id },
    Width { to: Id },
    Length { array: usize, to: Id },
    Rows { array: usize, to: Id },
    Index { array: usize, to: Id },
    Gather { pick: Pick, column: Id, to: Id },
    CheckIndex { array: usize, index: Id, live: Option<Id> },
}

/// Where an instruction finds a block's vectors: register `index`, the lanes of value `index`, or part `index` of an array.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub bank: u8,
    pub index: u16,
}

impl Place {
    pub const REGISTERS: usize = 0;
    pub const LANES: usize = 1;
    /// The bank of array 0. The others follow.
    pub const ARRAYS: usize = 2;

    pub fn new(bank: usize, index: usize) -> Self {
        Self { bank: bank as u8, index: index as u16 }
    }
}

/// What is done for each block. Most instructions change the accumulator.
#[derive(Debug)]
pub enum Instruction {
    Load(Place),
    Store(Place),
    Add(Place),
    Sub(Place),
    Mul(Place),
    /// The second factor has 32-bit elements.
    AddProduct(Place, Place),
    Neg,
    /// Replaces the rows for which `condition`, in lanes, is false. `otherwise` has 32-bit elements.
    Select {
        condition: Place,
        otherwise: Place,
    },
    /// For a stage whose one reduction is a sum of the accumulator's products with `factor`, which has 32-bit elements, or
    /// else with itself. If the block is one row that fills the slots, this adds them and ends the body. For other blocks,
    /// a [`Call::Accumulate`] follows.
    Sum {
        factor: Option<Place>,
    },
    /// Points a table's bank at a row. It fails if the block's rows want different ones, or one that is missing.
    Choose {
        array: u8,
        row: u16,
    },
    /// [`RowInstruction::Gather`] from an f32 array that is no table, without losing the accumulator.
    Element {
        array: u8,
        column: u16,
        to: u16,
    },
    /// The instructions up to [`Self::EndLoop`] are its body.
    Loop {
        counter: u16,
        bounds: [u16; 2],
    },
    EndLoop {
        counter: u16,
    },
    /// It loses the accumulator.
    Call(Box<Call>),
}

/// Work on registers, as a loop over a block's vectors.
#[derive(Debug)]
pub enum Call {
    Apply(Vec<Operation>),
    /// For a value that varies with the turn of a loop.
    Row(RowInstruction),
    Column {
        to: Register,
    },
    Load {
        access: Access,
        to: Register,
    },
    Store {
        access: Access,
        from: Register,
    },
    Gather {
        pick: Pick,
        columns: Register,
        to: Register,
    },
    /// Parts each two vectors into their even and their odd lanes, in place.
    Unzip([Register; 2]),
    Zip {
        from: [Register; 2],
        to: [Register; 2],
    },
    /// Adds the products to the partial results of the stage's reduction with that number.
    Accumulate {
        factors: [Register; 2],
        reduction: usize,
    },
    Maximize {
        from: Register,
        reduction: usize,
    },
}

pub struct Body {
    pub instructions: Vec<Instruction>,
    /// How many of them, the first ones, only give values in lanes to registers.
    pub spreads: usize,
    pub registers: usize,
}

pub struct Reduction {
    pub id: Id,
    pub is_sum: bool,
}

/// A [`Pass`](flatmul_core::rowwise::Pass).
pub struct Stage {
    pub before: Vec<RowInstruction>,
    pub live: Option<Id>,
    /// Its instructions take their operands straight from the arrays, so it needs whole vectors without gaps. It has no
    /// effect before its last [`Instruction::Choose`].
    pub direct: Body,
    /// For any other block. It copies between the arrays and registers.
    pub staged: Body,
    pub reductions: Vec<Reduction>,
}

pub struct Routine {
    /// For each value, its bits if it is a constant.
    pub constants: Vec<u32>,
    /// The other values that are the same for a whole call.
    pub setup: Vec<RowInstruction>,
    pub stages: Vec<Stage>,
    /// The most that a stage has.
    pub registers: usize,
    pub reductions: usize,
    pub function: &'static Function,
}
