//! Python's operators.

use std::cmp::Ordering;
use std::rc::Rc;

use anyhow::{Context, Error, Result, anyhow, ensure};

use super::budget::Budget;
use super::library::printf;
use super::print::escape;
use super::value::{Kind, Value};

pub const OVERFLOW: &str = "an integer needs more than the limit of 64 bits";

/// The kind that a sequence has when it is compared, added or sliced.
fn plain(kind: Kind) -> Kind {
    match kind {
        Kind::Group => Kind::Tuple,
        _ => kind,
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Undefined(_), Self::Undefined(_)) | (Self::None, Self::None) => true,
            (Self::Text(a) | Self::Markup(a), Self::Text(b) | Self::Markup(b)) => a == b,
            (Self::Sequence(Kind::Range(_), a), Self::Sequence(Kind::Range(_), b)) => a.all == b.all,
            (Self::Sequence(kind, a), Self::Sequence(other, b)) => {
                plain(*kind) == plain(*other) && a.all == b.all
            }
            (Self::Dict(a), Self::Dict(b)) => {
                a.all.len() == b.all.len() && a.all.iter().all(|(key, value)| b.get(key) == Some(value))
            }
            (Self::Generator(a), Self::Generator(b)) | (Self::Cycler(a), Self::Cycler(b)) => Rc::ptr_eq(a, b),
            (Self::Namespace(a), Self::Namespace(b)) | (Self::Loop(a), Self::Loop(b)) => a == b,
            (Self::Macro(a, _), Self::Macro(b, _)) => Rc::ptr_eq(a, b),
            (Self::Function(a), Self::Function(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            _ => self.as_float().is_some_and(|number| other.as_float() == Some(number)),
        }
    }
}

fn mismatch(operator: &str, left: &Value, right: &Value) -> Error {
    let undefined = left.defined().and(right.defined()).err();
    undefined
        .unwrap_or_else(|| anyhow!("`{operator}` does not take {} and {}", left.describe(), right.describe()))
}

/// There is no order beside a NaN.
pub fn order(left: &Value, right: &Value) -> Result<Option<Ordering>> {
    Ok(match (left, right) {
        (Value::Text(a) | Value::Markup(a), Value::Text(b) | Value::Markup(b)) => Some(a.cmp(b)),
        (Value::Int(a), Value::Int(b)) => Some(a.cmp(b)),
        (Value::Sequence(kind, a), Value::Sequence(other, b)) if plain(*kind) == plain(*other) => {
            match a.all.iter().zip(&b.all).find(|(a, b)| a != b) {
                Some((a, b)) => order(a, b)?,
                None => Some(a.all.len().cmp(&b.all.len())),
            }
        }
        _ => {
            let (a, b) = left.as_float().zip(right.as_float()).ok_or_else(|| mismatch("<", left, right))?;
            a.partial_cmp(&b)
        }
    })
}

pub fn compare(operator: &str, left: &Value, right: &Value) -> Result<bool> {
    Ok(match operator {
        "==" => left == right,
        "!=" => left != right,
        "in" => contains(right, left)?,
        "not in" => !contains(right, left)?,
        _ => match order(left, right)? {
            Some(Ordering::Less) => operator.starts_with('<'),
            Some(Ordering::Equal) => operator.ends_with('='),
            Some(Ordering::Greater) => operator.starts_with('>'),
            None => false,
        },
    })
}

fn contains(whole: &Value, part: &Value) -> Result<bool> {
    if let Value::Generator(cursor) = whole {
        while let [item] = cursor.read(1)? {
            if item == part {
                return Ok(true);
            }
        }
    }
    Ok(match whole.as_str() {
        Some(text) => text.contains(part.str()?),
        None => whole.iterate()?.contains(part),
    })
}

pub fn unary(operator: &str, value: &Value) -> Result<Value> {
    Ok(match (operator, value) {
        ("not", _) => (!value.is_true()).into(),
        ("-", Value::Float(number)) => Value::Float(-number),
        ("-", _) => Value::Int(value.int()?.checked_neg().context(OVERFLOW)?),
        (_, Value::Float(_)) => value.clone(),
        _ => Value::Int(value.int()?),
    })
}

pub fn binary(operator: &str, left: &Value, right: &Value, budget: &Budget) -> Result<Value> {
    if let (Some(a), Some(b)) = (left.as_float(), right.as_float()) {
        ensure!(b != 0.0 || !matches!(operator, "/" | "//" | "%"), "it divides by zero");
        return Ok(match left.as_int().zip(right.as_int()) {
            Some((a, b)) if operator != "/" && (operator != "**" || b >= 0) => {
                Value::Int(integers(operator, a, b).context(OVERFLOW)?)
            }
            _ => Value::Float(floats(operator, a, b)),
        });
    }
    Ok(match (operator, left, right) {
        ("+", Value::Text(a), Value::Text(b)) => format!("{a}{b}").into(),
        ("+", Value::Text(_) | Value::Markup(_), Value::Text(_) | Value::Markup(_)) => {
            Value::Markup(format!("{}{}", escape(left), escape(right)).into())
        }
        ("+", Value::Sequence(kind, a), Value::Sequence(other, b)) if plain(*kind) == plain(*other) => {
            Value::sequence(plain(*kind), a.all.iter().chain(&b.all).cloned())
        }
        ("-", Value::Sequence(Kind::View(_), items), _) => {
            let removed = right.iterate()?;
            budget.spend(items.all.len().saturating_mul(right.size()))?;
            Value::list(items.all.iter().filter(|item| !removed.contains(item)).cloned())
        }
        ("*", Value::Int(_) | Value::Bool(_), _) => repeat(right, left, budget)?,
        ("*", ..) => repeat(left, right, budget)?,
        ("%", Value::Text(_) | Value::Markup(_), _) => printf(left, right, budget)?,
        _ => return Err(mismatch(operator, left, right)),
    })
}

