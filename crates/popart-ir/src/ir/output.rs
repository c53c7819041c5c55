//! The values that a run must produce, and what becomes of them.

use super::ValueId;
use crate::{AnchorKind, ElementType};

/// What becomes of an [`Output`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sink {
    /// The host gets it, converted to this type.
    Anchor(AnchorKind, ElementType),
    /// It is the gradient by which the optimizer updates this weight.
    Update(ValueId),
    /// It replaces this running statistic.
    Assign(ValueId),
    /// It is one part's term of this total.
    Total(ValueId),
    /// Autodiff starts from it.
    Loss,
    /// It is a result of a body, or else nothing needs it but pruning is switched off.
    Keep,
}

impl Sink {
    pub(super) fn verb(self) -> &'static str {
        match self {
            Self::Anchor(..) => "output",
            Self::Update(_) => "update",
            Self::Assign(_) => "assign",
            Self::Total(_) => "add to total",
            Self::Loss => "loss",
            Self::Keep => "keep",
        }
    }
}

/// A value that a run must produce.
#[derive(Clone, Debug)]
pub(crate) struct Output {
    pub name: String,
    pub value: ValueId,
    pub sink: Sink,
    /// Until autodiff has run, `value` may be the tensor whose gradient is meant.
    pub wants_gradient: bool,
    pub combine: Combine,
}

impl Output {
    pub(crate) fn new(name: &str, value: ValueId, sink: Sink) -> Self {
        Self { name: name.into(), value, sink, wants_gradient: false, combine: Combine::Same }
    }
}

/// How the host makes one result of those of a batch's parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Combine {
    /// They are equal.
    Same,
    /// They are joined along `axis`, on which each has so many `runs` that take turns.
    Join {
        axis: usize,
        runs: usize,
    },
    Sum,
    Mean,
}
