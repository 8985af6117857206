//! From a function to instructions.

use std::collections::HashMap;

use flatmul_core::rowwise::{Function, Id, Node, Op, Pass, Scope, Split, Step};

/// Where a value is kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slot {
    /// One vector, with a lane for each row. It has the value's own number.
    Lanes(Id),
    Register(usize),
}

/// One part of the columns of an array's row.
///
/// For [`Split::Pairs`], part 0 is the first vector of each two and part 1 the second, with the pairs still side by side.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub array: usize,
    /// The value that picks a table's row.
    pub row: Option<Id>,
    pub split: Split,
    pub part: usize,
}

#[derive(Debug)]
pub enum Instruction {
    /// Computes a value that is made from no register. Most are made from nothing.
    Source {
        id: Id,
        to: Slot,
    },
    /// Gives each row's lane to all the columns of that row.
    Spread {
        from: Id,
        to: Slot,
    },
    Copy {
        from: Slot,
        to: Slot,
    },
    Apply {
        op: Op,
        from: [Slot; 3],
        to: Slot,
    },
    Load {
        access: Access,
        to: Slot,
    },
    Store {
        access: Access,
        from: Slot,
    },
    Gather {
        array: usize,
        row: Option<Id>,
        columns: Slot,
        to: Slot,
    },
    /// Parts two vectors into their even and their odd lanes, and keeps one part.
    Unzip {
        from: [Slot; 2],
        part: usize,
        to: Slot,
    },
    Zip {
        from: [Slot; 2],
        to: [Slot; 2],
    },
    /// Adds the products to one vector of `sums` for each row.
    Accumulate {
        factors: [Slot; 2],
        sums: Slot,
    },
    Maximize {
        from: Slot,
        largest: Slot,
    },
    Loop {
        counter: Id,
        bounds: [Id; 2],
        body: Vec<Instruction>,
    },
}

pub struct Reduction {
    pub id: Id,
    pub is_sum: bool,
    /// One vector for each row.
    pub partial: Slot,
}

/// A [`Pass`].
#[derive(Default)]
pub struct Stage {
    pub before: Vec<Instruction>,
    pub live: Option<Id>,
    /// Once for a tile of rows, if the stage is live.
    pub spreads: Vec<Instruction>,
    /// For each piece of the rows.
    pub body: Vec<Instruction>,
    pub reductions: Vec<Reduction>,
}

pub struct Routine {
    pub function: &'static Function,
    /// The values that are the same for a whole call.
    pub setup: Vec<Instruction>,
    pub stages: Vec<Stage>,
    /// The most that a stage uses.
    pub registers: usize,
}

impl Routine {
    pub fn new(function: &'static Function) -> Self {
        let mut routine = Self { function, setup: Vec::new(), stages: Vec::new(), registers: 1 };
        for Pass { before, live, steps, reductions } in function.passes() {
            let stage = Stage { live, ..Stage::default() };
            let mut builder =
                Builder { function, stage, count: 0, registers: HashMap::new(), loaded: HashMap::new() };
            for id in before {
                let list = match function.values[id].scope {
                    Scope::Call => &mut routine.setup,
                    Scope::Row | Scope::Column => &mut builder.stage.before,
                };
                list.push(in_lanes(function, id));
            }
            steps.iter().for_each(|step| builder.step(step));
            reductions.iter().for_each(|&id| builder.reduction(id));
            if reductions.is_empty() {
                builder.stores();
            }
            routine.registers = routine.registers.max(builder.count);
            routine.stages.push(builder.stage);
        }
        routine
    }
}

fn three(slots: impl Iterator<Item = Slot>) -> [Slot; 3] {
    let slots = Vec::from_iter(slots);
    std::array::from_fn(|i| slots[i.min(slots.len() - 1)])
}

/// The instruction for a value that does not vary with the column.
fn in_lanes(function: &Function, id: Id) -> Instruction {
    let to = Slot::Lanes(id);
    match function.values[id].node {
        Node::Apply(op, operands) => {
            Instruction::Apply { op, from: three(operands.iter().copied().map(Slot::Lanes)), to }
        }
        Node::Gather { array, row, column } => {
            Instruction::Gather { array, row, columns: Slot::Lanes(column), to }
        }
        _ => Instruction::Source { id, to },
    }
}

struct Builder {
    function: &'static Function,
    stage: Stage,
    count: usize,
    registers: HashMap<Id, Slot>,
    /// The rows that have been loaded in pairs, by array and pick.
    loaded: HashMap<(usize, Option<Id>), [Slot; 2]>,
}

