//! From a function to its routine.
//!
//! A value is computed when it is first wanted, so it is often still in the accumulator when it is used. It gets a
//! register only if something wants it later.

use flatmul_core::rowwise::{Elements, Function, Id, MAX_ARRAYS, Node, Op, Pass, Scope, Split, Step};

use super::routine::{
    Access, Body, Call, Instruction, Operation, Pick, Place, Reduction, Register, Routine, RowInstruction,
    Stage,
};

pub fn compile(function: &'static Function) -> Routine {
    let (constants, setup, stages) = (vec![0; function.values.len()], Vec::new(), Vec::new());
    let mut routine = Routine { function, constants, setup, stages, registers: 0, reductions: 0 };
    for pass in &function.passes() {
        let (mut before, mut reductions) = (Vec::new(), Vec::new());
        for &id in &pass.before {
            let value = &function.values[id];
            if let Node::Constant(bits) = value.node {
                routine.constants[id] = bits;
                continue;
            }
            let list = if value.scope == Scope::Call { &mut routine.setup } else { &mut before };
            match (in_lanes(function, id), list.last_mut()) {
                (RowInstruction::Apply(next), Some(RowInstruction::Apply(run))) => run.push(next[0]),
                (instruction, _) => list.push(instruction),
            }
        }
        for &id in &pass.reductions {
            reductions.push(Reduction { id, is_sum: matches!(function.values[id].node, Node::Sum { .. }) });
        }
        let (direct, staged) = (Builder::body(function, pass, true), Builder::body(function, pass, false));
        routine.registers = routine.registers.max(direct.registers).max(staged.registers);
        routine.reductions = routine.reductions.max(reductions.len());
        routine.stages.push(Stage { before, live: pass.live, direct, staged, reductions });
    }
    routine
}

fn operation(op: Op, from: &[usize], to: usize) -> Operation {
    Operation { op, from: std::array::from_fn(|i| from[i.min(from.len() - 1)] as u16), to: to as u16 }
}

/// A [`Node::Pick`] has no lanes of its own: whatever reads the table compares the index with its length.
fn pick(function: &Function, array: usize, row: Option<Id>) -> Pick {
    let index = |id: Id| match function.values[id].node {
        Node::Pick { index, .. } => index,
        _ => unreachable!("value {id} of {function:?} picks no row"),
    };
    Pick { array, row: row.map(index) }
}

/// The instruction for a value that does not vary with the column.
fn in_lanes(function: &Function, to: Id) -> RowInstruction {
    match function.values[to].node {
        Node::Apply(op, operands) => RowInstruction::Apply(vec![operation(op, operands, to)]),
        Node::Scalar(index) => RowInstruction::Scalar { index, to },
        Node::Width => RowInstruction::Width { to },
        Node::Length(array) => RowInstruction::Length { array, to },
        Node::Rows(array) => RowInstruction::Rows { array, to },
        Node::Index(array) => RowInstruction::Index { array, to },
        Node::Gather { array, row, column } => {
            RowInstruction::Gather { pick: pick(function, array, row), column, to }
        }
        Node::Pick { array, index, live } => RowInstruction::CheckIndex { array, index, live },
        _ => unreachable!("value {to} of {function:?} is not made in lanes"),
    }
}

enum Draft {
    Final(Instruction),
    /// Stores the accumulator in this value's register, if it turns out to have one.
    Keep(Id),
}

struct Builder {
    function: &'static Function,
    /// Whether this is [`Stage::direct`].
    direct: bool,
    spreads: Vec<Instruction>,
    drafts: Vec<Draft>,
    /// The value in the accumulator.
    held: Option<Id>,
    /// For each value, whether a register has it by now, or will if it is asked for.
    kept: Vec<bool>,
    registers: Vec<Option<Register>>,
    count: usize,
    /// The rows that have been parted into even and odd elements.
    unzipped: Vec<(Pick, [Register; 2])>,
    /// The row at which each table's bank points.
    chosen: [Option<Id>; MAX_ARRAYS],
}

