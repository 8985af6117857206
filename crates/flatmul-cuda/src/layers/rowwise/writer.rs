//! Writes a function's kernels in CUDA C++, over rows.cuh and arithmetic.cuh.
//!
//! Value 7 is the variable `v7`, or an array of four if it varies with the column. What a thread has loaded stays as
//! it is stored until an operation uses it. So no load waits for the one before, and held values take few registers.

use std::collections::BTreeSet;

use flatmul_core::rowwise::text::{self, Lines};
use flatmul_core::rowwise::{Elements, Function, Id, Kind, Node, Pass, Scope, Split, Step};

use super::Sharing;

/// The load of a thread's four columns of one row: one part of them, or both if they are pairs.
#[derive(Clone, Copy, PartialEq)]
struct Fetch {
    array: usize,
    row: Option<Id>,
    part: usize,
}

struct Writer<'a> {
    function: &'a Function,
    lines: Lines,
    /// Whether a team takes the row, so that each thread has a batch of fetches.
    in_teams: bool,
    /// Whether the output goes to the `ending` of rotating.cuh, and not to memory.
    has_ending: bool,
    /// The fetches that are made ahead of a pass's arithmetic: those of every array that is not a table.
    held: Vec<Fetch>,
    /// The fetches from tables that the pass has made so far.
    made: Vec<Fetch>,
}

pub fn kernels(function: &Function, name: &str) -> String {
    let mut writer = Writer::with_template(function, name, false);
    if writer.in_teams {
        writer.team_entries(name);
    } else {
        writer.entries(name, Sharing::Columns, ["THREADS, 1"; 2], |aligned| {
            format!(
                "for_each_four_columns(p, [&](u64 row, int column) {{ {name}<{aligned}>(p, row, column); }});"
            )
        });
    }
    writer.lines.text
}

/// The kernel `rotating`, over rotating.cuh too.
pub fn rotating(function: &Function) -> String {
    let Writer { mut lines, in_teams, .. } = Writer::with_template(function, "before_rotation", true);
    let call = if in_teams { "<true, 32>(p.call, row" } else { "<true>(p.call, row, column" };
    lines.add("KERNEL(rotating, Rotating, THREADS, 1) {");
    lines.add(format!(
        "rotate_output(p, [&](u64 row, int column, Ending& ending) {{ before_rotation{call}, ending); }});"
    ));
    lines.add("}");
    lines.text
}

pub(super) fn type_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Float => "float",
        Kind::Integer => "int",
        Kind::Bool => "bool",
    }
}

impl<'a> Writer<'a> {
    /// Writes the function as a template of this name, for kernels to call.
    fn with_template(function: &'a Function, name: &str, has_ending: bool) -> Self {
        let (passes, mut lines) = (function.passes(), Lines::default());
        lines.add(format!("\n// The function `{}`.", function.name));
        let in_teams = passes.len() > 1;
        let mut writer = Self { function, lines, in_teams, has_ending, held: Vec::new(), made: Vec::new() };
        writer.held = writer.fetches(passes.iter().flat_map(|pass| &pass.steps));
        match &passes[..] {
            [only] => writer.by_columns(name, only),
            _ => writer.by_teams(name, &passes),
        }
        writer
    }

    fn signature(&mut self, name: &str, place: &str) {
        let ending = if self.has_ending { ", Ending& ending" } else { "" };
        self.lines.add(format!("DEVICE void {name}(const Call& p, {place}{ending}) {{"));
    }

    fn by_columns(&mut self, name: &str, pass: &Pass) {
        self.lines.add("template <bool ALIGNED>");
        self.signature(name, "u64 row, int column");
        self.open_row();
        for fetch in self.held.clone() {
            self.declare_and_load(fetch);
        }
        pass.before.iter().for_each(|&id| self.value(id));
        self.columns(pass);
        self.lines.add("}");
    }

    fn by_teams(&mut self, name: &str, passes: &[Pass]) {
        self.lines.add("template <bool ALIGNED, int TEAM>");
        self.signature(name, "u64 row");
        self.lines.add("Team<TEAM> team;");
        self.open_row();
        // The first pass loads what it needs. All else goes out ahead of it, to arrive while it runs.
        let first = if passes[0].live.is_none() { self.fetches(&passes[0].steps) } else { Vec::new() };
        for fetch in self.held.clone() {
            self.lines.add(format!("{} {}[BATCH];", self.holder(fetch), Self::variable(fetch)));
            if !first.contains(&fetch) {
                self.load_batch(fetch, "team.first()");
            }
        }
        for (index, pass) in passes.iter().enumerate() {
            self.team_pass(pass, index == 0 && pass.live.is_none());
        }
        self.lines.add("}");
    }

