//! The methods of each kind of value. The sandbox of transformers hides those that would change a list or a dict.

use anyhow::{Context, Result};

use super::{Arguments, Kind, Renderer, Value, strings};

/// The name of the method, if `value` has it.
pub fn method_named(value: &Value, name: &str) -> Option<&'static str> {
    let names = match value {
        Value::Text(_) | Value::Markup(_) => strings::METHODS,
        Value::Dict(_) => "copy fromkeys get items keys values",
        Value::Function("dict") => "fromkeys",
        Value::Sequence(Kind::List, _) => "copy count index",
        Value::Sequence(Kind::Bytes, _) => "decode hex",
        Value::Sequence(Kind::View(_), _) => "",
        Value::Sequence(..) => "count index",
        Value::Int(_) => "bit_length is_integer",
        Value::Float(_) => "is_integer",
        Value::Loop(_) => "changed cycle",
        Value::Cycler(_) => "next reset",
        _ => "",
    };
    names.split_whitespace().find(|method| *method == name)
}

pub fn method(
    renderer: &mut Renderer,
    owner: &Value,
    name: &'static str,
    arguments: Arguments,
) -> Result<Value> {
    call(renderer, owner, name, arguments).with_context(|| format!("in the method `{name}`"))
}

fn call(renderer: &mut Renderer, owner: &Value, name: &'static str, arguments: Arguments) -> Result<Value> {
    Ok(match (owner, name) {
        (Value::Text(_) | Value::Markup(_), _) => strings::method(renderer, owner, name, arguments)?,
        (Value::Loop(id), _) => renderer.loop_method(*id, name, arguments.positional)?,
        (_, "copy") => owner.clone(),
        (_, "fromkeys") => {
            let [keys, value] = arguments.bind(["iterable", "value"])?;
            let pairs = keys.required()?.iterate()?.into_iter().map(|key| (key, value.or(Value::None)));
            Value::dict(pairs.collect(), renderer.budget)?
        }
        (Value::Dict(pairs), "get") => {
            let [key, default] = arguments.bind(["key", "default"])?;
            pairs.get(key.required()?).cloned().unwrap_or_else(|| default.or(Value::None))
        }
        (Value::Dict(pairs), _) => {
            let pick = |(key, value): &(Value, Value)| match name {
                "keys" => key.clone(),
                "values" => value.clone(),
                _ => (key.clone(), value.clone()).into(),
            };
            Value::sequence(Kind::View(name), pairs.all.iter().map(pick))
        }
        (Value::Sequence(Kind::Bytes, items), _) => {
            let bytes = items.all.iter().filter_map(Value::as_int).map(|byte| byte as u8);
            if name == "hex" {
                return Ok(String::from_iter(bytes.map(|byte| format!("{byte:02x}"))).into());
            }
            let [encoding, errors] = arguments.bind(["encoding", "errors"])?;
            strings::check_encoding(encoding.str()?)?;
            let bytes = Vec::from_iter(bytes);
            match errors.str()? {
                Some("ignore") => String::from_iter(bytes.utf8_chunks().map(|chunk| chunk.valid())).into(),
                Some("replace") => String::from_utf8_lossy(&bytes).into_owned().into(),
                _ => String::from_utf8(bytes)?.into(),
            }
        }
        (Value::Sequence(_, items), _) => {
            let [wanted, start, stop] = arguments.bind(["value", "start", "stop"])?;
            let (wanted, length) = (wanted.required()?, items.all.len() as i64);
            let place =
                |index: i64| (if index < 0 { index + length } else { index }).clamp(0, length) as usize;
            let places = place(start.int()?.unwrap_or(0))..place(stop.int()?.unwrap_or(length));
            let mut found = places.filter(|&place| items.all[place] == *wanted);
            if name == "count" { found.count() } else { found.next().context("the item is not found")? }
                .into()
        }
        (Value::Cycler(cursor), "next") => {
            cursor.items.all[cursor.place.replace((cursor.place.get() + 1) % cursor.items.all.len())].clone()
        }
        (Value::Cycler(cursor), _) => {
            cursor.place.set(0);
            Value::None
        }
        (_, "bit_length") => Value::Int((64 - owner.int()?.unsigned_abs().leading_zeros()).into()),
        _ => (owner.float()?.fract() == 0.0).into(),
    })
}
