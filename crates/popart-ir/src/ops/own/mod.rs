//! Operators that users register.

mod attributes;
mod registry;

use std::fmt;

pub use attributes::{AttributeValue, Attributes};
use poplar_sim::Program;
pub(super) use registry::OPERATOR;
pub(crate) use registry::is_registered;
pub use registry::register_operator;

use super::prelude::*;
use crate::ir::no_gradient;

/// An operator of one's own, for one node. `examples/own_operator.rs` shows a whole one.
pub trait OwnOperator: Send + Sync + 'static {
    /// The types of the outputs, or why it cannot take these inputs.
    fn infer(&self, inputs: &[Type]) -> Result<Vec<Type>>;

    /// Adds the vertices that compute the outputs. Writing to an input is refused.
    fn lower(&self, cx: &mut Cx<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Whether it has [`lower_gradient`](Self::lower_gradient). Otherwise training through it is refused.
    fn has_gradient(&self) -> bool {
        false
    }

    /// Adds the vertices that compute a gradient for each input. `None` stands for zeros, or for one that is not wanted.
    fn lower_gradient(&self, _cx: &mut Cx<'_>, _from: &GradientOperands<'_>) -> Result<Vec<Option<Tensor>>> {
        Err(poplar_sim::Error::invalid("gradient", "is not implemented for this operation"))
    }

    /// The inputs whose first axis counts examples that do not affect each other, as does that of every output. Replicas and
    /// micro-batches can then share a batch.
    fn batched_inputs(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Whether [`half`](crate::SessionOptions::half) may hand it f16 in the place of f32.
    fn takes_half(&self) -> bool {
        false
    }
}

/// What [`OwnOperator::lower_gradient`] works from. All of it stays in memory until then.
#[derive(Debug)]
#[non_exhaustive]
pub struct GradientOperands<'a> {
    /// The node's inputs.
    pub inputs: &'a [Tensor],
    /// Its outputs.
    pub outputs: &'a [Tensor],
    /// The gradient of each of those.
    pub output_gradients: &'a [Tensor],
    /// For each input, whether its gradient is needed.
    pub wanted: &'a [bool],
}

#[derive(Clone)]
pub(crate) struct Own {
    pub kind: &'static str,
    pub operator: Arc<dyn OwnOperator>,
}

impl fmt::Debug for Own {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind)
    }
}

impl Op for Own {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let types = self.operator.infer(&Vec::from_iter(inputs.iter().copied().cloned()))?;
        ensure!(!types.is_empty(), self.kind, "must have an output");
        Ok(types)
    }

    fn gradient(&self, g: &mut Backward<'_>) -> crate::Result<Gradients> {
        if !self.operator.has_gradient() {
            return Err(no_gradient());
        }
        let mut operands = [g.node.inputs(), g.node.outputs()].concat();
        for output in 0..g.node.outputs().len() {
            operands.push(g.gradient_or_zeros(output)?);
        }
        let gradient = OwnGradient { of: self.clone(), wanted: g.wants.clone() };
        let mut results = g.add_with_outputs(gradient, &operands)?.into_iter();
        Ok(g.wants.iter().map(|&is_wanted| if is_wanted { results.next() } else { None }).collect())
    }

    fn axes(&self, inputs: &[&Type], outputs: &[&Type]) -> Axes {
        let batched = self.operator.batched_inputs();
        let sizes = batched.iter().filter_map(|&position| inputs.get(position)).chain(outputs);
        let size = outputs[0].shape.first();
        if batched.is_empty() || size.is_none() || sizes.into_iter().any(|ty| ty.shape.first() != size) {
            return Axes::default();
        }
        let of_inputs = (0..inputs.len()).map(|position| batched.contains(&position).then_some(0));
        Axes::default().link(of_inputs, vec![Some(0); outputs.len()])
    }

    /// Compiling would run it on a device of another size than its author has laid it out for.
    fn is_foldable(&self) -> bool {
        false
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let results = only_reading(cx, inputs, |cx| self.operator.lower(cx, inputs))?;
        checked(cx, "output", results, &self.infer(&site.inputs)?, inputs)
    }
}

/// It takes a node's inputs, its outputs and their gradients, and gives the gradients that are `wanted`.
#[derive(Debug)]
struct OwnGradient {
    of: Own,
    wanted: Vec<bool>,
}

impl Op for OwnGradient {
    fn kind(&self) -> &'static str {
        self.of.kind
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let wanted = inputs.iter().zip(&self.wanted).filter(|(_, is_wanted)| **is_wanted);
        Ok(wanted.map(|(&ty, _)| ty.clone()).collect())
    }

    fn is_foldable(&self) -> bool {
        false
    }

    fn lower(&self, cx: &mut Cx<'_>, site: &Site<'_>, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let (inputs, rest) = operands.split_at(self.wanted.len());
        let (outputs, output_gradients) = rest.split_at(rest.len() / 2);
        let from = GradientOperands { inputs, outputs, output_gradients, wanted: &self.wanted };
        let gradients = only_reading(cx, operands, |cx| self.of.operator.lower_gradient(cx, &from))?;
        ensure!(
            gradients.len() == inputs.len(),
            "gradients",
            "number {}, but the inputs {}",
            gradients.len(),
            inputs.len()
        );
        let mut results = Vec::new();
        for ((gradient, input), _) in
            gradients.into_iter().zip(inputs).zip(&self.wanted).filter(|(_, wanted)| **wanted)
        {
            results.push(
                gradient.map_or_else(|| popops::zeros(cx, input.dtype(), input.shape(), "gradient"), Ok)?,
            );
        }
        checked(cx, "gradient", results, &self.infer(&site.inputs)?, operands)
    }
}

/// Other nodes may still need the `operands`, and one may be a weight.
fn only_reading<T>(
    cx: &mut Cx<'_>,
    operands: &[Tensor],
    lower: impl FnOnce(&mut Cx<'_>) -> Result<T>,
) -> Result<T> {
    let mut program = Program::new();
    let results = lower(&mut Cx::new(cx, &mut program))?;
    ensure!(
        !operands.iter().any(|operand| cx.writes_to(&program, operand)),
        "the operator",
        "writes to a tensor that it is given, which others may still need; make a new one"
    );
    cx.push(program);
    Ok(results)
}

/// Later nodes may overwrite a result, so one that is a view of something else is copied.
fn checked(
    cx: &mut Cx<'_>,
    what: &str,
    mut results: Vec<Tensor>,
    types: &[Type],
    operands: &[Tensor],
) -> Result<Vec<Tensor>> {
    ensure!(
        results.len() == types.len(),
        format!("{what}s"),
        "number {}, but should number {}",
        results.len(),
        types.len()
    );
    for (position, expected) in types.iter().enumerate() {
        let result = results[position].clone();
        let found = Type::new(result.dtype(), result.shape());
        ensure!(found == *expected, format!("{what} {position}"), "is {found}, but should be {expected}");
        let is_shared =
            operands.iter().chain(&results[..position]).any(|other| result.shares_variable_with(other));
        if is_shared || result.contains_aliases() || cx.check_writable(&result, what).is_err() {
            results[position] = cx.add_variable_like(&result, result.dtype(), what)?;
            cx.push(Program::copy(&result, &results[position]));
        }
    }
    Ok(results)
}
