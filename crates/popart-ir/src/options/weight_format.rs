//! The formats to which weights can be quantized.

use std::fmt;
use std::str::FromStr;

use crate::error::unknown;
use crate::{Error, Result};

/// How [`SessionOptions::weights`](crate::SessionOptions::weights) stores weights. It parses from its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightFormat {
    /// The IPU's format 1.4.3, with a scale for each channel.
    Fp8,
    /// Integers of 8 bits, with a scale for each channel.
    Int8,
    /// Integers of 4 bits, with a scale for every 32.
    Int4,
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for WeightFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Fp8, Self::Int8, Self::Int4];
        let names = all.map(|format| format.to_string());
        let found = all.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| unknown("weight format", name, names.iter().map(String::as_str)))
    }
}
