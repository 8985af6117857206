//! wgpu has Metal compile with fast math. The compiler may then regroup any chain of float operators, and drop whatever
//! it can prove to be infinite or NaN. These tests follow the values through each program, and find neither.

use std::collections::{BTreeSet, HashMap, HashSet};

use flatmul_wgpu::{Class, Hardware, wgsl};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, BinaryOperator, Block, Expression, Function, Handle, Literal, Module, Statement};

use crate::Outcome;
use crate::metal::every_source;

/// Something that holds a value. Each number but a global variable's is first that of a function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Expression(usize, Handle<Expression>),
    Local(usize, usize),
    Argument(usize, usize),
    Result(usize),
    Global(usize),
}

/// Where each value may go without being changed: through variables, calls, vectors and `select`.
#[derive(Default)]
struct Flow(HashMap<Node, Vec<Node>>);

impl Flow {
    fn link(&mut self, from: Node, to: Node) {
        self.0.entry(from).or_default().push(to);
    }

    fn add_expression(&mut self, own: usize, handle: Handle<Expression>, expression: &Expression) {
        let node = |handle: &Handle<Expression>| Node::Expression(own, *handle);
        let origins = match expression {
            Expression::Compose { components, .. } => components.iter().map(node).collect(),
            Expression::Select { accept, reject, .. } => vec![node(accept), node(reject)],
            Expression::Access { base: inner, .. }
            | Expression::AccessIndex { base: inner, .. }
            | Expression::Splat { value: inner, .. }
            | Expression::Swizzle { vector: inner, .. }
            | Expression::Load { pointer: inner }
            | Expression::Unary { expr: inner, .. } => vec![node(inner)],
            Expression::FunctionArgument(index) => vec![Node::Argument(own, *index as usize)],
            Expression::LocalVariable(variable) => vec![Node::Local(own, variable.index())],
            Expression::GlobalVariable(variable) => vec![Node::Global(variable.index())],
            Expression::CallResult(function) => vec![Node::Result(function.index())],
            _ => Vec::new(),
        };
        origins.into_iter().for_each(|origin| self.link(origin, node(&handle)));
    }

    fn add_block(&mut self, module: &Module, (own, function): (usize, &Function), block: &Block) {
        let node = |handle: &Handle<Expression>| Node::Expression(own, *handle);
        for statement in block {
            let mut inner = Vec::new();
            match statement {
                Statement::Block(block) => inner.push(block),
                Statement::If { accept, reject, .. } => inner.extend([accept, reject]),
                Statement::Loop { body, continuing, .. } => inner.extend([body, continuing]),
                Statement::Switch { cases, .. } => inner.extend(cases.iter().map(|case| &case.body)),
                Statement::Return { value: Some(value) } => self.link(node(value), Node::Result(own)),
                Statement::Call { function, arguments, .. } => {
                    for (index, argument) in arguments.iter().enumerate() {
                        self.link(node(argument), Node::Argument(function.index(), index));
                    }
                }
                Statement::Store { pointer, value } => {
                    if let Some(variable) = variable_of(module, (own, function), *pointer) {
                        self.link(node(value), variable);
                    }
                }
                _ => {}
            }
            inner.into_iter().for_each(|block| self.add_block(module, (own, function), block));
        }
    }

    fn reach(&self, mut open: Vec<Node>) -> HashSet<Node> {
        let mut reached = HashSet::new();
        while let Some(node) = open.pop() {
            if reached.insert(node) {
                open.extend(self.0.get(&node).into_iter().flatten());
            }
        }
        reached
    }
}

/// The variable that a pointer leads into, if it is the thread's own. A compiler does not see through shared memory.
fn variable_of(module: &Module, own: (usize, &Function), pointer: Handle<Expression>) -> Option<Node> {
    match own.1.expressions[pointer] {
        Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => {
            variable_of(module, own, base)
        }
        Expression::LocalVariable(variable) => Some(Node::Local(own.0, variable.index())),
        Expression::GlobalVariable(variable) => (module.global_variables[variable].space
            == AddressSpace::Private)
            .then_some(Node::Global(variable.index())),
        _ => None,
    }
}

