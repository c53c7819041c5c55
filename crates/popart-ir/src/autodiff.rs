//! Reverse-mode differentiation. Each operation states its own gradient, in terms of other operations.

use std::sync::Arc;

use poplar_sim::{DType, Data, ensure};
use popops::{Expr, ReduceOp};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Ir, Node, Provenance, Sink, Type, ValueId};
use crate::ops::{Expand, Fused, Op, Reduce, Reshape, Sum};
use crate::{Array, Error, Result};

/// What comes before a tensor's name in the name of its gradient.
pub const GRADIENT_PREFIX: &str = "Gradient___";

/// The gradient of each input of a node, where it is wanted and there is one.
pub(crate) type Gradients = Vec<Option<ValueId>>;

/// Adds the gradients that the IR's outputs ask for, and points those outputs at them.
///
/// The loss's own gradient is `loss_scaling`, so every other is that many times too large.
pub(crate) fn differentiate(ir: &mut Ir, loss_scaling: f32) -> Result<()> {
    let Some(position) = ir.outputs.iter().position(|output| output.sink == Sink::Loss) else {
        return Ok(());
    };
    let loss = ir.outputs.remove(position).value;
    let (name, ty) = (ir[loss].name.clone(), ir[loss].ty.clone());
    ensure!(ty.dtype.is_float() && ty.len() == 1, format!("loss `{name}`"), "must be one float, but is {ty}");
    let scale = Array::from(Data::scalar(loss_scaling)).to_device(ty.dtype)?.reshape(&ty.shape)?;
    let is_exact = Array::from(scale.clone())
        .to_f64()
        .iter()
        .all(|&held| (held / f64::from(loss_scaling) - 1.0).abs() < 1e-3);
    ensure!(is_exact, "loss scaling", "{loss_scaling} is not a value of {}", ty.dtype);

    // Gradients flow only through values that depend on one whose gradient is wanted.
    let forward = ir.schedule_for([loss]);
    let mut wanted: FxHashSet<_> =
        ir.outputs.iter().filter(|output| output.wants_gradient).map(|output| output.value).collect();
    for node in forward.iter().map(|&node| &ir[node]) {
        if node.inputs().iter().any(|input| wanted.contains(input)) && node.op.passes_gradient() {
            wanted.extend(node.outputs().iter().filter(|&&output| ir[output].ty.dtype.is_float()));
        }
    }
    let seed = ir.add_constant(&format!("{GRADIENT_PREFIX}{name}"), scale);
    let mut sums = Sums { terms: [(loss, vec![seed])].into_iter().collect(), totals: FxHashMap::default() };
    for &id in forward.iter().rev() {
        let node = ir[id].clone();
        let wants: Vec<_> = node.inputs().iter().map(|input| wanted.contains(input)).collect();
        if !wants.contains(&true) || !node.op.passes_gradient() {
            continue;
        }
        let output_gradients =
            node.outputs().iter().map(|&output| sums.total(ir, output)).collect::<Result<Vec<_>>>()?;
        if output_gradients.iter().any(Option::is_some) {
            let backward = &mut Backward { ir, node: &node, wants, output_gradients };
            let gradients = node.op.gradient(backward).map_err(|error| error.within(node.place()))?;
            for (&input, gradient) in
                node.inputs().iter().zip(gradients).filter_map(|(input, gradient)| Some((input, gradient?)))
            {
                assert_eq!(
                    ir[gradient].ty,
                    ir[input].ty,
                    "{} gives a gradient of the wrong type",
                    node.place()
                );
                sums.terms.entry(input).or_default().push(gradient);
            }
        }
    }

    for mut output in std::mem::take(&mut ir.outputs) {
        if std::mem::take(&mut output.wants_gradient) {
            let Type { dtype, shape } = ir[output.value].ty.clone();
            output.value = match sums.total(ir, output.value)? {
                Some(gradient) => gradient,
                // A weight that the loss does not depend on is left as it is.
                None if matches!(output.sink, Sink::Update(_)) => continue,
                None => ir.add_constant(&output.name, Data::zeros(dtype, &shape)?),
            };
        }
        ir.outputs.push(output);
    }
    Ok(())
}

/// Each consumer's share of each gradient, and their sums once all shares are in.
struct Sums {
    terms: FxHashMap<ValueId, Vec<ValueId>>,
    totals: FxHashMap<ValueId, ValueId>,
}

impl Sums {
    /// Even one term gets a `Sum`, which carries the gradient's name until a pattern clears it.
    fn total(&mut self, ir: &mut Ir, value: ValueId) -> Result<Option<ValueId>> {
        if let Some(terms) = self.terms.remove(&value) {
            let name = format!("{GRADIENT_PREFIX}{}", ir[value].name);
            let provenance = Provenance { name: name.clone(), ipu: ir.home(value), ..Provenance::default() };
            let total = ir.add_node(&provenance, Arc::new(Sum), &terms)?[0];
            ir[total].name = name;
            self.totals.insert(value, total);
        }
        Ok(self.totals.get(&value).copied())
    }
}

/// One node while it is differentiated. What it adds lives on that node's IPU.
pub(crate) struct Backward<'a> {
    ir: &'a mut Ir,
    node: &'a Node,
    wants: Vec<bool>,
    output_gradients: Vec<Option<ValueId>>,
}

