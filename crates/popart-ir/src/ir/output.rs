//! The values that a run must produce, and what becomes of them.

use poplar_sim::Data;

use super::{Ir, Split, Spread, ValueId};
use crate::ElementType;

/// What becomes of an [`Output`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sink {
    /// The host gets it, converted to this type.
    Anchor(AnchorKind, ElementType),
    /// It is the gradient of this weight, and once the optimizer has been added, the updated weight.
    Update(ValueId),
    /// It replaces this running statistic.
    Assign(ValueId),
    /// It is one part's term of this total.
    Total(ValueId),
    /// Autodiff starts from it.
    Loss,
    /// It is a result of a body or of a store, or else nothing needs it but pruning is switched off.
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

/// Integers, or other settings, that decide a shape but depend on data.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Size {
    /// Its position among the outputs when it was imported, and the node that needs it.
    pub number: usize,
    pub node: String,
    /// What the program is for, or what a run has found.
    pub values: Data,
    /// Whether it is only something that sizes follow from, and so need not be the same in every run.
    pub is_evidence: bool,
}

/// A value that a run must produce.
#[derive(Clone, Debug)]
pub(crate) struct Output {
    pub name: String,
    pub value: ValueId,
    pub sink: Sink,
    /// Which of the IR's programs produces it. They share sources, and nothing else.
    pub entry: usize,
    /// Until autodiff has run, `value` may be the tensor whose gradient is meant.
    pub wants_gradient: bool,
    /// How the host makes one result of those of a batch's parts.
    pub over_parts: Spread,
    /// And of those of a tensor-parallel group.
    pub over_shards: Option<Split>,
    /// If it is a size, the run holds only where the device finds what was assumed.
    pub size: Option<Size>,
}

impl Output {
    pub(crate) fn new(name: &str, value: ValueId, sink: Sink) -> Self {
        Self {
            name: name.into(),
            value,
            sink,
            entry: 0,
            wants_gradient: false,
            over_parts: Spread::Whole,
            over_shards: None,
            size: None,
        }
    }
}

impl Ir {
    pub(crate) fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// Those that are `value`.
    pub(crate) fn outputs_of(&self, value: ValueId) -> impl Iterator<Item = &Output> {
        self[value].outputs.iter().map(|&position| &self.outputs[position])
    }

    pub(crate) fn add_output(&mut self, output: Output) {
        let position = self.outputs.len();
        self[output.value].outputs.push(position);
        if let Sink::Assign(statistic) = output.sink {
            self.assigned.insert(statistic);
        }
        self.outputs.push(output);
    }

    /// Removes the outputs from `first` on, and leaves their nodes.
    pub(crate) fn take_outputs(&mut self, first: usize) -> Vec<Output> {
        let taken = self.outputs.split_off(first);
        for output in &taken {
            self[output.value].outputs.retain(|&position| position < first);
            if let Sink::Assign(statistic) = output.sink {
                self.assigned.remove(&statistic);
            }
        }
        taken
    }

    pub(crate) fn redirect_output(&mut self, position: usize, value: ValueId) {
        let old = std::mem::replace(&mut self.outputs[position].value, value);
        self[old].outputs.retain(|&other| other != position);
        self[value].outputs.push(position);
    }

    pub(crate) fn is_output(&self, value: ValueId) -> bool {
        !self[value].outputs.is_empty()
    }

    pub(crate) fn wants_gradient(&self, value: ValueId) -> bool {
        self.outputs_of(value).any(|output| output.wants_gradient)
    }

    /// Whether `value` is a running statistic that training replaces.
    pub(crate) fn is_assigned(&self, value: ValueId) -> bool {
        self.assigned.contains(&value)
    }
}

/// Which of a run's batches an anchor returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "AnchorReturnType")]
pub enum AnchorKind {
    /// Every batch.
    All,
    /// The last.
    Final,
    /// The sum over all.
    Sum,
    /// The last of every `N`, which must divide the batches per step.
    EveryN(usize),
}
