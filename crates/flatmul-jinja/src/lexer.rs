//! Cuts a template into tokens, with Jinja's `trim_blocks` and `lstrip_blocks` turned on.

use std::iter::{Peekable, from_fn};
use std::rc::Rc;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};

use super::value::is_space;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// Text outside the tags.
    Data(Rc<str>),
    Name(Rc<str>),
    Text(String),
    Int(i64),
    Float(f64),
    /// An operator or a bracket. The ends of tags are `{{`, `}}`, `{%` and `%}`.
    Sign(&'static str),
    End,
}

/// Looking a name up counts as one step, so it must be quick.
const MAX_NAME_BYTES: usize = 256;

/// A sign comes before those that it starts with.
const SIGNS: [&str; 25] = [
    "//", "**", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<", ">", "=", ".", ",", ":", "|", "(",
    ")", "[", "]", "{", "}",
];

/// The tokens, each with its line. The last is `Token::End`.
pub fn tokens(source: &str) -> Result<Vec<(Token, usize)>> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rest = source.strip_suffix('\n').unwrap_or(&source);
    let mut lexer = Lexer { rest, line: 1, starts_line: true, tokens: Vec::new() };
    lexer.template().with_context(|| format!("line {}", lexer.line))?;
    lexer.push(Token::End, 0);
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    rest: &'a str,
    line: usize,
    /// Whether a line ends just before `rest`.
    starts_line: bool,
    tokens: Vec<(Token, usize)>,
}

impl Lexer<'_> {
    fn skip(&mut self, bytes: usize) {
        let (skipped, rest) = self.rest.split_at(bytes);
        self.line += skipped.matches('\n').count();
        self.starts_line = skipped.chars().next_back().map_or(self.starts_line, |last| last == '\n');
        self.rest = rest;
    }

    fn skip_spaces(&mut self) {
        self.skip(self.rest.len() - self.rest.trim_start_matches(is_space).len());
    }

    fn push(&mut self, token: Token, bytes: usize) {
        self.tokens.push((token, self.line));
        self.skip(bytes);
    }

    /// Where the first tag that `accepts` starts.
    fn find_tag(&self, accepts: impl Fn(&str) -> bool) -> Option<usize> {
        self.rest.match_indices('{').map(|(place, _)| place).find(|&place| accepts(&self.rest[place..]))
    }

    fn template(&mut self) -> Result<()> {
        while let Some(place) = self.find_tag(|tag| tag[1..].starts_with(['{', '%', '#'])) {
            self.data(place);
            let opening = if self.rest[2..].starts_with(['-', '+']) { 3 } else { 2 };
            if let Some(length) = bare_tag(self.rest, "raw") {
                self.skip(length);
                self.raw()?;
            } else if self.rest.starts_with("{#") {
                self.skip(opening);
                let end = self.rest.find("#}").context("a comment is not closed")?;
                self.skip(end - usize::from(self.rest[..end].ends_with(['-', '+'])));
                self.close("#}");
            } else {
                let (start, end) = if self.rest.starts_with("{{") { ("{{", "}}") } else { ("{%", "%}") };
                self.push(Token::Sign(start), opening);
                self.code(end)?;
            }
        }
        self.push(Token::Data(self.rest.into()), self.rest.len());
        Ok(())
    }

    /// Takes the text before the tag at `place`, less the spaces that this tag removes.
    fn data(&mut self, place: usize) {
        let (mut text, tag) = self.rest.split_at(place);
        let line = text.rfind('\n').map(|end| end + 1).or(self.starts_line.then_some(0));
        if tag[2..].starts_with('-') {
            text = text.trim_end_matches(is_space);
        } else if !tag[2..].starts_with('+')
            && !tag.starts_with("{{")
            && let Some(line) = line.filter(|&line| text[line..].chars().all(is_space))
        {
            text = &text[..line];
        }
        self.push(Token::Data(text.into()), place);
    }

    /// Takes `end` if it comes next, with the spaces that it removes.
    fn close(&mut self, end: &str) -> bool {
        let signed = |sign| self.rest.strip_prefix(sign).is_some_and(|rest| rest.starts_with(end));
        if signed('-') {
            self.skip(3);
            self.skip_spaces();
        } else if signed('+') {
            self.skip(3);
        } else if let Some(rest) = self.rest.strip_prefix(end) {
            self.skip(2 + usize::from(end != "}}" && rest.starts_with('\n')));
        } else {
            return false;
        }
        true
    }

    /// Takes a raw block, from the `%}` of its first tag. That one alone leaves a line end after it.
    fn raw(&mut self) -> Result<()> {
        if self.rest.starts_with("%}") {
            self.skip(2);
        } else {
            self.close("%}");
        }
        let end = self.find_tag(|tag| bare_tag(tag, "endraw").is_some()).context("`raw` is not closed")?;
        self.data(end);
        self.skip(bare_tag(self.rest, "endraw").unwrap_or_default());
        self.close("%}");
        Ok(())
    }

    /// Takes the inside of a tag, and its `end`.
    fn code(&mut self, end: &'static str) -> Result<()> {
        let mut brackets = 0;
        loop {
            self.skip_spaces();
            let line = self.line;
            if brackets <= 0 && self.close(end) {
                self.tokens.push((Token::Sign(end), line));
                return Ok(());
            }
            let first = self.rest.chars().next().with_context(|| format!("a tag lacks its `{end}`"))?;
            let (token, length) = match first {
                '"' | '\'' => string(self.rest, first)?,
                '0'..='9' => number(self.rest, matches!(self.tokens.last(), Some((Token::Sign("."), _))))?,
                _ if first == '_' || first.is_alphabetic() => {
                    let name = leading(self.rest, |next| next == '_' || next.is_alphanumeric());
                    ensure!(
                        name.len() <= MAX_NAME_BYTES,
                        "a name is longer than the limit of {MAX_NAME_BYTES} bytes"
                    );
                    (Token::Name(name.into()), name.len())
                }
                _ => {
                    let sign = SIGNS.into_iter().find(|sign| self.rest.starts_with(sign));
                    let sign = sign.with_context(|| format!("{first:?} has no meaning here"))?;
                    brackets += i32::from("([{".contains(sign)) - i32::from(")]}".contains(sign));
                    (Token::Sign(sign), sign.len())
                }
            };
            self.push(token, length);
        }
    }
}

