//! The `tojson` of transformers, which is Python's `json.dumps`. Unlike Jinja's own it escapes nothing for HTML.

use anyhow::Result;

use super::collections::by_key;
use super::{Arguments, Budget, Kind, Value};
use crate::{MARKS, print};

struct Writer<'a> {
    is_ascii: bool,
    sorts_keys: bool,
    /// With an indent, each item has a line of its own.
    indent: Option<String>,
    comma: String,
    colon: String,
    budget: &'a Budget,
    text: String,
}

pub fn dump(value: &Value, arguments: Arguments, budget: &Budget) -> Result<String> {
    let [ascii, indent, separators, sort] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = match indent.given().map(Value::as_str) {
        Some(Some(text)) => Some(text.to_owned()),
        Some(None) => Some(budget.repeat(" ", indent.size_or(0)?)?),
        None => None,
    };
    let (comma, colon) = match separators.given() {
        Some(pair) => Value::list([pair.clone()]).iterate_pairs()?.remove(0),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let (comma, colon, text) = (comma.to_string(), colon.to_string(), String::new());
    let mut writer =
        Writer { is_ascii: ascii.is_true(), sorts_keys: sort.is_true(), indent, comma, colon, budget, text };
    writer.value(value, 0)?;
    Ok(writer.text)
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value {
        Value::None => "null".into(),
        Value::Bool(truth) => truth.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => print::float(*number).replace("nan", "NaN").replace("inf", "Infinity"),
        _ => return Err(value.is_not("something that JSON can hold")),
    })
}

impl Writer<'_> {
    fn write(&mut self, text: &str) -> Result<()> {
        self.budget.append(&mut self.text, text)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        match value {
            Value::Text(text) | Value::Markup(text) => self.string(text),
            Value::Sequence(Kind::List | Kind::Tuple | Kind::Group, items) => {
                self.container(["[", "]"], &items.all, depth, |writer, item| writer.value(item, depth + 1))
            }
            Value::Dict(pairs) => {
                let pairs =
                    if self.sorts_keys { by_key(&pairs.all, self.budget)? } else { pairs.all.clone() };
                self.container(["{", "}"], &pairs, depth, |writer, (key, value)| {
                    writer.string(&key.as_str().map_or_else(|| scalar(key), |key| Ok(key.to_owned()))?)?;
                    writer.budget.append(&mut writer.text, &writer.colon)?;
                    writer.value(value, depth + 1)
                })
            }
            _ => self.write(&scalar(value)?),
        }
    }

    fn container<T>(
        &mut self,
        [open, close]: [&str; 2],
        items: &[T],
        depth: usize,
        write: impl Fn(&mut Self, &T) -> Result<()>,
    ) -> Result<()> {
        self.write(open)?;
        for (index, item) in items.iter().enumerate() {
            self.budget.append(&mut self.text, if index > 0 { &self.comma } else { "" })?;
            self.start_line(depth + 1)?;
            write(self, item)?;
        }
        if !items.is_empty() {
            self.start_line(depth)?;
        }
        self.write(close)
    }

    fn start_line(&mut self, depth: usize) -> Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        self.write(&format!("\n{}", self.budget.repeat(indent, depth)?))
    }

    fn string(&mut self, text: &str) -> Result<()> {
        let mut quoted = String::new();
        for character in serde_json::to_string(text)?.chars() {
            if self.is_ascii && character > '~' && !MARKS.contains(&character) {
                quoted
                    .extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                quoted.push(character);
            }
        }
        self.write(&quoted)
    }
}
