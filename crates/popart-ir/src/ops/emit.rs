//! Shorthands for adding nodes, which importing and differentiating share.

use std::ops::Range;
use std::sync::Arc;

use poplar_sim::{DType, Data};
use popops::{Expr, ReduceOp};

use super::{Cast, Concat, Cut, Elementwise, Expand, Fused, Iota, Reduce, Reshape, Slice, Transpose};
use crate::ir::{Backward, Gradients, Ir, Op, Provenance, Type, ValueId};
use crate::{Array, Error, Result};

/// Adds nodes on behalf of one ONNX node. A shorthand that would change nothing adds none.
pub(crate) trait Emit {
    fn ir(&self) -> &Ir;

    /// The IR, and what the new nodes say of their origin.
    fn sink(&mut self) -> (&mut Ir, &Provenance);

    fn ty(&self, value: ValueId) -> Type {
        self.ir()[value].ty.clone()
    }

    fn shape(&self, value: ValueId) -> Vec<usize> {
        self.ty(value).shape
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.ir()[value].ty.dtype
    }

    fn rank(&self, value: ValueId) -> usize {
        self.ir()[value].ty.shape.len()
    }

    fn add_with_outputs(&mut self, op: impl Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let (ir, provenance) = self.sink();
        ir.add_node(provenance, Arc::new(op), inputs)
    }

    /// Adds a node, and gives its first output.
    fn add(&mut self, op: impl Op, inputs: &[ValueId]) -> Result<ValueId> {
        Ok(self.add_with_outputs(op, inputs)?[0])
    }

    fn constant(&mut self, values: impl Into<Data>) -> ValueId {
        let (ir, provenance) = self.sink();
        ir.add_constant(&provenance.name, values.into())
    }

    /// A constant of rank 0 in a float type.
    fn float_constant(&mut self, value: f32, dtype: DType) -> Result<ValueId> {
        let value = Array::from(Data::scalar(value)).to_device(dtype)?;
        Ok(self.constant(value))
    }

    fn zeros(&mut self, dtype: DType, shape: &[usize]) -> Result<ValueId> {
        Ok(self.constant(Data::zeros(dtype, shape)?))
    }

    /// The i64 numbers from 0 up to `len`, followed by `trailing` dimensions of size 1.
    fn iota(&mut self, len: usize, trailing: usize) -> Result<ValueId> {
        let numbers = self.add(Iota { len }, &[])?;
        self.reshaped(numbers, &[&[len][..], &vec![1; trailing]].concat())
    }

    /// An element-wise expression. Arguments that it does not use are not kept alive by it.
    fn map(&mut self, expr: Expr, args: &[ValueId]) -> Result<ValueId> {
        let (expr, used) = expr.without_unused_arguments();
        if let ([only], 0) = (&used[..], expr.operations()) {
            return Ok(args[*only]);
        }
        self.add(Fused::new(expr), &used.into_iter().map(|arg| args[arg]).collect::<Vec<_>>())
    }

    /// `value` with each of `terms` added in turn, such as a bias that may be absent.
    fn plus(&mut self, value: ValueId, terms: impl IntoIterator<Item = ValueId>) -> Result<ValueId> {
        terms.into_iter().try_fold(value, |sum, term| self.add(Elementwise::Add, &[sum, term]))
    }

    fn cast(&mut self, value: ValueId, to: DType) -> Result<ValueId> {
        if self.dtype(value) == to { Ok(value) } else { self.add(Cast { to }, &[value]) }
    }

    fn reshaped(&mut self, value: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.shape(value) == shape {
            Ok(value)
        } else {
            self.add(Reshape { shape: shape.to_vec() }, &[value])
        }
    }

    fn expanded(&mut self, value: ValueId, shape: &[usize]) -> Result<ValueId> {
        if self.shape(value) == shape {
            Ok(value)
        } else {
            self.add(Expand { shape: shape.to_vec() }, &[value])
        }
    }

    fn transposed(&mut self, value: ValueId, order: &[usize]) -> Result<ValueId> {
        let is_same = order.iter().copied().eq(0..self.rank(value));
        if is_same { Ok(value) } else { self.add(Transpose { order: order.to_vec() }, &[value]) }
    }

