//! Python's two ways to fill a string in: `'%s' % a` and `'{}'.format(a)`.

use anyhow::{Context, Result, bail, ensure};

use super::characters::regex;
use super::{Budget, Kind, Renderer, Value, numbers, strings};
use crate::budget::STEP;
use crate::print::{self, part_of, with_signed_exponent};

/// No float has more digits after its point.
const MAX_PLACES: usize = 1100;

/// How one value is written, in the terms of `str.format`.
#[derive(Default)]
struct Field<'a> {
    fill: Option<&'a str>,
    align: Option<&'a str>,
    /// What stands before a number that is not negative.
    sign: &'a str,
    /// The flag `#`.
    is_alternate: bool,
    pads_with_zeros: bool,
    width: usize,
    separator: &'a str,
    precision: Option<usize>,
    kind: Option<char>,
}

/// `pattern % values`.
pub fn printf(pattern: &Value, values: &Value, budget: &Budget) -> Result<Value> {
    let all = if let Value::Sequence(Kind::Tuple, items) = values {
        &items.all
    } else {
        std::slice::from_ref(values)
    };
    let mut unused = all.iter();
    let (mut text, mut rest) = (String::new(), pattern.str()?);
    let fields = regex!(r"(?s)%(?:\(([^)]*)\))?([-+ #0]*)(\*|[0-9]*)(\.\*|\.[0-9]*)?[hlL]?(.)");
    while let Some(parts) = fields.captures(rest) {
        budget.spend(STEP)?;
        text += &rest[..parts.get_match().start()];
        rest = &rest[parts.get_match().end()..];
        let (flags, kind) = (&parts[2], &parts[5]);
        if kind == "%" {
            text.push('%');
            continue;
        }
        let mut next = || unused.next().context("the pattern has more fields than values");
        let mut number = |digits: &str| {
            anyhow::Ok(if digits == "*" { next()?.int()? } else { digits.parse().unwrap_or(0) })
        };
        let width = number(&parts[3])?;
        let precision = parts.get(4).map(|digits| number(&digits.as_str()[1..])).transpose()?;
        let value = match parts.get(1) {
            Some(key) => named(values.pairs()?, key.as_str())?,
            None => next()?,
        };
        let value = match (kind, value) {
            ("s" | "r" | "a", _) => part_of(pattern, &convert(value, kind)?).into(),
            ("c", Value::Int(code)) => strings::character_of(*code)?.into(),
            ("d" | "i" | "u", Value::Float(number)) => Value::Int(numbers::truncate(*number)?),
            _ => value.clone(),
        };
        let (is_left, is_text) = (flags.contains('-') || width < 0, value.as_str().is_some());
        let pads_with_zeros = flags.contains('0') && !is_left && !is_text;
        let field = Field {
            align: (!pads_with_zeros).then_some(if is_left { "<" } else { ">" }),
            sign: ["+", " "].into_iter().find(|sign| flags.contains(sign)).unwrap_or_default(),
            is_alternate: flags.contains('#'),
            pads_with_zeros,
            width: width.unsigned_abs() as usize,
            precision: precision.map(|precision| precision.max(0) as usize),
            kind: kind.replace(['i', 'u'], "d").replace(['r', 'a', 'c'], "s").pop(),
            ..Field::default()
        };
        budget.append(&mut text, &field.write(&value, budget)?)?;
    }
    ensure!(unused.len() == 0 || values.pairs().is_ok(), "the pattern has fewer fields than values");
    Ok(pattern.like(text + rest))
}

/// `pattern.format(*positional, **keywords)`.
pub fn braces(
    renderer: &mut Renderer,
    pattern: &Value,
    positional: &[Value],
    keywords: &[(Value, Value)],
) -> Result<String> {
    let (budget, mut counted) = (renderer.budget, 0..);
    let mut look_up = |path: &str| {
        let (first, steps) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
        let mut value = match if first.is_empty() { counted.next() } else { first.parse::<usize>().ok() } {
            Some(index) => positional.get(index).context("the pattern has more fields than values")?.clone(),
            None => named(keywords, first)?.clone(),
        };
        for step in regex!(r"\.([^.\[]*)|\[([^\]]*)\]").captures_iter(steps) {
            let (whole, [key]) = step.extract();
            value = match whole.starts_with('.') {
                true => renderer.attribute_or_item(&value, &key.into())?,
                false => renderer
                    .item_or_attribute(&value, &key.parse::<usize>().map_or(key.into(), Value::from))?,
            };
        }
        Ok(value)
    };
    fill(pattern, pattern.str()?, &mut look_up, budget)
}

