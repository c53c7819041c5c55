//! Rewrites that change no result beyond rounding. A pattern only describes its edit, and this module makes it.

mod fuse;
mod gelu;
mod layer_norm;
mod template;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::Result;
use crate::error::unknown;
use crate::ir::{Ir, NodeId, ValueId};
use crate::ops::Op;

/// In the order in which they are tried.
const PATTERNS: &[Pattern] = &[layer_norm::PATTERN, gelu::PATTERN, fuse::PATTERN];

/// When a pattern runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// On the model as it was exported.
    Recognize,
    /// Last, since it hides the operations that other patterns look for.
    Fuse,
}

struct Pattern {
    name: &'static str,
    stage: Stage,
    rewrite: fn(&Ir, NodeId) -> Result<Rewrite, Miss>,
}

/// What the matched node becomes. Nodes that nothing uses afterwards are removed.
struct Rewrite {
    op: Arc<dyn Op>,
    inputs: Vec<ValueId>,
}

enum Miss {
    NoMatch,
    /// The nodes are there, but must stay for this reason.
    Declined(String),
}

/// A place where a pattern fired, or matched but declined.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PatternEvent {
    /// The pattern's name.
    pub pattern: &'static str,
    /// The last node of the match.
    pub node: String,
    /// Why it did not fire, if it did not.
    pub declined: Option<String>,
}

/// Which patterns are switched on. By default, all are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Patterns {
    enabled: BTreeSet<&'static str>,
}

impl Default for Patterns {
    fn default() -> Self {
        Self { enabled: Self::names().collect() }
    }
}

impl Patterns {
    /// No pattern at all.
    pub fn none() -> Self {
        Self { enabled: BTreeSet::new() }
    }

    /// The name of every pattern.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PATTERNS.iter().map(|pattern| pattern.name)
    }

    /// Switches one pattern on or off.
    pub fn with(mut self, name: &str, enabled: bool) -> Result<Self> {
        let name = Self::names()
            .find(|&known| known == name)
            .ok_or_else(|| unknown("pattern", name, Self::names()))?;
        if enabled {
            self.enabled.insert(name)
        } else {
            self.enabled.remove(name)
        };
        Ok(self)
    }

    /// Applies the stage's patterns until none fires.
    pub(crate) fn apply(&self, ir: &mut Ir, stage: Stage) -> Result<()> {
        loop {
            let (fired_before, mut declined) = (ir.events.len(), Vec::new());
            for pattern in PATTERNS
                .iter()
                .filter(|pattern| pattern.stage == stage && self.enabled.contains(pattern.name))
            {
                // From the last node to the first, so that the longest match is found first.
                for node in ir.schedule().into_iter().rev() {
                    declined.extend(pattern.apply(ir, node)?);
                }
            }
            if ir.events.len() == fired_before {
                ir.events.extend(declined);
                return Ok(());
            }
        }
    }
}

impl Pattern {
    /// Rewrites one node for as long as it matches. Returns the event if it then declines.
    fn apply(&self, ir: &mut Ir, node: NodeId) -> Result<Option<PatternEvent>> {
        while ir.contains(node) {
            let event = |declined| PatternEvent { pattern: self.name, node: ir[node].name.clone(), declined };
            match (self.rewrite)(ir, node) {
                Ok(Rewrite { op, inputs }) => {
                    let event = event(None);
                    ir.replace_node(node, op, &inputs)
                        .map_err(|error| error.within(format!("internal error in pattern {}", self.name)))?;
                    ir.events.push(event);
                }
                Err(Miss::Declined(reason)) => return Ok(Some(event(Some(reason)))),
                Err(Miss::NoMatch) => break,
            }
        }
        Ok(None)
    }
}

/// Declines unless `value` is used by nothing but `nodes`, so that it can vanish with them.
fn require_private(ir: &Ir, value: ValueId, nodes: &[NodeId]) -> Result<(), Miss> {
    let name = &ir[value].name;
    if ir.is_output(value) {
        return Err(Miss::Declined(format!("`{name}` is an output")));
    }
    let outsider = ir.consumers(value).iter().find(|consumer| !nodes.contains(consumer));
    outsider.map_or(Ok(()), |&outsider| {
        Err(Miss::Declined(format!("`{name}` is also used by `{}`", ir[outsider].name)))
    })
}
