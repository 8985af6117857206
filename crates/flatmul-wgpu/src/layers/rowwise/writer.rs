//! Writes a function's program in WGSL, over rows.wgsl and arithmetic.wgsl.
//!
//! Value 7 is the variable `v7`. Array 2 is the binding `a2`, and the row starts at its element `start2`.

use flatmul_core::rowwise::text::{self, Lines};
use flatmul_core::rowwise::{Function, Id, Node, Pass, Role, Split, Step};

struct Writer<'a> {
    function: &'a Function,
    lines: Lines,
}

pub fn program(function: &Function) -> String {
    let (passes, mut writer) = (function.passes(), Writer { function, lines: Lines::default() });
    writer.lines.add(format!("\n// The function `{}`.", function.name));
    (0..function.arrays.len()).for_each(|array| writer.binding(array));
    let (in_teams, lines) = (passes.len() > 1, &mut writer.lines);
    lines.add("@compute @workgroup_size(THREADS)");
    lines.add("fn main(thread: Thread) {");
    lines.add(format!("let share = {}(thread);", if in_teams { "share_of_a_row" } else { "two_columns" }));
    lines.add("if share.row >= p.rows { return; }");
    lines.add("let position = position_of(share.row);");
    for array in 0..function.arrays.len() {
        lines.add(format!("let start{array} = a{array}_deep_row(position.outer, position.inner);"));
    }
    passes.iter().for_each(|pass| writer.pass(pass));
    writer.lines.add("}");
    writer.lines.text
}

