//! Why a model was refused.

use std::fmt;

/// Whose fault a refusal is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A file could not be read.
    Io,
    /// The model breaks ONNX's rules.
    Invalid,
    /// The model needs something that tensorlift lacks, or passes one of its limits.
    Unsupported,
    /// The [`Options`](crate::Options) do not fit the model.
    Options,
}

/// A refusal, with its place and its cause in the model's own names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        let message = message.to_string();
        Error { kind, message }
    }

    /// Says where the error arose, before what it already says.
    pub(crate) fn within(self, place: impl fmt::Display) -> Error {
        Error::new(self.kind, format_args!("{place}: {}", self.message))
    }

    /// Whose fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.kind {
            ErrorKind::Io | ErrorKind::Options => "",
            ErrorKind::Invalid => "invalid model: ",
            ErrorKind::Unsupported => "unsupported model: ",
        };
        write!(formatter, "{prefix}{}", self.message)
    }
}

impl std::error::Error for Error {}

/// Shows a name from the model in backquotes, with control characters escaped.
pub(crate) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("`")?;
        for character in self.0.chars() {
            if character.is_control() {
                write!(formatter, "{}", character.escape_default())?;
            } else {
                write!(formatter, "{character}")?;
            }
        }
        formatter.write_str("`")
    }
}

/// An error for a model that breaks ONNX's rules.
macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::Invalid, format_args!($($message)*))
    };
}

/// An error for a gap or a limit of ours.
macro_rules! unsupported {
    ($($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::Unsupported, format_args!($($message)*))
    };
}

/// Returns an [`invalid`] error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};