    fn team_entries(&mut self, name: &str) {
        self.entries(name, Sharing::Warps, ["THREADS, 1"; 2], |aligned| {
            format!("for_each_index<THREADS>(p.rows * 32, [&](u64 index) {{ {name}<{aligned}, 32>(p, index / 32); }});")
        });
        // With two blocks on a multiprocessor a thread has 64 registers, which hold about two batches of vectors.
        let bounds =
            ["ROW_THREADS, 1", if self.held.len() <= 2 { "ROW_THREADS, 2" } else { "ROW_THREADS, 1" }];
        let arrays = BTreeSet::from_iter(self.held.iter().map(|fetch| fetch.array));
        let prefetches = String::from_iter(arrays.iter().map(|array| format!("prefetch_row(p, {array}); ")));
        self.entries(name, Sharing::Blocks, bounds, |aligned| {
            format!("{prefetches}{name}<{aligned}, ROW_THREADS>(p, block_index());")
        });
    }

    /// The two kernels that share out rows in one way. `bounds` are their threads and their blocks on a multiprocessor.
    fn entries(&mut self, name: &str, sharing: Sharing, bounds: [&str; 2], body: impl Fn(bool) -> String) {
        for (aligned, bounds) in [false, true].into_iter().zip(bounds) {
            self.lines.add(format!("KERNEL({}, Call, {bounds}) {{", sharing.entry(name, aligned)));
            self.lines.add("admit_next_launch();");
            self.lines.add(body(aligned));
            self.lines.add("}");
        }
    }

    fn team_pass(&mut self, pass: &Pass, loads_always: bool) {
        pass.before.iter().for_each(|&id| self.value(id));
        let is_sum = |id: Id| matches!(self.function.values[id].node, Node::Sum { .. });
        let reductions = Vec::from_iter(pass.reductions.iter().map(|&id| (id, is_sum(id))));
        for &(id, is_sum) in &reductions {
            self.lines.add(format!("float v{id} = {};", if is_sum { "0" } else { "minus_infinity()" }));
        }
        self.lines.add(pass.live.map_or("{".into(), |live| format!("if (v{live}) {{")));
        self.lines.add("ROLLED for (int first = team.first(); first < p.width; first += team.SPAN) {");
        self.lines.add(if loads_always { "{" } else { "if (team.reloads(p.width)) {" });
        for fetch in self.fetches(&pass.steps) {
            self.load_batch(fetch, "first");
        }
        self.lines.add("}");
        self.lines.add("UNROLL for (int b = 0; b < BATCH; b++) {");
        self.lines.add("const int column = first + b * team.STRIDE;");
        self.columns(pass);
        self.lines.add("}");
        self.lines.add("}");
        for (id, is_sum) in reductions {
            self.lines.add(format!("v{id} = team.{}(v{id});", if is_sum { "sum" } else { "maximum" }));
        }
        self.lines.add("}");
    }

    /// Finds the row in each array. That needs nothing from memory, so it is done while the launch before still runs.
    fn open_row(&mut self) {
        self.lines.add(format!("const Rows<{}> rows(p, row);", self.function.arrays.len()));
        self.lines.add("rows.wait();");
        if self.has_ending {
            self.lines.add("ending.start();");
        }
    }

