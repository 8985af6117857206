//! The grammar of tags.

use std::mem::replace;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::Parser;
use crate::lexer::Token;
use crate::syntax::{Body, Expression, For, Macro, Name, Statement, Suffix, Target};

type Parameters = Vec<(Name, Option<Expression>)>;

impl Parser {
    /// The statements up to a tag that is one of `ends`, and which one that is. Its name is taken too.
    pub(super) fn body(&mut self, ends: &[&'static str]) -> Result<(Body, &'static str)> {
        let mut body = Vec::new();
        loop {
            let line = self.line();
            if let Token::Data(text) = self.ahead(0) {
                body.extend((!text.is_empty()).then(|| (Statement::Data(text.clone()), line)));
                self.place += 1;
            } else if self.take("{{") {
                body.push((Statement::Print(vec![self.tuple(Self::expression)?]), line));
                self.expect("}}")?;
            } else if self.take("{%") {
                if let Some(end) = self.take_any(ends) {
                    return Ok((body, end));
                }
                body.push((self.nested(Self::statement)?, line));
                self.expect("%}")?;
            } else if ends.is_empty() {
                return Ok((body, ""));
            } else {
                return Err(self.unexpected(&format!("`{}`", ends.join("` or `"))));
            }
        }
    }

    /// Ends the open tag, which may have a colon as in Python, and takes the body after it.
    fn branch(&mut self, ends: &[&'static str]) -> Result<(Body, &'static str)> {
        self.take(":");
        self.expect("%}")?;
        self.body(ends)
    }

    fn until(&mut self, end: &'static str) -> Result<Body> {
        Ok(self.branch(&[end])?.0)
    }

    fn statement(&mut self) -> Result<Statement> {
        Ok(match &*self.name()? {
            "if" => self.branches()?,
            "for" => Statement::For(Rc::new(self.for_loop()?)),
            "set" => {
                let target = self.target()?;
                if self.take("=") {
                    Statement::Set(target, self.tuple(Self::expression)?)
                } else {
                    Statement::Capture(Some(target), self.filters(Vec::new())?, self.until("endset")?)
                }
            }
            "filter" => {
                let first = self.filter()?;
                Statement::Capture(None, self.filters(vec![first])?, self.until("endfilter")?)
            }
            "with" => {
                let assignments = self.separated("%}", |parser| {
                    let target = parser.target()?;
                    parser.expect("=")?;
                    Ok((target, parser.expression()?))
                })?;
                Statement::With(assignments, self.body(&["endwith"])?.0)
            }
            // This tag of transformers marks text for training, and renders its body in a scope of its own.
            "generation" => Statement::With(Vec::new(), self.until("endgeneration")?),
            "autoescape" => Statement::Autoescape(self.expression()?, self.until("endautoescape")?),
            "macro" => {
                let (name, parameters) = (self.name()?, self.parameters()?);
                Statement::Macro(self.definition(name, parameters, "endmacro")?)
            }
            "call" => {
                let parameters = if self.is_at("(") { self.parameters()? } else { Vec::new() };
                Statement::Call(self.expression()?, self.definition("caller".into(), parameters, "endcall")?)
            }
            "block" => {
                let (name, is_scoped) = (self.name()?, self.take("scoped"));
                let block = self.definition(name.clone(), Vec::new(), "endblock")?;
                self.take(&name);
                self.blocks.insert(name, block.clone());
                Statement::Block { block, is_scoped }
            }
            "print" => {
                let mut values = vec![self.expression()?];
                while self.take(",") {
                    values.push(self.expression()?);
                }
                Statement::Print(values)
            }
            name @ ("break" | "continue") => {
                ensure!(self.is_in_loop, "`{name}` is outside a loop");
                if name == "break" { Statement::Break } else { Statement::Continue }
            }
            "extends" | "include" | "import" | "from" => {
                while !matches!(self.ahead(0), Token::Sign("%}") | Token::End) {
                    self.place += 1;
                }
                Statement::Load
            }
            name => bail!("the tag `{name}` is unknown, or out of place"),
        })
    }

    fn branches(&mut self) -> Result<Statement> {
        let mut branches = Vec::new();
        loop {
            let condition = self.tuple(Self::disjunction)?;
            let (body, end) = self.branch(&["elif", "else", "endif"])?;
            branches.push((condition, body));
            if end == "else" {
                branches.push((Expression::Constant(true.into()), self.until("endif")?));
            }
            if end != "elif" {
                return Ok(Statement::If(branches));
            }
        }
    }

    fn for_loop(&mut self) -> Result<For> {
        let target = self.target()?;
        self.expect("in")?;
        let items = self.tuple(Self::disjunction)?;
        let condition = self.take("if").then(|| self.expression()).transpose()?;
        let is_recursive = self.take("recursive");
        let was_in_loop = replace(&mut self.is_in_loop, true);
        let (body, end) = self.branch(&["else", "endfor"])?;
        self.is_in_loop = was_in_loop;
        let otherwise = if end == "else" { self.until("endfor")? } else { Vec::new() };
        Ok(For { target, items, condition, is_recursive, body, otherwise })
    }

    fn target(&mut self) -> Result<Target> {
        let mut targets = Vec::new();
        loop {
            let target = if self.take("(") {
                let inner = self.nested(Self::target)?;
                self.expect(")")?;
                inner
            } else {
                let name = self.name()?;
                if self.take(".") { Target::Attribute(name, self.name()?) } else { Target::Variable(name) }
            };
            let has_comma = self.take(",");
            if !has_comma && targets.is_empty() {
                return Ok(target);
            }
            targets.push(target);
            if !has_comma || self.is_at_any(&[")", "in"]) {
                return Ok(Target::Tuple(targets));
            }
        }
    }

    fn filters(&mut self, mut filters: Vec<Suffix>) -> Result<Vec<Suffix>> {
        while self.take("|") {
            filters.push(self.filter()?);
        }
        Ok(filters)
    }

    fn parameters(&mut self) -> Result<Parameters> {
        self.expect("(")?;
        self.separated(")", |parser| {
            Ok((parser.name()?, parser.take("=").then(|| parser.expression()).transpose()?))
        })
    }

    fn definition(&mut self, name: Name, parameters: Parameters, end: &'static str) -> Result<Rc<Macro>> {
        let (start, was_in_loop) = (self.place, replace(&mut self.is_in_loop, false));
        let body = self.until(end)?;
        self.is_in_loop = was_in_loop;
        let [takes_varargs, takes_kwargs] = ["varargs", "kwargs"].map(|word| {
            let token = Token::Name(word.into());
            self.tokens[start..self.place].iter().any(|(other, _)| *other == token)
                && parameters.iter().all(|(name, _)| **name != *word)
        });
        Ok(Rc::new(Macro { name, parameters, body, takes_varargs, takes_kwargs }))
    }
}
