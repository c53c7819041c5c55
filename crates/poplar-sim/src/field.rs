//! The operands that a codelet declares.

use crate::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    In,
    Out,
    InOut,
}

impl Access {
    pub(crate) fn reads(self) -> bool {
        self != Self::Out
    }

    pub(crate) fn writes(self) -> bool {
        self != Self::In
    }
}

/// Where in a tile's memory an operand may lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Banks {
    Any,
    Interleaved,
    Apart,
}

/// An operand of a [`Codelet`](crate::Codelet).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub(crate) name: &'static str,
    pub(crate) dtype: DType,
    pub(crate) access: Access,
    pub(crate) is_list: bool,
    pub(crate) banks: Banks,
}

impl Field {
    /// A slice that is only read.
    pub fn input(name: &'static str, dtype: DType) -> Self {
        Self { name, dtype, access: Access::In, is_list: false, banks: Banks::Any }
    }

    /// A slice that is wholly written, and not read.
    pub fn output(name: &'static str, dtype: DType) -> Self {
        Self { access: Access::Out, ..Self::input(name, dtype) }
    }

    /// A slice that is updated in place.
    pub fn in_out(name: &'static str, dtype: DType) -> Self {
        Self { access: Access::InOut, ..Self::input(name, dtype) }
    }

    /// Any number of such slices instead of one.
    pub fn list(self) -> Self {
        Self { is_list: true, ..self }
    }

    /// Its variables must lie in the interleaved region, as for a vertex that loads and stores them in one cycle.
    pub fn interleaved(self) -> Self {
        Self { banks: Banks::Interleaved, ..self }
    }

    /// It is loaded in that same cycle, so its buffer must be in other memory elements than the
    /// [interleaved](Self::interleaved) operand.
    pub fn apart(self) -> Self {
        Self { banks: Banks::Apart, ..self }
    }
}
