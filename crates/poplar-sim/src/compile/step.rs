//! One step of a program, and the plan that equal steps share.

use std::hash::Hash;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::cost::{Phase, Work};
use super::operands::Operands;
use super::placement::Placement;
use super::traffic::{Traffic, TrafficBuilder};
use super::verify::Exclusion;
use crate::fingerprint::{Fingerprint, Fingerprinter, fingerprint};
use crate::graph::{Label, Variable, Variables};
use crate::vertices::Group;
use crate::view::VarId;
use crate::{ReplicaGroups, Result, Target, Tensor};

pub(crate) enum Action {
    Execute(Vec<Arc<Group>>),
    /// The two do not overlap.
    Copy {
        from: Tensor,
        to: Tensor,
        /// If there are any, `to` is that of the next replica in its ring.
        rings: Option<ReplicaGroups>,
    },
    FromHost {
        stream: usize,
        to: Tensor,
    },
    ToHost {
        from: Tensor,
        stream: usize,
    },
    FromRemote {
        buffer: usize,
        /// The rows that are wanted, unless all are.
        rows: Option<Tensor>,
        to: Tensor,
    },
    ToRemote {
        from: Tensor,
        buffer: usize,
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

/// Bytes on each of some tiles, in their order.
pub(crate) type TileBytes = Arc<[(u32, u64)]>;

/// Joins the bytes on each tile with `combine`.
pub(super) fn by_tile(all: impl IntoIterator<Item = (u32, u64)>, combine: fn(u64, u64) -> u64) -> TileBytes {
    let mut all: Vec<_> = all.into_iter().filter(|&(_, bytes)| bytes > 0).collect();
    all.sort_by_key(|&(tile, _)| tile);
    let joined = |same: &[(u32, u64)]| (same[0].0, same.iter().map(|&(_, bytes)| bytes).fold(0, combine));
    all.chunk_by(|a, b| a.0 == b.0).map(joined).collect()
}

pub(crate) struct Step {
    pub label: Label,
    pub action: Action,
    pub vars: StepVars,
    pub plan: Arc<Plan>,
    /// The first tile of the first IPU that it uses. Its plan may have been made for other IPUs.
    pub origin: u32,
    /// The plan's transfers before and after the vertices, on this step's own IPUs.
    pub transfers: [Phase; 2],
    pub work: Work,
    /// What it takes of each tile while it runs, in order of its plan's tiles: the operand buffers, and then room for
    /// the copies that it makes on the way.
    pub buffers: TileBytes,
    /// The named stage of a pipeline that it belongs to.
    pub stage: Option<usize>,
}

/// What follows from a step's views, mappings and tiles alone.
pub(crate) struct Plan {
    /// Counts the distinct plans from 0.
    pub number: usize,
    /// That of the step for which it was made.
    pub origin: u32,
    pub operands: Arc<Operands>,
    pub placement: Placement,
    pub traffic: Traffic,
    /// As a step's, if its vertices need no scratch and it shares no code.
    pub buffers: TileBytes,
}

pub(super) struct Signature {
    pub vars: StepVars,
    pub origin: u32,
    /// Equal for steps that can share a plan.
    pub plan: Fingerprint,
    /// Equal for plans that can share their operands, as vertices do whose views are only mapped otherwise.
    pub operands: Fingerprint,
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

    /// The rings round which it copies, if it leaves its replica.
    pub(crate) fn rings(&self) -> Option<ReplicaGroups> {
        if let Self::Copy { rings, .. } = self { *rings } else { None }
    }

    /// Every variable in the views that it writes.
    pub(crate) fn written_variables(&self) -> Vec<VarId> {
        let of_groups = self.groups().iter().flat_map(|group| group.fields.iter().zip(&group.tensors));
        let accesses = of_groups.map(|(field, tensor)| (tensor, field.access)).chain(self.whole_tensors());
        let written = accesses.filter(|(_, access)| access.writes());
        written.flat_map(|(tensor, _)| tensor.node().vars()).collect()
    }

    fn tensors(&self) -> Vec<&Tensor> {
        match self {
            Self::Execute(groups) => groups.iter().flat_map(|group| &group.tensors).collect(),
            Self::Copy { from, to, .. } => vec![from, to],
            _ => self.whole_tensors().map(|(tensor, _)| tensor).collect(),
        }
    }

    pub(super) fn signature(&self, target: &Target, variables: &Variables) -> Result<Signature> {
        let (mut vars, mut hasher) = (StepVars::default(), Fingerprinter::new());
        (std::mem::discriminant(self), self.rings().is_some()).hash(&mut hasher);
        for group in self.groups() {
            (&group.name, &group.fields, group.params_bytes, group.table.fingerprint).hash(&mut hasher);
        }
        for tensor in self.tensors() {
            variables.check(tensor)?;
            tensor.node().hash_shape(&mut hasher, |id| vars.insert_full(id).0);
        }
        let tables = self.groups().iter().map(|group| group.table.span);
        let views = fingerprint(&(hasher.digest128(), tables.clone().collect::<Vec<_>>()));
        for variable in vars.iter().map(|&id| &variables[id]) {
            let is_splat = variable.constant.as_ref().map(|values| values.is_splat());
            (variable.dtype, is_splat, variable.is_read_only, variable.layout().fingerprint)
                .hash(&mut hasher);
        }
        let spans: Vec<_> =
            tables.chain(vars.iter().map(|&id| variables[id].layout().tiles())).flatten().collect();
        let first_tile = spans.iter().map(|&(first, _)| first).min().unwrap_or(0);
        let ipu = match self {
            Self::Test { ipus, .. } => {
                ipus.hash(&mut hasher);
                0
            }
            _ => target.ipu_of(first_tile),
        };
        let origin = (ipu * target.tiles_per_ipu) as u32;
        spans.iter().for_each(|(first, _)| (first - origin).hash(&mut hasher));
        let plan = hasher.digest128();
        let operands = if self.groups().is_empty() { plan } else { views };
        Ok(Signature { vars, origin, plan, operands })
    }
}

impl Plan {
    pub(super) fn new(
        number: usize,
        origin: u32,
        label: &Label,
        action: &Action,
        operands: Arc<Operands>,
        view: StepView<'_>,
    ) -> Result<Self> {
        let mut exclusion = Exclusion::new(label, action, &operands, view)?;
        let mut traffic = TrafficBuilder::new(action, view);
        let placement = Placement::new(action, &operands, view, |placed| {
            exclusion.add(placed);
            traffic.add(placed);
        });
        exclusion.check()?;
        let traffic = traffic.finish();
        let buffers = with_room_for(&placement, &traffic.staging);
        Ok(Self { number, origin, operands, placement, traffic, buffers })
    }

    /// Its buffers with the vertices' `scratch`, which can lie where messages were put together.
    pub(super) fn buffers_with(&self, scratch: impl Iterator<Item = (u32, u64)>) -> TileBytes {
        with_room_for(
            &self.placement,
            &by_tile(self.traffic.staging.iter().copied().chain(scratch), u64::max),
        )
    }
}

fn with_room_for(placement: &Placement, more: &[(u32, u64)]) -> TileBytes {
    by_tile(placement.buffer_bytes.iter().chain(more).copied(), u64::saturating_add)
}

impl Step {
    /// The IPUs of a replica on whose compute tiles it takes time. One may come several times.
    pub(super) fn ipus(&self) -> impl Iterator<Item = usize> {
        self.phases().into_iter().flat_map(|phase| phase.cycles.keys().copied())
    }

    pub(crate) fn phases(&self) -> [&Phase; 3] {
        [&self.transfers[0], &self.work.phase, &self.transfers[1]]
    }

    /// The most events that one run in one replica adds to a timeline.
    pub(super) fn events(&self) -> u64 {
        let [inbound, computed, outbound] = self.phases().map(|phase| phase.cycles.len());
        (inbound.max(computed) + outbound) as u64
    }

    pub(super) fn buffers_name(&self) -> String {
        format!("operand buffers of {}", self.label)
    }

    /// This step's tile for one that its plan names.
    pub(super) fn tile(&self, planned: u32) -> u32 {
        planned - self.plan.origin + self.origin
    }

    /// A plan that names this step's own tiles.
    pub(crate) fn own_plan(&self, target: &Target, variables: &Variables) -> Result<Arc<Plan>> {
        if self.origin == self.plan.origin {
            return Ok(self.plan.clone());
        }
        let view = self.view(target, variables);
        let operands = Arc::new(Operands::new(&self.action, view));
        Plan::new(self.plan.number, self.origin, &self.label, &self.action, operands, view).map(Arc::new)
    }

    pub(crate) fn view<'a>(&'a self, target: &'a Target, variables: &'a Variables) -> StepView<'a> {
        StepView { target, variables, vars: &self.vars }
    }
}
