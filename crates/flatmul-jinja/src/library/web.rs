//! The filters for HTML and URLs.

use anyhow::Result;

use super::characters::regex;
use super::{Arguments, Budget, Value, strings};
use crate::MARKS;
use crate::print::escape;
use crate::value::is_space;

pub fn strip_tags(html: &str) -> String {
    let without_comments = regex!(r"(?s)<!--.*?-->").replace_all(html, "");
    let text = regex!("<[^>]*>").replace_all(&without_comments, "");
    html_escape::decode_html_entities(&strings::words(&text, usize::MAX, false).join(" ")).into()
}

/// `xmlattr`.
pub fn attributes(value: &Value, arguments: Arguments) -> Result<String> {
    let present =
        value.pairs()?.iter().filter(|(_, value)| !matches!(value, Value::None | Value::Undefined(_)));
    let text =
        String::from_iter(present.map(|(key, value)| format!(" {}=\"{}\"", escape(key), escape(value))));
    Ok(if arguments.one("autospace")?.is_true_or_absent() { &text } else { text.trim_start() }.into())
}

/// A string is a path, and pairs are a query.
pub fn encode_url(value: &Value) -> Result<String> {
    let quote = |value: &Value, is_query: bool| {
        String::from_iter(value.to_string().chars().map(|character| match character {
            ' ' if is_query => "+".into(),
            '/' if !is_query => "/".into(),
            'a'..='z' | 'A'..='Z' | '0'..='9' | '_' | '.' | '-' | '~' => character.into(),
            _ if MARKS.contains(&character) => character.into(),
            _ => String::from_iter(character.to_string().bytes().map(|byte| format!("%{byte:02X}"))),
        }))
    };
    if !matches!(value, Value::Sequence(..) | Value::Dict(_) | Value::Generator(_)) {
        return Ok(quote(value, false));
    }
    let pairs =
        value.iterate_pairs()?.into_iter().map(|(key, value)| quote(&key, true) + "=" + &quote(&value, true));
    Ok(Vec::from_iter(pairs).join("&"))
}

/// `urlize`: the text as HTML, with a link for each word that is an address.
pub fn link(value: &Value, arguments: Arguments, budget: &Budget) -> Result<String> {
    let [limit, nofollow, target, rel, schemes] =
        arguments.bind(["trim_url_limit", "nofollow", "target", "rel", "extra_schemes"])?;
    let mut relations = strings::words(rel.str()?.unwrap_or_default(), usize::MAX, false);
    relations.extend(["noopener"].into_iter().chain(nofollow.is_true().then_some("nofollow")));
    relations.sort_unstable();
    relations.dedup();
    let mut options = format!(" rel=\"{}\"", escape(&relations.join(" ").into()));
    options.extend(
        target
            .given()
            .filter(|target| target.is_true())
            .map(|target| format!(" target=\"{}\"", escape(target))),
    );
    let (limit, schemes) = (limit.limit()?, schemes.given().map_or(Ok(Vec::new()), Value::iterate)?);

    let anchor = |word: &str| {
        let mail = word.strip_prefix("mailto:").unwrap_or(word);
        let follows = |scheme: &str| word.len() > scheme.len() && word.starts_with(scheme);
        if is_web_address(word) {
            let scheme = if follows("http://") || follows("https://") { "" } else { "https://" };
            let shown =
                word.char_indices().nth(limit).map_or(word.into(), |(end, _)| format!("{}...", &word[..end]));
            format!("<a href=\"{scheme}{word}\"{options}>{shown}</a>")
        } else if regex!(r"^[^@:][^:]*@\w[\w.-]*\.\w+$").is_match(mail) && !word.starts_with("www.") {
            format!("<a href=\"mailto:{mail}\">{mail}</a>")
        } else if schemes.iter().filter_map(Value::as_str).any(follows) {
            format!("<a href=\"{word}\"{options}>{word}</a>")
        } else {
            word.into()
        }
    };
    let mut html = String::new();
    for piece in escape(value).to_string().split_inclusive(is_space) {
        budget.spend(schemes.len())?;
        let [before, word, after] = without_punctuation(piece);
        budget.append(&mut html, &[before, &anchor(word), after].concat())?;
    }
    Ok(html)
}

/// A bare domain counts only under one of the oldest top-level domains, and a host's number only with a scheme.
fn is_web_address(word: &str) -> bool {
    const NAMED: &str = r"(https?://|www\.)([\w%-]+\.)*([a-z]{2,63}|xn--[\w%]+)";
    const BARE: &str = r"([\w%-]{2,}\.)+(com|edu|gov|info|int|mil|net|org)";
    const NUMBERED: &str = r"https?://([0-9]{1,3}(\.[0-9]{1,3}){3}|\[[0-9a-f]*:[0-9a-f:]+\])";
    regex!(&format!(r"(?i)^({NAMED}|{BARE}|{NUMBERED})(:[0-9]{{1,5}})?([/?#].*)?$")).is_match(word)
}

/// Cuts brackets and punctuation off a word, but for the brackets that close one inside it.
fn without_punctuation(piece: &str) -> [&str; 3] {
    let (before, rest) = piece.split_at(regex!("^([(<]|&lt;)*").find(piece).map_or(0, |found| found.end()));
    let mut end = regex!(r"([)>.,\s]|&gt;)*$").find(rest).map_or(rest.len(), |found| found.start());
    for (open, close) in [("(", ")"), ("<", ">"), ("&lt;", "&gt;")] {
        let opened = rest[..end].matches(open).count();
        if opened > rest[..end].matches(close).count() {
            end += rest[end..]
                .match_indices(close)
                .take(opened)
                .last()
                .map_or(0, |(place, _)| place + close.len());
        }
    }
    [before, &rest[..end], &rest[end..]]
}
