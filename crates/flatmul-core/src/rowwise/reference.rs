//! A function in plain f64, one column at a time. Integers and truth values are held as f64 too, which is exact.

use super::{Function, FunctionOperands, Geometry, Id, Kind, MAX_AXES, Node, Op, Split, Step};
use crate::{DType, Layout, Result};

pub struct Evaluation {
    /// For each output, its elements in row-major order, before they are rounded.
    pub outputs: Vec<Vec<f64>>,
    /// Whether a table was asked for a row that it lacks.
    pub bad_index: bool,
}

impl Function {
    /// `bytes` has each array's elements in row-major order. Of the operands, no address or stride is used.
    pub fn evaluate(&self, operands: &FunctionOperands, bytes: &[&[u8]]) -> Result<Evaluation> {
        let (mut packed, mut elements) = (*operands, Vec::<Vec<f64>>::new());
        for (operand, bytes) in packed.arrays.iter_mut().flatten().zip(bytes) {
            operand.layout = Layout::contiguous(operand.layout.shape())?;
            elements.push(match operand.dtype {
                DType::U32 | DType::I32 => {
                    bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word).into()).collect()
                }
                dtype => crate::dtype::to_floats(dtype, bytes).into_iter().map(f64::from).collect(),
            });
        }
        let geometry = packed.geometry(self)?;
        let mut outputs: Vec<Vec<f64>> = self.outputs().map(|(index, _)| elements[index].clone()).collect();
        let mut state = State {
            function: self,
            scalars: &operands.scalars,
            geometry: &geometry,
            elements: &elements,
            position: [0; MAX_AXES],
            column: 0,
            values: vec![0.0; self.values.len()],
            bad_index: false,
        };
        let passes = self.passes();
        for row in 0..if geometry.width == 0 { 0 } else { geometry.rows() } {
            state.position = geometry.position(row);
            for pass in &passes {
                pass.before.iter().chain(&pass.reductions).for_each(|&id| state.compute(id));
                for column in 0..geometry.width {
                    state.column = column;
                    pass.steps.iter().for_each(|step| state.take(step));
                    pass.reductions.iter().for_each(|&id| state.accumulate(id));
                    if pass.reductions.is_empty() {
                        state.store(&mut outputs);
                    }
                }
            }
        }
        Ok(Evaluation { outputs, bad_index: state.bad_index })
    }
}

struct State<'a> {
    function: &'a Function,
    scalars: &'a [u32],
    geometry: &'a Geometry,
    elements: &'a [Vec<f64>],
    position: [usize; MAX_AXES],
    column: usize,
    values: Vec<f64>,
    bad_index: bool,
}

impl State<'_> {
    fn take(&mut self, step: &Step) {
        let (counter, carried, body) = match step {
            Step::Value(id) => return self.compute(*id),
            Step::Loop { counter, carried, body } => (*counter, carried, body),
        };
        let bounds = self.function.values[counter].node.operands();
        carried.iter().for_each(|&id| self.compute(id));
        for turn in self.values[bounds[0]] as i32..self.values[bounds[1]] as i32 {
            self.values[counter] = turn.into();
            body.iter().for_each(|&id| self.compute(id));
            carried.iter().for_each(|&id| self.values[id] = self.values[self.function.carried(id)[1]]);
        }
    }

    /// The element of an array's row that holds a part of the column.
    fn own(&self, array: usize, part: usize) -> usize {
        self.function.arrays[array].split.unwrap_or(Split::Whole).element(
            self.column,
            part,
            self.geometry.width,
        )
    }

    fn read(&self, array: usize, row: Option<Id>, element: f64) -> f64 {
        let (placement, row) = (&self.geometry.arrays[array], row.map_or(0.0, |row| self.values[row]));
        if row < 0.0 || !(0.0..placement.length as f64).contains(&element) {
            return 0.0;
        }
        let within = row as usize * placement.row_stride + element as usize * placement.step;
        self.elements[array][placement.offset(&self.position) + within]
    }

    /// A reduction or a loop's variable gets the value that it starts from.
    fn compute(&mut self, id: Id) {
        let (value, values) = (&self.function.values[id], &self.values);
        let of_bits = |bits: u32| match value.kind {
            Kind::Float => f32::from_bits(bits).into(),
            Kind::Integer | Kind::Bool => bits.cast_signed().into(),
        };
        self.values[id] = match value.node {
            Node::Constant(bits) => of_bits(bits),
            Node::Scalar(index) => of_bits(self.scalars[index]),
            Node::Column => self.column as f64,
            Node::Width => self.geometry.width as f64,
            Node::Length(array) => self.geometry.arrays[array].length as f64,
            Node::Rows(array) => self.geometry.arrays[array].rows as f64,
            Node::Index(array) => self.read(array, None, 0.0),
            Node::Pick { array, index, live } => {
                let found = (0.0..self.geometry.arrays[array].rows as f64).contains(&values[index]);
                self.bad_index |= !found && live.is_none_or(|live| values[live] != 0.0);
                if found { values[index] } else { -1.0 }
            }
            Node::Read { array, row, part } => self.read(array, row, self.own(array, part) as f64),
            Node::Gather { array, row, column } => self.read(array, row, values[column]),
            Node::Apply(op, operands) => {
                apply(op, std::array::from_fn(|i| operands.get(i).map_or(0.0, |&operand| values[operand])))
            }
            Node::Sum { .. } => 0.0,
            Node::Maximum { .. } => f64::NEG_INFINITY,
            Node::Counter { start: from, .. }
            | Node::Carried { initial: from, .. }
            | Node::Snapshot(from) => values[from],
        };
    }

    fn accumulate(&mut self, id: Id) {
        let values = &mut self.values;
        match self.function.values[id].node {
            Node::Sum { factors: [a, b], .. } => values[id] += values[a] * values[b],
            Node::Maximum { value, .. } => values[id] = values[id].max(values[value]),
            other => unreachable!("{other:?} is no reduction"),
        }
    }

    fn store(&self, outputs: &mut [Vec<f64>]) {
        for ((index, array), output) in self.function.outputs().zip(outputs) {
            let start = self.geometry.arrays[index].offset(&self.position);
            for (part, &id) in array.written.iter().enumerate() {
                output[start + self.own(index, part)] = self.values[id];
            }
        }
    }
}

fn apply(op: Op, [a, b, c]: [f64; 3]) -> f64 {
    let (i, j) = (a as i32, b as i32);
    match op {
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Sqrt => a.sqrt(),
        Op::Round => a.round_ties_even(),
        Op::Exp => a.exp(),
        Op::Ln => a.ln(),
        Op::Ln1p => a.ln_1p(),
        Op::Tanh => a.tanh(),
        Op::Sigmoid => 1.0 / (1.0 + (-a).exp()),
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::MulAdd => a * b + c,
        Op::Less | Op::IntegerLess => (a < b).into(),
        Op::Equal | Op::IntegerEqual => (a == b).into(),
        Op::IntegerAdd => i.wrapping_add(j).into(),
        Op::IntegerSub => i.wrapping_sub(j).into(),
        Op::IntegerMul => i.wrapping_mul(j).into(),
        Op::IntegerDiv if j == 0 => 0.0,
        Op::IntegerDiv => i.wrapping_div(j).into(),
        Op::IntegerAnd | Op::And => (i & j).into(),
        Op::IntegerXor => (i ^ j).into(),
        Op::Or => (i | j).into(),
        Op::Not => (i == 0).into(),
        Op::ToFloat => a,
        Op::ToInteger => i.into(),
        Op::Select => [a, b][usize::from(c != 0.0)],
    }
}
