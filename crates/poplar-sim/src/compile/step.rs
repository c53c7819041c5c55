//! One step of a program, and the plan that equal steps share.

use std::hash::Hash;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::cost::{Phase, Traffic, Work};
use super::operands::Operands;
use super::placement::Placement;
use super::verify;
use crate::fingerprint::{Fingerprint, Fingerprinter};
use crate::graph::{Label, Variable, Variables};
use crate::vertices::Group;
use crate::view::VarId;
use crate::{Result, Target, Tensor};

pub(crate) enum Action {
    Execute(Vec<Arc<Group>>),
    /// The two do not overlap.
    Copy {
        from: Tensor,
        to: Tensor,
    },
    FromHost {
        stream: usize,
        to: Tensor,
    },
    ToHost {
        from: Tensor,
        stream: usize,
    },
    Print {
        title: String,
        tensor: Tensor,
    },
    WriteUndef(Tensor),
    /// Tells every tile of some IPUs which way to go.
    Test {
        value: Tensor,
        ipus: Vec<usize>,
    },
}

/// A step's variables. Its plan refers to them by position, so that it serves other variables as well.
pub(crate) type StepVars = IndexSet<VarId, FxBuildHasher>;

pub(crate) struct Step {
    pub label: Label,
    pub action: Action,
    pub vars: StepVars,
    pub plan: Arc<Plan>,
    pub work: Work,
    /// The named stage of a pipeline that it belongs to.
    pub stage: Option<usize>,
}

/// What follows from a step's views, mappings and tiles alone.
pub(crate) struct Plan {
    /// Counts the distinct plans from 0.
    pub number: usize,
    pub operands: Operands,
    pub placement: Placement,
    pub traffic: Traffic,
}

/// The context in which one step is planned.
#[derive(Clone, Copy)]
pub(crate) struct StepView<'a> {
    pub target: &'a Target,
    pub variables: &'a Variables,
    pub vars: &'a StepVars,
}

impl<'a> StepView<'a> {
    pub(crate) fn variable(&self, position: u32) -> &'a Variable {
        &self.variables[self.vars[position as usize]]
    }

    pub(crate) fn position(&self, id: VarId) -> u32 {
        self.vars.get_index_of(&id).expect("the signature visited every variable") as u32
    }
}

impl Action {
    pub(crate) fn groups(&self) -> &[Arc<Group>] {
        if let Self::Execute(groups) = self { groups } else { &[] }
    }

    fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Execute(groups) => groups.iter().flat_map(|group| &group.tensors).collect(),
            Self::Copy { from, to } => vec![from, to],
            Self::FromHost { to: tensor, .. }
            | Self::ToHost { from: tensor, .. }
            | Self::Print { tensor, .. }
            | Self::WriteUndef(tensor)
            | Self::Test { value: tensor, .. } => vec![tensor],
        }
    }

    /// The step's variables, and a signature that is equal for steps that can share a plan.
    pub(super) fn signature(&self, variables: &Variables) -> Result<(StepVars, Fingerprint)> {
        let (mut vars, mut hasher) = (StepVars::default(), Fingerprinter::new());
        std::mem::discriminant(self).hash(&mut hasher);
        if let Self::Test { ipus, .. } = self {
            ipus.hash(&mut hasher);
        }
        for group in self.groups() {
            (&group.name, &group.fields, group.params_bytes, group.table.fingerprint).hash(&mut hasher);
        }
        for tensor in self.tensors() {
            variables.check(tensor)?;
            tensor.node().hash_shape(&mut hasher, |id| vars.insert_full(id).0);
        }
        for variable in vars.iter().map(|&id| &variables[id]) {
            let is_splat = variable.constant.as_ref().map(|values| values.is_splat());
            (variable.dtype, is_splat, variable.layout().fingerprint).hash(&mut hasher);
        }
        Ok((vars, hasher.digest128()))
    }
}

impl Plan {
    pub(super) fn new(number: usize, label: &Label, action: &Action, view: StepView<'_>) -> Result<Self> {
        let operands = Operands::new(action, view);
        verify::writes_are_exclusive(label, action, &operands, view)?;
        let placement = Placement::new(action, &operands, view);
        let traffic = Traffic::new(action, &operands, &placement, view);
        Ok(Self { number, operands, placement, traffic })
    }
}

impl Step {
    pub(crate) fn phases(&self) -> [&Phase; 3] {
        [&self.plan.traffic.inbound, &self.work.phase, &self.plan.traffic.outbound]
    }

    pub(crate) fn view<'a>(&'a self, target: &'a Target, variables: &'a Variables) -> StepView<'a> {
        StepView { target, variables, vars: &self.vars }
    }
}
