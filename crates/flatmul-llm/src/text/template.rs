//! Chat templates, in the Jinja dialect of transformers.

use std::io::Cursor;

use anyhow::{Result, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

/// The most work that a template may do, in minijinja's units. Real ones need a few thousand.
const FUEL: u64 = 1_000_000;
/// The most text that it may add to the messages.
const ADDED_BYTES: usize = 1 << 20;

/// The chat in which the user says `text`, up to where the answer starts. `named` holds the special tokens.
pub fn render(source: &str, system: Option<&str>, text: &str, named: &Map<String, Value>) -> Result<String> {
    let source = without_generation_tags(&source.replace("\r\n", "\n"));
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_debug(false);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(refusal)
    });
    environment.add_filter("tojson", to_json);

    let messages = system.map(|text| ("system", text)).into_iter().chain([("user", text)]);
    let mut variables = json!({
        "messages": Vec::from_iter(messages.map(|(role, text)| json!({ "role": role, "content": text }))),
        "add_generation_prompt": true,
        "tools": null,
        "documents": null,
    });
    for (name, token) in named {
        variables[name] = token.clone();
    }
    // A template may escape a message, or say it twice.
    let mut room = vec![0; 8 * (text.len() + system.map_or(0, str::len)) + ADDED_BYTES];
    let mut chat = Cursor::new(&mut room[..]);
    let template = environment.template_from_named_str("chat_template", &source)?;
    let rendered = template.render_captured_to(Serde(&variables), &mut chat).map(drop);
    let length = chat.position() as usize;
    ensure!(length < room.len(), "it adds more text than the limit of {} MiB", ADDED_BYTES >> 20);
    rendered?;
    room.truncate(length);
    Ok(String::from_utf8(room)?)
}

fn refusal(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `{% generation %}` marks text for training and renders as its body, in a scope of its own, as `with` does.
fn without_generation_tags(source: &str) -> String {
    let rename = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rename).collect()
}

/// Jinja's `tojson` escapes four characters for HTML, and that of transformers does not.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("tojson does not support ensure_ascii"));
    }
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    let escapes = [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];
    // After an escaped backslash, `u003c` is plain text.
    let unescape =
        |piece: &str| escapes.iter().fold(piece.to_owned(), |text, (from, to)| text.replace(from, to));
    Ok(json.split("\\\\").map(unescape).collect::<Vec<_>>().join("\\\\"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(source: &str, text: &str) -> String {
        let named = Map::from_iter([("bos_token".to_owned(), json!("<s>"))]);
        render(source, None, text, &named).unwrap_or_else(|error| format!("error: {error:#}"))
    }

    /// Each expected text is what `render_jinja_template` of transformers 5.27 gives.
    #[test]
    fn templates_render_as_in_transformers() {
        let cases = [
            (
                "{% for m in messages[::-1] %}{{ bos_token }}{{ m.content.strip().upper() }}{% endfor %}",
                " a ",
                "<s>A",
            ),
            ("a\n  {%- generation -%}\n b{% endgeneration %}\nc", "", "abc"),
            ("  {% if add_generation_prompt %}\r\nx\r\n  {% endif %}\r\n", "", "x\n"),
            ("{{ messages[0] | tojson }}", "<é'\\u003c", r#"{"role": "user", "content": "<é'\\u003c"}"#),
            (
                "{% if tools is not none %}T{% endif %}{% for m in messages %}{% break %}{% endfor %}.",
                "",
                ".",
            ),
            ("{{ messages[0]['content'] }}", "{{ 1 + 1 }} {% x %} <b>&", "{{ 1 + 1 }} {% x %} <b>&"),
            ("{{ strftime_now('%d %b %Y') | length }}", "", "11"),
        ];
        for (source, text, expected) in cases {
            assert_eq!(rendered(source, text), expected, "{source}");
        }
    }

    #[test]
    fn a_template_that_refuses_or_never_ends_is_an_error() {
        assert!(
            rendered("{{ raise_exception('roles must alternate') }}", "").contains("roles must alternate")
        );
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(rendered(endless, "").contains("fuel"));
        assert!(
            rendered("{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "")
                .contains("limit of 1 MiB")
        );
    }
}