/// A field's format may have fields of its own, one level deep.
fn fill(
    pattern: &Value,
    mut rest: &str,
    look_up: &mut dyn FnMut(&str) -> Result<Value>,
    budget: &Budget,
) -> Result<String> {
    let fields = regex!(r"\{\{|\}\}|\{([^{}!:]*)(?:!(.))?(?::((?:[^{}]|\{[^{}]*\})*))?\}");
    let mut text = String::new();
    while let Some(parts) = fields.captures(rest) {
        budget.spend(STEP)?;
        text += &rest[..parts.get_match().start()];
        rest = &rest[parts.get_match().end()..];
        let Some(path) = parts.get(1) else {
            text += &parts[0][1..];
            continue;
        };
        let value = look_up(path.as_str())?;
        let value = parts.get(2).map_or(Ok(value.clone()), |kind| convert(&value, kind.as_str()))?;
        let written = match fill(pattern, parts.get(3).map_or("", |format| format.as_str()), look_up, budget)?
        {
            format if format.is_empty() => value.to_string(),
            format => Field::parse(&format)?.write(&value, budget)?,
        };
        budget.append(&mut text, &part_of(pattern, &value.like(written)))?;
    }
    Ok(text + rest)
}

fn named<'a>(pairs: &'a [(Value, Value)], name: &str) -> Result<&'a Value> {
    let pair = pairs.iter().find(|(key, _)| key.as_str() == Some(name));
    Ok(&pair.with_context(|| format!("the field `{name}` has no value"))?.1)
}

fn convert(value: &Value, kind: &str) -> Result<Value> {
    Ok(match kind {
        "s" => value.like(value.to_string()),
        "r" => print::repr(value).into(),
        "a" => print::ascii(value).into(),
        _ => bail!("`!{kind}` is no conversion"),
    })
}

impl<'a> Field<'a> {
    fn parse(format: &'a str) -> Result<Self> {
        let grammar =
            regex!(r"(?s)^(?:(.)?([<>=^]))?(?:([+ ])|-)?(#)?(0)?([0-9]+)?([,_])?(?:\.([0-9]+))?(.)?$");
        let parts = grammar.captures(format).with_context(|| format!("`{format}` is no format"))?;
        let part = |index| parts.get(index).map(|part| part.as_str());
        Ok(Self {
            fill: part(1),
            align: part(2),
            sign: part(3).unwrap_or_default(),
            is_alternate: part(4).is_some(),
            pads_with_zeros: part(5).is_some(),
            width: part(6).map_or(Ok(0), str::parse)?,
            separator: part(7).unwrap_or_default(),
            precision: part(8).map(str::parse).transpose()?,
            kind: part(9).and_then(|kind| kind.chars().next()),
        })
    }

    fn write(&self, value: &Value, budget: &Budget) -> Result<String> {
        let (lead, body) = match (value.as_str(), self.kind) {
            (Some(text), None | Some('s')) => {
                (String::new(), text.chars().take(self.precision.unwrap_or(usize::MAX)).collect())
            }
            (_, Some('c')) => (String::new(), strings::character_of(value.int()?)?.into()),
            _ => self.number(value, budget)?,
        };
        let missing = self.width.saturating_sub(lead.len() + body.chars().count());
        let fill =
            |count| budget.repeat(self.fill.unwrap_or(if self.pads_with_zeros { "0" } else { " " }), count);
        let usual = if value.as_str().is_some() {
            "<"
        } else if self.pads_with_zeros {
            "="
        } else {
            ">"
        };
        let [before, between] = match self.align.unwrap_or(usual) {
            "<" => [0, 0],
            "^" => [missing / 2, 0],
            "=" => [0, missing],
            _ => [missing, 0],
        };
        Ok([fill(before)?, lead, fill(between)?, body, fill(missing - before - between)?].concat())
    }