    /// `value` with the axis `from` moved to `to`.
    fn moved(&mut self, value: ValueId, from: usize, to: usize) -> Result<ValueId> {
        let mut order: Vec<_> = (0..self.rank(value)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transposed(value, &order)
    }

    fn sliced(&mut self, value: ValueId, axis: usize, range: Range<usize>) -> Result<ValueId> {
        let is_whole = self.shape(value).get(axis).is_some_and(|&size| range == (0..size));
        if is_whole {
            Ok(value)
        } else {
            self.add(Slice { cuts: vec![Cut { axis, range, step: 1 }] }, &[value])
        }
    }

    /// One position along `axis`, which is dropped.
    fn picked(&mut self, value: ValueId, axis: usize, position: usize) -> Result<ValueId> {
        let slice = self.sliced(value, axis, position..position + 1)?;
        let mut shape = self.shape(slice);
        shape.remove(axis);
        self.reshaped(slice, &shape)
    }

    fn reversed(&mut self, value: ValueId, axis: usize) -> Result<ValueId> {
        let range = 0..self.shape(value)[axis];
        self.add(Slice { cuts: vec![Cut { axis, range, step: -1 }] }, &[value])
    }

    fn joined(&mut self, values: &[ValueId], axis: usize) -> Result<ValueId> {
        if let [only] = values { Ok(*only) } else { self.add(Concat { axis }, values) }
    }

    /// `value` with so many zeros before and after it along `axis`.
    fn padded(&mut self, value: ValueId, axis: usize, amounts: [usize; 2]) -> Result<ValueId> {
        let Type { dtype, mut shape } = self.ty(value);
        let mut parts = vec![value];
        for (is_before, amount) in [true, false].into_iter().zip(amounts).filter(|&(_, amount)| amount > 0) {
            shape[axis] = amount;
            parts.insert(if is_before { 0 } else { parts.len() }, self.zeros(dtype, &shape)?);
        }
        self.joined(&parts, axis)
    }

    /// Equal values joined along a new `axis`.
    fn stacked(&mut self, values: &[ValueId], axis: usize) -> Result<ValueId> {
        let with_axis = |&value: &ValueId| {
            let mut shape = self.shape(value);
            shape.insert(axis, 1);
            self.reshaped(value, &shape)
        };
        let values = values.iter().map(with_axis).collect::<Result<Vec<_>>>()?;
        self.joined(&values, axis)
    }

    /// A reduction that keeps the `axes`, which must be in rising order.
    fn reduced(&mut self, value: ValueId, op: ReduceOp, axes: &[usize]) -> Result<ValueId> {
        if axes.is_empty() {
            Ok(value)
        } else {
            self.add(Reduce { op, axes: axes.to_vec(), keep_dims: true }, &[value])
        }
    }
}

impl Emit for (&mut Ir, Provenance) {
    fn ir(&self) -> &Ir {
        self.0
    }

    fn sink(&mut self) -> (&mut Ir, &Provenance) {
        (self.0, &self.1)
    }
}

impl Emit for Backward<'_> {
    fn ir(&self) -> &Ir {
        self.ir
    }

    fn sink(&mut self) -> (&mut Ir, &Provenance) {
        (self.ir, &self.provenance)
    }
}

impl Backward<'_> {
    /// As [`gradient_of`](Self::gradient_of), with zeros for none.
    pub(crate) fn gradient_or_zeros(&mut self, output: usize) -> Result<ValueId> {
        let Type { dtype, shape } = self.ty(self.output(output));
        self.gradient_of(output).map_or_else(|| self.zeros(dtype, &shape), Ok)
    }

    /// Calls `rule` for each input whose gradient is wanted, with its position and the gradient of output 0. A result
    /// may be as large as the input was broadcast to be.
    pub(crate) fn each_input(
        &mut self,
        mut rule: impl FnMut(&mut Self, usize, ValueId) -> Result<ValueId>,
    ) -> Result<Gradients> {
        let gradient = self.gradient_or_zeros(0)?;
        let inputs = self.wants.len();
        let of_input = |position: usize| {
            let broadcast = self.wants[position].then(|| rule(self, position, gradient)).transpose()?;
            broadcast.map(|broadcast| self.summed_to(broadcast, &self.ty(self.input(position)))).transpose()
        };
        (0..inputs).map(of_input).collect()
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
        let summed = self.reduced(value, ReduceOp::Sum, &axes)?;
        let reshaped = self.reshaped(summed, &to.shape)?;
        self.cast(reshaped, to.dtype)
    }
}