/// Whether this is a constant with the bits of an infinity or a NaN.
fn is_special(module: &Module, expression: &Expression) -> bool {
    match *expression {
        Expression::Literal(Literal::U32(bits)) => !f32::from_bits(bits).is_finite(),
        Expression::Constant(own) => {
            is_special(module, &module.global_expressions[module.constants[own].init])
        }
        _ => false,
    }
}

/// The text of each float operator that takes another's result, and of each constant that becomes an infinity or a NaN.
fn hazards(text: &str) -> [BTreeSet<String>; 2] {
    use BinaryOperator::{Add, Divide, Multiply, Subtract};
    let module = naga::front::wgsl::parse_str(text).unwrap();
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let functions = functions.chain([(&module.entry_points[0].function, info.get_entry_point(0))]);

    let (mut flow, mut operators, mut specials, mut casts) =
        (Flow::default(), vec![], vec![], HashSet::new());
    for (own, (function, info)) in functions.enumerate() {
        flow.add_block(&module, (own, function), &function.body);
        for (handle, expression) in function.expressions.iter() {
            flow.add_expression(own, handle, expression);
            let node = |handle| Node::Expression(own, handle);
            let scalar = info[handle].ty.inner_with(&module.types).scalar();
            let is_float = scalar.is_some_and(|scalar| scalar.kind == naga::ScalarKind::Float);
            let quote = || {
                let words = &text[function.expressions.get_span(handle).to_range().unwrap_or_default()];
                format!("`{words}` in {}", function.name.as_deref().unwrap_or_default())
            };
            match *expression {
                Expression::Binary { op: Add | Subtract | Multiply | Divide, left, right } if is_float => {
                    operators.push((node(handle), [node(left), node(right)], quote()));
                }
                Expression::Bitcast { expr, .. } if is_float => drop(casts.insert(node(expr))),
                _ if is_special(&module, expression) => specials.push((node(handle), quote())),
                _ => {}
            }
        }
    }
    let results = flow.reach(operators.iter().map(|operator| operator.0).collect());
    operators.retain(|(_, operands, _)| operands.iter().any(|operand| results.contains(operand)));
    specials.retain(|&(node, _)| !flow.reach(vec![node]).is_disjoint(&casts));
    [operators.into_iter().map(|own| own.2).collect(), specials.into_iter().map(|own| own.1).collect()]
}

pub fn chains_and_special_constants_are_found() -> Outcome {
    let text = "const NAN = 0x7FC00000u;
        var<private> size: f32;
        fn doubled(x: f32) -> f32 { return 2 * x; }
        fn float(bits: u32) -> f32 { return bitcast<f32>(bits); }
        @compute @workgroup_size(1) fn main() {
          size = doubled(float(NAN));
          let chained = vec2(size).y / 3;
          let fenced = sqrt(size) + 1;
        }";
    let [chains, specials] = hazards(text).map(Vec::from_iter);
    assert!(chains.len() == 1 && chains[0].contains("/ 3"), "{chains:?}");
    assert_eq!(specials, ["`NAN` in main"]);
    Ok(())
}

/// `times`, `plus` and `pinned` in numbers.wgsl break a chain, and `opaque` hides a constant.
pub fn no_program_leaves_the_compiler_a_choice() -> Outcome {
    // For a software adapter the loops stay rolled up, so there is far less text with the same operators.
    let apple = Hardware { class: Class::Software, ..Hardware::apple() };
    for source in every_source(&apple) {
        let [chains, specials] = hazards(&wgsl(&source));
        assert!(chains.is_empty(), "these may be regrouped: {chains:#?}");
        assert!(specials.is_empty(), "these may be dropped: {specials:#?}");
    }
    Ok(())
}