impl Backward<'_> {
    pub(crate) fn input(&self, position: usize) -> ValueId {
        self.node.inputs()[position]
    }

    pub(crate) fn output(&self, position: usize) -> ValueId {
        self.node.outputs()[position]
    }

    pub(crate) fn optional_input(&self, position: usize) -> Option<ValueId> {
        self.node.inputs().get(position).copied()
    }

    /// The gradient of an output, if the loss depends on it.
    pub(crate) fn gradient_of(&self, output: usize) -> Option<ValueId> {
        self.output_gradients[output]
    }

    pub(crate) fn ty(&self, value: ValueId) -> Type {
        self.ir[value].ty.clone()
    }

    /// The value of a constant of one element.
    pub(crate) fn number(&self, value: ValueId) -> Option<f64> {
        self.ir.number(value)
    }

    /// Calls `rule` for each input whose gradient is wanted, with its position and the gradient of output 0. A result
    /// may be as large as the input was broadcast to be.
    pub(crate) fn each_input(
        &mut self,
        mut rule: impl FnMut(&mut Self, usize, ValueId) -> Result<ValueId>,
    ) -> Result<Gradients> {
        let Type { dtype, shape } = self.ty(self.output(0));
        let gradient = self.gradient_of(0).map_or_else(
            || Data::zeros(dtype, &shape).map(|zeros| self.ir.add_constant("zeros", zeros)),
            Ok,
        )?;
        let inputs = self.wants.len();
        let of_input = |position: usize| {
            let broadcast = self.wants[position].then(|| rule(self, position, gradient)).transpose()?;
            broadcast.map(|broadcast| self.summed_to(broadcast, &self.ty(self.input(position)))).transpose()
        };
        (0..inputs).map(of_input).collect()
    }

    pub(crate) fn add(&mut self, op: impl Op, inputs: &[ValueId]) -> Result<ValueId> {
        let provenance = Provenance {
            name: format!("{GRADIENT_PREFIX}{}", self.node.provenance.name),
            ..self.node.provenance.clone()
        };
        Ok(self.ir.add_node(&provenance, Arc::new(op), inputs)?[0])
    }

    /// Adds an element-wise expression. Arguments that it does not use are not kept alive by it.
    pub(crate) fn map(&mut self, expr: Expr, args: &[ValueId]) -> Result<ValueId> {
        let used = expr.arguments();
        if let ([only], 0) = (&used[..], expr.operations()) {
            return Ok(args[*only]);
        }
        let renumbered: Vec<_> =
            (0..args.len()).map(|arg| popops::arg(used.partition_point(|&other| other < arg))).collect();
        self.add(
            Fused::new(expr.substitute(&renumbered)),
            &used.into_iter().map(|arg| args[arg]).collect::<Vec<_>>(),
        )
    }

    pub(crate) fn reshaped(&mut self, value: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.ir[value].ty.shape == shape {
            Ok(value)
        } else {
            self.add(Reshape { shape: shape.to_vec() }, &[value])
        }
    }

    pub(crate) fn expanded(&mut self, value: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.ir[value].ty.shape == shape {
            Ok(value)
        } else {
            self.add(Expand { shape: shape.to_vec() }, &[value])
        }
    }

    pub(crate) fn cast(&mut self, value: ValueId, dtype: DType) -> Result<ValueId> {
        if self.ir[value].ty.dtype == dtype {
            Ok(value)
        } else {
            self.map(popops::arg(0).cast(dtype), &[value])
        }
    }

    /// Undoes broadcasting: sums over the axes along which a value of type `to` was repeated.
    fn summed_to(&mut self, value: ValueId, to: &Type) -> Result<ValueId> {
        let shape = self.ty(value).shape;
        let added = shape
            .len()
            .checked_sub(to.shape.len())
            .ok_or_else(|| Error::invalid("gradient", "has too few dimensions"))?;
        let axes: Vec<_> = (0..shape.len())
            .filter(|&axis| shape[axis] != if axis < added { 1 } else { to.shape[axis - added] })
            .collect();
        let summed = if axes.is_empty() {
            value
        } else {
            self.add(Reduce { op: ReduceOp::Sum, axes, keep_dims: true }, &[value])?
        };
        let reshaped = self.reshaped(summed, &to.shape)?;
        self.cast(reshaped, to.dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Origin, Output};

    /// Every operator that can be imported has a gradient, so this needs an operation that only patterns make.
    #[test]
    fn a_missing_gradient_is_an_error_that_names_the_node() {
        let mut ir = Ir::default();
        let x = ir.add_value("x", Type::new(DType::F32, &[]), Origin::Input);
        let provenance = Provenance { name: "odd".into(), ..Provenance::default() };
        let y = ir.add_node(&provenance, Arc::new(Fused::new(-popops::arg(0))), &[x]).unwrap()[0];
        ir.outputs = vec![
            Output::new("y", y, Sink::Loss),
            Output { wants_gradient: true, ..Output::new("x", x, Sink::Keep) },
        ];
        assert_eq!(
            differentiate(&mut ir, 1.0).unwrap_err().to_string(),
            "node `odd` (Fused): gradient: is not implemented for this operation"
        );
    }
}
