//! If, Loop and Scan. What can be decided while importing is written out, and the rest runs on the device.

mod build;
mod gradient;
mod loops;
mod lower;
mod scan;

use std::fmt;

pub(super) use build::{repeat_while, scan};
use indexmap::IndexSet;

use super::prelude::*;
use crate::ir::Ir;

pub(super) const OPERATORS: &[Operator] = &[
    operator("If", 1, Bools, branch).with_gradient(),
    operator("Loop", 1, Integers, loops::import).with_containers(2..usize::MAX).with_gradient(),
    operator("Scan", 8, Any, scan::import),
];

fn branch(node: &mut Import<'_>) -> Values {
    let condition = node.input(0)?;
    let graphs = [node.graph("then_branch")?, node.graph("else_branch")?];
    ensure!(node.ty(condition).len() == 1, "condition", "must be one bool, not {}", node.ty(condition));
    let take = |node: &mut Import<'_>, known: i64| {
        let results = node.inline_items(graphs[usize::from(known == 0)], &[], None)?;
        node.give(results)
    };
    if let Some(known) = node.fixed_int(condition)? {
        return take(node, known);
    }
    let mut captured = IndexSet::new();
    let bodies = graphs
        .map(|graph| build::body(node, Vec::new(), &mut captured, |node, _| node.inline(graph, &[], None)));
    let problem = match bodies {
        [Ok(then), Ok(otherwise)] if result_types(&then) == result_types(&otherwise) => {
            let inputs: Vec<_> = [condition].into_iter().chain(captured).collect();
            return node
                .add_with_outputs(Control { flow: Flow::Branch, bodies: vec![then, otherwise] }, &inputs);
        }
        [Err(error), _] | [_, Err(error)] => error,
        _ => Error::invalid(
            "branches",
            "give different types or shapes, so the condition must be known when compiling",
        ),
    };
    // The branches cannot both be compiled, so the condition decides a shape.
    let known = node.known_ints(condition).map_err(|error| match error {
        Error::NeedsValues { .. } => error.within(problem),
        _ => problem,
    })?;
    take(node, known[0])
}

fn result_types(body: &Ir) -> Vec<Type> {
    body.outputs().iter().map(|output| body[output.value].ty.clone()).collect()
}

/// A branch or loop on the device. Its last inputs are the values from outside that its bodies use.
#[derive(Clone)]
pub(crate) struct Control {
    pub flow: Flow,
    pub bodies: Vec<Ir>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Flow {
    /// Takes a condition, and runs the first body if that is true.
    Branch,
    /// Takes the first values of what is `carried` from one iteration to the next, and then the sequences that are
    /// `scanned`. The body takes the iteration's number before those. Its results beyond the carried ones are stacked.
    Repeat { count: usize, carried: usize, scanned: usize },
    /// Takes what is `carried`, of which the first says whether to go on.
    While { carried: usize },
}

impl Flow {
    /// How many of a body's parameters change from one iteration to the next. They come first.
    pub(crate) fn changing_parameters(self) -> usize {
        match self {
            Self::Branch => 0,
            Self::Repeat { carried, scanned, .. } => 1 + carried + scanned,
            Self::While { carried } => carried,
        }
    }

    /// Whether a body may run more than once.
    pub(crate) fn repeats(self) -> bool {
        !matches!(self, Self::Branch | Self::Repeat { count: 0 | 1, .. })
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.flow)?;
        self.bodies.iter().try_for_each(|body| {
            write!(f, " [\n    {}\n]", body.to_string().trim_end().replace('\n', "\n    "))
        })
    }
}

impl Op for Control {
    fn kind(&self) -> &'static str {
        if let Flow::Branch = self.flow { "If" } else { "Loop" }
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        let mut types = result_types(&self.bodies[0]);
        ensure!(!types.is_empty(), self.kind(), "gives no outputs");
        if let Flow::Repeat { count, carried, .. } = self.flow {
            types[carried..].iter_mut().for_each(|stacked| stacked.shape.insert(0, count));
        }
        Ok(types)
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        gradient::of(self, g)
    }

    fn bodies(&self) -> &[Ir] {
        &self.bodies
    }

    fn with_bodies(&self, bodies: Vec<Ir>) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Self { flow: self.flow, bodies }))
    }

    fn runs(&self) -> Option<usize> {
        match self.flow {
            Flow::Branch => Some(1),
            Flow::Repeat { count, .. } => Some(count),
            Flow::While { .. } => None,
        }
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        lower::lower(self, cx, site, inputs)
    }
}
