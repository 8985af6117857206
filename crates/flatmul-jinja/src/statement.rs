//! Runs statements: variables and their scopes, loops and macros.

use std::collections::HashMap;
use std::mem::{replace, take};
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::budget::{Budget, STEP};
use super::library::{self, Arguments};
use super::print::escape;
use super::syntax::{Body, Expression, For, Macro, Name, Statement, Suffix, Target, Template};
use super::value::Value;

/// How deep statements, expressions and calls may nest, which bounds the stack that rendering needs.
const MAX_DEPTH: usize = 500;
/// The scope of the template's outermost level.
pub const TOP: usize = 0;

pub struct Renderer<'a> {
    pub template: &'a Template,
    pub budget: &'a Budget,
    /// The line of the running statement.
    pub line: usize,
    /// Whether `{% autoescape %}` is on.
    pub escapes: bool,
    /// Scopes and namespaces. None is freed before the end, since a macro may outlive the loop that defines it.
    pub scopes: Vec<Scope>,
    scope: usize,
    loops: Vec<Loop>,
    output: String,
    depth: usize,
}

pub struct Scope {
    pub variables: HashMap<Name, Value>,
    parent: Option<usize>,
}

/// One run of a `for`. Its condition is tested as late as can be, so it sees what the body has changed.
struct Loop {
    definition: Rc<For>,
    /// The scope around it.
    scope: usize,
    /// How many recursive calls led to it.
    depth: usize,
    untested: std::vec::IntoIter<Value>,
    accepted: Vec<Value>,
    index: usize,
    /// The arguments of the last `loop.changed`.
    last_seen: Option<Vec<Value>>,
}

#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

impl<'a> Renderer<'a> {
    pub fn new<'b>(
        template: &'a Template,
        budget: &'a Budget,
        given: impl Iterator<Item = (&'b str, Value)>,
    ) -> Self {
        let functions = library::FUNCTIONS.map(|name| (name, Value::Function(name)));
        let variables = functions.into_iter().chain([("self", Value::Blocks)]).chain(given);
        let variables = variables.map(|(name, value)| (name.into(), value)).collect();
        let (scopes, loops, output) = (vec![Scope { variables, parent: None }], Vec::new(), String::new());
        Self { template, budget, line: 1, escapes: false, scopes, scope: TOP, loops, output, depth: 0 }
    }

    pub fn render(&mut self) -> Result<String> {
        self.run(&self.template.body)?;
        Ok(take(&mut self.output))
    }

