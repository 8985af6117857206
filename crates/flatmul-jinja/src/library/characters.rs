//! Python's classes of characters, and its changes of case.

use crate::value::is_space;

/// A regular expression that is compiled once, when it is first used.
macro_rules! regex {
    ($pattern:expr) => {{
        static COMPILED: std::sync::LazyLock<::regex::Regex> =
            std::sync::LazyLock::new(|| ::regex::Regex::new($pattern).expect("a valid pattern"));
        &*COMPILED
    }};
}
pub(super) use regex;

/// Digits that are not decimal ones, such as those that are raised or circled.
const OTHER_DIGITS: &str = r"²³¹\x{1369}-\x{1371}\x{19DA}⁰⁴-⁹₀-₉①-⑨⑴-⑼⒈-⒐⓪⓵-⓽⓿❶-❾➀-➈➊-➒";
/// Letters that are numerals.
const HAN_NUMERALS: &str =
    "一七万三九二五亿什仟仨伍佰億兆兩八六十千卅卌叁四壱壹幺廿弐拾捌柒玖百肆萬貳贰阡陆陌陸零";

/// The answer of the method `name`, such as `isdigit`, if it is one of that family.
pub fn classify(name: &str, text: &str) -> Option<bool> {
    let matches = |pattern: &::regex::Regex| pattern.is_match(text);
    let cased = || text.chars().filter(|&character| is_cased(character));
    Some(match name {
        "isalpha" => matches(regex!(r"^\p{L}+$")),
        "isalnum" => matches(regex!(r"^[\p{L}\p{N}]+$")),
        "isdecimal" => matches(regex!(r"^\d+$")),
        "isdigit" => matches(regex!(&format!(r"^[\d{OTHER_DIGITS}]+$"))),
        "isnumeric" => matches(regex!(&format!(r"^[\p{{N}}{HAN_NUMERALS}]+$"))),
        "isidentifier" => matches(regex!(r"^[_\p{XID_Start}]\p{XID_Continue}*$")),
        "isascii" => text.is_ascii(),
        "isprintable" => text.chars().all(is_printable),
        "isspace" => !text.is_empty() && text.chars().all(is_space),
        "islower" => cased().next().is_some() && cased().all(char::is_lowercase),
        "isupper" => cased().next().is_some() && cased().all(char::is_uppercase),
        "istitle" => cased().next().is_some() && title(text) == text,
        _ => return None,
    })
}

pub fn is_printable(character: char) -> bool {
    match character {
        ..='\x7F' => !character.is_control(),
        _ => !regex!(r"[\p{C}\p{Z}]").is_match(character.encode_utf8(&mut [0; 4])),
    }
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

pub fn capitalize(text: &str) -> String {
    let first = text.ceil_char_boundary(1);
    // The capital of `ß` is `SS`, of which only the first letter stays a capital.
    let capital = text[..first].to_uppercase();
    let (start, rest) = capital.split_at(capital.ceil_char_boundary(1));
    format!("{start}{}{}", rest.to_lowercase(), &text.to_lowercase()[text[..first].to_lowercase().len()..])
}

/// Python's `title`, in which any character without a case ends a word.
pub fn title(text: &str) -> String {
    text.split_inclusive(|character| !is_cased(character)).map(capitalize).collect()
}

/// Jinja's `title`, in which only spaces, hyphens and opening brackets end a word.
pub fn title_by_spaces(text: &str) -> String {
    let word = |word: &str| {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        first.to_uppercase() + &rest.to_lowercase()
    };
    text.split_inclusive(|character| is_space(character) || "-({[<".contains(character)).map(word).collect()
}

pub fn swap_case(text: &str) -> String {
    let swap = |old: char| {
        if old.is_uppercase() { old.to_lowercase().to_string() } else { old.to_uppercase().to_string() }
    };
    text.chars().map(swap).collect()
}

pub fn fold_case(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}