impl Builder {
    fn body(function: &'static Function, pass: &Pass, direct: bool) -> Body {
        let mut builder = Self {
            function,
            direct,
            spreads: Vec::new(),
            drafts: Vec::new(),
            held: None,
            kept: vec![false; function.values.len()],
            registers: vec![None; function.values.len()],
            count: 0,
            unzipped: Vec::new(),
            chosen: [None; MAX_ARRAYS],
        };
        for step in &pass.steps {
            if let Step::Loop { counter, carried, body } = step {
                builder.repeat(*counter, carried, body);
            }
        }
        if pass.reductions.is_empty() {
            builder.stores()
        } else {
            builder.reductions(&pass.reductions)
        }
        let (spreads, mut instructions) = (builder.spreads.len(), builder.spreads);
        for draft in builder.drafts {
            match draft {
                Draft::Final(instruction) => instructions.push(instruction),
                Draft::Keep(id) => {
                    if let Some(register) = builder.registers[id] {
                        instructions.push(Instruction::Store(Place::new(Place::REGISTERS, register)));
                    }
                }
            }
        }
        Body { instructions, spreads, registers: builder.count }
    }

    fn push(&mut self, instruction: Instruction) {
        self.drafts.push(Draft::Final(instruction));
    }

    fn call(&mut self, call: Call) {
        self.push(Instruction::Call(Box::new(call)));
        self.held = None;
    }

    /// Operations in a row share a call.
    fn apply(&mut self, operation: Operation) {
        if let Some(Draft::Final(Instruction::Call(call))) = self.drafts.last_mut()
            && let Call::Apply(operations) = &mut **call
        {
            return operations.push(operation);
        }
        self.call(Call::Apply(vec![operation]));
    }

    /// Notes that the accumulator has this value.
    fn keep(&mut self, id: Id) {
        self.drafts.push(Draft::Keep(id));
        (self.held, self.kept[id]) = (Some(id), true);
    }

    fn fresh(&mut self) -> Register {
        self.count += 1;
        self.count - 1
    }

    fn register(&mut self, id: Id) -> Register {
        let register = self.registers[id].unwrap_or_else(|| self.fresh());
        *self.registers[id].insert(register)
    }

    fn is_in_lanes(&self, id: Id) -> bool {
        self.function.values[id].scope != Scope::Column
    }

    fn access(&self, array: usize, row: Option<Id>, part: usize) -> Access {
        let split = self.function.arrays[array].split.unwrap_or(Split::Whole);
        Access { pick: pick(self.function, array, row), split, part }
    }

    /// For a value that instructions take straight from an array, where it is.
    fn in_array(&self, id: Id) -> Option<Access> {
        let Node::Read { array, row, part } = self.function.values[id].node else { return None };
        let access = self.access(array, row, part);
        (self.direct && !self.kept[id] && access.split != Split::Pairs).then_some(access)
    }

    /// Whether the value's place is sure to have 32-bit elements.
    fn is_wide(&self, id: Id) -> bool {
        self.in_array(id)
            .is_none_or(|access| self.function.arrays[access.pick.array].elements == Elements::F32)
    }

    /// Makes sure that a value has a place.
    fn prepare(&mut self, id: Id) {
        if !self.kept[id] && !self.is_in_lanes(id) && self.in_array(id).is_none() {
            self.compute(id);
        }
    }

    /// The place of a prepared value, for the next instruction.
    fn place(&mut self, id: Id) -> Place {
        match self.in_array(id) {
            Some(access) => self.array_place(access),
            None if self.is_in_lanes(id) => Place::new(Place::LANES, id),
            None => Place::new(Place::REGISTERS, self.register(id)),
        }
    }

    fn array_place(&mut self, Access { pick: Pick { array, row }, part, .. }: Access) -> Place {
        if let Some(row) = row.filter(|&row| self.chosen[array].replace(row) != Some(row)) {
            self.push(Instruction::Choose { array: array as u8, row: row as u16 });
        }
        Place::new(Place::ARRAYS + array, part)
    }

    /// Brings a value into the accumulator.
    fn hold(&mut self, id: Id) {
        self.prepare(id);
        if self.held != Some(id) {
            let place = self.place(id);
            self.push(Instruction::Load(place));
            self.held = Some(id);
        }
    }

    /// Brings a value into a register.
    fn spill(&mut self, id: Id) -> Register {
        self.prepare(id);
        if self.is_in_lanes(id) && !self.function.values[id].looped {
            if self.registers[id].is_none() {
                let to = Place::new(Place::REGISTERS, self.register(id));
                self.spreads.push(Instruction::Load(Place::new(Place::LANES, id)));
                self.spreads.push(Instruction::Store(to));
            }
        } else if !self.kept[id] {
            self.hold(id);
            self.keep(id);
        }
        self.register(id)
    }