impl Builder {
    fn fresh(&mut self) -> Slot {
        self.count += 1;
        Slot::Register(self.count - 1)
    }

    /// The register that holds a value. One that is kept in lanes is spread on its first use.
    fn register(&mut self, id: Id) -> Slot {
        if let Some(&slot) = self.registers.get(&id) {
            return slot;
        }
        let (to, value) = (self.fresh(), &self.function.values[id]);
        self.registers.insert(id, to);
        if value.scope != Scope::Column {
            let list = if value.looped { &mut self.stage.body } else { &mut self.stage.spreads };
            list.push(Instruction::Spread { from: id, to });
        }
        to
    }

    fn step(&mut self, step: &Step) {
        let (counter, carried, body) = match step {
            Step::Value(id) => return self.value(*id),
            Step::Loop { counter, carried, body } => (*counter, carried, body),
        };
        carried.iter().for_each(|&id| self.copy(self.function.carried(id)[0], id));
        let outer = std::mem::take(&mut self.stage.body);
        body.iter().for_each(|&id| self.value(id));
        carried.iter().for_each(|&id| self.copy(self.function.carried(id)[1], id));
        let body = std::mem::replace(&mut self.stage.body, outer);
        let bounds = self.function.values[counter].node.operands();
        self.stage.body.push(Instruction::Loop { counter, bounds: [bounds[0], bounds[1]], body });
    }

    fn copy(&mut self, from: Id, to: Id) {
        let (from, to) = (self.register(from), self.register(to));
        self.stage.body.push(Instruction::Copy { from, to });
    }

    fn value(&mut self, id: Id) {
        let value = &self.function.values[id];
        if value.scope != Scope::Column {
            return self.stage.body.push(in_lanes(self.function, id));
        }
        let to = self.register(id);
        let instruction = match value.node {
            Node::Snapshot(variable) => return self.copy(variable, id),
            Node::Apply(op, operands) => {
                Instruction::Apply { op, from: three(operands.iter().map(|&id| self.register(id))), to }
            }
            Node::Gather { array, row, column } => {
                Instruction::Gather { array, row, columns: self.register(column), to }
            }
            Node::Read { array, row, part } => {
                match self.function.arrays[array].split.unwrap_or(Split::Whole) {
                    Split::Pairs => Instruction::Unzip { from: self.pairs(array, row), part, to },
                    split @ (Split::Whole | Split::Halves) => {
                        Instruction::Load { access: Access { array, row, split, part }, to }
                    }
                }
            }
            _ => Instruction::Source { id, to },
        };
        self.stage.body.push(instruction);
    }

    fn pairs(&mut self, array: usize, row: Option<Id>) -> [Slot; 2] {
        if let Some(&slots) = self.loaded.get(&(array, row)) {
            return slots;
        }
        let slots = [0, 1].map(|part| {
            let (access, to) = (Access { array, row, split: Split::Pairs, part }, self.fresh());
            self.stage.body.push(Instruction::Load { access, to });
            to
        });
        self.loaded.insert((array, row), slots);
        slots
    }

    fn reduction(&mut self, id: Id) {
        let partial = self.fresh();
        let instruction = match self.function.values[id].node {
            Node::Sum { factors, .. } => {
                Instruction::Accumulate { factors: factors.map(|id| self.register(id)), sums: partial }
            }
            Node::Maximum { value, .. } => {
                Instruction::Maximize { from: self.register(value), largest: partial }
            }
            other => unreachable!("{other:?} is no reduction"),
        };
        let is_sum = matches!(instruction, Instruction::Accumulate { .. });
        self.stage.reductions.push(Reduction { id, is_sum, partial });
        self.stage.body.push(instruction);
    }

    fn stores(&mut self) {
        for (array, output) in self.function.outputs() {
            let split = output.split.unwrap_or(Split::Whole);
            let mut parts = Vec::from_iter(output.written.iter().map(|&id| self.register(id)));
            if split == Split::Pairs {
                let to = [self.fresh(), self.fresh()];
                self.stage.body.push(Instruction::Zip { from: [parts[0], parts[1]], to });
                parts = to.into();
            }
            for (part, from) in parts.into_iter().enumerate() {
                self.stage
                    .body
                    .push(Instruction::Store { access: Access { array, row: None, split, part }, from });
            }
        }
    }
}
