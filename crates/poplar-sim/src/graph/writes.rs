//! What a program writes.

use super::Graph;
use crate::program::Statement;
use crate::{Program, Tensor};

impl Graph {
    /// Whether `program` may write to a variable of which `tensor` is a view.
    pub fn writes_to(&self, program: &Program, tensor: &Tensor) -> bool {
        let within = |body: &Program| self.writes_to(body, tensor);
        program.statements.iter().any(|(_, statement)| match statement {
            Statement::Execute(set) => {
                let state = self.state();
                let groups = state.compute_sets.get(set.index).into_iter().flat_map(|(_, groups)| groups);
                let mut operands = groups.flat_map(|group| group.fields.iter().zip(&group.tensors));
                operands.any(|(field, operand)| field.access.writes() && operand.shares_variable_with(tensor))
            }
            Statement::Copy { to, .. }
            | Statement::CopyToNextReplica { to, .. }
            | Statement::FromHost { to, .. }
            | Statement::FromRemote { to, .. }
            | Statement::WriteUndef(to) => to.shares_variable_with(tensor),
            Statement::Pipeline(stages) => stages.iter().any(|stage| within(&stage.body)),
            Statement::Repeat { body, .. } => within(body),
            Statement::RepeatWhile { prepare, body, .. } => within(prepare) || within(body),
            Statement::Switch { cases, default, .. } => {
                cases.iter().any(|(_, case)| within(case)) || within(default)
            }
            Statement::Call(function) => within(&function.0),
            Statement::ToHost { .. } | Statement::ToRemote { .. } | Statement::Print { .. } => false,
        })
    }
}
