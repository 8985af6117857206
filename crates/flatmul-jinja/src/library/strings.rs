//! The methods of Python's strings. Places and widths count characters, not bytes.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::{Arguments, Budget, Kind, Renderer, Value, characters, format};
use crate::operator;
use crate::print::part_of;
use crate::value::is_space;

pub const METHODS: &str = "capitalize casefold center count encode endswith expandtabs find format format_map index \
    isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join \
    ljust lower lstrip maketrans partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit \
    rstrip split splitlines startswith strip swapcase title translate upper zfill";

pub fn method(renderer: &mut Renderer, owner: &Value, name: &str, arguments: Arguments) -> Result<Value> {
    let (text, budget) = (owner.str()?, renderer.budget);
    if let Some(answer) = characters::classify(name, text) {
        return Ok(answer.into());
    }
    let result = match name {
        "lower" => text.to_lowercase(),
        "upper" => text.to_uppercase(),
        "capitalize" => characters::capitalize(text),
        "casefold" => characters::fold_case(text),
        "swapcase" => characters::swap_case(text),
        "title" => characters::title(text),
        "strip" | "lstrip" | "rstrip" => strip(text, name, arguments.one("chars")?.str()?).into(),
        "removeprefix" => {
            text.strip_prefix(arguments.one("prefix")?.required()?.str()?).unwrap_or(text).into()
        }
        "removesuffix" => {
            text.strip_suffix(arguments.one("suffix")?.required()?.str()?).unwrap_or(text).into()
        }
        "replace" => {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            replace(text, old.required()?.str()?, &part_of(owner, new.required()?), count.limit()?, budget)?
        }
        "join" => {
            let items = arguments.one("iterable")?.required()?.iterate()?;
            items.iter().try_for_each(|item| item.str().map(drop))?;
            budget.join(items.iter().map(|item| part_of(owner, item)), text)?
        }
        "center" | "ljust" | "rjust" => {
            let [width, fill] = arguments.bind(["width", "fillchar"])?;
            justify(text, name, width.size_or(0)?, fill.str()?.unwrap_or(" "), budget)?
        }
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            let width = arguments.one("width")?.size_or(0)?.saturating_sub(sign.len());
            sign.to_owned() + &justify(digits, "rjust", width, "0", budget)?
        }
        "expandtabs" => expand_tabs(text, arguments.one("tabsize")?.size_or(8)?, budget)?,
        "translate" => translate(text, arguments.one("table")?.required()?, budget)?,
        "format" => format::braces(renderer, owner, &arguments.positional, &arguments.keyword_pairs())?,
        "format_map" => format::braces(renderer, owner, &[], arguments.one("mapping")?.required()?.pairs()?)?,
        "maketrans" => return translation(arguments, budget),
        "encode" => {
            let [encoding, _] = arguments.bind(["encoding", "errors"])?;
            check_encoding(encoding.str()?)?;
            return Ok(Value::sequence(Kind::Bytes, text.bytes().map(usize::from)));
        }
        "split" | "rsplit" | "splitlines" | "partition" | "rpartition" => return cut(owner, name, arguments),
        _ => return search(text, name, arguments),
    };
    Ok(owner.like(result))
}

pub fn check_encoding(name: Option<&str>) -> Result<()> {
    let name = name.unwrap_or("utf8").to_lowercase();
    ensure!(name.replace(['-', '_'], "") == "utf8", "the encoding `{name}` is not supported; only UTF-8 is");
    Ok(())
}

fn strip<'a>(text: &'a str, name: &str, characters: Option<&str>) -> &'a str {
    let set = characters.map(|characters| HashSet::<char>::from_iter(characters.chars()));
    let goes = |character| set.as_ref().map_or(is_space(character), |set| set.contains(&character));
    match name {
        "lstrip" => text.trim_start_matches(goes),
        "rstrip" => text.trim_end_matches(goes),
        _ => text.trim_matches(goes),
    }
}

pub fn replace(text: &str, old: &str, new: &str, count: usize, budget: &Budget) -> Result<String> {
    budget.join(text.splitn(count.saturating_add(1), old), new)
}

