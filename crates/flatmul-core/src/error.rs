//! The one error type of the library.

use std::fmt;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. The [`Error`]'s message has the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or strides that do not fit the operation, its plan, the format or each other.
    Shape,
    /// An operand of the wrong element type.
    DType,
    /// A name or a setting that does not exist or is out of range.
    Argument,
    /// An operand in memory that the device cannot use, or at a misaligned address.
    Placement,
    /// A legal request that this release cannot run.
    Unsupported,
    /// An allocation failed.
    OutOfMemory,
    /// The device, its driver or its compiler is absent or too old.
    Unavailable,
    /// The driver or the kernel compiler reported a failure.
    Device,
}

/// A refused or failed call.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

impl Error {
    /// The kind of failure. The message's wording may change between releases; the kind does not.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an error. [`error!`](crate::error!) is the short form.
#[cold]
pub fn new(kind: ErrorKind, message: fmt::Arguments<'_>) -> Error {
    Error { kind, message: message.to_string().into() }
}

/// An [`Error`] of the named kind, with a formatted message.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::error::new($crate::ErrorKind::$kind, format_args!($($message)*))
    };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        match $condition {
            true => {}
            false => return Err($crate::error!($kind, $($message)*)),
        }
    };
}