    fn compute(&mut self, id: Id) {
        match self.function.values[id].node {
            Node::Snapshot(variable) => {
                self.hold(variable);
                return self.keep(id);
            }
            Node::Apply(op, operands) => {
                if let Some(instruction) = self.on_accumulator(op, operands) {
                    self.push(instruction);
                    return self.keep(id);
                }
                let mut from = [0; 3];
                for (from, &operand) in from.iter_mut().zip(operands) {
                    *from = self.spill(operand);
                }
                let to = self.register(id);
                self.apply(operation(op, &from[..operands.len()], to));
            }
            Node::Read { array, row, part } => match self.access(array, row, part) {
                access @ Access { split: Split::Pairs, .. } => {
                    self.registers[id] = Some(self.unzip(access)[part])
                }
                access => {
                    let to = self.register(id);
                    self.call(Call::Load { access, to });
                }
            },
            Node::Gather { array, row, column } => {
                let (columns, to) = (self.spill(column), self.register(id));
                self.call(Call::Gather { pick: pick(self.function, array, row), columns, to });
            }
            Node::Column => {
                let to = self.register(id);
                self.call(Call::Column { to });
            }
            _ => unreachable!("value {id} of {:?} is not made for each column", self.function),
        }
        self.kept[id] = true;
    }

    /// If an instruction does `op` on the accumulator, readies its operands and returns it.
    fn on_accumulator(&mut self, op: Op, operands: &[Id]) -> Option<Instruction> {
        Some(match (op, operands) {
            (Op::Neg, &[a]) => {
                self.hold(a);
                Instruction::Neg
            }
            (Op::Add | Op::Mul, &[a, b]) => {
                self.prepare(a);
                self.prepare(b);
                let (a, b) = if self.held == Some(b) { (b, a) } else { (a, b) };
                self.hold(a);
                (if op == Op::Add { Instruction::Add } else { Instruction::Mul })(self.place(b))
            }
            (Op::Sub, &[a, b]) => {
                self.prepare(b);
                self.hold(a);
                Instruction::Sub(self.place(b))
            }
            (Op::MulAdd, &[a, b, c]) => {
                self.prepare(a);
                self.prepare(b);
                let (a, b) = if self.is_wide(b) { (a, b) } else { (b, a) };
                // A bank cannot point at two rows of its table.
                let picks = self.in_array(a).zip(self.in_array(b)).map(|(a, b)| (a.pick, b.pick));
                if !self.is_wide(b) || picks.is_some_and(|(a, b)| a.array == b.array && a != b) {
                    self.spill(b);
                }
                self.hold(c);
                Instruction::AddProduct(self.place(a), self.place(b))
            }
            (Op::Select, &[no, yes, condition]) if self.is_in_lanes(condition) => {
                self.prepare(no);
                if !self.is_wide(no) {
                    self.spill(no);
                }
                self.hold(yes);
                Instruction::Select { condition: self.place(condition), otherwise: self.place(no) }
            }
            _ => return None,
        })
    }

    /// The registers with the even and the odd elements of a row.
    fn unzip(&mut self, access: Access) -> [Register; 2] {
        if let Some(&(_, registers)) = self.unzipped.iter().find(|(pick, _)| *pick == access.pick) {
            return registers;
        }
        let registers = [self.fresh(), self.fresh()];
        for (part, &to) in registers.iter().enumerate() {
            let access = Access { part, ..access };
            if self.direct {
                let from = self.array_place(access);
                self.push(Instruction::Load(from));
                self.push(Instruction::Store(Place::new(Place::REGISTERS, to)));
            } else {
                self.call(Call::Load { access, to });
            }
        }
        self.call(Call::Unzip(registers));
        self.unzipped.push((access.pick, registers));
        registers
    }

