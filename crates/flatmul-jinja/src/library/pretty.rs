//! The filter `pprint`, which is Python's `pprint.pformat`.

use anyhow::Result;

use super::collections::by_key;
use super::{Budget, Kind, Value, strings};
use crate::print::repr;
use crate::value::is_space;

const WIDTH: usize = 80;

pub fn print(value: &Value, budget: &Budget) -> Result<String> {
    lay_out(&with_sorted_keys(value, budget)?, 0, 0, budget)
}

fn with_sorted_keys(value: &Value, budget: &Budget) -> Result<Value> {
    match value {
        Value::Sequence(kind, items) => {
            let items = items.all.iter().map(|item| with_sorted_keys(item, budget));
            Ok(Value::sequence(*kind, items.collect::<Result<Vec<_>>>()?))
        }
        Value::Dict(pairs) => {
            let pairs = by_key(&pairs.all, budget)?.into_iter();
            let pairs = pairs.map(|(key, value)| Ok((key, with_sorted_keys(&value, budget)?)));
            Value::dict(pairs.collect::<Result<_>>()?, budget)
        }
        _ => Ok(value.clone()),
    }
}

fn width(text: &str) -> usize {
    text.chars().count()
}

/// The value starts at `column`, and `after` characters follow it. If it does not fit, each of its parts gets a line.
fn lay_out(value: &Value, column: usize, after: usize, budget: &Budget) -> Result<String> {
    let flat = repr(value);
    budget.spend(flat.len())?;
    let (open, close, parts): (_, _, Vec<_>) = match value {
        _ if column + width(&flat) + after <= WIDTH => return Ok(flat),
        Value::Text(text) if !text.is_empty() => return string(text, column, after, budget),
        Value::Dict(pairs) => {
            ("{", "}", pairs.all.iter().map(|(key, value)| (repr(key) + ": ", value)).collect())
        }
        Value::Sequence(kind @ (Kind::List | Kind::Tuple), items) => {
            let [open, close] = match (kind, items.all.len()) {
                (Kind::List, _) => ["[", "]"],
                (_, 1) => ["(", ",)"],
                _ => ["(", ")"],
            };
            (open, close, items.all.iter().map(|item| (String::new(), item)).collect())
        }
        _ => return Ok(flat),
    };
    let lines = parts.iter().enumerate().map(|(index, (label, part))| {
        let after = if index + 1 == parts.len() { after + close.len() } else { 1 };
        Ok(label.clone() + &lay_out(part, column + 1 + width(label), after, budget)?)
    });
    let lines = lines.collect::<Result<Vec<_>>>()?;
    Ok([open, &budget.join(lines, &format!(",\n{}", " ".repeat(column + 1)))?, close].concat())
}

/// A string is cut after line ends and spaces, into literals that Python would join again.
fn string(text: &str, column: usize, after: usize, budget: &Budget) -> Result<String> {
    // On its own it needs brackets.
    let brackets = usize::from(column == 0);
    let (column, after) = (column + brackets, after + brackets);
    let (mut literals, mut read) = (Vec::new(), 0);
    for line in strings::lines(text, true) {
        let starts = line.char_indices().zip(line.chars().skip(1));
        let ends = starts.filter(|&((_, this), next)| is_space(this) && !is_space(next));
        let (mut start, mut fitting) = (0, 0);
        for end in ends.map(|((place, space), _)| place + space.len_utf8()).chain([line.len()]) {
            let reserved = column + if read + end == text.len() { after } else { 0 };
            if fitting > start && reserved + width(&repr(&line[start..end].into())) > WIDTH {
                literals.push(repr(&line[start..fitting].into()));
                start = fitting;
            }
            fitting = end;
        }
        literals.push(repr(&line[start..].into()));
        read += line.len();
    }
    let joined = budget.join(&literals, &format!("\n{}", " ".repeat(column)))?;
    Ok(if brackets == 1 && literals.len() > 1 { format!("({joined})") } else { joined })
}
