//! The list of a kernel's values. Each is kept as the code of its `Node` in the core, which explains them.

use std::fmt::Debug;

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};

/// The most values in a kernel. The core checks its own limit when a kernel is planned.
pub const MAX_VALUES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Float,
    Integer,
    Bool,
}

impl Kind {
    pub fn rust_name(self) -> &'static str {
        match self {
            Self::Float => "f32",
            Self::Integer => "i32",
            Self::Bool => "bool",
        }
    }
}

/// What a value varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Call,
    Row,
    Column,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Value {
    pub id: usize,
    pub kind: Kind,
    pub scope: Scope,
    /// Whether it varies with the turn of a `for` loop.
    pub looped: bool,
}

impl ToTokens for Value {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.id.to_tokens(tokens);
    }
}

/// The module in which the generated code finds the core's types.
pub fn core() -> TokenStream {
    quote!(::flatmul::__rowwise)
}

/// The name of an enum's variant, which the core's enum of the same name has too.
pub fn variant(value: impl Debug) -> Ident {
    format_ident!("{}", format!("{value:?}"))
}

pub fn optional(value: Option<Value>) -> TokenStream {
    value.map_or(quote!(::core::option::Option::None), |value| quote!(::core::option::Option::Some(#value)))
}

#[derive(Clone)]
struct Entry {
    value: Value,
    node: TokenStream,
    /// The node as text, by which an equal one is found.
    key: String,
    /// The factors, if it is a product.
    factors: Option<[Value; 2]>,
}

#[derive(Clone, Default)]
pub struct Graph(Vec<Entry>);

impl Graph {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Adds a value that equals no other.
    pub fn fresh(&mut self, node: TokenStream, kind: Kind, scope: Scope, looped: bool) -> Value {
        let value = Value { id: self.0.len(), kind, scope, looped };
        self.0.push(Entry { value, node, key: String::new(), factors: None });
        value
    }

    pub fn replace(&mut self, value: Value, node: TokenStream) {
        self.0[value.id].node = node;
    }

    /// Finds or adds a value that varies with `scope`, and with all that its `operands` vary with.
    pub fn add(&mut self, node: TokenStream, kind: Kind, scope: Scope, operands: &[Value]) -> Value {
        let key = format!("{kind:?} {node}");
        if let Some(entry) = self.0.iter().find(|entry| entry.key == key) {
            return entry.value;
        }
        let scope = operands.iter().map(|operand| operand.scope).fold(scope, Scope::max);
        let value = self.fresh(node, kind, scope, operands.iter().any(|operand| operand.looped));
        self.0[value.id].key = key;
        value
    }

    /// `number` is a constant expression of type f32.
    pub fn float(&mut self, number: impl ToTokens) -> Value {
        self.add(quote!(Constant(f32::to_bits(#number))), Kind::Float, Scope::Call, &[])
    }

    /// `number` is a constant expression of type i32.
    pub fn integer(&mut self, number: impl ToTokens) -> Value {
        self.add(quote!(Constant(i32::cast_unsigned(#number))), Kind::Integer, Scope::Call, &[])
    }

    /// `operation` names a variant of the core's `Op`.
    pub fn apply(&mut self, operation: &str, kind: Kind, operands: &[Value]) -> Value {
        let (core, name) = (core(), format_ident!("{operation}"));
        let value = self.add(quote!(Apply(#core::Op::#name, &[#(#operands),*])), kind, Scope::Call, operands);
        if let ("Mul", &[a, b]) = (operation, operands) {
            self.0[value.id].factors = Some([a, b]);
        }
        value
    }

    pub fn select(&mut self, condition: Value, yes: Value, no: Value) -> Value {
        if yes == no { yes } else { self.apply("Select", yes.kind, &[no, yes, condition]) }
    }

    /// Two values whose product is `value`.
    pub fn factors(&mut self, value: Value) -> [Value; 2] {
        self.0[value.id].factors.unwrap_or_else(|| [value, self.float(quote!(1.0))])
    }
}

impl ToTokens for Graph {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let core = core();
        for Entry { value: Value { kind, scope, looped, .. }, node, .. } in &self.0 {
            let (kind, scope) = (variant(kind), variant(scope));
            tokens.extend(quote! {
                #core::Value {
                    node: #core::Node::#node,
                    kind: #core::Kind::#kind,
                    scope: #core::Scope::#scope,
                    looped: #looped,
                },
            });
        }
    }
}
