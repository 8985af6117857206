//! The choices that a caller makes by name.

use crate::DType;

/// Gives an enum `Display` and `FromStr` from one list of names.
macro_rules! named {
    ($type:ident, $what:literal, $($variant:ident = $name:literal),+) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $name),+ })
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                match text {
                    $($name => Ok(Self::$variant),)+
                    _ => Err($crate::error!(
                        Argument, "unknown {} `{text}`; expected one of {}", $what, [$($name),+].join(", ")
                    )),
                }
            }
        }
    };
}
pub(crate) use named;

/// A ceiling on error, chosen by the caller and never by the batch. A back end may be more exact.
///
/// The figures are relative L2 errors, before the output is rounded. Every level keeps the input's exponent range, except
/// at the very bottom of f32's: an activation below 1.2e-38, or a product below 1e-35, may be flushed to zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[deny(missing_docs)]
pub enum Precision {
    /// f32 products: 1e-5. The default for f32 activations.
    Exact,
    /// 16-bit operands: 4e-3, or 5e-4 for f16 activations, also where some channels are 1e5 times as large as the rest.
    /// The default for 16-bit activations.
    High,
    /// int8 activations on a CPU: 8e-3 on normal data only. On a real model's activations a typical row has 1e-2, and
    /// the worst stay below 0.25. Never a default.
    Fast,
}

named!(Precision, "precision", Exact = "exact", High = "high", Fast = "fast");

/// Every precision, the most exact first.
pub const PRECISIONS: [Precision; 3] = [Precision::Exact, Precision::High, Precision::Fast];

/// The precision of a caller who names none.
pub fn default_precision(activations: DType) -> Precision {
    if activations == DType::F32 { Precision::Exact } else { Precision::High }
}

/// The relative L2 error that a precision allows, before the output is rounded. That of `Fast` is for normal data.
pub fn error_ceiling(precision: Precision, activations: DType) -> f64 {
    match (precision, activations) {
        (Precision::Exact, _) => 1e-5,
        (Precision::High, DType::F16) => 5e-4,
        (Precision::High, _) => 4e-3,
        (Precision::Fast, _) => 8e-3,
    }
}

/// Which keys a query sees. A query that sees none gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[deny(missing_docs)]
pub enum Mask {
    /// Every key.
    #[default]
    None,
    /// The keys up to the query's own position. The last query stands at the last key.
    Causal,
    /// The keys at which an array of u8 is not zero.
    Boolean,
    /// An array of floats is added to the scores. Minus infinity hides a key.
    Additive,
    /// The queries are the last keys, and form a forest. Each sees the keys before those, its ancestors and itself.
    /// For a window, it stands as far after the earlier keys as it is deep.
    Tree,
}

named!(
    Mask,
    "mask",
    None = "none",
    Causal = "causal",
    Boolean = "boolean",
    Additive = "additive",
    Tree = "tree"
);

/// Where a sequence's keys lie in an array `[B, heads, slots, ..]`. Values lie as their keys do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[deny(missing_docs)]
pub enum CacheLayout {
    /// Key `j` is in slot `j`.
    #[default]
    Contiguous,
    /// The key at position `p` is in slot `p % slots`.
    Ring,
    /// The first axis counts pages, of any size. Key `j` is in slot `j % slots` of the page that the sequence's
    /// row of the page table has at `j / slots`.
    Paged,
}

named!(CacheLayout, "cache layout", Contiguous = "contiguous", Ring = "ring", Paged = "paged");

/// Which two of the `R` rotated elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[deny(missing_docs)]
pub enum Pairing {
    /// Elements `i` and `i + R/2`, as in Hugging Face and MLX checkpoints.
    Halves,
    /// Elements `2i` and `2i + 1`.
    Adjacent,
}

/// The function that a gated activation applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[deny(missing_docs)]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
    /// `x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x^3)))`.
    GeluTanh,
}

/// One `T` for each [`Activation`]. Other crates cannot match that enum exhaustively, and so choose through this.
pub struct PerActivation<T> {
    pub silu: T,
    pub gelu_tanh: T,
}

impl<T> PerActivation<T> {
    pub fn choose(self, activation: Activation) -> T {
        match activation {
            Activation::Silu => self.silu,
            Activation::GeluTanh => self.gelu_tanh,
        }
    }
}

/// One `T` for each [`Pairing`], for the same reason.
pub struct PerPairing<T> {
    pub halves: T,
    pub adjacent: T,
}

impl<T> PerPairing<T> {
    pub fn choose(self, pairing: Pairing) -> T {
        match pairing {
            Pairing::Halves => self.halves,
            Pairing::Adjacent => self.adjacent,
        }
    }
}

/// One `T` for each [`Mask`], for the same reason.
pub struct PerMask<T> {
    pub none: T,
    pub causal: T,
    pub boolean: T,
    pub additive: T,
    pub tree: T,
}

impl<T> PerMask<T> {
    pub fn choose(self, mask: Mask) -> T {
        match mask {
            Mask::None => self.none,
            Mask::Causal => self.causal,
            Mask::Boolean => self.boolean,
            Mask::Additive => self.additive,
            Mask::Tree => self.tree,
        }
    }
}