    /// A loop. Its first variable goes from turn to turn in the accumulator.
    fn repeat(&mut self, counter: Id, carried: &[Id], body: &[Id]) {
        let values = self.function.values;
        for &id in carried.iter().chain(body) {
            for operand in values[id].node.operands() {
                if !values[operand].looped {
                    self.prepare(operand);
                }
            }
        }
        self.assign(carried, 0);
        let (kept, unzipped) = (self.kept.clone(), self.unzipped.len());
        let Node::Counter { start, end } = values[counter].node else {
            unreachable!("value {counter} of {:?} counts no loop", self.function)
        };
        self.push(Instruction::Loop { counter: counter as u16, bounds: [start as u16, end as u16] });
        self.chosen = [None; MAX_ARRAYS];
        self.keep(carried[0]);
        for &id in body {
            if self.is_in_lanes(id) {
                self.row_value(id, body);
            }
        }
        self.assign(carried, 1);
        self.push(Instruction::EndLoop { counter: counter as u16 });
        // There may have been no turn, so what the body computed is not at hand.
        (self.kept, self.chosen) = (kept, [None; MAX_ARRAYS]);
        self.unzipped.truncate(unzipped);
        self.keep(carried[0]);
    }

    /// Gives a loop's variables their initial values (0) or their next ones (1). The first is left in the accumulator.
    fn assign(&mut self, carried: &[Id], which: usize) {
        let function = self.function;
        for &variable in carried.iter().rev() {
            self.prepare(function.carried(variable)[which]);
        }
        for &variable in &carried[1..] {
            self.hold(function.carried(variable)[which]);
            self.keep(variable);
        }
        self.hold(function.carried(carried[0])[which]);
    }

    /// A value in the `body` of a loop that does not vary with the column.
    fn row_value(&mut self, id: Id, body: &[Id]) {
        let Function { values, arrays, .. } = self.function;
        let reads_it = |&other: &Id| matches!(values[other].node, Node::Read { row, .. } if row == Some(id));
        match values[id].node {
            // A bad index makes `Choose` fail, and the staged body then reports it.
            Node::Pick { .. } if self.direct && body.iter().any(reads_it) => (),
            Node::Gather { array, row: None, column } if arrays[array].elements == Elements::F32 => {
                self.push(Instruction::Element { array: array as u8, column: column as u16, to: id as u16 });
            }
            _ => self.call(Call::Row(in_lanes(self.function, id))),
        }
    }

    fn reductions(&mut self, reductions: &[Id]) {
        if let &[id] = reductions
            && let Node::Sum { factors: [a, b], .. } = self.function.values[id].node
            && self.direct
        {
            self.sum(a, b);
        }
        let mut calls = Vec::new();
        for (reduction, &id) in reductions.iter().enumerate() {
            calls.push(match self.function.values[id].node {
                Node::Sum { factors: [a, b], .. } => {
                    Call::Accumulate { factors: [self.spill(a), self.spill(b)], reduction }
                }
                Node::Maximum { value, .. } => Call::Maximize { from: self.spill(value), reduction },
                _ => unreachable!("value {id} of {:?} is no reduction", self.function),
            });
        }
        for call in calls {
            self.call(call);
        }
    }

    fn sum(&mut self, a: Id, b: Id) {
        self.prepare(b);
        if a != b && !self.is_wide(b) {
            self.spill(b);
        }
        self.hold(a);
        // Only the instructions after this one need the factor in a register.
        let keep = self.drafts.pop_if(|draft| matches!(*draft, Draft::Keep(id) if id == a));
        let factor = (a != b).then(|| self.place(b));
        self.push(Instruction::Sum { factor });
        self.drafts.extend(keep);
    }

    fn stores(&mut self) {
        // Every read comes before the first store. The last value is likely to be in the accumulator, so it goes first.
        let outputs = Vec::from_iter(self.function.outputs());
        for (_, output) in &outputs {
            for &id in output.written {
                self.prepare(id);
                if self.in_array(id).is_some() {
                    self.hold(id);
                    self.keep(id);
                }
            }
        }
        for &(array, output) in outputs.iter().rev() {
            let mut zipped = None;
            if let (Some(Split::Pairs), &[a, b]) = (output.split, output.written) {
                let (from, to) = ([self.spill(a), self.spill(b)], [self.fresh(), self.fresh()]);
                self.call(Call::Zip { from, to });
                zipped = Some(to);
            }
            for (part, &id) in output.written.iter().enumerate().rev() {
                let access = self.access(array, None, part);
                if !self.direct {
                    let from = zipped.map_or_else(|| self.spill(id), |zipped| zipped[part]);
                    self.call(Call::Store { access, from });
                    continue;
                }
                match zipped {
                    Some(zipped) => self.push(Instruction::Load(Place::new(Place::REGISTERS, zipped[part]))),
                    None => self.hold(id),
                }
                self.push(Instruction::Store(Place::new(Place::ARRAYS + array, part)));
            }
        }
    }
}
