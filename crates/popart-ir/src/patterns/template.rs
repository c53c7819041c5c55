//! Lets a pattern be written to look like the nodes that it matches.

use super::{Miss, require_private};
use crate::ir::{Ir, NodeId, ValueId};

/// Describes how a value is computed.
#[derive(Clone, Debug)]
pub struct Template(Form);

#[derive(Clone, Debug)]
enum Form {
    Any(&'static str),
    Number(f64),
    Op(&'static str, Vec<Template>),
    Either(Vec<Template>),
    Named(&'static str, Box<Template>),
}

#[derive(Clone, Default)]
pub(super) struct Match {
    names: Vec<(&'static str, ValueId)>,
    /// The first is the one at which the match was tried.
    pub nodes: Vec<NodeId>,
}

impl Match {
    pub(super) fn get(&self, name: &str) -> Option<ValueId> {
        self.names.iter().find(|(known, _)| *known == name).map(|&(_, value)| value)
    }

    /// Declines if anything outside the match needs a value from inside it.
    pub(super) fn require_self_contained(&self, ir: &Ir) -> Result<(), Miss> {
        let mut inner = self.nodes[1..].iter().flat_map(|&node| ir[node].outputs());
        inner.try_for_each(|&value| require_private(ir, value, &self.nodes))
    }

    fn bind(mut self, name: &'static str, value: ValueId) -> Option<Self> {
        self.names.push((name, value));
        (self.get(name) == Some(value)).then_some(self)
    }
}

impl std::ops::Index<&str> for Match {
    type Output = ValueId;

    fn index(&self, name: &str) -> &ValueId {
        self.names
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| value)
            .expect("every form binds the name")
    }
}

impl Template {
    /// Any value. The same name is the same value throughout.
    pub fn any(name: &'static str) -> Self {
        Self(Form::Any(name))
    }

    /// A constant of one element that is this number, to the precision that exporters write.
    pub fn number(number: f64) -> Self {
        Self(Form::Number(number))
    }

    /// The result of a node of this kind, as `popsim ir` names it, whatever its settings. The operands of `Add` and `Mul`
    /// may come in either order.
    pub fn op<const N: usize>(kind: &'static str, operands: [&Self; N]) -> Self {
        Self(Form::Op(kind, operands.map(Self::clone).to_vec()))
    }

    /// The first of these that matches.
    pub fn either<const N: usize>(forms: [Self; N]) -> Self {
        Self(Form::Either(forms.to_vec()))
    }

    /// The same, with a name for its value.
    pub fn named(self, name: &'static str) -> Self {
        Self(Form::Named(name, Box::new(self)))
    }

    /// The first way in which this describes the result of `node`.
    pub(super) fn find(&self, ir: &Ir, node: NodeId) -> Result<Match, Miss> {
        self.matches(ir, ir[node].outputs()[0], Match::default()).into_iter().next().ok_or(Miss::NoMatch)
    }

    /// Every way to extend `so_far` so that this describes `value`.
    fn matches(&self, ir: &Ir, value: ValueId, mut so_far: Match) -> Vec<Match> {
        match &self.0 {
            Form::Any(name) => so_far.bind(name, value).into_iter().collect(),
            Form::Number(wanted) => {
                let tolerance = if ir[value].ty.dtype == poplar_sim::DType::F16 { 1e-3 } else { 1e-6 };
                let is_near =
                    ir.number(value).is_some_and(|found| (found - wanted).abs() <= tolerance * wanted.abs());
                is_near.then_some(so_far).into_iter().collect()
            }
            Form::Either(forms) => {
                forms.iter().flat_map(|form| form.matches(ir, value, so_far.clone())).collect()
            }
            Form::Named(name, inner) => {
                so_far.bind(name, value).map(|so_far| inner.matches(ir, value, so_far)).unwrap_or_default()
            }
            Form::Op(kind, operands) => {
                let fits =
                    |&node: &NodeId| ir[node].op.kind() == *kind && ir[node].inputs().len() == operands.len();
                let Some(node) = ir.producer(value).filter(fits) else { return Vec::new() };
                so_far.nodes.push(node);
                let inputs = ir[node].inputs().to_vec();
                let swapped = matches!(*kind, "Add" | "Mul").then(|| vec![inputs[1], inputs[0]]);
                let in_order = |inputs: Vec<ValueId>| {
                    operands.iter().zip(inputs).fold(vec![so_far.clone()], |partial, (operand, input)| {
                        partial.into_iter().flat_map(|so_far| operand.matches(ir, input, so_far)).collect()
                    })
                };
                [inputs].into_iter().chain(swapped).flat_map(in_order).collect()
            }
        }
    }
}

/// Short names for the built-in patterns, which are mostly templates.
pub(super) fn op<const N: usize>(kind: &'static str, operands: [&Template; N]) -> Template {
    Template::op(kind, operands)
}

pub(super) fn either<const N: usize>(forms: [Template; N]) -> Template {
    Template::either(forms)
}