/// Python's quotients are rounded down, so a remainder has the divisor's sign.
fn integers(operator: &str, a: i64, b: i64) -> Option<i64> {
    let is_rounded_up = |remainder: i64| remainder != 0 && (remainder < 0) != (b < 0);
    match operator {
        "+" => a.checked_add(b),
        "-" => a.checked_sub(b),
        "*" => a.checked_mul(b),
        "//" => Some(a.checked_div(b)? - i64::from(is_rounded_up(a % b))),
        "%" => {
            a.checked_rem(b).map(|remainder| if is_rounded_up(remainder) { remainder + b } else { remainder })
        }
        _ => a.checked_pow(b.try_into().ok()?),
    }
}

fn floats(operator: &str, a: f64, b: f64) -> f64 {
    let remainder = || match a % b {
        0.0 => 0f64.copysign(b),
        remainder if (remainder < 0.0) != (b < 0.0) => remainder + b,
        remainder => remainder,
    };
    match operator {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" => ((a - remainder()) / b).round(),
        "%" => remainder(),
        _ => a.powf(b),
    }
}

fn repeat(value: &Value, times: &Value, budget: &Budget) -> Result<Value> {
    let count = times.as_int().ok_or_else(|| mismatch("*", value, times))?.max(0) as usize;
    match value {
        Value::Text(text) | Value::Markup(text) => Ok(value.like(budget.repeat(text, count)?)),
        Value::Sequence(kind, items) => {
            budget.spend(value.size().saturating_mul(count))?;
            Ok(Value::sequence(plain(*kind), items.all.iter().cycle().take(count * items.all.len()).cloned()))
        }
        _ => Err(mismatch("*", value, times)),
    }
}

/// `value[key]`, if there is such an item. A negative index counts from the end.
pub fn item(value: &Value, key: &Value, budget: &Budget) -> Result<Option<Value>> {
    let place = |length: usize| {
        let index = key.as_int()?;
        usize::try_from(if index < 0 { index + length as i64 } else { index }).ok()
    };
    Ok(match value.defined()? {
        Value::Dict(pairs) => {
            budget.spend(pairs.all.len().saturating_mul(1 + key.size()))?;
            pairs.get(key).cloned()
        }
        Value::Sequence(Kind::View(_), _) => None,
        Value::Sequence(_, items) => place(items.all.len()).and_then(|place| items.all.get(place)).cloned(),
        Value::Text(text) | Value::Markup(text) => {
            budget.spend(text.len())?;
            let character = place(text.chars().count()).and_then(|place| text.chars().nth(place));
            character.map(|character| value.like(character.to_string()))
        }
        _ => None,
    })
}

/// `value[start:stop:step]`.
pub fn slice(value: &Value, bounds: &[Value]) -> Result<Value> {
    let bound = |index: usize| (bounds[index] != Value::None).then(|| bounds[index].int()).transpose();
    let (start, stop, step) = (bound(0)?, bound(1)?, bound(2)?.unwrap_or(1));
    ensure!(step != 0, "a slice has a step of zero");
    let places = |length: usize| {
        let (length, back) = (length as i64, i64::from(step < 0));
        let clamp = |index: i64| (if index < 0 { index + length } else { index }).clamp(-back, length - back);
        let (first, end) = if step < 0 { (length - 1, -1) } else { (0, length) };
        steps(start.map_or(first, clamp), stop.map_or(end, clamp), step).map(|place| place as usize)
    };
    match value {
        Value::Text(text) | Value::Markup(text) => {
            let characters = Vec::from_iter(text.chars());
            Ok(value.like(String::from_iter(places(characters.len()).map(|place| characters[place]))))
        }
        Value::Sequence(kind, items) => {
            let kind = if matches!(kind, Kind::Range(_)) { Kind::List } else { plain(*kind) };
            Ok(Value::sequence(kind, places(items.all.len()).map(|place| items.all[place].clone())))
        }
        _ => Err(value.is_not("a sequence")),
    }
}

/// The numbers of Python's `range`.
pub fn steps(start: i64, stop: i64, step: i64) -> impl Iterator<Item = i64> {
    std::iter::successors(Some(start), move |number| number.checked_add(step))
        .take_while(move |&number| if step < 0 { number > stop } else { number < stop })
}
