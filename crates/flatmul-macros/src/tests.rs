//! What a kernel cannot express is refused, at the code that offends.

use crate::{Refusal, expand};

/// Requires that `function` is refused at the code `culprit`, with a message that has `words`.
fn refuses(function: &str, culprit: &str, words: &str) {
    let Err(Refusal { code, message }) = expand(&syn::parse_str(function).unwrap()) else {
        panic!("this was accepted: {function}")
    };
    assert_eq!(code.to_string().replace(' ', ""), culprit.replace(' ', ""), "{function}: {message}");
    assert!(message.contains(words), "{function}: {message}");
}

fn with_body(body: &str) -> String {
    format!("fn f(x: &Row, table: &Table, at: Index, y: &mut Row) {{ {body} }}")
}

#[test]
fn a_body_is_refused_at_the_offending_code() {
    assert!(expand(&syn::parse_str(&with_body("*y = x + table[at];")).unwrap()).is_ok());
    for (body, culprit, words) in [
        ("*y = x.sin();", "sin", "It has abs()"),
        ("*y = x.max();", "max", "with 0 arguments"),
        ("*y = helper(x);", "helper", "its own closures"),
        ("*y = x * 2;", "2", "write a number as `2.0`"),
        ("*y = x % 2.0;", "%", "no `%` for `f32`"),
        ("*y = x[1.5];", "1.5", "as i32"),
        ("*y = x as f64;", "f64", "only to `f32` and `i32`"),
        ("*y = x.powi(at);", "at", "whole number"),
        ("*y = at;", "y", "not `i32`"),
        ("*y = table;", "table", "choose a row"),
        ("*y = table[column()];", "column()", "the same row of a table"),
        ("*y = (x * x)[0];", "(x * x)", "row in memory"),
        ("*y = if x { 1.0 } else { 0.0 };", "x", "expected `bool`"),
        ("*y = if x < 0.0 { 1.0 } else { 0 };", "if", "different types"),
        ("*y = match at { _ => x };", "match at { _ => x }", "cannot express"),
        ("*x = 1.0;", "x", "`&mut Row`"),
        ("let a = 1.0; a = x; *y = a;", "a", "`let mut`"),
        ("let mut a = 1.0; a = 2; *y = a;", "a", "cannot be given `i32`"),
        ("let mut a = x; let f = || a = 1.0; f(); *y = a;", "a", "outside closures"),
        ("let (a, b, c) = x.halves();", "(a, b, c)", "as many names"),
        ("let a: f64 = x;", "f64", "the value is `f32`"),
        ("println!(); *y = x;", "println!();", "macros"),
        ("while true {}", "while true {}", "control flow"),
        ("for i in 0..at {}", "0..at", "constants, scalars and lengths"),
        ("for i in 0..2 { for j in 0..2 {} }", "for", "nested"),
        ("for i in 0..2 { let s = x.sum(); }", "sum", "inside a loop"),
        ("for i in 0..2 { *y += x; }", "y", "in a loop"),
        ("*y = x; x", "x", "returns nothing"),
        ("let a = x;", "y", "nothing is written"),
    ] {
        refuses(&with_body(body), culprit, words);
    }
}

#[test]
fn no_column_reaches_an_element_that_another_writes() {
    for (body, culprit, words) in [
        ("*y = y[column() + 1];", "y[column() + 1]", "another thread"),
        ("y[0] = x;", "y[0]", "whole rows"),
        ("let (a, b) = y.halves(); y.set_pairs(a, b);", "y", "used in halves before"),
        ("let (a, b) = y.pairs(); *y = a;", "y", "cannot be used whole"),
    ] {
        refuses(&with_body(body), culprit, words);
    }
}

#[test]
fn a_signature_is_refused_at_the_offending_code() {
    for (function, culprit, words) in [
        ("fn f(x: &[f32], y: &mut Row) {}", "&[f32]", "a kernel takes `&Row`"),
        ("fn f(y: &mut Row<u8>) {}", "&mut Row<u8>", "`<AnyFloat>`"),
        ("fn f(x: &Row) -> f32 { x }", "-> f32", "returns nothing"),
        ("fn f<T>(y: &mut Row) {}", "<T>", "plain `fn`"),
        ("fn f(x: &Row) {}", "f", "needs an output"),
        ("fn f(y: &Row, y: &mut Row) {}", "y", "two parameters"),
    ] {
        refuses(function, culprit, words);
    }
}

#[test]
fn the_limits_are_refused_where_they_are_passed() {
    let scalars: String = (0..9).map(|i| format!("s{i}: f32, ")).collect();
    refuses(&format!("fn f({scalars} y: &mut Row) {{}}"), "s8: f32", "at most 8");
    refuses(&with_body(&"*y += x;".repeat(300)), "*y += x;", "at most 256 values");
}
