//! Values as text: Python's `str` and `repr`, and Jinja's escapes for HTML.

use std::fmt::{self, Display, Write};

use super::MARKS;
use super::library::is_printable;
use super::value::{Kind, Value};

/// Python's `str`.
impl Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Undefined(_) => Ok(()),
            Self::Text(text) | Self::Markup(text) => out.write_str(text),
            _ => out.write_str(&repr(self)),
        }
    }
}

pub fn repr(value: &Value) -> String {
    match value {
        Value::Undefined(_) => "Undefined".into(),
        Value::None => "None".into(),
        Value::Bool(truth) => if *truth { "True" } else { "False" }.into(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => float(*number),
        Value::Text(text) => quoted(text, is_printable),
        Value::Markup(text) => format!("Markup({})", quoted(text, is_printable)),
        Value::Sequence(kind, items) => {
            let inside = || Vec::from_iter(items.all.iter().map(repr)).join(", ");
            match kind {
                Kind::List => format!("[{}]", inside()),
                Kind::Tuple if items.all.len() == 1 => format!("({},)", inside()),
                Kind::Tuple | Kind::Group => format!("({})", inside()),
                Kind::Range([start, stop, 1]) => format!("range({start}, {stop})"),
                Kind::Range([start, stop, step]) => format!("range({start}, {stop}, {step})"),
                Kind::View(name) => format!("dict_{name}([{}])", inside()),
                Kind::Bytes => {
                    let bytes = items.all.iter().filter_map(Value::as_int).map(|byte| char::from(byte as u8));
                    format!("b{}", quoted(&String::from_iter(bytes), |byte| (' '..='~').contains(&byte)))
                }
            }
        }
        Value::Dict(pairs) => {
            let pairs = pairs.all.iter().map(|(key, value)| format!("{}: {}", repr(key), repr(value)));
            format!("{{{}}}", Vec::from_iter(pairs).join(", "))
        }
        Value::Macro(definition, _) => format!("<Macro '{}'>", definition.name),
        _ => format!("<{}>", value.describe()),
    }
}

/// The fewest digits that give the number back.
pub fn float(number: f64) -> String {
    match number.abs() {
        size if size.is_nan() => "nan".into(),
        0.0 | 1e-4..1e16 | f64::INFINITY => format!("{number:?}"),
        _ => with_signed_exponent(&format!("{number:e}")),
    }
}

/// Rust writes `1e5` where Python writes `1e+05`.
pub fn with_signed_exponent(number: &str) -> String {
    let (digits, exponent) = number.split_once('e').unwrap_or((number, "0"));
    format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
}

fn quoted(text: &str, is_plain: fn(char) -> bool) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut quoted = String::from(quote);
    for character in text.chars() {
        match character {
            '\\' | '\n' | '\r' | '\t' => quoted.extend(character.escape_default()),
            _ if character == quote => quoted.extend(['\\', quote]),
            _ if is_plain(character) || MARKS.contains(&character) => quoted.push(character),
            _ => quoted += &code_point(character),
        }
    }
    quoted.push(quote);
    quoted
}

fn code_point(character: char) -> String {
    match u32::from(character) {
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x10000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    }
}

/// Python's `ascii`.
pub fn ascii(value: &Value) -> String {
    let is_kept = |character: char| character.is_ascii() || MARKS.contains(&character);
    repr(value).chars().map(|next| if is_kept(next) { next.into() } else { code_point(next) }).collect()
}

/// The value as markup. What is markup already stays as it is.
pub fn escape(value: &Value) -> Value {
    if value.is_markup() {
        return value.clone();
    }
    let mut escaped = String::new();
    for character in value.to_string().chars() {
        let _ = match character {
            '&' => escaped.write_str("&amp;"),
            '<' => escaped.write_str("&lt;"),
            '>' => escaped.write_str("&gt;"),
            '"' | '\'' => write!(escaped, "&#{};", u32::from(character)),
            _ => escaped.write_char(character),
        };
    }
    Value::Markup(escaped.into())
}

/// The text that `value` has where it is put into `whole`, which escapes it if it is markup.
pub fn part_of(whole: &Value, value: &Value) -> String {
    if whole.is_markup() { escape(value).to_string() } else { value.to_string() }
}
