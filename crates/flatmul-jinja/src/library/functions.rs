//! The functions that every template sees.

use ::regex::Captures;
use anyhow::{Context, Result, bail, ensure};
use jiff::fmt::strtime::{BrokenDownTime, Config};

use super::characters::{capitalize, regex};
use super::{Arguments, Budget, Kind, Renderer, Value};
use crate::budget::STEP;
use crate::operator::steps;
use crate::value::Cursor;

pub const FUNCTIONS: [&str; 8] =
    ["cycler", "dict", "joiner", "lipsum", "namespace", "raise_exception", "range", "strftime_now"];

/// The limit of Jinja's sandbox.
const MAX_RANGE: usize = 100_000;

pub fn function(renderer: &mut Renderer, name: &str, mut arguments: Arguments) -> Result<Value> {
    Ok(match name {
        "raise_exception" => bail!("{}", arguments.one("message")?.required()?),
        "strftime_now" => now(arguments.one("format")?.required()?.str()?)?.into(),
        "dict" | "namespace" => {
            let mut pairs = arguments.shift().map_or(Ok(Vec::new()), |pairs| pairs.iterate_pairs())?;
            pairs.extend(arguments.keyword_pairs());
            let dict = Value::dict(pairs, renderer.budget)?;
            if name == "dict" {
                return Ok(dict);
            }
            renderer.namespace(
                dict.pairs()?.iter().map(|(key, value)| (key.to_string().into(), value.clone())).collect(),
            )
        }
        "range" => {
            let bounds @ [start, stop, step] =
                match arguments.positional.iter().map(Value::int).collect::<Result<Vec<_>>>()?[..] {
                    [stop] => [0, stop, 1],
                    [start, stop] => [start, stop, 1],
                    [start, stop, step] if step != 0 => [start, stop, step],
                    _ => bail!("`range` takes a stop, and perhaps a start and a step that is not zero"),
                };
            let numbers = Vec::from_iter(steps(start, stop, step).take(MAX_RANGE + 1).map(Value::Int));
            ensure!(numbers.len() <= MAX_RANGE, "a range is longer than the limit of {MAX_RANGE}");
            Value::sequence(Kind::Range(bounds), numbers)
        }
        "cycler" => {
            ensure!(!arguments.positional.is_empty(), "`cycler` needs an item");
            Value::Cycler(Cursor::new(arguments.positional))
        }
        "joiner" => Value::Joiner(Cursor::new(vec!["".into(), arguments.one("sep")?.or(", ".into())])),
        _ => filler(arguments, renderer.budget)?,
    })
}

/// The local time, as Python formats one that has no time zone.
fn now(format: &str) -> Result<String> {
    let format = regex!("%.").replace_all(format, |directive: &Captures| {
        match &directive[0] {
            "%c" => "%a %b %e %H:%M:%S %Y",
            "%x" => "%m/%d/%y",
            "%X" => "%H:%M:%S",
            "%r" => "%I:%M:%S %p",
            "%f" => "%6f",
            "%z" | "%Z" => "",
            other => other,
        }
        .to_owned()
    });
    let time = BrokenDownTime::from(&jiff::Zoned::now());
    time.to_string_with_config(&Config::new().lenient(true), &*format).context("in `strftime_now`")
}

/// `lipsum`: paragraphs of arbitrary Latin words.
fn filler(arguments: Arguments, budget: &Budget) -> Result<Value> {
    const WORDS: [&str; 8] = ["lorem", "ipsum", "dolor", "sit", "amet", "elit", "sed", "magna"];
    let [count, html, least, most] = arguments.bind(["n", "html", "min", "max"])?;
    let (least, most, is_html) = (least.size_or(20)?, most.size_or(100)?, html.is_true_or_absent());
    let pick = |count| budget.spend(STEP).map(|()| budget.pick(count));
    let paragraph = |_| {
        let words = (0..least + pick(most.saturating_sub(least))?).map(|_| Ok(WORDS[pick(WORDS.len())?]));
        let text = capitalize(&words.collect::<Result<Vec<_>>>()?.join(" "));
        Ok(if is_html { format!("<p>{text}.</p>") } else { text + "." })
    };
    let paragraphs = (0..count.size_or(5)?).map(paragraph).collect::<Result<Vec<_>>>()?;
    Ok(if is_html { Value::Markup(paragraphs.join("\n").into()) } else { paragraphs.join("\n\n").into() })
}
