//! Jinja's tests, as in `a is string`.

use std::rc::Rc;

use anyhow::{Result, bail};

use super::{Arguments, Budget, Kind, Value, characters, filters};
use crate::operator::{binary, compare};

const TESTS: &str = "!= < <= == > >= boolean callable defined divisibleby eq equalto escaped even false filter float ge \
    greaterthan gt in integer iterable le lessthan lower lt mapping ne none number odd sameas sequence string test \
    true undefined upper";

pub fn test(budget: &Budget, name: &str, value: &Value, arguments: Arguments) -> Result<bool> {
    if let Some(answer) = test_type(name, value) {
        return Ok(answer);
    }
    budget.spend(value.size().saturating_add(arguments.size()))?;
    let is_among = |names: &str| names.split_whitespace().any(|name| value.as_str() == Some(name));
    let leaves = |divisor: &Value, rest| Ok(binary("%", value, divisor, budget)? == Value::Int(rest));
    let operator = match name {
        "odd" => return leaves(&Value::Int(2), 1),
        "even" => return leaves(&Value::Int(2), 0),
        "divisibleby" => return leaves(arguments.one("num")?.required()?, 0),
        "lower" | "upper" => {
            return Ok(characters::classify(&format!("is{name}"), &value.to_string()) == Some(true));
        }
        "filter" => return Ok(is_among(filters::FILTERS)),
        "test" => return Ok(is_among(TESTS)),
        "sameas" => return Ok(is_same(value, arguments.one("other")?.required()?)),
        "in" => return compare("in", value, arguments.one("seq")?.required()?),
        "==" | "eq" | "equalto" => "==",
        "!=" | "ne" => "!=",
        "<" | "lt" | "lessthan" => "<",
        "<=" | "le" => "<=",
        ">" | "gt" | "greaterthan" => ">",
        ">=" | "ge" => ">=",
        _ => bail!("there is no test `{name}`"),
    };
    compare(operator, value, arguments.one("other")?.required()?)
}

/// Jinja asks what a value can do, not what it is. So a dict is a sequence, and an undefined value is almost anything.
fn test_type(name: &str, value: &Value) -> Option<bool> {
    use Value::*;
    let has_length = matches!(value, Undefined(_) | Text(_) | Markup(_) | Sequence(..) | Dict(_));
    Some(match name {
        "defined" => !value.is_undefined(),
        "undefined" => value.is_undefined(),
        "none" => matches!(value, None),
        "boolean" => matches!(value, Bool(_)),
        "true" => matches!(value, Bool(true)),
        "false" => matches!(value, Bool(false)),
        "integer" => matches!(value, Int(_)),
        "float" => matches!(value, Float(_)),
        "number" => matches!(value, Bool(_) | Int(_) | Float(_)),
        "string" => matches!(value, Text(_) | Markup(_)),
        "escaped" => value.is_markup(),
        "mapping" => matches!(value, Dict(_)),
        "sequence" => has_length && !matches!(value, Sequence(Kind::View(_), _)),
        "iterable" => has_length || matches!(value, Generator(_) | Loop(_)),
        "callable" => {
            matches!(value, Undefined(_) | Macro(..) | Function(_) | Method(..) | Joiner(_) | Loop(_))
        }
        _ => return Option::None,
    })
}

/// Python's `is`.
fn is_same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Sequence(_, a), Value::Sequence(_, b)) => Rc::ptr_eq(a, b),
        (Value::Dict(a), Value::Dict(b)) => Rc::ptr_eq(a, b),
        _ => left.describe() == right.describe() && left == right,
    }
}
