//! The filters that work on the items of a collection.

use std::cmp::Ordering;

use anyhow::{Context, Result, ensure};

use super::arguments::Parameter;
use super::{Arguments, Budget, Kind, Renderer, Value, filters, test};
use crate::operator::{binary, order};
use crate::print::{escape, part_of};
use crate::value::ITEM;

pub fn filter(renderer: &mut Renderer, name: &str, value: &Value, arguments: Arguments) -> Result<Value> {
    let budget = renderer.budget;
    let found = |item: Option<&Value>| item.cloned().unwrap_or_else(|| Value::Undefined(name.into()));
    Ok(match (name, value) {
        ("count" | "length", Value::Loop(id)) => found(renderer.loop_attribute(*id, "length")?.as_ref()),
        ("count" | "length", _) => value.length()?.into(),
        ("list", _) => Value::list(value.iterate()?),
        ("first", Value::Generator(cursor)) => found(cursor.read(1)?.first()),
        ("first", _) => found(value.iterate()?.first()),
        ("last", _) => found(value.iterate()?.last()),
        ("random", _) => found(value.iterate()?.get(budget.pick(value.length()?))),
        ("reverse", Value::Text(text) | Value::Markup(text)) => {
            value.like(String::from_iter(text.chars().rev()))
        }
        ("reverse", Value::Generator(_)) => Value::list(value.iterate()?.into_iter().rev()),
        ("join", _) => {
            let [separator, attribute] = arguments.bind(["d", "attribute"])?;
            join_attributes(renderer, value, &attribute, &separator.or("".into()))?
        }
        ("sum", _) => {
            let [attribute, start] = arguments.bind(["attribute", "start"])?;
            let terms = attributes(renderer, value, &attribute)?;
            let add = |sum, term| renderer.admit(binary("+", &sum, term, budget)?);
            terms.iter().try_fold(start.or(Value::Int(0)), add)?
        }
        ("min" | "max", _) => {
            let [case_sensitive, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
            let wanted = Some(if name == "min" { Ordering::Less } else { Ordering::Greater });
            let mut best: Option<Keyed> = None;
            for next in keyed(renderer, value.iterate()?, attribute.given(), None, case_sensitive.is_true())?
            {
                if best.as_ref().map_or(Ok(wanted), |best| order(&next.key, &best.key))? == wanted {
                    best = Some(next);
                }
            }
            found(best.as_ref().map(|best| &best.item))
        }
        ("sort", _) => {
            let [reverse, case_sensitive, attribute] =
                arguments.bind(["reverse", "case_sensitive", "attribute"])?;
            let paths = match attribute.given().and_then(Value::as_str) {
                Some(paths) => paths.split(',').map(|path| Some(path.into())).collect(),
                None => vec![attribute.given().cloned()],
            };
            // The sort is stable, so sorting by the last path first gives the order of all paths together.
            let mut items = value.iterate()?;
            for path in paths.iter().rev() {
                let all = keyed(renderer, items, path.as_ref(), None, case_sensitive.is_true())?;
                items = sorted(all, reverse.is_true(), budget)?.into_iter().map(|next| next.item).collect();
            }
            Value::list(items)
        }
        ("dictsort", _) => {
            let [case_sensitive, by, reverse] = arguments.bind(["case_sensitive", "by", "reverse"])?;
            let pairs = value.pairs()?.iter().cloned().map(Value::from).collect();
            let side = Value::Int((by.str()? == Some("value")).into());
            let all = keyed(renderer, pairs, Some(&side), None, case_sensitive.is_true())?;
            Value::list(sorted(all, reverse.is_true(), budget)?.into_iter().map(|next| next.item))
        }
        ("groupby", _) => group(renderer, value, arguments)?,
        _ => Value::generator(|items| generate(renderer, name, value, arguments, items)),
    })
}

/// The filters that give a generator.
fn generate(
    renderer: &mut Renderer,
    name: &str,
    value: &Value,
    arguments: Arguments,
    out: &mut Vec<Value>,
) -> Result<()> {
    match name {
        "items" if value.is_undefined() => {}
        "items" => out.extend(value.pairs()?.iter().cloned().map(Value::from)),
        "reverse" => out.extend(value.iterate()?.into_iter().rev()),
        "unique" => {
            let [case_sensitive, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
            let mut seen = Vec::new();
            for next in keyed(renderer, value.iterate()?, attribute.given(), None, case_sensitive.is_true())?
            {
                renderer.budget.spend(seen.len() * (1 + next.key.size()))?;
                if !seen.contains(&next.key) {
                    seen.push(next.key);
                    out.push(next.item);
                }
            }
        }
        "batch" | "slice" => {
            let [count, fill] =
                arguments.bind([if name == "batch" { "linecount" } else { "slices" }, "fill_with"])?;
            let (items, count, fill) = (value.iterate()?, count.size_or(0)?, fill.given());
            ensure!(count > 0, "`{name}` needs a count above zero");
            let padded = |items: &[Value], length: usize| {
                renderer.budget.spend(ITEM * 2 + fill.map_or(0, |_| length.saturating_mul(ITEM)) / 2)?;
                anyhow::Ok(Value::list(items.iter().chain(fill.into_iter().cycle()).take(length).cloned()))
            };
            let (short, longer) = (items.len() / count, items.len() % count);
            let start = |part: usize| part * short + part.min(longer);
            match name {
                "batch" => {
                    items.chunks(count).try_for_each(|part| padded(part, count).map(|part| out.push(part)))?
                }
                _ => (0..count).try_for_each(|part| {
                    padded(&items[start(part)..start(part + 1)], short + 1).map(|part| out.push(part))
                })?,
            }
        }
        // The rest take any false value as empty.
        _ if !value.is_true() => {}
        "map" => map(renderer, value, arguments, out)?,
        _ => select(renderer, name, value, arguments, out)?,
    }
    Ok(())
}

fn map(renderer: &mut Renderer, value: &Value, mut arguments: Arguments, out: &mut Vec<Value>) -> Result<()> {
    let name = arguments.shift();
    for item in value.iterate()? {
        out.push(match &name {
            Some(name) => filters::filter(renderer, name.str()?, &item, arguments.clone())?,
            None => {
                let [attribute, default] = arguments.clone().bind(["attribute", "default"])?;
                follow(renderer, &item, Some(attribute.required()?), default.given())?
            }
        });
    }
    Ok(())
}

/// `select`, `reject`, `selectattr` or `rejectattr`.
fn select(
    renderer: &mut Renderer,
    name: &str,
    value: &Value,
    mut arguments: Arguments,
    out: &mut Vec<Value>,
) -> Result<()> {
    let path =
        name.ends_with("attr").then(|| arguments.shift().context("the attribute is missing")).transpose()?;
    let test_name = arguments.shift();
    for item in value.iterate()? {
        let tested = follow(renderer, &item, path.as_ref(), None)?;
        renderer.budget.spend(arguments.size())?;
        let passes = match &test_name {
            Some(name) => test(renderer.budget, name.str()?, &tested, arguments.clone())?,
            None => tested.is_true(),
        };
        out.extend((passes == name.starts_with("select")).then_some(item));
    }
    Ok(())
}

/// The part of `item` at a path such as `function.arguments.0`. Without a path it is the item itself.
fn follow(
    renderer: &mut Renderer,
    item: &Value,
    path: Option<&Value>,
    default: Option<&Value>,
) -> Result<Value> {
    let steps = match path.and_then(Value::as_str) {
        Some(path) => {
            path.split('.').map(|step| step.parse::<usize>().map_or(step.into(), Value::from)).collect()
        }
        None => Vec::from_iter(path.cloned()),
    };
    steps.iter().try_fold(item.clone(), |item, step| {
        let part = renderer.step(|renderer| renderer.item_or_attribute(&item, step))?;
        Ok(default.filter(|_| part.is_undefined()).cloned().unwrap_or(part))
    })
}

fn attributes(renderer: &mut Renderer, value: &Value, path: &Parameter) -> Result<Vec<Value>> {
    value.iterate()?.iter().map(|item| follow(renderer, item, path.given(), None)).collect()
}

fn join_attributes(
    renderer: &mut Renderer,
    value: &Value,
    path: &Parameter,
    separator: &Value,
) -> Result<Value> {
    let items = attributes(renderer, value, path)?;
    join(renderer, &items, separator)
}

/// Where escaping is on, one piece of markup makes the whole markup.
pub fn join(renderer: &Renderer, items: &[Value], separator: &Value) -> Result<Value> {
    let is_markup = renderer.escapes && items.iter().chain([separator]).any(Value::is_markup);
    let separator = if is_markup { escape(separator) } else { separator.to_string().into() };
    let pieces = items.iter().map(|item| part_of(&separator, item));
    Ok(separator.like(renderer.budget.join(pieces, separator.str()?)?))
}

/// An item, and what it is compared by.
pub struct Keyed {
    pub key: Value,
    pub item: Value,
}

fn keyed(
    renderer: &mut Renderer,
    items: Vec<Value>,
    path: Option<&Value>,
    default: Option<&Value>,
    is_case_sensitive: bool,
) -> Result<Vec<Keyed>> {
    let with_key = |item| {
        let key = follow(renderer, &item, path, default)?;
        renderer.budget.spend(key.size())?;
        let lowered = key.as_str().filter(|_| !is_case_sensitive).map(str::to_lowercase);
        Ok(Keyed { key: lowered.map_or(key, Value::from), item })
    };
    items.into_iter().map(with_key).collect()
}

/// A stable merge sort. Rust's own sorts need a comparison that cannot fail, and may panic on a NaN.
pub fn sorted(mut items: Vec<Keyed>, is_reversed: bool, budget: &Budget) -> Result<Vec<Keyed>> {
    if items.len() < 2 {
        return Ok(items);
    }
    let goes_first = Some(if is_reversed { Ordering::Greater } else { Ordering::Less });
    let mut later = sorted(items.split_off(items.len() / 2), is_reversed, budget)?.into_iter().peekable();
    let mut merged = Vec::new();
    for earlier in sorted(items, is_reversed, budget)? {
        budget.spend(ITEM + earlier.key.size())?;
        while let Some(next) = later.peek()
            && next.key != earlier.key
            && order(&next.key, &earlier.key)? == goes_first
        {
            merged.extend(later.next());
        }
        merged.push(earlier);
    }
    merged.extend(later);
    Ok(merged)
}

/// The pairs of a dict, in the order of their keys.
pub fn by_key(pairs: &[(Value, Value)], budget: &Budget) -> Result<Vec<(Value, Value)>> {
    let all = pairs.iter().cloned().map(|(key, item)| Keyed { key, item }).collect();
    Ok(sorted(all, false, budget)?.into_iter().map(|Keyed { key, item }| (key, item)).collect())
}

fn group(renderer: &mut Renderer, value: &Value, arguments: Arguments) -> Result<Value> {
    let [attribute, default, case_sensitive] = arguments.bind(["attribute", "default", "case_sensitive"])?;
    let (path, default) = (Some(attribute.required()?), default.given());
    let all = keyed(renderer, value.iterate()?, path, default, case_sensitive.is_true())?;
    let all = sorted(all, false, renderer.budget)?;
    let groups = all.chunk_by(|a, b| a.key == b.key).map(|members| {
        // A group is named as its first member spells the key.
        let name = follow(renderer, &members[0].item, path, default)?;
        Ok(Value::sequence(
            Kind::Group,
            [name, Value::list(members.iter().map(|member| member.item.clone()))],
        ))
    });
    Ok(Value::list(groups.collect::<Result<Vec<_>>>()?))
}