    /// The sign with any prefix of the base, and the digits.
    fn number(&self, value: &Value, budget: &Budget) -> Result<(String, String)> {
        let (number, kind) = (value.float()?, self.kind.map(|kind| kind.to_ascii_lowercase()));
        let precision = self.precision.map(|precision| precision.min(MAX_PLACES));
        let (prefix, digits) = match (value.as_int().map(i64::unsigned_abs), kind, precision.unwrap_or(0)) {
            (Some(whole), None | Some('d' | 'n'), least) => ("", format!("{whole:0least$}")),
            (Some(whole), Some('x'), least) => ("0x", format!("{whole:0least$x}")),
            (Some(whole), Some('o'), least) => ("0o", format!("{whole:0least$o}")),
            (Some(whole), Some('b'), least) => ("0b", format!("{whole:0least$b}")),
            _ => ("", float(number.abs(), kind, precision, self.is_alternate)?),
        };
        let (group, radix) = if prefix.is_empty() { (3, 10) } else { (4, 16) };
        let (whole, rest) =
            digits.split_at(digits.find(|digit: char| !digit.is_digit(radix)).unwrap_or(digits.len()));
        let sign = if number.is_sign_negative() && !number.is_nan() { "-" } else { self.sign };
        let lead = format!("{sign}{}", if self.is_alternate { prefix } else { "" });
        // Zeros that pad a number are grouped as its digits are, and no separator comes first.
        let is_padded =
            self.pads_with_zeros && self.fill.is_none() && self.align.is_none_or(|align| align == "=");
        let room = if is_padded && !self.separator.is_empty() {
            self.width.saturating_sub(lead.len() + rest.len())
        } else {
            0
        };
        let whole =
            strings::justify(whole, "rjust", room - room.saturating_sub(1) / (group + 1), "0", budget)?;
        let groups = whole.as_bytes().rchunks(group).rev().map(String::from_utf8_lossy);
        let digits = Vec::from_iter(groups).join(self.separator) + rest;
        Ok(if kind == self.kind { (lead, digits) } else { (lead.to_uppercase(), digits.to_uppercase()) })
    }
}

/// The alternate form always has a point, and keeps the zeros at its end.
fn float(size: f64, kind: Option<char>, precision: Option<usize>, is_alternate: bool) -> Result<String> {
    let places = precision.unwrap_or(6);
    let mut text = match kind {
        _ if !size.is_finite() || (kind, precision) == (None, None) => print::float(size),
        Some('f') => format!("{size:.places$}"),
        Some('%') => format!("{:.places$}%", size * 100.0),
        Some('e') => with_signed_exponent(&format!("{size:.places$e}")),
        // The precision counts all digits, and zeros at the end are dropped. Without a kind, one stays after the point.
        None | Some('g' | 'n') => {
            let short = |digits: &str| match digits.contains('.') && !is_alternate {
                true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
                false => digits.to_owned(),
            };
            let (count, scientific) = (places.max(1) as i32, format!("{size:.*e}", places.max(1) - 1));
            let (digits, exponent) = scientific.split_once('e').unwrap_or_default();
            match exponent.parse()? {
                exponent if (-4..count - i32::from(kind.is_none())).contains(&exponent) => {
                    let digits = short(&format!("{size:.*}", (count - 1 - exponent) as usize));
                    if kind.is_none() && !digits.contains('.') { digits + ".0" } else { digits }
                }
                exponent => format!("{}e{exponent:+03}", short(digits)),
            }
        }
        Some(kind) => bail!("the format `{kind}` does not take this number"),
    };
    if is_alternate && size.is_finite() && !text.contains('.') {
        text.insert(text.find(['e', '%']).unwrap_or(text.len()), '.');
    }
    Ok(text)
}
