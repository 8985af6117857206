//! Builds the tree of a template from its tokens.

mod expression;
mod statement;

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Error, Result, anyhow, ensure};

use super::lexer::Token;
use super::syntax::{Macro, Name, Template};

/// How deep tags and brackets may nest, which bounds the stack that the parser needs.
const MAX_DEPTH: usize = 100;

pub fn parse(tokens: Vec<(Token, usize)>) -> Result<Template> {
    let mut parser = Parser { tokens, place: 0, depth: 0, is_in_loop: false, blocks: HashMap::new() };
    let (body, _) = parser.body(&[]).with_context(|| format!("line {}", parser.line()))?;
    Ok(Template { body, blocks: parser.blocks })
}

struct Parser {
    tokens: Vec<(Token, usize)>,
    place: usize,
    depth: usize,
    is_in_loop: bool,
    blocks: HashMap<Name, Rc<Macro>>,
}

impl Parser {
    fn ahead(&self, count: usize) -> &Token {
        self.tokens.get(self.place + count).map_or(&Token::End, |(token, _)| token)
    }

    fn line(&self) -> usize {
        self.tokens[self.place.min(self.tokens.len() - 1)].1
    }

    /// Whether this sign or keyword comes next.
    fn is_at(&self, word: &str) -> bool {
        match self.ahead(0) {
            Token::Sign(sign) => *sign == word,
            Token::Name(name) => **name == *word,
            _ => false,
        }
    }

    fn is_at_any(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.is_at(word))
    }

    fn take(&mut self, word: &str) -> bool {
        let is_next = self.is_at(word);
        self.place += usize::from(is_next);
        is_next
    }

    fn take_any(&mut self, words: &[&'static str]) -> Option<&'static str> {
        words.iter().copied().find(|word| self.take(word))
    }

    fn expect(&mut self, word: &str) -> Result<()> {
        if self.take(word) { Ok(()) } else { Err(self.unexpected(&format!("`{word}`"))) }
    }

    fn unexpected(&self, expected: &str) -> Error {
        let found = match self.ahead(0) {
            Token::Name(name) => format!("`{name}`"),
            Token::Sign(sign) => format!("`{sign}`"),
            Token::Data(_) | Token::Text(_) => "text".into(),
            Token::Int(_) | Token::Float(_) => "a number".into(),
            Token::End => "the end of the template".into(),
        };
        anyhow!("expected {expected}, and found {found}")
    }

    fn name(&mut self) -> Result<Name> {
        let Token::Name(name) = self.ahead(0).clone() else { return Err(self.unexpected("a name")) };
        self.place += 1;
        Ok(name)
    }

    /// Items with commas between them, and the `end` after them. A comma may follow the last.
    fn separated<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.is_at(end) {
            items.push(item(self)?);
            if !self.take(",") {
                break;
            }
        }
        self.expect(end)?;
        Ok(items)
    }

    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        ensure!(self.depth <= MAX_DEPTH, "tags and brackets nest deeper than the limit of {MAX_DEPTH}");
        Ok(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        self.descend()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }
}
