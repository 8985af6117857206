//! The `kernel` attribute. This crate is internal to flatmul, which re-exports and documents the attribute.
//!
//! The macro runs a function's body on symbols, and writes down each value that it meets. That list becomes a
//! constant of the type `flatmul_core::rowwise::Function`, from which the back ends make their kernels.

mod body;
mod graph;
mod operations;
mod signature;
#[cfg(test)]
mod tests;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::ext::IdentExt;

/// Code that a kernel cannot hold, and the reason.
struct Refusal {
    code: TokenStream,
    message: String,
}

type Result<T> = std::result::Result<T, Refusal>;

fn refuse<T>(code: impl ToTokens, message: impl Into<String>) -> Result<T> {
    Err(Refusal { code: code.into_token_stream(), message: message.into() })
}

#[proc_macro_attribute]
pub fn kernel(options: proc_macro::TokenStream, item: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let function = syn::parse_macro_input!(item as syn::ItemFn);
    let expanded = match options.is_empty() {
        true => expand(&function),
        false => refuse(TokenStream::from(options), "`kernel` takes no options"),
    };
    let error = |Refusal { code, message }| syn::Error::new_spanned(code, message).into_compile_error();
    expanded.unwrap_or_else(error).into()
}

fn expand(function: &syn::ItemFn) -> Result<TokenStream> {
    let syn::ItemFn { attrs, vis, sig, block } = function;
    let (name, text) = (&sig.ident, sig.ident.unraw().to_string());
    let parameters = signature::parameters(sig)?;
    let types = parameters.iter().map(signature::Parameter::argument_type);
    let fields = body::Body::run(&text, &parameters, block)?;
    let about = format!("The kernel `{text}` as a type, for `Kernel<{text}>`.");
    Ok(quote! {
        #(#attrs)*
        #vis fn #name(dtype: ::flatmul::DType) -> ::flatmul::Kernel<#name> {
            ::flatmul::Kernel::new(dtype)
        }

        #[doc = #about]
        #[allow(non_camel_case_types)]
        #vis enum #name {}

        // SAFETY: the macro has checked the function, and made the arguments' types from its parameters.
        unsafe impl ::flatmul::KernelFunction for #name {
            type Arguments<'a> = (#(#types,)*);

            const FUNCTION: &'static ::flatmul::__rowwise::Function =
                &::flatmul::__rowwise::Function { name: #text, #fields };
        }
    })
}
