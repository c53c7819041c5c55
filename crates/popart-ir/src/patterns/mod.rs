//! Rewrites that keep what a model means. A pattern only describes its edit, and this module makes it.

mod batch_norm;
mod fuse;
mod gelu;
mod identities;
mod in_place;
mod layer_norm;
mod own;
mod softmax_grad;
mod template;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use own::{Found, OwnPattern, Replacement};
use poplar_sim::ensure;
use rustc_hash::FxHashSet;
pub use template::Template;

use crate::Result;
use crate::error::unknown;
use crate::ir::{Ir, NodeId, Output, Sink, ValueId};
use crate::ir::{Op, PatternEvent};

/// In the order in which they are tried.
const PATTERNS: &[Pattern] = &[
    layer_norm::PATTERN,
    gelu::PATTERN,
    batch_norm::PATTERN,
    identities::PRE_UNI_REPL,
    identities::POST_N_REPL,
    identities::OP_TO_IDENTITY,
    identities::SUM_TO_ADD,
    identities::VIEW_SIMPLIFY,
    softmax_grad::DIRECT,
    softmax_grad::WITH_LOSS,
    fuse::PATTERN,
    in_place::PATTERN,
];
/// Removes nodes that no anchor or update needs. It looks at the whole graph, so it is not one of [`PATTERNS`].
const PRUNE: &str = "Prune";

/// When a pattern runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// On the model as it was exported.
    Recognize,
    /// Before and again after autodiff.
    Simplify,
    /// Late, since it hides the operations that other patterns look for.
    Fuse,
    /// Last, since it depends on exactly who uses each value.
    Memory,
}

struct Pattern {
    name: &'static str,
    stage: Stage,
    rewrite: fn(&Ir, NodeId) -> Result<Rewrite, Miss>,
}

type Edit = Box<dyn FnOnce(&mut Ir) -> Result<()>>;

/// What the matched node becomes. Nodes that nothing uses afterwards are removed.
enum Rewrite {
    /// Another operation, which also does the work of the `absorbed` nodes.
    Replace { op: Arc<dyn Op>, inputs: Vec<ValueId>, absorbed: Vec<NodeId> },
    /// As `Replace`, for a user's operation, which may not take half precision.
    Own { op: Arc<dyn Op>, inputs: Vec<ValueId>, absorbed: Vec<NodeId>, keeps_precision: bool },
    /// Whatever `edit` makes of it and of one other node, for a change that needs new nodes.
    Edit { partner: NodeId, edit: Edit },
    /// Nothing: its input stands in for its output, and may take that one's name.
    Bypass { takes_name: bool },
    /// The last output of another node, whose operation is replaced by one that gives both results.
    MergeInto { host: NodeId, op: Arc<dyn Op>, inputs: Vec<ValueId> },
}

impl Rewrite {
    fn replace(op: impl Op, inputs: Vec<ValueId>, absorbed: Vec<NodeId>) -> Self {
        Self::Replace { op: Arc::new(op), inputs, absorbed }
    }

    /// The other nodes whose work it moves.
    fn partners(&self) -> &[NodeId] {
        match self {
            Self::Replace { absorbed, .. } | Self::Own { absorbed, .. } => absorbed,
            Self::Bypass { .. } => &[],
            Self::MergeInto { host, .. } | Self::Edit { partner: host, .. } => std::slice::from_ref(host),
        }
    }

    fn make(self, ir: &mut Ir, node: NodeId) -> Result<()> {
        let old = ir[node].outputs()[0];
        let (new, takes_name) = match self {
            Self::Replace { op, inputs, .. } => return ir.replace_node(node, op, &inputs),
            Self::Own { op, inputs, keeps_precision, .. } => {
                ir[node].provenance.keeps_precision |= keeps_precision;
                return ir.replace_node(node, op, &inputs);
            }
            Self::Edit { edit, .. } => return edit(ir),
            Self::Bypass { takes_name } => (ir[node].inputs()[0], takes_name),
            Self::MergeInto { host, op, inputs } => {
                ir.replace_node(host, op, &inputs)?;
                (ir[host].outputs()[ir[host].outputs().len() - 1], true)
            }
        };
        if takes_name {
            ir[new].name = ir[old].name.clone();
        }
        ir.replace_uses(old, new);
        Ok(())
    }
}

