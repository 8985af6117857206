//! Runs a kernel's body on symbols: its variables, statements, branches and loops.

mod arrays;
mod expressions;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Block, Expr, ExprClosure, ExprForLoop, Ident, Pat, RangeLimits, Stmt};

use self::arrays::Array;
use crate::graph::{Graph, Kind, MAX_VALUES, Scope, Value};
use crate::signature::{Parameter, Role, Sort};
use crate::{Result, refuse};

/// What an expression stands for. Only values exist when the kernel runs.
#[derive(Clone)]
enum Symbol<'s> {
    Value(Value),
    /// The current row of an array, or the row of a table that `pick` chose.
    Row {
        array: usize,
        pick: Option<Value>,
    },
    Table(usize),
    Tuple(Vec<Symbol<'s>>),
    /// With the variables that it sees.
    Closure(&'s ExprClosure, Vec<Variable<'s>>),
}

const UNIT: Symbol<'static> = Symbol::Tuple(Vec::new());

#[derive(Clone)]
struct Variable<'s> {
    name: &'s Ident,
    symbol: Symbol<'s>,
    mutable: bool,
    assignments: usize,
}

#[derive(Clone, Default)]
pub struct Body<'s> {
    graph: Graph,
    arrays: Vec<Array<'s>>,
    /// Later ones shadow earlier ones.
    variables: Vec<Variable<'s>>,
    /// The conditions of the enclosing branches.
    conditions: Vec<Value>,
    in_loop: bool,
}

