//! A kernel's parameters.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{FnArg, Ident, Pat, ReturnType, Signature};

use crate::graph::Kind;
use crate::{Result, refuse};

/// The most arrays, and the most scalars. The core checks its own limits when a kernel is planned.
const MAX_OF_A_SORT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Input,
    Output,
    Table,
    Index,
}

/// Which element types an array may have.
#[derive(Clone, Copy, Debug)]
pub enum Elements {
    Planned,
    F32,
    AnyFloat,
    Integers,
}

#[derive(Clone, Copy)]
pub enum Sort {
    Scalar(Kind),
    Array(Role, Elements),
}

pub struct Parameter {
    pub name: Ident,
    pub sort: Sort,
}

impl Parameter {
    /// What a caller passes for it.
    pub fn argument_type(&self) -> TokenStream {
        match self.sort {
            Sort::Scalar(Kind::Float) => quote!(f32),
            Sort::Scalar(Kind::Integer) => quote!(i32),
            Sort::Scalar(Kind::Bool) => quote!(bool),
            Sort::Array(Role::Output, _) => quote!(::flatmul::ViewMut<'a>),
            Sort::Array(Role::Input | Role::Table | Role::Index, _) => quote!(::flatmul::View<'a>),
        }
    }
}

fn sort_of(written: &syn::Type) -> Option<Sort> {
    let text = written.to_token_stream().to_string().replace(' ', "");
    let (outer, elements) = match text.split_once('<') {
        None => (&*text, Elements::Planned),
        Some((outer, "f32>")) => (outer, Elements::F32),
        Some((outer, "AnyFloat>")) => (outer, Elements::AnyFloat),
        Some(_) => return None,
    };
    Some(match (outer, &*text) {
        ("&Row", _) => Sort::Array(Role::Input, elements),
        ("&mutRow", _) => Sort::Array(Role::Output, elements),
        ("&Table", _) => Sort::Array(Role::Table, elements),
        (_, "Index") => Sort::Array(Role::Index, Elements::Integers),
        (_, "f32") => Sort::Scalar(Kind::Float),
        (_, "i32") => Sort::Scalar(Kind::Integer),
        (_, "bool") => Sort::Scalar(Kind::Bool),
        _ => return None,
    })
}

pub fn parameters(signature: &Signature) -> Result<Vec<Parameter>> {
    let Signature { constness, asyncness, unsafety, abi, generics, output, .. } = signature;
    let qualifiers = quote!(#constness #asyncness #unsafety #abi #generics);
    if !qualifiers.is_empty() {
        return refuse(qualifiers, "a kernel is a plain `fn`, without qualifiers or generics");
    }
    if let ReturnType::Type(..) = output {
        return refuse(output, "a kernel returns nothing: take `y: &mut Row`, and write `*y = ..`");
    }
    let (mut parameters, mut counts) = (Vec::<Parameter>::new(), [0; 2]);
    for input in &signature.inputs {
        let FnArg::Typed(typed) = input else { return refuse(input, "a kernel is not a method") };
        let name = match &*typed.pat {
            Pat::Ident(pattern) if pattern.mutability.is_none() => pattern.ident.clone(),
            other => return refuse(other, "a kernel's parameter is a plain name"),
        };
        if parameters.iter().any(|earlier| earlier.name == name) {
            return refuse(name, "two parameters have this name");
        }
        let Some(sort) = sort_of(&typed.ty) else {
            return refuse(
                &typed.ty,
                "a kernel takes `&Row`, `&mut Row` and `&Table`, each also with `<f32>` or `<AnyFloat>`, \
                 and `Index`, `f32`, `i32` and `bool`",
            );
        };
        let count = &mut counts[usize::from(matches!(sort, Sort::Scalar(_)))];
        *count += 1;
        if *count > MAX_OF_A_SORT {
            return refuse(
                input,
                format!("a kernel takes at most {MAX_OF_A_SORT} arrays, and as many scalars"),
            );
        }
        parameters.push(Parameter { name, sort });
    }
    if !parameters.iter().any(|parameter| matches!(parameter.sort, Sort::Array(Role::Output, _))) {
        return refuse(&signature.ident, "a kernel needs an output, such as `y: &mut Row`");
    }
    Ok(parameters)
}
