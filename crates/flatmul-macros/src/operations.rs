//! Rust's operators and methods, in terms of the few operations that every back end implements.

use quote::quote;

use crate::graph::Kind::{self, Bool, Float, Integer};
use crate::graph::{Graph, Value};

pub fn negate(graph: &mut Graph, value: Value) -> Value {
    if value.kind == Float {
        return graph.apply("Neg", Float, &[value]);
    }
    let zero = graph.integer(0i32);
    graph.apply("IntegerSub", Integer, &[zero, value])
}

fn less(graph: &mut Graph, a: Value, b: Value) -> Value {
    graph.apply(if a.kind == Float { "Less" } else { "IntegerLess" }, Bool, &[a, b])
}

/// `a` and `b` are of one kind.
pub fn operator(graph: &mut Graph, symbol: &str, a: Value, b: Value) -> Option<Value> {
    let (operation, kind) = match (symbol, a.kind) {
        ("+", Float) => ("Add", Float),
        ("-", Float) => ("Sub", Float),
        ("*", Float) => ("Mul", Float),
        ("/", Float) => ("Div", Float),
        ("==", Float) => ("Equal", Bool),
        ("+", Integer) => ("IntegerAdd", Integer),
        ("-", Integer) => ("IntegerSub", Integer),
        ("*", Integer) => ("IntegerMul", Integer),
        ("/", Integer) => ("IntegerDiv", Integer),
        ("&", Integer) => ("IntegerAnd", Integer),
        ("^", Integer) => ("IntegerXor", Integer),
        ("==", Integer) => ("IntegerEqual", Bool),
        ("&", Bool) => ("And", Bool),
        ("|", Bool) => ("Or", Bool),
        ("<", Float | Integer) => return Some(less(graph, a, b)),
        (">", _) => return operator(graph, "<", b, a),
        (">=", _) => return operator(graph, "<=", b, a),
        ("<=", _) => {
            let either = [operator(graph, "<", a, b)?, operator(graph, "==", a, b)?];
            return Some(graph.apply("Or", Bool, &either));
        }
        ("!=", _) => return operator(graph, "==", a, b).map(|equal| graph.apply("Not", Bool, &[equal])),
        ("%", Integer) => {
            let quotient = graph.apply("IntegerDiv", Integer, &[a, b]);
            let multiple = graph.apply("IntegerMul", Integer, &[quotient, b]);
            return operator(graph, "-", a, multiple);
        }
        _ => return None,
    };
    Some(graph.apply(operation, kind, &[a, b]))
}

/// By repeated squaring.
pub fn power(graph: &mut Graph, base: Value, exponent: i16) -> Value {
    let (mut square, mut product, mut left) = (base, None, exponent.unsigned_abs());
    while left > 0 {
        if left % 2 == 1 {
            product = Some(product.map_or(square, |product| graph.apply("Mul", Float, &[product, square])));
        }
        left /= 2;
        if left > 0 {
            square = graph.apply("Mul", Float, &[square, square]);
        }
    }
    let product = product.unwrap_or_else(|| graph.float(quote!(1.0)));
    if exponent < 0 { reciprocal(graph, product) } else { product }
}

fn reciprocal(graph: &mut Graph, value: Value) -> Value {
    let one = graph.float(quote!(1.0));
    graph.apply("Div", Float, &[one, value])
}

fn floor(graph: &mut Graph, value: Value) -> Value {
    let (nearest, one) = (graph.apply("Round", Float, &[value]), graph.float(quote!(1.0)));
    let (too_high, lower) = (less(graph, value, nearest), graph.apply("Sub", Float, &[nearest, one]));
    graph.select(too_high, lower, nearest)
}

/// The receiver comes first among the `operands`, which are of one kind.
pub fn method(graph: &mut Graph, name: &str, operands: &[Value]) -> Option<Value> {
    let operation = match (name, operands[0].kind, operands) {
        ("abs", Float, [_]) => "Abs",
        ("sqrt", Float, [_]) => "Sqrt",
        ("exp", Float, [_]) => "Exp",
        ("ln", Float, [_]) => "Ln",
        ("ln_1p", Float, [_]) => "Ln1p",
        ("tanh", Float, [_]) => "Tanh",
        ("sigmoid", Float, [_]) => "Sigmoid",
        ("round_ties_even", Float, [_]) => "Round",
        ("min", Float, [_, _]) => "Min",
        ("max", Float, [_, _]) => "Max",
        ("mul_add", Float, [_, _, _]) => "MulAdd",
        ("recip", Float, &[x]) => return Some(reciprocal(graph, x)),
        ("floor", Float, &[x]) => return Some(floor(graph, x)),
        ("ceil", Float, &[x]) => {
            let negated = negate(graph, x);
            let lower = floor(graph, negated);
            return Some(negate(graph, lower));
        }
        ("is_nan", Float, &[x]) => return operator(graph, "!=", x, x),
        ("is_finite", Float, &[x]) => {
            let (size, infinity) = (graph.apply("Abs", Float, &[x]), graph.float(quote!(f32::INFINITY)));
            return Some(less(graph, size, infinity));
        }
        ("min" | "max", Integer, &[a, b]) => {
            let takes_b = if name == "min" { less(graph, b, a) } else { less(graph, a, b) };
            return Some(graph.select(takes_b, b, a));
        }
        ("clamp", Float | Integer, &[x, low, high]) => {
            let (below, above) = (less(graph, x, low), less(graph, high, x));
            let raised = graph.select(below, low, x);
            return Some(graph.select(above, high, raised));
        }
        _ => return None,
    };
    Some(graph.apply(operation, Float, operands))
}

pub fn no_such_method(name: &str, kind: Kind, arguments: usize) -> String {
    let known = match kind {
        Float => {
            "abs(), sqrt(), recip(), exp(), ln(), ln_1p(), tanh(), sigmoid(), floor(), ceil(), round_ties_even(), \
             is_nan(), is_finite(), powi(n), min(b), max(b), clamp(low, high) and mul_add(b, c); \
             over the row, sum(), mean(), maximum() and minimum(); and for an output, set_halves(a, b) and set_pairs(a, b)"
        }
        Integer => "min(b), max(b) and clamp(low, high)",
        Bool => "none",
    };
    format!(
        "in a kernel, `{}` has no method `{name}` with {arguments} arguments. It has {known}",
        kind.rust_name()
    )
}