enum Miss {
    NoMatch,
    /// The nodes are there, but must stay for this reason.
    Declined(String),
}

/// A set of patterns to start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "PatternsLevel")]
pub enum PatternLevel {
    /// No pattern at all.
    None,
    /// Those that only remove what does nothing: PreUniRepl, PostNRepl and Prune.
    Minimal,
    /// Those that suit most models.
    Default,
    /// Every pattern. Today that is the same as the default.
    All,
}

/// Which patterns are switched on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patterns {
    enabled: BTreeSet<&'static str>,
    own: Vec<OwnPattern>,
}

impl Default for Patterns {
    fn default() -> Self {
        Self::new(PatternLevel::Default)
    }
}

impl Patterns {
    /// The patterns of a level.
    pub fn new(level: PatternLevel) -> Self {
        let enabled = match level {
            PatternLevel::None => BTreeSet::new(),
            PatternLevel::Minimal => {
                [identities::PRE_UNI_REPL.name, identities::POST_N_REPL.name, PRUNE].into()
            }
            PatternLevel::Default | PatternLevel::All => Self::names().collect(),
        };
        Self { enabled, own: Vec::new() }
    }

    /// Adds a pattern of one's own, which is tried before the built-in ones look for layers.
    pub fn with_own(mut self, pattern: OwnPattern) -> Result<Self> {
        let is_new = self.all_names().all(|known| known != pattern.name);
        ensure!(is_new, format!("pattern `{}`", pattern.name), "exists already");
        self.enabled.insert(pattern.name);
        self.own.push(pattern);
        Ok(self)
    }