impl<'s> Body<'s> {
    /// The fields of the core's `Function`, but for its name.
    pub fn run(kernel: &str, parameters: &'s [Parameter], block: &'s Block) -> Result<TokenStream> {
        let (mut body, mut scalars) = (Self::default(), 0usize);
        for Parameter { name, sort } in parameters {
            let (array, graph) = (body.arrays.len(), &mut body.graph);
            let symbol = match *sort {
                Sort::Scalar(kind) => {
                    Symbol::Value(graph.add(quote!(Scalar(#scalars)), kind, Scope::Call, &[]))
                }
                Sort::Array(Role::Index, _) => {
                    Symbol::Value(graph.add(quote!(Index(#array)), Kind::Integer, Scope::Row, &[]))
                }
                Sort::Array(Role::Table, _) => Symbol::Table(array),
                Sort::Array(Role::Input | Role::Output, _) => Symbol::Row { array, pick: None },
            };
            match *sort {
                Sort::Scalar(_) => scalars += 1,
                Sort::Array(role, elements) => body.arrays.push(Array::new(name, role, elements)),
            }
            body.variables.push(Variable { name, symbol, mutable: false, assignments: 0 });
        }
        let result = body.block(block)?;
        if !matches!(result, Symbol::Tuple(items) if items.is_empty()) {
            return refuse(
                block.stmts.last(),
                "a kernel returns nothing: write this to an output, as `*y = ..`",
            );
        }
        let arrays = body.arrays.iter().map(|array| array.describe(kernel)).collect::<Result<Vec<_>>>()?;
        let graph = &body.graph;
        Ok(quote!(arrays: &[#(#arrays),*], scalars: #scalars, values: &[#graph]))
    }

    fn block(&mut self, block: &'s Block) -> Result<Symbol<'s>> {
        let (outer, mut result) = (self.variables.len(), UNIT);
        for statement in &block.stmts {
            result = UNIT;
            match statement {
                Stmt::Local(local) => match &local.init {
                    Some(init) if init.diverge.is_none() => {
                        let symbol = self.expression(&init.expr)?;
                        self.bind(&local.pat, symbol)?;
                    }
                    _ => return refuse(local, "a `let` in a kernel has a value, and no `else`"),
                },
                Stmt::Expr(expression, None) => result = self.expression(expression)?,
                Stmt::Expr(expression, Some(_)) => drop(self.expression(expression)?),
                Stmt::Item(item) => {
                    return refuse(
                        item,
                        "a kernel holds no items: put a constant outside it, or use a closure",
                    );
                }
                Stmt::Macro(call) => return refuse(call, "a kernel cannot use macros"),
            }
            if self.graph.count() > MAX_VALUES {
                return refuse(
                    statement,
                    format!("a kernel has at most {MAX_VALUES} values; split this one"),
                );
            }
        }
        self.variables.truncate(outer);
        Ok(result)
    }

    fn bind(&mut self, pattern: &'s Pat, symbol: Symbol<'s>) -> Result<()> {
        match (pattern, symbol) {
            (Pat::Wild(_), _) => {}
            (Pat::Ident(name), symbol) if name.by_ref.is_none() && name.subpat.is_none() => {
                let mutable = name.mutability.is_some();
                // A variable keeps an output's present value, whatever is written to the output afterwards.
                let is_output = matches!(symbol, Symbol::Row { array, .. } if self.arrays[array].is_output());
                let symbol =
                    if mutable || is_output { Symbol::Value(self.load(symbol, pattern)?) } else { symbol };
                self.variables.push(Variable { name: &name.ident, symbol, mutable, assignments: 0 });
            }
            (Pat::Tuple(tuple), Symbol::Tuple(items)) if tuple.elems.len() == items.len() => {
                tuple.elems.iter().zip(items).try_for_each(|(pattern, item)| self.bind(pattern, item))?;
            }
            (Pat::Type(typed), symbol) => {
                let value = self.load(symbol, pattern)?;
                if typed.ty.to_token_stream().to_string() != value.kind.rust_name() {
                    return refuse(&typed.ty, format!("the value is `{}`", value.kind.rust_name()));
                }
                self.bind(&typed.pat, Symbol::Value(value))?;
            }
            _ => return refuse(pattern, "expected a name, or a tuple of as many names as there are values"),
        }
        Ok(())
    }

    fn assign(&mut self, target: &'s Expr, value: Value) -> Result<()> {
        if let Expr::Unary(syn::ExprUnary { op: syn::UnOp::Deref(_), expr, .. }) = target {
            return self.write_whole(expr, value);
        }
        if let Expr::Index(_) = target {
            return refuse(
                target,
                "a kernel writes whole rows: use `*y = ..`, `y.set_halves(..)` or `y.set_pairs(..)`",
            );
        }
        let is_target = |name: &Ident| matches!(target, Expr::Path(path) if path.path.is_ident(name));
        match self.variables.iter_mut().rfind(|variable| is_target(variable.name)) {
            Some(Variable { symbol: Symbol::Value(old), mutable: true, assignments, .. }) => {
                if old.kind != value.kind {
                    let [old, new] = [old.kind, value.kind].map(Kind::rust_name);
                    return refuse(target, format!("this is `{old}`, and cannot be given `{new}`"));
                }
                (*old, *assignments) = (value, *assignments + 1);
                Ok(())
            }
            _ => refuse(
                target,
                "only a `let mut` variable, outside closures, or an output as `*y` can be assigned",
            ),
        }
    }

    /// The enclosing conditions that hold for a whole row, as one.
    fn live(&mut self) -> Option<Value> {
        let whole = self.conditions.iter().copied().filter(|condition| condition.scope <= Scope::Row);
        whole.reduce(|a, b| self.graph.apply("And", Kind::Bool, &[a, b]))
    }

    /// Runs both branches, and selects between their results, and between the states that they leave.
    fn branch(
        &mut self,
        code: &dyn ToTokens,
        condition: Value,
        yes: impl FnOnce(&mut Self) -> Result<Symbol<'s>>,
        no: impl FnOnce(&mut Self) -> Result<Symbol<'s>>,
    ) -> Result<Symbol<'s>> {
        let (variables, written) = (self.variables.clone(), self.written());
        self.conditions.push(condition);
        let yes = yes(self)?;
        let yes = self.settle(yes, code)?;
        let yes_variables = std::mem::replace(&mut self.variables, variables);
        let yes_written = self.exchange_written(written);
        self.conditions.pop();
        self.conditions.push(self.graph.apply("Not", Kind::Bool, &[condition]));
        let no = no(self)?;
        let no = self.settle(no, code)?;
        self.conditions.pop();
        for (variable, other) in self.variables.iter_mut().zip(yes_variables) {
            if let (Symbol::Value(no), Symbol::Value(yes)) = (&mut variable.symbol, other.symbol) {
                *no = self.graph.select(condition, yes, *no);
                variable.assignments = variable.assignments.max(other.assignments);
            }
        }
        self.merge_written(condition, yes_written);
        self.merge(code, condition, yes, no)
    }

    /// Reads the rows in a symbol, so that it holds only values.
    fn settle(&mut self, symbol: Symbol<'s>, code: &dyn ToTokens) -> Result<Symbol<'s>> {
        match symbol {
            Symbol::Tuple(items) => items
                .into_iter()
                .map(|item| self.settle(item, code))
                .collect::<Result<_>>()
                .map(Symbol::Tuple),
            other => self.load(other, code).map(Symbol::Value),
        }
    }

    fn merge(
        &mut self,
        code: &dyn ToTokens,
        condition: Value,
        yes: Symbol<'s>,
        no: Symbol<'s>,
    ) -> Result<Symbol<'s>> {
        match (yes, no) {
            (Symbol::Value(yes), Symbol::Value(no)) if yes.kind == no.kind => {
                Ok(Symbol::Value(self.graph.select(condition, yes, no)))
            }
            (Symbol::Tuple(yes), Symbol::Tuple(no)) if yes.len() == no.len() => {
                let items = yes.into_iter().zip(no).map(|(yes, no)| self.merge(code, condition, yes, no));
                items.collect::<Result<_>>().map(Symbol::Tuple)
            }
            _ => refuse(code, "the branches of this `if` have different types"),
        }
    }

    fn for_loop(&mut self, code: &'s ExprForLoop) -> Result<()> {
        let (start, end) = match &*code.expr {
            Expr::Range(syn::ExprRange {
                start: Some(start),
                limits: RangeLimits::HalfOpen(_),
                end: Some(end),
                ..
            }) => (self.value(start, Kind::Integer)?, self.value(end, Kind::Integer)?),
            other => return refuse(other, "a kernel's loop runs over a range, such as `0..table.len()`"),
        };
        if self.in_loop {
            return refuse(code.for_token, "a kernel's loops cannot be nested");
        }
        if start.scope.max(end.scope) > Scope::Call {
            return refuse(&code.expr, "a loop's range may depend only on constants, scalars and lengths");
        }
        let counter =
            self.graph.fresh(quote!(Counter { start: #start, end: #end }), Kind::Integer, Scope::Call, true);
        let turn = |body: &mut Self| {
            let outer = body.variables.len();
            body.in_loop = true;
            body.bind(&code.pat, Symbol::Value(counter))?;
            body.block(&code.body)?;
            body.in_loop = false;
            body.variables.truncate(outer);
            Ok(())
        };

        // A trial shows which variables the loop assigns. Those are carried from each turn to the next.
        let (mut trial, mut carried) = (self.clone(), Vec::new());
        turn(&mut trial)?;
        for (index, variable) in self.variables.iter_mut().enumerate() {
            if let Symbol::Value(value) = &mut variable.symbol
                && trial.variables[index].assignments > variable.assignments
            {
                let own = self.graph.fresh(TokenStream::new(), value.kind, Scope::Column, true);
                carried.push((index, std::mem::replace(value, own), own));
            }
        }
        turn(self)?;
        for &(index, initial, own) in &carried {
            let mut next = self.load(self.variables[index].symbol.clone(), code)?;
            // The variables change one by one, so one that takes another's value needs a copy of it.
            if carried.iter().any(|&(.., other)| other == next) {
                next = self.graph.fresh(quote!(Snapshot(#next)), next.kind, Scope::Column, true);
            }
            self.graph.replace(own, quote!(Carried { counter: #counter, initial: #initial, next: #next }));
        }
        for (index, _, own) in carried {
            let last = self.graph.fresh(quote!(Snapshot(#own)), own.kind, Scope::Column, false);
            self.variables[index].symbol = Symbol::Value(last);
        }
        Ok(())
    }
}
