//! Finds a filter by its name, and holds those that work on text.

use anyhow::{Context, Result, ensure};

use super::characters::{self, regex};
use super::{
    Arguments, Budget, Renderer, Value, collections, json, numbers, pretty, printf, strings, web, wrap,
};
use crate::print::{escape, part_of};

pub const FILTERS: &str = "abs attr batch capitalize center count d default dictsort e escape filesizeformat first float \
    forceescape format groupby indent int items join last length list lower map max min pprint random reject \
    rejectattr replace reverse round safe select selectattr slice sort string striptags sum title tojson trim \
    truncate unique upper urlencode urlize wordcount wordwrap xmlattr";

pub fn filter(renderer: &mut Renderer, name: &str, value: &Value, arguments: Arguments) -> Result<Value> {
    ensure!(FILTERS.split_whitespace().any(|known| known == name), "there is no filter `{name}`");
    renderer.budget.spend(value.size().saturating_add(arguments.size()))?;
    let result = renderer.step(|renderer| apply(renderer, name, value, arguments));
    renderer.admit(result.with_context(|| format!("in the filter `{name}`"))?)
}

fn apply(renderer: &mut Renderer, name: &str, value: &Value, arguments: Arguments) -> Result<Value> {
    let budget = renderer.budget;
    let text = || value.like(value.to_string());
    // These two make HTML, which is marked as such only where escaping is on.
    let html = |html: String| if renderer.escapes { Value::Markup(html.into()) } else { html.into() };
    Ok(match name {
        "d" | "default" => {
            let [default, boolean] = arguments.bind(["default_value", "boolean"])?;
            let is_missing = value.is_undefined() || (boolean.is_true() && !value.is_true());
            if is_missing { default.or("".into()) } else { value.clone() }
        }
        "attr" => {
            let name = arguments.one("name")?.required()?.to_string();
            renderer.attribute(value, &name)?.unwrap_or_else(|| Value::Undefined(name.into()))
        }
        "string" => text(),
        "safe" => Value::Markup(value.to_string().into()),
        "e" | "escape" => escape(value),
        "forceescape" => escape(&value.to_string().into()),
        "capitalize" | "lower" | "upper" => strings::method(renderer, &text(), name, arguments)?,
        "trim" => strings::method(renderer, &text(), "strip", arguments)?,
        "title" => characters::title_by_spaces(&value.to_string()).into(),
        "center" => {
            let width = arguments.one("width")?.size_or(80)?;
            value.like(strings::justify(&value.to_string(), name, width, " ", budget)?)
        }
        "replace" => {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let (old, new) = (old.required()?, new.required()?);
            let is_markup = renderer.escapes && [value, old, new].into_iter().any(Value::is_markup);
            let whole = if is_markup { escape(value) } else { value.to_string().into() };
            whole.like(strings::replace(
                whole.str()?,
                &old.to_string(),
                &part_of(&whole, new),
                count.limit()?,
                budget,
            )?)
        }
        "format" if arguments.keywords.is_empty() => {
            printf(&text(), &Value::tuple(arguments.positional), budget)?
        }
        "format" => printf(&text(), &Value::dict(arguments.keyword_pairs(), budget)?, budget)?,
        "indent" => value.like(indent(value.str()?, arguments, budget)?),
        "truncate" => truncate(value, arguments)?,
        "wordcount" => regex!(r"[\p{L}\p{N}_]+").find_iter(&value.to_string()).count().into(),
        "wordwrap" => wrap::wrap(value.str()?, arguments, budget)?.into(),
        "pprint" => pretty::print(value, budget)?.into(),
        "tojson" => json::dump(value, arguments, budget)?.into(),
        "striptags" => web::strip_tags(&value.to_string()).into(),
        "urlencode" => web::encode_url(value)?.into(),
        "urlize" => html(web::link(value, arguments, budget)?),
        "xmlattr" => html(web::attributes(value, arguments)?),
        "abs" | "filesizeformat" | "float" | "int" | "round" => numbers::filter(name, value, arguments)?,
        _ => collections::filter(renderer, name, value, arguments)?,
    })
}

fn indent(text: &str, arguments: Arguments, budget: &Budget) -> Result<String> {
    let [width, first, blank] = arguments.bind(["width", "first", "blank"])?;
    let margin = match width.given().and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => budget.repeat(" ", width.size_or(4)?)?,
    };
    let text = format!("{text}\n");
    let lines = strings::lines(&text, false).into_iter().enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        if is_indented { format!("{margin}{line}") } else { line.to_owned() }
    });
    budget.join(lines, "\n")
}

fn truncate(value: &Value, arguments: Arguments) -> Result<Value> {
    let [length, cuts_words, end, leeway] = arguments.bind(["length", "killwords", "end", "leeway"])?;
    let (length, end) = (length.size_or(255)?, end.or("...".into()));
    if value.length()? <= length.saturating_add(leeway.size_or(5)?) {
        return Ok(value.clone());
    }
    let room = length.checked_sub(end.length()?).context("`end` is longer than `length`")?;
    let start = String::from_iter(value.str()?.chars().take(room));
    let start = start.rsplit_once(' ').filter(|_| !cuts_words.is_true()).map_or(&*start, |(words, _)| words);
    Ok(value.like(start.to_owned() + &part_of(value, &end)))
}
