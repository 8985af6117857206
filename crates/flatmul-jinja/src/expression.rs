//! Evaluates expressions.

use anyhow::{Result, bail, ensure};

use super::budget::STEP;
use super::library::{self, Arguments};
use super::operator;
use super::statement::{Renderer, TOP};
use super::syntax::{Argument, Expression, Name, Suffix};
use super::value::{Kind, Value};

/// How deep lists and dicts may nest, which bounds the stack that printing, comparing and dropping them needs.
const MAX_DEPTH: usize = 64;

impl Renderer<'_> {
    pub fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        self.step(|renderer| renderer.compute(expression))
    }

    pub fn evaluate_all<'e>(&mut self, all: impl IntoIterator<Item = &'e Expression>) -> Result<Vec<Value>> {
        all.into_iter().map(|expression| self.evaluate(expression)).collect()
    }

    /// Holds a value that has just been made to the limits, and pays for it.
    pub fn admit(&self, value: Value) -> Result<Value> {
        ensure!(value.depth() <= MAX_DEPTH, "values nest deeper than the limit of {MAX_DEPTH}");
        self.budget.allow_text(value.as_str().map_or(0, str::len))?;
        self.budget.spend(value.size())?;
        Ok(value)
    }

    fn compute(&mut self, expression: &Expression) -> Result<Value> {
        match expression {
            Expression::Constant(value) => Ok(value.clone()),
            Expression::Variable(name) => Ok(self.variable(name)),
            Expression::List(items) => {
                self.evaluate_all(items).and_then(|items| self.admit(Value::list(items)))
            }
            Expression::Tuple(items) => {
                self.evaluate_all(items).and_then(|items| self.admit(Value::tuple(items)))
            }
            Expression::Dict(pairs) => {
                let pairs = pairs.iter().map(|(key, value)| Ok((self.evaluate(key)?, self.evaluate(value)?)));
                let pairs = pairs.collect::<Result<_>>()?;
                self.admit(Value::dict(pairs, self.budget)?)
            }
            Expression::Unary(operator, value) => operator::unary(operator, &self.evaluate(value)?),
            Expression::Operations(first, rest) => {
                let first = self.evaluate(first)?;
                rest.iter().try_fold(first, |left, (operator, right)| self.operate(operator, left, right))
            }
            Expression::Comparisons(first, rest) => {
                let mut left = self.evaluate(first)?;
                for (operator, right) in rest {
                    let right = self.evaluate(right)?;
                    self.budget.spend(left.size() + right.size())?;
                    if !operator::compare(operator, &left, &right)? {
                        return Ok(false.into());
                    }
                    left = right;
                }
                Ok(true.into())
            }
            Expression::Conditional(parts) => {
                let holds = self.evaluate(&parts[0])?.is_true();
                self.evaluate(&parts[if holds { 1 } else { 2 }])
            }
            Expression::Suffixes(value, suffixes) => {
                self.evaluate(value).and_then(|value| self.apply(value, suffixes))
            }
        }
    }

    fn operate(&mut self, operator: &str, left: Value, right: &Expression) -> Result<Value> {
        self.budget.spend(STEP)?;
        if matches!(operator, "and" | "or") {
            return if left.is_true() == (operator == "or") { Ok(left) } else { self.evaluate(right) };
        }
        let right = self.evaluate(right)?;
        self.admit(match operator {
            "~" => library::join(self, &[left, right], &"".into())?,
            _ => operator::binary(operator, &left, &right, self.budget)?,
        })
    }

    pub fn apply(&mut self, value: Value, suffixes: &[Suffix]) -> Result<Value> {
        self.budget.spend(STEP * suffixes.len())?;
        suffixes.iter().try_fold(value, |value, suffix| match suffix {
            Suffix::Attribute(name) => self.attribute_or_item(&value, name),
            Suffix::Item(key) => self.evaluate(key).and_then(|key| self.item_or_attribute(&value, &key)),
            Suffix::Slice(bounds) => {
                let bounds = self.evaluate_all(&**bounds)?;
                self.budget.spend(value.as_str().map_or(0, str::len))?;
                self.admit(operator::slice(&value, &bounds)?)
            }
            Suffix::Call(arguments) => {
                self.arguments(arguments).and_then(|arguments| self.call(&value, arguments))
            }
            Suffix::Filter(name, arguments) => {
                self.arguments(arguments).and_then(|arguments| library::filter(self, name, &value, arguments))
            }
            Suffix::Test { name, arguments, is_negated } => {
                let arguments = self.arguments(arguments)?;
                Ok((library::test(self.budget, name, &value, arguments)? != *is_negated).into())
            }
        })
    }

    /// Python's `getattr`. A dict's keys are not its attributes.
    pub fn attribute(&mut self, value: &Value, name: &str) -> Result<Option<Value>> {
        if let Some(name) = library::method_named(value.defined()?, name) {
            return Ok(Some(Value::Method(value.clone().into(), name)));
        }
        Ok(match (value, name) {
            (Value::Namespace(index), _) => self.scopes[*index].variables.get(name).cloned(),
            (Value::Loop(id), _) => self.loop_attribute(*id, name)?,
            (Value::Blocks, _) => {
                self.template.blocks.get(name).map(|block| Value::Macro(block.clone(), TOP))
            }
            (Value::Cycler(cursor), "current") => cursor.items.all.get(cursor.place.get()).cloned(),
            (Value::Sequence(Kind::Group, pair), "grouper") => pair.all.first().cloned(),
            (Value::Sequence(Kind::Group, pair), "list") => pair.all.last().cloned(),
            (Value::Macro(definition, _), "name") => Some(Value::Text(definition.name.clone())),
            (Value::Macro(definition, _), "arguments") => {
                Some(self.admit(Value::tuple(definition.parameters.iter().map(|(name, _)| &**name)))?)
            }
            _ => None,
        })
    }

    /// `value.name`.
    pub fn attribute_or_item(&mut self, value: &Value, name: &Name) -> Result<Value> {
        let found = match self.attribute(value, name)? {
            None => operator::item(value, &Value::Text(name.clone()), self.budget)?,
            found => found,
        };
        Ok(found.unwrap_or_else(|| Value::Undefined(name.clone())))
    }

    /// `value[key]`.
    pub fn item_or_attribute(&mut self, value: &Value, key: &Value) -> Result<Value> {
        let found = match (operator::item(value, key, self.budget)?, key.as_str()) {
            (None, Some(name)) => self.attribute(value, name)?,
            (found, _) => found,
        };
        self.budget.spend(key.size())?;
        Ok(found.unwrap_or_else(|| Value::Undefined(key.to_string().into())))
    }

    fn arguments(&mut self, written: &[Argument]) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for argument in written {
            match argument {
                Argument::Positional(value) => arguments.positional.push(self.evaluate(value)?),
                Argument::Keyword(name, value) => {
                    arguments.keywords.insert(name.clone(), self.evaluate(value)?);
                }
                Argument::Positionals(items) => {
                    let items = Value::list(self.evaluate(items)?.iterate()?);
                    arguments.positional.extend(self.admit(items)?.iterate()?);
                }
                Argument::Keywords(pairs) => {
                    let pairs = self.evaluate(pairs)?;
                    for (key, value) in self.admit(pairs)?.pairs()? {
                        arguments.keywords.insert(key.str()?.into(), value.clone());
                    }
                }
            }
        }
        Ok(arguments)
    }

    fn call(&mut self, function: &Value, arguments: Arguments) -> Result<Value> {
        self.budget.spend(function.size().saturating_add(arguments.size()))?;
        let result = match function {
            Value::Macro(definition, scope) => self.call_macro(definition, *scope, arguments)?,
            Value::Function(name) => library::function(self, name, arguments)?,
            Value::Method(owner, name) => library::method(self, owner, name, arguments)?,
            Value::Loop(id) => self.recurse(*id, arguments.one("iterable")?.required()?)?,
            Value::Joiner(cursor) => cursor.items.all[cursor.place.replace(1)].clone(),
            _ => return Err(function.is_not("a function")),
        };
        self.admit(result)
    }

    /// The call of a `{% call %}` tag.
    pub fn call_with_caller(&mut self, call: &Expression, caller: Value) -> Result<Value> {
        if let Expression::Suffixes(value, suffixes) = call
            && let [path @ .., Suffix::Call(arguments)] = &suffixes[..]
        {
            let function = self.evaluate(value).and_then(|value| self.apply(value, path))?;
            let mut arguments = self.arguments(arguments)?;
            arguments.keywords.insert("caller".into(), caller);
            return self.call(&function, arguments);
        }
        bail!("the tag `call` needs a call")
    }
}
