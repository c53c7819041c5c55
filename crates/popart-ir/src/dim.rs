//! A size that a model declares.

use std::fmt;

/// One dimension of a model's input or output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// A size that the model fixes.
    Fixed(usize),
    /// A size that is bound when compiling, and is the same wherever the name appears.
    Named(String),
    /// A size that is bound when compiling.
    Unnamed,
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => name.fmt(f),
            Self::Unnamed => f.pad("?"),
        }
    }
}