impl Writer<'_> {
    fn binding(&mut self, array: usize) {
        let is_output = self.function.arrays[array].role == Role::Output;
        self.lines.add(format!("#{} a{array}", if is_output { "output" } else { "input" }));
        self.lines.add(format!("fn a{array}_at(start: u32, picked: i32, element: u32) -> f32 {{"));
        self.lines.add(format!("if picked < 0 || element >= p.extents[{array}].length {{ return 0.0; }}"));
        self.lines.add(format!(
            "return a{array}_load(start + u32(picked) * p.extents[{array}].row_stride + element * a{array}_step());"
        ));
        self.lines.add("}");
    }

    fn pass(&mut self, pass: &Pass) {
        let function = self.function;
        let outputs = Vec::from_iter(function.outputs().filter(|_| pass.reductions.is_empty()));
        pass.before.iter().chain(&pass.reductions).for_each(|&id| self.value(id));
        self.lines.add(pass.live.map_or("{".into(), |live| format!("if v{live} {{")));
        self.lines.add("for (var first = share.first; first < share.end; first += 2 * THREADS) {");
        self.lines.add("let count = min(2u, p.width - first);");
        for (array, output) in &outputs {
            (0..output.written.len())
                .for_each(|part| self.lines.add(format!("var out{array}_{part} = vec2(0.0);")));
        }
        self.lines.add("for (var i = 0u; i < count; i++) {");
        self.lines.add("let column = first + i;");
        pass.steps.iter().for_each(|step| self.step(step));
        for &id in &pass.reductions {
            self.lines.add(match function.values[id].node {
                Node::Sum { factors: [a, b], .. } => format!("v{id} = op_mul_add(v{a}, v{b}, v{id});"),
                Node::Maximum { value, .. } => format!("v{id} = op_max(v{id}, v{value});"),
                other => unreachable!("{other:?} is no reduction"),
            });
        }
        for (array, output) in &outputs {
            for (part, id) in output.written.iter().enumerate() {
                self.lines.add(format!("out{array}_{part}[i] = v{id};"));
            }
        }
        self.lines.add("}");
        outputs.iter().for_each(|&(array, _)| self.store(array));
        self.lines.add("}");
        for &id in &pass.reductions {
            let is_sum = matches!(function.values[id].node, Node::Sum { .. });
            self.lines
                .add(format!("v{id} = {}_of_row(thread, v{id});", if is_sum { "sum" } else { "maximum" }));
        }
        self.lines.add("}");
    }

    /// The element of an array's row that holds a part of a column.
    fn element(&self, array: usize, column: &str, part: usize) -> String {
        match (self.function.arrays[array].split, part) {
            (Some(Split::Pairs), _) => format!("2 * {column} + {part}"),
            (Some(Split::Halves), 1) => format!("p.width + {column}"),
            (Some(Split::Whole | Split::Halves) | None, _) => column.into(),
        }
    }

    fn store(&mut self, array: usize) {
        let store = |element: String, values: String, both: &str| {
            format!("a{array}_store_pair(start{array} + ({element}) * a{array}_step(), {values}, {both});")
        };
        let output = &self.function.arrays[array];
        if output.split == Some(Split::Pairs) {
            let line = store(
                self.element(array, "(first + i)", 0),
                format!("vec2(out{array}_0[i], out{array}_1[i])"),
                "true",
            );
            return self.lines.add(format!("for (var i = 0u; i < count; i++) {{ {line} }}"));
        }
        for part in 0..output.written.len() {
            self.lines.add(store(
                self.element(array, "first", part),
                format!("out{array}_{part}"),
                "count == 2",
            ));
        }
    }

    fn step(&mut self, step: &Step) {
        let (counter, carried, body) = match step {
            Step::Value(id) => return self.value(*id),
            Step::Loop { counter, carried, body } => (*counter, carried, body),
        };
        carried.iter().for_each(|&id| self.value(id));
        let bounds = self.function.values[counter].node.operands();
        self.lines.add(format!(
            "for (var v{counter} = v{}; v{counter} < v{}; v{counter}++) {{",
            bounds[0], bounds[1]
        ));
        body.iter().for_each(|&id| self.value(id));
        carried.iter().for_each(|&id| self.lines.add(format!("v{id} = v{};", self.function.carried(id)[1])));
        self.lines.add("}");
    }

    /// A reduction or a loop's variable gets the value that it starts from.
    fn value(&mut self, id: Id) {
        let value = &self.function.values[id];
        let read = |array, row: Option<Id>, element: String| {
            format!(
                "a{array}_at(start{array}, {}, {element})",
                row.map_or("0".into(), |row| format!("v{row}"))
            )
        };
        let expression = match value.node {
            Node::Constant(bits) => text::constant(value.kind, bits),
            Node::Scalar(index) => {
                text::of_bits(value.kind, &format!("p.scalars[{}][{}]", index / 4, index % 4))
            }
            Node::Column => "i32(column)".into(),
            Node::Width => "i32(p.width)".into(),
            Node::Length(array) => format!("i32(p.extents[{array}].length)"),
            Node::Rows(array) => format!("i32(p.extents[{array}].rows)"),
            Node::Index(array) => format!("integer_of(a{array}_word(start{array}))"),
            Node::Pick { array, index, live } => {
                let live = live.map_or("true".into(), |live| format!("v{live}"));
                format!("pick(p.extents[{array}].rows, v{index}, {live})")
            }
            Node::Read { array, row, part } => read(array, row, self.element(array, "column", part)),
            Node::Gather { array, row, column } => read(array, row, format!("bitcast<u32>(v{column})")),
            Node::Apply(op, operands) => text::call(op, operands.iter().map(|id| format!("v{id}"))),
            Node::Sum { .. } => "0.0".into(),
            Node::Maximum { .. } => "float_of(SIGN | INFINITY)".into(),
            Node::Counter { start: from, .. }
            | Node::Carried { initial: from, .. }
            | Node::Snapshot(from) => format!("v{from}"),
        };
        let varies = matches!(value.node, Node::Sum { .. } | Node::Maximum { .. } | Node::Carried { .. });
        self.lines.add(format!("{} v{id} = {expression};", if varies { "var" } else { "let" }));
    }
}