pub fn justify(text: &str, name: &str, width: usize, fill: &str, budget: &Budget) -> Result<String> {
    let missing = width.saturating_sub(text.chars().count());
    let before = match name {
        "ljust" => 0,
        "rjust" => missing,
        // Python puts an odd space in front if the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    Ok(budget.repeat(fill, before)? + text + &budget.repeat(fill, missing - before)?)
}

fn expand_tabs(text: &str, size: usize, budget: &Budget) -> Result<String> {
    let (mut expanded, mut column) = (String::new(), 0usize);
    for character in text.chars() {
        if character == '\t' {
            let spaces = column.checked_rem(size).map_or(0, |past| size - past);
            budget.append(&mut expanded, &budget.repeat(" ", spaces)?)?;
            column += spaces;
        } else {
            expanded.push(character);
            column = if matches!(character, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}

pub fn character_of(code: i64) -> Result<char> {
    u32::try_from(code).ok().and_then(char::from_u32).with_context(|| format!("{code} is no character"))
}

fn code_of(character: char) -> Value {
    Value::Int(u32::from(character).into())
}

fn translate(text: &str, table: &Value, budget: &Budget) -> Result<String> {
    let mut translated = String::new();
    for character in text.chars() {
        match operator::item(table, &code_of(character), budget)? {
            None => translated.push(character),
            Some(Value::None) => {}
            Some(Value::Int(code)) => translated.push(character_of(code)?),
            Some(other) => budget.append(&mut translated, other.str()?)?,
        }
    }
    Ok(translated)
}

/// `maketrans`.
fn translation(arguments: Arguments, budget: &Budget) -> Result<Value> {
    let [from, to, removed] = arguments.bind(["x", "y", "z"])?;
    let codes = |text: Option<&str>| Vec::from_iter(text.unwrap_or_default().chars().map(code_of));
    let pairs = if let Value::Dict(pairs) = from.required()? {
        let code = |key: &Value| codes(key.as_str()).pop().unwrap_or_else(|| key.clone());
        pairs.all.iter().map(|(key, value)| (code(key), value.clone())).collect()
    } else {
        let removed = codes(removed.str()?).into_iter().map(|code| (code, Value::None));
        codes(from.str()?).into_iter().zip(codes(to.str()?)).chain(removed).collect()
    };
    Value::dict(pairs, budget)
}

pub fn lines(text: &str, keeps_ends: bool) -> Vec<&str> {
    const ENDS: [char; 10] =
        ['\n', '\r', '\x0B', '\x0C', '\x1C', '\x1D', '\x1E', '\u{85}', '\u{2028}', '\u{2029}'];
    let (mut lines, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let end = rest.find(ENDS).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") { end + 2 } else { rest.ceil_char_boundary(end + 1) };
        lines.push(&rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
    }
    lines
}

/// The methods that cut a string into pieces.
fn cut(owner: &Value, name: &str, arguments: Arguments) -> Result<Value> {
    let (text, is_from_end) = (owner.str()?, name.starts_with('r'));
    let pieces =
        |kind, pieces: &[&str]| Ok(Value::sequence(kind, pieces.iter().map(|&piece| owner.like(piece))));
    if name == "splitlines" {
        return pieces(Kind::List, &lines(text, arguments.one("keepends")?.is_true()));
    }
    let [separator, cuts] = arguments.bind(["sep", "maxsplit"])?;
    let count = cuts.limit()?.saturating_add(1);
    let mut parts = match separator.str()? {
        Some("") => bail!("the separator is empty"),
        Some(separator) if name.ends_with("partition") => {
            let halves = if is_from_end { text.rsplit_once(separator) } else { text.split_once(separator) };
            let whole = if is_from_end { ["", "", text] } else { [text, "", ""] };
            return pieces(Kind::Tuple, &halves.map_or(whole, |(before, after)| [before, separator, after]));
        }
        Some(separator) if is_from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, count, is_from_end),
    };
    if is_from_end {
        parts.reverse();
    }
    pieces(Kind::List, &parts)
}

/// At most `count` words, of which the last holds all that is left.
pub fn words(mut rest: &str, count: usize, is_from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = strip(rest, if is_from_end { "rstrip" } else { "lstrip" }, None);
        let halves = match is_from_end {
            true => rest.rsplit_once(is_space).map(|(before, word)| (word, before)),
            false => rest.split_once(is_space),
        };
        let Some((word, others)) = halves.filter(|_| words.len() + 1 < count) else { break };
        words.push(word);
        rest = others;
    }
    words.extend((!rest.is_empty()).then_some(rest));
    words
}

/// The methods that look for a string between two places.
fn search(text: &str, name: &str, arguments: Arguments) -> Result<Value> {
    let [wanted, start, end] = arguments.bind(["sub", "start", "end"])?;
    let length = text.chars().count();
    let place = |index: i64| (if index < 0 { index + length as i64 } else { index }).max(0) as usize;
    let (start, end) = (start.int()?.map_or(0, place), end.int()?.map_or(length, place).min(length));
    let byte = |place| text.char_indices().nth(place).map_or(text.len(), |(byte, _)| byte);
    let part = (start <= end).then(|| &text[byte(start)..byte(end)]);
    let wanted = wanted.required()?;
    if name.ends_with("with") {
        let choices = if wanted.as_str().is_some() { vec![wanted.clone()] } else { wanted.iterate()? };
        let choices = choices.iter().map(Value::str).collect::<Result<Vec<_>>>()?;
        let fits = |part: &str, end: &str| {
            if name == "endswith" { part.ends_with(end) } else { part.starts_with(end) }
        };
        return Ok(part.is_some_and(|part| choices.iter().any(|choice| fits(part, choice))).into());
    }
    let wanted = wanted.str()?;
    if name == "count" {
        return Ok(part.map_or(0, |part| part.matches(wanted).count()).into());
    }
    let found = part.and_then(|part| {
        let byte = if name.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) };
        Some(start + part[..byte?].chars().count())
    });
    ensure!(found.is_some() || name.ends_with("find"), "the string is not found");
    Ok(found.map_or(Value::Int(-1), Value::from))
}
