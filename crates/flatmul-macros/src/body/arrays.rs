//! Reads and writes of a kernel's arrays.
//!
//! The threads of a row do not wait for each other between reading and writing. So an output is read only at the
//! places that the same column writes, and the rules here refuse every other read of it.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::{Expr, Ident};

use super::{Body, Symbol};
use crate::graph::{Kind, Scope, Value, core, optional, variant};
use crate::signature::{Elements, Role};
use crate::{Result, refuse};

/// Which elements of a row belong to one column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Split {
    Whole,
    Halves,
    Pairs,
}

impl Split {
    fn parts(self) -> usize {
        if self == Self::Whole { 1 } else { 2 }
    }
}

/// What each output has been given so far: one value for each part of its split, or none.
type Written = Vec<Vec<Value>>;

#[derive(Clone)]
pub struct Array<'s> {
    name: &'s Ident,
    role: Role,
    elements: Elements,
    /// `None` while it has been read only at computed columns.
    split: Option<Split>,
    written: Vec<Value>,
}

impl<'s> Array<'s> {
    pub fn new(name: &'s Ident, role: Role, elements: Elements) -> Self {
        Self { name, role, elements, split: None, written: Vec::new() }
    }

    pub fn is_output(&self) -> bool {
        self.role == Role::Output
    }

    /// The core's `Array`.
    pub fn describe(&self, kernel: &str) -> Result<TokenStream> {
        if self.is_output() && self.written.is_empty() {
            return refuse(self.name, format!("nothing is written to `{}`", self.name));
        }
        let (core, label) = (core(), format!("{kernel}: {}", self.name.unraw()));
        let (role, elements, written) = (variant(self.role), variant(self.elements), &self.written);
        let split = match self.split.map(variant) {
            Some(split) => quote!(Some(#core::Split::#split)),
            None => quote!(None),
        };
        Ok(quote! {
            #core::Array {
                label: #label,
                role: #core::Role::#role,
                elements: #core::Elements::#elements,
                split: ::core::option::Option::#split,
                written: &[#(#written),*],
            }
        })
    }
}

impl<'s> Body<'s> {
    fn split(&mut self, array: usize, split: Split, code: &dyn ToTokens) -> Result<()> {
        let array = &mut self.arrays[array];
        let first = *array.split.get_or_insert(split);
        if first == split {
            return Ok(());
        }
        let [first, split] = [first, split].map(|split| match split {
            Split::Whole => "whole",
            Split::Halves => "in halves",
            Split::Pairs => "in pairs",
        });
        refuse(code, format!("`{}` is used {first} before, and so cannot be used {split}", array.name))
    }

    /// The column's own elements, as they lie in memory.
    fn stored(&mut self, array: usize, pick: Option<Value>) -> Vec<Value> {
        let (row, parts) = (optional(pick), self.arrays[array].split.map_or(0, Split::parts));
        let read = |part: usize| {
            let node = quote!(Read { array: #array, row: #row, part: #part });
            self.graph.add(node, Kind::Float, Scope::Column, pick.as_slice())
        };
        (0..parts).map(read).collect()
    }

    pub(super) fn read(
        &mut self,
        array: usize,
        pick: Option<Value>,
        split: Split,
        code: &dyn ToTokens,
    ) -> Result<Vec<Value>> {
        self.split(array, split, code)?;
        let written = self.arrays[array].written.clone();
        Ok(if written.is_empty() { self.stored(array, pick) } else { written })
    }

    /// A symbol as one value. A row gives the column's own element.
    pub(super) fn load(&mut self, symbol: Symbol<'s>, code: &dyn ToTokens) -> Result<Value> {
        match symbol {
            Symbol::Value(value) => Ok(value),
            Symbol::Row { array, pick } => Ok(self.read(array, pick, Split::Whole, code)?[0]),
            Symbol::Table(_) => {
                refuse(code, "expected a value; choose a row of the table, as `table[index]`")
            }
            Symbol::Tuple(_) | Symbol::Closure(..) => {
                refuse(code, "expected a value: `f32`, `i32` or `bool`")
            }
        }
    }

    pub(super) fn index(&mut self, code: &'s syn::ExprIndex) -> Result<Symbol<'s>> {
        let (base, index) = (self.expression(&code.expr)?, self.value(&code.index, Kind::Integer)?);
        match base {
            Symbol::Table(_) if index.scope == Scope::Column => refuse(
                &code.index,
                "all columns take the same row of a table, and this index can differ between them",
            ),
            Symbol::Table(array) => {
                let live = self.live();
                let (operands, live) = ([&[index], live.as_slice()].concat(), optional(live));
                let node = quote!(Pick { array: #array, index: #index, live: #live });
                Ok(Symbol::Row {
                    array,
                    pick: Some(self.graph.add(node, Kind::Integer, Scope::Row, &operands)),
                })
            }
            Symbol::Row { array, .. } if self.arrays[array].is_output() => refuse(
                code,
                "an output cannot be read at a computed column, which another thread may be writing; \
                 use `halves()` or `pairs()`, or a separate input",
            ),
            Symbol::Row { array, pick } => {
                let (operands, row) = ([&[index], pick.as_slice()].concat(), optional(pick));
                let node = quote!(Gather { array: #array, row: #row, column: #index });
                Ok(Symbol::Value(self.graph.add(node, Kind::Float, Scope::Row, &operands)))
            }
            _ => refuse(&code.expr, "only a row in memory or a table can be indexed"),
        }
    }

    pub(super) fn write(&mut self, target: &'s Expr, split: Split, values: Vec<Value>) -> Result<()> {
        let array = match self.expression(target)? {
            Symbol::Row { array, .. } if self.arrays[array].is_output() => array,
            _ => return refuse(target, "only a parameter of type `&mut Row` can be written"),
        };
        if self.in_loop {
            return refuse(
                target,
                "an output cannot be written in a loop; collect the result in a `let mut`",
            );
        }
        self.split(array, split, target)?;
        self.arrays[array].written = values;
        Ok(())
    }

    pub(super) fn write_whole(&mut self, target: &'s Expr, value: Value) -> Result<()> {
        if value.kind != Kind::Float {
            return refuse(target, format!("an output takes `f32`, not `{}`", value.kind.rust_name()));
        }
        self.write(target, Split::Whole, vec![value])
    }

    pub(super) fn written(&self) -> Written {
        self.arrays.iter().map(|array| array.written.clone()).collect()
    }

    pub(super) fn exchange_written(&mut self, new: Written) -> Written {
        self.arrays
            .iter_mut()
            .zip(new)
            .map(|(array, new)| std::mem::replace(&mut array.written, new))
            .collect()
    }

    /// Takes `yes` where the condition holds. Where a branch wrote nothing, the output keeps its elements.
    pub(super) fn merge_written(&mut self, condition: Value, yes: Written) {
        for (array, (yes, no)) in yes.into_iter().zip(self.written()).enumerate() {
            if yes != no {
                let [yes, no] =
                    [yes, no].map(|own| if own.is_empty() { self.stored(array, None) } else { own });
                let merged = yes.into_iter().zip(no).map(|(yes, no)| self.graph.select(condition, yes, no));
                self.arrays[array].written = merged.collect();
            }
        }
    }
}