    /// The work of a pass on the four columns from `column` on.
    fn columns(&mut self, pass: &Pass) {
        self.made.clear();
        pass.steps.iter().for_each(|step| self.step(step));
        for &id in &pass.reductions {
            let update = match self.function.values[id].node {
                Node::Sum { factors: [a, b], .. } => {
                    format!("fused({}, {}, v{id})", self.operand(a), self.operand(b))
                }
                Node::Maximum { value, .. } => format!("larger({}, v{id})", self.operand(value)),
                other => unreachable!("{other:?} is no reduction"),
            };
            self.lines
                .add(format!("EACH_COLUMN v{id} = has_column<ALIGNED>(p, column, i) ? {update} : v{id};"));
        }
        for (array, output) in self.function.outputs().filter(|_| pass.reductions.is_empty()) {
            let value = |&id: &Id| format!("[&](int i) {{ return {}; }}", self.operand(id));
            let values = Vec::from_iter(output.written.iter().map(value));
            if self.has_ending {
                self.lines.add(format!("ending.take({});", values[0]));
            } else if output.split == Some(Split::Pairs) {
                self.lines.add(format!(
                    "store_pairs<ALIGNED>({}, column, {});",
                    self.row(array, None),
                    values.join(", ")
                ));
            } else {
                for (part, value) in values.iter().enumerate() {
                    self.lines.add(format!(
                        "store_four<ALIGNED>({}, column, {value});",
                        self.part(Fetch { array, row: None, part })
                    ));
                }
            }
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
            "for (int v{counter} = v{}; v{counter} < v{}; v{counter}++) {{",
            bounds[0], bounds[1]
        ));
        body.iter().for_each(|&id| self.value(id));
        for &id in carried {
            self.lines.add(format!("EACH_COLUMN v{id}[i] = {};", self.operand(self.function.carried(id)[1])));
        }
        self.lines.add("}");
    }

    fn value(&mut self, id: Id) {
        let value = &self.function.values[id];
        let expression = match value.node {
            Node::Read { .. } => {
                if let Some(fetch) =
                    self.fetch(id).filter(|fetch| fetch.row.is_some() && !self.made.contains(fetch))
                {
                    self.made.push(fetch);
                    self.declare_and_load(fetch);
                }
                return;
            }
            Node::Constant(bits) => text::constant(value.kind, bits),
            Node::Scalar(index) => text::of_bits(value.kind, &format!("p.scalars[{index}]")),
            Node::Column => "column + i".into(),
            Node::Width => "p.width".into(),
            Node::Length(array) => format!("p.arrays[{array}].length"),
            Node::Rows(array) => format!("p.arrays[{array}].rows"),
            Node::Index(array) => format!("load_global<4>(rows.starts[{array}])"),
            Node::Pick { array, index, live } => {
                format!(
                    "pick(p, {array}, v{index}, {})",
                    live.map_or("true".into(), |live| format!("v{live}"))
                )
            }
            Node::Gather { array, row, column } => {
                format!("{}.at({})", self.row(array, row), self.operand(column))
            }
            Node::Apply(op, operands) => text::call(op, operands.iter().map(|&id| self.operand(id))),
            Node::Carried { initial: from, .. } | Node::Snapshot(from) => self.operand(from),
            Node::Sum { .. } | Node::Maximum { .. } | Node::Counter { .. } => {
                unreachable!("a pass or a loop makes {value:?}")
            }
        };
        let kind = type_of(value.kind);
        self.lines.add(match value.scope {
            Scope::Column => format!("{kind} v{id}[4]; EACH_COLUMN v{id}[i] = {expression};"),
            Scope::Call | Scope::Row => format!("const {kind} v{id} = {expression};"),
        });
    }

    /// A value in the thread's column `i`.
    fn operand(&self, id: Id) -> String {
        let value = &self.function.values[id];
        match (value.node, self.fetch(id)) {
            (Node::Read { array, part, .. }, Some(fetch)) => {
                let batch = if self.in_teams && fetch.row.is_none() { "[b]" } else { "" };
                let place = if self.is_in_pairs(array) { format!("2 * i + {part}") } else { "i".into() };
                format!("{}{batch}.get({}, {place})", Self::variable(fetch), self.dtype(array))
            }
            _ if value.scope == Scope::Column => format!("v{id}[i]"),
            _ => format!("v{id}"),
        }
    }

    fn is_in_pairs(&self, array: usize) -> bool {
        self.function.arrays[array].split == Some(Split::Pairs)
    }

    fn fetch(&self, id: Id) -> Option<Fetch> {
        let Node::Read { array, row, part } = self.function.values[id].node else { return None };
        Some(Fetch { array, row, part: if self.is_in_pairs(array) { 0 } else { part } })
    }

    /// Those of some steps that are from no table, each once. None is in a loop, since only a pick can vary with that.
    fn fetches<'s>(&self, steps: impl IntoIterator<Item = &'s Step>) -> Vec<Fetch> {
        let mut fetches = Vec::new();
        for step in steps {
            if let Step::Value(id) = *step
                && let Some(fetch) =
                    self.fetch(id).filter(|fetch| fetch.row.is_none() && !fetches.contains(fetch))
            {
                fetches.push(fetch);
            }
        }
        fetches
    }

    fn variable(Fetch { array, row, part }: Fetch) -> String {
        format!("a{array}_{part}{}", row.map_or(String::new(), |row| format!("_at{row}")))
    }

    fn holder(&self, fetch: Fetch) -> &'static str {
        if self.is_in_pairs(fetch.array) { "FourPairs<ALIGNED>" } else { "Four<ALIGNED>" }
    }

    fn declare_and_load(&mut self, fetch: Fetch) {
        self.lines.add(format!(
            "const {} {}({}, column);",
            self.holder(fetch),
            Self::variable(fetch),
            self.part(fetch)
        ));
    }

    fn load_batch(&mut self, fetch: Fetch, first: &str) {
        self.lines.add(format!("team.load({}, {}, {first});", Self::variable(fetch), self.part(fetch)));
    }

    /// An array's type: a constant, wherever the function allows only one.
    fn dtype(&self, array: usize) -> String {
        match self.function.arrays[array].elements {
            Elements::Planned => "TYPE".into(),
            Elements::F32 | Elements::Integers => "F32".into(),
            Elements::AnyFloat => format!("p.arrays[{array}].dtype"),
        }
    }

    fn row(&self, array: usize, pick: Option<Id>) -> String {
        format!(
            "rows.of(p, {array}, {}{})",
            self.dtype(array),
            pick.map_or(String::new(), |pick| format!(", v{pick}"))
        )
    }

    fn part(&self, Fetch { array, row, part }: Fetch) -> String {
        let whole = self.row(array, row);
        if self.function.arrays[array].split == Some(Split::Halves) {
            format!("{whole}.half({part})")
        } else {
            whole
        }
    }
}