fn leading(text: &str, belongs: impl Fn(char) -> bool) -> &str {
    &text[..text.find(|next| !belongs(next)).unwrap_or(text.len())]
}

/// If `text` starts with a tag that holds only `name`, the length of that tag without its end.
fn bare_tag(text: &str, name: &str) -> Option<usize> {
    fn unsigned(text: &str) -> &str {
        text.strip_prefix(['-', '+']).unwrap_or(text)
    }
    let rest = unsigned(text.strip_prefix("{%")?).trim_start().strip_prefix(name)?.trim_start();
    unsigned(rest).starts_with("%}").then_some(text.len() - rest.len())
}

/// After a dot a number is an index, so `a.0.1` holds no float.
fn number(text: &str, is_index: bool) -> Result<(Token, usize)> {
    let digits = |start: usize, radix| {
        start + leading(&text[start..], |next| next == '_' || next.is_digit(radix)).len()
    };
    let prefixes = [("0x", 16), ("0o", 8), ("0b", 2)];
    let prefix = prefixes
        .iter()
        .find(|(prefix, _)| text.get(..2).is_some_and(|start| start.eq_ignore_ascii_case(prefix)));
    let (start, radix) = prefix.map_or((0, 10), |&(_, radix)| (2, radix));
    let whole = digits(start, radix);
    let mut end = whole;
    if radix == 10 && !is_index {
        for part in [".", "e", "E", "e+", "E+", "e-", "E-"] {
            if text[end..]
                .strip_prefix(part)
                .is_some_and(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
            {
                end = digits(end + part.len(), 10);
            }
        }
    }
    let number = text[start..end].replace('_', "");
    let token = if end > whole {
        number.parse().ok().map(Token::Float)
    } else {
        i64::from_str_radix(&number, radix).ok().map(Token::Int)
    };
    Ok((token.with_context(|| format!("{} is no number of 64 bits", &text[..end]))?, end))
}

fn string(text: &str, quote: char) -> Result<(Token, usize)> {
    let mut is_escaped = false;
    let length = text[1..].find(|next| {
        let ends = next == quote && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        ends
    });
    let length = length.context("a string is not closed")?;
    // An escape may name half of a surrogate pair.
    let mut units = Vec::new();
    let mut characters = text[1..=length].chars().peekable();
    while let Some(next) = characters.next() {
        let code = if next == '\\' { escape(&mut characters)? } else { Some(next.into()) };
        match code.map(|code| (code, char::from_u32(code))) {
            Some((_, Some(character))) => units.extend_from_slice(character.encode_utf16(&mut [0; 2])),
            Some((code, None)) => units.push(code.try_into().context("an escape names no character")?),
            None => {}
        }
    }
    Ok((Token::Text(String::from_utf16_lossy(&units)), length + 2))
}

/// The code point that the text after a backslash stands for in Python. An escaped line end stands for none.
fn escape(characters: &mut Peekable<Chars>) -> Result<Option<u32>> {
    let (radix, length) = match characters.peek() {
        Some('0'..='7') => (8, 3),
        _ => match characters.next_if(|next| "\n\\'\"abfnrtvxuUN".contains(*next)) {
            None => return Ok(Some('\\'.into())),
            Some('\n') => return Ok(None),
            Some('x') => (16, 2),
            Some('u') => (16, 4),
            Some('U') => (16, 8),
            Some('N') => bail!("`\\N` escapes are not supported; write the character itself"),
            // These letters stand for the control characters from 7 on.
            Some(other) => {
                return Ok(Some("abtnvfr".find(other).map_or(other.into(), |place| 7 + place as u32)));
            }
        },
    };
    let digits = String::from_iter(from_fn(|| characters.next_if(|next| next.is_digit(radix))).take(length));
    Ok(Some(u32::from_str_radix(&digits, radix).context("an escape lacks its digits")?))
}
