//! A kernel's expressions.

use quote::quote;
use syn::{BinOp, Expr, ExprBinary, ExprCall, ExprCast, ExprMethodCall, Lit, UnOp};

use super::arrays::Split;
use super::{Body, Symbol, UNIT, Variable};
use crate::graph::{Kind, Scope, Value, optional};
use crate::{Result, operations, refuse};

impl<'s> Body<'s> {
    fn any_value(&mut self, code: &'s Expr) -> Result<Value> {
        let symbol = self.expression(code)?;
        self.load(symbol, code)
    }

    pub(super) fn value(&mut self, code: &'s Expr, kind: Kind) -> Result<Value> {
        let value = self.any_value(code)?;
        if value.kind == kind {
            return Ok(value);
        }
        let hint = match (kind, value.kind) {
            (Kind::Float, Kind::Integer) => "; write a number as `2.0`, or convert with `as f32`",
            (Kind::Integer, Kind::Float) => "; convert with `as i32`, which a constant needs too",
            _ => "",
        };
        refuse(code, format!("expected `{}`, found `{}`{hint}", kind.rust_name(), value.kind.rust_name()))
    }

    fn variable(&self, code: &Expr) -> Option<&Variable<'s>> {
        let Expr::Path(path) = code else { return None };
        self.variables.iter().rfind(|variable| path.path.is_ident(variable.name))
    }

    pub(super) fn expression(&mut self, code: &'s Expr) -> Result<Symbol<'s>> {
        let value = match code {
            Expr::Paren(inner) => return self.expression(&inner.expr),
            Expr::Group(inner) => return self.expression(&inner.expr),
            Expr::Block(inner) => return self.block(&inner.block),
            Expr::Index(index) => return self.index(index),
            Expr::Call(call) => return self.call(call),
            Expr::MethodCall(call) => return self.method(call),
            Expr::Binary(binary) => return self.binary(binary),
            Expr::ForLoop(code) => return self.for_loop(code).map(|()| UNIT),
            Expr::Tuple(tuple) => {
                let items = tuple.elems.iter().map(|item| self.expression(item));
                return items.collect::<Result<_>>().map(Symbol::Tuple);
            }
            Expr::Closure(closure) => {
                // It sees the variables as they are now, so it must not assign them.
                let seen =
                    self.variables.iter().map(|variable| Variable { mutable: false, ..variable.clone() });
                return Ok(Symbol::Closure(closure, seen.collect()));
            }
            Expr::Assign(assign) => {
                let value = self.any_value(&assign.right)?;
                return self.assign(&assign.left, value).map(|()| UNIT);
            }
            Expr::If(choice) => {
                let condition = self.value(&choice.cond, Kind::Bool)?;
                let otherwise = |body: &mut Self| {
                    choice.else_branch.as_ref().map_or(Ok(UNIT), |(_, no)| body.expression(no))
                };
                return self.branch(
                    &choice.if_token,
                    condition,
                    |body| body.block(&choice.then_branch),
                    otherwise,
                );
            }
            Expr::Path(_) => match self.variable(code) {
                Some(variable) => return Ok(variable.symbol.clone()),
                // The compiler reports a name that is no constant of type f32, at this place.
                None => self.graph.float(code),
            },
            Expr::Lit(literal) => match &literal.lit {
                Lit::Float(number) => self.graph.float(number),
                Lit::Int(number) if number.suffix() == "f32" => self.graph.float(number),
                Lit::Int(number) => self.graph.integer(number),
                Lit::Bool(truth) => self.truth(truth.value),
                _ => return refuse(code, "a kernel's values are `f32`, `i32` and `bool`"),
            },
            Expr::Unary(unary) => match (unary.op, self.any_value(&unary.expr)?) {
                (UnOp::Deref(_), value) => value,
                (UnOp::Not(_), value @ Value { kind: Kind::Bool, .. }) => {
                    self.graph.apply("Not", Kind::Bool, &[value])
                }
                (UnOp::Neg(_), value) if value.kind != Kind::Bool => {
                    operations::negate(&mut self.graph, value)
                }
                (_, value) => {
                    return refuse(
                        code,
                        format!("a kernel has no such operator for `{}`", value.kind.rust_name()),
                    );
                }
            },
            Expr::Cast(cast) => self.cast(cast)?,
            Expr::While(_) | Expr::Loop(_) | Expr::Break(_) | Expr::Continue(_) | Expr::Return(_) => {
                return refuse(code, "a kernel's only control flow is `if`, and `for` over a range");
            }
            _ => return refuse(code, "a kernel cannot express this"),
        };
        Ok(Symbol::Value(value))
    }

    fn truth(&mut self, truth: bool) -> Value {
        let bits = u32::from(truth);
        self.graph.add(quote!(Constant(#bits)), Kind::Bool, Scope::Call, &[])
    }

    fn cast(&mut self, cast: &'s ExprCast) -> Result<Value> {
        let is = |name| matches!(&*cast.ty, syn::Type::Path(path) if path.path.is_ident(name));
        if !is("f32") && !is("i32") {
            return refuse(&cast.ty, "a kernel converts only to `f32` and `i32`");
        }
        if matches!(*cast.expr, Expr::Path(_)) && self.variable(&cast.expr).is_none() {
            return Ok(if is("f32") { self.graph.float(cast) } else { self.graph.integer(cast) });
        }
        let value = self.any_value(&cast.expr)?;
        Ok(match (value.kind, is("f32")) {
            (Kind::Float, true) | (Kind::Integer, false) => value,
            (Kind::Integer, true) => self.graph.apply("ToFloat", Kind::Float, &[value]),
            (Kind::Float, false) => self.graph.apply("ToInteger", Kind::Integer, &[value]),
            (Kind::Bool, true) => return refuse(cast, "a `bool` converts only to `i32`"),
            (Kind::Bool, false) => {
                let [one, zero] = [1, 0].map(|number: i32| self.graph.integer(number));
                self.graph.select(value, one, zero)
            }
        })
    }

    fn binary(&mut self, code: &'s ExprBinary) -> Result<Symbol<'s>> {
        let ExprBinary { left, op, right, .. } = code;
        if let BinOp::And(_) | BinOp::Or(_) = op {
            // As in Rust, the right side counts only where the left does not decide.
            let first = self.value(left, Kind::Bool)?;
            let decided = |_: &mut Self| Ok(Symbol::Value(first));
            let second = |body: &mut Self| body.value(right, Kind::Bool).map(Symbol::Value);
            return match op {
                BinOp::And(_) => self.branch(op, first, second, decided),
                _ => self.branch(op, first, decided, second),
            };
        }
        let a = self.any_value(left)?;
        let (b, text) = (self.value(right, a.kind)?, quote!(#op).to_string());
        let assigning = text.strip_suffix('=').filter(|plain| !["=", "!", "<", ">"].contains(plain));
        let Some(value) = operations::operator(&mut self.graph, assigning.unwrap_or(&text), a, b) else {
            return refuse(op, format!("a kernel has no `{text}` for `{}`", a.kind.rust_name()));
        };
        if assigning.is_some() { self.assign(left, value).map(|()| UNIT) } else { Ok(Symbol::Value(value)) }
    }

    fn call(&mut self, call: &'s ExprCall) -> Result<Symbol<'s>> {
        if let Some(Variable { symbol: Symbol::Closure(closure, seen), .. }) =
            self.variable(&call.func).cloned()
        {
            if closure.inputs.len() != call.args.len() {
                return refuse(call, format!("this closure takes {} arguments", closure.inputs.len()));
            }
            let arguments =
                call.args.iter().map(|argument| self.expression(argument)).collect::<Result<Vec<_>>>()?;
            let outer = std::mem::replace(&mut self.variables, seen);
            closure
                .inputs
                .iter()
                .zip(arguments)
                .try_for_each(|(pattern, symbol)| self.bind(pattern, symbol))?;
            let result = self.expression(&closure.body);
            self.variables = outer;
            return result;
        }
        let is = |name| {
            call.args.is_empty() && matches!(&*call.func, Expr::Path(path) if path.path.is_ident(name))
        };
        if is("column") {
            Ok(Symbol::Value(self.graph.add(quote!(Column), Kind::Integer, Scope::Column, &[])))
        } else if is("width") {
            Ok(Symbol::Value(self.width()))
        } else {
            refuse(
                &call.func,
                "a kernel can call `column()`, `width()`, its own closures, and methods such as `x.exp()`",
            )
        }
    }

    fn width(&mut self) -> Value {
        self.graph.add(quote!(Width), Kind::Integer, Scope::Call, &[])
    }

    fn method(&mut self, call: &'s ExprMethodCall) -> Result<Symbol<'s>> {
        let (name, arguments) = (call.method.to_string(), Vec::from_iter(&call.args));
        let split = if name.ends_with("halves") { Split::Halves } else { Split::Pairs };
        if let ("set_halves" | "set_pairs", &[first, second]) = (&*name, &*arguments) {
            let values = vec![self.value(first, Kind::Float)?, self.value(second, Kind::Float)?];
            return self.write(&call.receiver, split, values).map(|()| UNIT);
        }
        let value = match (&*name, self.expression(&call.receiver)?, &*arguments) {
            ("halves" | "pairs", Symbol::Row { array, pick }, []) => {
                return Ok(Symbol::Tuple(
                    self.read(array, pick, split, call)?.into_iter().map(Symbol::Value).collect(),
                ));
            }
            ("len", Symbol::Row { array, .. }, []) => {
                self.graph.add(quote!(Length(#array)), Kind::Integer, Scope::Call, &[])
            }
            ("len", Symbol::Table(array), []) => {
                self.graph.add(quote!(Rows(#array)), Kind::Integer, Scope::Call, &[])
            }
            ("halves" | "pairs" | "len", _, []) => {
                return refuse(
                    &call.method,
                    format!("`{name}` is for a row in memory, not for a computed value"),
                );
            }
            (_, receiver, _) => {
                let receiver = self.load(receiver, &call.receiver)?;
                self.arithmetic(call, &name, receiver)?
            }
        };
        Ok(Symbol::Value(value))
    }

    fn arithmetic(&mut self, call: &'s ExprMethodCall, name: &str, receiver: Value) -> Result<Value> {
        match (name, receiver.kind, &*Vec::from_iter(&call.args)) {
            ("sum" | "mean" | "maximum" | "minimum", Kind::Float, []) if self.in_loop => {
                refuse(&call.method, "a sum or a maximum over the row cannot be inside a loop")
            }
            ("sum", Kind::Float, []) => Ok(self.sum(receiver)),
            ("mean", Kind::Float, []) => {
                let (sum, width) = (self.sum(receiver), self.width());
                let count = self.graph.apply("ToFloat", Kind::Float, &[width]);
                Ok(self.graph.apply("Div", Kind::Float, &[sum, count]))
            }
            ("maximum", Kind::Float, []) => Ok(self.maximum(receiver)),
            ("minimum", Kind::Float, []) => {
                let negated = operations::negate(&mut self.graph, receiver);
                let largest = self.maximum(negated);
                Ok(operations::negate(&mut self.graph, largest))
            }
            ("powi", Kind::Float, [power]) => match quote!(#power).to_string().replace(' ', "").parse() {
                Ok(power) => Ok(operations::power(&mut self.graph, receiver, power)),
                Err(_) => refuse(power, "the power must be a whole number that is written here"),
            },
            (_, kind, arguments) => {
                let mut operands = vec![receiver];
                for argument in arguments {
                    operands.push(self.value(argument, kind)?);
                }
                operations::method(&mut self.graph, name, &operands).map_or_else(
                    || refuse(&call.method, operations::no_such_method(name, kind, arguments.len())),
                    Ok,
                )
            }
        }
    }

    fn sum(&mut self, terms: Value) -> Value {
        let ([a, b], live) = (self.graph.factors(terms), optional(self.live()));
        self.graph.add(quote!(Sum { factors: [#a, #b], live: #live }), Kind::Float, Scope::Row, &[])
    }

    fn maximum(&mut self, value: Value) -> Value {
        let live = optional(self.live());
        self.graph.add(quote!(Maximum { value: #value, live: #live }), Kind::Float, Scope::Row, &[])
    }
}
