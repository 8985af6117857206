//! The filters that take or give numbers.

use anyhow::{Context, Result, bail};

use super::{Arguments, Value};
use crate::operator::OVERFLOW;

pub fn filter(name: &str, value: &Value, arguments: Arguments) -> Result<Value> {
    Ok(match (name, value.defined()?) {
        ("abs", Value::Float(number)) => Value::Float(number.abs()),
        ("abs", _) => Value::Int(value.int()?.checked_abs().context(OVERFLOW)?),
        ("float", _) => to_float(value).map_or(arguments.one("default")?.or(Value::Float(0.0)), Value::Float),
        ("int", _) => {
            let [default, base] = arguments.bind(["default", "base"])?;
            let base = base.int()?.unwrap_or(10);
            match (value.as_int().or_else(|| parse_int(value.as_str()?, base)), to_float(value)) {
                (Some(number), _) => Value::Int(number),
                (None, Some(number)) if number.is_finite() => Value::Int(truncate(number)?),
                _ => default.or(Value::Int(0)),
            }
        }
        ("round", _) => round(value, arguments)?,
        _ => {
            let bytes = to_float(value).ok_or_else(|| value.is_not("a number"))?;
            file_size(bytes, arguments.one("binary")?.is_true()).into()
        }
    })
}

pub fn truncate(number: f64) -> Result<i64> {
    i64::try_from(number as i128).ok().context(OVERFLOW)
}

/// Python allows spaces around a number, and an underscore between its digits.
fn bare(text: &str) -> Option<String> {
    let text = text.trim();
    text.split('_').all(|part| !part.is_empty()).then(|| text.replace('_', ""))
}

fn to_float(value: &Value) -> Option<f64> {
    value.as_float().or_else(|| bare(value.as_str()?)?.parse().ok())
}

/// A base of 0 follows the text's prefix.
fn parse_int(text: &str, base: i64) -> Option<i64> {
    let text = bare(text)?.to_ascii_lowercase();
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find_map(|(prefix, radix)| {
        Some((digits.strip_prefix(prefix).filter(|_| base == 0 || base == radix)?, radix))
    });
    let (digits, radix) = prefixed.unwrap_or((digits, if base == 0 { 10 } else { base }));
    let radix = u32::try_from(radix).ok().filter(|radix| (2..=36).contains(radix))?;
    i64::from_str_radix(&format!("{sign}{digits}"), radix).ok()
}

fn round(value: &Value, arguments: Arguments) -> Result<Value> {
    let [precision, method] = arguments.bind(["precision", "method"])?;
    let (number, places) = (value.float()?, precision.int()?.unwrap_or(0).clamp(-308, 308) as i32);
    let (scale, unit) = (10f64.powi(places), 10f64.powi(-places));
    let to_units = || (number / unit).round_ties_even() * unit;
    Ok(match (method.str()?.unwrap_or("common"), value.as_int()) {
        // Adding zero turns -0.0 into 0.0, as Python's way through an integer does.
        ("ceil", _) => Value::Float((number * scale).ceil() / scale + 0.0),
        ("floor", _) => Value::Float((number * scale).floor() / scale + 0.0),
        ("common", Some(whole)) => Value::Int(if places < 0 { truncate(to_units())? } else { whole }),
        ("common", None) if places < 0 => Value::Float(to_units()),
        // Printing rounds the exact value, which scaling would change.
        ("common", None) => Value::Float(format!("{number:.*}", places as usize).parse()?),
        (method, _) => bail!("the method `{method}` is none of `common`, `ceil` and `floor`"),
    })
}

fn file_size(bytes: f64, is_binary: bool) -> String {
    let base = if is_binary { 1024f64 } else { 1000.0 };
    match (1..=8).rev().find(|&power| bytes >= base.powi(power)) {
        None if bytes == 1.0 => "1 Byte".into(),
        None => format!("{} Bytes", bytes as i64),
        Some(power) => {
            let (letters, unit) = if is_binary { (b" KMGTPEZY", "iB") } else { (b" kMGTPEZY", "B") };
            format!("{:.1} {}{unit}", bytes / base.powi(power), char::from(letters[power as usize]))
        }
    }
}
