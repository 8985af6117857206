//! Chat templates, in the Jinja dialect of transformers.
//!
//! A template is written against Python: it sees Python's values, operators and methods, and a prompt that differs
//! by a space is another prompt. Rust's Jinja crates have their own rules for values, so this crate interprets
//! templates itself. `lexer` and `parser` turn the source into the tree of `syntax`, `statement` and `expression` walk
//! that tree, and `library` holds what a template can call.
//!
//! This crate is internal to the `flatmul` command and may change in any release.

mod budget;
mod expression;
mod lexer;
mod library;
mod operator;
mod parser;
mod print;
mod statement;
mod syntax;
mod value;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Context, Result};

use budget::Budget;
use statement::Renderer;
use value::Value;

/// Characters that the caller may put into a message and find again in the chat, since nothing here escapes them.
/// Unicode sets these noncharacters aside for such use.
pub const MARKS: RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

/// The chat of `messages`, each a role and a text, up to where the answer starts. `named` holds the special tokens.
pub fn render(source: &str, messages: &[(&str, String)], named: &BTreeMap<String, String>) -> Result<String> {
    let template = parser::parse(lexer::tokens(source)?)?;
    let budget = Budget::for_prompt(messages.iter().map(|(_, content)| content.len()).sum());
    let messages = messages.iter().map(|(role, content)| {
        let entries = [("role", *role), ("content", content)];
        Value::dict(Vec::from(entries.map(|(key, text)| (key.into(), text.into()))), &budget)
    });
    let variables = [
        ("messages", Value::list(messages.collect::<Result<Vec<_>>>()?)),
        ("add_generation_prompt", true.into()),
        ("tools", Value::None),
        ("documents", Value::None),
    ];
    let tokens = named.iter().map(|(name, token)| (name.as_str(), token.as_str().into()));
    let mut renderer = Renderer::new(&template, &budget, tokens.chain(variables));
    renderer.render().with_context(|| format!("line {}", renderer.line))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(source: &str, text: &str) -> String {
        let named =
            [("bos_token", "<s>"), ("eos_token", "</s>")].map(|(name, text)| (name.into(), text.into()));
        render(source, &[("user", text.into())], &named.into())
            .unwrap_or_else(|error| format!("error: {error:#}"))
    }

    /// Each line holds a template, and what transformers 5.27 renders from it when the user says `hi`.
    #[test]
    fn templates_render_as_in_transformers() {
        for line in include_str!("../tests/templates.jsonl").lines() {
            let (source, expected): (String, String) = serde_json::from_str(line).unwrap();
            assert_eq!(rendered(&source, "hi"), expected, "{source}");
        }
    }

    #[test]
    fn a_loop_over_absent_tools_is_empty() {
        assert_eq!(rendered("{% for tool in tools %}{{ tool }}{% else %}.{% endfor %}", ""), ".");
    }

    #[test]
    fn a_failure_names_its_line_and_cause() {
        for (source, expected) in [
            ("\n{{ raise_exception('roles must alternate') }}", "line 2: roles must alternate"),
            ("{% if true %}\n\n{{ a.b }}{% endif %}", "line 3: `a` is undefined"),
            ("{% for a in 1 %}{% endfor %}", "an integer is not iterable"),
            ("{{ 'a' + 1 }}", "`+` does not take a string and an integer"),
            ("{{ messages.append(1) }}", "`append` is undefined"),
            ("{{ 1 | half }}", "no filter `half`"),
            ("{{ 1 | round(places=1) }}", "`places`"),
            ("{{ 2 ** 64 }}", "64 bits"),
            ("{% include 'a' %}", "other files"),
            ("\n{% if true %}", "line 2: expected `elif` or `else` or `endif`"),
            ("{{ 'a }}", "string is not closed"),
            ("{% break %}", "outside a loop"),
        ] {
            let result = rendered(source, "");
            assert!(result.starts_with("error") && result.contains(expected), "{source}: {result}");
        }
    }

    #[test]
    fn work_memory_and_depth_are_limited() {
        let repeated = |start: &str, step: &str| {
            format!(
                "{{% set n = namespace(a={start}) %}}{{% for _ in range(999) %}}{{% set n.a = {step} %}}{{% endfor %}}"
            )
        };
        let mut cases = vec![
            ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".into(), "steps"),
            ("{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}".into(), "limit of 1 MiB"),
            ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "nest"),
            ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(), "nest"),
            (format!("{{{{ {}1{} }}}}", "(".repeat(9999), ")".repeat(9999)), "nest"),
            (format!("{{{{ 1 {} }}}}", "if 1 ".repeat(9999)), "nest"),
            ("{% if 1 %}".repeat(9999), "nest"),
            (repeated("1", "[n.a]"), "nest"),
            (repeated("1", "[n.a, n.a]"), "steps"),
            (repeated("'a'", "n.a ~ n.a"), "limit of 1 MiB"),
        ];
        let large = [
            "'a' * N",
            "[1] * N",
            "range(N)",
            "'a' | center(N)",
            "'a' | indent(N)",
            "'\t'.expandtabs(N)",
            "'%*d' % (N, 1)",
            "'{:{}}'.format(1, N)",
            "[1] | tojson(indent=N)",
            "[1] | batch(N, 0) | list",
            "[1] | slice(N) | list",
            "lipsum(N)",
            "('a' * 999999).replace('a', 'b' * 999999)",
            "range(99999) | join('b' * 999999)",
        ];
        cases.extend(large.map(|code| (format!("{{% set N = 10 ** 15 %}}{{{{ {code} }}}}"), "limit")));
        for (source, expected) in cases {
            let result = rendered(&source, "");
            assert!(result.starts_with("error") && result.contains(expected), "{source:.80}: {result:.80}");
        }
    }

    #[test]
    fn a_long_prompt_is_within_the_limits() {
        let text = "word ".repeat(400_000);
        let source = "{% for _ in range(40) %}{% set a = messages[0].content | trim %}{% endfor %}{{ messages[0].content }}";
        assert!(rendered(source, &text) == text);
    }
}
