//! The grammar of expressions, from the operators that bind least to those that bind most.

use anyhow::Result;

use super::Parser;
use crate::lexer::Token;
use crate::syntax::{Argument, Expression, Suffix};
use crate::value::Value;

type Rule = fn(&mut Parser) -> Result<Expression>;

impl Parser {
    /// One `item`, or a tuple of them that has no brackets.
    pub(super) fn tuple(&mut self, item: Rule) -> Result<Expression> {
        let first = item(self)?;
        self.tuple_from(first, item)
    }

    fn tuple_from(&mut self, first: Expression, item: Rule) -> Result<Expression> {
        if !self.is_at(",") {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.take(",") && !self.is_at_any(&["}}", "%}", ")", "recursive"]) {
            items.push(item(self)?);
        }
        Ok(Expression::Tuple(items))
    }

    pub(super) fn expression(&mut self) -> Result<Expression> {
        self.nested(|parser| {
            let mut value = parser.disjunction()?;
            while parser.take("if") {
                parser.descend()?;
                let condition = parser.disjunction()?;
                let other = if parser.take("else") {
                    parser.expression()?
                } else {
                    Expression::Constant(Value::Undefined("else".into()))
                };
                value = Expression::Conditional(Box::new([condition, value, other]));
            }
            Ok(value)
        })
    }

    fn operations(&mut self, operators: &[&'static str], operand: Rule) -> Result<Expression> {
        let (first, mut rest) = (operand(self)?, Vec::new());
        while let Some(operator) = self.take_any(operators) {
            rest.push((operator, operand(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expression::Operations(Box::new(first), rest) })
    }

    pub(super) fn disjunction(&mut self) -> Result<Expression> {
        self.operations(&["or"], |parser| parser.operations(&["and"], Self::negation))
    }

    fn negation(&mut self) -> Result<Expression> {
        if self.take("not") {
            return Ok(Expression::Unary("not", Box::new(self.nested(Self::negation)?)));
        }
        let (first, mut rest) = (self.sum()?, Vec::new());
        while let Some(operator) = self.take_any(&["==", "!=", "<", "<=", ">", ">=", "in", "not"]) {
            let operator = if operator == "not" { self.expect("in").map(|()| "not in")? } else { operator };
            rest.push((operator, self.sum()?));
        }
        Ok(if rest.is_empty() { first } else { Expression::Comparisons(Box::new(first), rest) })
    }

    fn sum(&mut self) -> Result<Expression> {
        self.operations(&["+", "-"], |parser| parser.operations(&["~"], Self::product))
    }

    fn product(&mut self) -> Result<Expression> {
        self.operations(&["*", "/", "//", "%"], |parser| parser.operations(&["**"], Self::filtered))
    }

    fn filtered(&mut self) -> Result<Expression> {
        let (value, mut suffixes) = (self.signed()?, Vec::new());
        loop {
            suffixes.push(match self.ahead(0) {
                Token::Sign("(") => Suffix::Call(self.arguments()?),
                _ if self.is_at("is") => self.test()?,
                _ => match self.take("|") {
                    true => self.filter()?,
                    false => return Ok(with_suffixes(value, suffixes)),
                },
            });
        }
    }

    pub(super) fn filter(&mut self) -> Result<Suffix> {
        Ok(Suffix::Filter(self.name()?, if self.is_at("(") { self.arguments()? } else { Vec::new() }))
    }

    /// A single argument needs no brackets, as in `a is divisibleby 3`.
    fn test(&mut self) -> Result<Suffix> {
        self.expect("is")?;
        let (is_negated, name) = (self.take("not"), self.name()?);
        let arguments = match self.ahead(0) {
            Token::Sign("(") => self.arguments()?,
            Token::Sign(sign) if !matches!(*sign, "[" | "{") => Vec::new(),
            _ if self.is_at_any(&["else", "or", "and"]) => Vec::new(),
            _ => vec![Argument::Positional(self.signed()?)],
        };
        Ok(Suffix::Test { name, arguments, is_negated })
    }

    fn signed(&mut self) -> Result<Expression> {
        if let Some(sign) = self.take_any(&["-", "+"]) {
            return Ok(Expression::Unary(sign, Box::new(self.nested(Self::signed)?)));
        }
        let (value, mut suffixes) = (self.primary()?, Vec::new());
        loop {
            if self.is_at("(") {
                suffixes.push(Suffix::Call(self.arguments()?));
            } else if self.take("[") {
                suffixes.push(self.subscript()?);
                self.expect("]")?;
            } else if !self.take(".") {
                return Ok(with_suffixes(value, suffixes));
            } else if matches!(self.ahead(0), Token::Int(_)) {
                suffixes.push(Suffix::Item(self.primary()?));
            } else {
                suffixes.push(Suffix::Attribute(self.name()?));
            }
        }
    }

    fn subscript(&mut self) -> Result<Suffix> {
        let bound = |parser: &mut Self| {
            if parser.is_at_any(&[":", "]"]) {
                Ok(Expression::Constant(Value::None))
            } else {
                parser.expression()
            }
        };
        let start = bound(self)?;
        if !self.take(":") {
            return Ok(Suffix::Item(self.tuple_from(start, Self::expression)?));
        }
        let stop = bound(self)?;
        self.take(":");
        Ok(Suffix::Slice(Box::new([start, stop, bound(self)?])))
    }

    fn arguments(&mut self) -> Result<Vec<Argument>> {
        self.expect("(")?;
        self.separated(")", |parser| {
            Ok(if parser.take("*") {
                Argument::Positionals(parser.expression()?)
            } else if parser.take("**") {
                Argument::Keywords(parser.expression()?)
            } else if *parser.ahead(1) == Token::Sign("=") {
                let name = parser.name()?;
                parser.expect("=")?;
                Argument::Keyword(name, parser.expression()?)
            } else {
                Argument::Positional(parser.expression()?)
            })
        })
    }

    fn primary(&mut self) -> Result<Expression> {
        let token = self.ahead(0).clone();
        self.place += 1;
        Ok(match token {
            Token::Int(number) => Expression::Constant(Value::Int(number)),
            Token::Float(number) => Expression::Constant(Value::Float(number)),
            Token::Text(mut text) => {
                while let Token::Text(more) = self.ahead(0) {
                    text += more;
                    self.place += 1;
                }
                Expression::Constant(text.into())
            }
            Token::Name(name) => match &*name {
                "true" | "True" => Expression::Constant(true.into()),
                "false" | "False" => Expression::Constant(false.into()),
                "none" | "None" => Expression::Constant(Value::None),
                _ => Expression::Variable(name),
            },
            Token::Sign("(") => {
                let inner = if self.is_at(")") {
                    Expression::Tuple(Vec::new())
                } else {
                    self.tuple(Self::expression)?
                };
                self.expect(")")?;
                inner
            }
            Token::Sign("[") => Expression::List(self.separated("]", Self::expression)?),
            Token::Sign("{") => Expression::Dict(self.separated("}", |parser| {
                let key = parser.expression()?;
                parser.expect(":")?;
                Ok((key, parser.expression()?))
            })?),
            _ => {
                self.place -= 1;
                return Err(self.unexpected("a value"));
            }
        })
    }
}

fn with_suffixes(value: Expression, suffixes: Vec<Suffix>) -> Expression {
    if suffixes.is_empty() { value } else { Expression::Suffixes(Box::new(value), suffixes) }
}