    /// Counts a step, and a level of depth while `work` runs.
    pub fn step<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.budget.spend(STEP)?;
        ensure!(self.depth < MAX_DEPTH, "calls nest deeper than the limit of {MAX_DEPTH} levels");
        self.depth += 1;
        let result = work(self);
        self.depth -= 1;
        result
    }

    pub fn variable(&self, name: &Name) -> Value {
        let mut scopes = std::iter::successors(Some(self.scope), |&scope| self.scopes[scope].parent);
        let value = scopes.find_map(|scope| self.scopes[scope].variables.get(name));
        value.cloned().unwrap_or_else(|| Value::Undefined(name.clone()))
    }

    pub fn namespace(&mut self, variables: HashMap<Name, Value>) -> Value {
        self.scopes.push(Scope { variables, parent: None });
        Value::Namespace(self.scopes.len() - 1)
    }

    fn define(&mut self, name: Name, value: Value) {
        self.scopes[self.scope].variables.insert(name, value);
    }

    /// Runs `work` in a new scope inside `parent`.
    fn inside<T>(&mut self, parent: usize, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = replace(&mut self.scope, self.scopes.len());
        self.scopes.push(Scope { variables: HashMap::new(), parent: Some(parent) });
        let result = self.step(work);
        self.scope = outer;
        result
    }

    /// The text that `work` prints, which does not reach the output.
    fn capture(&mut self, work: impl FnOnce(&mut Self) -> Result<Flow>) -> Result<(Value, Flow)> {
        let outer = take(&mut self.output);
        let flow = work(self);
        let text = replace(&mut self.output, outer).into();
        Ok((if self.escapes { Value::Markup(text) } else { Value::Text(text) }, flow?))
    }

    fn print(&mut self, value: Value) -> Result<()> {
        let value = if self.escapes { escape(&value) } else { value };
        self.budget.append(&mut self.output, &value.to_string())
    }

    fn run(&mut self, body: &Body) -> Result<Flow> {
        for (statement, line) in body {
            self.line = *line;
            let flow = self.step(|renderer| renderer.statement(statement))?;
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn statement(&mut self, statement: &Statement) -> Result<Flow> {
        match statement {
            Statement::Data(text) => self.budget.append(&mut self.output, text)?,
            Statement::Print(values) => {
                for value in values {
                    let value = self.evaluate(value)?;
                    self.print(value)?;
                }
            }
            Statement::If(branches) => {
                for (condition, body) in branches {
                    if self.evaluate(condition)?.is_true() {
                        return self.run(body);
                    }
                }
            }
            Statement::For(definition) => {
                // Python refuses a loop over none. Here it is empty, so a template that expects tools runs without them.
                let items = match self.evaluate(&definition.items)? {
                    Value::None => Value::list(Vec::<Value>::new()),
                    items => items,
                };
                return self.run_loop(definition.clone(), &items, self.scope, 0);
            }
            Statement::Set(target, value) => {
                let value = self.evaluate(value)?;
                self.assign(target, value)?;
            }
            Statement::Capture(target, filters, body) => {
                return self.run_filtered(target.as_ref(), filters, body);
            }
            Statement::With(assignments, body) => return self.run_with(assignments, body),
            Statement::Autoescape(is_on, body) => {
                let is_on = self.evaluate(is_on)?.is_true();
                let was_on = replace(&mut self.escapes, is_on);
                let flow = self.run_with(&[], body);
                self.escapes = was_on;
                return flow;
            }
            Statement::Macro(definition) => {
                self.define(definition.name.clone(), Value::Macro(definition.clone(), self.scope));
            }
            Statement::Call(call, caller) => {
                let text = self.call_with_caller(call, Value::Macro(caller.clone(), self.scope))?;
                self.print(text)?;
            }
            Statement::Block { block, is_scoped } => {
                self.inside(if *is_scoped { self.scope } else { TOP }, |renderer| renderer.run(&block.body))?;
            }
            Statement::Break => return Ok(Flow::Break),
            Statement::Continue => return Ok(Flow::Continue),
            Statement::Load => bail!("a chat template cannot load other files"),
        }
        Ok(Flow::Next)
    }

    fn run_filtered(&mut self, target: Option<&Target>, filters: &[Suffix], body: &Body) -> Result<Flow> {
        let (text, flow) = self.capture(|renderer| renderer.run_with(&[], body))?;
        if flow == Flow::Next {
            let value = self.apply(text, filters)?;
            match target {
                Some(target) => self.assign(target, value)?,
                None => self.budget.append(&mut self.output, &value.to_string())?,
            }
        }
        Ok(flow)
    }

    fn run_with(&mut self, assignments: &[(Target, Expression)], body: &Body) -> Result<Flow> {
        let values = self.evaluate_all(assignments.iter().map(|(_, value)| value))?;
        self.inside(self.scope, |renderer| {
            assignments
                .iter()
                .zip(values)
                .try_for_each(|((target, _), value)| renderer.assign(target, value))?;
            renderer.run(body)
        })
    }

    fn assign(&mut self, target: &Target, value: Value) -> Result<()> {
        match target {
            Target::Variable(name) => self.define(name.clone(), value),
            Target::Attribute(owner, name) => match self.variable(owner) {
                Value::Namespace(index) => drop(self.scopes[index].variables.insert(name.clone(), value)),
                other => return Err(other.is_not("a namespace")),
            },
            Target::Tuple(targets) => {
                self.budget.spend(value.size())?;
                let items = value.iterate()?;
                ensure!(
                    items.len() == targets.len(),
                    "{} values are given to {} names",
                    items.len(),
                    targets.len()
                );
                targets.iter().zip(items).try_for_each(|(target, item)| self.assign(target, item))?;
            }
        }
        Ok(())
    }

    pub fn call_macro(&mut self, definition: &Macro, scope: usize, arguments: Arguments) -> Result<Value> {
        let Arguments { positional, mut keywords } = arguments;
        let (line, mut positional) = (self.line, positional.into_iter());
        let mut keyword = |name: &str| keywords.shift_remove(name);
        let given = definition.parameters.iter().map(|(name, _)| positional.next().or_else(|| keyword(name)));
        let (given, caller) = (Vec::from_iter(given), keyword("caller"));
        let name = &definition.name;
        ensure!(
            definition.takes_varargs || positional.len() == 0,
            "the macro `{name}` gets too many arguments"
        );
        if let Some((key, _)) = keywords.first().filter(|_| !definition.takes_kwargs) {
            bail!("the macro `{name}` does not take the argument `{key}`");
        }
        self.budget.spend(STEP * given.len())?;
        let (text, _) = self.inside(scope, |renderer| {
            if let Some(caller) = caller {
                renderer.define("caller".into(), caller);
            }
            if definition.takes_varargs {
                renderer.define("varargs".into(), Value::tuple(positional));
            }
            if definition.takes_kwargs {
                let pairs = keywords.into_iter().map(|(key, value)| (Value::Text(key), value));
                renderer.define("kwargs".into(), Value::dict(pairs.collect(), renderer.budget)?);
            }
            for ((name, default), value) in definition.parameters.iter().zip(given) {
                let value = match (value, default) {
                    (None, Some(default)) => renderer.evaluate(default)?,
                    (value, _) => value.unwrap_or_else(|| Value::Undefined(name.clone())),
                };
                renderer.define(name.clone(), value);
            }
            renderer.capture(|renderer| renderer.run(&definition.body))
        })?;
        self.line = line;
        Ok(text)
    }

    fn run_loop(&mut self, definition: Rc<For>, items: &Value, scope: usize, depth: usize) -> Result<Flow> {
        let (id, untested) = (self.loops.len(), items.iterate()?.into_iter());
        self.budget.spend(STEP * untested.len())?;
        let (accepted, last_seen) = (Vec::new(), None);
        self.loops.push(Loop {
            definition: definition.clone(),
            scope,
            depth,
            untested,
            accepted,
            index: 0,
            last_seen,
        });
        // Jinja runs `else` unless some round reached the end of the body.
        let mut has_finished_a_round = false;
        for index in 0.. {
            let Some(item) = self.loop_item(id, index)? else { break };
            self.loops[id].index = index;
            let flow = self.inside(scope, |renderer| {
                renderer.define("loop".into(), Value::Loop(id));
                renderer.assign(&definition.target, item)?;
                renderer.run(&definition.body)
            })?;
            has_finished_a_round |= flow == Flow::Next;
            if flow == Flow::Break {
                break;
            }
        }
        if has_finished_a_round {
            return Ok(Flow::Next);
        }
        self.inside(scope, |renderer| renderer.run(&definition.otherwise))
    }

    /// The item at `index`, among those that pass the loop's condition.
    fn loop_item(&mut self, id: usize, index: usize) -> Result<Option<Value>> {
        let (definition, scope) = (self.loops[id].definition.clone(), self.loops[id].scope);
        while self.loops[id].accepted.len() <= index {
            let Some(item) = self.loops[id].untested.next() else { break };
            let passes = match &definition.condition {
                Some(condition) => self.inside(scope, |renderer| {
                    renderer.assign(&definition.target, item.clone())?;
                    Ok(renderer.evaluate(condition)?.is_true())
                })?,
                None => true,
            };
            self.loops[id].accepted.extend(passes.then_some(item));
        }
        Ok(self.loops[id].accepted.get(index).cloned())
    }

    pub fn loop_attribute(&mut self, id: usize, name: &str) -> Result<Option<Value>> {
        let Loop { index, depth, .. } = self.loops[id];
        let mut length = || self.loop_item(id, usize::MAX).map(|_| self.loops[id].accepted.len());
        Ok(Some(match name {
            "index" => (index + 1).into(),
            "index0" => index.into(),
            "depth" => (depth + 1).into(),
            "depth0" => depth.into(),
            "length" => length()?.into(),
            "revindex" => (length()? - index).into(),
            "revindex0" => (length()? - index - 1).into(),
            "first" => (index == 0).into(),
            "last" => self.loop_item(id, index + 1)?.is_none().into(),
            "previtem" if index > 0 => return self.loop_item(id, index - 1),
            "nextitem" => return self.loop_item(id, index + 1),
            _ => return Ok(None),
        }))
    }

    /// `loop.cycle` or `loop.changed`.
    pub fn loop_method(&mut self, id: usize, name: &str, values: Vec<Value>) -> Result<Value> {
        let state = &mut self.loops[id];
        if name == "changed" {
            return Ok((state.last_seen.replace(values) != state.last_seen).into());
        }
        ensure!(!values.is_empty(), "it has nothing to cycle through");
        Ok(values[state.index % values.len()].clone())
    }

    /// `loop(items)`.
    pub fn recurse(&mut self, id: usize, items: &Value) -> Result<Value> {
        let Loop { ref definition, scope, depth, .. } = self.loops[id];
        ensure!(definition.is_recursive, "a loop that is called must be marked `recursive`");
        let definition = definition.clone();
        Ok(self.capture(|renderer| renderer.run_loop(definition, items, scope, depth + 1))?.0)
    }
}