    fn all_names(&self) -> impl Iterator<Item = &'static str> {
        Self::names().chain(self.own.iter().map(|pattern| pattern.name))
    }

    /// The name of every built-in pattern.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PATTERNS.iter().map(|pattern| pattern.name).chain([PRUNE])
    }

    /// Switches one pattern on or off.
    pub fn with(mut self, name: &str, enabled: bool) -> Result<Self> {
        let found = self.all_names().find(|&known| known == name);
        let name =
            found.ok_or_else(|| unknown("pattern", name, self.all_names().map(|name| -> &str { name })))?;
        if enabled {
            self.enabled.insert(name)
        } else {
            self.enabled.remove(name)
        };
        Ok(self)
    }

    /// Removes the nodes that nothing needs, or marks them to be run all the same.
    pub(crate) fn prune(&self, ir: &mut Ir) {
        let needed: BTreeSet<_> = ir.schedule().into_iter().collect();
        for node in ir.node_ids().into_iter().filter(|node| !needed.contains(node)) {
            // A node whose result was computed to find a shape has been replaced by that result.
            let name = ir[node].provenance.name.clone();
            let result = ir[node].outputs()[0];
            if ir.producer(result).is_none() {
                continue;
            } else if self.enabled.contains(PRUNE)
                && !ir[node].provenance.excluded_patterns.iter().any(|excluded| excluded == PRUNE)
            {
                ir.events.push(PatternEvent { pattern: PRUNE, node: name, declined: None });
            } else if ir.consumers(result).is_empty() {
                ir.add_output(Output::new(&name, result, Sink::Keep));
            }
        }
        ir.prune();
    }

    /// Applies the stage's patterns until none fires.
    pub(crate) fn apply(&self, ir: &mut Ir, stage: Stage) -> Result<()> {
        loop {
            let fired_before = ir.events.len();
            let mut declined = Vec::new();
            let own = self.own.iter().filter(|_| stage == Stage::Recognize).map(Rule::Own);
            let built_in = PATTERNS.iter().filter(|pattern| pattern.stage == stage).map(Rule::BuiltIn);
            for pattern in own.chain(built_in).filter(|pattern| self.enabled.contains(pattern.name())) {
                // From the last node to the first, so that the longest match is found first.
                for node in ir.schedule().into_iter().rev() {
                    // What is recognized has no f64 form, or has constants that match only to f32's digits.
                    let is_double =
                        || ir.output_types(node).iter().any(|ty| ty.dtype == poplar_sim::DType::F64);
                    if stage == Stage::Recognize && ir.contains(node) && is_double() {
                        continue;
                    }
                    declined.extend(pattern.apply(ir, node)?);
                }
            }
            if ir.events.len() == fired_before {
                let known: FxHashSet<_> = ir.events.iter().collect();
                declined.retain(|event| !known.contains(event));
                ir.events.extend(declined);
                return Ok(());
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Rule<'a> {
    BuiltIn(&'a Pattern),
    Own(&'a OwnPattern),
}

impl Rule<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::BuiltIn(pattern) => pattern.name,
            Self::Own(pattern) => pattern.name,
        }
    }

    fn rewrite(self, ir: &Ir, node: NodeId) -> Result<Rewrite, Miss> {
        match self {
            Self::BuiltIn(pattern) => (pattern.rewrite)(ir, node),
            Self::Own(pattern) => pattern.rewrite(ir, node),
        }
    }

    /// Rewrites one node for as long as it matches. Returns the event if it then declines.
    fn apply(&self, ir: &mut Ir, node: NodeId) -> Result<Option<PatternEvent>> {
        while ir.contains(node) {
            let event = |declined| PatternEvent {
                pattern: self.name(),
                node: ir[node].provenance.name.clone(),
                declined,
            };
            let allowed = |rewrite: Rewrite| {
                [node]
                    .iter()
                    .chain(rewrite.partners())
                    .try_for_each(|&other| require_mergeable(self.name(), ir, node, other))
                    .map(|()| rewrite)
            };
            match self.rewrite(ir, node).and_then(allowed) {
                Ok(rewrite) => {
                    let event = event(None);
                    rewrite.make(ir, node).map_err(|error| {
                        error.within(format!("internal error in pattern {}", self.name()))
                    })?;
                    ir.events.push(event);
                }
                Err(Miss::Declined(reason)) => return Ok(Some(event(Some(reason)))),
                Err(Miss::NoMatch) => break,
            }
        }
        Ok(None)
    }
}

/// Declines if `other` excludes the pattern, or is not on the IPU and in the stage of `node`.
fn require_mergeable(pattern: &str, ir: &Ir, node: NodeId, other: NodeId) -> Result<(), Miss> {
    let (own, other) = (&ir[node].provenance, &ir[other].provenance);
    let here = own.ipu;
    if other.excluded_patterns.iter().any(|excluded| excluded == pattern) {
        return Err(Miss::Declined(format!("`{}` excludes this pattern", other.name)));
    }
    if other.phase != own.phase {
        return Err(Miss::Declined(format!("`{}` is in another stage", other.name)));
    }
    if other.ipu == here {
        Ok(())
    } else {
        Err(Miss::Declined(format!("`{}` is on IPU {}, not {here}", other.name, other.ipu)))
    }
}

/// Declines if the host or autodiff needs `value` itself.
fn require_unanchored(ir: &Ir, value: ValueId) -> Result<(), Miss> {
    let anchor = ir.outputs_of(value).find(|output| matches!(output.sink, Sink::Anchor(..) | Sink::Loss));
    anchor.map_or(Ok(()), |anchor| Err(Miss::Declined(format!("`{}` is anchored", anchor.name))))
}

/// Declines unless `value` is used by nothing but `nodes`, so that it can vanish with them.
fn require_private(ir: &Ir, value: ValueId, nodes: &[NodeId]) -> Result<(), Miss> {
    let name = &ir[value].name;
    require_unanchored(ir, value)?;
    if ir.is_output(value) {
        return Err(Miss::Declined(format!("`{name}` is needed after the last node")));
    }
    let outsider = ir.consumers(value).iter().find(|consumer| !nodes.contains(consumer));
    outsider.map_or(Ok(()), |&outsider| {
        Err(Miss::Declined(format!("`{name}` is also used by `{}`", ir[outsider].provenance.name)))
    })
}
